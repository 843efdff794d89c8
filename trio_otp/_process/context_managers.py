"""The `async with` blocks that own processes.

`KeyboardInterrupt` reaches the main task through shields and through trio's protection, so a
block's own task never runs a stop sequence. It requests one, and then only waits, in a loop.
"""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Generic, TypeVar, Unpack

import trio
from trio.lowlevel import enable_ki_protection

from .addresses import Global, claim_global_name
from .cancellation import is_cancellation
from .endpoint import Pid
from .errors import MaxRestartsExceeded, NoProcess, ProcessExited
from .function_process import FunctionProcess, create_process
from .group import ProcessGroup, get_current_group, get_root_groups, group_var
from .hosts import make_trio_only_error
from .options import MAILBOX_VALIDATORS, MailboxOptions
from .process import Process, ProcessOwner, current_process, process_var
from .reasons import (
    KILLED,
    NORMAL,
    UNSET,
    Exit,
    get_exit_reason,
    is_normal_exit,
    unwrap_exception_group,
)
from .runtime import current_runtime
from .spawn import StartWaiter
from .spec import ChildSpec, build_spec
from .states import RUNNING, STARTING

T = TypeVar("T")


class ProcessContextManager(ProcessOwner, Generic[T]):
    """The nursery, the body's cancel scope and the exit sequence that all blocks share."""

    def __init__(self, spec: ChildSpec[object]) -> None:
        self._spec = spec
        self._is_entered = self._is_killed = False
        self._body_scope = trio.CancelScope()
        self._interrupts: list[BaseException] = []
        self._failure: BaseException | None = None
        self.root: Process | None = None

    async def _start_root(self) -> T:
        """Start `self.root`, and return the value for `as`."""
        raise NotImplementedError

    async def _wait_for_tasks(self) -> None:
        """Wait for the tasks that must finish after the body has."""

    def _request_root_stop(self, error: BaseException | None) -> BaseException | None:
        """Begin to stop the root. Return the body's `error`, or `None` to suppress it."""
        if self.root is not None:
            self.root.shut_down()
        return error

    def cancel(self) -> None:
        """Kill every process in the block. Called when the enclosing process is killed."""
        self._is_killed = True
        if self.root is not None:
            self.root.kill()
        self.group.kill_unsupervised()

    def _interrupt(self, error: BaseException) -> None:
        self._interrupts.append(error)
        self._body_scope.cancel()
        if sum(map(_has_keyboard_interrupt, self._interrupts)) > 1:
            self.cancel()

    def _fail(self, error: BaseException | None) -> None:
        self._failure = self._failure or error
        self._body_scope.cancel()

    @enable_ki_protection
    async def __aenter__(self) -> T:
        if self._is_entered:
            raise RuntimeError("a block can be entered only once: create a new one")
        if not trio.lowlevel.in_trio_task():
            raise make_trio_only_error("this `async with` block")
        self._is_entered = True
        await trio.lowlevel.checkpoint_if_cancelled()
        runtime = current_runtime()
        if (parent := get_current_group()) is not None and parent.runtime is not runtime:
            # The context was inherited by a thread that has its own `trio.run`.
            group_var.set(None)
            process_var.set(None)
        outer = self._outer_process = current_process()
        self._nursery_manager = trio.open_nursery()
        nursery = await self._nursery_manager.__aenter__()
        path_prefix = "" if outer is None else outer.path + "/"
        self.group = ProcessGroup(runtime, nursery, path_prefix, self._interrupt)
        runtime.timers.attach(nursery)
        runtime.activate()
        if outer is None:
            get_root_groups()[self.group] = None
            runtime.reporter.interrupt_handlers.append(self._interrupt)
        self._registered_in = {} if outer is None else outer.add_cleanup(self)
        self._body_scope.__enter__()
        try:
            return await self._start_root()
        except BaseException as error:
            await self._close(error)
            raise

    @enable_ki_protection
    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if error is not None:
            return await self._close(error)
        try:
            await self._wait_for_tasks()
        except BaseException as interruption:
            if not await self._close(interruption):
                raise
        else:
            await self._close(None)
            await trio.lowlevel.checkpoint_if_cancelled()
        return False

    async def _close(self, body_error: BaseException | None) -> bool:
        """Stop every process. Return whether `body_error` is suppressed, or raise another error."""
        error = body_error
        try:
            if error is None:
                self._body_scope.__exit__(None, None, None)
            elif self._body_scope.__exit__(type(error), error, error.__traceback__):
                error = None
        except BaseException as remainder:
            error = remainder
        if not isinstance(error, Exception | None) and not is_cancellation(error):
            self._interrupt(error)
        error = self._request_root_stop(error)
        await self._join_processes()

        failure, self._failure = self._failure, None
        interrupts, self._interrupts = self._interrupts, []
        if interrupts:
            error = _merge_interrupts(interrupts)
        elif failure is not None and (error is None or is_cancellation(error)):
            error = failure
        elif isinstance(failure, MaxRestartsExceeded) and isinstance(
            error, ProcessExited | NoProcess
        ):
            error = failure  # The supervisor's shutdown caused `error`.
        if error is None or error is body_error:
            return error is None
        context = error.__context__
        try:
            raise error
        finally:
            if body_error is None or is_cancellation(body_error):
                error.__context__ = context  # Omit the body's `Cancelled` from the chain.
            del error, failure, interrupts, context

    async def _join_processes(self) -> None:
        group, runtime = self.group, self.group.runtime
        while True:
            try:
                with trio.CancelScope(shield=True):
                    if self.root is not None:
                        await self.root.pid.wait()
                    await group.stop_unsupervised()
                break
            except KeyboardInterrupt as interrupt:
                self._interrupt(interrupt)
        runtime.timers.detach(group.nursery)
        group.close()
        self._registered_in.pop(self, None)
        if self._outer_process is None:
            del get_root_groups()[group]
            runtime.reporter.interrupt_handlers.remove(self._interrupt)
        if not runtime.timers.is_running:
            runtime.deactivate()
        try:
            await self._nursery_manager.__aexit__(None, None, None)
        except BaseException as error:
            if not is_cancellation(error):
                self._interrupts.append(unwrap_exception_group(error))


