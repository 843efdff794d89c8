import contextvars
import math

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import BackgroundCall, Counter, raise_error, wait_forever


async def drain_mailbox():
    messages = []
    with trio.move_on_after(0.001):
        while True:
            messages.append(await otp.receive())
    return messages


async def test_selective_receive_preserves_order_of_other_messages():
    async with otp.open_mailbox() as own_pid:
        for message in [*range(600), "word", None]:
            otp.send(own_pid, message)
        assert await otp.receive(str) == "word"
        assert await otp.receive(lambda message: message == 300) == 300
        otp.send(own_pid, "last")
        assert await drain_mailbox() == [*range(300), *range(301, 600), None, "last"]


async def test_blocked_receive_tests_each_message_once():
    tested_messages = []
    async with otp.open_mailbox() as own_pid:
        for number in range(50):
            otp.send_after(own_pid, number, number)
        assert await otp.receive(lambda n: tested_messages.append(n) or n == 49) == 49
    assert tested_messages == list(range(50))


async def test_receive_loses_nothing_on_timeout_cancellation_or_predicate_error():
    async with otp.open_mailbox() as own_pid:
        otp.send(own_pid, "kept")
        with pytest.raises(trio.TooSlowError, match="3"):
            await otp.receive(int, timeout=3)
        assert trio.current_time() == 3
        with pytest.raises(ZeroDivisionError):
            await otp.receive(lambda message: 1 / 0)
        with trio.CancelScope() as scope:
            scope.cancel()
            await otp.receive()
        assert await otp.receive(timeout=0) == "kept"
        with pytest.raises(trio.TooSlowError):
            await otp.receive(timeout=0)


async def test_blocking_operations_are_checkpoints():
    async with otp.open_mailbox() as own_pid, otp.open_supervisor([Counter]) as supervisor:
        server = await otp.start(Counter)
        otp.send(own_pid, "ready")
        for operation in (
            otp.receive,
            lambda: otp.send_wait(own_pid, "hello"),
            lambda: server.call(Counter.get_value),
            lambda: server.cast_wait(Counter.increment),
            lambda: supervisor.terminate_child(Counter),
            lambda: otp.start(Counter),
        ):
            with trio.testing.assert_checkpoints():
                await operation()
        with trio.testing.assert_checkpoints(), pytest.raises(otp.NoProcess):
            await otp.call("unregistered", "hello")
        pid = server.pid
        await otp.stop(pid)
        with trio.testing.assert_checkpoints():
            assert await pid.wait() is otp.NORMAL


async def test_subtasks_share_pid_and_mailbox():
    async with otp.open_mailbox() as own_pid, trio.open_nursery() as nursery:
        receivers = [BackgroundCall(nursery, otp.receive, kind) for kind in (int, str, bytes)]
        receiver_with_timeout = BackgroundCall(nursery, otp.receive, float, timeout=1)
        await trio.sleep(2)
        for message in (b"c", "b", 1):
            otp.send(own_pid, message)
            await wait_all_tasks_blocked()
    assert [receiver.result for receiver in receivers] == [1, "b", b"c"]
    assert (type(receiver_with_timeout.result), receiver_with_timeout.end_time) == (
        trio.TooSlowError,
        1,
    )


async def test_open_mailbox_on_fatal_signal_raises_process_exited():
    error = KeyError("gone")
    with pytest.raises(otp.ProcessExited) as raised:
        async with otp.open_mailbox():
            otp.spawn_link(raise_error, error)
            await trio.sleep_forever()
    assert raised.value.reason is raised.value.__cause__ is error


async def test_open_mailbox_on_exit_raises_only_for_abnormal_reason():
    async with otp.open_mailbox() as own_pid:
        raise otp.Exit
    assert await own_pid.wait() is otp.NORMAL
    with pytest.raises(otp.ProcessExited, match="'enough'"):
        async with otp.open_mailbox():
            raise otp.Exit("enough")


async def test_open_mailbox_body_error_is_exit_reason_and_propagates():
    with pytest.raises(KeyError) as raised:
        async with otp.open_mailbox(name="me") as own_pid:
            linked = otp.spawn_link(wait_forever)
            raise KeyError
    assert await own_pid.wait() is await linked.wait() is raised.value
    assert otp.whereis("me") is None


async def test_spawned_process_outlives_its_parent_but_not_its_block():
    pids = []

    async def spawn_and_exit():
        pids.append(otp.spawn(wait_forever))

    async with otp.open_mailbox():
        await otp.spawn(spawn_and_exit).wait()
        await trio.sleep(100)
        assert pids[0].alive
    assert await pids[0].wait() is otp.SHUTDOWN


