"""A pool's record of one running worker, and the calls that the pool makes to it.

The pool uses only a worker's `Endpoint` methods, so the worker may be in another OS process. It
learns that the worker is idle from the reply to a call. When no reply tells it that (after a cast,
a concurrent handler's call, an error, or a call whose caller has left), it sends a `BARRIER`.
"""

from __future__ import annotations

from typing import Protocol

from trio.lowlevel import enable_ki_protection

from .._process.calls import Caller
from .._process.endpoint import BARRIER, Endpoint, Envelope, PendingCall
from .._process.errors import ProcessExited
from .._process.process import Process
from .._process.spec import ChildSpec, get_server_class
from .._util.formatting import safe_repr


class WorkerOwner(Protocol):
    """The part of `PoolProcess` that a `Worker` uses."""

    forwarded_calls: dict[PendingCall, WorkerCall]

    def on_worker_idle(self, worker: Worker) -> None: ...
    def requeue(self, request: Envelope) -> None: ...


class WorkerCall(Caller):
    """The reply address of a forwarded call, or of a barrier if `caller` is `None`."""

    # `Worker` sets these after construction, which saves a Python call for each request.
    __slots__ = ("caller", "worker")

    caller: PendingCall | None
    worker: Worker

    @enable_ki_protection
    def reply(self, value: object) -> None:
        was_waiting = self._holder is not None
        error, self._error = self._error, None
        Caller.reply(self, None)
        if was_waiting:
            self.worker.complete_call(self, value, error)

    def _set_blocked_by(self, blocked_by: Endpoint | None) -> None:
        self._blocked_by = blocked_by
        if self.caller is not None:
            self.caller._set_blocked_by(blocked_by)


class Worker:
    """One instance of a worker. A restart creates a new one."""

    __slots__ = (
        "_awaited_call",
        "_concurrent_kinds",
        "_forwarded",
        "_pid",
        "_pool",
        "_request",
        "cancellable_kinds",
        "process",
        "request_count",
    )

    def __init__(self, pool: WorkerOwner, process: Process) -> None:
        self._pool = pool
        self._pid = process.pid
        self.process = process
        self.read_handlers(process.spec)
        self.request_count = 0  # How many requests it has been assigned, and has not returned.
        # While it is busy: the request as it was queued and as it was delivered, and the call
        # whose reply makes it idle.
        self._request: Envelope | None = None
        self._forwarded: Envelope | None = None
        self._awaited_call: WorkerCall | None = None

    def read_handlers(self, spec: ChildSpec[object]) -> None:
        handlers = get_server_class(spec).__otp__.handlers_by_kind.items()
        self._concurrent_kinds = {kind for kind, handler in handlers if handler.concurrent}
        self.cancellable_kinds = {kind for kind, handler in handlers if handler.cancel_with_caller}

    def is_blocked(self, caller: PendingCall | None = None) -> bool:
        """Whether its main task is waiting for another process, or it has sent the call `caller`.

        An idle worker may be handling a message that bypassed the pool, such as a timer's.
        """
        process = self.process
        # A block that is open in the main task, as in a lifespan, holds the edges of that task.
        while isinstance(edge := process.waiting_on, tuple):
            if not (isinstance(block := edge[0], Process) and block.task is process.task):
                break
            process = block
        return edge is not None or (caller is not None and caller.pid is process.pid)

    def assign(self, request: Envelope) -> None:
        """Deliver `request` to this worker, which is idle."""
        kind, args, caller = self._request = self._forwarded = request
        process = self.process
        self.request_count += 1
        call = None
        if caller is not None:
            call = self._awaited_call = WorkerCall(caller.pid, process)
            call.caller, call.worker = caller, self
            self._forwarded = (kind, args, call)
            self._pool.forwarded_calls[caller] = call
            caller._set_blocked_by(process)
        try:
            process.force_enqueue(self._forwarded)
        except Exception as error:  # An argument cannot be serialized.
            if caller is not None:
                self._pool.forwarded_calls.pop(caller, None)
            self.request_count -= 1
            reporter = process.runtime.reporter
            reporter.drop_message(process, request, "unhandled", error, safe_repr(error))
            self._release()
            return
        if caller is None:
            self.send_barrier()
        elif caller._holder is None:
            # As in a server's mailbox, a call still runs after its caller has left.
            if (call := self._pool.forwarded_calls.pop(caller, None)) is not None:
                self.abandon_call(call)
        elif kind in self._concurrent_kinds and self._awaited_call is call:
            self.send_barrier()

    def send_barrier(self) -> None:
        """Count this worker as busy until its loop has handled every message that it has now."""
        process = self.process
        barrier = self._awaited_call = WorkerCall(None, process)
        barrier.caller, barrier.worker = None, self
        process.deliver((BARRIER, (), barrier))

    def _release(self) -> None:
        self._request = self._forwarded = self._awaited_call = None
        self._pool.on_worker_idle(self)

    def complete_call(self, call: WorkerCall, value: object, error: BaseException | None) -> None:
        caller, call.caller = call.caller, None
        if caller is None:
            if error is None:  # A barrier fails only if the worker is exiting.
                self._release()
            return
        del self._pool.forwarded_calls[caller]
        if error is None:
            caller.reply(value)
            if call is self._awaited_call:
                self._release()
        elif self._is_current(call) and self._is_exit_before_call(error):
            self._return_request()
        else:
            caller._fail(error)
            if call is self._awaited_call:
                self.send_barrier()  # The error may be the first sign of the worker's exit.

    def abandon_call(self, call: WorkerCall) -> None:
        """The caller has left. The worker stays busy until its loop is done with the request."""
        call.caller = None
        call._abort(None)
        if call is self._awaited_call:
            self.send_barrier()

    def _is_current(self, call: WorkerCall) -> bool:
        return self._forwarded is not None and self._forwarded[2] is call

    def _is_exit_before_call(self, error: BaseException) -> bool:
        # A handler may also raise the `ProcessExited` of a call that it made.
        return isinstance(error, ProcessExited) and not error.begun and error.pid == self._pid

    def _return_request(self) -> None:
        request, self._request, self._forwarded = self._request, None, None
        assert request is not None
        self.request_count -= 1
        self._pool.requeue(request)

    def on_exited(self) -> None:
        """Take back a request that had not begun, before the worker's mailbox is discarded."""
        process, forwarded = self.process, self._forwarded
        self._awaited_call = None
        if forwarded is None:
            return
        kind, args, call = forwarded
        # Not by identity: the worker makes a new envelope if it records the sender.
        if process.remove_first_match(
            lambda queued: queued[0] == kind and queued[1] is args and queued[2] is call
        ):
            if isinstance(call, WorkerCall) and call.caller is not None:
                del self._pool.forwarded_calls[call.caller]
                self.abandon_call(call)
            self._return_request()
