"""`restart_limit`: a dynamic supervisor counts restarts per child unless it is "shared"."""

import logging

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import (
    BackgroundCall,
    Counter,
    FlakyServer,
    get_statuses,
    raise_error,
    wait_forever,
)


async def crash_server(ref, crash_count=1, interval=0):
    for _ in range(crash_count):
        with pytest.raises(otp.ProcessExited):
            await ref.call(Counter.crash)
        await trio.sleep(interval)
        await wait_all_tasks_blocked()


def get_removed_paths(events):
    return [event.path for event in events.get_by_type(otp.events.ChildRemoved)]


async def test_crashes_of_four_dynamic_children_do_not_stop_the_others():
    async with otp.open_supervisor([otp.dynamic_supervisor(name="fleet")]):
        fleet = otp.DynamicSupervisor.ref("fleet")
        devices = [await fleet.start_child(otp.child(Counter, id=index)) for index in range(100)]
        unaffected_pids = [device.pid for device in devices[4:]]
        for device in devices[:4]:
            device.cast(Counter.crash)
        await trio.sleep(1)
        assert fleet.count_children().active == 100
        assert all(pid.alive for pid in unaffected_pids)


@pytest.mark.parametrize("options", [{}, {"restart_limit": "per_child"}], ids=str)
@pytest.mark.parametrize("method_name", ["start_child", "get_or_start"])
async def test_runtime_child_over_restart_limit_is_removed_alone(
    method_name, options, events, caplog
):
    spec = otp.child(Counter, name="faulty")
    async with otp.open_dynamic_supervisor(max_children=2, **options) as supervisor:
        sibling_pid = (await supervisor.start_child(otp.child(Counter, id="sibling"))).pid
        ref = await getattr(supervisor, method_name)(spec)
        await crash_server(ref, 3)
        assert (get_statuses(supervisor)["faulty"], get_removed_paths(events)) == ("running", [])

        await crash_server(ref)
        assert (get_statuses(supervisor), sibling_pid.alive) == ({"sibling": "running"}, True)
        (event,) = events.get_by_type(otp.events.ChildRemoved)
        assert (event.path, event.level) == ("root/faulty", logging.ERROR)
        assert str(event) in caplog.messages
        assert "max_restarts" in str(event)
        with pytest.raises(otp.NoProcess):
            await ref.call(Counter.get_value)

        # Its name and its max_children slot are free, and a new child has a new count.
        await crash_server(await getattr(supervisor, method_name)(spec), 3)
        assert supervisor.count_children().active == 2


async def test_per_child_count_is_separate_for_children_with_equal_ids():
    async with otp.open_dynamic_supervisor(max_restarts=1) as supervisor:
        for _ in range(3):
            await crash_server(await supervisor.start_child(Counter))
        assert supervisor.count_children().active == 3


async def test_per_child_restarts_expire_after_max_seconds(events):
    async with otp.open_dynamic_supervisor(max_restarts=1, max_seconds=5) as supervisor:
        ref = await supervisor.start_child(Counter)
        await crash_server(ref, 10, interval=6)
        assert (await ref.call(Counter.get_value), get_removed_paths(events)) == (0, [])


async def test_removal_fails_calls_and_reports_casts_queued_for_restart(events):
    spec = otp.child(FlakyServer, lambda: trio.current_time() > 1, None, 1, name="faulty")
    async with otp.open_dynamic_supervisor(max_restarts=2) as supervisor:
        ref = await supervisor.start_child(spec)
        async with trio.open_nursery() as nursery:
            otp.send_exit(ref, otp.KILL)
            await wait_all_tasks_blocked()
            ref.cast(Counter.increment)
            call = BackgroundCall(nursery, ref.call, Counter.get_value)
        assert (type(call.result), call.end_time) == (otp.NoProcess, 3)
        assert (get_statuses(supervisor), get_removed_paths(events)) == ({}, ["root/faulty"])
    assert sum(count for _, count in events.get_drops()) == 1


