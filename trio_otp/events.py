"""Typed lifecycle events, and the one hook that receives them.

The log is fed from the same events, through the logger `trio_otp`.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator

from ._process.events import (
    BacklogGrew,
    ChildRemoved,
    CleanupFailed,
    Event,
    MessagesDropped,
    ProcessEnded,
    ProcessStarted,
    ProcessStuck,
    ShutdownTimedOut,
    SlowStart,
    SupervisorDecided,
    TaskFailed,
    TaskRejected,
)
from ._process.runtime import current_runtime
from ._util.signatures import is_async
from ._util.validation import make_int_validator

__all__ = [
    "BacklogGrew",
    "ChildRemoved",
    "CleanupFailed",
    "Event",
    "MessagesDropped",
    "ProcessEnded",
    "ProcessStarted",
    "ProcessStuck",
    "ShutdownTimedOut",
    "SlowStart",
    "SupervisorDecided",
    "TaskFailed",
    "TaskRejected",
    "subscribe",
]


@contextlib.contextmanager
def subscribe(hook: Callable[[Event], object], *, level: int = logging.DEBUG) -> Iterator[None]:
    """Call `hook(event)` for every event in this `trio.run`, while the `with` block is open.

    It runs in the scheduler step of the event, so it must be quick and cannot be async. An
    exception from it is logged and has no other effect. Unlike the log, it has no rate limit.

    A hook is never re-entered: an event that a hook causes is delivered after the current one. If
    that leads to yet another drop, the drop is only logged, so that a feedback loop ends.

    Args:
        hook: A plain function.
        level: Events below this `logging` level are not passed, and cost nothing.
    """
    if not callable(hook) or is_async(hook):
        raise TypeError("an event hook must be a plain function: send slow work to a process")
    reporter = current_runtime().reporter
    make_int_validator(0)("level", level)
    reporter.set_subscriptions([*reporter.subscriptions, (hook, level)])
    try:
        yield
    finally:
        subscriptions = list(reporter.subscriptions)
        subscriptions.remove((hook, level))
        reporter.set_subscriptions(subscriptions)
