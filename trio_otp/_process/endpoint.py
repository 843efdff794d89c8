"""Pids, envelopes, and the interface through which every message reaches a process.

An envelope is the tuple `(kind, args, caller)`. `kind` is a handler's name or one of the constants
below, and `caller` is `None` unless a reply is awaited. A kind that starts with `!` or `$` has
priority: it is accepted by a full mailbox. One that starts with `$` is a system message, which a
suspended server still handles.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from threading import get_ident
from typing import Any, ClassVar, Final, Protocol, TypeAlias

import trio
from trio.lowlevel import enable_ki_protection

from .._util.oneshot import OneShot
from .._util.timer_queue import TimerQueue
from .hosts import hosts, require_host
from .reasons import NOPROC, UNSET

Envelope: TypeAlias = "tuple[str, tuple[Any, ...], PendingCall | None]"

# Kinds are sent between nodes, so changing a value changes the wire protocol.
CALL: Final = "handle_call"
CAST: Final = "handle_cast"
INFO: Final = "handle_info"
NOTIFICATION: Final = "!notice"  # An `Exited` or a timer's message.
ACKED_NOTIFICATION: Final = "!tick"  # (message, source): dequeuing it calls `_on_dequeued`.
STOP: Final = "$stop"
BARRIER: Final = "$barrier"  # Answered once the loop has handled every earlier message.
KEYWORDS_SUFFIX: Final = "="  # After a handler's name: the last of `args` is a dict of keywords.


class WaitingEnvelope(tuple[str, tuple[Any, ...], None]):
    """A one-way message that stays queued while its receiver is in backoff."""

    __slots__ = ()


def waits_for_restart(envelope: Envelope) -> bool:
    _, _, caller = envelope
    return type(envelope) is WaitingEnvelope or (caller is not None and caller._wait_for_restart)


def is_priority(kind: str) -> bool:
    return kind[0] in "!$"


def is_system(kind: str) -> bool:
    return kind[0] == "$"


class PendingCall(Protocol):
    """The reply address in an envelope. `Caller` implements it, and documents each member."""

    pid: Pid | None
    _blocked_by: Endpoint | None
    _holder: Endpoint | None
    _wait_for_restart: bool
    _id: int

    @property
    def waiting(self) -> bool: ...
    def reply(self, value: object) -> None: ...
    def _fail(self, error: BaseException) -> None: ...
    def _set_blocked_by(self, blocked_by: Endpoint | None) -> None: ...
    def _transfer(self, holder: Endpoint, wait_for_restart: bool = False) -> None: ...
    def _abort_for_deadlock(self, deadlock: BaseException) -> None: ...


class ExitListener(Protocol):
    def _on_exit(self, pid: Pid | None, reason: object) -> None:
        """Called in the scheduler step in which the process exits. Must not raise."""


class ExitCallback:
    """An `ExitListener` that calls a function with the pid."""

    def __init__(self, callback: Callable[[Pid | None], object]) -> None:
        self._callback = callback

    def _on_exit(self, pid: Pid | None, reason: object) -> None:
        self._callback(pid)


class Endpoint:
    """What an address resolves to: a local process, a remote one, or no process."""

    __slots__ = ()

    timers: TimerQueue  # Needed only by endpoints that leave a call pending.
    # What the main task is blocked on. These are the edges that `deadlock.py` follows.
    waiting_on: PendingCall | Collection[Endpoint] | None = None
    recorded_reason: object = UNSET  # Set only by `NullEndpoint`.
    starts_on_demand: ClassVar[bool] = False  # Whether `deliver` starts a process.

    @property
    def path(self) -> str:
        raise NotImplementedError

    def whereis(self) -> Pid | None:
        """Return the pid of the running process."""
        return None

    def resolve_key(self, key: Hashable) -> Endpoint:
        """Resolve `Keyed(self, key)`."""
        raise TypeError(f"Keyed requires a keyed supervisor, and {self.path} is not")

    # Messages

    def deliver(self, envelope: Envelope) -> None:
        """Accept a message, fail its caller, report it dropped, or raise `MailboxFull`."""
        raise NotImplementedError

    def has_capacity(self) -> bool:
        """Whether `deliver` would accept a message now."""
        return False

    def enqueue_or_block(self, envelope: Envelope, caller: PendingCall) -> None:
        """Accept a one-way message when there is capacity, and then reply to `caller`."""
        kind, args, _ = envelope
        self.deliver((kind, args, caller))

    def request_stop(self, reason: object, caller: PendingCall | None = None) -> None:
        """Request a stop. `caller` gets no reply: it fails with the exit reason."""
        self.deliver((STOP, (reason,), caller))

    # Calls

    def format_operation(self, kind: str) -> str:
        """Name a request of this `kind` in an error message."""
        return kind.lstrip("!$").removesuffix(KEYWORDS_SUFFIX)

    def needs_main_task(self, kind: str) -> bool:
        """Whether a request of this `kind` can complete only if the main task runs."""
        return True

    def cancel_queued_call(self, caller: PendingCall) -> bool:
        """Remove a request that has not begun, and return whether there was one."""
        return False

    def on_caller_left(self, caller: PendingCall) -> None:
        """`caller` has timed out or has been cancelled. `remove_caller` follows."""

    def remove_caller(self, caller: PendingCall) -> None:
        """Release any reference to `caller`, whose call has ended."""

    # Signals, links and monitors

    def send_exit_signal(self, sender: Pid | None, reason: object) -> None:
        """Receive a signal from `send_exit`."""

    def link(self, other: Pid) -> None:
        """Add this half of a link."""

    def unlink(self, other: Pid) -> None:
        """Remove this half of a link."""

    def on_link_exit(self, other: Pid, reason: object) -> None:
        """The linked process `other` has exited."""

    def add_exit_listener(self, listener: ExitListener) -> None:
        listener._on_exit(None, NOPROC)

    def remove_exit_listener(self, listener: ExitListener) -> None:
        """Remove `listener`, if it is still registered."""


class Pid:
    """The identity of one process. A restarted child has a new one."""

    # The process is a separate object. The pid of an exited process holds the exit reason, whose
    # traceback holds the process, so a single object would be a reference cycle.
    __slots__ = ("__weakref__", "_endpoint", "_number")

    def __init__(self, endpoint: Endpoint, number: int) -> None:
        self._endpoint = endpoint
        self._number = number

    def __repr__(self) -> str:
        return f"<Pid {self._number} {self.path}>"

    @property
    def path(self) -> str:
        """The path of the process in the tree, such as `root/workers/mailer`."""
        return self._endpoint.path

    @property
    def alive(self) -> bool:
        """Whether the process has not exited yet."""
        return self._endpoint.recorded_reason is UNSET

    @enable_ki_protection
    async def wait(self) -> object:
        """Wait until the process has exited, and return its exit reason."""
        endpoint = self._endpoint
        if not trio.lowlevel.in_trio_task():
            if endpoint.recorded_reason is not UNSET and get_ident() not in hosts:
                return endpoint.recorded_reason  # The guest run has ended with the last tree.
            return await require_host().run_trio(self.wait)
        if endpoint.recorded_reason is not UNSET:
            await trio.lowlevel.checkpoint()
            return endpoint.recorded_reason
        exit_waiter = OneShot()
        endpoint.add_exit_listener(exit_waiter)
        try:
            return await exit_waiter.wait()
        finally:
            endpoint.remove_exit_listener(exit_waiter)


@dataclass(frozen=True, slots=True)
class Exited:
    """An exit signal, as a process that traps exits receives it.

    Attributes:
        pid: The linked process that exited, or the sender of the signal. `None` for a signal
            sent from outside any process.
        reason: The exit reason.
    """

    pid: Pid | None
    reason: object
