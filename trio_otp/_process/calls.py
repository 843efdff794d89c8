"""Sending a request and waiting for its reply."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from threading import get_ident
from typing import Any, Final, TypeAlias

from trio.lowlevel import (
    Abort,
    Task,
    cancel_shielded_checkpoint,
    checkpoint_if_cancelled,
    current_task,
    enable_ki_protection,
    reschedule,
    wait_task_rescheduled,
)

from .._util.oneshot import WAKE
from .._util.validation import check_seconds
from .addresses import Route
from .deadlock import find_wait_chain, make_deadlock_error
from .endpoint import STOP, Endpoint, Envelope, Pid, WaitingEnvelope
from .errors import CallTimeout, Deadlock, ProcessExited
from .hosts import hosts, make_wrong_thread_error, require_host
from .process import process_var
from .runtime import current_runtime
from .states import EXITED

_NUMBER_TYPES: Final = frozenset({int, float})
SendFunction: TypeAlias = Callable[[Endpoint, Envelope, "Caller"], None]


class Caller:
    """The sender of a call, who waits for the reply.

    Attributes:
        pid: The calling process, or `None` for a task that is in no process.
    """

    # The underscores hide these from users. The rest of the package uses the methods below.
    __slots__ = (
        "_blocked_by",
        "_error",
        "_holder",
        "_id",
        "_is_stop_request",
        "_task",
        "_value",
        "_wait_for_restart",
        "pid",
    )

    _id: int  # Set only on a remote call.

    def __init__(
        self, pid: Pid | None, holder: Endpoint | None, wait_for_restart: bool = False
    ) -> None:
        self.pid = pid
        self._holder = holder  # The endpoint that has the request. `None` once the call has ended.
        # The edge for `deadlock.py`: the endpoint whose main task must run for the call to end.
        # It differs from `_holder` once the call is deferred, forwarded or failed.
        self._blocked_by = holder
        self._wait_for_restart = wait_for_restart
        self._is_stop_request = False
        self._task: Task | None = None
        self._value: object = None
        self._error: BaseException | None = None

    def __repr__(self) -> str:
        return f"<Caller {self.pid or 'outside any process'}>"

    @property
    def waiting(self) -> bool:
        """False once the call has been answered, has timed out or was cancelled."""
        return self._holder is not None

    @enable_ki_protection
    def reply(self, value: object) -> None:
        """Answer the call, from any task. If the caller is not waiting, the reply is dropped."""
        holder = self._holder
        if holder is None:
            path = "a task" if self.pid is None else self.pid.path
            current_runtime().reporter.report_dropped(self.pid, path, "late_reply")
            return
        if self._task is not None:
            reschedule(self._task, WAKE)
        if self._blocked_by is not holder:  # It was deferred or has failed, and may be stored.
            holder.remove_caller(self)
        self._value = value
        self._holder = self._blocked_by = self._task = None

    @enable_ki_protection
    def _fail(self, error: BaseException) -> None:
        if self._holder is not None:
            self._error = error
            self._blocked_by = None
            self.reply(None)

    def _set_blocked_by(self, blocked_by: Endpoint | None) -> None:
        """The holder's loop is done with the request, and the reply depends on `blocked_by`."""
        self._blocked_by = blocked_by

    def _transfer(self, holder: Endpoint, wait_for_restart: bool = False) -> None:
        """The request has moved to the mailbox of `holder`."""
        if self._holder is not None:
            self._holder = self._blocked_by = holder
            self._wait_for_restart |= wait_for_restart

    def _mark_stop_request(self) -> None:
        """The request stops a process, so it succeeds if that process is waiting for the caller."""
        self._is_stop_request = True

    def _abort_for_deadlock(self, deadlock: BaseException) -> None:
        """End a wait that is part of a cycle. A request that has not begun is removed."""
        was_removed = self._holder is not None and self._holder.cancel_queued_call(self)
        if self._is_stop_request and not was_removed:
            self.reply(None)  # The stop is in progress, and cannot finish before the caller exits.
        else:
            self._fail(deadlock)

    def _on_timeout(self) -> None:
        if self._holder is not None:
            self._holder.on_caller_left(self)
            self._fail(CallTimeout())  # `request` has the values for the message.

    def _abort(self, raise_cancel: object) -> Abort:
        if self._holder is not None:
            self._holder.on_caller_left(self)
            self._holder.remove_caller(self)
        self._holder = self._blocked_by = self._task = None
        return Abort.SUCCEEDED