async def test_process_spawned_by_child_stops_with_nearest_supervisor():
    async with otp.open_supervisor(
        [otp.supervisor([otp.child(Counter, name="c")], id="in")]
    ) as supervisor:

        async def spawn_process():
            return otp.spawn(wait_forever)

        pid = await Counter.ref("c").call(Counter.run_function, spawn_process)
        assert pid.path == "root/in/wait_forever"
        await supervisor.terminate_child("in")
        assert not pid.alive


async def test_process_spawned_during_block_exit_is_stopped():
    late_pids = []

    async def spawn_on_stop():
        await otp.stop_requested()
        late_pids.append(otp.spawn(wait_forever))

    async with otp.open_mailbox():
        otp.spawn(spawn_on_stop)
        await wait_all_tasks_blocked()
    assert await late_pids[0].wait() is otp.SHUTDOWN


async def test_register_and_unregister_keep_names_unique():
    async with otp.open_mailbox() as own_pid:
        otp.register("me")
        assert otp.whereis("me") is own_pid
        with pytest.raises(otp.AlreadyStarted, match=r"'me'.*<Pid 1 mailbox>"):
            otp.spawn(wait_forever, name="me")
        with pytest.raises(ValueError, match="'me'"):
            otp.register("again")
        otp.unregister("me")
        with pytest.raises(otp.NoProcess):
            otp.unregister("me")
        with pytest.raises(otp.NoProcess, match="'me'"):
            otp.send("me", 1)
        other = otp.spawn(wait_forever)
        otp.register("me", other)
        otp.send_exit("me", "oops")
        assert await other.wait() == "oops"
        assert otp.whereis("me") is None
        with pytest.raises(otp.NoProcess):
            otp.register("dead", other)


async def test_monitor_by_name_observes_one_instance():
    async with otp.open_mailbox(), otp.open_supervisor([otp.child(Counter, name="c")]):
        first = otp.whereis("c")
        monitor = otp.monitor("c")
        otp.send_exit("c", otp.KILL)
        monitor_during_restart = otp.monitor("c")
        otp.send_exit("c", otp.KILL)  # No instance is running, so this has no effect.
        await wait_all_tasks_blocked()
        otp.send_exit("c", otp.KILL)
        assert await drain_mailbox() == [
            otp.Down(monitor_during_restart, None, otp.NOPROC),
            otp.Down(monitor, first, otp.KILLED),
        ]
        assert not otp.demonitor(monitor)
        assert otp.demonitor(otp.monitor("c"))


async def test_send_interval_keeps_period_and_queues_one_message():
    async with otp.open_mailbox() as own_pid:
        timer = otp.send_interval(own_pid, "tick", 2)
        await trio.sleep(21)
        assert await drain_mailbox() == ["tick"]
        await otp.receive()
        assert trio.current_time() == 22
        assert timer.cancel()
        assert not timer.cancel()
        await trio.sleep(10)
        assert await drain_mailbox() == []


async def test_send_interval_resolves_name_and_stops_with_its_creator():
    tick_times = []

    class TickServer(Counter):
        def init(self):
            otp.send_interval("ticked", "tick", 10)

        def handle_info(self, message):
            tick_times.append(trio.current_time())

    async with otp.open_supervisor([otp.child(TickServer, name="ticked")]):
        await trio.sleep(25)
        otp.send_exit("ticked", otp.KILL)
        await trio.sleep(21)
    assert tick_times == [10, 20, 35, 45]


async def test_completed_call_leaves_no_deadline():
    async with otp.open_server(Counter) as counter:
        await counter.call(Counter.get_value)
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline > 1000


async def test_call_timeout_fires_after_first_block_has_closed():
    async def keep_server_open(seconds, task_status):
        async with otp.open_server(Counter) as counter:
            task_status.started(counter)
            await trio.sleep(seconds)

    async with trio.open_nursery() as nursery:
        await nursery.start(keep_server_open, 1)
        counter = await nursery.start(keep_server_open, 10)
        with pytest.raises(otp.CallTimeout):
            await counter.call(Counter.sleep, 9, timeout=3)
        assert trio.current_time() == 3


async def test_cancelling_many_timers_keeps_remaining_timers():
    async with otp.open_mailbox() as own_pid:
        timers = [otp.send_after(own_pid, number, 10 + number) for number in range(500)]
        await trio.sleep(10.5)
        for timer in timers[:1:-1]:
            timer.cancel()
        await trio.sleep(1000)
        assert await drain_mailbox() == [0, 1]


