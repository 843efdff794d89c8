"""The process that runs the spec in the child, and the record of which messages it has begun.

The parent keeps each message in the proxy's mailbox until `BEGUN_COUNT` includes it. So however
the child ends, the parent knows which requests have had no effect.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Final

from trio.lowlevel import Task, enable_ki_protection

from .._process.backlog import EMPTY_BACKLOG, Backlog, Batch, Predicate
from .._process.endpoint import INFO, NOTIFICATION, Endpoint, Envelope, is_priority
from .._process.function_process import FunctionProcess, create_process
from .._process.group import ProcessGroup
from .._process.process import Process
from .._process.propagation import AnnotatedKind, get_message_number
from .._process.reasons import UNSET, get_exit_reason
from .._process.spec import ChildSpec
from .._process.states import StopPhase
from .._remote.protocol import ValueCodec
from .._server.actions import Continue
from .._server.process import GenServerProcess
from .._supervisor.pool import TIMER_KINDS, PoolProcess
from ._connection import send_control
from ._framing import BlockingOutbox
from ._progress import (
    BEGUN_COUNT,
    CONCURRENT_BUSY_SINCE,
    HANDLED_COUNT,
    IS_CLEANING_UP,
    IS_SUSPENDED,
    LOOP_BUSY_SINCE,
    Progress,
)
from ._senders import message_number_var

# The parent learns of progress when it next reads the socket, and may have senders to unblock.
_WAKE_INTERVAL: Final = 256
_SMALL_MAILBOX_SIZE: Final = 4 * _WAKE_INTERVAL
_NOT_QUEUED: Final = (0, None)


class Inbox(Endpoint):
    """The target of the messages in the proxy's mailbox. It numbers them as they arrive."""

    root: Process

    def __init__(
        self, spec: ChildSpec[object], progress: Progress, outbox: BlockingOutbox, codec: ValueCodec
    ) -> None:
        self.progress = progress
        self.codec = codec
        self.outbox = outbox
        self.is_closed = False
        self._received_count = self._begun_count = 0
        # By `id`. Holding the envelope keeps that from being reused.
        self._queued: dict[int, tuple[int, Envelope]] = {}
        is_small = spec.mailbox_size < _SMALL_MAILBOX_SIZE or spec.on_full == "drop_oldest"
        self._wake_interval = 1 if is_small else _WAKE_INTERVAL

    @property
    def path(self) -> str:
        return self.root.path

    def deliver(self, envelope: Envelope) -> None:
        if self.is_closed:
            return
        root = self.root
        if (caller := envelope[2]) is not None:
            caller._transfer(root)  # So that the root learns when the caller leaves.
        if type(root) is RootServer or (
            type(root) is RootFunction and envelope[0] in (INFO, NOTIFICATION)
        ):
            self.enqueue_message(envelope)
        elif type(root) is RootPool and (
            not is_priority(envelope[0]) or envelope[0] in TIMER_KINDS
        ):
            root.enqueue_request(envelope)
        else:
            # A supervisor may handle it in this step, and a function rejects it.
            self.skip_message()
            root.force_enqueue(envelope)

    def enqueue_message(self, envelope: Envelope) -> None:
        """Count a message that begins when the root dequeues it."""
        number = self._received_count = self._received_count + 1
        self._queued[id(envelope)] = (number, envelope)
        Process.deliver(self.root, envelope, True)  # The proxy has applied `mailbox_size`.

    def skip_message(self) -> None:
        """Count a message that is not queued."""
        self._received_count += 1
        if not self._queued:
            self.progress.numbers[BEGUN_COUNT] = self._begun_count = self._received_count
            self.outbox.wake_reader()

    def reject_message(self) -> None:
        """Count a message that cannot be deserialized."""
        self.skip_message()
        send_control(self.outbox, "on_message_finished", self._received_count)

    def record_dequeued(self, envelope: Envelope) -> None:
        root, queued, numbers = self.root, self._queued, self.progress.numbers
        numbers[HANDLED_COUNT] = root.dequeued_count
        if self.is_closed or not queued:
            return
        number = queued.pop(id(envelope), _NOT_QUEUED)[0]
        if not (queued and root.queue_length):  # The root's own sends may have evicted some.
            queued.clear()
            number = self._received_count
        elif number != self._begun_count + 1 and envelope[0][0] == "$":
            return  # It has overtaken the messages that wait for the end of a suspension.
        if number > self._begun_count:
            numbers[BEGUN_COUNT] = self._begun_count = number
            if not number % self._wake_interval or (
                envelope[2] is None and number == self._received_count
            ):
                self.outbox.wake_reader()

    def close(self) -> None:
        """The root is exiting. From now on the proxy answers for its calls and messages."""
        if not self.is_closed:
            self.is_closed = True
            numbers = self.progress.numbers
            numbers[LOOP_BUSY_SINCE] = numbers[CONCURRENT_BUSY_SINCE] = 0
            send_control(self.outbox, "on_exiting")

    def remove_unbegun_messages(self) -> None:
        envelopes, _ = self.root.drain() if self._queued else ((), None)
        for envelope in list(envelopes):
            if self._queued.get(id(envelope), _NOT_QUEUED)[0] <= self._begun_count:
                Process.deliver(self.root, envelope, True)
        self._queued.clear()


