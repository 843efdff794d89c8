import math
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import (
    BackgroundCall,
    Counter,
    FlakyServer,
    RecordingServer,
    get_statuses,
    make_recording_spec,
    raise_error,
    wait_forever,
)


class ConfiguredServer(Counter, restart="transient", shutdown=10):
    pass


def test_child_accepts_every_spec_form():
    spec = otp.child(ConfiguredServer, 1)
    assert (spec.id, spec.modules, spec.args) == (
        ConfiguredServer,
        (__name__, Counter.__module__),
        (1,),
    )
    assert {spec, otp.child(ConfiguredServer, 1)} == {spec}
    assert (
        otp.child((ConfiguredServer, 1))
        == otp.child(partial(ConfiguredServer, 1))
        == otp.child(ConfiguredServer, 1)
    )
    assert (otp.child(ConfiguredServer).restart, otp.child(ConfiguredServer).shutdown) == (
        "transient",
        10,
    )
    assert otp.child(partial(ConfiguredServer, value=3)).kwargs == {"value": 3}
    assert otp.child(wait_forever, name="n").id == "n"
    assert otp.child(otp.child(wait_forever, name="n"), name="m").id == "m"
    assert otp.child(otp.child(wait_forever, id="i"), name="m").id == "i"
    assert otp.child(wait_forever, shutdown="infinity").shutdown == math.inf
    assert (
        otp.child(wait_forever, type="supervisor").shutdown == otp.supervisor().shutdown == math.inf
    )
    assert otp.child(wait_forever, modules=[math, "os"]).modules == ("math", "os")
    assert (otp.child(wait_forever).shutdown, otp.child(wait_forever).restart) == (5, "permanent")
    assert otp.dynamic_supervisor(name="pool").id == "pool"
    with pytest.raises(AttributeError):
        otp.child(wait_forever).restart = "temporary"
    assert "hunter2" not in repr(otp.child(Counter, "hunter2"))


def test_child_spec_classmethod_customizes_spec():
    class Shard(Counter):
        @classmethod
        def child_spec(cls, number):
            return otp.child(cls, number * 10, name=f"shard-{number}")

    spec = otp.child(Shard, 2, shutdown=1)
    assert (spec.id, spec.args, spec.shutdown) == ("shard-2", (20,), 1)
    assert ConfiguredServer.child_spec(5) == otp.child(ConfiguredServer, 5)


async def test_supervisor_class_is_instantiated_for_every_start():
    log = []

    class App(otp.Supervisor, strategy="one_for_all", name="app"):
        def __init__(self, limit):
            self.max_restarts = limit

        async def children(self):
            log.append("children")
            return [make_recording_spec(log, "a"), make_recording_spec(log, "b")]

    async with otp.open_supervisor([(App, 1)]) as top:
        assert top.count_children() == otp.ChildCounts(1, 1, 1, 0)
        for _ in range(2):
            otp.send_exit("a", otp.KILL)
            await wait_all_tasks_blocked()
        assert [child.restarts for child in top.which_children()] == [1]
        assert get_statuses(App.ref("app")) == {"a": "running", "b": "running"}
    assert " ".join(log) == "children +a +b -b +a +b -b children +a +b -b -a"


async def test_supervisor_children_can_return_ignore():
    class Disabled(otp.Supervisor):
        def children(self):
            return otp.IGNORE

    async with otp.open_supervisor([Disabled, otp.Supervisor, otp.DynamicSupervisor]) as supervisor:
        assert list(get_statuses(supervisor).values()) == ["stopped", "running", "running"]


async def test_function_child_start_waits_for_task_status():
    log = []

    async def start_slowly(task_status=trio.TASK_STATUS_IGNORED):
        await trio.sleep(2)
        task_status.started()
        with pytest.raises(RuntimeError, match="started"):
            task_status.started()
        await wait_forever()

    async def exit_normally(result, task_status):
        return result

    async with otp.open_supervisor(
        [start_slowly, (exit_normally, otp.IGNORE), make_recording_spec(log, "a")]
    ) as supervisor:
        assert trio.current_time() == 2
        with pytest.raises(otp.StartFailed, match="task_status"):
            await supervisor.start(exit_normally, None)


