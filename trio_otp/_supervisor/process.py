"""What every supervisor does: start its children, act on their exits, and shut down.

A supervisor is a process on the servers' loop, with a nursery. In the scheduler step in which a
child starts or exits, `on_child_started` or `on_child_exited` reserves the name and replies to
the waiting callers. The exit is then sent to the mailbox, so that the decision is ordered with
requests, system messages and the stop request. `dispatch_or_enqueue` skips the mailbox when that
cannot change the order.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, Final

import trio
from trio.lowlevel import enable_ki_protection

from .._process.addresses import Address, Global
from .._process.calls import Caller
from .._process.cancellation import is_cancellation
from .._process.endpoint import (
    ACKED_NOTIFICATION,
    INFO,
    NOTIFICATION,
    Envelope,
    PendingCall,
    Pid,
)
from .._process.errors import (
    AlreadyStarted,
    ChildError,
    NoProcess,
    StartFailed,
)
from .._process.events import Action, SupervisorDecided
from .._process.function_process import run_user_code
from .._process.group import ProcessGroup
from .._process.monitors import Monitor
from .._process.process import Process
from .._process.reasons import IGNORE, NORMAL, SHUTDOWN, UNSET, Exit, is_normal_exit
from .._process.spec import ChildSpec
from .._process.startup import make_start_error, start_in_task
from .._process.states import EXITED, STARTING, StopPhase
from .._process.timers import Timer
from .._process.transfer import transfer_messages
from .._server.actions import NoReply, Stop
from .._server.loop import DispatchTable, LoopProcess
from .._server.ref import Ref
from .._server.system_messages import SYSTEM_TABLE
from .._util.formatting import format_id, safe_repr
from .._util.oneshot import OneShot
from . import policy
from .child import Child
from .child_table import ChildTable
from .child_waiter import ChildWaiter
from .options import build_child_specs, read_flags
from .policy import Role, StartCause, SupervisorFlags
from .upgrades import upgrade_spec

CHILD_EXITED: Final = "!exited"
RETRY: Final = "!retry"
CANCEL_START: Final = "!cancel_start"
STARTUP_COMPLETE: Final = "$startup_complete"
DEFERRED: Final = NoReply()  # Returned by a handler that replies by itself, now or later.
# Children without a task start and stop with no checkpoint, so a long loop yields at this interval.
CHECKPOINT_INTERVAL: Final = 256


@dataclass(slots=True)
class ChildExit:
    """The argument of a `CHILD_EXITED` message."""

    child: Child
    generation: int
    pid: Pid
    reason: object
    uptime: float | None  # `None` if it failed to start.
    counts_toward_limit: bool


class SupervisorProcess(LoopProcess):
    __slots__ = (
        "accepts_tasks",
        "child_group",
        "children",
        "flags",
        "intensity",
        "is_shutting_down",
        "startup_error",
        "tasks_done",
        "upgrades",
        "waiter",
    )

    # A static supervisor's children have an order and unique ids, and it keeps stopped ones.
    is_static: ClassVar[bool]

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup) -> None:
        super().__init__(spec, group)
        self.trap_exit = True
        self.flags = SupervisorFlags()
        self.child_group = group  # Replaced by its own group once that is open.
        self.children = ChildTable(indexes_default_ids=self.is_static)
        self.waiter = ChildWaiter()
        # True until its last child has stopped, since that may be a listener with a new connection.
        self.accepts_tasks = True
        self.tasks_done: OneShot | None = None
        self.upgrades: dict[str, ModuleType] = {}  # The reloaded modules, for later starts.
        self.startup_error: object = UNSET
        self.intensity = policy.Intensity()
        self.is_shutting_down = False

    def advance_stop_phase(self, phase: StopPhase) -> None:
        super().advance_stop_phase(phase)
        self.is_shutting_down = self.stop_phase >= StopPhase.DRAINING

    # Overridden by the static supervisor, the dynamic one and the pool

    def validate_new_child(self, spec: ChildSpec[object]) -> None:
        raise NotImplementedError

    def start_one_child(self, child: Child) -> None:
        """Start `child` from a handler of the loop."""
        child.start()

    @enable_ki_protection
    async def start_children(self, children: list[Child]) -> None:
        """Start `children`, without waiting for each to finish starting."""
        for index, child in enumerate(children, 1):
            if not self.is_shutting_down:
                child.start()
            if not index % CHECKPOINT_INTERVAL:
                await trio.lowlevel.checkpoint()

    def restarts_without_siblings(self, child: Child) -> bool:
        """Whether the restart of `child` involves no other child, and so never waits."""
        return True

    async def restart_group(self, child: Child, delay: float | None) -> None:
        raise NotImplementedError

    async def stop_all_children(self) -> None:
        raise NotImplementedError

    def update_children(self, specs: list[ChildSpec[object]]) -> None:
        """Apply the result of `children()` after a code change."""
        raise NotImplementedError

    # The supervisor's own lifecycle

    def start_main(self) -> None:
        start_in_task(self, may_block=True)

    async def run_main(self) -> object:
        if self.exit_reason is not UNSET:
            return self.exit_reason
        spec = self.spec
        self.state = await run_user_code(spec.target, spec.args, spec.kwargs)
        if spec.debug:
            self.get_debugger().enable(spec.debug)
        if isinstance(parent := self.parent and self.parent._endpoint, SupervisorProcess):
            self.upgrades.update(parent.upgrades)
        async with trio.open_nursery() as nursery:
            self.child_group = ProcessGroup(self.runtime, nursery, self.path + "/", self._interrupt)
            self.child_group.interrupt_block = self.group.interrupt_block
            try:
                await self._supervise()
            finally:
                await self._kill_remaining_children()
                self.child_group.close()
        return self.exit_reason

    async def _supervise(self) -> None:
        try:
            await self._start_initial_children()
            reason = await self.run_loop(self)
        except Exit as exit_request:
            reason = exit_request.reason
        except BaseException as error:
            if is_cancellation(error):
                raise
            self.record_exception(error)
            reason = self.exit_reason
        # The failed child's own report has logged a `startup_error`.
        self.set_exit_reason(reason, is_own=reason is not self.startup_error)
        self._begin_shutdown()
        await trio.lowlevel.checkpoint_if_cancelled()
        await self.stop_all_children()
        self.accepts_tasks = False
        # Tasks that were added meanwhile have been cancelled already.
        while remaining_processes := self.children.get_processes():
            await self.waiter.wait(self, remaining_processes)
        await self.child_group.stop_unsupervised()

    async def _read_definition(self) -> list[ChildSpec[object]] | None:
        """Apply the flags of the user's instance, and return its children (`None` for `IGNORE`)."""
        children = await run_user_code(self.state.children, (), {})
        if children is IGNORE:
            return None
        flags = read_flags(self.state, self.state._otp_validators)
        specs = build_child_specs(children, flags, unique_ids=self.is_static)
        self.flags = flags
        return [upgrade_spec(spec, self.upgrades) for spec in specs] if self.upgrades else specs

    async def reload_options(self, is_code_change: bool) -> None:
        if is_code_change and (specs := await self._read_definition()) is not None:
            self.update_children(specs)
        self.flags = read_flags(self.state, self.state._otp_validators)

    async def _start_initial_children(self) -> None:
        """Start the declared children. The loop completes the startup if one needs a retry."""
        specs = await self._read_definition()
        if specs is None:
            self.get_start_state().result = IGNORE
            raise Exit(NORMAL)
        children = [self.add_child(spec, "declared") for spec in specs]
        self.children.initial_children = set(children)
        await self.start_children(children)
        self.complete_startup()

    @enable_ki_protection
    def complete_startup(self) -> None:
        if not self.children.initial_children and not self.is_shutting_down:
            self.mark_started()

    def _remove_from_startup(self, child: Child) -> None:
        initial_children = self.children.initial_children
        if child in initial_children:
            initial_children.remove(child)
            if not initial_children:
                # A message, because a direct call would recurse through every ancestor.
                self.deliver((STARTUP_COMPLETE, (), None))

    def is_start_delegated(self) -> bool:
        return len(self.children) > 0

    def stop_self(self, reason: object = SHUTDOWN) -> None:
        self.apply_action(Stop(reason), CHILD_EXITED)
        self.wake()

    def _interrupt(self, error: BaseException) -> None:
        self.advance_stop_phase(StopPhase.DRAINING)
        self.update_slow_path()
        self.group.interrupt_block(error)

    def cancel(self, reason: object) -> None:
        # A supervisor stops its children after `exit_reason` is set. If it is cancelled during
        # that phase, `reason` replaces `exit_reason`.
        if self.is_shutting_down and self.exit_reason is not UNSET and self.status is not EXITED:
            self.set_exit_reason(reason, is_own=False, override=True)
            self.owner.on_cancelled(self)
        super().cancel(reason)

    def _begin_shutdown(self) -> None:
        self.advance_stop_phase(StopPhase.DRAINING)
        for child in list(self.children):
            if child.next_process is None:
                continue
            if self.restarts_during_shutdown(child):
                child.update_wait_edge()
            else:
                child.cancel_restart()
        # The loop has returned, and a child with a backoff may still need these.
        while envelope := self.remove_first_match(
            lambda queued: queued[0] in (CHILD_EXITED, RETRY)
        ):
            self.dispatch_now(envelope)

    def restarts_during_shutdown(self, child: Child) -> bool:
        """A child with a backoff is restarted until it is stopped: later children may need it."""
        return (
            self.is_static
            and self.stop_phase is StopPhase.DRAINING
            and self.accepts_tasks
            and child.spec.backoff is not None
            and not child.start_cause.is_first_start
            and child.status in ("starting", "running", "exited", "restarting")
        )

    async def _kill_remaining_children(self) -> None:
        self.accepts_tasks = False
        self._begin_shutdown()
        with trio.CancelScope(shield=True):
            while processes := [*self.children.get_processes(), *self.child_group.unsupervised]:
                pids = [process.pid for process in processes]
                for process in processes:
                    if not (isinstance(process, Process) and process.exit_without_task(kill=True)):
                        process.kill()
                await trio.lowlevel.checkpoint()
                for pid in pids:
                    if pid.alive:
                        await pid.wait()

    def clear_references(self) -> None:
        for child in self.children:
            child.transition("stopped")
            child.start_waiters = None
        self.children.clear()
        if self.tasks_done is not None:
            self.tasks_done.set_result()
        self.startup_error = UNSET
        self.advance_stop_phase(StopPhase.DRAINING)
        super().clear_references()

    # Adding, finding and removing children

    def add_child(
        self, spec: ChildSpec[object], role: Role, caller: PendingCall | None = None
    ) -> Child:
        child = Child(self, upgrade_spec(spec, self.upgrades) if self.upgrades else spec, role)
        self.children.add(child)
        if caller is not None:
            child.start_waiters = [caller]
        return child

    @enable_ki_protection
    def add_task(
        self,
        spec: ChildSpec[object],
        role: Role,
        caller: Caller | None = None,
        reject_reason: object = UNSET,
    ) -> Child:
        """Start a task in this step, without waiting for the loop.

        `caller` waits for `task_status.started`. With a `reject_reason` the task is cancelled.
        """
        if self.child_group is self.group or not self.accepts_tasks:
            raise NoProcess(f"{self.path} has not started yet, or has stopped")
        child = self.add_child(spec, role, caller)
        child.start()
        process = child.process
        if caller is not None:
            self.defer_call(caller, process)
        if process is not None:
            if caller is None:
                process.mark_started()
            if self.is_shutting_down or reject_reason is not UNSET:
                # As in a cancelled nursery, it runs to its first checkpoint, so that it can close
                # the resources that it was passed.
                child.transition("stopping")
                process.cancel(SHUTDOWN if reject_reason is UNSET else reject_reason)
        return child

    def has_child(self, child: Child) -> bool:
        return child in self.children

    def is_full(self) -> bool:
        limit = self.flags.max_children
        return limit is not None and len(self.children) >= limit

    def find_by_id(self, id: object) -> Child | None:
        child = self.children.by_id.get(id)
        if child is None and callable(id) and self.upgrades:
            # A default id is the class, which a reload has replaced.
            return next((other for other in self.children if other.spec.target is id), None)
        return child

    def get_child(self, child_key: object) -> Child:
        """Return the child with this id, or else at this address."""
        child = self.find_by_id(child_key)
        if child is None and isinstance(child_key, Address):
            child = self.children.find_by_address(child_key)
        if child is None:
            raise ChildError(f"{self.path} has no child {format_id(child_key)}", "not_found")
        return child

    def set_child_spec(self, child: Child, spec: ChildSpec[object]) -> None:
        """Use `spec` for later starts, and its options for the current instance too."""
        spec = spec if spec.id is child.spec.id else spec._replace(id=child.spec.id)
        self.children.set_spec(child, spec)
        if child.process is not None:
            child.process.update_settings(spec)

    def upgrade_specs(self, modules: dict[str, ModuleType]) -> None:
        """Use the code of these reloaded modules for every later start."""
        self.upgrades.update(modules)
        for child in self.children:
            self.children.set_spec(child, upgrade_spec(child.spec, modules))

    def mark_stopped(self, child: Child, *, remove: bool = False) -> None:
        """Record that `child` has no instance and is not restarted."""
        children = self.children
        child.transition("stopped")
        child.start_cause = StartCause.MANUAL
        if children.initial_children:
            self._remove_from_startup(child)
        children.significant_children.discard(child)
        children.set_previous_pid(child, None)
        if remove or not self.is_static or child.is_task or child.spec.restart == "temporary":
            children.remove(child)
            if self.tasks_done is not None and not children.task_count:
                self.tasks_done.set_result()
        child.cancel_restart()
        if child.start_waiters:
            self._reply_to_waiters(child, None, StartFailed(child.path, child.spec.id, SHUTDOWN))

    def _reply_to_waiters(self, child: Child, value: object, error: Exception | None) -> None:
        callers, child.start_waiters = child.start_waiters, None
        for caller in callers or ():
            if error is not None:
                caller._fail(error)
            elif caller.waiting:
                caller.reply(value if child.is_task else Ref(child, child.spec.target))

    # Stopping children

    def request_child_stop(self, child: Child, for_restart: bool = False) -> Process | None:
        """Begin to stop `child`, and return the instance to wait for, if there still is one."""
        if child not in self.children:
            return None
        process, was_stopping = child.process, child.is_stopping
        if for_restart:
            child.cancel_retry()
            is_first_start = child.start_cause.is_first_start
            child.start_cause = StartCause.FIRST if is_first_start else StartCause.RESTART
        if process is None:
            if for_restart:
                child.transition("waiting")
                child.prepare_next_process()
            else:
                self.mark_stopped(child)
            return None
        child.transition("stopping_for_restart" if for_restart else "stopping")
        if not for_restart and child.next_process is not None:
            child.cancel_restart()
        if not was_stopping and not process.exit_without_task():
            process.shut_down()
        return process if child.process is process else None

    async def stop_concurrently(self, children: Iterable[Child]) -> None:
        processes = []
        for index, child in enumerate(children, 1):
            if (process := self.request_child_stop(child)) is not None:
                processes.append(process)
            if not index % CHECKPOINT_INTERVAL and self.is_shutting_down:
                await trio.lowlevel.checkpoint()
        await self.waiter.wait(self, processes)

    # `ChildSupervisor`: these run in the scheduler step in which a child starts or exits

    def will_restart(self, child: Child, reason: object) -> bool:
        if child.status == "stopping":
            return False
        if self.is_shutting_down and not self.restarts_during_shutdown(child):
            return False
        restart = child.spec._settings.restart
        return child.status == "stopping_for_restart" or policy.should_restart(restart, reason)

    def on_child_starting(self, child: Child) -> None:
        self.children.active_count += 1
        if child.spec._settings.significant:
            self.children.significant_children.add(child)

    def on_child_started(self, child: Child, value: object) -> None:
        child.start_cause = StartCause.MANUAL
        if self.waiter.awaited and child.process is not None:
            self.waiter.mark_done(child.process)
        if child.restart_state.previous_pid is not None:
            self.children.set_previous_pid(child, None)
        if child.start_waiters:
            self._reply_to_waiters(child, value, None)
        if self.children.initial_children:
            self._remove_from_startup(child)

    def on_child_idle(self, child: Child) -> None:
        self.request_child_stop(child)

    def on_child_exited(
        self, child: Child, process: Process, reason: object
    ) -> Callable[[], None] | None:
        """Create the next instance if a restart may follow. See `ProcessOwner.on_exited`."""
        self.children.active_count -= 1
        if self.waiter.awaited:
            self.waiter.mark_done(process)
        if child.status == "stopping":
            return self.handle_exit_without_restart(child, process, reason)
        failed_start = child.status == "starting"
        is_stopped_for_restart = child.status == "stopping_for_restart"
        if reason is not NORMAL and not is_stopped_for_restart:
            child.get_restart_state().last_exit = safe_repr(reason)
        if failed_start:
            error = make_start_error(process, reason)
            if error is None or not self._will_retry_start(child, error):
                self.handle_start_failure(child, error)
                return None
            reason = error.reason if isinstance(error, StartFailed) else error
        elif not self.will_restart(child, reason):
            if not self.should_enqueue_exit_without_restart(child):
                return self.handle_exit_without_restart(child, process, reason)
            child.cancel_restart()
            child.transition("exited")
            return self._prepare_exit_message(child, process, reason)

        next_process = child.prepare_next_process()
        keeps_mailbox = child.spec._settings.keep_mailbox
        has_messages = process.queue_length or process.backlog.blocked_senders
        # An instance that failed to start has handled nothing, so its messages always move.
        if has_messages and (process.status is STARTING or keeps_mailbox):
            transfer_messages(process, next_process, wait_for_restart=keeps_mailbox)
        if is_stopped_for_restart:
            child.transition("waiting")
            return None
        child.transition("restarting" if failed_start else "exited")
        if not failed_start:
            self.children.set_previous_pid(child, process.pid)
        return self._prepare_exit_message(child, process, reason)

    def should_enqueue_exit_without_restart(self, child: Child) -> bool:
        """Whether an exit without a restart is also sent to the mailbox as `CHILD_EXITED`."""
        # A finished task is removed at once, or an earlier group restart would run it again.
        is_ordered = not child.is_task or child.spec._settings.significant
        return self.is_static and is_ordered and not (self.is_shutting_down or child.is_stopping)

    def handle_exit_without_restart(
        self, child: Child, process: Process, reason: object
    ) -> Callable[[], None] | None:
        was_requested = child.is_stopping
        if not (was_requested or self.is_shutting_down):
            self.publish_decision(child, process.pid, reason, "leave")
        self.mark_stopped(child, remove=not was_requested)
        return None

    def _will_retry_start(self, child: Child, error: Exception) -> bool:
        if self.is_shutting_down and not self.restarts_during_shutdown(child):
            return False
        is_name_conflict = isinstance(error, AlreadyStarted) and bool(child.start_waiters)
        has_backoff = child.spec.backoff is not None
        return policy.should_retry_start(child.start_cause, has_backoff, is_name_conflict)

    def handle_start_failure(self, child: Child, error: Exception | None) -> None:
        """The start returned `IGNORE`, or failed with `error` and is not retried."""
        is_initial = child in self.children.initial_children
        if error is not None and is_initial and not self.is_shutting_down:
            is_error_of_child = isinstance(error, StartFailed) and error.id == child.spec.id
            failure = error if is_error_of_child else StartFailed(child.path, child.spec.id, error)
            self.startup_error = failure
            self.stop_self(failure)
        self._reply_to_waiters(child, None, error)
        self.mark_stopped(child, remove=error is not None and child.start_cause.is_first_start)

    def _prepare_exit_message(
        self, child: Child, process: Process, reason: object
    ) -> Callable[[], None]:
        """Return the function that sends `CHILD_EXITED`. `finalize_exit` calls it last."""
        uptime = None if process.started_at is None else self.timers.now() - process.started_at
        # A node that disconnects stops the owners of its global names, which is not their
        # failure. The restart waits for the cluster, so it cannot loop.
        counts_toward_limit = (
            child.start_cause.is_first_start or not self.needs_unavailable_cluster(child)
        )
        child_exit = ChildExit(
            child, child.generation, process.pid, reason, uptime, counts_toward_limit
        )
        envelope = (CHILD_EXITED, (child_exit,), None)
        if self.is_shutting_down:
            return functools.partial(self.dispatch_now, envelope)
        # After a failed start, a direct dispatch would recurse through the retries.
        if uptime is not None and self.restarts_without_siblings(child):
            return functools.partial(self.dispatch_or_enqueue, envelope)
        return functools.partial(self.deliver, envelope)

    # Dispatching

    @enable_ki_protection
    def deliver(self, envelope: Envelope, is_admitted: bool = False) -> None:
        if envelope[0] == "start_child" and not is_admitted:
            self.dispatch_or_enqueue(envelope)
        else:
            Process.deliver(self, envelope, is_admitted)

    def dispatch_or_enqueue(self, envelope: Envelope) -> None:
        """Handle a message that never waits. If the loop is idle, do so in the sender's step.

        That saves two task switches, which is 22% of a start and 14% of a restart.
        """
        if self.reader is None or self.use_slow_path or self.current_envelope is not None:
            Process.deliver(self, envelope)
        else:
            self.direct_dequeue_count += 1
            self.dispatch_now(envelope)

    def dispatch_now(self, envelope: Envelope) -> None:
        kind, args, _ = envelope
        previous_envelope, self.current_envelope = self.current_envelope, envelope
        try:
            result = self.dispatch_table[kind](self, *args)
            assert result is None or result is DEFERRED
        except Exception as error:
            if not self.handle_error(envelope, error):
                raise
        finally:
            self.current_envelope = previous_envelope

    def get_caller(self) -> Caller:
        """Return the caller of the request that is being handled."""
        return self.current_envelope[2]  # type: ignore[index,return-value]

    # Handlers

    @enable_ki_protection
    def start_child(self, spec: ChildSpec[object]) -> NoReply:
        caller = self.get_caller()
        self.validate_new_child(spec)
        child = self.add_child(spec, "added", caller)
        self.start_one_child(child)
        if child.start_waiters:
            self.defer_call(caller, child.process)
        return DEFERRED

    def publish_decision(
        self, child: Child, pid: Pid, reason: object, action: Action, delay: float = 0
    ) -> None:
        level = logging.INFO if is_normal_exit(reason) else logging.WARNING
        reporter = self.runtime.reporter
        if reporter.is_enabled_for(logging.ERROR if action == "give_up" else level):
            reporter.publish(SupervisorDecided(pid, child.path, self.path, reason, action, delay))

    def _drop_message(self, message: object, source: Timer | Monitor | None = None) -> None:
        if source is not None:
            source._on_dequeued()
        self.report_unhandled(message, "it is a supervisor")

    def needs_unavailable_cluster(self, child: Child) -> bool:
        if type(child.spec.name) is not Global or self.runtime.is_lone_node:
            return False
        return self.runtime.cluster is None or not self.runtime.cluster.grants_names()

    # Overrides of `LoopProcess`

    def handle_exit_signal(self, sender: Pid | None, reason: object) -> None:
        if sender is not None and sender is self.parent:
            self.request_stop(reason)

    def format_operation(self, kind: str) -> str:
        return kind.lstrip("!$")

    def needs_main_task(self, kind: str) -> bool:
        return kind != "start"  # A task is started outside the loop.

    def get_expected_errors(self, kind: str) -> tuple[type[Exception], ...]:
        # A request can run user code, such as a registry or the `__eq__` of an id.
        return (Exception,) if kind.isidentifier() else super().get_expected_errors(kind)

    async def describe_state(self) -> object:
        options = {name: getattr(self.state, name) for name in self.state._otp_validators}
        return {**options, "children": [child.get_info() for child in self.children]}


# `restarts.py` has the handlers of `CHILD_EXITED` and `RETRY`.
BASE_TABLE: Final[DispatchTable] = {
    **SYSTEM_TABLE,
    **dict.fromkeys((INFO, NOTIFICATION, ACKED_NOTIFICATION), SupervisorProcess._drop_message),
    STARTUP_COMPLETE: SupervisorProcess.complete_startup,
    "start_child": SupervisorProcess.start_child,
}
