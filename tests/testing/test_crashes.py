"""`fail_on_crash`, `expect_crash` and `allow_crashes`."""

import traceback

import pytest
import trio
import trio.testing

import trio_otp as otp
from trio_otp import testing

from .servers import Divider, ScriptedStartServer, open_tree


async def test_fail_on_crash_cancels_the_body_and_includes_the_traceback(autojump_clock):
    with pytest.raises(testing.UnexpectedCrash) as raised, testing.fail_on_crash():
        async with open_tree(otp.child(Divider, name="d")):
            Divider.ref("d").cast(Divider.divide, 0)
            await trio.sleep(100)
    assert trio.current_time() == 0
    assert "12 // by" in "".join(traceback.format_exception(raised.value))
    assert [event.path for event in raised.value.events] == ["root/d"]


async def test_fail_on_crash_prefers_the_crash_to_the_resulting_body_error():
    with pytest.raises(testing.UnexpectedCrash, match="then raised Proc"), testing.fail_on_crash():
        async with open_tree() as supervisor:
            with trio.CancelScope(shield=True):
                await (await supervisor.start_child(Divider)).call(Divider.exit, "no exception")


async def test_fail_on_crash_propagates_a_body_error():
    with pytest.raises(KeyError), testing.fail_on_crash():
        raise KeyError


async def test_fail_on_crash_reports_a_cleanup_error():
    async def fail_in_cleanup():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("cannot close")

    with pytest.raises(testing.UnexpectedCrash, match="cannot close"), testing.fail_on_crash():
        async with open_tree(fail_in_cleanup):
            await trio.testing.wait_all_tasks_blocked()


async def test_fail_on_crash_ignores_kills_normal_exits_and_raised_start_failures():
    with testing.fail_on_crash():
        async with open_tree() as supervisor:
            ref = await supervisor.start_child(Divider)
            otp.send_exit(ref, otp.KILL)
            with pytest.raises(otp.ProcessExited):
                await ref.call(Divider.exit, otp.Shutdown("done"))
            with pytest.raises(otp.StartFailed):
                await supervisor.start_child((ScriptedStartServer, [OSError()]))
            assert await ref.call(Divider.divide, 4) == 3


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("step", "cause"), [(OSError(), OSError), (10, trio.TooSlowError)])
async def test_fail_on_crash_reports_a_retried_start_failure(autojump_clock, nested, step, cause):
    spec = otp.child(ScriptedStartServer, [0, step], start_timeout=1)
    with pytest.raises(testing.UnexpectedCrash) as raised, testing.fail_on_crash():
        async with open_tree() as supervisor:
            await testing.kill(
                await supervisor.start_child(otp.supervisor([spec]) if nested else spec)
            )
    assert isinstance(raised.value.__cause__, cause)


async def test_expected_start_failure_also_covers_its_supervisor():
    with testing.fail_on_crash():
        async with open_tree() as supervisor:
            inner = await supervisor.start_child(
                otp.supervisor([(ScriptedStartServer, [0, OSError()])])
            )
            async with testing.expect_crash(OSError, path="ScriptedStartServer"):
                replacement = await testing.kill(inner)
            assert replacement.alive


@pytest.mark.parametrize(
    "expected", [object, ArithmeticError, (KeyError, ZeroDivisionError), lambda e: "zero" in str(e)]
)
async def test_expect_crash_suppresses_the_call_error(expected):
    with testing.fail_on_crash():
        async with open_tree() as supervisor:
            ref = await supervisor.start_child(Divider)
            async with testing.expect_crash(expected, path="root/Divider") as reasons:
                await ref.call(Divider.divide, 0)
            assert [type(reason) for reason in reasons] == [ZeroDivisionError]


async def test_expect_crash_waits_for_a_later_crash(autojump_clock):
    async def crash_after_delay():
        await trio.sleep(3)
        raise otp.Exit("failure")

    with testing.fail_on_crash():
        async with open_tree(), testing.expect_crash("failure"):
            otp.spawn(crash_after_delay)
    assert trio.current_time() == 3


async def test_expect_crash_fails_without_a_crash(autojump_clock):
    with pytest.raises(AssertionError, match="no crash matched KeyError at d within timeout=2 s"):
        async with testing.expect_crash(KeyError, path="d", timeout=2):
            pass


@pytest.mark.parametrize(
    ("expected", "path", "crash_count"),
    [
        (KeyError, None, 1),
        (object, "ivider", 1),
        (object, None, 2),
        (lambda reason: reason.missing, None, 1),
    ],
    ids=["another reason", "another path", "one too many", "a broken predicate"],
)
async def test_expect_crash_does_not_allow_other_crashes(
    autojump_clock, expected, path, crash_count
):
    with pytest.raises(testing.UnexpectedCrash), testing.fail_on_crash():
        async with open_tree() as supervisor, testing.expect_crash(expected, path=path):
            ref = await supervisor.start_child(Divider)
            for _ in range(crash_count):
                ref.cast(Divider.divide, 0)
                await trio.sleep(1)


async def test_expect_crash_propagates_an_unrelated_exit():
    async with open_tree() as supervisor:
        ref = await supervisor.start_child(Divider)
        with pytest.raises(otp.ProcessExited, match="other"):
            async with testing.expect_crash(ZeroDivisionError):
                ref.cast(Divider.divide, 0)
                await ref.pid.wait()
                await ref.call(Divider.exit, "other")


async def test_allow_crashes_covers_an_outage_and_ends_with_its_block(autojump_clock):
    spec = otp.child(ScriptedStartServer, [OSError() for _ in range(5)], backoff=otp.Backoff())
    with pytest.raises(testing.UnexpectedCrash, match="ZeroDivision"), testing.fail_on_crash():
        async with open_tree() as supervisor:
            with testing.allow_crashes() as reasons:
                ref = await supervisor.start_child(spec)
            await ref.call(Divider.divide, 0)
    assert len(reasons) == 5


async def test_expect_crash_has_priority_over_allow_crashes():
    async with open_tree() as supervisor, testing.expect_crash() as expected:
        with testing.allow_crashes() as allowed:
            await (await supervisor.start_child(Divider)).call(Divider.exit, "x")
    assert (expected, allowed) == (["x"], [])
