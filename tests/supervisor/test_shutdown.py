import math
import threading

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import (
    Counter,
    FlakyServer,
    get_statuses,
    make_recording_spec,
    raise_error,
    wait_forever,
)


def get_record_keys(caplog):
    return [(record.otp_path, record.otp_event) for record in caplog.records]


async def run_cleanup(log, seconds):
    try:
        await wait_forever()
    finally:
        with otp.cleanup_scope():
            await trio.sleep(seconds)
            log.append("clean")


async def wait_for_stop_request(log, seconds):
    await otp.stop_requested()
    await trio.sleep(seconds)
    log.append("clean")


@pytest.mark.parametrize("function", [run_cleanup, wait_for_stop_request])
@pytest.mark.parametrize(
    ("shutdown", "cleanup_seconds", "expected_seconds", "expected_to_finish"),
    [
        ("brutal_kill", 1, 0, False),
        (0, 1, 0, False),
        (3, 1, 1, True),
        (3, 9, 3, False),
        (math.inf, 99, 99, True),
        ("infinity", 99, 99, True),
    ],
)
async def test_shutdown_option_bounds_cleanup(
    function, shutdown, cleanup_seconds, expected_seconds, expected_to_finish
):
    log = []
    async with otp.open_supervisor([otp.child(function, log, cleanup_seconds, shutdown=shutdown)]):
        await wait_all_tasks_blocked()
    assert (trio.current_time(), bool(log)) == (expected_seconds, expected_to_finish)


async def test_graceful_is_read_from_option_or_attribute():
    async def sleep_gracefully():
        await trio.sleep(2)

    sleep_gracefully.graceful = True
    children = [otp.child(trio.sleep, 4, graceful=True), sleep_gracefully]
    async with otp.open_supervisor(
        [*children, otp.child(wait_for_stop_request, [], 99, graceful=False)]
    ):
        await wait_all_tasks_blocked()
    assert trio.current_time() == 4


async def test_stop_requested_returns_for_earlier_request():
    async def sleep_then_wait_for_stop():
        await trio.sleep(1)
        async with otp.open_mailbox():
            await otp.stop_requested()

    async with otp.open_supervisor([otp.child(sleep_then_wait_for_stop, graceful=True)]):
        pass
    assert trio.current_time() == 1


async def test_move_on_at_stop_cancels_only_its_scope():
    completion_times = []

    async def run_worker(seconds):
        while True:
            with otp.move_on_at_stop() as waiting:
                await trio.sleep(seconds)
            if waiting.cancelled_caught:
                return
            await trio.sleep(4)
            completion_times.append(trio.current_time())

    async with otp.open_dynamic_supervisor([(run_worker, 1), (run_worker, 99)]):
        await trio.sleep(2)
    assert (completion_times, trio.current_time()) == ([5], 5)


async def test_cleanup_scope_after_crash_is_bounded_by_shutdown():
    async def crash_then_clean_up():
        try:
            await raise_error()
        finally:
            with otp.cleanup_scope() as scope:
                await wait_forever()
            assert scope.cancelled_caught

    async with otp.open_mailbox():
        reason = await otp.spawn(crash_then_clean_up, shutdown=2).wait()
    assert (type(reason), trio.current_time()) == (RuntimeError, 2)


async def test_kill_cancels_cleanup_scope():
    async with otp.open_mailbox():
        pid = otp.spawn(run_cleanup, [], 99, shutdown=math.inf)
        otp.send_exit(pid, "oops")
        await trio.sleep(7)
        otp.send_exit(pid, otp.KILL)
        assert (await pid.wait(), trio.current_time()) == ("oops", 7)


async def test_cleanup_scope_outside_process_times_out_after_five_seconds():
    with trio.move_on_after(1):
        await run_cleanup([], 99)
    assert trio.current_time() == 6


async def run_nested_blocks(log):
    async with otp.open_mailbox():
        otp.spawn(run_cleanup, log, 1)
        async with otp.open_supervisor(
            [make_recording_spec(log, "x", stop_seconds=1), make_recording_spec(log, "y")]
        ) as inner:
            await inner.wait()


async def test_nested_blocks_in_child_stop_in_order():
    log = []
    async with otp.open_supervisor([(run_nested_blocks, log)]):
        await wait_all_tasks_blocked()
        assert otp.whereis("x").path == "root/run_nested_blocks/mailbox/supervisor/x"
    assert log == ["+x", "+y", "-y", "-x", "clean"]


async def test_killing_supervisor_kills_all_descendants(events):
    log = []
    inner = otp.supervisor(
        [make_recording_spec(log, "a"), (run_nested_blocks, log)], id="in", restart="temporary"
    )
    async with otp.open_supervisor([inner]) as supervisor:
        await wait_all_tasks_blocked()
        pids = [otp.whereis(name) for name in "axy"]
        pid = supervisor.which_children()[0].pid
        otp.send_exit(pid, otp.KILL)
        assert await pid.wait() is otp.KILLED
        assert not any(pid.alive for pid in pids)
    assert (log, trio.current_time()) == (["+a", "+x", "+y"], 0)
    assert events.get_by_type(otp.events.CleanupFailed) == []


