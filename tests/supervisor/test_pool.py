"""A pool's address, through every function that takes an address."""

import contextlib
import gc
import weakref
from functools import partial
from math import inf

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp

from ..helpers.actors import BackgroundCall, Counter, FlakyServer, capture_result, wait_forever


class Worker(Counter):
    def __init__(self, log=None):
        super().__init__()
        self.log = [] if log is None else log

    @otp.handler
    async def run_job(self, job, seconds=1):
        await trio.sleep(seconds)
        self.log.append((job, trio.current_time()))
        return otp.self_pid().path

    @otp.handler(concurrent=True)
    async def run_concurrently(self, job, seconds=1):
        return await self.run_job(job, seconds)

    @otp.handler(cancel_with_caller=True)
    async def run_if_awaited(self, job, seconds=1):
        return await self.run_job(job, seconds)

    @otp.handler(concurrent=True, cancel_with_caller=True)
    async def run_while_awaited(self, job, seconds=1):
        return await self.run_job(job, seconds)

    @otp.handler(raises=(KeyError, otp.ProcessExited))
    def raise_expected(self, error):
        self.log.append(error)
        raise error

    @otp.handler
    def defer_reply(self):
        self.log.append(otp.current_caller())
        return otp.NoReply()

    def handle_call(self, request, caller):
        return otp.Reply((request, caller.pid))

    async def handle_cast(self, request):
        await self.run_job(request)

    async def handle_info(self, message):
        await self.run_job(message)


workers = Worker.ref("workers")


def open_pool(log=None, size=2, worker_options=None, **options):
    spec = otp.child(Worker, log, **(worker_options or {}))
    return otp.open_supervisor([otp.pool(spec, size=size, name="workers", **options)])


def get_worker_pids():
    return [info.pid for info in otp.DynamicSupervisor.ref("workers").which_children()]


def get_jobs(log):
    return sorted(job for job, _ in log)


# Assignment


async def test_calls_go_to_next_idle_worker():
    log = []
    async with open_pool(log), trio.open_nursery() as nursery:
        for job, seconds in enumerate([3.5, 1, 1, 1]):
            nursery.start_soon(workers.call, Worker.run_job, job, seconds)
            await wait_all_tasks_blocked()
    assert log == [(1, 1), (2, 2), (3, 3), (0, 3.5)]


@pytest.mark.parametrize(
    "send",
    [
        partial(workers.cast, Worker.run_job),
        partial(otp.cast, "workers"),
        partial(otp.send, "workers"),
        lambda job: otp.send_after("workers", job, 0),
    ],
    ids=["handler", "cast", "send", "send_after"],
)
async def test_one_way_messages_wait_for_idle_worker(send, events):
    log = []
    async with open_pool(log):
        workers.cast(Worker.run_job, "slow", 10)
        for job in range(3):
            send(job)
        await trio.sleep(20)
    assert [time for _, time in log] == [1, 2, 3, 10]
    assert events.get_drops() == []


async def test_send_interval_skips_ticks_while_one_is_queued():
    log = []
    async with open_pool(log, size=1):
        timer = otp.send_interval("workers", "tick", 0.01)
        await trio.sleep(2.5)
        assert otp.snapshot("workers")["root/workers"].mailbox == 1
        timer.cancel()
    assert len(log) == 4


async def test_handle_call_sees_original_caller():
    async with open_pool(), otp.open_mailbox():
        assert await otp.call("workers", "request") == ("request", otp.self_pid())


async def test_refs_from_start_child_and_open_server_take_worker_handlers():
    async with otp.open_dynamic_supervisor() as sup:
        ref = await sup.start_child(otp.pool(partial(Counter, 4), size=2))
        assert await ref.call(Counter.get_value) == 4
        with pytest.raises(TypeError, match="not a handler of Counter"):
            await ref.call(Worker.run_job, 1)
    async with otp.open_server(otp.pool(Counter, size=1)) as ref:
        pass
    with pytest.raises(otp.NoProcess):
        await ref.call(Counter.get_value)


async def test_handler_names_do_not_reach_supervisor():
    class Server(otp.GenServer):
        @otp.handler
        def start_child(self, value):
            return value

    async with otp.open_server(otp.pool(Server, size=1)) as ref:
        assert await ref.call(Server.start_child, 3) == 3


