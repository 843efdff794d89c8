"""Processes that read their own mailbox: async functions, and `open_mailbox` blocks."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from math import inf
from typing import Any

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from .._util.formatting import format_id
from .._util.oneshot import OneShot
from .deadlock import AnyOf
from .endpoint import ACKED_NOTIFICATION, INFO, NOTIFICATION, STOP, Envelope, PendingCall
from .group import ProcessGroup
from .process import Process
from .reasons import IGNORE, NORMAL, UNSET
from .spec import ChildSpec
from .startup import start_in_task
from .states import PENDING, STARTING


@disable_ki_protection
async def run_user_code(
    function: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> Any:
    """Call a `def` or an `async def` with `KeyboardInterrupt` enabled."""
    result = function(*args, **kwargs)
    return await result if inspect.isawaitable(result) else result


@disable_ki_protection
async def run_user_task(
    function: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> object:
    """Like `run_user_code`, for a function that must be async."""
    result = function(*args, **kwargs)
    if not isinstance(result, Awaitable):
        raise TypeError(f"{format_id(function)} must be an async function, or return an awaitable")
    return await result


class _TaskStatus:
    # Not trio's own: with `nursery.start`, a shutdown could not cancel a starting child.

    def __init__(self, process: Process) -> None:
        self._process = process
        self._was_called = False

    def started(self, value: object = None) -> None:
        if self._was_called:
            raise RuntimeError("called 'started' twice on the same task status")
        self._was_called = True
        self._process.mark_started(value)


class FunctionProcess(Process):
    __slots__ = (
        "_other_readers",
        "_pre_dispatch_hook",
        "_selective_reader_count",
        "outer_nursery_count",
    )

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup) -> None:
        Process.__init__(self, spec, group)
        self.outer_nursery_count = 0  # Open in its task before that task became this process.
        self._other_readers: OrderedDict[OneShot, None] | None = None
        self._selective_reader_count = 0
        self._pre_dispatch_hook: Callable[[], None] | None = None

    def set_pre_dispatch_hook(self, hook: Callable[[], None]) -> None:
        self._pre_dispatch_hook = hook

    def clear_references(self) -> None:
        self._pre_dispatch_hook = None
        Process.clear_references(self)

    def start_main(self) -> None:
        start_in_task(self, self.spec._settings.takes_task_status)

    async def run_main(self) -> object:
        spec = self.spec
        if not spec._settings.takes_task_status:
            self.mark_started()
            await run_user_task(spec.target, spec.args, spec.kwargs)
        else:
            kwargs = {**spec.kwargs, "task_status": _TaskStatus(self)}
            result = await run_user_task(spec.target, spec.args, kwargs)
            if self.status is STARTING and not self.is_stopping:
                if result is not IGNORE:
                    raise RuntimeError("it returned without calling task_status.started()")
                self.get_start_state().result = IGNORE
        return NORMAL if self.stop_reason is UNSET else self.stop_reason

    def deliver(self, envelope: Envelope, is_admitted: bool = False) -> None:
        if envelope[0] in (INFO, NOTIFICATION, ACKED_NOTIFICATION):
            Process.deliver(self, envelope, is_admitted)
        else:
            error = TypeError(f"{self.path} is not a server: use otp.send to send it a message")
            self.runtime.reporter.drop_message(
                self, envelope, "unhandled", error, "a cast requires a server"
            )

    def needs_main_task(self, kind: str) -> bool:
        if kind == STOP:
            return bool(self.graceful or self.trap_exit)
        # Any of its child tasks may be the one that reads the mailbox.
        return self.task is not None and len(self.task.child_nurseries) <= self.outer_nursery_count

    def enqueue_or_block(self, envelope: Envelope, caller: PendingCall) -> None:
        # Evaluated in each search, because the main task may start a reader while `caller` waits.
        caller._set_blocked_by(AnyOf(f"the mailbox of {self.path}", self._get_mailbox_readers))
        super().enqueue_or_block(envelope, caller)

    def _get_mailbox_readers(self) -> tuple[Process | None]:
        return (self if self.needs_main_task(INFO) else None,)

    def request_stop(self, reason: object, caller: PendingCall | None = None) -> None:
        if caller is not None:
            # From `otp.stop`. A function has no `terminate`, so it is stopped as a child is.
            self.defer_call(caller, self)
            if self.status <= PENDING:
                self.record_stop_request(reason)
            else:
                if self.spec.shutdown == "brutal_kill":
                    self.cancel(reason)  # First, so that the exit reason is the requested one.
                self.shut_down(reason)
        elif self.stop_reason is UNSET:
            self.record_stop_request(reason)
            if self.trap_exit:
                self.handle_exit_signal(self.parent, reason)

    def resume_stop_request(self, reason: object) -> None:
        self.shut_down(reason)

    @enable_ki_protection
    async def receive(self, match: Callable[[object], object] | None, timeout: float) -> object:
        await trio.lowlevel.checkpoint_if_cancelled()
        now = self.timers.now
        deadline = inf if timeout == inf else now() + timeout
        scan_offset = 0
        has_waited = False
        try:
            while True:
                if match is None:
                    envelope = self.dequeue() if self.queue_length else None
                    self.current_envelope = None
                else:
                    envelope = self.remove_first_match(
                        lambda queued: match(queued[1][0]), scan_offset
                    )
                if envelope is not None or (deadline != inf and now() >= deadline):
                    break
                if match is not None:
                    scan_offset = self.scan_offset
                await self._wait_for_message(deadline, match is not None)
                has_waited = True
        finally:
            if self._other_readers and self.reader is None:
                next(iter(self._other_readers)).set_result()
        if not has_waited:
            await trio.lowlevel.cancel_shielded_checkpoint()
        if self._pre_dispatch_hook is not None:
            self._pre_dispatch_hook()
            if self.is_killed:
                if envelope is not None:
                    self.get_stop_state().interrupted_envelopes.append(envelope)
                await trio.lowlevel.checkpoint_if_cancelled()
        if envelope is None:
            raise trio.TooSlowError(f"{self.path} received no message within timeout={timeout} s")
        kind, args, _ = envelope
        if kind == ACKED_NOTIFICATION:
            args[1]._on_dequeued()
        return args[0]

    async def _wait_for_message(self, deadline: float, is_selective: bool) -> None:
        # Child tasks share the mailbox. One is its reader, and wakes the next as it leaves
        # `receive`. If any of them is selective, all of them must examine each message.
        self._selective_reader_count += is_selective
        reader_waiter = None if self.reader is None else OneShot()
        try:
            if reader_waiter is None:
                await self.park_reader(deadline)
            else:
                readers = self._other_readers = self._other_readers or OrderedDict()
                readers[reader_waiter] = None
                await reader_waiter.wait_until(deadline, self.timers)
        finally:
            if reader_waiter is not None:
                del readers[reader_waiter]
            elif self._selective_reader_count:
                for other in self._other_readers or ():
                    other.set_result()
            self._selective_reader_count -= is_selective


def create_process(spec: ChildSpec[object], group: ProcessGroup) -> Process:
    """Return the pending process for `spec`."""
    if (process_class := spec._settings.process_class) is not None:
        return process_class(spec, group)  # type: ignore[return-value]
    if isinstance(spec.target, type):
        return spec.target._otp_process(spec, group)  # type: ignore[attr-defined,no-any-return]
    return FunctionProcess(spec, group)
