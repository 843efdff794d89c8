"""Delivering events to the log and to hooks.

Events are published in the middle of state transitions, so nothing here raises, whatever a hook,
a log filter, a log handler or a record factory does.

That code may also cause further events, for example by casting to a process that has exited. Such
an event is queued until the current one has been delivered, so no hook is re-entered. Its `depth`
is one more than that of its cause, and the limits on `depth` end every feedback loop.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
import sys
from collections import Counter, deque
from collections.abc import Callable, Mapping
from math import inf
from typing import Final, TypeAlias

from trio.lowlevel import enable_ki_protection

from .._util.formatting import format_error, format_id, format_type_name, safe_repr
from .._util.timer_queue import TimerQueue
from .endpoint import (
    ACKED_NOTIFICATION,
    CALL,
    CAST,
    INFO,
    KEYWORDS_SUFFIX,
    NOTIFICATION,
    Endpoint,
    Envelope,
    Pid,
    is_system,
)
from .events import DropCause, Event, MessagesDropped
from .reasons import is_failure

logger = logging.getLogger("trio_otp")
Subscription: TypeAlias = tuple[Callable[[Event], object], int]  # A hook and its minimum level.

# Warnings and errors are rate-limited per path, so that one process cannot suppress the others'
# records, and per event class, so that many processes together cannot flood the log.
_WINDOW_SECONDS: Final = 10.0
_MAX_RECORDS_PER_PATH: Final = 10
_MAX_RECORDS_PER_KIND: Final = 100
# An event beyond these depths is logged, but not passed to hooks. A hook that forwards events to
# a stopped process causes a drop each time, so the limit for drops is the lowest useful one.
_MAX_DROP_DEPTH: Final = 1
_MAX_EVENT_DEPTH: Final = 8


def get_message_type(envelope: Envelope) -> str:
    """Return the handler's name, or the type name of a plain message. Never a value."""
    kind, args, _ = envelope
    if args and kind in (CALL, CAST, INFO, NOTIFICATION, ACKED_NOTIFICATION):
        return format_type_name(args[0])
    return format_id(kind.lstrip("!").removesuffix(KEYWORDS_SUFFIX))