@pytest.mark.parametrize(
    ("supervisor_class", "operation", "argument"),
    [
        (otp.DynamicSupervisor, "start_child", Counter),
        (otp.DynamicSupervisor, "get_or_start", otp.child(Counter, id="counter")),
        (otp.DynamicSupervisor, "terminate_child", 1),
        (otp.Supervisor, "restart_child", 1),
        (otp.Supervisor, "delete_child", 1),
    ],
)
async def test_supervisor_request_fails_without_waiting_for_worker(
    supervisor_class, operation, argument
):
    async with open_pool(size=1):
        workers.cast(Worker.run_job, "slow")
        with pytest.raises(TypeError, match=f"root/workers: a pool .* not support {operation};"):
            await getattr(supervisor_class.ref("workers"), operation)(argument)
        assert trio.current_time() == 0


async def test_stopped_worker_is_replaced():
    async with open_pool(size=1):
        await otp.stop(old_pid := get_worker_pids()[0])
        assert await workers.call(Worker.get_value) == 0
        assert get_worker_pids()[0] is not old_pid


async def test_concurrent_handlers_are_spread_and_do_not_occupy_workers():
    async with open_pool(), trio.open_nursery() as nursery:
        calls = [BackgroundCall(nursery, workers.call, Worker.run_concurrently, 0) for _ in "abcd"]
    assert trio.current_time() == 1
    assert {call.result for call in calls} == {"root/workers/1", "root/workers/2"}


async def test_worker_mailbox_size_limits_concurrent_handlers():
    log = []
    async with open_pool(log, worker_options={"mailbox_size": 2}):
        for job in range(8):
            workers.cast(Worker.run_concurrently, job)
        await trio.sleep(0.5)
        assert otp.snapshot()["root/workers"].mailbox == 4
    assert [time for _, time in log] == [1] * 4 + [2] * 4


async def test_deferred_reply_occupies_worker_until_sent():
    log = []
    async with open_pool(log, size=1), trio.open_nursery() as nursery:
        call = BackgroundCall(nursery, workers.call, Worker.defer_reply)
        await trio.sleep(1)
        workers.cast(Worker.run_job, "next")
        await trio.sleep(2)
        log.pop().reply("late")
    assert (call.result, log) == ("late", [("next", 4)])


async def test_deferred_reply_releases_worker_when_caller_leaves():
    log = []
    async with open_pool(log, size=1):
        with pytest.raises(otp.CallTimeout, match=r"root/workers \(Worker.defer_reply\)"):
            await workers.call(Worker.defer_reply, timeout=1)
        assert not log[0].waiting
        assert await workers.call(Worker.get_value) == 0


# Timeouts, cancellation and backpressure


async def test_timed_out_calls_still_run_one_at_a_time():
    log = []
    async with open_pool(log, size=1):
        for job in range(3):
            with pytest.raises(otp.CallTimeout):
                await workers.call(Worker.run_job, job, timeout=0.1)
        assert otp.snapshot()["root/workers"].mailbox == 2
    assert log == [(0, 1), (1, 2), (2, 3)]


async def test_cancel_with_caller_skips_queued_call(events):
    log = []
    async with open_pool(log, size=1):
        workers.cast(Worker.run_job, "first")
        with trio.move_on_after(0.5):
            await workers.call(Worker.run_if_awaited, "skipped")
        await workers.call(Worker.run_if_awaited, "last")
    assert log == [("first", 1), ("last", 2)]
    assert events.get_drops() == [("caller_left", 1)]


async def test_cancel_with_caller_cancels_running_concurrent_handler(events):
    log = []
    async with open_pool(log):
        with trio.move_on_after(0.5):
            await workers.call(Worker.run_while_awaited, "cancelled")
    assert (log, events.get_drops()) == ([], [("caller_left", 1)])


async def test_cancel_with_caller_keeps_throughput_under_overload():
    calls = []
    async with open_pool(), trio.open_nursery() as nursery:
        for job in range(1000):
            calls.append(BackgroundCall(nursery, workers.call, Worker.run_if_awaited, job))
            await trio.sleep(0.1)
    assert sum(isinstance(call.result, str) for call in calls) > 190  # The capacity is 200.