class _UnpackedBacklog(Backlog):
    """Never packs a batch, which would lose the identity of its envelopes."""

    __slots__ = ()

    def start_batch(self, first_envelope: Envelope) -> Batch | None:
        super().start_batch(first_envelope)
        return None


def _get_unpacked_backlog(process: Process) -> Backlog:
    if process.backlog is EMPTY_BACKLOG:
        process.backlog = _UnpackedBacklog()
    return process.backlog


class RootServer(GenServerProcess):
    """Its loop takes every message from `_receive_slow_path`, which records the progress."""

    __slots__ = (
        "_concurrent_start_times",
        "_last_kind",
        "_message_number",
        "_needs_full_receive",
        "inbox",
    )

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup, inbox: Inbox) -> None:
        super().__init__(spec, group)
        self.inbox = inbox
        self._last_kind = ""
        self._message_number = 0  # Of the tracked message that the loop is handling.
        self._concurrent_start_times: dict[object, float] = {}  # Oldest first.
        self.update_slow_path()

    get_backlog = _get_unpacked_backlog

    def update_slow_path(self) -> None:
        super().update_slow_path()
        self._needs_full_receive, self.use_slow_path = self.use_slow_path, True

    @enable_ki_protection
    async def _receive_slow_path(self) -> Envelope | None:
        inbox = self.inbox
        numbers = inbox.progress.numbers
        numbers[LOOP_BUSY_SINCE] = 0.0
        if self._message_number and not isinstance(self.loop_state.next_action, Continue):
            send_control(inbox.outbox, "on_message_finished", self._message_number)
            self._message_number = 0
            message_number_var.set(0)
        envelope: Envelope | None
        while not self._needs_full_receive and self.idle_timer is None:
            if self.queue_length:
                envelope = Process.dequeue(self)
                break
            await self.park_reader()
        else:
            if (envelope := await super()._receive_slow_path()) is None:
                return None
        inbox.record_dequeued(envelope)
        if (kind := envelope[0]) != self._last_kind:
            self._last_kind = kind
            inbox.progress.set_kind(kind)
        if kind[0] != "$":
            numbers[LOOP_BUSY_SINCE] = time.monotonic()
        elif kind == "$suspend":  # Before the reply, which the parent may act on at once.
            numbers[IS_SUSPENDED] = bool(envelope[1][0])
        # Each handler's context is a copy of this one. A concurrent handler sets its own number.
        number = type(kind) is AnnotatedKind and get_message_number(kind)
        if number and not self.is_concurrent(kind):
            self._message_number = number
            message_number_var.set(number)
        return envelope

    def _publish_oldest_start_time(self) -> None:
        start_time = next(iter(self._concurrent_start_times.values()), 0.0)
        self.inbox.progress.numbers[CONCURRENT_BUSY_SINCE] = start_time

    @enable_ki_protection
    async def _handle_concurrently(
        self, function: Callable[..., Awaitable[object]], envelope: Envelope
    ) -> None:
        self._concurrent_start_times[key := object()] = time.monotonic()
        self._publish_oldest_start_time()
        if number := get_message_number(envelope[0]):
            message_number_var.set(number)
        try:
            await super()._handle_concurrently(function, envelope)
        finally:
            del self._concurrent_start_times[key]
            self._publish_oldest_start_time()
        if number:  # After a crash the parent keeps the context, for the report.
            send_control(self.inbox.outbox, "on_message_finished", number)

    def _on_handler_timeout(self, envelope: Envelope, task: Task) -> None:
        self.inbox.progress.numbers[IS_CLEANING_UP] = True  # First, since the rest reads files.
        super()._on_handler_timeout(envelope, task)
        failure = self.get_helpers().failure
        if failure is not None and self.stop_phase < StopPhase.TERMINATING:
            # The handler may block in `finally`, and so never reach the timer of `terminate`.
            self.get_stop_state().crash_reason = get_exit_reason(failure)
            self.start_crash_timer()
        elif self.exit_reason is not UNSET:
            self.start_shutdown_timer()

    async def run_cleanup(self, reason: object, error: BaseException | None) -> None:
        self.inbox.progress.numbers[IS_CLEANING_UP] = True
        self.inbox.progress.numbers[LOOP_BUSY_SINCE] = 0
        await super().run_cleanup(reason, error)

    def start_shutdown_timer(self, timeout: float | None = None) -> None:
        _start_timer_in_parent(self, self.inbox, timeout)
        super().start_shutdown_timer(timeout)

    def finalize_exit(self) -> None:
        self.inbox.close()  # Before the reply of a handler that has returned `Stop`.
        super().finalize_exit()


