"""`kill` and `chaos`."""

import pytest
import trio
import trio.testing

import trio_otp as otp
from trio_otp import testing
from trio_otp.events import ProcessEnded

from .servers import Divider, ScriptedStartServer, open_tree


async def test_kill_returns_after_the_whole_group_has_restarted(autojump_clock):
    first = otp.child(ScriptedStartServer, [0, 1], name="first")
    later_children = otp.supervisor([otp.child(ScriptedStartServer, [0, 2], name="last")])
    async with open_tree(first, later_children, strategy="rest_for_one"):
        old_pid = otp.whereis("first")
        new_pid = await testing.kill(old_pid)
        assert await old_pid.wait() is otp.KILLED
        assert new_pid is otp.whereis("first")
        assert trio.current_time() == 3
        assert otp.snapshot().healthy


async def test_kill_ignores_another_child_with_the_same_path(autojump_clock):
    async with otp.open_dynamic_supervisor() as supervisor, trio.open_nursery() as nursery:
        ref = await supervisor.start_child((ScriptedStartServer, [0, 2]))
        nursery.start_soon(supervisor.start_child, (ScriptedStartServer, [1]))
        assert await testing.kill(ref) is ref.pid
        assert trio.current_time() == 2


async def test_kill_finds_the_replacement_after_an_escalation():
    async with open_tree(
        otp.supervisor([otp.child(Divider, name="d")], max_restarts=0)
    ) as supervisor:
        assert await testing.kill("d") is otp.whereis("d")
        assert supervisor.which_children()[0].restarts == 1


async def test_kill_reports_why_there_is_no_replacement(autojump_clock):
    async with open_tree() as supervisor:
        with pytest.raises(otp.NoProcess, match="missing"):
            await testing.kill("missing")
        temporary = await supervisor.start_child(otp.child(Divider, id=1, restart="temporary"))
        for ref in (temporary, await otp.start(Divider)):
            with pytest.raises(ValueError, match="would not restart"):
                await testing.kill(ref)
            assert await ref.call(Divider.divide, 1) == 12
        slow = await supervisor.start_child(otp.child(Divider, backoff=otp.Backoff(initial=20)))
        with pytest.raises(AssertionError, match=r"no replacement:(.|\n)*restarting"):
            await testing.kill(slow)


def open_three_workers():
    inner = otp.supervisor([otp.child(Divider, name=name) for name in "bc"], id="inner")
    return otp.open_supervisor([otp.child(Divider, name="a"), inner])


async def run_chaos(seconds=200, **options):
    with testing.fail_on_crash():
        async with (
            open_three_workers() as supervisor,
            testing.chaos(supervisor, **options) as killed,
        ):
            await trio.sleep(seconds)
    return killed


async def test_chaos_is_reproducible_and_within_the_default_restart_limit(autojump_clock):
    killed = await run_chaos(seed=1)
    assert set(killed) == {"root/a", "root/inner/b", "root/inner/c"}
    assert 50 <= len(killed) <= 100
    assert await run_chaos(seed=1) == killed
    assert await run_chaos(seed=2) != killed


async def test_chaos_applies_the_predicate_and_never_kills_the_root(autojump_clock):
    killed = await run_chaos(seed=1, victims=lambda info: info.type == "supervisor")
    assert set(killed) == {"root/inner"}


async def test_chaos_that_killed_nothing_fails(autojump_clock):
    with pytest.raises(AssertionError, match="killed nothing"):
        await run_chaos(seconds=1, seed=1)


async def test_chaos_adds_the_seed_to_a_body_error(autojump_clock):
    with pytest.raises(KeyError, match=r"seed 7 made 1 kill\(s\); the last: root/"):
        async with open_three_workers() as supervisor, testing.chaos(supervisor, seed=7):
            await trio.sleep(4)
            raise KeyError


async def test_chaos_waits_for_recovery_and_fails_without_it(autojump_clock):
    async with open_tree(otp.child(ScriptedStartServer, [0, 30, 100], name="f")) as supervisor:
        async with testing.chaos(supervisor, seed=1):
            await trio.sleep(4)
        assert supervisor.which_children()[0].status == "running"
        with pytest.raises(AssertionError, match="did not recover from chaos within timeout=60 s"):
            async with testing.chaos(supervisor, seed=1):
                await trio.sleep(4)


async def test_chaos_allows_caller_crashes_and_reports_other_crashes(autojump_clock):
    class SlowServer(otp.GenServer, name="slow"):
        async def handle_call(self, request, caller):
            await trio.sleep(1)
            return otp.Reply(None)

    async def client(locks):
        locks.remove("lock")  # The bug: a kill never releases it.
        while True:
            await otp.call("slow", "work")

    async def run(locks):
        with testing.fail_on_crash(), testing.record_events() as events:
            async with (
                open_tree(SlowServer, (client, locks)) as supervisor,
                testing.chaos(supervisor, seed=1),
            ):
                await trio.sleep(60)
        return [type(event.reason) for event in events.of(ProcessEnded) if event.crashed]

    assert set(await run(["lock"] * 100)) == {otp.ProcessExited}
    with pytest.raises(testing.UnexpectedCrash, match="ValueError"):
        await run(["lock"])