async def test_full_queue_rejects_cast_and_blocks_cast_wait_and_call():
    log = []
    async with open_pool(log, size=1, mailbox_size=1):
        workers.cast(Worker.run_job, 0)
        workers.cast(Worker.run_job, 1)
        with pytest.raises(otp.MailboxFull):
            workers.cast(Worker.run_job, "rejected")
        with trio.move_on_after(0.5):
            await workers.cast_wait(Worker.run_job, "cancelled")
        await workers.cast_wait(Worker.run_job, 2)
        assert trio.current_time() == 1
        await workers.call(Worker.run_job, 3)
    assert log == [(0, 1), (1, 2), (2, 3), (3, 4)]


async def test_drop_oldest_applies_to_queue(events):
    log = []
    async with open_pool(log, size=1, mailbox_size=1, on_full="drop_oldest"):
        for job in range(3):
            workers.cast(Worker.run_job, job)
    assert (get_jobs(log), events.get_drops()) == ([0, 2], [("mailbox_full", 1)])


async def test_worker_call_to_own_pool_is_deadlock_only_without_other_worker():
    call_pool = partial(workers.call, Worker.get_value)
    async with open_pool(size=2):
        assert await workers.call(Worker.run_function, call_pool) == 0
    async with open_pool(size=1):
        result = await workers.call(Worker.run_function, lambda: capture_result(call_pool()))
        assert isinstance(result, otp.Deadlock)


@pytest.mark.parametrize("size", [1, 3, 40])
async def test_cycle_through_every_worker_and_a_server_fails_one_call(size, events):
    async def call_after(seconds, ref):
        await trio.sleep(seconds)
        return await capture_result(ref.call(Counter.increment))

    for server_delay, worker_delay in [(1, 2), (2, 1)]:
        async with open_pool(size=size) as sup, trio.open_nursery() as nursery:
            server = await sup.start_child(Counter)
            start_time = trio.current_time()
            arguments = [(server, server_delay, workers)] + [(workers, worker_delay, server)] * size
            calls = [
                BackgroundCall(nursery, ref.call, Counter.run_function, call_after, *args)
                for ref, *args in arguments
            ]
        (error,) = [call.result for call in calls if not isinstance(call.result, int)]
        assert isinstance(error, otp.Deadlock)
        assert "root/Counter -> root/workers -> root/workers/" in str(error)
        assert trio.current_time() == start_time + 2
    assert events.get_drops() == []


async def test_recursion_through_pool_fails_when_workers_run_out_and_removes_request():
    async def recurse(depth):
        try:
            return await workers.call(Worker.run_function, recurse, depth + 1)
        except otp.Deadlock:
            return depth

    async with open_pool(size=3):
        assert await recurse(0) == 3
        await wait_all_tasks_blocked()
        assert sum(info.handled for info in otp.snapshot("workers") if info.type == "worker") == 3
    assert trio.current_time() == 0


async def test_cycle_through_two_pools_is_deadlock():
    refs = [Counter.ref("even"), Counter.ref("odd")]

    async def recurse(depth):
        try:
            return await refs[depth % 2].call(Counter.run_function, recurse, depth + 1)
        except otp.Deadlock:
            return depth

    async with otp.open_supervisor([otp.pool(Counter, size=2, name=n) for n in ("even", "odd")]):
        assert await recurse(0) == 4
    assert trio.current_time() == 0


async def test_cycle_is_not_deadlock_while_one_worker_can_proceed():
    async with open_pool(size=2) as sup:
        server = await sup.start_child(Counter)
        workers.cast(Worker.run_job, "slow", 3)
        call_pool = partial(workers.call, Worker.get_value)
        call_server = partial(server.call, Counter.run_function, call_pool)
        assert await workers.call(Worker.run_function, call_server) == 0
        assert trio.current_time() == 3


async def test_concurrent_handler_may_call_its_own_pool_of_one_worker():
    class Server(Counter):
        @otp.handler(concurrent=True)
        async def call_own_pool(self):
            await trio.sleep(1)
            return await Counter.ref("workers").call(Counter.increment)

    async with otp.open_server(otp.pool(Server, size=1, name="workers")) as ref:
        assert await ref.call(Server.call_own_pool) == 1


