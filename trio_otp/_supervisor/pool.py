"""The supervisor of identical workers, which assigns each of its messages to an idle one.

Its mailbox is the queue of requests, so `mailbox_size`, `on_full`, `keep_mailbox`, backpressure and
the reports of dropped messages work as they do for a server. The messages for the pool itself
(child exits, system messages and stop requests) are in a separate deque, which its loop reads.

The loop never sees a request. One is assigned in the scheduler step in which it arrives, or in
which a worker becomes idle, so a pool adds no task switch to a call.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from math import inf
from threading import get_ident
from typing import Final, cast

from trio.lowlevel import enable_ki_protection

from .._process import propagation
from .._process.calls import Caller
from .._process.deadlock import AnyOf, check_call_soon
from .._process.endpoint import (
    ACKED_NOTIFICATION,
    KEYWORDS_SUFFIX,
    NOTIFICATION,
    STOP,
    Endpoint,
    Envelope,
    PendingCall,
    is_system,
)
from .._process.group import ProcessGroup
from .._process.hosts import make_wrong_thread_error
from .._process.process import Process
from .._process.reasons import IGNORE, NORMAL, UNSET
from .._process.spec import ChildSpec, get_server_class
from .._process.states import NOT_STOPPING, STARTING
from .._server.load_shedding import skip_if_late
from .._server.loop import DispatchTable
from .._util.formatting import format_id
from .._util.oneshot import OneShot
from .._util.timer_queue import TimerCallback
from .child import Child
from .pool_worker import Worker, WorkerCall
from .process import BASE_TABLE, CHILD_EXITED, ChildExit, SupervisorProcess
from .restarts import RESTART_TABLE

TIMER_KINDS: Final = (NOTIFICATION, ACKED_NOTIFICATION)
_SUPERVISOR_REQUESTS: Final = frozenset(
    {"start_child", "get_or_start", "terminate_child", "restart_child", "delete_child"}
)


class PoolProcess(SupervisorProcess):
    __slots__ = (
        "_any_worker",
        "_control_messages",
        "_control_waiter",
        "_drain_end_offset",
        "_drain_timer",
        "_exited_workers",
        "_has_sender_context",
        "_idle_workers",
        "_is_dispatching",
        "_requeued_requests",
        "_timed_requests",
        "_workers",
        "forwarded_calls",
    )

    is_static = False

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup) -> None:
        super().__init__(spec, group)
        self.dispatch_table = _TABLE
        self.use_slow_path = True
        self.forwarded_calls: dict[PendingCall, WorkerCall] = {}
        self._workers: dict[Endpoint, Worker] = {}
        self._idle_workers: OrderedDict[Worker, None] = OrderedDict()  # The longest idle first.
        self._exited_workers: dict[Child, Worker] = {}  # Until the decision on the exit.
        self._requeued_requests: deque[Envelope] = deque()  # They come before the mailbox.
        self._any_worker: AnyOf | None = None  # What a queued call waits for.
        self._is_dispatching = False
        self._has_sender_context = self._worker_spec.context == "sender"
        self._timed_requests: dict[Worker, tuple[str, float]] = {}  # Only during an overload.
        self._control_messages: deque[Envelope] = deque()
        self._control_waiter: OneShot | None = None
        self._drain_end_offset = inf  # The `dequeued_count` at which a stop request takes effect.
        self._drain_timer: TimerCallback | None = None

    @property
    def _worker_spec(self) -> ChildSpec[object]:
        return cast("ChildSpec[object]", self.spec.args[0])

    # Receiving

    @enable_ki_protection
    def deliver(self, envelope: Envelope, is_admitted: bool = False) -> None:
        if self.runtime.thread_id != get_ident():
            raise make_wrong_thread_error()
        if not self.fast_path_limit:
            envelope = self._record_sender(envelope)
        kind, _, caller = envelope
        if kind[0] in "!$" and kind not in TIMER_KINDS:
            if not self.reject_if_unavailable(envelope):
                self._control_messages.append(envelope)
                self.wake()
            return
        if kind in _SUPERVISOR_REQUESTS and not self._has_handler(kind):
            self._reject_supervisor_request(envelope)
            return
        if (
            not self._idle_workers
            or self.queue_length
            or self._is_dispatching
            or self.stop_phase is not NOT_STOPPING
            or self.loop_state.is_suspended
        ):
            Process.deliver(self, envelope, is_admitted)
        else:
            worker, _ = self._idle_workers.popitem(last=False)
            process = worker.process
            is_blocked = (
                process.waiting_on is not None or (caller is not None and caller.pid is process.pid)
            ) and worker.is_blocked(caller)
            if not (is_blocked or process.is_stopping):
                self.direct_dequeue_count += 1
                worker.assign(envelope)
                return
            if is_blocked:
                worker.send_barrier()
            Process.deliver(self, envelope, is_admitted)
            self._dispatch_requests()
        if caller is not None and caller.pid is not None:
            self._wait_for_any_worker(caller)

    def enqueue_or_block(self, envelope: Envelope, caller: PendingCall) -> None:
        super().enqueue_or_block(self._record_sender(envelope), caller)
        self._wait_for_any_worker(caller)

    def _record_sender(self, envelope: Envelope) -> Envelope:
        """The worker cannot do this, because another task may assign the request to it."""
        if (tracer := propagation.tracer) is not None:
            tracer.on_message(self)
        elif not self._has_sender_context:
            return envelope
        return propagation.annotate_envelope(envelope)

    def update_fast_path_limit(self) -> None:
        super().update_fast_path_limit()
        if self._has_sender_context:
            self.fast_path_limit = 0

    def dispatch_or_enqueue(self, envelope: Envelope) -> None:
        self.deliver(envelope)

    def _has_handler(self, name: str) -> bool:
        # A code change replaces the specs of the children, but not `_worker_spec`.
        spec = next((child.spec for child in self.children), self._worker_spec)
        return name in get_server_class(spec).__otp__.handlers

    def _reject_supervisor_request(self, envelope: Envelope) -> None:
        kind, _, _ = envelope
        detail = f"a pool has a fixed set of workers, so it does not support {kind}"
        error = TypeError(
            f"{self.path}: {detail}; to replace a worker, pass its pid from which_children() to "
            "otp.stop, and to add other children, use another supervisor"
        )
        if not self.reject_if_unavailable(envelope):
            self.runtime.reporter.drop_message(self, envelope, "unhandled", error, detail)

    def remove_caller(self, caller: PendingCall) -> None:
        if (call := self.forwarded_calls.pop(caller, None)) is not None:
            call.worker.abandon_call(call)
        elif self.relations is not None or self.backlog.blocked_senders:
            super().remove_caller(caller)

    def cancel_queued_call(self, caller: PendingCall) -> bool:
        for index, (_, _, queued_caller) in enumerate(self._requeued_requests):
            if queued_caller is caller:
                del self._requeued_requests[index]
                return True
        return super().cancel_queued_call(caller)

    # Deadlock detection

    def _wait_for_any_worker(self, caller: PendingCall) -> None:
        """If the request of `caller` is still queued, record that it needs any one worker."""
        if caller._blocked_by is not self or caller.pid is None:
            return
        self._any_worker = self._any_worker or AnyOf(self.path, self._iter_queue_readers)
        caller._set_blocked_by(self._any_worker)
        # One worker that can run rules out a cycle. Even a short search would add 20% to a call.
        process = next(iter(self._workers), None)
        if process is None or process.waiting_on is not None or process is caller.pid._endpoint:
            check_call_soon(caller, self.timers)

    def _iter_queue_readers(self) -> Iterator[Endpoint]:
        """Yield the processes of which one must run before a request can leave the queue."""
        if self.is_shutting_down or not self.children:
            yield self
        else:
            for child in self.children:
                yield child._endpoint

    # Assigning requests to workers

    def on_worker_idle(self, worker: Worker) -> None:
        if self._timed_requests and (timed_request := self._timed_requests.pop(worker, None)):
            kind, start_time = timed_request
            if (durations := self.loop_state.handler_durations) is not None:
                durations[kind] = self.timers.now() - start_time
        if worker.process in self._workers:
            self._idle_workers[worker] = None
            if self.queue_length or self._requeued_requests:
                self._dispatch_requests()

    def requeue(self, request: Envelope) -> None:
        if (caller := request[2]) is not None:
            caller._transfer(self)
        self._requeued_requests.append(request)
        self._dispatch_requests()
        if caller is not None:
            self._wait_for_any_worker(caller)

    def _has_assignable_request(self) -> bool:
        if self._drain_end_offset == inf:
            return bool(self.queue_length or self._requeued_requests)
        has_queued_request = (
            bool(self.queue_length) and self.dequeued_count < self._drain_end_offset
        )
        return has_queued_request or (
            bool(self._requeued_requests) and self._drain_timer is not None
        )

    @enable_ki_protection
    def _dispatch_requests(self) -> None:
        # Dequeuing admits a blocked sender, and a worker may reply at once. Both lead back here.
        if self._is_dispatching or self.loop_state.is_suspended:
            return
        if self.stop_phase is not NOT_STOPPING and self.is_shutting_down:
            return
        self._is_dispatching = True
        previous_envelope = self.current_envelope
        try:
            while self._idle_workers and self._has_assignable_request():
                worker, _ = self._idle_workers.popitem(last=False)
                if worker.process.is_stopping:
                    continue
                if worker.process.waiting_on is not None and worker.is_blocked():
                    worker.send_barrier()
                    continue
                request = (
                    self._requeued_requests.popleft() if self._requeued_requests else self.dequeue()
                )
                if request[0] in worker.cancellable_kinds and self._skip_if_late(worker, request):
                    self._idle_workers[worker] = None
                else:
                    worker.assign(request)
                if self._drain_timer is not None:
                    self._extend_drain(self._drain_timer)
        finally:
            self.current_envelope = previous_envelope
            self._is_dispatching = False
        if not self.queue_length:
            self.reset_backlog_threshold()

    def _skip_if_late(self, worker: Worker, request: Envelope) -> bool:
        # The worker cannot do this for itself, as it sees neither the queue nor the deadline.
        kind, _, caller = request
        if isinstance(caller, Caller) and skip_if_late(self, request, caller):
            return True
        if self.loop_state.handler_durations is not None:
            self._timed_requests[worker] = (kind, self.timers.now())
        return False

    # The loop

    def update_slow_path(self) -> None:
        """The loop's fast path would read the mailbox."""

    def wake(self) -> None:
        if self._control_waiter is not None:
            self._control_waiter.set_result()

    async def _select_next_message(self) -> Envelope | None:
        while self.exit_reason is UNSET and self.loop_state.pending_stop is None:
            self._dispatch_requests()  # The last message may have resumed the pool.
            is_suspended = self.loop_state.is_suspended
            may_stop = is_suspended or not self._has_assignable_request()
            for index, envelope in enumerate(self._control_messages):
                kind, _, _ = envelope
                if may_stop if kind == STOP else (is_system(kind) or not is_suspended):
                    del self._control_messages[index]
                    return envelope
            self._control_waiter = OneShot()
            await self._control_waiter.wait()
        return None

    def format_operation(self, kind: str) -> str:
        kind = kind.removesuffix(KEYWORDS_SUFFIX)
        if not kind.isidentifier():
            return super().format_operation(kind)
        return f"{format_id(get_server_class(self.spec))}.{kind}"

    # Supervising the workers

    async def stop_all_children(self) -> None:
        await self.stop_concurrently(list(self.children))

    def validate_new_child(self, spec: ChildSpec[object]) -> None:
        raise TypeError(f"{self.path} is a pool, whose only children are its workers")

    def update_children(self, specs: list[ChildSpec[object]]) -> None:
        """The size and the spec are fixed. Each worker gets its own code change."""

    def set_child_spec(self, child: Child, spec: ChildSpec[object]) -> None:
        super().set_child_spec(child, spec._replace(restart="permanent", keep_mailbox=False))
        self._has_sender_context |= spec.context == "sender"
        self.update_fast_path_limit()
        if child.process is not None and (worker := self._workers.get(child.process)):
            worker.read_handlers(spec)

    def on_child_started(self, child: Child, value: object) -> None:
        super().on_child_started(child, value)
        if child.process is not None and not child.is_task:
            worker = self._workers[child.process] = Worker(self, child.process)
            self.on_worker_idle(worker)

    def on_child_exited(
        self, child: Child, process: Process, reason: object
    ) -> Callable[[], None] | None:
        if (worker := self._workers.pop(process, None)) is not None:
            self._idle_workers.pop(worker, None)
            self._timed_requests.pop(worker, None)
            self._exited_workers[child] = worker
            worker.on_exited()
        return super().on_child_exited(child, process, reason)

    def _handle_worker_exit(self, child_exit: ChildExit) -> object:
        # If these exits counted, `max_restarts + 1` invalid requests would fail the whole queue.
        # Such restarts cannot loop, because each one consumes a request.
        worker = self._exited_workers.pop(child_exit.child, None)
        if worker is not None and worker.request_count and child_exit.child.spec.backoff is None:
            child_exit.counts_toward_limit = False
        return RESTART_TABLE[CHILD_EXITED](self, child_exit)

    def mark_stopped(self, child: Child, *, remove: bool = False) -> None:
        super().mark_stopped(child, remove=remove)
        if not self.children and not self.is_shutting_down:  # Every `init` returned `IGNORE`.
            if self.status is STARTING:
                self.get_start_state().result = IGNORE
            self.stop_self(NORMAL)

    # Stopping

    def record_stop_request(self, reason: object) -> None:
        super().record_stop_request(reason)
        if self.stop_reason is not UNSET and self._drain_end_offset == inf:
            self._drain_end_offset = self.scan_offset
            self._drain_timer = TimerCallback(self._end_drain)
            self._extend_drain(self._drain_timer)

    def _extend_drain(self, timer: TimerCallback) -> None:
        """The drain continues for as long as a request is assigned in each `shutdown` period."""
        shutdown = self._worker_spec.shutdown
        if shutdown == "brutal_kill" or self._worker_spec.graceful is False:
            self._end_drain()
        elif shutdown != inf:
            self.timers.cancel(timer)
            self.timers.schedule(timer, self.timers.now() + shutdown)
        self.wake()

    def _end_drain(self) -> None:
        if self._drain_timer is not None:
            self.timers.cancel(self._drain_timer)
        self._drain_end_offset, self._drain_timer = 0, None
        self.wake()

    def finalize_exit(self) -> None:
        self._end_drain()
        self._exited_workers.clear()
        if self._requeued_requests or self._control_messages:
            # In the mailbox, they are transferred or discarded with the other messages.
            later_envelopes, blocked_senders = self.drain()
            for envelope in [*self._requeued_requests, *later_envelopes, *self._control_messages]:
                Process.deliver(self, envelope, True)
            for sender, envelope in blocked_senders.items():
                self.get_backlog().block_sender(sender, envelope)
            self.current_envelope = None
            self._requeued_requests.clear()
            self._control_messages.clear()
        self._any_worker = None  # It refers to this process.
        super().finalize_exit()


_TABLE: Final[DispatchTable] = (
    BASE_TABLE | RESTART_TABLE | {CHILD_EXITED: PoolProcess._handle_worker_exit}
)
