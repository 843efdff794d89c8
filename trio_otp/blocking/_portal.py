"""Running operations on the thread of a tree from other threads."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf
from typing import TypeVar, TypeVarTuple, cast, overload

import outcome
import trio

from .._process.calls import Caller, add_timeout_message
from .._process.cancellation import is_cancellation
from .._process.endpoint import Endpoint
from .._process.errors import NoProcess
from .._process.group import ProcessGroup, group_var
from .._process.process import current_process, process_var
from .._process.runtime import current_runtime
from .._process.states import Cancellable
from .._server.actions import Action, Reply, Step
from .._server.ref import Ref
from .._supervisor.refs import SupervisorRef
from .._util.callables import call_async_function, call_sync_function
from .._util.formatting import safe_repr
from .._util.validation import check_seconds

S = TypeVar("S")
R = TypeVar("R")
Args = TypeVarTuple("Args")


class _Job:
    """One operation that a thread waits for while the thread of the tree runs it."""

    __slots__ = ("cancellable", "context", "done_lock", "result")

    def __init__(self) -> None:
        self.context = contextvars.copy_context()
        self.result: outcome.Outcome[object] | None = None
        self.cancellable: Cancellable | None = None
        self.done_lock = threading.Lock()  # Cheaper than an `Event`.
        self.done_lock.acquire()

    def set_result(self, result: outcome.Outcome[object]) -> None:
        self.result, self.cancellable = result, None
        self.done_lock.release()


class Portal:
    """Runs operations on the thread of a tree. Its methods block, and work from any other thread.

    Each operation runs in a copy of the calling thread's context variables. After the tree has
    stopped, the methods raise `NoProcess`.

    Attributes:
        supervisor: The root supervisor, as in `portal.run(portal.supervisor.start_child, spec)`.
    """

    def __init__(
        self, supervisor: SupervisorRef, group: ProcessGroup, nursery: trio.Nursery
    ) -> None:
        self.supervisor = supervisor
        self._group = group
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()
        self._thread = threading.current_thread()
        self._os_pid = os.getpid()

    @overload
    def call(
        self,
        ref: Ref[S],
        method: Callable[[S, *Args], Awaitable[Step] | Step],
        /,
        *args: *Args,
        timeout: float = 5,
        wait_for_restart: bool = False,
    ) -> None: ...
    @overload
    def call(
        self,
        ref: Ref[S],
        method: Callable[[S, *Args], Awaitable[Reply[R] | Action]],
        /,
        *args: *Args,
        timeout: float = 5,
        wait_for_restart: bool = False,
    ) -> R: ...
    @overload
    def call(
        self,
        ref: Ref[S],
        method: Callable[[S, *Args], Awaitable[R | Reply[R] | Action]],
        /,
        *args: *Args,
        timeout: float = 5,
        wait_for_restart: bool = False,
    ) -> R: ...
    @overload
    def call(
        self,
        ref: Ref[S],
        method: Callable[[S, *Args], Reply[R] | Action],
        /,
        *args: *Args,
        timeout: float = 5,
        wait_for_restart: bool = False,
    ) -> R: ...
    @overload
    def call(
        self,
        ref: Ref[S],
        method: Callable[[S, *Args], R | Reply[R] | Action],
        /,
        *args: *Args,
        timeout: float = 5,
        wait_for_restart: bool = False,
    ) -> R: ...
    def call(
        self,
        ref: Ref[object],
        method: object,
        /,
        *args: object,
        timeout: float = 5,
        wait_for_restart: bool = False,
    ) -> object:
        """The blocking form of `ref.call`, with the same result and errors."""
        _validate_ref(ref, "call")
        check_seconds("timeout", timeout)
        return self._submit(_send_call, ref, method, args, timeout, wait_for_restart)

    def cast(self, ref: Ref[S], method: Callable[[S, *Args], object], /, *args: *Args) -> None:
        """Like `ref.cast`. It returns once the request is in the mailbox, or raises its error."""
        _validate_ref(ref, "cast")
        self.run_sync(partial(ref.cast, method, *args))

    def run(self, function: Callable[[*Args], Awaitable[R]], /, *args: *Args) -> R:
        """Await `function(*args)` in a trio task, and return its result.

        `KeyboardInterrupt` in the calling thread cancels the task, and waits until it has ended.

        Raises:
            RuntimeError: The tree stopped meanwhile, which cancelled the task.
        """
        return cast("R", self._submit(self._start_task, function, args))

    def run_sync(self, function: Callable[[*Args], R], /, *args: *Args) -> R:
        """Call a function that does not block, such as `otp.send`, and return its result."""
        return cast("R", self._submit(self._call_function, function, args))

    def _submit(self, start: Callable[..., None], *args: object) -> object:
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "a portal would block its own tree: in a handler or a child, use the ref or the "
                "function directly"
            )
        if os.getpid() != self._os_pid:
            raise RuntimeError(
                f"the tree runs in OS process {self._os_pid}, and a fork does not copy its thread: "
                "open the supervisor after the fork"
            )
        job = _Job()
        try:
            self._token.run_sync_soon(job.context.run, self._start_job, job, start, args)
        except trio.RunFinishedError:
            raise _make_stopped_error() from None
        try:
            job.done_lock.acquire()
        except BaseException:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(_cancel_job, job)
            if job.result is None:
                job.done_lock.acquire()
            raise
        assert job.result is not None
        try:
            return job.result.unwrap()
        finally:
            job.result = None  # An error's traceback holds this frame.

    # The methods below run on the thread of the tree.

    def _start_job(self, job: _Job, start: Callable[..., None], args: tuple[object, ...]) -> None:
        if self._group.is_closed:
            job.set_result(outcome.Error(_make_stopped_error()))
            return
        group_var.set(self._group)
        sender = process_var.get()
        if sender is not None and sender.runtime is not self._group.runtime:
            process_var.set(None)  # The caller is a process of another thread's tree.
        try:
            start(job, *args)
        except BaseException as error:
            job.set_result(outcome.Error(error))

    def _call_function(
        self, job: _Job, function: Callable[..., object], args: tuple[object, ...]
    ) -> None:
        job.set_result(outcome.Value(call_sync_function("portal.run_sync", function, args)))

    def _start_task(
        self, job: _Job, function: Callable[..., Awaitable[object]], args: tuple[object, ...]
    ) -> None:
        scope = job.cancellable = trio.CancelScope()
        self._nursery.start_soon(_run_job, job, scope, function, args, name="portal")


class _ThreadCaller(Caller):
    """The caller for `Portal.call`. A trio task for each call would nearly double its cost."""

    __slots__ = ("_request", "job")

    job: _Job
    _request: tuple[Endpoint, str, float]  # The endpoint, the kind and the timeout.

    def reply(self, value: object) -> None:
        was_waiting = self.waiting
        Caller.reply(self, value)
        if was_waiting:
            error, self._error = self._error, None
            if error is None:
                self._finish(outcome.Value(value))
            else:
                self._finish(outcome.Error(add_timeout_message(error, *self._request)))

    def cancel(self) -> None:
        self._abort(None)
        self._finish(outcome.Value(None))

    def _finish(self, result: outcome.Outcome[object]) -> None:
        current_runtime().timers.cancel(self)
        self.job.set_result(result)
        del self.job, self._request


def _send_call(
    job: _Job,
    ref: Ref[object],
    method: object,
    args: tuple[object, ...],
    timeout: float,
    wait_for_restart: bool,
) -> None:
    kind, args = ref._resolve_method(method, args)
    endpoint, sender = ref._endpoint, current_process()
    caller = _ThreadCaller(None if sender is None else sender.pid, endpoint, wait_for_restart)
    caller.job, caller._request = job, (endpoint, kind, timeout)
    endpoint.deliver((kind, args, caller))
    if caller.waiting:
        job.cancellable = caller
        if timeout != inf:
            endpoint.timers.schedule(caller, endpoint.timers.now() + timeout)


async def _run_job(
    job: _Job,
    scope: trio.CancelScope,
    function: Callable[..., Awaitable[object]],
    args: tuple[object, ...],
) -> None:
    result: outcome.Outcome[object]
    with scope:
        try:
            result = outcome.Value(await call_async_function("portal.run", function, args))
        except BaseException as error:
            if is_cancellation(error):
                error = RuntimeError("the tree stopped, which cancelled this portal operation")
            result = outcome.Error(error)
    job.set_result(result)
    del result, job


def _cancel_job(job: _Job) -> None:
    if job.cancellable is not None:
        job.cancellable.cancel()


def _validate_ref(ref: object, operation: str) -> None:
    if not isinstance(ref, Ref):
        raise TypeError(
            f"portal.{operation} takes a Ref, such as Class.ref(address), not {safe_repr(ref)}"
        )


def _make_stopped_error() -> NoProcess:
    return NoProcess("the tree of this portal has stopped")