async def test_cast_wait_to_own_full_queue_is_deadlock():
    async def fill_queue():
        await workers.cast_wait(Worker.increment)
        return await capture_result(workers.cast_wait(Worker.increment))

    async with open_pool(size=1, mailbox_size=1):
        assert isinstance(await workers.call(Worker.run_function, fill_queue), otp.Deadlock)
        assert await workers.call(Worker.get_value) == 1


@pytest.mark.parametrize("open_block", [otp.open_mailbox, otp.open_supervisor])
async def test_worker_whose_lifespan_holds_a_block(open_block):
    class Server(Counter):
        @contextlib.asynccontextmanager
        async def lifespan(self):
            async with open_block():
                yield

    async with otp.open_server(otp.pool(Server, size=1, name="workers")) as ref:
        for _ in range(3):
            ref.cast(Server.increment)
        assert await ref.call(Server.get_value) == 3
        for target in (ref, Server.ref(get_worker_pids()[0])):
            result = await target.call(
                Server.run_function, lambda: capture_result(ref.call(Server.get_value))
            )
            assert isinstance(result, otp.Deadlock)


@pytest.mark.parametrize(("size", "expected_type"), [(1, otp.Deadlock), (2, int)])
@pytest.mark.parametrize("is_direct", [True, False])
async def test_request_is_not_assigned_to_worker_that_waits_for_it(size, expected_type, is_direct):
    async with open_pool(size=size) as sup:
        server = await sup.start_child(Counter)

        def call_pool():
            return capture_result(workers.call(Worker.get_value))

        function = call_pool if is_direct else partial(server.call, Counter.run_function, call_pool)
        # The pool does not see this call, so it takes the worker to be the one idle longest.
        result = await Worker.ref(get_worker_pids()[0]).call(Worker.run_function, function)
        assert isinstance(result, expected_type)
        assert [await workers.call(Worker.get_value) for _ in range(size)] == [0] * size
    assert trio.current_time() == 0


async def test_system_request_to_own_pool_is_not_deadlock():
    async with open_pool(size=1):
        assert await workers.call(Worker.run_function, otp.sys.get_status, "workers")


async def test_worker_call_to_its_caller_is_deadlock():
    async with open_pool() as sup:
        server = await sup.start_child(Counter)

        def call_server():
            return capture_result(server.call(Counter.get_value))

        call_pool = partial(workers.call, Worker.run_function, call_server)
        assert isinstance(await server.call(Counter.run_function, call_pool), otp.Deadlock)


@pytest.mark.real_clock
async def test_cast_from_other_thread_raises():
    async with open_pool():
        with pytest.raises(RuntimeError, match="thread"):
            await trio.to_thread.run_sync(otp.cast, workers.pid, 1)


# Failures


async def test_crashing_requests_do_not_stop_pool():
    log = []
    async with open_pool(log):
        pid = workers.pid
        for job in range(20):
            workers.cast(Worker.crash)
            workers.cast(Worker.run_job, job)
            with pytest.raises(otp.ProcessExited) as caught:
                await workers.call(Worker.crash)
            assert caught.value.begun
        assert workers.pid is pid
    assert get_jobs(log) == list(range(20))


async def test_expected_errors_reach_caller_once():
    log = []
    async with open_pool(log, size=1):
        pids = get_worker_pids()
        errors = [KeyError(), otp.ProcessExited(None, otp.KILLED, begun=False)]
        for error in errors:
            assert await capture_result(workers.call(Worker.raise_expected, error)) is error
        assert (log, get_worker_pids()) == (errors, pids)


async def test_handler_timeout_option_applies_to_workers():
    async with open_pool(size=1, handler_timeout=2):
        with pytest.raises(otp.ProcessExited) as caught:
            await workers.call(Worker.sleep, inf)
        assert isinstance(caught.value.reason, otp.HandlerTimeout)
        assert await workers.call(Worker.get_value) == 0


