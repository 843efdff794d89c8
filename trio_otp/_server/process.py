"""The process behind a `GenServer`: its callbacks, its lifespan and its hibernation."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from math import inf
from typing import Any, Final, cast

import trio
from trio.lowlevel import Task, current_task, disable_ki_protection, enable_ki_protection

from .._process import propagation
from .._process.addresses import Global
from .._process.calls import Caller
from .._process.cancellation import is_cancellation
from .._process.context_managers import get_task_owner
from .._process.endpoint import KEYWORDS_SUFFIX, Envelope, PendingCall, is_system
from .._process.errors import HandlerTimeout
from .._process.events import ProcessEnded
from .._process.function_process import run_user_code, run_user_task
from .._process.group import ProcessGroup
from .._process.process import RELEASE_TASK, Process, current_process, process_var
from .._process.propagation import AnnotatedKind, annotate_envelope, inherit_annotation
from .._process.reasons import (
    IGNORE,
    KILLED,
    NORMAL,
    SHUTDOWN,
    UNSET,
    Exit,
    get_exit_reason,
    is_failure,
    is_normal_exit,
)
from .._process.spec import DEFAULT_SHUTDOWN, ChildSpec
from .._process.startup import start_in_task
from .._process.states import RUNNING, STARTING, StopPhase
from .._util.formatting import format_id, format_tasks, format_type_name, safe_repr
from .._util.signatures import is_wrapped_binding_error
from .._util.timer_queue import TimerCallback
from .actions import NoReply, Stop
from .helpers import HelperTasks, iterate_frames
from .loop import ACTION, CALLBACK_NAMES, LoopProcess, get_handler_name
from .state import get_fields

_MAX_FIELDS_REPORTED: Final = 30
# The message that the current task, a concurrent handler's, is handling.
concurrent_envelope_var: ContextVar[Envelope | None] = ContextVar("trio_otp.envelope", default=None)


class GenServerProcess(LoopProcess):
    __slots__ = ("helpers",)

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup) -> None:
        LoopProcess.__init__(self, spec, group)
        self.helpers: HelperTasks | None = None

    def get_helpers(self) -> HelperTasks:
        self.helpers = self.helpers or HelperTasks(self)
        return self.helpers

    # Starting

    def start_main(self) -> None:
        cls: Any = self.spec.target
        may_block = cls.__otp__.refresh().start_may_block
        # A constructor may start other servers, by sending to their keys. That must not recurse.
        starter = process_var.get()
        is_in_constructor = (
            starter is not None and starter.task is None and starter.status is STARTING
        )
        if may_block or is_in_constructor or self.start_state or type(self.name) is Global:
            if self.graceful is None and not may_block:
                self.graceful = cls.graceful is not False  # It may have accepted messages.
            start_in_task(self, may_block)
        else:
            self.context = self.group.context.copy()
            self.context.run(self._start_without_task)

    def _start_without_task(self) -> None:
        """Construct the instance in the starter's step. The server then hibernates."""
        process_var.set(self)
        try:
            self._construct()
        except BaseException as error:
            self.record_exception(error)
        self.mark_started()
        if self.queue_length or self.helpers or self.exit_reason is not UNSET:
            # A failure gets a task too. Otherwise the retries would not yield to the event loop.
            self.spawn_task()
            return
        self.is_hibernating = True
        if self.idle_timer is not None:
            self.idle_timer.start(None)
            self.prepare_hibernation()
            self.update_slow_path()

    def _construct(self) -> None:
        spec = self.spec
        self.state = _call_constructor(spec.target, spec.args, spec.kwargs)
        self.dispatch_table = self.state.__otp__.dispatch_table
        self._read_options()
        if spec._settings.debug:
            self.get_debugger().enable(spec._settings.debug)

    def _read_options(self) -> None:
        state, settings = self.state, self.spec._settings
        if state.trap_exit and settings.trap_exit is None:
            self.trap_exit = True
        if settings.graceful is None:
            if state.graceful is not None:
                self.graceful = state.graceful
            elif not state.__otp__.has_init or state.__otp__.has_cleanup or self.status is RUNNING:
                self.graceful = True  # Otherwise a stop cancels its `init`.
        if settings.handler_timeout != inf and self.loop_state.handler_timer is None:
            self.get_loop_state().handler_timer = TimerCallback(self._on_loop_handler_timeout)
            self.update_slow_path()
        if settings.has_idle_options:
            self.get_idle_timer()

    def update_settings(self, spec: ChildSpec[object]) -> None:
        super().update_settings(spec)
        if self.state is not None:
            self.select_dispatch_table()
            self._read_options()
            if self.idle_timer is not None:
                self.wake()

    def run_main(self) -> Awaitable[object]:
        # Not `async`: each idle server would hold the frame, which is 192 bytes.
        cls: Any = self.spec.target
        if self.state is None and cls.__otp__.has_lifespan:
            return self._run_with_lifespan()
        if self.exit_reason is not UNSET:
            self.update_slow_path()
            return self.run_loop(None)  # It returns the exit reason at once.
        if self.state is None:
            self._construct()
        elif self.spec._settings.has_idle_options:
            self.get_idle_timer()
        if (envelope := self.single_message) and is_system(envelope[0]) and self.status is RUNNING:
            # Otherwise `sys.upgrade` would leave every hibernating server with a task.
            self.get_idle_timer().is_hibernation_requested = True
        if self.state.__otp__.has_cleanup:
            return self._run_loop_in_scope()
        if self.status is STARTING:
            if self.state.__otp__.has_init:
                return self._init_and_run_loop()
            self.mark_started()
        return self.run_loop(self.state)

    async def _init_and_run_loop(self) -> object:
        await self._run_init()
        return await self.run_loop(self.state)

    async def _run_init(self) -> None:
        action = await run_user_code(self.state.init, (), {})
        if action is IGNORE:
            self.get_start_state().result = IGNORE
            raise Exit(NORMAL)
        if isinstance(action, Stop):
            raise Exit(action.reason)
        if action is not None:
            self.apply_action(action, "init")
        if self.graceful is None:
            self.graceful = True
        self.mark_started()

    async def _run_loop_in_scope(self) -> object:
        """Run the loop so that a helper's failure interrupts it, and is raised from here."""
        helpers = self.get_helpers()
        reason: object = NORMAL
        self.enter_scope()
        with helpers.loop_scope or trio.CancelScope() as helpers.loop_scope:
            try:
                if self.exit_reason is UNSET and helpers.failure is None:
                    if self.status is STARTING:
                        await self._run_init()
                    reason = await self.run_loop(self.state)
            finally:
                helpers.loop_scope = None
        if helpers.failure is not None:
            try:
                raise helpers.failure
            finally:
                helpers.failure = None
        return reason

    async def _run_with_lifespan(self) -> object:
        helpers = self.get_helpers()
        helpers.is_in_lifespan = True
        try:
            self._construct()
            async with self.state.lifespan():
                # The reason is set in here, before the lifespan can wrap or suppress it.
                try:
                    reason = await self._run_loop_in_scope()
                except BaseException as error:
                    await self.run_cleanup(get_exit_reason(error), error)
                    raise
                else:
                    await self.run_cleanup(reason, None)
                finally:
                    # A nursery in the lifespan may hold a task that never ends.
                    self.start_shutdown_timer()
        except BaseException as error:
            # An error from the lifespan's exit replaces a normal reason, as `terminate`'s does.
            is_signalled = self.stop_phase >= StopPhase.CANCELLED
            if is_failure(error) and is_normal_exit(self.exit_reason) and not is_signalled:
                self.set_exit_reason(get_exit_reason(error), override=True)
            raise
        finally:
            await helpers.cancel_and_join()
            helpers.is_joined = True
        return NORMAL  # If no reason is set, the lifespan has cancelled its own body.

    # Context propagation

    def select_dispatch_table(self) -> None:
        if self.state is None:
            return
        if propagation.tracer is None and self.spec._settings.context == "server":
            self.dispatch_table = self.state.__otp__.dispatch_table
        else:
            self.dispatch_table = self.state.__otp__.get_context_table()

    def _admit(self, envelope: Envelope) -> bool:
        settings = self.spec._settings
        # With sender context or a tracer, an annotated copy is enqueued instead of `envelope`.
        if (tracer := propagation.tracer) is not None:
            tracer.on_message(self)
        elif settings.context == "server":
            return LoopProcess._admit(self, envelope)
        envelope, queue_length = annotate_envelope(envelope), self.queue_length
        if (
            self.status is RUNNING
            and queue_length < settings.mailbox_size
            and queue_length < self.backlog.report_threshold
        ) or LoopProcess._admit(self, envelope):
            Process.deliver(self, envelope, True)
        return False

    def enqueue_or_block(self, envelope: Envelope, caller: PendingCall) -> None:
        if propagation.tracer is not None or self.spec._settings.context != "server":
            envelope = annotate_envelope(envelope)  # The reader's task delivers it.
        super().enqueue_or_block(envelope, caller)

    # Hibernation

    def can_hibernate(self) -> bool:
        if self.helpers is not None and (self.helpers.tasks or self.helpers.is_in_lifespan):
            return False
        # A callback may have entered a context manager that holds a nursery.
        return self.task is not None and not self.task.child_nurseries

    def prepare_hibernation(self) -> None:
        self.helpers = None
        super().prepare_hibernation()

    def exit_without_task(self, kill: bool = False) -> bool:
        if not self.is_hibernating:
            return False
        kill = kill or self.spec._settings.shutdown == "brutal_kill"
        if not kill and (self.graceful or self.trap_exit) and self.state.__otp__.has_cleanup:
            return False
        assert self.context is not None
        context, self.is_hibernating = self.context, False
        self.set_exit_reason(KILLED if kill else SHUTDOWN, is_own=False)
        context.run(self.finalize_exit)
        return True

    # Stopping

    def shut_down(self, reason: object = SHUTDOWN) -> None:
        # An idle server without cleanup has nothing to finish, and this skips the slow path.
        if (
            self.reader is not None
            and reason is SHUTDOWN
            and self.helpers is None
            and not self.use_slow_path
            and not self.state.__otp__.has_cleanup
            and self.spec._settings.shutdown != "brutal_kill"
        ):
            self.cancel(reason)
        else:
            super().shut_down(reason)

    def cancel_main_task(self) -> None:
        if self.helpers is not None:
            self.helpers.cancel()
        elif self.reader is not None or self.is_hibernating:
            self.wake()  # The loop then returns. Cancelling its scope would cost 2.6 times as much.
            return
        super().cancel_main_task()

    def needs_cleanup(self) -> bool:
        if self.helpers is not None:
            return not self.helpers.is_joined
        return self.state is not None and self.state.__otp__.has_exit_callbacks

    async def run_cleanup(self, reason: object, error: BaseException | None) -> None:
        assert reason is not RELEASE_TASK
        try:
            if error is None or not is_cancellation(error):
                if error is not None and not is_failure(error):
                    self.start_shutdown_timer()
                if self.exit_reason is UNSET and self.state is not None:
                    await self._run_exit_callbacks(reason)
        finally:
            if self.helpers is not None:
                await self.helpers.cancel_and_join()

    async def _run_exit_callbacks(self, reason: object) -> None:
        self.enter_scope()
        if self.status is not RUNNING or not self.state.__otp__.has_cleanup:
            self.set_exit_reason(reason)
        elif trio.current_effective_deadline() != -inf:
            try:
                await self._run_terminate(reason)
            except BaseException as error:
                if is_failure(error):
                    self.set_exit_reason(get_exit_reason(error))
                    await self._capture_crash_status()
                elif reason is not self.exit_reason and not is_normal_exit(reason):
                    # A signal has replaced `reason`, and the crash must still be logged.
                    self.report_cleanup_error(
                        reason if isinstance(reason, BaseException) else Exit(reason)
                    )
                raise
            self.set_exit_reason(reason)
        if self.state.__otp__.formats_status:
            await self._capture_crash_status()

    async def _run_terminate(self, reason: object) -> None:
        self.advance_stop_phase(StopPhase.TERMINATING)
        if not is_normal_exit(reason):
            self.get_stop_state().crash_reason = reason
            if self.graceful is not False:
                self.start_crash_timer()
        await run_user_code(self.state.terminate, (reason,), {})

    def start_crash_timer(self) -> None:
        """Bound the cleanup after a crash. No supervisor is timing it, and the restart waits."""
        is_brutal = self.spec.shutdown == "brutal_kill"
        self.start_shutdown_timer(DEFAULT_SHUTDOWN["worker"] if is_brutal else None)

    def clear_references(self) -> None:
        self.helpers = None
        LoopProcess.clear_references(self)

    # Helpers and concurrent handlers

    @enable_ki_protection
    def start_helper(
        self, function: Callable[..., Awaitable[object]], args: tuple[object, ...]
    ) -> None:
        if self.is_hibernating:
            self.wake()
        helpers = self.get_helpers()
        cls: Any = self.spec.target if self.state is None else type(self.state)
        if self.task is None and cls.__otp__.has_cleanup:
            # The helper may fail before the main task has entered this scope.
            helpers.loop_scope = helpers.loop_scope or trio.CancelScope()
        helpers.start(function, args)

    def get_tasks(self) -> list[Task]:
        helper_tasks = () if self.helpers is None else self.helpers.tasks.values()
        return [*super().get_tasks(), *filter(None, helper_tasks)]

    @enable_ki_protection
    def start_concurrent_handler(self, function: Callable[..., Awaitable[object]]) -> None:
        self.get_loop_state().concurrent_count += 1
        self.update_slow_path()
        self.start_helper(self._handle_concurrently, (function, self.current_envelope))

    @enable_ki_protection
    async def _handle_concurrently(
        self, function: Callable[..., Awaitable[object]], envelope: Envelope
    ) -> None:
        kind, args, caller = envelope
        concurrent_envelope_var.set(envelope)
        timer = self._start_concurrent_timer(envelope)
        try:
            handler = self.state.__otp__.handlers_by_kind.get(kind)
            if caller is not None and handler is not None and handler.cancel_with_caller:
                result = await self._run_until_caller_leaves(function, envelope, caller)
            else:
                result = await run_user_task(function, (self.state, *args), {})
        except BaseException as error:
            if not self.handle_error(envelope, error):
                helpers = self.get_helpers()
                if is_failure(error) and helpers.failed_envelope is None:
                    helpers.failed_envelope = envelope
                raise
        else:
            action = self.send_reply(result, caller)
            if action is not None:
                self.deliver((inherit_annotation(ACTION, envelope), (action,), None))
        finally:
            if timer is not None:
                self.timers.cancel(timer)
            self.loop_state.concurrent_count -= 1
            if type(kind) is AnnotatedKind and envelope is not self.get_helpers().failed_envelope:
                # This task's context holds `envelope`. So would that of each message that it has
                # sent, and an exchange between concurrent handlers would build an endless chain.
                kind.sender_context = kind.handler_context = None

    async def _run_until_caller_leaves(
        self, function: Callable[..., Awaitable[object]], envelope: Envelope, caller: PendingCall
    ) -> object:
        with trio.CancelScope() as scope:
            if caller.waiting:
                self.get_relations().deferred_calls[caller] = scope
                return await run_user_task(function, (self.state, *envelope[1]), {})
        self.runtime.reporter.drop_message(self, envelope, "caller_left", Exit())
        return NoReply()

    def on_caller_left(self, caller: PendingCall) -> None:
        if self.relations is not None and (scope := self.relations.deferred_calls.get(caller)):
            scope.cancel()
        if self.loop_state.pending_code_change is not None:
            self.wake()

    async def find_tasks_bound_to_class(self, new_class: type) -> set[Task]:
        # `super()` in a suspended frame requires the instance to be of that frame's class.
        if self.helpers is None or not self.helpers.tasks:
            return set()
        await trio.lowlevel.cancel_shielded_checkpoint()  # Each spawned task then has its frames.
        return {
            task
            for task in filter(None, self.helpers.tasks.values())
            for frame in iterate_frames(task)
            if isinstance(cls := frame.f_locals.get("__class__"), type)
            and isinstance(self.state, cls)
            and not issubclass(new_class, cls)
        }

    # `handler_timeout`

    def _start_concurrent_timer(self, envelope: Envelope) -> TimerCallback | None:
        timeout = self.spec._settings.handler_timeout
        if timeout == inf:
            return None
        task = current_task()
        timer = TimerCallback(lambda: self._on_handler_timeout(envelope, task))
        self.timers.schedule(timer, self.timers.now() + timeout)
        return timer

    def _on_loop_handler_timeout(self) -> None:
        if self.busy_since is not None and self.current_envelope and self.task:
            self._on_handler_timeout(self.current_envelope, self.task)

    def _on_handler_timeout(self, envelope: Envelope, task: Task) -> None:
        kind, _, _ = envelope
        message = (
            f"{self.path} ({self.format_operation(get_handler_name(kind))}) did not "
            f"return within handler_timeout={self.spec.handler_timeout} s"
        )
        helpers = self.get_helpers()
        if self.exit_reason is UNSET and helpers.failure is None:
            helpers.failed_envelope = envelope
            helpers.crash_server(HandlerTimeout(message, format_tasks([task])))

    # Overrides of `LoopProcess`

    def get_expected_errors(self, kind: str) -> tuple[type[Exception], ...]:
        handler = self.state.__otp__.handlers_by_kind.get(kind)
        return super().get_expected_errors(kind) if handler is None else handler.raises

    def find_expected_error(self, kind: str, error: BaseException) -> BaseException | None:
        # Behind a decorator that takes `*args`, a sender's wrong arguments show only in the call.
        name, cls = get_handler_name(kind), type(self.state)
        if name in cls.__otp__.handlers and is_wrapped_binding_error(getattr(cls, name), error):
            return error
        return super().find_expected_error(kind, error)

    def is_concurrent(self, kind: str) -> bool:
        handler = self.state.__otp__.handlers_by_kind.get(kind)
        return handler is not None and bool(handler.concurrent)

    async def reload_options(self, is_code_change: bool) -> None:
        self.state.__otp__.refresh()
        self.select_dispatch_table()
        if is_code_change:
            self._read_options()

    async def describe_state(self) -> object:
        status = await self._format_status("normal")
        return get_fields(self.state) if status is NotImplemented else status

    async def _format_status(self, reason: str) -> object:
        try:
            return await run_user_code(self.state.format_status, (reason,), {})
        except Exception as error:
            return f"<format_status raised {safe_repr(error)}>"

    # Crash reports

    async def _capture_crash_status(self) -> None:
        if self.crashed:
            self.start_shutdown_timer()
            status = await self._format_status("terminate")
            if status is not NotImplemented:
                self.get_helpers().crash_status = safe_repr(status)

    def _get_last_envelope(self) -> Envelope | None:
        return (self.helpers and self.helpers.failed_envelope) or self.current_envelope

    def report_exit(self, event: ProcessEnded) -> None:
        kind = envelope[0] if self.crashed and (envelope := self._get_last_envelope()) else None
        if type(kind) is AnnotatedKind and kind.handler_context is not None:
            kind.handler_context.copy().run(super().report_exit, event)
        else:
            super().report_exit(event)

    def get_crash_details(self) -> tuple[str, ...]:
        details = []
        helpers, debugger = self.helpers, self.loop_state.debugger
        if envelope := self._get_last_envelope():
            kind, args, caller = envelope
            types = _format_argument_types(kind, args)
            sender = "" if caller is None or caller.pid is None else f" from {caller.pid.path}"
            name = format_id(get_handler_name(kind))
            details.append(f"last message: {name}({types}){sender}")
        if helpers is not None and helpers.crash_status is not None:
            details.append(f"state: {helpers.crash_status}")
        elif self.state is not None:
            fields = list(get_fields(self.state).items())[:_MAX_FIELDS_REPORTED]
            types = ", ".join(f"{format_id(k)}: {format_type_name(v)}" for k, v in fields)
            details.append(f"state: {format_type_name(self.state)}({types})")
        if debugger is not None:
            details += (f"log: {event}" for event in debugger.log or ())
        if isinstance(self.exit_reason, HandlerTimeout):
            details.append(f"blocked at:\n{self.exit_reason.stack}")
        return tuple(details)


