"""The message loop that servers and supervisors share.

`run_loop` handles only the usual case. Every other state (a pending action, suspension, debugging,
a stop) sets `use_slow_path`, and the next message is then chosen by `_select_next_message`.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from types import CoroutineType, NoneType
from typing import Any, Final, TypeAlias, TypeGuard

from trio.lowlevel import Task, disable_ki_protection, enable_ki_protection, wait_task_rescheduled

from .._process.endpoint import (
    ACKED_NOTIFICATION,
    BARRIER,
    CALL,
    CAST,
    INFO,
    KEYWORDS_SUFFIX,
    NOTIFICATION,
    STOP,
    Envelope,
    PendingCall,
    Pid,
    is_priority,
    is_system,
)
from .._process.errors import BadReturn
from .._process.group import ProcessGroup
from .._process.process import RELEASE_TASK, Process
from .._process.propagation import inherit_annotation
from .._process.reasons import NORMAL, UNSET, Exit, is_failure, unwrap_exception_group
from .._process.spec import ChildSpec
from .._process.states import StopPhase
from .._util.formatting import format_id, format_type_name, safe_repr
from .actions import ACTION_TYPES, HIBERNATE, TIMEOUT, Continue, NoReply, Reply, Stop, Timeout
from .debugger import Debugger
from .handlers import is_expected_error
from .idle_timer import IdleTimer
from .loop_state import DEFAULT_LOOP_STATE, LoopState
from .time_slice import TimeSlice

DispatchTable: TypeAlias = dict[str, Callable[..., object]]

CONTINUE: Final = "!continue"
ACTION: Final = "$step"  # Carries the action that a concurrent handler returned.
# The kinds that are not a `@handler` or a system message, with the name of their callback.
CALLBACK_NAMES: Final = {
    CALL: CALL,
    CAST: CAST,
    INFO: INFO,
    NOTIFICATION: INFO,
    ACKED_NOTIFICATION: INFO,
    CONTINUE: "handle_continue",
    "init": "init",
}
# A result of one of these types is certainly not an awaitable, a `Reply` or an action.
PLAIN_TYPES: Final = frozenset({NoneType, bool, int, float, str, bytes, tuple, list, dict, set})
_TIMEOUT_ENVELOPE: Final[Envelope] = (INFO, (TIMEOUT,), None)


class LoopProcess(Process):
    __slots__ = (
        "busy_since",
        "dispatch_table",
        "idle_timer",
        "loop_state",
        "state",
        "use_slow_path",
    )

    dispatch_table: DispatchTable

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup) -> None:
        Process.__init__(self, spec, group)
        self.state: Any = None  # The user's instance.
        self.loop_state = DEFAULT_LOOP_STATE
        self.idle_timer: IdleTimer | None = None
        self.use_slow_path = False  # Recomputed by `update_slow_path`.
        # Set while an async callback runs. Nothing can observe a sync one, so it is not timed.
        self.busy_since: float | None = None

    def get_loop_state(self) -> LoopState:
        """Return `loop_state` for writing."""
        if self.loop_state is DEFAULT_LOOP_STATE:
            self.loop_state = LoopState()
        return self.loop_state

    def update_slow_path(self) -> None:
        self.use_slow_path = (
            self.exit_reason is not UNSET
            or self.stop_phase >= StopPhase.DRAINING
            or (
                self.loop_state is not DEFAULT_LOOP_STATE
                and self.loop_state.needs_slow_path(self.spec._settings.mailbox_size)
            )
            or (self.idle_timer is not None and self.idle_timer.is_started)
        )

    # Overridden by servers and supervisors

    def get_expected_errors(self, kind: str) -> tuple[type[Exception], ...]:
        """Return the exceptions that the handler of `kind` raises to its caller."""
        return (Exception,) if is_system(kind) and kind != ACTION else ()

    def is_concurrent(self, kind: str) -> bool:
        return False

    def can_hibernate(self) -> bool:
        return False

    async def find_tasks_bound_to_class(self, new_class: type) -> set[Task]:
        """Return the helper tasks that could fail if the instance became a `new_class`."""
        return set()

    def on_helper_exited(self, task: Task) -> None:
        if (code_change := self.loop_state.pending_code_change) is not None:
            code_change[1].discard(task)
        if self.use_slow_path or self.idle_timer is not None:
            self.wake()  # It may be waiting to stop, to change its code or to hibernate.

    async def describe_state(self) -> object:
        """Return the state as `get_status` and the debugger show it."""
        raise NotImplementedError

    async def reload_options(self, is_code_change: bool) -> None:
        """Apply the options in the instance, which a system message has changed."""
        raise NotImplementedError

    # The loop

    @disable_ki_protection
    async def run_loop(self, receiver: object) -> object:
        """Handle messages, and return the exit reason or `RELEASE_TASK`.

        `receiver` is each handler's first argument: the user's instance, or a supervisor's process.

        `KeyboardInterrupt` can be raised anywhere here, so that handlers get it at no cost. Every
        change that must be atomic is therefore made by a protected method.
        """
        time_slice: TimeSlice | None = None
        messages_until_clock_read = 0
        envelope: Envelope | None
        kind: Any
        while True:
            if self.queue_length and not self.use_slow_path:
                envelope = Process.dequeue(self)  # Faster than a method lookup on `self`.
            else:
                # An idle server must not keep its last message alive. `kind` may hold a context.
                self.current_envelope = envelope = kind = args = caller = result = None
                if self.use_slow_path or self.idle_timer is not None:
                    if (envelope := await self._receive_slow_path()) is None:
                        return self._get_loop_result()
                else:
                    if time_slice is not None:
                        time_slice, messages_until_clock_read = None, 0
                        self.reset_backlog_threshold()
                    try:  # `park_reader`, inlined to save a frame in each idle server.
                        self.reader = self.task
                        await wait_task_rescheduled(self)  # `Process.__call__` aborts the wait.
                    except BaseException:
                        self.reader = None
                        raise
                    continue

            kind, args, caller = envelope
            function = self.dispatch_table.get(kind)
            try:
                if function is None:
                    result = self._reject_unknown_handler(envelope)
                elif len(args) != 1:
                    result = function(receiver, *args)
                elif caller is None or kind != CALL:
                    result = function(receiver, args[0])  # Unpacking would cost 10% more.
                else:  # Only `handle_call` takes the caller as an argument.
                    result = function(receiver, args[0], caller)
                is_plain = type(result) in PLAIN_TYPES
                if not is_plain and (type(result) is CoroutineType or is_awaitable(result)):
                    if self.scope is None:
                        self.enter_scope()
                    self.busy_since = self.timers.now()
                    try:
                        result = await result
                    finally:
                        self.busy_since = None
                    is_plain = type(result) in PLAIN_TYPES
            except BaseException as error:
                if not self.handle_error(envelope, error):
                    raise
            else:
                if is_plain and kind not in CALLBACK_NAMES:
                    if caller is not None:
                        caller.reply(result)
                elif result is not None or caller is not None:
                    self._handle_result(kind, result, caller)

            if messages_until_clock_read:
                messages_until_clock_read -= 1
            elif self.queue_length or self.use_slow_path:
                if time_slice is None:
                    time_slice = TimeSlice(self.runtime.perf_counter)
                messages_until_clock_read = await time_slice.yield_if_expired(self)

    def _get_loop_result(self) -> object:
        if self.exit_reason is not UNSET:
            return self.exit_reason
        stop = self.loop_state.pending_stop
        return RELEASE_TASK if stop is None else stop.reason

    # Errors

    def describe_unknown_handler(self, handler_name: str) -> str:
        return f"no handler {safe_repr(handler_name)}"

    def _reject_unknown_handler(self, envelope: Envelope) -> object:
        # The sender has addressed the wrong server, so this one does not crash.
        kind, _, caller = envelope
        detail = self.describe_unknown_handler(kind.removesuffix(KEYWORDS_SUFFIX))
        self.fail_request(envelope, TypeError(f"{self.path} has {detail}"), detail)
        return None if caller is None else NoReply()

    @enable_ki_protection
    def handle_error(self, envelope: Envelope, error: BaseException) -> bool:
        """Pass an expected `error` of a handler to its caller, and return whether it was one."""
        kind, _, _ = envelope
        if not is_failure(error):
            self.get_stop_state().interrupted_envelopes.append(envelope)
            return False
        if (expected_error := self.find_expected_error(kind, error)) is None:
            return False
        error = expected_error
        name = format_id(kind.removesuffix(KEYWORDS_SUFFIX))
        self.fail_request(envelope, error, f"{name} raised {format_type_name(error)}")
        return True

    def find_expected_error(self, kind: str, error: BaseException) -> BaseException | None:
        """Return the exception to raise in the caller, or `None` if `error` is a crash."""
        expected = self.get_expected_errors(kind)
        inner_error = unwrap_exception_group(error)
        if not expected or (isinstance(inner_error, Exit) and not is_system(kind)):
            return None
        if is_expected_error(inner_error, expected):
            return inner_error
        return error if is_expected_error(error, expected) else None

    @enable_ki_protection
    def fail_request(self, envelope: Envelope, error: BaseException, detail: str) -> None:
        kind, _, caller = envelope
        if caller is None:
            self._drop_unhandled(envelope, error, detail)
        else:
            self.runtime.reporter.drop_message(self, envelope, "late_reply", error, detail)
        self.restore_timeout(kind)

    def restore_timeout(self, kind: str) -> None:
        """Restart the `Timeout` that the current message ended: no handler returned an action."""
        interrupted = self.loop_state.interrupted_timeout
        if (
            interrupted
            and interrupted[0] == self.dequeued_count
            and not self.loop_state.next_action
        ):
            self.apply_action(interrupted[1], kind)

    def report_unhandled(self, message: object, detail: str) -> None:
        self._drop_unhandled((INFO, (message,), None), TypeError(detail), detail)

    def _drop_unhandled(self, envelope: Envelope, error: BaseException, detail: str) -> None:
        # A hook that forwards events to a process that does not handle them would otherwise
        # cause one drop after another, each in a new scheduler step.
        queue_length, call_hooks = self.queue_length, not self.loop_state.is_hook_target
        self.runtime.reporter.drop_message(
            self, envelope, "unhandled", error, detail, call_hooks=call_hooks
        )
        if self.queue_length > queue_length:
            self.get_loop_state().is_hook_target = True

    # Results

    @enable_ki_protection
    def _handle_result(self, kind: str, result: object, caller: PendingCall | None) -> None:
        if kind == CALL and not isinstance(result, Reply):
            raise BadReturn(
                f"handle_call returned a {format_type_name(result)}: "
                "return Reply(value, then=step) or NoReply(then=step)"
            )
        can_reply = kind == CALL or kind not in CALLBACK_NAMES
        action = self.send_reply(result, caller) if can_reply else result
        if action is not None:
            self.apply_action(action, kind)

    def send_reply(self, result: object, caller: PendingCall | None) -> object:
        """Send or defer the reply in a handler's `result`, and return the action in it."""
        action: object
        if isinstance(result, Reply):
            value, action = result.value, result.then
        else:
            value, action = (None, result) if isinstance(result, ACTION_TYPES) else (result, None)
        if caller is None:
            pass
        elif isinstance(result, NoReply):
            if caller._blocked_by is self:
                self.defer_call(caller, self if isinstance(action, Stop) else None)
        elif isinstance(action, Stop) and self.loop_state.pending_stop_reply is None:
            self.defer_call(caller, self)
            self.get_loop_state().pending_stop_reply = (caller, value)
        elif action is None or isinstance(action, ACTION_TYPES):
            caller.reply(value)
        return action

    def apply_action(self, action: object, kind: str) -> None:
        if action is HIBERNATE:
            self.get_idle_timer().is_hibernation_requested = True
        elif isinstance(action, Stop):
            loop_state = self.get_loop_state()
            loop_state.pending_stop = loop_state.pending_stop or action
            self.advance_stop_phase(StopPhase.DRAINING)
        elif isinstance(action, (Continue, Timeout)):
            loop_state = self.get_loop_state()
            loop_state.next_action = action
            loop_state.is_chained = kind == CONTINUE
            if isinstance(action, Continue):
                loop_state.continue_kind = inherit_annotation(CONTINUE, self.current_envelope)
            if self.idle_timer is not None:
                self.idle_timer.stop(is_activity=False)
        else:
            raise BadReturn(
                f"{get_handler_name(kind)} returned a {format_type_name(action)} as its "
                "next step: use None, Continue, Timeout, HIBERNATE or Stop"
            )
        self.update_slow_path()

    # The slow path

    @enable_ki_protection
    async def _receive_slow_path(self) -> Envelope | None:
        """Return the next message, or `None` if the loop must return."""
        if (handler_timer := self.loop_state.handler_timer) is not None:
            self.timers.cancel(handler_timer)
        if (debugger := self.loop_state.debugger) is not None and debugger.is_handling:
            self.enter_scope()
            debugger.record_handled(await self.describe_state())
        envelope = self.current_envelope = await self._select_next_message()
        if envelope is not None:
            self._end_idle_period(envelope)
            if self.loop_state.pre_dispatch_hook is not None:
                self.loop_state.pre_dispatch_hook()
                if self.exit_reason is not UNSET:
                    self.get_stop_state().interrupted_envelopes.append(envelope)
                    return None
            if not is_system(envelope[0]):
                if self.loop_state.debugger is not None:
                    self.loop_state.debugger.record_received(envelope)
                if (handler_timer := self.loop_state.handler_timer) is not None:
                    deadline = self.timers.now() + self.spec._settings.handler_timeout
                    self.timers.schedule(handler_timer, deadline)
        self.update_slow_path()
        return envelope

    async def _select_next_message(self) -> Envelope | None:
        while self.exit_reason is UNSET:
            loop_state = self.loop_state
            action = loop_state.next_action
            if isinstance(action, Continue) and not loop_state.is_suspended:
                loop_state.next_action = None
                envelope = loop_state.continue_kind, (action.value,), None
                loop_state.continue_kind = CONTINUE
                if not self.is_stopping or loop_state.record_continue(self.timers.now()):
                    return envelope
                if self.graceful is False:
                    return envelope  # As in Elixir, the chain runs to its end.
                # Reported as an ordinary message, at warning level: it may be unfinished work.
                dropped = CALLBACK_NAMES[CONTINUE], (action.value,), None
                self.get_stop_state().interrupted_envelopes.append(dropped)
            if loop_state.pending_stop is not None and not loop_state.concurrent_count:
                break
            if (code_change := loop_state.pop_ready_code_change()) is not None:
                return code_change
            if loop_state.is_paused(self.spec._settings.mailbox_size):
                if (priority_envelope := self._dequeue_priority_message()) is not None:
                    return priority_envelope
                if self.idle_timer is not None:
                    self.idle_timer.stop(is_activity=True)
            elif self.queue_length:
                return self.dequeue()
            elif self.idle_timer is not None or isinstance(action, Timeout):
                idle_timer = self.get_idle_timer()
                idle_timer.start(action.seconds if isinstance(action, Timeout) else None)
                if idle_timer.is_timeout_due():
                    return _TIMEOUT_ENVELOPE
                if not idle_timer.is_hibernation_due():
                    idle_timer.schedule(include_hibernation=True)
                elif self.can_hibernate():
                    self.prepare_hibernation()
                    break
                else:
                    self.release_buffers()
                    idle_timer.schedule(include_hibernation=False)
            await self.park_reader()
        return None

    def _dequeue_priority_message(self) -> Envelope | None:
        """Remove the oldest message that the loop handles although it is paused."""
        loop_state = self.loop_state
        is_stopping = loop_state.pending_stop is not None
        accepts_calls = is_stopping and not self.owner.transfers_mailbox()

        def is_handled_now(envelope: Envelope) -> bool:
            kind, _, caller = envelope
            if kind == BARRIER:
                return False
            if loop_state.is_suspended:
                return is_system(kind)
            # The concurrent handlers that the loop waits for may be calling this server. During
            # a stop, they may do so through another server. But a call must not overtake the
            # messages that wait for a next instance.
            if accepts_calls and caller and not self.is_concurrent(kind):
                return True
            return kind == ACTION or (is_stopping and is_system(kind)) or self.is_own_call(envelope)

        mode = (is_stopping, accepts_calls, loop_state.is_suspended)
        scanned_mode, scan_offset = loop_state.scan_position
        envelope = self.remove_first_match(
            is_handled_now, scan_offset if scanned_mode == mode else 0
        )
        if envelope is None:
            loop_state.scan_position = (mode, self.scan_offset)
        return envelope

    # Idle periods

    def get_idle_timer(self) -> IdleTimer:
        self.idle_timer = self.idle_timer or IdleTimer(self)
        return self.idle_timer

    def _end_idle_period(self, envelope: Envelope) -> None:
        is_ordinary = not is_system(envelope[0])
        loop_state = self.loop_state
        # A system message restarts a `Timeout`. Any other message ends it.
        if is_ordinary and isinstance(loop_state.next_action, Timeout):
            loop_state.interrupted_timeout = (self.dequeued_count, loop_state.next_action)
            loop_state.next_action = None
        if (idle_timer := self.idle_timer) is not None:
            idle_timer.stop(is_activity=envelope is not _TIMEOUT_ENVELOPE)
            idle_timer.is_hibernation_requested &= not is_ordinary
            if not (idle_timer.is_hibernation_requested or self.spec._settings.has_idle_options):
                self.idle_timer = None

    def prepare_hibernation(self) -> None:
        """Release the buffers, and the idle timer unless it has a deadline."""
        if self.idle_timer is not None and not self.idle_timer.schedule(include_hibernation=False):
            self.idle_timer = None
        self.release_buffers()

    def has_pending_work(self) -> bool:
        return bool(self.loop_state.concurrent_count) or super().has_pending_work()

    # Overrides of `Process`

    def format_operation(self, kind: str) -> str:
        operation = super().format_operation(kind)
        return operation if is_priority(kind) else f"{format_id(self.spec.target)}.{operation}"

    def set_pre_dispatch_hook(self, hook: Callable[[], None]) -> None:
        self.get_loop_state().pre_dispatch_hook = hook
        self.update_slow_path()

    def get_debugger(self) -> Debugger:
        loop_state = self.get_loop_state()
        if loop_state.debugger is None:
            loop_state.debugger = Debugger(repr(self.pid), self.timers.now, self.runtime.reporter)
            self.update_slow_path()
        return loop_state.debugger

    def request_stop(self, reason: object, caller: PendingCall | None = None) -> None:
        self.record_stop_request(reason)
        self.deliver((STOP, (reason,), caller))

    def reject_if_unavailable(self, envelope: Envelope) -> bool:
        is_rejected = super().reject_if_unavailable(envelope)
        if is_rejected and envelope[0] == STOP and self.start_state is not None:
            self.start_state.stop_reason = UNSET
        return is_rejected

    def handle_exit_signal(self, sender: Pid | None, reason: object) -> None:
        if sender is None or sender is not self.parent:
            super().handle_exit_signal(sender, reason)
        elif self.trap_exit:
            self.request_stop(reason)
        elif reason is not NORMAL:
            # A server without a supervisor is stopped by its parent as it would be by one.
            if self.graceful:
                self.shut_down(reason)
            else:
                self.cancel(reason)

    def cancel(self, reason: object) -> None:
        if self.exit_reason is UNSET and self.loop_state.pending_stop_reply is not None:
            self.loop_state.pending_stop_reply = None  # Its caller gets `ProcessExited` instead.
        super().cancel(reason)
        self.update_slow_path()

    def finalize_exit(self) -> None:
        if (pending_reply := self.loop_state.pending_stop_reply) is not None:
            caller, value = pending_reply
            caller.reply(value)
        super().finalize_exit()

    def clear_references(self) -> None:
        loop_state, self.loop_state = self.loop_state, DEFAULT_LOOP_STATE
        if loop_state.debugger is not None:
            loop_state.debugger.set_log_file(None)
        if loop_state.handler_timer is not None:
            self.timers.cancel(loop_state.handler_timer)
        if self.idle_timer is not None:
            self.timers.cancel(self.idle_timer)
        self.state = self.idle_timer = None
        Process.clear_references(self)


def get_handler_name(kind: str) -> str:
    """Return the name of the method that handles a message of this `kind`."""
    return CALLBACK_NAMES.get(kind, kind).removesuffix(KEYWORDS_SUFFIX)


def is_awaitable(result: object) -> TypeGuard[Awaitable[object]]:
    return not isinstance(result, Reply) and inspect.isawaitable(result)