def _has_keyboard_interrupt(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(KeyboardInterrupt) is not None
    return isinstance(error, KeyboardInterrupt)


def _merge_interrupts(interrupts: list[BaseException]) -> BaseException:
    first, *others = interrupts
    if _has_keyboard_interrupt(first):  # A second Ctrl-C requests a kill, and is not an error.
        others = [other for other in others if not _has_keyboard_interrupt(other)]
    return BaseExceptionGroup("the tree was interrupted", [first, *others]) if others else first


class RootProcessManager(ProcessContextManager[T]):
    """A block around one process that does not run in the block's task."""

    async def _start_root_process(self, process: Process | None = None) -> Pid:
        root = self.root = process or create_process(self._spec, self.group)
        pid = root.pid
        root.owner = self
        self._start_waiter = StartWaiter()
        self.group.start_unsupervised(root)
        await self._start_waiter.wait(root)
        return pid

    def on_started(self, process: Process, value: object) -> None:
        self._start_waiter.on_started(process, value)

    def on_supervisor_shutdown(self, error: Exception | None) -> None:
        self._fail(error)

    def on_exited(self, process: Process, reason: object) -> None:
        self.root = None
        requested_reason = process.stop_reason
        if process.status is not RUNNING:
            self._start_waiter.on_exited(process, reason)
        elif not (
            is_normal_exit(reason)
            or self._is_killed
            or (requested_reason is not UNSET and (reason is KILLED or reason is requested_reason))
        ):
            self._fail(ProcessExited(process.pid, reason))


class ContextProcess(FunctionProcess):
    """The process of an `open_mailbox` block. It uses the block's task and cancel scope."""

    __slots__ = ("outer",)

    def __init__(self, spec: ChildSpec[object], group: ProcessGroup, outer: Process | None) -> None:
        super().__init__(spec, group)
        self.outer = outer

    @property
    def shutdown_timeout(self) -> float:
        return super().shutdown_timeout if self.outer is None else self.outer.shutdown_timeout

    def start_in_current_task(self, scope: trio.CancelScope) -> None:
        if self.spec.name is not None:
            self.claim_name(self.spec.name)
        self.transition(STARTING)
        self.group.unsupervised[self] = None
        self.task, self.scope = trio.lowlevel.current_task(), scope
        self.outer_nursery_count = len(self.task.child_nurseries)
        if self.outer is not None and self.outer.task is self.task:
            self.outer.waiting_on = (self,)
        process_var.set(self)

    def leave_current_task(self) -> None:
        process_var.set(self.outer)
        if self.outer is not None and self.outer.task is self.task:
            self.outer.waiting_on = None


def get_task_owner(process: Process | None) -> Process | None:
    """Return `process`, or for a block inside a process, that enclosing process."""
    while isinstance(process, ContextProcess) and process.outer is not None:
        process = process.outer
    return process


class _MailboxManager(ProcessContextManager[Pid]):
    async def _start_root(self) -> Pid:
        await trio.lowlevel.cancel_shielded_checkpoint()
        process = ContextProcess(self._spec, self.group, self._outer_process)
        process.start_in_current_task(self._body_scope)
        self.root = process
        if isinstance(process.name, Global):
            await claim_global_name(process.runtime, process.name, process.pid)
        process.mark_started()
        return process.pid

    def _request_root_stop(self, error: BaseException | None) -> BaseException | None:
        process, self.root = self.root, None
        if not isinstance(process, ContextProcess):
            return error
        process.leave_current_task()
        # `is_own=False`: an error propagates out of the block, so it is not logged as a crash.
        if error is not None and isinstance(unwrap_exception_group(error), Exit):
            process.set_exit_reason(get_exit_reason(error), is_own=False)
            error = None
        if process.exit_reason is UNSET:
            reason = NORMAL if process.stop_reason is UNSET else process.stop_reason
            process.set_exit_reason(
                reason if error is None else get_exit_reason(error), is_own=False
            )
        elif process.exit_reason is not NORMAL and not self._is_killed:
            self._failure = ProcessExited(process.pid, process.exit_reason)
        process.finalize_exit()
        return error


async def mailbox() -> None:
    """The target in the spec of a block's process. It only provides the default id."""


def open_mailbox(**options: Unpack[MailboxOptions]) -> AbstractAsyncContextManager[Pid]:
    """Make the body of an `async with` a process, which can receive, link and monitor.

    Processes that it starts are stopped when the block exits. An exception in the body is the
    exit reason of the process, and propagates unchanged.

    Raises:
        ProcessExited: An exit signal, or `Exit` with a reason other than `NORMAL`, ended it.
    """
    return _MailboxManager(build_spec(mailbox, (), options, MAILBOX_VALIDATORS))