async def test_request_assigned_to_killed_worker_is_requeued(events):
    log = []
    async with open_pool(log, size=1):
        workers.cast(Worker.run_job, 0)
        workers.cast(Worker.run_job, 1)
        otp.send_exit(get_worker_pids()[0], otp.KILL)
    assert (log, events.get_drops()) == ([(0, 1), (1, 2)], [])


async def test_worker_that_stops_itself_is_replaced_without_lost_request():
    async with open_pool(size=1, worker_options={"restart": "temporary"}):
        for _ in range(10):
            await workers.call(Worker.increment)
            workers.cast(Worker.stop_self)
            assert await workers.call(Worker.get_value) == 0


async def test_worker_that_cannot_restart_stops_pool():
    is_down = False
    spec = otp.pool(otp.child(FlakyServer, lambda: is_down), size=1)
    async with otp.open_dynamic_supervisor() as sup:
        ref = await sup.start_child(otp.child(spec, restart="temporary"))
        is_down = True
        ref.cast(Counter.crash)
        with pytest.raises(otp.ProcessExited) as caught:
            await ref.call(Counter.get_value)
        assert (caught.value.reason, caught.value.begun) == (otp.SHUTDOWN, False)


async def test_requests_wait_through_worker_backoff():
    backoff = otp.Backoff(initial=2, jitter=0)
    async with open_pool(size=1, worker_options={"backoff": backoff}):
        workers.cast(Worker.crash)
        await trio.sleep(1)
        assert not otp.snapshot().healthy
        await workers.call(Worker.get_value)
        assert trio.current_time() == 2


@pytest.mark.parametrize("keep_mailbox", [False, True])
async def test_killed_pool_reports_or_keeps_its_queue(keep_mailbox, events):
    log = []
    async with open_pool(log, size=1, keep_mailbox=keep_mailbox):
        for job in range(3):
            workers.cast(Worker.run_job, job)
        await wait_all_tasks_blocked()
        otp.send_exit(workers, otp.KILL)
        await workers.call(Worker.run_job, 3)
    assert get_jobs(log) == ([1, 2, 3] if keep_mailbox else [3])
    assert events.get_drops() == [("exited", 1)] + ([] if keep_mailbox else [("exited", 2)])


async def test_large_pool_yields_to_other_tasks_while_it_starts():
    observed_counts, is_started = set(), False

    async def observe_worker_count():
        while not is_started:
            with contextlib.suppress(otp.NoProcess):
                observed_counts.add(otp.DynamicSupervisor.ref("workers").count_children().active)
            await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(observe_worker_count)
        async with otp.open_supervisor([otp.pool(Counter, size=2000, name="workers")]):
            is_started = True
    assert any(0 < count < 2000 for count in observed_counts)


async def test_failed_worker_start_fails_pool_start():
    with pytest.raises(otp.StartFailed, match="root/pool/"):
        async with otp.open_supervisor([otp.pool(otp.child(FlakyServer, lambda: True), size=2)]):
            pass


async def test_pool_of_ignoring_workers_is_ignored():
    class IgnoringServer(otp.GenServer):
        def init(self):
            return otp.IGNORE

    async with otp.open_supervisor() as sup:
        ref = await sup.start_child(otp.pool(IgnoringServer, size=2))
        assert ref.pid is None


# Stopping


async def test_shutdown_drains_queue_while_workers_make_progress(events):
    log = []
    async with open_pool(log):
        for job in range(40):
            workers.cast(Worker.run_job, job)
    assert (get_jobs(log), trio.current_time(), events.get_drops()) == (list(range(40)), 20, [])


async def test_shutdown_with_blocked_workers_ends_and_reports_queue(events):
    async with open_pool(size=1):
        for _ in range(3):
            workers.cast(Worker.sleep, inf)
    assert trio.current_time() == 10
    assert events.get_drops() == [("exited", 1), ("exited", 2)]


@pytest.mark.parametrize(
    ("options", "seconds"),
    [({"shutdown": 2.5}, 2.5), ({"worker_options": {"shutdown": "brutal_kill"}}, 0)],
)
async def test_shutdown_option_limits_drain(options, seconds, events):
    log = []
    async with open_pool(log, size=1, **options):
        for job in range(10):
            workers.cast(Worker.run_job, job)
    assert trio.current_time() == seconds
    assert len(log) + sum(count for _, count in events.get_drops()) == 10


