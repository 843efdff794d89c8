import dataclasses
import json

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp


class Worker(otp.GenServer):
    @otp.handler
    def ping(self):
        return "pong"

    @otp.handler
    async def sleep(self, seconds):
        await trio.sleep(seconds)

    @otp.handler
    def crash(self):
        raise ValueError("boom")


class SlowStarter(Worker):
    async def init(self):
        await trio.sleep(10)


class SlowStopper(Worker):
    async def terminate(self, reason):
        await trio.sleep(2)


async def crash_worker(name):
    with pytest.raises(otp.ProcessExited):
        await Worker.ref(name).call(Worker.crash)


def get_outline(snapshot):
    return [(info.depth, info.path, info.status) for info in snapshot]


async def test_process_info_reports_every_field(autojump_clock):
    async with otp.open_supervisor([otp.child(Worker, name="w")]):
        await crash_worker("w")
        worker = Worker.ref("w")
        await worker.call(Worker.ping)
        await trio.sleep(90)
        for _ in range(3):
            worker.cast(Worker.sleep, 1)
        await wait_all_tasks_blocked()
        assert otp.snapshot()["root/w"] == otp.ProcessInfo(
            path="root/w",
            label="w",
            depth=1,
            pid=worker.pid,
            type="worker",
            status="running",
            restarts=1,
            uptime=90,
            mailbox=2,
            handled=2,
            last_exit="ValueError: boom",
            healthy=True,
            busy_seconds=0,
        )


async def test_snapshot_includes_nested_blocks_spawned_processes_and_other_roots(autojump_clock):
    async def run_inner_supervisor(task_status):
        async with otp.open_supervisor([Worker], id="inner"):
            task_status.started()
            await trio.sleep_forever()

    async def run_other_root(task_status):
        async with otp.open_server(Worker, name="standalone"):
            task_status.started()
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        await nursery.start(run_other_root)
        async with otp.open_supervisor([run_inner_supervisor, otp.dynamic_supervisor(id="pool")]):
            otp.spawn(trio.sleep_forever)
            assert [(info.depth, info.path) for info in otp.snapshot()] == [
                (0, "standalone"),
                (0, "root"),
                (1, "root/run_inner_supervisor"),
                (2, "root/run_inner_supervisor/inner"),
                (3, "root/run_inner_supervisor/inner/Worker"),
                (1, "root/pool"),
                (0, "sleep_forever"),
            ]
        nursery.cancel_scope.cancel()


async def test_snapshot_with_address_returns_subtree(autojump_clock):
    branch = otp.supervisor([otp.child(Worker, name="w")], name="branch")
    async with otp.open_supervisor([branch, Worker]) as supervisor:
        assert get_outline(otp.snapshot("branch")) == [
            (0, "root/branch", "running"),
            (1, "root/branch/w", "running"),
        ]
        assert otp.snapshot(supervisor) == otp.snapshot()
        assert otp.snapshot(otp.whereis("w")) == otp.snapshot("w")
        with pytest.raises(otp.NoProcess, match="missing"):
            otp.snapshot("missing")
        with pytest.raises(TypeError, match="address"):
            otp.snapshot(7)
        with pytest.raises(KeyError):
            otp.snapshot()["root/missing"]


async def test_snapshot_is_immutable(autojump_clock):
    async with otp.open_supervisor([otp.child(Worker, name="w")]):
        before = otp.snapshot()
        await crash_worker("w")
    assert before["root/w"].restarts == 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        before.processes = ()


async def test_snapshot_without_processes_is_unhealthy(autojump_clock):
    snapshot = otp.snapshot()
    assert snapshot.to_dict() == {"healthy": False, "processes": []}
    assert str(snapshot).startswith("PROCESS")


