# The workloads on the BEAM, for reference. Prints one JSON object, keyed by row name.
defmodule Counter do
  use GenServer
  def start_link(options), do: GenServer.start_link(__MODULE__, 0, options)
  def init(total), do: {:ok, total}
  def handle_call(amount, _from, total), do: {:reply, total + amount, total + amount}
  def handle_cast(amount, total), do: {:noreply, total + amount}
end

defmodule Bench do
  def measure_rate(count, work) do
    {microseconds, _} = :timer.tc(work)
    count / microseconds * 1.0e6
  end

  def with_counter(work) do
    {:ok, supervisor} =
      Supervisor.start_link([{Counter, name: Counter}], strategy: :one_for_one, max_restarts: 1_000_000)

    result = work.()
    Supervisor.stop(supervisor)
    result
  end

  def make_calls(clients, count) do
    client = fn -> for _ <- 1..div(count, clients), do: GenServer.call(Counter, 1) end
    result = measure_rate(count, fn -> Task.await_many(for _ <- 1..clients, do: Task.async(client)) end)
    ^count = GenServer.call(Counter, 0)
    result
  end

  def make_casts(count) do
    measure_rate(count, fn ->
      for _ <- 1..count, do: GenServer.cast(Counter, 1)
      ^count = GenServer.call(Counter, 0)
    end)
  end

  def crash_and_call() do
    monitor = Process.monitor(Counter)
    GenServer.cast(Counter, nil)
    receive do: ({:DOWN, ^monitor, _, _, _} -> :ok)
    0 = GenServer.call(wait_for_restart(), 0)
  end

  defp wait_for_restart(), do: Process.whereis(Counter) || (:erlang.yield() && wait_for_restart())

  def start_servers(count) do
    {:ok, supervisor} = DynamicSupervisor.start_link([])
    before = :erlang.memory(:processes)
    start = fn -> for _ <- 1..count, do: DynamicSupervisor.start_child(supervisor, Counter) end
    starts = measure_rate(count, start)
    bytes = (:erlang.memory(:processes) - before) / count
    ^count = DynamicSupervisor.count_children(supervisor).active
    stops = measure_rate(count, fn -> DynamicSupervisor.stop(supervisor) end)
    %{"start" => starts, "stop" => stops, "memory" => bytes}
  end

  def main() do
    :logger.set_primary_config(:level, :none)

    start_servers(5_000)
    |> Map.merge(%{
      "call" => with_counter(fn -> make_calls(1, 100_000) end),
      "call-100" => with_counter(fn -> make_calls(100, 100_000) end),
      "cast" => with_counter(fn -> make_casts(100_000) end),
      "restart" =>
        with_counter(fn -> measure_rate(2_000, fn -> for _ <- 1..2_000, do: crash_and_call() end) end)
    })
    |> JSON.encode!()
    |> IO.puts()
  end
end

Bench.main()