async def test_child_start_copies_supervisor_context_not_requester_context():
    context_variable = contextvars.ContextVar("context_variable")

    async def swap_value():
        old = context_variable.get()
        context_variable.set("changed")
        return old

    context_variable.set("supervisor's")
    async with otp.open_supervisor() as supervisor:
        context_variable.set("requester's")
        ref = await supervisor.start_child(Counter)
        assert await ref.call(Counter.run_function, swap_value) == "supervisor's"
        assert await ref.call(Counter.run_function, swap_value) == "changed"
        otp.send_exit(ref, otp.KILL)
        assert await ref.call(Counter.run_function, swap_value) == "supervisor's"


async def test_stop_on_function_process_follows_shutdown_protocol():
    async def wait_for_stop_request():
        await otp.stop_requested()
        await trio.sleep(1)

    async def receive_exit():
        return await otp.receive(otp.Exited)

    async with otp.open_mailbox():
        pids = [
            otp.spawn(wait_forever),
            otp.spawn(wait_for_stop_request),
            otp.spawn(receive_exit, trap_exit=True),
        ]
        await wait_all_tasks_blocked()
        for pid in pids:
            await otp.stop(pid, otp.Shutdown("now"))
            assert await pid.wait() == otp.Shutdown("now")
    assert trio.current_time() == 1


async def test_call_to_function_process_raises_type_error(events):
    async with otp.open_mailbox():
        pid = otp.spawn(wait_forever)
        with pytest.raises(TypeError, match="server"):
            await otp.call(pid, "hello", timeout=math.inf)
        otp.cast(pid, "hello")
    assert events.get_drops() == [("unhandled", 1)]


@pytest.mark.real_clock
async def test_call_and_cast_work_through_from_thread():
    def call_from_thread():
        with pytest.raises(RuntimeError, match="from_thread"):
            counter.cast(Counter.increment, 100)
        trio.from_thread.run_sync(counter.cast, Counter.increment, 2)
        return trio.from_thread.run(counter.call, Counter.increment, 3)

    async with otp.open_server(Counter) as counter:
        await wait_all_tasks_blocked()
        assert await trio.to_thread.run_sync(call_from_thread) == 5


@pytest.mark.real_clock
async def test_separate_trio_runs_have_separate_names():
    async def inner():
        async with otp.open_server(Counter, 7, name="same") as counter:
            return counter.pid.path, await counter.call(Counter.get_value)

    async with otp.open_mailbox(name="same"):
        assert await trio.to_thread.run_sync(trio.run, inner) == ("same", 7)


@pytest.fixture
async def mailbox():
    async with otp.open_mailbox() as pid:
        yield pid


async def test_open_mailbox_in_fixture_applies_to_test(mailbox):
    async def send_greeting():
        otp.send(mailbox, "hello")

    otp.spawn(send_greeting)
    assert otp.self_pid() is mailbox
    assert await otp.receive() == "hello"


async def test_timer_to_unregistered_name_is_reported_dropped(events):
    async with otp.open_mailbox():
        otp.send_after("typo", "hello", 1)
        otp.send_interval("typo", "tick", 2)
        await trio.sleep(3)
    assert events.get_drops() == [("no_process", 1)] * 2


async def test_call_from_task_that_outlives_its_process_has_no_caller_pid():
    async def get_caller_pid():
        return otp.current_caller().pid

    async def call_after_delay():
        await trio.sleep(1)
        return await counter.call(Counter.run_function, get_caller_pid)

    async with otp.open_server(Counter) as counter, trio.open_nursery() as nursery:
        async with otp.open_mailbox():
            call = BackgroundCall(nursery, call_after_delay)
    assert call.result is None


async def test_send_wakes_one_of_many_receivers():
    async def receive_forever():
        while True:
            received.append(await otp.receive())

    class StepCounter(trio.abc.Instrument):
        count = 0

        def before_task_step(self, task):
            self.count += 1

    received = []
    async with otp.open_mailbox() as own_pid, trio.open_nursery() as nursery:
        for _ in range(200):
            nursery.start_soon(receive_forever)
        await wait_all_tasks_blocked()
        trio.lowlevel.add_instrument(step_counter := StepCounter())
        for number in range(100):
            otp.send(own_pid, number)
            otp.send(own_pid, number)
            await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
        assert step_counter.count < 1500
    assert sorted(received) == sorted([*range(100)] * 2)
