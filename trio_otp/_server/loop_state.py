"""The state of a message loop that only its slow path reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from trio.lowlevel import Task

from .._process.endpoint import Envelope, PendingCall
from .._util.timer_queue import TimerCallback
from .actions import Continue, Stop, Timeout
from .debugger import Debugger

# During a stop, a chain of `Continue` steps ends at either limit. A short chain, such as one
# that flushes a buffer, completes; an endless one cannot delay the stop.
_MAX_CHAIN_LENGTH: Final = 100
_MAX_CHAIN_SECONDS: Final = 0.5


class LoopState:
    """Allocated when a field is first written."""

    __slots__ = (
        "_chain_deadline",
        "_chain_length",
        "concurrent_count",
        "continue_kind",
        "debugger",
        "handler_durations",
        "handler_timer",
        "interrupted_timeout",
        "is_chained",
        "is_hook_target",
        "is_suspended",
        "next_action",
        "pending_code_change",
        "pending_stop",
        "pending_stop_reply",
        "pre_dispatch_hook",
        "scan_position",
    )

    def __init__(self) -> None:
        self.next_action: Continue | Timeout | None = None
        self.continue_kind = ""  # For a `Continue`. It has the context of the previous message.
        self.is_chained = False  # Whether `handle_continue` returned `next_action`.
        self._chain_length = 0
        self._chain_deadline = 0.0
        # The `dequeued_count` of the message that ended a `Timeout`, and that `Timeout`.
        self.interrupted_timeout: tuple[int, Timeout] | None = None
        self.pending_stop: Stop | None = None  # It waits until `concurrent_count` is zero.
        # A request, and the helper tasks that must end before it is handled.
        self.pending_code_change: tuple[Envelope, set[Task]] | None = None
        self.pending_stop_reply: tuple[PendingCall, object] | None = None  # Sent after `terminate`.
        self.concurrent_count = 0
        self.is_suspended = False
        # The filter and the `scan_offset` of the last `_dequeue_priority_message` with no match.
        self.scan_position: tuple[object, int] = (None, 0)
        self.debugger: Debugger | None = None
        self.pre_dispatch_hook: Callable[[], None] | None = None
        self.handler_timer: TimerCallback | None = None  # For `handler_timeout`.
        self.handler_durations: dict[str, float] | None = None  # See `load_shedding.py`.
        self.is_hook_target = False  # An event hook sends to this process.

    def is_paused(self, max_concurrent_count: int) -> bool:
        """Whether ordinary messages must stay in the mailbox."""
        return (
            self.is_suspended
            or self.pending_stop is not None
            or self.pending_code_change is not None
            or self.concurrent_count >= max_concurrent_count
        )

    def needs_slow_path(self, max_concurrent_count: int) -> bool:
        return (
            self.next_action is not None
            or self.debugger is not None
            or self.pre_dispatch_hook is not None
            or self.handler_timer is not None
            or self.is_paused(max_concurrent_count)
        )

    def record_continue(self, now: float) -> bool:
        """Count one `Continue` during a stop, and return whether its chain is within the limits."""
        if not self.is_chained or not self._chain_length:
            self._chain_length, self._chain_deadline = 0, now + _MAX_CHAIN_SECONDS
        self._chain_length += 1
        return self._chain_length <= _MAX_CHAIN_LENGTH and now < self._chain_deadline

    def pop_ready_code_change(self) -> Envelope | None:
        """Remove the pending request if no task blocks it, or if its caller has timed out."""
        if self.pending_code_change is None:
            return None
        envelope, blocking_tasks = self.pending_code_change
        _, _, caller = envelope
        if blocking_tasks and caller is not None and caller.waiting:
            return None
        self.pending_code_change = None
        return envelope


# Shared by all the loops that have never left the fast path. It is never written.
DEFAULT_LOOP_STATE: Final = LoopState()
