"""The two state machines of a process, and the data that only a start or a stop needs.

`Status` is the lifecycle. Only `Process.transition` writes it:

    BACKOFF <-> PENDING --> STARTING --> RUNNING
       |           |           |            |
       +-----------+-----------+------------+--> EXITED

`StopPhase` is the progress of a stop. Only `Process.advance_stop_phase` writes it, and only
forwards. Any phase may be skipped:

    NONE -> REQUESTED -> DRAINING -> TERMINATING -> CANCELLED -> KILLED
"""

from __future__ import annotations

import enum
from collections.abc import Awaitable, Callable
from math import inf
from typing import Final, Protocol

from .._util.timer_queue import TimerCallback
from .endpoint import Envelope, Pid
from .reasons import UNSET


class Status(enum.IntEnum):
    BACKOFF = enum.auto()  # Like PENDING, but it rejects messages that do not wait for a restart.
    PENDING = enum.auto()  # It has a mailbox, and has not been started.
    STARTING = enum.auto()
    RUNNING = enum.auto()  # It may be hibernating, in which case it has no task.
    EXITED = enum.auto()


# Module-level names, because reading a member from an enum class is slow on Python 3.11.
BACKOFF: Final = Status.BACKOFF
PENDING: Final = Status.PENDING
STARTING: Final = Status.STARTING
RUNNING: Final = Status.RUNNING
EXITED: Final = Status.EXITED

STATUS_TRANSITIONS: Final[dict[Status, tuple[Status, ...]]] = {
    BACKOFF: (PENDING, EXITED),
    PENDING: (STARTING, BACKOFF, EXITED),
    STARTING: (RUNNING, EXITED),
    RUNNING: (EXITED,),
    EXITED: (),
}


class StopPhase(enum.IntEnum):
    NONE = 0
    REQUESTED = enum.auto()  # It has been asked to stop, and is still working.
    DRAINING = enum.auto()  # It waits for its concurrent handlers, or stops its children.
    TERMINATING = enum.auto()  # `terminate` has been called.
    CANCELLED = enum.auto()  # Its scope is cancelled. Cleanup scopes are still shielded.
    KILLED = enum.auto()  # Its cleanup scopes are cancelled too.


NOT_STOPPING: Final = StopPhase.NONE


class Cancellable(Protocol):
    def cancel(self) -> object: ...


class StartState:
    """Allocated on first use, and released when the process has started."""

    __slots__ = (
        "prepare",
        "previous_linked_children",
        "result",
        "self_sent",
        "stop_reason",
        "timer",
    )

    def __init__(self) -> None:
        self.timer: TimerCallback | None = None  # For `SlowStart` and then `start_timeout`.
        self.prepare: Callable[[], Awaitable[None]] | None = None  # Runs before its own code.
        self.result: object = UNSET  # `IGNORE` or a timeout, which no exit reason conveys.
        self.stop_reason: object = UNSET  # Of a stop that was requested before the start.
        self.self_sent: list[Envelope] = []  # Not transferred if the start fails.
        self.previous_linked_children: list[Pid] = []  # Started by the previous instance.


class StopState:
    """Allocated on first use."""

    __slots__ = (
        "cleanups",
        "crash_reason",
        "deadline",
        "interrupted_envelopes",
        "masked_error",
        "requested_reason",
        "stop_scopes",
    )

    def __init__(self) -> None:
        self.requested_reason: object = UNSET
        self.crash_reason: object = UNSET  # Set while `terminate` runs after a crash.
        self.deadline = inf  # When the process is killed.
        self.cleanups: dict[Cancellable, None] = {}  # Cancelled by a kill.
        self.stop_scopes: dict[Cancellable, None] = {}  # Cancelled by a stop request.
        self.interrupted_envelopes: list[Envelope] = []  # Their handlers were cancelled.
        self.masked_error: BaseException | None = None  # Replaced by a `Cancelled`.