async def test_supervisor_shutdown_timeout_kills_remaining_children():
    log = []
    inner = otp.supervisor(
        [make_recording_spec(log, "a"), make_recording_spec(log, "b", stop_seconds=4)], shutdown=1
    )
    async with otp.open_supervisor([inner]):
        pass
    assert (log, trio.current_time()) == (["+a", "+b"], 1)


async def test_stuck_child_is_reported_with_stack_and_not_replaced(caplog):
    start_times = []

    async def sleep_shielded():
        start_times.append(trio.current_time())
        with trio.CancelScope(shield=len(start_times) == 1):
            await trio.sleep(30)

    async with otp.open_supervisor([otp.child(sleep_shielded, name="stuck")]):
        otp.send_exit("stuck", otp.KILL)
        await trio.sleep(31)
    assert start_times == [0, 30]
    assert ("root/stuck", "ProcessStuck") in get_record_keys(caplog)
    assert "await trio.sleep(30)" in caplog.text


@pytest.mark.real_clock
async def test_child_stuck_on_thread_is_reported_with_stack():
    release = threading.Event()
    stacks = []

    def on_event(event):
        if isinstance(event, otp.events.ProcessStuck):
            stacks.append(event.stack)
            release.set()

    async def wait_for_thread():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, release.wait)

    with otp.events.subscribe(on_event):
        async with otp.open_supervisor([otp.child(wait_for_thread, shutdown=0)]):
            await wait_all_tasks_blocked()
    assert "to_thread_run_sync" in stacks[0]


async def test_cleanup_error_is_reported_and_stop_continues(caplog):
    log = []

    async def fail_in_cleanup():
        try:
            await wait_forever()
        finally:
            raise KeyError("cleanup failed")

    async with otp.open_supervisor([make_recording_spec(log, "a"), fail_in_cleanup]):
        pass
    assert log == ["+a", "-a"]
    assert get_record_keys(caplog) == [("root/fail_in_cleanup", "CleanupFailed")]
    assert "KeyError" in caplog.text


async def test_error_hidden_by_cancelled_close_is_reported(caplog):
    async def fail_before_close():
        async with trio.open_memory_channel(0)[0]:
            try:
                await wait_forever()
            finally:
                raise KeyError("hidden")

    async with otp.open_supervisor([fail_before_close]):
        pass
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "KeyError: 'hidden'" in record.message


async def test_crash_is_reported_when_terminate_is_killed(caplog):
    async with otp.open_supervisor(
        [make_recording_spec([], "a", stop_seconds=99, restart="temporary")]
    ) as supervisor:
        Counter.ref("a").cast(Counter.crash)
        await trio.sleep(1)
        otp.send_exit("a", otp.KILL)
        await wait_all_tasks_blocked()
        assert get_statuses(supervisor) == {}
    assert "RuntimeError: boom" in caplog.text


async def test_spawned_processes_stop_gracefully_after_children():
    log = []

    async def start_unsupervised():
        await otp.start(make_recording_spec(log, "unsupervised", stop_seconds=1))
        await wait_forever()

    async with otp.open_supervisor(
        [otp.supervisor([make_recording_spec(log, "a"), start_unsupervised])]
    ):
        await wait_all_tasks_blocked()
    assert log == ["+a", "+unsupervised", "-a", "-unsupervised"]


async def test_supervisor_killed_while_stopping_exits_with_killed():
    inner = otp.supervisor([make_recording_spec([], "a", stop_seconds=4)], name="in", shutdown=1)
    async with otp.open_supervisor([inner]):
        pid = otp.whereis("in")
    assert await pid.wait() is otp.KILLED


async def test_continuous_start_soon_cannot_prevent_stop():
    async def add_tasks():
        with pytest.raises(otp.NoProcess):
            while True:
                supervisor.temporary.start_soon(run_cleanup, [], 2)
                await trio.sleep(1)

    async with trio.open_nursery() as nursery, otp.open_supervisor() as supervisor:
        nursery.start_soon(add_tasks)
        await trio.sleep(0.5)
        await supervisor.stop()
    assert trio.current_time() == 4


async def test_error_in_children_method_fails_supervisor_start():
    class Broken(otp.Supervisor):
        def children(self):
            raise KeyError

    with pytest.raises(otp.StartFailed, match=r"root/Broken.*KeyError"):
        async with otp.open_supervisor([Broken]):
            pass