async def test_runtime_child_over_backoff_max_attempts_is_removed_alone(events):
    backoff = otp.Backoff(1, jitter=0, max_attempts=2)
    spec = otp.child(FlakyServer, lambda: trio.current_time() > 0, name="faulty", backoff=backoff)
    async with otp.open_dynamic_supervisor([otp.child(Counter, id="sibling")]) as supervisor:
        otp.send_exit(await supervisor.start_child(spec), otp.KILL)
        await trio.sleep(60)
        assert get_statuses(supervisor) == {"sibling": "running"}
    assert get_removed_paths(events) == ["root/faulty"]


async def test_runtime_subtree_over_restart_limit_is_removed_alone(events):
    subtree = otp.supervisor([(raise_error, None, 1)], id="subtree", max_restarts=0)
    async with otp.open_dynamic_supervisor([otp.child(Counter, id="sibling")]) as supervisor:
        await supervisor.start_child(subtree)
        await trio.sleep(60)
        assert get_statuses(supervisor) == {"sibling": "running"}
    assert get_removed_paths(events) == ["root/subtree"]


async def test_declared_children_are_counted_separately_and_escalate(events):
    children = [otp.child(Counter, name=name) for name in "abcd"]
    with pytest.raises(otp.MaxRestartsExceeded):
        async with otp.open_dynamic_supervisor(children):
            for name in "abcd":
                await crash_server(Counter.ref(name), 3)
            await trio.sleep(1)
            Counter.ref("a").cast(Counter.crash)
            await wait_forever()
    assert (trio.current_time(), get_removed_paths(events)) == (1, [])


@pytest.mark.parametrize("method_name", ["start_soon", "start"])
async def test_task_over_restart_limit_escalates(method_name, events):
    async def crash_after_start(task_status=trio.TASK_STATUS_IGNORED):
        task_status.started()
        await raise_error(delay=1)

    with pytest.raises(otp.MaxRestartsExceeded):
        async with otp.open_dynamic_supervisor() as supervisor:
            if method_name == "start":
                await supervisor.start(crash_after_start)
            else:
                supervisor.start_soon(crash_after_start)
    assert (trio.current_time(), get_removed_paths(events)) == (4, [])


class SharedLimitSupervisor(otp.DynamicSupervisor, restart_limit="shared"):
    pass


@pytest.mark.parametrize(
    "make_spec",
    [
        pytest.param(lambda: otp.dynamic_supervisor(restart_limit="shared"), id="option"),
        pytest.param(lambda: SharedLimitSupervisor, id="class_keyword"),
        pytest.param(otp.supervisor, id="static_supervisor"),
    ],
)
async def test_shared_restart_limit_counts_all_children_together(make_spec, events):
    async with otp.open_supervisor() as root:
        pid = (await root.start_child(otp.child(make_spec(), restart="temporary"))).pid
        supervisor = otp.Supervisor.ref(pid)
        refs = [await supervisor.start_child(otp.child(Counter, id=index)) for index in range(5)]
        for ref in refs[:3]:
            await crash_server(ref)
        assert pid.alive
        await crash_server(refs[3])
        assert (pid.alive, refs[4].pid) == (False, None)
    assert get_removed_paths(events) == []


def test_restart_limit_rejects_unknown_value():
    with pytest.raises(ValueError, match=r"restart_limit.*per_child"):
        otp.dynamic_supervisor(restart_limit="global")


async def test_task_rejected_by_max_children_gives_warning_event(events, caplog):
    async with otp.open_dynamic_supervisor(max_children=1) as supervisor:
        for _ in range(3):
            supervisor.temporary.start_soon(trio.sleep, 1)
    rejections = events.get_by_type(otp.events.TaskRejected)
    assert [event.level for event in rejections] == [logging.WARNING] * 2
    assert "max_children=1" in caplog.text