async def test_which_children_returns_during_slow_start():
    async with otp.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        nursery.start_soon(
            supervisor.start_child, make_recording_spec([], "slow", start_seconds=10)
        )
        await trio.sleep(1)
        assert get_statuses(supervisor) == {"slow": "starting"}
        assert supervisor.count_children() == otp.ChildCounts(1, 1, 0, 1)
        second = BackgroundCall(nursery, supervisor.start_child, Counter)
    assert second.end_time == 10


async def test_failed_startup_rolls_back_and_names_child():
    log = []
    broken = otp.supervisor([otp.child(FlakyServer, lambda: True, id="db")], id="inner")
    with pytest.raises(otp.StartFailed, match=r"root/inner/db.*ConnectionError") as raised:
        async with otp.open_supervisor(
            [make_recording_spec(log, "a"), make_recording_spec(log, "b"), broken, wait_forever]
        ):
            pytest.fail("the body ran")
    assert (raised.value.id, raised.value.reason.id) == ("inner", "db")
    assert log == ["+a", "+b", "-b", "-a"]


async def test_child_management_accepts_ref_or_pid():
    async with otp.open_supervisor() as supervisor:
        ref = await supervisor.start_child(otp.child(Counter, 5, id="c"))
        await supervisor.terminate_child(ref.pid)
        assert ref.pid is None
        with pytest.raises(otp.NoProcess, match="root/c"):
            await ref.call(Counter.get_value)
        assert await supervisor.restart_child(ref) == ref
        assert await ref.call(Counter.get_value) == 5
        await supervisor.terminate_child(ref)
        await supervisor.delete_child(ref)
        with pytest.raises(otp.ChildError, match="root"):
            await supervisor.restart_child(ref)
    with pytest.raises(otp.NoProcess):
        supervisor.which_children()


async def test_supervisor_drops_messages_and_rejects_calls(events):
    async with otp.open_supervisor([Counter]) as supervisor:
        otp.send(supervisor, "hello")
        otp.send_interval(supervisor, "tick", 1)
        with pytest.raises(TypeError, match="handle"):
            await otp.call(supervisor, "hello")
        await trio.sleep(2.5)
        with pytest.raises(TypeError, match="supervisor"):
            otp.Supervisor.ref(supervisor.which_children()[0].pid).count_children()
    assert events.get_drops() == [("unhandled", 1)] * 3


async def test_dynamic_supervisor_starts_and_stops_children_concurrently():
    async with otp.open_dynamic_supervisor() as supervisor:
        async with trio.open_nursery() as nursery:
            for label in "abcd":
                nursery.start_soon(
                    supervisor.start_child,
                    make_recording_spec([], label, start_seconds=2, stop_seconds=3),
                )
        assert trio.current_time() == 2
        async with trio.open_nursery() as nursery:
            for label in "aab":
                nursery.start_soon(supervisor.terminate_child, label)
        assert trio.current_time() == 5
        assert get_statuses(supervisor) == {"c": "running", "d": "running"}
    assert trio.current_time() == 8


async def test_dynamic_supervisor_accepts_initial_children():
    log = []
    pool = [otp.child(RecordingServer, log, "w", 2, 3)] * 4
    async with otp.open_supervisor([otp.dynamic_supervisor(pool, name="pool")]):
        assert (log, trio.current_time()) == (["+w"] * 4, 2)
    assert trio.current_time() == 5
    with pytest.raises(otp.StartFailed, match="root/FlakyServer"):
        async with otp.open_dynamic_supervisor(
            [*pool, otp.child(FlakyServer, lambda: True, None, 4)]
        ):
            pass
    assert (log.count("-w"), trio.current_time()) == (8, 12)
    with pytest.raises(ValueError, match="max_children=3"):
        otp.dynamic_supervisor(pool, max_children=3)