def _format_argument_types(kind: str, args: tuple[Any, ...]) -> str:
    keywords = {}
    if kind in CALLBACK_NAMES:
        args = args[:1]
    elif kind.endswith(KEYWORDS_SUFFIX):
        args, keywords = args[:-1], args[-1]
    keyword_types = (f"{format_id(k)}={format_type_name(v)}" for k, v in keywords.items())
    return ", ".join((*map(format_type_name, args), *keyword_types))


@disable_ki_protection
def _call_constructor(
    cls: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> object:
    return cls(*args, **kwargs) if kwargs else cls(*args)


def wrap_concurrent(function: Callable[..., Awaitable[object]]) -> Callable[..., NoReply]:
    """Return the function that the loop calls for a concurrent handler."""

    def spawn_handler(state: object, *args: object) -> NoReply:
        current_server("a concurrent handler").start_concurrent_handler(function)
        return NoReply()

    return spawn_handler


def current_server(operation: str) -> GenServerProcess:
    process = get_task_owner(current_process())
    if not isinstance(process, GenServerProcess):
        raise RuntimeError(f"{operation} works only in a running server's callbacks and helpers")
    return process


def get_current_message() -> tuple[GenServerProcess, Envelope]:
    """Return the server and the envelope of the handler that this task is about to call."""
    server: Any = process_var.get()
    if type(server) is not GenServerProcess:
        server = get_task_owner(server)
    # A main task has the variable if its supervisor was opened in another server's handler.
    envelope = concurrent_envelope_var.get()
    if envelope is None or current_task() is server.task:
        return server, server.current_envelope
    return server, envelope


def current_caller() -> Caller:
    """Return the caller of the running `@handler`, to reply to it after a `NoReply`.

    For a cast, it is a caller that is not waiting.
    """
    server = current_server("current_caller")
    is_main_task = current_task() is server.task
    envelope = server.current_envelope if is_main_task else concurrent_envelope_var.get()
    if envelope is None:
        raise RuntimeError("current_caller works only in a handler: pass its result to the task")
    return cast("Caller | None", envelope[2]) or Caller(None, None)
