"""A process: a mailbox, and a trio task in a cancel scope. `states.py` has its state machines.

There are three ways to end a process from outside, in increasing order of force:

- `request_stop` asks it, and it exits by itself;
- `cancel` cancels its scope, and allows its `shutdown` time for cleanup;
- `kill` cancels the cleanup too.

`shut_down` chooses among them from the spec, for supervisors and blocks.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextvars import Context, ContextVar
from itertools import chain
from math import inf
from threading import get_ident
from typing import Final

import trio
from trio import CancelScope
from trio.lowlevel import Abort, Task, current_task, enable_ki_protection, reschedule

from .._util.formatting import format_id, format_tasks
from .._util.oneshot import WAKE
from .._util.timer_queue import TimerCallback
from . import propagation
from .addresses import Name, register_name, unregister_name
from .backlog import BATCH_SIZE, EMPTY_BACKLOG, FIRST_REPORT_THRESHOLD, Backlog, Predicate
from .cancellation import find_masked_error, is_cancellation
from .drops import discard_messages, fail_in_flight_calls
from .endpoint import (
    NOTIFICATION,
    STOP,
    Endpoint,
    Envelope,
    Exited,
    ExitListener,
    PendingCall,
    Pid,
    is_priority,
    waits_for_restart,
)
from .errors import AlreadyStarted, MailboxFull, MaxRestartsExceeded, NoProcess
from .events import (
    BacklogGrew,
    CleanupFailed,
    ProcessEnded,
    ProcessStarted,
    ProcessStuck,
    ShutdownTimedOut,
)
from .group import ProcessGroup
from .hosts import make_wrong_thread_error
from .null_endpoint import NullEndpoint, reject_message
from .reasons import (
    KILL,
    KILLED,
    NORMAL,
    SHUTDOWN,
    UNSET,
    get_exit_reason,
    is_failure,
    is_normal_exit,
    unwrap_exception_group,
)
from .relations import Relations
from .spec import ChildSpec
from .states import (
    BACKOFF,
    EXITED,
    NOT_STOPPING,
    PENDING,
    RUNNING,
    STARTING,
    STATUS_TRANSITIONS,
    Cancellable,
    StartState,
    Status,
    StopPhase,
    StopState,
)

_STUCK_TIMEOUT: Final = 1.0
_EXITED_PID: Final = Pid(NullEndpoint("", "a process that has exited"), 0)
# Returned by `run_main` instead of an exit reason: the task ends, and the process keeps running.
RELEASE_TASK: Final = object()


class ProcessOwner:
    """The starter of a process. It is notified in the scheduler step of each change."""

    __slots__ = ()

    def on_started(self, process: Process, value: object) -> None:
        """`value` is what a function passed to `task_status.started`."""

    def on_cancelled(self, process: Process) -> None:
        """The process has been cancelled, and `process.exit_reason` is set."""

    def on_supervisor_shutdown(self, error: MaxRestartsExceeded | None) -> None:
        """The process is a supervisor that exceeded its limit, or shuts down automatically."""

    def on_code_changed(self, cls: type) -> None:
        """The process now runs `cls`."""

    def transfers_mailbox(self) -> bool:
        """Whether the messages that are queued at a stop can go to a next instance."""
        return False

    def on_idle(self, process: Process) -> None:
        """The process has been idle for `passivate_after`."""

    def on_exited(self, process: Process, reason: object) -> Callable[[], None] | None:
        """The process has exited. Its status, mailbox and links have not been updated yet.

        The returned function is called once they have, and may start the next instance.
        """
        return None


NULL_OWNER: Final = ProcessOwner()


class Process(Endpoint):
    __slots__ = (
        "backlog",
        "context",
        "crashed",
        "current_envelope",
        "direct_dequeue_count",
        "exit_reason",
        "fast_path_limit",
        "graceful",
        "group",
        "is_hibernating",
        "name",
        "owner",
        "parent",
        "pid",
        "queue_length",
        "reader",
        "relations",
        "runtime",
        "scope",
        "single_message",
        "spec",
        "start_state",
        "started_at",
        "status",
        "stop_phase",
        "stop_state",
        "task",
        "timers",
        "trap_exit",
        "waiting_on",
    )

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup) -> None:
        runtime = self.runtime = group.runtime
        self.timers = runtime.timers
        self.spec = spec
        self.group = group
        self.pid = Pid(self, next(runtime.pid_numbers))
        self.owner = NULL_OWNER
        self.parent: Pid | None = None
        self.name: Name | None = None
        self.trap_exit = bool(spec._settings.trap_exit)
        self.graceful = spec._settings.graceful  # `None` until its code or its type decides.

        self.status: Status = PENDING
        self.stop_phase: StopPhase = NOT_STOPPING
        self.exit_reason: object = UNSET
        self.crashed = False
        self.started_at: float | None = None
        self.start_state: StartState | None = None
        self.stop_state: StopState | None = None
        self.relations: Relations | None = None

        self.task: Task | None = None
        self.scope: CancelScope | None = None  # See `enter_scope`.
        self.is_hibernating = False  # It is running, and no task has been spawned for it.
        self.context: Context | None = None  # Its context variables, while it has no task.
        self.waiting_on: PendingCall | Collection[Endpoint] | None = None

        self.queue_length = 0
        # Below this length `deliver` checks nothing. It is zero unless the process is running,
        # and while `_admit` may have to record each message's sender.
        self.fast_path_limit = 0
        # A message that arrived in an empty mailbox, which is all that most processes ever hold.
        self.single_message: Envelope | None = None
        self.backlog = EMPTY_BACKLOG
        self.direct_dequeue_count = 0  # Dequeued from `single_message`, or never queued.
        self.reader: Task | None = None  # The task that is waiting for a message.
        self.current_envelope: Envelope | None = None  # The message being handled.

    @property
    def path(self) -> str:
        return self.group.path_prefix + format_id(self.spec.id)

    def whereis(self) -> Pid | None:
        return self.pid if self.status is RUNNING or self.status is STARTING else None

    def transition(self, status: Status) -> None:
        assert status in STATUS_TRANSITIONS[self.status], f"{self.status.name} -> {status.name}"
        self.status = status

    def advance_stop_phase(self, phase: StopPhase) -> None:
        if phase > self.stop_phase:
            self.stop_phase = phase

    def get_start_state(self) -> StartState:
        self.start_state = self.start_state or StartState()
        return self.start_state

    def get_stop_state(self) -> StopState:
        self.stop_state = self.stop_state or StopState()
        return self.stop_state

    def get_relations(self) -> Relations:
        self.relations = self.relations or Relations()
        return self.relations

    def get_backlog(self) -> Backlog:
        if self.backlog is EMPTY_BACKLOG:
            self.backlog = Backlog()
        return self.backlog

    # Overridden by each type of process

    def start_main(self) -> None:
        """Spawn the first task, or complete the start without one."""
        raise NotImplementedError

    def run_main(self) -> Awaitable[object]:
        """Do the work of the process, and return its exit reason or `RELEASE_TASK`."""
        raise NotImplementedError

    def needs_cleanup(self) -> bool:
        return False

    async def run_cleanup(self, reason: object, error: BaseException | None) -> None:
        """Runs after `run_main`. A `finally` there would add a frame to each idle process."""

    def get_crash_details(self) -> tuple[str, ...]:
        return ()

    def get_tasks(self) -> list[Task]:
        return [] if self.task is None else [self.task]

    def set_pre_dispatch_hook(self, hook: Callable[[], None]) -> None:
        """Call `hook`, which may kill the process, before each message that it handles itself."""

    def update_settings(self, spec: ChildSpec[object]) -> None:
        """Apply the options of `spec` after a code change. The target, id and name are kept."""
        old = self.spec
        settings = spec._replace(takes_task_status=old.takes_task_status)._settings
        self.spec = ChildSpec(old.target, old.args, old.kwargs, old.id, old.name, settings)
        if settings.graceful is not None:
            self.graceful = settings.graceful
        self.update_fast_path_limit()
        self._unblock_senders()

    # Writing to the mailbox

    @enable_ki_protection
    def deliver(self, envelope: Envelope, is_admitted: bool = False) -> None:
        """See `Endpoint.deliver`. `is_admitted` skips the checks of `_admit`."""
        if self.queue_length >= self.fast_path_limit and not (is_admitted or self._admit(envelope)):
            return
        batch = self.backlog.tail_batch
        if batch is not None and len(batch) < BATCH_SIZE:
            batch.append(envelope)  # No reader is parked while a batch is open.
            self.queue_length += 1
            return
        # The message stays here until the reader runs, so cancelling the reader loses nothing.
        # On another thread, this raises before anything has changed.
        if self.reader is not None:
            try:
                reschedule(self.reader, WAKE)
            except (RuntimeError, AssertionError):  # That thread has no trio run, or another one.
                raise make_wrong_thread_error() from None
            self.reader = None
        elif self.runtime.thread_id != get_ident():
            raise make_wrong_thread_error()
        elif self.is_hibernating:
            self.spawn_task()
        if not self.queue_length:
            self.single_message = envelope
            self.queue_length = 1
            return
        full_batch = self.get_backlog().start_batch(envelope)
        self.queue_length += 1
        # Last, because it allocates, and so may run a finalizer that sends a message. Before the
        # start, the identity and the type of an envelope matter, and packing loses them.
        if full_batch is not None and self.status is RUNNING:
            full_batch.pack()

    def _admit(self, envelope: Envelope) -> bool:
        """Return whether to enqueue `envelope`, or false if it is dropped, blocked or enqueued."""
        if self.queue_length >= self.backlog.report_threshold:
            self.get_backlog().report_threshold *= 10
            self.update_fast_path_limit()
            self.runtime.reporter.publish(BacklogGrew(self.whereis(), self.path, self.queue_length))
        if self.reject_if_unavailable(envelope):
            return False
        kind, _, caller = envelope
        settings = self.spec._settings
        if self.queue_length < settings.mailbox_size or is_priority(kind):
            return True
        if self.is_own_call(envelope):
            return True
        error = MailboxFull(
            f"the mailbox of {self.path} is full at mailbox_size={settings.mailbox_size}"
        )
        if settings.on_full == "drop_oldest":
            oldest = self._move_to_backlog().evict_oldest()
            if oldest is not None:
                # Before the report, since a hook that sends must find the mailbox full.
                self.queue_length -= 1
                Process.deliver(self, envelope, is_admitted=True)
            self.runtime.reporter.drop_message(self, oldest or envelope, "mailbox_full", error)
        elif settings.on_full == "kill":
            self.kill(error)
            self.runtime.reporter.drop_message(self, envelope, "mailbox_full", error)
        elif caller is not None:
            self.get_backlog().block_sender(caller, envelope)
        else:
            raise error
        return False

    def reject_if_unavailable(self, envelope: Envelope) -> bool:
        """Reject a message for a reason other than capacity, and return whether it did."""
        if self.status is EXITED:
            reject_message(self, envelope)
            return True
        if self.status is BACKOFF and not waits_for_restart(envelope):
            error = NoProcess(f"{self.path} is waiting to be restarted")
            self.runtime.reporter.drop_message(self, envelope, "backoff", error)
            return True
        if self.status is STARTING and process_var.get() is self:
            self.get_start_state().self_sent.append(envelope)
        return False

    def is_own_call(self, envelope: Envelope) -> bool:
        """Whether a task of this process is the caller. The reader may be waiting for that task."""
        _, _, caller = envelope
        return caller is not None and caller.pid is self.pid

    def has_capacity(self) -> bool:
        settings = self.spec._settings
        return self.queue_length < settings.mailbox_size or settings.on_full != "raise"

    @enable_ki_protection
    def force_enqueue(self, envelope: Envelope) -> None:
        """Enqueue `envelope` even if `mailbox_size` is reached.

        It is for remote and transferred messages, whose senders can no longer be blocked.
        """
        if self.has_capacity():
            self.deliver(envelope)
        elif not self.reject_if_unavailable(envelope):
            self.deliver(envelope, is_admitted=True)

    def enqueue_or_block(self, envelope: Envelope, caller: PendingCall) -> None:
        kind, args, _ = envelope
        if self.reject_if_unavailable((kind, args, caller)):
            return
        if self.has_capacity():
            self.deliver(envelope)
            caller.reply(None)
        else:
            self.get_backlog().block_sender(caller, envelope)

    def _unblock_senders(self) -> None:
        blocked_senders = self.backlog.blocked_senders
        while blocked_senders and self.queue_length < self.spec._settings.mailbox_size:
            sender, envelope = blocked_senders.popitem(last=False)
            self.deliver(envelope)
            if envelope[2] is None:
                sender.reply(None)

    def update_fast_path_limit(self) -> None:
        settings = self.spec._settings
        if propagation.tracer is not None or settings.context != "server":
            self.fast_path_limit = 0
            self.select_dispatch_table()
        elif self.status is RUNNING:
            size, threshold = settings.mailbox_size, self.backlog.report_threshold
            self.fast_path_limit = size if size < threshold else threshold

    def select_dispatch_table(self) -> None:
        """A server's handlers are wrapped while it records senders."""

    def on_tracer_changed(self) -> None:
        self.update_fast_path_limit()
        self.select_dispatch_table()

    def reset_backlog_threshold(self) -> None:
        """The mailbox is empty, so the next backlog is reported from the first threshold."""
        if self.backlog.report_threshold != FIRST_REPORT_THRESHOLD:
            self.backlog.report_threshold = FIRST_REPORT_THRESHOLD
            self.update_fast_path_limit()

    # Reading from the mailbox

    @property
    def dequeued_count(self) -> int:
        return self.direct_dequeue_count + self.backlog.dequeued_count

    @enable_ki_protection
    def dequeue(self) -> Envelope:
        """Remove the oldest message, and make it `current_envelope`. There must be one."""
        backlog = self.backlog
        if (envelope := self.single_message) is not None:
            self.single_message = None
            self.direct_dequeue_count += 1
        else:
            envelope = (backlog.ready_queue or backlog.load_batch()).popleft()
        self.current_envelope = envelope
        self.queue_length -= 1
        if backlog.blocked_senders is not None:
            self._unblock_senders()
        return envelope

    def _move_to_backlog(self) -> Backlog:
        """Return the backlog, with every queued message in it. There must be one."""
        if self.single_message is not None:
            self.get_backlog().load_envelopes((self.single_message,))
            self.single_message = None
        return self.backlog

    @property
    def scan_offset(self) -> int:
        """After a `remove_first_match` that found nothing, lets the next one resume from there."""
        return self.dequeued_count + self.queue_length

    def remove_first_match(self, predicate: Predicate, scan_offset: int = 0) -> Envelope | None:
        """Remove the oldest matching message. If `predicate` raises, nothing is lost."""
        while self.queue_length and scan_offset < (end_offset := self.scan_offset):
            new_count = end_offset - scan_offset
            scan_count = new_count if new_count < self.queue_length else None
            if envelope := self._move_to_backlog().remove_first_match(predicate, scan_count):
                self.queue_length -= 1
                if self.backlog.blocked_senders is not None:
                    self._unblock_senders()
                return envelope
            scan_offset = end_offset  # `predicate` may have sent a message.
        return None

    def drain(self) -> tuple[Iterator[Envelope], dict[PendingCall, Envelope]]:
        """Remove the blocked senders, and the messages as the iterator is consumed."""
        blocked_senders: dict[PendingCall, Envelope] = self.backlog.blocked_senders or {}
        if blocked_senders:
            self.backlog.blocked_senders = None
        return (self.dequeue() for _ in range(self.queue_length)), blocked_senders

    def __call__(self, raise_cancel: object) -> Abort:
        """The parked reader's abort function. A bound method would enlarge each idle process."""
        if self.scope is None:
            return Abort.FAILED  # The cancellation is its group's, which the scope would shield.
        self.reader = None
        return Abort.SUCCEEDED

    @enable_ki_protection
    async def park_reader(self, deadline: float = inf) -> None:
        """Wait until a message arrives, `deadline` passes or `wake` is called."""
        if not self.queue_length:
            self.reset_backlog_threshold()
        timer = None
        if deadline != inf:
            timer = TimerCallback(self.wake)
            self.timers.schedule(timer, deadline)
        self.reader = current_task()
        try:
            await trio.lowlevel.wait_task_rescheduled(self)  # `__call__` is the abort function.
        finally:
            if timer is not None:
                self.timers.cancel(timer)

    def wake(self) -> None:
        """Resume a parked reader, or give a hibernating process a task."""
        if self.reader is not None:
            reschedule(self.reader, WAKE)
            self.reader = None
        elif self.is_hibernating:
            if self.runtime.thread_id != get_ident():
                raise make_wrong_thread_error()
            self.spawn_task()

    def release_buffers(self) -> None:
        """Free the components that are empty."""
        if not self.queue_length and self.backlog is not EMPTY_BACKLOG:
            self.direct_dequeue_count = self.dequeued_count
            self.backlog = EMPTY_BACKLOG
            self.update_fast_path_limit()
        if self.relations is not None and self.relations.is_empty():
            self.relations = None

    # Calls

    def defer_call(self, caller: PendingCall, blocked_by: Endpoint | None = None) -> None:
        """Keep a call that is answered later, so that it fails if the process exits first."""
        if caller.waiting:
            self.get_relations().deferred_calls.setdefault(caller)
            caller._set_blocked_by(blocked_by)

    def has_pending_work(self) -> bool:
        """Whether a request that it has dequeued is still in progress."""
        return self.relations is not None and bool(self.relations.deferred_calls)

    def cancel_queued_call(self, caller: PendingCall) -> bool:
        # A stop request has had its effect by arriving, so it is not removed.
        envelope = self.remove_first_match(lambda queued: queued[2] is caller and queued[0] != STOP)
        return envelope is not None or caller in (self.backlog.blocked_senders or ())

    def remove_caller(self, caller: PendingCall) -> None:
        if self.backlog.blocked_senders:
            self.backlog.blocked_senders.pop(caller, None)
        if self.relations is not None:
            self.relations.deferred_calls.pop(caller, None)

    # Names, links and signals

    def claim_name(self, name: Name) -> None:
        register_name(self.runtime, name, self.pid)
        self.name = name

    def release_name(self) -> None:
        """Release the name that the process holds, and the one that is reserved for it."""
        name, self.name = self.name, None
        if name is not None:
            unregister_name(self.runtime, name, self.pid)
        if self.spec.name is not None and self.spec.name is not name:
            unregister_name(self.runtime, self.spec.name, self.pid)

    def link(self, other: Pid) -> None:
        self.get_relations().links[other] = None

    def unlink(self, other: Pid) -> None:
        if self.relations is not None:
            self.relations.links.pop(other, None)

    def on_link_exit(self, other: Pid, reason: object) -> None:
        if self.relations is not None and other in self.relations.links:
            del self.relations.links[other]
            self.handle_exit_signal(other, reason)

    def add_exit_listener(self, listener: ExitListener) -> None:
        self.get_relations().exit_listeners[listener] = None

    def remove_exit_listener(self, listener: ExitListener) -> None:
        if self.relations is not None:
            self.relations.exit_listeners.pop(listener, None)

    def send_exit_signal(self, sender: Pid | None, reason: object) -> None:
        if reason is KILL:
            self.kill()
        else:
            self.handle_exit_signal(sender, reason)

    def handle_exit_signal(self, sender: Pid | None, reason: object) -> None:
        if self.trap_exit:
            self.deliver((NOTIFICATION, (Exited(sender, reason),), None))
        elif reason is not NORMAL or sender is self.pid:
            self.cancel(reason)

    # Starting

    def start(self) -> None:
        """Start the process. Success and failure are both reported to the owner."""
        if self.status is BACKOFF:
            self.transition(PENDING)
        self.transition(STARTING)
        self.waiting_on = None
        start_state = self.start_state
        try:
            if self.spec.name is not None:
                self.claim_name(self.spec.name)
            self.start_main()
        except BaseException as error:  # From a registry, or from reading the user's class.
            if isinstance(error, AlreadyStarted):
                self.set_exit_reason(error, is_own=False)
            else:
                self.record_exception(error)
            self.finalize_exit()
            return
        if start_state is not None and start_state.stop_reason is not UNSET:
            self.resume_stop_request(start_state.stop_reason)

    def spawn_task(self) -> None:
        self.is_hibernating = False
        target = self.spec.target
        name = getattr(target, "__qualname__", None) or format_id(target)
        # A copy, because the saved context may be the current one, which cannot be re-entered.
        context = self.group.context if self.context is None else self.context.copy()
        context.run(self.group.nursery.start_soon, self._run, name=name)  # type: ignore[arg-type]

    @enable_ki_protection
    def enter_scope(self) -> None:
        """Put the rest of the main task in the scope that `cancel` cancels, if it is not yet.

        A server that wakes from hibernation does so before it first awaits user code. Until then
        `wake` is enough to stop it, and a scope would be half of the cost of its task.
        """
        if self.scope is None:
            # The shield prevents an outer cancellation from stopping all children at once.
            self.scope = CancelScope(shield=True)
            if self.stop_phase >= StopPhase.CANCELLED:
                self.scope.cancel()
            self.scope.__enter__()

    @enable_ki_protection
    async def _run(self) -> None:
        self.task = current_task()
        if self.context is None:  # Otherwise it resumes from hibernation.
            process_var.set(self)
            self.enter_scope()
        elif self._restore_context():
            await trio.lowlevel.cancel_shielded_checkpoint()
        try:
            if self.start_state is not None and self.start_state.prepare is not None:
                await self.start_state.prepare()
            try:
                reason = await self.run_main()
            except BaseException as error:
                if self.needs_cleanup():
                    await self.run_cleanup(get_exit_reason(error), error)
                raise
            if reason is not RELEASE_TASK:
                if self.needs_cleanup():
                    await self.run_cleanup(reason, None)
                self.set_exit_reason(reason)
            del reason  # If it is an exception, its traceback may hold this frame.
        except BaseException as error:
            self.record_exception(error)
        if self.scope is not None:
            try:
                self.scope.__exit__(None, None, None)
            except RuntimeError as error:  # User code has left a cancel scope open.
                self.record_exception(error)
        if self.exit_reason is not UNSET:
            self.finalize_exit()
            return
        self.context = self.task.context
        self.task = self.scope = None
        self.is_hibernating = True
        if self.queue_length:  # A finalizer has sent a message since the loop returned.
            self.spawn_task()

    def _restore_context(self) -> bool:
        """Return whether the task's context changes at its next step.

        trio gave the task a copy of the saved context. That is equivalent unless a
        `contextvars.Token` refers to the original, which then outlives the reference here.
        """
        assert self.task is not None
        context_ref = weakref.ref(self.context)
        self.context = None
        if (context := context_ref()) is not None:
            self.task.context = context
        return context is not None

    @enable_ki_protection
    def mark_started(self, value: object = None) -> None:
        if self.status is not STARTING or self.exit_reason is not UNSET:
            return
        self.transition(RUNNING)
        self.started_at = self.timers.now()
        self.update_fast_path_limit()
        if self.start_state is not None:
            self._release_start_state()
        if self.runtime.reporter.is_enabled_for(logging.DEBUG):
            self.runtime.reporter.publish(ProcessStarted(self.pid, self.path))
        self.owner.on_started(self, value)

    def _release_start_state(self) -> None:
        if self.start_state is not None and self.start_state.timer is not None:
            self.timers.cancel(self.start_state.timer)
        self.start_state = None

    def is_start_delegated(self) -> bool:
        """Whether the start only waits for other processes, which report their own delays."""
        return False

    # Stopping

    @property
    def shutdown_timeout(self) -> float:
        shutdown = self.spec._settings.shutdown
        return 0 if isinstance(shutdown, str) else shutdown

    @property
    def is_stopping(self) -> bool:
        return self.stop_phase is not NOT_STOPPING or self.exit_reason is not UNSET

    @property
    def is_crashing(self) -> bool:
        """Whether it has crashed, and is still cleaning up."""
        return self.crashed or (
            self.stop_state is not None and self.stop_state.crash_reason is not UNSET
        )

    @property
    def is_killed(self) -> bool:
        return self.stop_phase is StopPhase.KILLED

    @property
    def stop_reason(self) -> object:
        """The reason with which a stop was requested, or `UNSET`."""
        return UNSET if self.stop_state is None else self.stop_state.requested_reason

    def shut_down(self, reason: object = SHUTDOWN) -> None:
        """Begin to stop the process as its `shutdown` option specifies. This does not wait."""
        if self.is_killed or self.spec.shutdown == "brutal_kill":
            self.kill()
        elif self.graceful or self.trap_exit:
            self.request_stop(reason)
            self.start_shutdown_timer()
        else:
            self.cancel(reason)

    def exit_without_task(self, kill: bool = False) -> bool:
        """Exit in this step if no user code has to run, and return whether it did."""
        return False

    def record_stop_request(self, reason: object) -> None:
        if self.status <= PENDING:
            start_state = self.get_start_state()
            if start_state.stop_reason is UNSET:
                start_state.stop_reason = reason
        elif self.stop_reason is UNSET and self.status is not EXITED:
            stop_state = self.get_stop_state()
            stop_state.requested_reason = reason
            self.advance_stop_phase(StopPhase.REQUESTED)
            for scope in list(stop_state.stop_scopes):
                scope.cancel()

    def resume_stop_request(self, reason: object) -> None:
        """Act on a stop that was requested before the start."""
        self.record_stop_request(reason)

    def cancel(self, reason: object) -> None:
        if self.status is EXITED:
            return
        self.advance_stop_phase(StopPhase.CANCELLED)
        if self.exit_reason is UNSET:
            self.set_exit_reason(reason, is_own=False)
            self.owner.on_cancelled(self)
        self.cancel_main_task()

    def cancel_main_task(self) -> None:
        if self.scope is None:
            self.wake()
        else:
            self.scope.cancel()
        self.start_shutdown_timer()

    def kill(self, reason: object = KILLED) -> None:
        if self.is_killed or self.whereis() is None:
            return
        self.cancel(reason)
        self.advance_stop_phase(StopPhase.KILLED)
        for cleanup in list(self.stop_state.cleanups) if self.stop_state else ():
            cleanup.cancel()
        self.timers.cancel(self)
        self.timers.schedule(self, self.timers.now() + _STUCK_TIMEOUT)

    def add_cleanup(self, cleanup: Cancellable) -> dict[Cancellable, None]:
        """Have a kill cancel `cleanup`. Return the dict from which to remove it afterwards."""
        cleanups = self.get_stop_state().cleanups
        cleanups[cleanup] = None
        if self.is_killed:
            cleanup.cancel()
        return cleanups

    def start_shutdown_timer(self, timeout: float | None = None) -> None:
        """Kill the process if it has not exited after `timeout`, by default its `shutdown` time."""
        if self.is_killed or self.status is EXITED:
            return
        stop_state = self.get_stop_state()
        timeout = self.shutdown_timeout if timeout is None else timeout
        if stop_state.deadline == inf and timeout != inf:
            stop_state.deadline = self.timers.now() + timeout
            self.timers.schedule(self, stop_state.deadline)

    def _on_timeout(self) -> None:
        """The shutdown deadline has passed, or `_STUCK_TIMEOUT` has since the kill."""
        reporter, crash_reason = self.runtime.reporter, self.get_stop_state().crash_reason
        if self.is_killed:
            reporter.publish(ProcessStuck(self.pid, self.path, format_tasks(self.get_tasks())))
            return
        if self.shutdown_timeout or crash_reason is not UNSET:
            reporter.publish(ShutdownTimedOut(self.pid, self.path, format_tasks(self.get_tasks())))
        if crash_reason is not UNSET:
            self.set_exit_reason(crash_reason)
        self.kill()

    # Exiting

    def set_exit_reason(
        self, reason: object, *, is_own: bool = True, override: bool = False
    ) -> None:
        """Set the exit reason. `is_own` means that its own code caused it, so it may be a crash.

        The first reason is final, with two uses of `override`: an error from a lifespan replaces a
        normal reason, and a signal replaces the reason of a supervisor that is shutting down.
        """
        if override or self.exit_reason is UNSET:
            self.exit_reason = reason
            self.crashed = is_own and not is_normal_exit(reason)

    def record_exception(self, error: BaseException) -> None:
        """Derive the exit reason from an exception of user code, or else report the exception."""
        if is_cancellation(error):
            if self.exit_reason is UNSET:
                self.set_exit_reason(RuntimeError("it raised another task's trio.Cancelled"))
            self.record_masked_error(error)
            return
        if isinstance(error, BaseExceptionGroup):
            cancellations, remainder = error.split(trio.Cancelled)
            if cancellations is not None and remainder is not None:
                error = remainder
        reason = get_exit_reason(error)
        self.set_exit_reason(reason)
        if reason is not self.exit_reason or not is_failure(error):
            self.report_cleanup_error(error)

    def record_masked_error(self, cancellation: BaseException) -> None:
        error = find_masked_error(cancellation)
        if error is not None and get_exit_reason(error) is not self.exit_reason:
            self.get_stop_state().masked_error = error

    def report_cleanup_error(self, error: BaseException) -> None:
        """Report an exception that cannot be the exit reason."""
        if not is_failure(error):
            self.group.interrupt(error)
        elif not is_normal_exit(get_exit_reason(error)):
            event = CleanupFailed(self.pid, self.path, unwrap_exception_group(error))
            self.runtime.reporter.publish(event)

    def finalize_exit(self) -> None:
        """Apply every consequence of the exit in one scheduler step. It never raises."""
        assert self.exit_reason is not UNSET
        pid, reason, was_started = self.pid, self.exit_reason, self.status > PENDING
        if self.name is not None or self.spec.name is not None:
            self.release_name()
        # From here `pid.alive` is false, so a message from a hook or the owner reaches no mailbox.
        pid._endpoint = NullEndpoint(self.group.path_prefix, self.spec.id, reason)
        if was_started:
            self._publish_exit()
        interrupted = self._fail_in_flight_calls()
        if self.group.unsupervised:
            self.group.unsupervised.pop(self, None)
        notify_supervisor = self.owner.on_exited(self, reason)

        self.transition(EXITED)
        self.fast_path_limit = 0
        if self.start_state is not None:
            self._release_start_state()
        if self.stop_state is not None or self.is_killed:
            self.timers.cancel(self)
        if self.queue_length or self.backlog.blocked_senders or interrupted:
            envelopes, blocked_senders = self.drain()
            blocked = ((kind, args, sender) for sender, (kind, args, _) in blocked_senders.items())
            unhandled = chain(interrupted, envelopes, blocked)
            discard_messages(self.runtime.reporter, unhandled, pid, reason, was_started)
        relations, self.relations = self.relations, None
        if relations is not None:
            relations.notify_exit(pid, reason)
        self.clear_references()
        if notify_supervisor is not None:
            notify_supervisor()

    def _publish_exit(self) -> None:
        reporter = self.runtime.reporter
        masked_error = None if self.stop_state is None else self.stop_state.masked_error
        is_error = self.crashed or masked_error is not None
        if not reporter.is_enabled_for(logging.ERROR if is_error else logging.DEBUG):
            return
        try:
            details = self.get_crash_details() if self.crashed else ()
        except BaseException as error:  # It reads the user's instance.
            reporter.log_callback_error(f"reading the state of {self.path}", error)
            details = ()
        pid, reason, started = self.pid, self.exit_reason, self.status is RUNNING
        self.report_exit(
            ProcessEnded(pid, self.path, reason, self.crashed, started, details, masked_error)
        )

    def report_exit(self, event: ProcessEnded) -> None:
        self.runtime.reporter.publish(event)

    def _fail_in_flight_calls(self) -> Collection[Envelope]:
        """Return the interrupted messages that have no caller to fail."""
        interrupted: Collection[Envelope] = ()
        if self.stop_state is not None and (envelopes := self.stop_state.interrupted_envelopes):
            interrupted = [
                (kind, args, None)
                for kind, args, caller in envelopes
                if not (caller and caller.waiting)
            ]
        if self.relations is not None and self.relations.deferred_calls:
            fail_in_flight_calls(list(self.relations.deferred_calls), self.pid, self.exit_reason)
        if self.current_envelope is not None and (caller := self.current_envelope[2]) is not None:
            fail_in_flight_calls((caller,), self.pid, self.exit_reason)
        return interrupted

    def clear_references(self) -> None:
        """Drop every reference that could lead back to this object or to its exit reason."""
        self.pid = _EXITED_PID
        self.owner = NULL_OWNER
        self.exit_reason = self.task = self.scope = self.context = self.parent = None
        self.current_envelope = self.waiting_on = self.stop_state = None
        self.backlog = EMPTY_BACKLOG


process_var: ContextVar[Process | None] = ContextVar("trio_otp.process", default=None)


def current_process() -> Process | None:
    process = process_var.get()
    # A task that was started in an outer nursery can outlive the process that started it.
    return None if process is None or process.status is EXITED else process


def require_process(operation: str) -> Process:
    process = current_process()
    if process is None:
        raise RuntimeError(
            f"{operation} requires a process: use it in a server or a child, "
            "or inside `async with otp.open_mailbox():`"
        )
    return process