@enable_ki_protection
async def request(
    route: Route,
    kind: str,
    args: tuple[object, ...],
    timeout: float,
    wait_for_restart: bool = False,
    send_function: SendFunction | None = None,
) -> Any:
    """Deliver a request, or pass it to `send_function`, and wait for the reply.

    In an asyncio task, `host` does the waiting. In a trio task it is `None`.
    """
    if type(timeout) not in _NUMBER_TYPES or not timeout >= 0:
        check_seconds("timeout", timeout)
    # `in_trio_task` would be a tenth of the cost of a call from asyncio.
    if hosts and (host := hosts.get(get_ident())) is not None and not host.is_running_trio:
        create_caller: Callable[[Pid | None, Endpoint, bool], Caller] = host.create_caller
    else:
        host, create_caller = None, Caller
        try:
            task = current_task()
        except RuntimeError:
            raise make_wrong_thread_error() from None
        await checkpoint_if_cancelled()
    endpoint = route._endpoint
    sender = process_var.get()  # Below, it is kept only if this is its main task.
    if sender is None:
        caller = create_caller(None, endpoint, wait_for_restart)
    else:
        caller = create_caller(
            None if sender.status is EXITED else sender.pid, endpoint, wait_for_restart
        )
        # A child task's call does not block its process, so it cannot be part of a deadlock.
        if not (sender.task is task if host is None else host.is_awaited_by(sender.task)):
            sender = None
    if (
        sender is not None
        and (endpoint is sender or endpoint.waiting_on is not None)
        and (deadlock := _find_deadlock(sender, endpoint, kind))
    ):
        caller._fail(deadlock)
        del deadlock
    elif send_function is None:
        endpoint.deliver((kind, args, caller))
    else:
        send_function(endpoint, (kind, args, None), caller)

    try:
        if caller._holder is not None:
            timers = endpoint.timers
            if timeout != inf:
                timers.schedule(caller, timers.now() + timeout)
            if sender is not None:
                sender.waiting_on = caller
            try:
                if host is None:
                    caller._task = task
                    await wait_task_rescheduled(caller._abort)
                else:
                    await host.wait_for_reply(caller)
            finally:
                if timeout != inf:
                    timers.cancel(caller)
                if sender is not None:
                    sender.waiting_on = None
        elif host is None:
            await cancel_shielded_checkpoint()
        else:
            await host.checkpoint()  # A retry loop must let the server restart.
        if caller._error is None:
            return caller._value
        raise add_timeout_message(caller._error, endpoint, kind, timeout)
    finally:
        # The error's traceback holds this frame, which must not refer back to the error.
        caller._error = None
        del caller, route


def _find_deadlock(sender: Endpoint, endpoint: Endpoint, kind: str) -> Deadlock | None:
    """Return the error for a request that could not complete while `sender` waits for it."""
    is_blocking = (endpoint is sender and kind == STOP) or endpoint.needs_main_task(kind)
    chain = find_wait_chain(endpoint, sender) if is_blocking else None
    return make_deadlock_error(chain) if chain else None


def add_timeout_message(
    error: BaseException, endpoint: Endpoint, kind: str, timeout: float
) -> BaseException:
    """Add the message to the `CallTimeout` from `Caller._on_timeout`, and return `error`."""
    if type(error) is CallTimeout and not error.args:
        error.args = (format_timeout_message(endpoint, kind, timeout),)
    return error


def format_timeout_message(endpoint: Endpoint, kind: str, timeout: float) -> str:
    return (
        f"call to {endpoint.path} ({endpoint.format_operation(kind)}) timed out after "
        f"timeout={timeout} s; the request may still run"
    )


async def send_with_backpressure(route: Route, kind: str, args: tuple[object, ...]) -> None:
    """Deliver a one-way message, waiting for as long as the mailbox is full."""
    try:
        await checkpoint_if_cancelled()
        is_trio_task = True
    except RuntimeError:
        is_trio_task = False
    if not is_trio_task:
        # Before the delivery, because asyncio has no checkpoint that is shielded from cancellation.
        await require_host().checkpoint()
    while not (endpoint := route._endpoint).has_capacity():
        try:
            await request(route, kind, args, inf, True, _enqueue_or_block)
        except ProcessExited:
            continue  # The message was not accepted, so it can go to the next instance.
        return
    endpoint.deliver(WaitingEnvelope((kind, args, None)))
    if is_trio_task:
        await cancel_shielded_checkpoint()


def _enqueue_or_block(endpoint: Endpoint, envelope: Envelope, caller: Caller) -> None:
    kind, args, _ = envelope
    endpoint.enqueue_or_block(WaitingEnvelope((kind, args, None)), caller)