async def test_snapshot_during_startup_and_shutdown_is_unhealthy(autojump_clock):
    async def run_application():
        async with otp.open_supervisor([SlowStarter, SlowStopper]):
            await trio.sleep(10)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_application)
        await trio.sleep(1)
        starting = otp.snapshot()
        await trio.sleep(10)
        running = otp.snapshot()
        await trio.sleep(10)
        stopping = otp.snapshot()
    assert [info.status for info in starting] == ["starting", "starting", "waiting"]
    assert [info.status for info in stopping] == ["stopping", "running", "stopping"]
    assert (starting.healthy, running.healthy, stopping.healthy) == (False, True, False)


async def test_snapshot_during_backoff_is_unhealthy(autojump_clock):
    spec = otp.child(SlowStarter, name="w", backoff=otp.Backoff(initial=5, jitter=0))
    async with otp.open_supervisor([spec, otp.child(Worker, name="other")]):
        await crash_worker("w")
        await trio.sleep(1)
        assert get_outline(otp.snapshot("w")) == [(0, "root/w", "restarting")]
        assert otp.snapshot("w")["root/w"].pid is None
        assert not otp.snapshot().healthy
        assert otp.snapshot("other").healthy
        await trio.sleep(5)
        assert otp.snapshot()["root/w"].status == "starting"
        assert not otp.snapshot().healthy
        await trio.sleep(10)
        assert otp.snapshot().healthy


async def test_snapshot_with_starting_and_stopping_runtime_children_is_healthy(autojump_clock):
    async with otp.open_supervisor([otp.dynamic_supervisor(name="pool")]) as supervisor:
        pool = otp.DynamicSupervisor.ref("pool")
        stopped = await supervisor.start_child(Worker)
        await supervisor.terminate_child(stopped)
        stopping_child = await pool.start_child(SlowStopper)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pool.start_child, otp.supervisor([SlowStarter, Worker]))
            nursery.start_soon(pool.terminate_child, stopping_child)
            await trio.sleep(1)
            snapshot = otp.snapshot()
        statuses = {"running", "starting", "waiting", "stopping", "stopped"}
        assert {info.status for info in snapshot} == statuses
        assert snapshot.healthy
        assert not otp.snapshot(stopped).healthy


async def test_snapshot_with_suspended_server_is_unhealthy(autojump_clock):
    async with otp.open_supervisor([otp.child(Worker, name="w")]):
        await otp.sys.suspend("w")
        assert otp.snapshot()["root/w"].status == "suspended"
        assert not otp.snapshot().healthy


async def test_snapshot_renders_as_text_mermaid_and_json(autojump_clock):
    children = [otp.supervisor([otp.child(Worker, name="a_1"), Worker], id="pair"), Worker]
    async with otp.open_supervisor(children) as supervisor:
        await crash_worker("a_1")
        await supervisor.terminate_child(Worker)
        await trio.sleep(3700)
        snapshot = otp.snapshot()
    assert str(snapshot).splitlines() == [
        "PROCESS       PID  STATUS   RESTARTS  UPTIME  MAILBOX  LAST EXIT",
        "root            1  running         0   1h01m        0",
        "├─ pair         2  running         0   1h01m        0",
        "│  ├─ a_1       6  running         1   1h01m        0  ValueError: boom",
        "│  └─ Worker    4  running         0   1h01m        0",
        "└─ Worker       -  stopped         0       -        0",
    ]
    assert snapshot.to_mermaid().splitlines() == [
        "flowchart TD",
        '    p0["root"]',
        '    p0 --> p1["pair"]',
        '    p1 --> p2(["a_1"])',
        '    p1 --> p3(["Worker"])',
        '    p0 --> p4(["Worker (stopped)"])',
    ]
    data = json.loads(json.dumps(snapshot.to_dict()))
    assert data["healthy"] is True
    assert [entry["pid"] for entry in data["processes"]] == [1, 2, 6, 4, None]


async def test_snapshot_rendering_escapes_names(autojump_clock):
    name = 'x"]) --> <b>`**{0}**`#35;\x1b[2J\nend'
    async with otp.open_supervisor([otp.child(Worker, name=name)]):
        snapshot = otp.snapshot()
    assert r"**`#35;\x1b[2J\nend" in str(snapshot).splitlines()[2]
    *_, line = snapshot.to_mermaid().splitlines()
    text = line.removeprefix('    p0 --> p1(["').removesuffix('"])')
    assert text.startswith("x#34;#93;#41;")
    assert not set(text) & set('"<>`*[]{}\\\x1b')


