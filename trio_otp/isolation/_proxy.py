"""The process that stands for an isolated child in its parent's tree.

It has the child's pid, name, monitors and mailbox. A message is sent to the child when the mailbox
accepts it, and is dequeued when the child has begun it. So `mailbox_size`, `keep_mailbox` and the
`begun` of a failed call are the core's own code.

The child applies its own timeouts, with a proper cleanup. For each of them the proxy has a
`Watchdog`, which kills the child if its event loop is blocked.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from math import inf
from threading import get_ident
from typing import Final, TypeVar, cast

import trio
from trio.lowlevel import enable_ki_protection

from .._process import propagation
from .._process.endpoint import (
    ACKED_NOTIFICATION,
    NOTIFICATION,
    STOP,
    Endpoint,
    Envelope,
    ExitCallback,
    PendingCall,
    Pid,
    is_priority,
)
from .._process.errors import HandlerTimeout
from .._process.events import ProcessEnded, ShutdownTimedOut, SlowStart
from .._process.group import ProcessGroup
from .._process.hosts import make_wrong_thread_error
from .._process.null_endpoint import NullEndpoint
from .._process.process import Process
from .._process.propagation import AnnotatedKind, annotate_envelope
from .._process.reasons import KILLED, NORMAL, SHUTDOWN, UNSET
from .._process.spec import ChildSpec
from .._process.startup import start_in_task
from .._process.states import EXITED, PENDING, STARTING
from .._server.loop import get_handler_name
from .._snapshot import ProcessInfo, ProcessProxy
from .._util.formatting import format_id
from .._util.timer_queue import TimerCallback
from ._errors import OSProcessExited
from ._instance import Instance
from ._progress import BEGUN_COUNT, HANDLED_COUNT, IS_CLEANING_UP, IS_SUSPENDED
from ._watchdog import Watchdog

T = TypeVar("T")

# A `Watchdog` counts these three only while the child can run.
_GRACE_SECONDS: Final = 0.04  # For the child's event loop to answer a probe.
_STACK_DUMP_SECONDS: Final = 0.03
_INTERPRETER_EXIT_SECONDS: Final = 1.0  # For `atexit` and for threads that are not daemons.
_MAX_LEAD_SECONDS: Final = 0.25
_SLOW_START_SECONDS: Final = 7.0  # The child reports its own at 5 s, with a stack, if it can.
_INSPECT_TIMEOUT: Final = 1.5
_MAX_QUEUED_BYTES: Final = 64 << 20  # Beyond this, `cast_wait` and `send_wait` wait.


class IsolatedProcess(ProcessProxy):
    __slots__ = (
        "_begun_count",
        "_exit_watchdog",
        "_handler_watchdog",
        "_instance",
        "_is_launched",
        "_is_lossy",
        "_queued_bytes",
        "_sent_sizes",
        "_shutdown_watchdog",
        "_slow_start_timer",
        "_timeout_reason",
        "_was_last_message_cast",
    )

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup) -> None:
        super().__init__(spec, group)
        self._instance: Instance | None = None
        self._is_launched = False
        # Whether queued messages may be evicted. Each is then sent only when its turn comes.
        self._is_lossy = False
        self._begun_count = 0
        # For each message that has been sent and has not begun, its size in bytes.
        self._sent_sizes: deque[int] = deque()
        self._queued_bytes = 0
        self._timeout_reason: object = UNSET
        self._handler_watchdog: Watchdog | None = None
        self._shutdown_watchdog: Watchdog | None = None
        self._exit_watchdog: Watchdog | None = None  # Once the exit reason is certain.
        self._slow_start_timer: TimerCallback | None = None
        self._was_last_message_cast = False

    # Lifecycle

    def start_main(self) -> None:
        self._is_lossy = self.spec._settings.on_full == "drop_oldest"
        self._instance = Instance(
            self, self.dequeue_begun_messages, self._on_root_exiting, self._on_root_exited
        )
        if propagation.tracer is not None:
            self.on_tracer_changed()
        if self._is_lossy:
            self._send_next_message()
        else:
            self.direct_dequeue_count -= self.queue_length
            envelopes, blocked_senders = self.drain()
            for envelope in list(envelopes):
                self.deliver(envelope, True)
            for sender, envelope in blocked_senders.items():
                self.get_backlog().block_sender(sender, envelope)
            self.current_envelope = None
        start_in_task(self, may_block=True)

    async def run_main(self) -> object:
        instance = self._instance
        assert instance is not None
        if self.exit_reason is not UNSET:
            return self.exit_reason
        if getattr(trio.lowlevel.current_clock(), "autojump_threshold", inf) != inf:
            raise RuntimeError(
                f"{self.path} is isolated, so it requires a real clock: an autojumping clock "
                "would expire every timeout while another OS process works"
            )
        os_process, first_frame = instance.os_process, instance.make_first_frame()
        self._is_launched = True
        instance.connection.start_sweeping()
        if (timeout := self.spec._settings.handler_timeout) != inf:
            self._handler_watchdog = self._watch_event_loop(
                instance, timeout, self._get_remaining_handler_seconds, self._on_handler_blocked
            )
        self._slow_start_timer = TimerCallback(self._check_slow_start)
        self.timers.schedule(self._slow_start_timer, self.timers.now() + _SLOW_START_SECONDS)
        with trio.CancelScope(shield=True):
            returncode = await os_process.run(instance.connection, first_frame)
        if isinstance(reason := self._timeout_reason, HandlerTimeout):
            reason.stack = os_process.final_stack
        elif reason is KILLED and not instance.has_reported_timeout:
            event = ShutdownTimedOut(self.pid, self.path, os_process.final_stack)
            self.runtime.reporter.publish(event)
        return OSProcessExited(os_process.pid or 0, returncode, os_process.final_stack)

    def _on_root_exiting(self) -> None:
        if self._shutdown_watchdog is not None:  # Only the crash report and the reason remain.
            self._shutdown_watchdog.grace_seconds = _INTERPRETER_EXIT_SECONDS

    def _on_root_exited(self, reason: object, crashed: bool, cleanup_timeout: float) -> None:
        """`cleanup_timeout` is for the processes that the root has left running."""
        self._begin_exit(reason, crashed)
        self._schedule_kill(cleanup_timeout, _INTERPRETER_EXIT_SECONDS)

    def _begin_exit(self, reason: object, is_own: bool) -> None:
        """Set the exit reason, and direct later messages to the next instance."""
        if self.exit_reason is UNSET:
            self.set_exit_reason(reason, is_own=is_own)
            self.owner.on_cancelled(self)

    def finalize_exit(self) -> None:
        self._cancel_watchdogs()
        if self._slow_start_timer is not None:
            self.timers.cancel(self._slow_start_timer)
        if (instance := self._instance) is not None:
            self.dequeue_begun_messages()
            instance.tracked_messages.end_all_spans(self._begun_count, self.exit_reason)
            self._report_interrupted_cast(instance)
            instance.dispatcher.release_replies()
            instance.names.release_all()
            connection, reason = instance.connection, self.exit_reason
            calls = connection.peer.calls
            for call_id in [key for key, caller in calls.items() if caller._holder is self]:
                del calls[call_id]  # The core fails them, or moves them to the next instance.
            # The last listener, since links are notified after monitors.
            self.add_exit_listener(ExitCallback(lambda pid: connection.close(reason)))
        super().finalize_exit()

    def _report_interrupted_cast(self, instance: Instance) -> None:
        """A root that was killed could not do this. After a crash, the report names the cast."""
        progress = instance.os_process.progress
        if self._was_last_message_cast and progress.get_busy_since() and not self.crashed:
            self.get_stop_state().interrupted_envelopes.append((progress.get_kind(), (), None))

    def clear_references(self) -> None:
        self._instance = self._timeout_reason = self._slow_start_timer = None
        super().clear_references()

    def get_crash_details(self) -> tuple[str, ...]:
        if (instance := self._instance) is None:
            return ()
        if instance.crash_details is not None:
            return instance.crash_details
        os_process, details = instance.os_process, []
        if kind := os_process.progress.get_kind():
            details.append(f"last message: {format_id(get_handler_name(kind))}")
        if os_process.final_stack:
            details.append(f"stack:\n{os_process.final_stack}")
        return tuple(details)

    def report_exit(self, event: ProcessEnded) -> None:
        if (instance := self._instance) is None or not self.crashed:
            super().report_exit(event)
            return
        number = instance.crash_message_number  # `None` if the interpreter was killed.
        instance.tracked_messages.run_in_context(
            self._begun_count if number is None else number, super().report_exit, event
        )

    def on_tracer_changed(self) -> None:
        super().on_tracer_changed()
        if self._instance is not None:
            self._instance.connection.send_control("set_tracing", propagation.tracer is not None)

    def is_start_delegated(self) -> bool:
        return True

    def _check_slow_start(self) -> None:
        instance = self._instance
        if instance is None or self.status is not STARTING or instance.has_reported_slow_start:
            return
        if self.spec.type == "worker":
            stack = f"  OS process {instance.os_process.pid}, which is importing or is blocked"
            self.runtime.reporter.publish(
                SlowStart(self.pid, self.path, stack, _SLOW_START_SECONDS)
            )

    # `ProcessProxy`

    def describe(self, info: ProcessInfo) -> ProcessInfo:
        if self._instance is None:
            return info
        progress = self._instance.os_process.progress
        numbers = progress.numbers
        begun_count = int(numbers[BEGUN_COUNT]) - self._begun_count
        info = info._replace(
            mailbox=info.mailbox if self._is_lossy else info.mailbox - begun_count,
            handled=int(numbers[HANDLED_COUNT]) or info.handled,
            busy_seconds=time.monotonic() - since if (since := progress.get_busy_since()) else 0.0,
        )
        is_suspended = numbers[IS_SUSPENDED] and info.status == "running"
        return info._replace(status="suspended", healthy=False) if is_suspended else info

    def get_descendants(self) -> list[ProcessInfo]:
        return [] if self._instance is None else self._instance.get_descendants()

    def uses_module(self, name: str) -> bool:
        if self._instance is None or not self._is_launched:
            return False
        return name in self._instance.module_names or name in self.spec.modules

    async def inspect(self, number: int, function: Callable[[Process], Awaitable[T]]) -> T | None:
        if self._instance is None:
            return None
        result = await self._instance.call_control(
            "inspect_process", number, function, timeout=_INSPECT_TIMEOUT
        )
        return cast("T | None", result)

    def resolve_key(self, key: Hashable) -> Endpoint:
        if self._instance is None or self.spec.type != "supervisor":
            return NullEndpoint(self.path + "/", key)
        return self._instance.root.resolve_key(key)

    # The mailbox

    @enable_ki_protection
    def deliver(self, envelope: Envelope, is_admitted: bool = False) -> None:
        if self.runtime.thread_id != get_ident():
            raise make_wrong_thread_error()
        if self.queue_length >= self.fast_path_limit:
            if not self.fast_path_limit:
                envelope = self._record_sender(envelope)
            if not is_admitted:
                self.dequeue_begun_messages()
                if not self._admit(envelope):
                    self._send_next_message()
                    return
        if self._instance is None or self._is_lossy:
            Process.deliver(self, envelope, True)
            self._send_next_message()
        elif self._send_message(envelope, not is_admitted):
            Process.deliver(self, envelope, True)

    def _send_message(self, envelope: Envelope, may_raise: bool) -> bool:
        """Return whether it was sent. If not, its sender has been told why."""
        instance = self._instance
        assert instance is not None
        kind, args, caller = sent_envelope = envelope
        outbox = instance.os_process.outbox
        if not self._sent_sizes:
            outbox.is_next_urgent = caller is not None
        if type(kind) is AnnotatedKind and self._should_track(kind):
            sent_envelope = instance.tracked_messages.add(self, self._get_next_number(), envelope)
        elif kind == ACKED_NOTIFICATION:
            sent_envelope = NOTIFICATION, args[:1], None
        free_bytes = outbox.free_bytes
        try:
            instance.inbox.deliver(sent_envelope, True)
        except (TypeError, ValueError) as error:
            instance.tracked_messages.remove(self._get_next_number())
            if may_raise and caller is None:
                raise
            self.runtime.reporter.drop_message(self, sent_envelope, "unhandled", error, str(error))
            return False
        self._sent_sizes.append(size := free_bytes - outbox.free_bytes)
        self._queued_bytes += size
        return True

    def _get_next_number(self) -> int:
        return self._begun_count + len(self._sent_sizes) + 1

    def _send_next_message(self) -> None:
        if self._instance is not None and self._is_lossy and self.exit_reason is UNSET:
            while self.queue_length and not self._sent_sizes:
                self._send_message(self._dequeue_message(), may_raise=False)

    def _dequeue_message(self) -> Envelope:
        kind, args, caller = envelope = self.dequeue()
        self.current_envelope = None
        self._was_last_message_cast = caller is None
        if caller is not None:
            if caller._holder is not None:
                self.defer_call(caller, self)
        elif kind == ACKED_NOTIFICATION:
            args[1]._on_dequeued()
        return envelope

    @enable_ki_protection
    def dequeue_begun_messages(self) -> None:
        if self._instance is None:
            return
        begun_count = int(self._instance.os_process.progress.numbers[BEGUN_COUNT])
        while self._begun_count < begun_count:
            self._begun_count += 1
            self._queued_bytes -= self._sent_sizes.popleft()
            if not self._is_lossy:
                self._dequeue_message()
        if self._is_lossy:
            self._send_next_message()

    def has_capacity(self) -> bool:
        if super().has_capacity() and self._queued_bytes < _MAX_QUEUED_BYTES:
            return True
        self.dequeue_begun_messages()
        is_blocking = self.spec._settings.on_full == "raise"
        return super().has_capacity() and not (
            is_blocking and self._queued_bytes >= _MAX_QUEUED_BYTES
        )

    def enqueue_or_block(self, envelope: Envelope, caller: PendingCall) -> None:
        super().enqueue_or_block(self._record_sender(envelope), caller)

    def _record_sender(self, envelope: Envelope) -> Envelope:
        """The message may be sent later, by another task."""
        if propagation.tracer is None and self.spec._settings.context == "server":
            return envelope
        if propagation.tracer is not None and self._is_server:
            propagation.tracer.on_message(self)
        return annotate_envelope(envelope)

    def _should_track(self, kind: str) -> bool:
        has_use = propagation.tracer is not None or self.spec._settings.context == "sender"
        return has_use and self._is_server and not is_priority(kind)

    @property
    def _is_server(self) -> bool:
        return hasattr(self.spec.target, "__otp__")

    def _unblock_senders(self) -> None:
        blocked_senders = self.backlog.blocked_senders
        while (
            blocked_senders
            and self.exit_reason is UNSET
            and self.queue_length < self.spec._settings.mailbox_size
            and self._queued_bytes < _MAX_QUEUED_BYTES
        ):
            sender, envelope = blocked_senders.popitem(last=False)
            try:
                self.deliver(envelope)
            except (TypeError, ValueError) as error:
                sender._fail(error)
            else:
                if envelope[2] is None:
                    sender.reply(None)

    def cancel_queued_call(self, caller: PendingCall) -> bool:
        if self._instance is None or self._is_lossy:
            return super().cancel_queued_call(caller)
        return caller in (self.backlog.blocked_senders or ())  # A sent message cannot be recalled.

    def remove_caller(self, caller: PendingCall) -> None:
        super().remove_caller(caller)
        if self._instance is not None:
            self._instance.inbox.remove_caller(caller)

    def format_operation(self, kind: str) -> str:
        operation = super().format_operation(kind)
        is_handler = kind[0] not in "!$" and self.spec.type == "worker"
        return f"{format_id(self.spec.target)}.{operation}" if is_handler else operation

    # Links and signals. The root holds the links, because it decides what a signal does.

    def link(self, other: Pid) -> None:
        if self._instance is not None:
            self._instance.root.link(other)

    def unlink(self, other: Pid) -> None:
        if self._instance is not None:
            self._instance.root.unlink(other)

    def on_link_exit(self, other: Pid, reason: object) -> None:
        if self._instance is not None:
            self._instance.root.on_link_exit(other, reason)
            if other is self.parent and reason is not NORMAL:
                self.start_shutdown_timer()

    def handle_exit_signal(self, sender: Pid | None, reason: object) -> None:
        if self._instance is not None:
            self._instance.root.send_exit_signal(sender, reason)

    # Stopping

    def request_stop(self, reason: object, caller: PendingCall | None = None) -> None:
        if caller is not None:
            if self.reject_if_unavailable((STOP, (reason,), caller)):
                return
            self.defer_call(caller, self)
        self.record_stop_request(reason)
        if self.status > PENDING:
            self.resume_stop_request(reason)

    def resume_stop_request(self, reason: object) -> None:
        self.record_stop_request(reason)
        if isinstance(self.spec.target, type):
            self._stop_root("request_stop", reason)
        elif self.spec.shutdown == "brutal_kill":
            self.kill(reason)
        else:
            self.shut_down(reason)  # A function has no `terminate`.

    def shut_down(self, reason: object = SHUTDOWN) -> None:
        if self.is_killed or self.spec.shutdown == "brutal_kill":
            self.kill()
        elif not (self._is_launched or self.queue_length or self.graceful):
            self.cancel(reason)
        else:
            self.record_stop_request(reason)
            self._stop_root("shut_down", reason)
            self.start_shutdown_timer()

    def _stop_root(self, operation: str, reason: object) -> None:
        if (instance := self._instance) is None:
            return
        while self._is_lossy and self.queue_length:  # They precede the request.
            self._send_message(self._dequeue_message(), may_raise=False)
        instance.stop_root(operation, reason)

    def cancel_main_task(self) -> None:
        if self._instance is not None:
            self._instance.stop_root("cancel", self.exit_reason)
        super().cancel_main_task()

    def kill(self, reason: object = KILLED) -> None:
        if self._instance is not None:
            self._instance.os_process.kill()
        super().kill(reason)
        self._cancel_watchdogs()

    # Timeouts

    def start_shutdown_timer(self, timeout: float | None = None) -> None:
        timeout = self.shutdown_timeout if timeout is None else timeout
        instance = self._instance
        if instance is None or timeout == inf or self.is_killed or self.status is EXITED:
            return
        if self._shutdown_watchdog is not None or self._exit_watchdog is not None:
            return
        instance.connection.send_control("start_shutdown_timer", timeout)
        self._shutdown_watchdog = self._watch_event_loop(
            instance, timeout, self._start_countdown(timeout), self._on_shutdown_blocked
        )

    def _start_countdown(self, seconds: float) -> Callable[[], float]:
        deadline = self.timers.now() + seconds
        return lambda: deadline - self.timers.now()

    def _watch_event_loop(
        self,
        instance: Instance,
        timeout: float,
        get_remaining_seconds: Callable[[], float],
        on_blocked: Callable[[], None],
    ) -> Watchdog:
        return Watchdog(
            self.timers,
            instance.os_process,
            get_remaining_seconds,
            _GRACE_SECONDS,
            on_blocked,
            instance.send_probe,
            lead_seconds=min(timeout / 2, _MAX_LEAD_SECONDS),
        )

    def _get_remaining_handler_seconds(self) -> float:
        assert self._instance is not None
        progress = self._instance.os_process.progress
        if progress.numbers[IS_CLEANING_UP] or self.exit_reason is not UNSET:
            return inf
        now = time.monotonic()  # First: this process may be preempted before the next line.
        return self.spec._settings.handler_timeout - (now - (progress.get_busy_since() or now))

    def _on_handler_blocked(self) -> None:
        assert self._instance is not None
        kind = self._instance.os_process.progress.get_kind()
        operation = self.format_operation(get_handler_name(kind))
        timeout = self.spec._settings.handler_timeout
        message = f"{self.path} ({operation}) did not return within handler_timeout={timeout} s"
        self._timeout_reason = HandlerTimeout(message)
        self._kill_with_stack(self._timeout_reason, is_own=True)

    def _on_shutdown_blocked(self) -> None:
        assert self._instance is not None
        self._timeout_reason = KILLED
        self._kill_with_stack(*self._instance.reason_if_killed)

    def _kill_with_stack(self, reason: object, is_own: bool) -> None:
        assert self._instance is not None
        self._instance.os_process.kill_with_stack()
        self._schedule_kill(0, _STACK_DUMP_SECONDS)
        self._begin_exit(reason, is_own)

    def _schedule_kill(self, delay: float, grace_seconds: float) -> None:
        if self._instance is not None and self._exit_watchdog is None:
            self._cancel_watchdogs()
            os_process, countdown = self._instance.os_process, self._start_countdown(delay)
            self._exit_watchdog = Watchdog(
                self.timers, os_process, countdown, grace_seconds, self.kill
            )

    def _cancel_watchdogs(self) -> None:
        for watchdog in (self._handler_watchdog, self._shutdown_watchdog, self._exit_watchdog):
            if watchdog is not None:
                watchdog.cancel()
        self._handler_watchdog = self._shutdown_watchdog = self._exit_watchdog = None
