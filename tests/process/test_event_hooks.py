"""Hooks are not re-entered, and the events that a hook causes cannot feed it without end."""

import contextlib
import logging

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import Counter, capture_result

# A forwarding hook stops here, so that a feedback loop fails the test instead of hanging it.
MAX_FORWARDED_EVENTS = 1000


class EventSink(otp.GenServer):
    def handle_cast(self, event):
        pass


class ForwardingHook:
    """Sends each event to `address`, and records the events and its deepest nesting."""

    def __init__(self, address, send_function=otp.cast):
        self.address, self.send_function = address, send_function
        self.events = []
        self.depth = self.max_depth = 0

    def __call__(self, event):
        self.events.append(event)
        self.depth += 1
        self.max_depth = max(self.max_depth, self.depth)
        try:
            if len(self.events) < MAX_FORWARDED_EVENTS:
                self.send_function(self.address, event)
        finally:
            self.depth -= 1


async def test_forwarding_hook_does_not_recurse_when_sink_is_stopped():
    with otp.events.subscribe(hook := ForwardingHook("sink")):
        async with otp.open_supervisor([otp.child(EventSink, name="sink")]):
            pass
    assert hook.max_depth == 1
    assert 4 <= len(hook.events) < 20  # Two processes start and exit.


async def test_two_forwarding_hooks_do_not_feed_each_other():
    hooks = [ForwardingHook("metrics"), ForwardingHook("audit")]
    with otp.events.subscribe(hooks[0]), otp.events.subscribe(hooks[1]):
        async with otp.open_supervisor([otp.child(EventSink, name=hook.address) for hook in hooks]):
            pass
    for hook in hooks:
        assert hook.max_depth == 1
        assert 6 <= len(hook.events) < 100  # Three processes start and exit.


async def test_forwarding_hook_preserves_drop_oldest_mailbox_size():
    spec = otp.child(EventSink, name="sink", mailbox_size=100, on_full="drop_oldest")
    async with otp.open_supervisor([spec]):
        with otp.events.subscribe(hook := ForwardingHook("sink")):
            for index in range(200):
                otp.cast("sink", index)
        assert otp.snapshot()["root/sink"].mailbox == 100
    assert hook.max_depth == 1
    assert 100 <= len(hook.events) < MAX_FORWARDED_EVENTS


async def test_forwarding_hook_terminates_when_sink_is_in_backoff():
    async with otp.open_supervisor([otp.child(EventSink, name="sink", backoff=otp.Backoff(10))]):
        otp.send_exit("sink", otp.KILL)
        await wait_all_tasks_blocked()
        with otp.events.subscribe(hook := ForwardingHook("sink")):
            otp.cast("unregistered", None)
            await trio.sleep(1)
    assert hook.max_depth == 1
    assert 1 <= len(hook.events) < 20


async def test_forwarding_hook_terminates_when_sink_does_not_handle_the_message():
    # EventSink has no handle_info, so each message is reported dropped in a later scheduler step.
    async with otp.open_supervisor([otp.child(EventSink, name="sink")]):
        with otp.events.subscribe(hook := ForwardingHook("sink", otp.send)):
            otp.cast("unregistered", None)
            await trio.sleep(1)
    assert 1 <= len(hook.events) < MAX_FORWARDED_EVENTS


async def test_drop_caused_by_hook_is_logged(caplog):
    async with otp.open_mailbox():
        with otp.events.subscribe(ForwardingHook("missing_sink")):
            otp.cast("unregistered", None)
    assert "missing_sink" in caplog.text


async def test_forwarding_hook_hides_no_event_from_other_hooks(events):
    later_events = []
    with (
        otp.events.subscribe(ForwardingHook("unregistered")),
        otp.events.subscribe(later_events.append),
    ):
        async with otp.open_supervisor([otp.child(Counter, name="c")]):
            await capture_result(Counter.ref("c").call(Counter.crash))
            await wait_all_tasks_blocked()
    assert later_events == events
    assert [type(event).__name__ for event in events if event.path == "root/c"] == [
        "ProcessStarted",
        "ProcessEnded",
        "SupervisorDecided",
        "ProcessStarted",
        "ProcessEnded",
    ]


class FatalError(BaseException):
    pass


@pytest.mark.parametrize("event_type", [otp.events.ProcessEnded, otp.events.SupervisorDecided])
async def test_hook_raising_base_exception_leaves_no_process_behind(event_type):
    errors = [FatalError()]

    def raise_once(event):
        if isinstance(event, event_type) and errors:
            raise errors.pop()

    with contextlib.suppress(FatalError), otp.events.subscribe(raise_once):
        async with otp.open_supervisor([otp.child(Counter, name=name) for name in "ab"]):
            pids = [otp.whereis(name) for name in "ab"]
            Counter.ref("a").cast(Counter.crash)
            await trio.sleep(1)
    assert errors == []
    assert not any(pid.alive for pid in pids)
    assert (otp.whereis("a"), otp.whereis("b")) == (None, None)


async def test_each_hook_receives_only_events_at_its_level_or_above(events):
    warnings, errors = [], []
    with (
        otp.events.subscribe(warnings.append, level=logging.WARNING),
        otp.events.subscribe(errors.append, level=logging.ERROR),
    ):
        async with otp.open_supervisor([otp.child(Counter, name="counter")]):
            await capture_result(Counter.ref("counter").call(Counter.crash))
    assert [type(event).__name__ for event in warnings] == ["ProcessEnded", "SupervisorDecided"]
    assert errors == warnings[:1]
    assert events.get_by_type(otp.events.ProcessStarted)


async def test_same_hook_at_two_levels_is_unsubscribed_separately():
    received = []
    with otp.events.subscribe(received.append, level=logging.ERROR):
        with otp.events.subscribe(received.append):
            pass
        async with otp.open_supervisor([otp.child(Counter, name="counter")]):
            await capture_result(Counter.ref("counter").call(Counter.crash))
    assert [event.level for event in received] == [logging.ERROR]


@pytest.mark.parametrize("level", ["ERROR", -1, None])
async def test_invalid_level_is_rejected(level):
    with pytest.raises((TypeError, ValueError), match="level"):
        with otp.events.subscribe(print, level=level):
            pass
