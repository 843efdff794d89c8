"""`assert_receive`, `refute_receive` and `record_events`."""

import pytest
import trio
import trio.testing

import trio_otp as otp
from trio_otp import testing
from trio_otp.events import ProcessEnded, ProcessStarted, SupervisorDecided

from .servers import Divider, open_tree


async def test_assert_receive_selects_and_lists_remaining_messages(autojump_clock):
    async with otp.open_mailbox() as own_pid:
        for message in ("unrelated", ("ok", 1), 7):
            otp.send(own_pid, message)
        otp.send_after(own_pid, 2.5, 4)
        assert await testing.assert_receive(("ok", 1)) == ("ok", 1)
        assert await testing.assert_receive(int) == 7
        assert await testing.assert_receive(lambda message: message == 2.5) == 2.5
        with pytest.raises(
            AssertionError, match=r"'x' within timeout=5 s; the mailbox holds\n  'unrelated'$"
        ):
            await testing.assert_receive("x")


async def test_refute_receive_detects_messages_in_flight(autojump_clock):
    async def relay(pid):
        for _ in range(50):
            await trio.lowlevel.checkpoint()
        otp.send(pid, "soon")

    async with otp.open_mailbox() as own_pid:
        otp.send_after(own_pid, "late", 10)
        otp.spawn(relay, own_pid)
        with pytest.raises(AssertionError, match="'soon'"):
            await testing.refute_receive()
        await testing.refute_receive(within=9)
        with pytest.raises(AssertionError, match="'late'"):
            await testing.refute_receive(str, within=1)


async def test_wait_for_returns_each_event_once(autojump_clock):
    with testing.record_events() as events:
        async with open_tree(otp.child(Divider, name="d", backoff=otp.Backoff(jitter=0))):
            old_pid = otp.whereis("d")
            otp.send_exit(old_pid, otp.KILL)
            assert (await events.wait_for(ProcessStarted, path="d")).pid is old_pid
            assert (await events.wait_for(ProcessStarted, path="d")).pid is otp.whereis("d")
            assert await events.wait_for(SupervisorDecided, lambda e: e.delay == 0.1, timeout=0)
            with pytest.raises(
                AssertionError, match=r"(?s)no ProcessStarted at d.*SupervisorDecided"
            ):
                await events.wait_for(ProcessStarted, path="d")
    assert [e.reason for e in events.of(ProcessEnded, path="d")] == [otp.KILLED, otp.SHUTDOWN]


async def test_invalid_arguments_are_named_in_errors():
    with testing.record_events() as events:
        with pytest.raises(TypeError, match="a class from"):
            await events.wait_for("ProcessStarted")
        with pytest.raises(TypeError, match="path must be"):
            events.of(ProcessStarted, path=Divider)
    for options, message in [({"seed": None}, "seed must"), ({"interval": 0}, "interval must")]:
        with pytest.raises((TypeError, ValueError), match=message):
            await testing.chaos("tree", **{"seed": 1, **options}).__aenter__()
    with pytest.raises(otp.NoProcess):
        await testing.chaos("tree", seed=1).__aenter__()
