"""A supervisor's decisions when exits, requests and stops are concurrent."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import (
    BackgroundCall,
    Counter,
    get_statuses,
    make_recording_spec,
    wait_forever,
)


def get_decisions(events):
    return [
        (event.path, event.action) for event in events.get_by_type(otp.events.SupervisorDecided)
    ]


async def test_simultaneous_crashes_cause_one_group_restart(events):
    async with otp.open_supervisor(
        [make_recording_spec([], x) for x in "abc"], strategy="one_for_all"
    ) as supervisor:
        await otp.sys.suspend(supervisor)
        for name in "ab":
            otp.send_exit(name, otp.KILL)
            await wait_all_tasks_blocked()
        await otp.sys.resume(supervisor)
        await wait_all_tasks_blocked()
        assert [child.restarts for child in supervisor.which_children()] == [1, 1, 1]
    assert get_decisions(events) == [("root/a", "restart")]


async def test_child_with_unprocessed_exit_has_status_stopped(events):
    children = [
        otp.child(Counter, id="a", restart="transient"),
        otp.child(Counter, id="b", restart="transient", significant=True),
    ]
    async with otp.open_supervisor(children, auto_shutdown="any_significant") as supervisor:
        first, second = (child.pid for child in supervisor.which_children())
        await supervisor.terminate_child("a")
        ref = await supervisor.restart_child("a")
        await otp.sys.suspend(supervisor)
        await otp.stop(ref)
        assert (get_statuses(supervisor), ref.pid) == ({"a": "stopped", "b": "running"}, None)
        with pytest.raises(otp.NoProcess, match="root/a"):
            await ref.call(Counter.get_value)
        await otp.sys.resume(supervisor)
        await otp.stop(second)
        await wait_forever()
    assert not first.alive
    assert get_decisions(events) == [("root/a", "leave"), ("root/b", "shut_down")]


async def test_last_exit_is_not_replaced_by_normal_exit():
    async with otp.open_supervisor([otp.child(Counter, name="c")]):
        await otp.stop("c", "oops")
        await otp.stop("c")
        await wait_all_tasks_blocked()
        assert otp.snapshot()["root/c"].last_exit == "'oops'"


async def test_group_restart_during_slow_start_keeps_queued_messages():
    slow_child = make_recording_spec(
        [], "db", start_seconds=3, backoff=otp.Backoff(1, jitter=0), graceful=False
    )
    async with otp.open_supervisor(
        [make_recording_spec([], "a"), slow_child], strategy="rest_for_one"
    ):
        otp.send_exit("db", otp.KILL)
        await trio.sleep(2)
        Counter.ref("db").cast(Counter.increment)
        otp.send_exit("a", otp.KILL)
        await wait_all_tasks_blocked()
        assert await Counter.ref("db").call(Counter.get_value) == 1


async def test_killed_supervisor_fails_waiting_calls_and_restarts_nothing(events):
    backoff_child = otp.child(Counter, name="w", backoff=otp.Backoff(30))
    inner = otp.supervisor(
        [backoff_child, make_recording_spec([], "a")], name="in", restart="temporary"
    )
    async with otp.open_supervisor([inner]), trio.open_nursery() as nursery:
        otp.send_exit("w", otp.KILL)
        call = BackgroundCall(
            nursery, Counter.ref("w").call, Counter.get_value, wait_for_restart=True
        )
        await wait_all_tasks_blocked()
        otp.send_exit("in", otp.KILL)
        otp.send_exit("a", otp.KILL)
        await wait_all_tasks_blocked()
    assert (type(call.result), call.end_time) == (otp.NoProcess, 0)
    assert [path for path, _ in get_decisions(events)] == ["root/in/w", "root/in"]


async def test_stop_during_group_restart_completes_only_immediate_starts():
    log = []
    children = [make_recording_spec(log, "a"), make_recording_spec(log, "b", stop_seconds=2)]
    async with otp.open_supervisor(children, strategy="one_for_all"):
        otp.send_exit("a", otp.KILL)
        await trio.sleep(1)
    assert " ".join(log) == "+a +b -b +a +b -b -a"


async def ignore_cancellation():
    with trio.CancelScope(shield=True):
        await trio.sleep(20)


async def test_exit_signal_starts_shutdown_timer_and_stuck_process_is_reported_once(events):
    async with otp.open_mailbox():
        pid = otp.spawn(ignore_cancellation, shutdown=3)
        otp.send_exit(pid, "oops")
        await trio.sleep(3.5)
        assert [type(event) for event in events[2:]] == [otp.events.ShutdownTimedOut]
        for _ in range(3):
            otp.send_exit(pid, otp.KILL)
            otp.send_exit(pid, "again")
            await trio.sleep(4)
        assert await pid.wait() == "oops"
    assert len(events.get_by_type(otp.events.ProcessStuck)) == 1


async def test_kill_replaces_shutdown_deadline(events):
    async with otp.open_mailbox():
        pid = otp.spawn(ignore_cancellation, shutdown=9)
        otp.send_exit(pid, "oops")
        await trio.sleep(1)
        otp.send_after(pid, "sorts the pending deadlines", 1)
        await trio.sleep(2)
        otp.send_exit(pid, otp.KILL)
    assert [type(event) for event in events if event.level >= 30] == [otp.events.ProcessStuck]


async def test_stop_fails_calls_waiting_for_restart_when_their_child_is_stopped():
    backoff_child = otp.child(Counter, name="w", backoff=otp.Backoff(30, jitter=0))
    async with trio.open_nursery() as nursery:
        async with otp.open_supervisor(
            [backoff_child, make_recording_spec([], "slow", stop_seconds=3)]
        ):
            otp.send_exit("w", otp.KILL)
            call = BackgroundCall(
                nursery, Counter.ref("w").call, Counter.get_value, wait_for_restart=True
            )
            await wait_all_tasks_blocked()
    assert (type(call.result), call.end_time, trio.current_time()) == (otp.NoProcess, 3, 3)


@pytest.mark.parametrize("retry_is_due", [True, False])
async def test_group_restart_supersedes_pending_retry(retry_is_due, events):
    log = []
    backoff_child = make_recording_spec(log, "b", backoff=otp.Backoff(2, jitter=0))
    async with otp.open_supervisor(
        [make_recording_spec(log, "a"), backoff_child], strategy="rest_for_one"
    ) as supervisor:
        otp.send_exit("b", otp.KILL)
        await wait_all_tasks_blocked()
        await otp.sys.suspend(supervisor)
        otp.send_exit("a", otp.KILL)
        await trio.sleep(3 if retry_is_due else 1)
        await otp.sys.resume(supervisor)
        await trio.sleep(9)
        assert (log, get_statuses(supervisor)) == (
            ["+a", "+b", "+a", "+b"],
            {"a": "running", "b": "running"},
        )
    assert [event.delay for event in events.get_by_type(otp.events.SupervisorDecided)] == [2, 0]


async def test_group_restart_reserves_name_of_stopped_sibling():
    children = [make_recording_spec([], "a", start_seconds=2), make_recording_spec([], "b")]
    async with otp.open_supervisor(children, strategy="one_for_all") as supervisor:
        await supervisor.terminate_child("b")
        otp.send_exit("a", otp.KILL)
        await wait_all_tasks_blocked()
        assert await Counter.ref("b").call(Counter.get_value) == 0


async def test_terminate_child_after_kill_cancels_restart():
    async with otp.open_dynamic_supervisor(
        [otp.child(ignore_cancellation, name="s")]
    ) as supervisor:
        otp.send_exit("s", otp.KILL)
        with trio.move_on_after(1):
            await supervisor.terminate_child("s")
        with pytest.raises(otp.NoProcess):
            otp.send("s", "hello")