@pytest.mark.parametrize("name", ["room", otp.Via(otp.Registry(), "room"), None])
async def test_get_or_start_with_concurrent_callers_starts_one_instance(name):
    log = []
    spec = otp.child(RecordingServer, log, "room", 1, 2, name=name, id="id", restart="transient")
    async with otp.open_dynamic_supervisor() as supervisor:

        async def get_concurrently():
            async with trio.open_nursery() as nursery:
                callers = [BackgroundCall(nursery, supervisor.get_or_start, spec) for _ in range(5)]
            (ref,) = {caller.result for caller in callers}
            return ref

        ref = await get_concurrently()
        assert await supervisor.get_or_start(spec) == ref
        ref.cast(Counter.stop_self)
        await wait_all_tasks_blocked()
        assert await (await get_concurrently()).call(Counter.get_value) == 0
        assert (log, trio.current_time()) == (["+room", "-room", "+room"], 4)

        otp.send_exit(ref := await supervisor.get_or_start(spec), otp.KILL)
        assert await get_concurrently() == ref
        assert supervisor.count_children().specs == 1


async def test_get_or_start_failure_raises_in_every_caller():
    spec = otp.child(FlakyServer, lambda: True, None, 1, name="db")
    async with otp.open_dynamic_supervisor() as supervisor, trio.open_nursery() as nursery:
        callers = [BackgroundCall(nursery, supervisor.get_or_start, spec) for _ in range(2)]
    assert [type(caller.result) for caller in callers] == [otp.StartFailed] * 2


async def test_suspended_supervisor_restarts_only_after_resume():
    async with otp.open_supervisor([otp.child(Counter, name="c")]) as supervisor:
        await otp.sys.suspend(supervisor)
        otp.send_exit("c", otp.KILL)
        await trio.sleep(1)
        assert get_statuses(supervisor) == {"c": "restarting"}
        await otp.sys.resume(supervisor)
        assert await Counter.ref("c").call(Counter.get_value) == 0


async def test_start_child_waits_for_restart_in_progress():
    async with otp.open_supervisor([make_recording_spec([], "a", start_seconds=2)]) as supervisor:
        await wait_all_tasks_blocked()
        otp.send_exit("a", otp.KILL)
        await trio.sleep(1)
        await supervisor.start_child(Counter)
        assert trio.current_time() == 4


async def test_child_crashing_without_checkpoint_does_not_starve_loop(caplog):
    crashes = []

    async def always_failing():
        crashes.append(None)
        raise RuntimeError

    async with otp.open_supervisor([always_failing], max_restarts=10**9):
        for _ in range(500):
            await trio.lowlevel.checkpoint()
    assert 100 < len(crashes) < 600
    assert len(caplog.records) <= 21


async def test_child_crashing_immediately_after_start_does_not_block_startup():
    crashes = [RuntimeError()]

    async def crash_once():
        if crashes:
            raise crashes.pop()
        await wait_forever()

    async with otp.open_supervisor([crash_once, Counter]) as supervisor:
        await wait_all_tasks_blocked()
        assert get_statuses(supervisor) == {crash_once: "running", Counter: "running"}


async def test_child_with_name_in_use_fails_to_start():
    async with otp.open_mailbox(name="taken") as own_pid:
        with pytest.raises(otp.StartFailed) as raised:
            async with otp.open_supervisor([otp.child(raise_error, name="taken")]):
                pass
    assert raised.value.reason.pid is own_pid


async def test_get_or_start_requires_key_and_finds_duplicate_id():
    async with otp.open_dynamic_supervisor() as supervisor:
        with pytest.raises(ValueError, match=r"name.*id"):
            await supervisor.get_or_start(otp.child(Counter, 1))
        duplicates = [
            await supervisor.start_child(otp.child(Counter, id="duplicate")) for _ in range(3)
        ]
        await supervisor.terminate_child(duplicates[2])
        await supervisor.terminate_child("duplicate")
        assert await supervisor.get_or_start(otp.child(Counter, id="duplicate")) == duplicates[1]
        supervisor.start_soon(trio.sleep, 1, name="taken")
        with pytest.raises(otp.AlreadyStarted):
            supervisor.start_soon(trio.sleep, 1, name="taken")