async def test_stop_handles_earlier_requests_and_fails_later_ones():
    log = []
    async with open_pool(log, size=1), otp.open_mailbox(), trio.open_nursery() as nursery:
        pid = workers.pid
        monitor = otp.monitor("workers")
        for job in range(3):
            workers.cast(Worker.run_job, job)
        nursery.start_soon(otp.stop, "workers")
        await wait_all_tasks_blocked()
        with pytest.raises(otp.ProcessExited, match="before it began"):
            await workers.call(Worker.run_job, 3)
        assert await otp.receive() == otp.Down(monitor, pid, otp.NORMAL)
        assert get_jobs(log) == [0, 1, 2]


# Inspection


async def test_suspended_pool_assigns_nothing():
    log = []
    async with open_pool(log):
        await otp.sys.suspend("workers")
        workers.cast(Worker.run_job, 0)
        await trio.sleep(5)
        status = await otp.sys.get_status("workers")
        assert (status.status, len(status.state["children"])) == ("suspended", 2)
        await otp.sys.resume("workers")
    assert log == [(0, 6)]


async def test_suspended_worker_takes_only_one_request():
    log = []
    async with open_pool(log):
        await otp.sys.suspend(pid := get_worker_pids()[0])
        for job in range(4):
            workers.cast(Worker.run_job, job)
        await trio.sleep(5)
        assert get_jobs(log) == [1, 2, 3]
        await otp.sys.resume(pid)


async def test_snapshot_shows_queue_and_workers():
    async with open_pool():
        for job in range(5):
            workers.cast(Worker.run_job, job)
        await trio.sleep(0.5)
        pool, *others = otp.snapshot("workers")
        assert (pool.type, pool.mailbox, pool.handled) == ("supervisor", 3, 2)
        assert [(info.label, info.busy_seconds) for info in others] == [("1", 0.5), ("2", 0.5)]


async def test_upgrade_changes_code_of_workers_and_their_restarts(import_source):
    source = """
        import trio_otp as otp

        class Server(otp.GenServer):
            @otp.handler
            def get_version(self):
                return {}
    """
    module = import_source(source.format(1))
    async with otp.open_supervisor([otp.pool(module.Server, size=2, name="workers")]) as sup:
        module = import_source(source.format(2))
        assert await otp.sys.upgrade(sup, module) == 2
        otp.send_exit(get_worker_pids()[0], otp.KILL)
        await wait_all_tasks_blocked()
        ref = module.Server.ref("workers")
        assert [await ref.call(module.Server.get_version) for _ in range(4)] == [2] * 4


async def test_idle_pool_holds_no_request():
    class Payload:
        pass

    async with open_pool():
        payload = Payload()
        payload_ref = weakref.ref(payload)
        await otp.call("workers", payload)
        del payload
        await wait_all_tasks_blocked()
        gc.collect()
        assert payload_ref() is None


# Validation


@pytest.mark.parametrize(
    ("target", "options", "error_type", "message"),
    [
        (Counter, {"size": 0}, ValueError, "size must be 1 or more"),
        (Counter, {"size": 1.5}, TypeError, "size must be an int"),
        (Counter, {"strategy": "one_for_all"}, TypeError, "unknown option 'strategy'"),
        (wait_forever, {}, TypeError, "must be GenServers, not wait_forever"),
        (otp.pool(Counter, size=1), {}, TypeError, "not a supervisor"),
        (otp.child(Counter, name="counter"), {}, ValueError, "pass them to otp.pool"),
    ],
)
def test_invalid_pool_raises(target, options, error_type, message):
    with pytest.raises(error_type, match=message):
        otp.pool(target, **{"size": 1, **options})


async def test_pool_rejects_other_children():
    async with open_pool():
        with pytest.raises(TypeError, match="is a pool"):
            otp.DynamicSupervisor.ref("workers").start_soon(wait_forever)


def test_keyed_supervisor_rejects_a_pool():
    with pytest.raises(TypeError, match="requires a GenServer, not a supervisor or a pool"):
        otp.keyed_supervisor(otp.pool(Worker, size=1))
