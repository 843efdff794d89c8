"""Assertions that wait for a message or an event, and list what arrived when they fail."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

import trio

from .._process.api import receive
from .._util.formatting import safe_repr
from .._util.validation import check_seconds
from ..events import Event, subscribe
from ._idle import wait_until_idle
from ._matching import format_expected, matches_path, matches_value, validate_path

T = TypeVar("T")
E = TypeVar("E", bound=Event)
_MAX_LISTED_ITEMS = 20


def _format_items(items: Sequence[T], render: Callable[[T], str]) -> str:
    lines = [render(item) for item in items[-_MAX_LISTED_ITEMS:]]
    if len(items) > _MAX_LISTED_ITEMS:
        lines.insert(0, f"({len(items) - _MAX_LISTED_ITEMS:,} earlier)")
    return "".join(f"\n  {line}" for line in lines) or " nothing"


@overload
async def assert_receive(expected: type[T], *, timeout: float = 5) -> T: ...
@overload
async def assert_receive(expected: object, *, timeout: float = 5) -> Any: ...
async def assert_receive(expected: object, *, timeout: float = 5) -> Any:
    """Remove the oldest matching message from the current process's mailbox, and return it.

    Args:
        expected: A class, a tuple of classes, a predicate, or a value to equal.
        timeout: The seconds to wait for one.

    Raises:
        AssertionError: None arrived. Its message lists the mailbox's contents.
    """
    __tracebackhide__ = True
    scanned_messages = []

    def record_and_match(message: object) -> bool:
        scanned_messages.append(message)
        return matches_value(expected, message)

    with contextlib.suppress(trio.TooSlowError):
        return await receive(record_and_match, timeout=timeout)
    raise AssertionError(
        f"no message matched {format_expected(expected)} within timeout={timeout} s; "
        f"the mailbox holds{_format_items(scanned_messages, safe_repr)}"
    )


async def refute_receive(expected: object = object, *, within: float = 0) -> None:
    """Assert that no matching message arrives. By default every message matches.

    It waits `within` seconds, and then until all other tasks are blocked.

    Raises:
        AssertionError: A matching message arrived.
    """
    __tracebackhide__ = True
    await trio.sleep(check_seconds("within", within))
    await wait_until_idle()
    with contextlib.suppress(trio.TooSlowError):
        message = await receive(lambda message: matches_value(expected, message), timeout=0)
        raise AssertionError(f"received an unexpected message: {safe_repr(message)}")


class EventLog:
    """The events since `record_events` was entered."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._returned_indexes: set[int] = set()
        self._event_added = trio.Event()

    def _add_event(self, event: Event) -> None:
        self._events.append(event)
        self._event_added.set()

    def of(self, kind: type[E], *, path: str | None = None) -> list[E]:
        """Return the recorded events of class `kind`, oldest first. `path` may be a suffix."""
        validate_path(path)
        return [
            event
            for event in self._events
            if isinstance(event, kind) and matches_path(path, event.path)
        ]

    async def wait_for(
        self,
        kind: type[E],
        where: Callable[[E], object] = lambda event: True,
        *,
        path: str | None = None,
        timeout: float = 5,
    ) -> E:
        """Wait for the oldest matching event that no earlier `wait_for` has returned.

        Raises:
            AssertionError: None occurred within `timeout` seconds. It lists the recorded events.
        """
        __tracebackhide__ = True
        validate_path(path)
        if not (isinstance(kind, type) and issubclass(kind, Event)):
            raise TypeError(f"wait_for takes a class from trio_otp.events, not {safe_repr(kind)}")
        deadline = trio.current_time() + check_seconds("timeout", timeout)
        await trio.lowlevel.checkpoint()
        scanned_count = 0
        while True:
            for index, event in enumerate(self._events[scanned_count:], scanned_count):
                is_candidate = index not in self._returned_indexes and matches_path(
                    path, event.path
                )
                if is_candidate and isinstance(event, kind) and where(event):
                    self._returned_indexes.add(index)
                    return event
            scanned_count = len(self._events)
            if trio.current_time() >= deadline:
                raise AssertionError(
                    f"no {format_expected(kind, path)} matched within timeout={timeout} s; "
                    "the events were"
                    + _format_items(self._events, lambda event: f"{type(event).__name__}: {event}")
                )
            if self._event_added.is_set():
                self._event_added = trio.Event()
            with trio.move_on_at(deadline):
                await self._event_added.wait()


@contextlib.contextmanager
def record_events() -> Iterator[EventLog]:
    """Record every event of this `trio.run` inside a `with` block."""
    log = EventLog()
    with subscribe(log._add_event):
        yield log
