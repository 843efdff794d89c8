"""Lifecycle events, as frozen records."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .._util.formatting import safe_repr
from .endpoint import Pid
from .reasons import is_normal_exit

_MAX_MESSAGE_TYPES_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Event:
    """The base of all events. `str(event)` is its log message.

    Attributes:
        pid: The process that it concerns, if there is one.
        path: The path of that process in the tree, such as `root/workers/mailer`.
    """

    pid: Pid | None
    path: str

    @property
    def level(self) -> int:
        """The `logging` level of its record."""
        return logging.WARNING

    @property
    def error(self) -> BaseException | None:
        """The exception whose traceback is logged with it."""
        return None


@dataclass(frozen=True, slots=True)
class ProcessStarted(Event):
    """A process has finished starting."""

    @property
    def level(self) -> int:
        return logging.DEBUG

    def __str__(self) -> str:
        return f"{self.path} started"


@dataclass(frozen=True, slots=True)
class SlowStart(Event):
    """A process has been starting for `seconds`. `stack` shows where it is blocked."""

    stack: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.path} is still starting after {self.seconds:g} s, at:\n{self.stack}"


@dataclass(frozen=True, slots=True)
class ProcessEnded(Event):
    """A process has exited. This event precedes every consequence of the exit.

    Attributes:
        reason: Its exit reason.
        crashed: Whether its own code ended it, with a reason other than `NORMAL` or a shutdown.
            False if a signal or its supervisor ended it.
        started: Whether it had finished starting.
        details: After a crash, the last message and the state, by type only.
        interrupted: An exception that the process was handling when it was cancelled. It may
            be an error that a cancelled cleanup masked, or the error of a sleeping retry loop.
    """

    reason: object
    crashed: bool
    started: bool
    details: tuple[str, ...] = ()
    interrupted: BaseException | None = None

    @property
    def level(self) -> int:
        if self.crashed:
            return logging.ERROR
        return logging.DEBUG if self.interrupted is None else logging.WARNING

    @property
    def error(self) -> BaseException | None:
        return self.reason if self.crashed and isinstance(self.reason, BaseException) else None

    def __str__(self) -> str:
        verb = "exited" if not self.crashed else "crashed" if self.started else "failed to start"
        lines = [f"{self.path} {verb}: {safe_repr(self.reason)}", *self.details]
        if self.interrupted is not None:
            lines.append(f"note: it was cancelled while handling {safe_repr(self.interrupted)}")
        return "\n  ".join(lines)


Action = Literal["restart", "leave", "give_up", "shut_down"]


@dataclass(frozen=True, slots=True)
class SupervisorDecided(Event):
    """A supervisor's decision on the exit of the child at `path`.

    Attributes:
        supervisor: The supervisor's path.
        reason: The child's exit reason.
        action: `"restart"`, `"leave"`, `"give_up"`, or `"shut_down"` for an automatic shutdown.
        delay: The seconds of backoff before a restart.
    """

    supervisor: str
    reason: object
    action: Action
    delay: float = 0

    @property
    def level(self) -> int:
        if self.action == "give_up":
            return logging.ERROR
        return logging.INFO if is_normal_exit(self.reason) else logging.WARNING

    def __str__(self) -> str:
        action_text = {
            "restart": f"restarts it in {self.delay:.3g} s" if self.delay else "restarts it",
            "leave": "does not restart it",
            "give_up": "has exceeded its restart limit and shuts down",
            "shut_down": "shuts down, because the child was significant",
        }[self.action]
        return f"{self.path} exited with {safe_repr(self.reason)}; {self.supervisor} {action_text}"


@dataclass(frozen=True, slots=True)
class ChildRemoved(Event):
    """The child at `path` exceeded its own restart limit, and its supervisor keeps running.

    Attributes:
        supervisor: The supervisor's path.
        reason: The child's last exit reason.
        limit: The options that it exceeded, as text.
    """

    supervisor: str
    reason: object
    limit: str

    @property
    def level(self) -> int:
        return logging.ERROR

    def __str__(self) -> str:
        return (
            f"{self.path} exceeded {self.limit} and is removed from {self.supervisor}; "
            f"its last exit reason was {safe_repr(self.reason)}"
        )


@dataclass(frozen=True, slots=True)
class TaskRejected(Event):
    """The task at `path` is cancelled at its first checkpoint, as its supervisor is full."""

    supervisor: str
    max_children: int

    def __str__(self) -> str:
        limit = f"max_children={self.max_children}"
        return f"{self.path} is rejected: {self.supervisor} has reached {limit}"


@dataclass(frozen=True, slots=True)
class TaskFailed(Event):
    """An attempt of a task from `start_task` or `map_tasks` raised, and no caller gets the error.

    Attributes:
        exception: What it raised.
        retry_delay: The seconds until its next attempt, or `None` if that was the last one and
            its result was never taken.
    """

    exception: BaseException
    retry_delay: float | None = None

    @property
    def level(self) -> int:
        return logging.ERROR if self.retry_delay is None else logging.INFO

    @property
    def error(self) -> BaseException | None:
        return self.exception if self.retry_delay is None else None

    def __str__(self) -> str:
        failure = f"{self.path} raised {safe_repr(self.exception)}"
        if self.retry_delay is None:
            return f"{failure}, and its result was never taken"
        return f"{failure}, and is retried in {self.retry_delay:.3g} s"


DropCause = Literal[
    "no_process",
    "exited",
    "mailbox_full",
    "backoff",
    "unhandled",
    "caller_left",
    "late_reply",
    "late_notice",
]
_DROP_CAUSE_TEXTS: dict[DropCause, str] = {
    "no_process": "no process is running at that address",
    "exited": "it exited with {reason} before it had handled them",
    "mailbox_full": "its mailbox is full",
    "backoff": "it is waiting to be restarted",
    "unhandled": "it does not handle them",
    "caller_left": "the caller timed out or was cancelled, and cancel_with_caller is set",
    "late_reply": "the caller stopped waiting before the reply",
    "late_notice": "it exited with {reason} before it had handled these notifications",
}
_DEBUG_CAUSES = ("caller_left", "late_reply", "late_notice")


@dataclass(frozen=True, slots=True)
class MessagesDropped(Event):
    """Messages for `path` will not be handled. A call that fails is not counted among them.

    Attributes:
        cause: `"no_process"`, `"exited"`, `"mailbox_full"`, `"backoff"`, `"unhandled"`,
            `"caller_left"` for `cancel_with_caller`, `"late_reply"`, or `"late_notice"` for
            timer messages, `Exited`, `Down` and `Continue` that were pending at an exit.
        count: The number of messages.
        total: The number dropped in this `trio.run`, including these.
        detail: More about the message, without its value.
        message_types: The count for each handler name or message type name.
        exit_reason: For `"exited"` and `"late_notice"`, the exit reason of the process.
    """

    cause: DropCause
    count: int
    total: int
    detail: str = ""
    message_types: Mapping[str, int] = field(default_factory=dict, hash=False)
    exit_reason: object = field(default=None, hash=False)

    @property
    def level(self) -> int:
        return logging.DEBUG if self.cause in _DEBUG_CAUSES else logging.WARNING

    def __str__(self) -> str:
        counts = Counter(self.message_types).most_common(_MAX_MESSAGE_TYPES_SHOWN)
        types = ", ".join(f"{name}: {count}" for name, count in counts)
        cause = _DROP_CAUSE_TEXTS[self.cause].format(reason=safe_repr(self.exit_reason))
        detail = "; ".join(filter(None, (types, self.detail)))
        suffix = f" ({detail})" if detail else ""
        return f"dropped {self.count} message(s) for {self.path}: {cause}{suffix}"


@dataclass(frozen=True, slots=True)
class BacklogGrew(Event):
    """A mailbox has reached 10,000 messages, or ten times the length last reported."""

    depth: int

    def __str__(self) -> str:
        return f"the mailbox length of {self.path} is {self.depth:,}"


@dataclass(frozen=True, slots=True)
class ShutdownTimedOut(Event):
    """A process exceeded its `shutdown` time and is being killed. `stack` shows where."""

    stack: str

    def __str__(self) -> str:
        return f"{self.path} did not exit within its shutdown time and is killed, at:\n{self.stack}"


@dataclass(frozen=True, slots=True)
class ProcessStuck(Event):
    """A process is still running a second after it was killed. Its supervisor keeps waiting."""

    stack: str

    @property
    def level(self) -> int:
        return logging.ERROR

    def __str__(self) -> str:
        return f"{self.path} was killed but is still running, at:\n{self.stack}"


@dataclass(frozen=True, slots=True)
class CleanupFailed(Event):
    """A process raised an exception after its exit reason had been set."""

    exception: BaseException

    @property
    def level(self) -> int:
        return logging.ERROR

    @property
    def error(self) -> BaseException:
        return self.exception

    def __str__(self) -> str:
        return f"{self.path} raised while it was being stopped: {safe_repr(self.exception)}"