async def test_snapshot_of_deep_tree_does_not_recurse(autojump_clock):
    spec = otp.child(Worker)
    for _ in range(1100):  # more than the recursion limit
        spec = otp.supervisor([spec], id="s")
    async with otp.open_supervisor([spec]):
        snapshot = otp.snapshot()
        assert snapshot == otp.snapshot()
    assert snapshot.processes[-1].depth == 1101
    assert len(str(snapshot).splitlines()) == len(snapshot.to_mermaid().splitlines()) == 1103
    assert len(json.loads(json.dumps(snapshot.to_dict()))["processes"]) == 1102


async def test_snapshot_with_many_children_includes_all(autojump_clock):
    async with otp.open_dynamic_supervisor() as supervisor:
        for _ in range(10_000):
            supervisor.temporary.start_soon(trio.sleep_forever)
        snapshot = otp.snapshot()
        await supervisor.stop()
    assert repr(snapshot) == "<Snapshot of 10,001: healthy>"


async def test_busy_seconds_is_time_in_current_callback(autojump_clock):
    def get_busy_seconds():
        return otp.snapshot()["root/w"].busy_seconds

    async with otp.open_supervisor([otp.child(Worker, name="w")]):
        await trio.sleep(100)
        assert not get_busy_seconds()
        for _ in range(2):
            Worker.ref("w").cast(Worker.sleep, 10)
        await trio.sleep(7)
        assert get_busy_seconds() == 7
        assert otp.snapshot().to_dict()["processes"][1]["busy_seconds"] == 7
        await trio.sleep(7)
        assert get_busy_seconds() == 4
        await trio.sleep(7)
        assert not get_busy_seconds()


@pytest.mark.parametrize("recovery", ["restart_child", "delete_child"])
async def test_snapshot_is_unhealthy_while_supervisor_over_restart_limit_is_down(
    recovery, autojump_clock
):
    inner = otp.supervisor(
        [otp.child(Worker, name="w")], id="inner", max_restarts=0, restart="transient"
    )
    async with otp.open_supervisor([inner]) as supervisor:
        await crash_worker("w")
        await trio.sleep(3600)
        assert (otp.snapshot()["root/inner"].healthy, otp.snapshot().healthy) == (False, False)
        await getattr(supervisor, recovery)("inner")
        assert otp.snapshot().healthy


async def test_snapshot_after_automatic_shutdown_of_subtree_is_healthy(autojump_clock):
    job = otp.child(trio.sleep, 1, restart="temporary", significant=True)
    inner = otp.supervisor([job], id="inner", auto_shutdown="any_significant", restart="transient")
    async with otp.open_supervisor([inner]):
        await trio.sleep(2)
        assert (otp.snapshot()["root/inner"].status, otp.snapshot().healthy) == ("stopped", True)


@pytest.mark.parametrize("origin", ["declared", "start_child", "get_or_start"])
async def test_restarting_dynamic_child_makes_snapshot_unhealthy_only_if_declared(
    origin, autojump_clock
):
    spec = otp.child(SlowStarter, name="w", backoff=otp.Backoff(5, jitter=0))
    is_declared = origin == "declared"
    async with otp.open_dynamic_supervisor([spec] if is_declared else []) as supervisor:
        if not is_declared:
            await getattr(supervisor, origin)(spec)
        await crash_worker("w")
        for expected_status in ("restarting", "starting"):
            await trio.sleep(3)
            snapshot = otp.snapshot()
            assert snapshot["root/w"].status == expected_status
            assert snapshot.healthy is not is_declared


def test_snapshot_outside_run_error_mentions_portal():
    with pytest.raises(RuntimeError, match="portal"):
        otp.snapshot()