class Reporter:
    def __init__(self, timers: TimerQueue) -> None:
        # Replaced, never mutated, so that a hook can subscribe or unsubscribe during an event.
        self.subscriptions: list[Subscription] = []
        self._min_hook_level = inf
        # One for each open root block. They take a `SystemExit` or the like that a hook raises.
        self.interrupt_handlers: list[Callable[[BaseException], None]] = []
        self._timers = timers
        self._queue: deque[tuple[contextvars.Context, Event, int, bool]] = deque()
        self._current_depth: int | None = None
        self._dropped_count = 0
        self._window_deadline = -inf
        self._record_counts: Counter[object] = Counter()
        self._suppressed_counts: Counter[str] = Counter()

    def set_subscriptions(self, subscriptions: list[Subscription]) -> None:
        self.subscriptions = subscriptions
        self._min_hook_level = min((level for _, level in subscriptions), default=inf)

    def is_enabled_for(self, level: int) -> bool:
        """Whether an event of this `level` has any receiver."""
        return level >= self._min_hook_level or logger.isEnabledFor(level)

    @enable_ki_protection
    def publish(self, event: Event, *, call_hooks: bool = True) -> None:
        if self._current_depth is not None:
            depth = self._current_depth + 1
            limit = _MAX_DROP_DEPTH if isinstance(event, MessagesDropped) else _MAX_EVENT_DEPTH
            if depth <= _MAX_EVENT_DEPTH + 1:  # Beyond this, a log handler is the feedback loop.
                context = contextvars.copy_context()
                self._queue.append((context, event, depth, call_hooks and depth <= limit))
            return
        try:
            self._dispatch(event, 0, call_hooks)
            while self._queue:
                context, event, depth, call_hooks = self._queue.popleft()
                context.run(self._dispatch, event, depth, call_hooks)
        finally:
            self._current_depth = None

    def _dispatch(self, event: Event, depth: int, call_hooks: bool) -> None:
        self._current_depth = depth
        self._log(event.level, type(event).__name__, event.path, event.pid, event, event.error)
        for hook, level in self.subscriptions if call_hooks else ():
            try:
                if event.level >= level:
                    hook(event)
            except BaseException as error:
                self.log_callback_error(f"event hook {format_id(hook)}", error)

    def report_dropped(
        self,
        pid: Pid | None,
        path: str,
        cause: DropCause,
        count: int = 1,
        detail: str = "",
        *,
        message_types: Mapping[str, int] | None = None,
        exit_reason: object = None,
        call_hooks: bool = True,
    ) -> None:
        self._dropped_count += count
        event = MessagesDropped(
            pid, path, cause, count, self._dropped_count, detail, message_types or {}, exit_reason
        )
        self.publish(event, call_hooks=call_hooks)

    def drop_message(
        self,
        endpoint: Endpoint,
        envelope: Envelope,
        cause: DropCause,
        error: BaseException,
        detail: str = "",
        *,
        call_hooks: bool = True,
    ) -> None:
        """Fail the message's caller with `error`. If no caller is waiting, report the drop."""
        kind, _, caller = envelope
        if caller is not None and caller.waiting:
            caller._fail(error)
        elif not is_system(kind):
            pid, types = endpoint.whereis(), {get_message_type(envelope): 1}
            self.report_dropped(
                pid, endpoint.path, cause, 1, detail, message_types=types, call_hooks=call_hooks
            )

    def log_callback_error(self, source: str, error: BaseException) -> None:
        """Log an exception from user code that ran with no caller to raise it to."""
        if not self._forward_interrupt(error):
            self._log(logging.ERROR, "CallbackFailed", source, None, f"{source} raised", error)

    def _forward_interrupt(self, error: BaseException) -> bool:
        if is_failure(error) or not self.interrupt_handlers:
            return False
        self.interrupt_handlers[-1](error)
        return True

    def _log(
        self,
        level: int,
        kind: str,
        path: str,
        pid: Pid | None,
        message: object,
        error: BaseException | None = None,
    ) -> None:
        if not logger.isEnabledFor(level):
            return
        if level < logging.WARNING or self._check_rate_limit(level, kind, path):
            self._emit_record(level, kind, path, pid, message, error)

    def _emit_record(
        self,
        level: int,
        kind: str,
        path: str,
        pid: Pid | None,
        message: object,
        error: BaseException | None = None,
    ) -> None:
        try:
            exc_info = None if error is None else (type(error), error, error.__traceback__)
            record = logger.makeRecord(logger.name, level, __file__, 0, str(message), (), exc_info)
            record.otp_path, record.otp_event = path, kind
            record.otp_pid = None if pid is None else pid._number
            if error is not None:
                record.exc_text = format_error(error)
            logger.handle(record)
        except BaseException as logging_error:
            if self._forward_interrupt(logging_error):
                return
            # As `logging.Handler.handleError` does. The record may be a crash report.
            with contextlib.suppress(Exception):
                lines = [f"logging raised {safe_repr(logging_error)} for: {message}"]
                lines += [] if error is None else [format_error(error)]
                sys.stderr.write("\n".join(lines) + "\n")

    def _check_rate_limit(self, level: int, kind: str, path: str) -> bool:
        now = self._timers.now()
        if now >= self._window_deadline:
            self._window_deadline = now + _WINDOW_SECONDS
            self.end_window()
        counts = self._record_counts
        if (
            counts[level, kind, path] < _MAX_RECORDS_PER_PATH
            and counts[level, kind] < _MAX_RECORDS_PER_KIND
        ):
            counts.update([(level, kind, path), (level, kind)])
            return True
        if not self._suppressed_counts:
            self._timers.schedule(self, self._window_deadline)
        self._suppressed_counts[kind] += 1
        return False

    def end_window(self) -> None:
        """Reset the rate limit, and log how many records it suppressed."""
        self._timers.cancel(self)
        self._record_counts.clear()
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self._suppressed_counts.items())
        self._suppressed_counts.clear()
        if counts and logger.isEnabledFor(logging.WARNING):
            message = f"log records suppressed by the rate limit: {counts}"
            self._emit_record(logging.WARNING, "RecordsSuppressed", "", None, message)

    _on_timeout = end_window