class RootFunction(FunctionProcess):
    __slots__ = ("inbox",)

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup, inbox: Inbox) -> None:
        super().__init__(spec, group)
        self.inbox = inbox

    get_backlog = _get_unpacked_backlog

    def dequeue(self) -> Envelope:
        envelope = super().dequeue()
        self.inbox.record_dequeued(envelope)
        return envelope

    def remove_first_match(self, predicate: Predicate, scan_offset: int = 0) -> Envelope | None:
        if (envelope := super().remove_first_match(predicate, scan_offset)) is not None:
            self.inbox.record_dequeued(envelope)
        return envelope

    def start_shutdown_timer(self, timeout: float | None = None) -> None:
        _start_timer_in_parent(self, self.inbox, timeout)
        super().start_shutdown_timer(timeout)


class RootPool(PoolProcess):
    """A request has begun once it is assigned to a worker."""

    __slots__ = ("inbox",)

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup, inbox: Inbox) -> None:
        super().__init__(spec, group)
        self.inbox = inbox

    get_backlog = _get_unpacked_backlog

    def enqueue_request(self, envelope: Envelope) -> None:
        """Unlike `deliver`, this never bypasses the mailbox, and so `dequeue`."""
        self.inbox.enqueue_message(self._record_sender(envelope))
        self._dispatch_requests()

    def dequeue(self) -> Envelope:
        envelope = super().dequeue()
        self.inbox.record_dequeued(envelope)
        return envelope

    def finalize_exit(self) -> None:
        self.inbox.close()  # Before the pool reorders its mailbox, which dequeues each request.
        super().finalize_exit()


def _start_timer_in_parent(root: Process, inbox: Inbox, timeout: float | None) -> None:
    # The root's own timer cannot fire if its cleanup blocks the event loop.
    reason = UNSET if root.stop_state is None else root.stop_state.crash_reason
    is_crash = reason is not UNSET or root.crashed
    reason = root.exit_reason if reason is UNSET else reason
    timeout = root.shutdown_timeout if timeout is None else timeout
    send_control(inbox.outbox, "on_stopping", timeout, inbox.codec.pack_or_repr(reason), is_crash)


def create_root(spec: ChildSpec[object], group: ProcessGroup, inbox: Inbox) -> Process:
    if not isinstance(spec.target, type):
        return RootFunction(spec, group, inbox)
    if spec.target._otp_process is GenServerProcess:  # type: ignore[attr-defined]
        return RootServer(spec, group, inbox)
    if spec.target._otp_process is PoolProcess:  # type: ignore[attr-defined]
        return RootPool(spec, group, inbox)
    return create_process(spec, group)
