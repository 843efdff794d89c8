"""A code change applies everything in a supervisor's new definition."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import Counter, get_statuses, make_recording_spec


def define_supervisor(children, base=otp.Supervisor, **options):
    return type("App", (base,), {"children": lambda self: children}, name="app", **options)


async def change_definition(new_class):
    await otp.sys.suspend("app")
    try:
        await otp.sys.change_code("app", new_class)
    finally:
        await otp.sys.resume("app")


def get_child_ids():
    return [child.id for child in otp.Supervisor.ref("app").which_children()]


@pytest.mark.parametrize(
    ("new_ids", "expected_ids"),
    [("axbc", "axbc"), ("cba", "cba"), ("cx", "cxab"), ("", "abc")],
    ids=["insert", "reverse", "omit", "omit_all"],
)
async def test_change_code_orders_new_list_first_then_omitted_children(new_ids, expected_ids):
    log = []

    def define_version(child_ids):
        return define_supervisor([make_recording_spec(log, child_id) for child_id in child_ids])

    async with otp.open_supervisor([define_version("abc")]):
        await change_definition(define_version(new_ids))
        assert (get_child_ids(), log) == (list(expected_ids), ["+a", "+b", "+c"])
        if "x" in new_ids:
            await otp.Supervisor.ref("app").restart_child("x")
        log.clear()
    assert log == [f"-{child_id}" for child_id in reversed(expected_ids)]


async def test_rest_for_one_follows_new_order_after_change_code():
    log = []
    children = [make_recording_spec(log, child_id) for child_id in "abc"]
    async with otp.open_supervisor([define_supervisor(children)]):
        await change_definition(define_supervisor(children[::-1], strategy="rest_for_one"))
        log.clear()
        otp.send_exit("b", otp.KILL)
        await wait_all_tasks_blocked()
        assert log == ["-a", "+b", "+a"]


@pytest.mark.parametrize(
    ("auto_shutdown", "old_significant", "new_significant", "expected_alive"),
    [
        ("any_significant", "", "a", False),
        ("any_significant", "a", "b", True),
        ("all_significant", "ab", "a", False),
        ("all_significant", "a", "ab", True),
    ],
)
async def test_change_code_applies_significant_to_running_children(
    auto_shutdown, old_significant, new_significant, expected_alive
):
    def define_version(significant_names):
        children = [
            otp.child(
                Counter, name=name, restart="transient", significant=name in significant_names
            )
            for name in "ab"
        ]
        return define_supervisor(children, auto_shutdown=auto_shutdown)

    async with otp.open_supervisor([define_version(old_significant)]):
        pid = otp.whereis("app")
        await change_definition(define_version(new_significant))
        await otp.stop("a")
        await wait_all_tasks_blocked()
        assert pid.alive is expected_alive


@pytest.mark.parametrize("base", [otp.Supervisor, otp.DynamicSupervisor])
@pytest.mark.parametrize(
    ("old_shutdown", "new_shutdown", "expected_seconds"),
    [(1, 20, 10), (20, 1, 1), (20, "brutal_kill", 0), ("brutal_kill", 20, 10)],
)
async def test_change_code_applies_shutdown_to_running_children(
    old_shutdown, new_shutdown, expected_seconds, base
):
    def define_version(shutdown):
        child = make_recording_spec([], "a", stop_seconds=10, shutdown=shutdown)
        return define_supervisor([child], base)

    async with otp.open_supervisor([define_version(old_shutdown)]):
        await change_definition(define_version(new_shutdown))
    assert trio.current_time() == expected_seconds


async def test_change_code_applies_children_of_dynamic_supervisor():
    old_class = define_supervisor([otp.child(Counter, 1, name="a")], otp.DynamicSupervisor)
    new_children = [otp.child(Counter, 2, name="a"), otp.child(Counter, name="b")]
    async with otp.open_supervisor([old_class]):
        await otp.DynamicSupervisor.ref("app").start_child(otp.child(Counter, name="runtime"))
        pids = [otp.whereis("a"), otp.whereis("runtime")]
        await change_definition(define_supervisor(new_children, otp.DynamicSupervisor))
        await wait_all_tasks_blocked()
        assert sorted(get_child_ids()) == ["a", "b", "runtime"]
        assert all(pid.alive for pid in pids)
        # A dynamic supervisor has no restart_child, so a new child is of use only if it runs.
        assert get_statuses(otp.DynamicSupervisor.ref("app"))["b"] == "running"
        otp.send_exit("a", otp.KILL)
        assert await Counter.ref("a").call(Counter.get_value) == 2


async def test_change_code_does_not_duplicate_unnamed_dynamic_children():
    async with otp.open_supervisor([define_supervisor([Counter] * 2, otp.DynamicSupervisor)]):
        for child_count in (2, 3):
            await change_definition(
                define_supervisor([Counter] * child_count, otp.DynamicSupervisor)
            )
            assert len(get_child_ids()) == child_count


async def test_change_code_with_invalid_children_changes_nothing():
    a, b = (otp.child(Counter, id=child_id) for child_id in "ab")
    async with otp.open_supervisor([define_supervisor([a, b])]):
        with pytest.raises(ValueError, match="id"):
            await change_definition(define_supervisor([b, a, a], strategy="one_for_all"))
        assert get_child_ids() == ["a", "b"]
        assert (await otp.sys.get_status("app")).state["strategy"] == "one_for_one"