async def test_restart_limit_cancels_pending_restart_before_stopping_siblings():
    error_types = []

    class CrashingServer(otp.GenServer):
        def handle_call(self, request, caller):
            raise ValueError

    class DependentServer(otp.GenServer):
        async def terminate(self, reason):
            try:
                await otp.call("crashing", "goodbye")
            except otp.OtpError as error:
                error_types.append(type(error))

    children = [otp.child(CrashingServer, name="crashing"), DependentServer]
    with pytest.raises(otp.MaxRestartsExceeded):
        async with otp.open_supervisor(children, max_restarts=0):
            with pytest.raises(otp.ProcessExited):
                await otp.call("crashing", "crash")
            await trio.sleep_forever()
    assert error_types == [otp.NoProcess]


@pytest.mark.parametrize("cancellation_count", [1, 2, 5, 50])
@pytest.mark.parametrize("origin", ["function", "subtask", "handler"])
async def test_error_behind_any_number_of_cancellations_is_logged(
    origin, cancellation_count, caplog
):
    # Created outside the `raise` line, so that a logged source line cannot satisfy the assertion.
    error = ValueError("masked error")

    async def fail_during_cancellation(remaining_count=cancellation_count):
        try:
            if remaining_count:
                await fail_during_cancellation(remaining_count - 1)
            await wait_forever()
        finally:
            if not remaining_count:
                raise error
            await trio.lowlevel.checkpoint()

    async def run_in_subtask():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail_during_cancellation)

    async with otp.open_supervisor() as supervisor:
        if origin == "handler":
            ref = await supervisor.start_child(otp.child(Counter, graceful=False))
            ref.cast(Counter.run_function, fail_during_cancellation)
        else:
            await supervisor.start_child(
                run_in_subtask if origin == "subtask" else fail_during_cancellation
            )
        await trio.sleep(1)
    assert "masked error" in caplog.text


async def test_error_behind_cancelled_stream_close_is_logged(caplog):
    error = ValueError("masked error")

    async def fail_during_cancellation():
        stream, _ = trio.testing.memory_stream_pair()
        async with stream:
            try:
                await wait_forever()
            finally:
                raise error

    async with otp.open_supervisor([fail_during_cancellation]):
        await trio.sleep(1)
    assert "masked error" in caplog.text


class FlushingServer(otp.GenServer, shutdown=10):
    """`terminate` calls the server named "store", and appends the result and time to `results`."""

    def __init__(self, results):
        self.results = results

    async def terminate(self, reason):
        store = Counter.ref("store")
        result = await store.call(Counter.increment, 7, wait_for_restart=True, timeout=math.inf)
        self.results.append((result, trio.current_time()))


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("outage_end", "expected_time"), [(0, 3), (4, 7)])
async def test_child_in_backoff_restarts_during_stop_of_later_sibling(
    outage_end, expected_time, is_nested
):
    results = []
    store = otp.child(
        FlakyServer,
        lambda: 0 < trio.current_time() < outage_end,
        name="store",
        backoff=otp.Backoff(2, jitter=0),
    )
    children = [store, otp.child(FlushingServer, results)]
    async with otp.open_supervisor([otp.supervisor(children)] if is_nested else children):
        await trio.sleep(1)
        otp.send_exit("store", otp.KILL)
        await trio.sleep(1)
    assert (results, trio.current_time()) == ([(7, expected_time)], expected_time)
    assert otp.whereis("store") is None


async def test_child_restarted_during_stop_is_stopped_in_its_turn():
    log = []
    children = [
        make_recording_spec(log, "a"),
        make_recording_spec(log, "store", backoff=otp.Backoff(2, jitter=0)),
        make_recording_spec(log, "z", stop_seconds=3),
    ]
    async with otp.open_supervisor(children):
        otp.send_exit("store", otp.KILL)
        await wait_all_tasks_blocked()
    assert " ".join(log) == "+a +store +z +store -z -store -a"


async def test_child_in_backoff_is_not_restarted_after_its_turn_to_stop():
    log = []
    children = [
        make_recording_spec(log, "a", stop_seconds=3),
        make_recording_spec(log, "store", backoff=otp.Backoff(2, jitter=0)),
    ]
    async with otp.open_supervisor(children):
        otp.send_exit("store", otp.KILL)
        await wait_all_tasks_blocked()
    assert (log, trio.current_time()) == (["+a", "+store", "-a"], 3)


async def test_stop_with_permanently_failing_dependency_ends_at_shutdown_timeout():
    results = []
    store = otp.child(
        FlakyServer, lambda: trio.current_time() > 0, name="store", backoff=otp.Backoff(2, jitter=0)
    )
    async with otp.open_supervisor([store, otp.child(FlushingServer, results)]):
        await trio.sleep(1)
        otp.send_exit("store", otp.KILL)
        await wait_all_tasks_blocked()
    assert (results, trio.current_time()) == ([], 11)
