"""The helper tasks of a server, including those of its concurrent handlers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from types import FrameType

import trio
from trio.lowlevel import Task, enable_ki_protection

from .._process.cancellation import is_cancellation
from .._process.endpoint import Envelope
from .._process.function_process import run_user_task
from .._process.reasons import UNSET
from .._process.states import StopPhase
from .._util.oneshot import OneShot
from .loop import LoopProcess


class HelperTasks:
    """They run in the nursery of the server's group, each in a cancel scope of its own.

    Allocated for the first helper, or for a server that has `terminate` or `lifespan`.
    """

    __slots__ = (
        "_all_done",
        "_process",
        "crash_status",
        "failed_envelope",
        "failure",
        "is_in_lifespan",
        "is_joined",
        "loop_scope",
        "tasks",
    )

    def __init__(self, process: LoopProcess) -> None:
        self._process = process
        self.tasks: dict[trio.CancelScope, Task | None] = {}
        self._all_done: OneShot | None = None  # Set once the helpers are being cancelled.
        self.is_joined = False
        self.is_in_lifespan = False
        # A `failure` cancels this scope, which interrupts a callback but lets `terminate` run.
        self.loop_scope: trio.CancelScope | None = None
        self.failure: BaseException | None = None
        self.failed_envelope: Envelope | None = None  # Of a concurrent handler that crashed.
        self.crash_status: str | None = None  # From `format_status`, for the crash report.

    @enable_ki_protection
    def start(self, function: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
        process = self._process
        if self._all_done is not None and not self.tasks:
            raise RuntimeError(f"{process.path} has stopped its helper tasks, and cannot start one")
        scope = trio.CancelScope(shield=True)
        if self._all_done is not None or process.exit_reason is not UNSET:
            scope.cancel()
        self.tasks[scope] = None
        process.group.nursery.start_soon(self._run_helper, scope, function, args, name=function)

    @enable_ki_protection
    async def _run_helper(
        self,
        scope: trio.CancelScope,
        function: Callable[..., Awaitable[object]],
        args: tuple[object, ...],
    ) -> None:
        self.tasks[scope] = trio.lowlevel.current_task()
        try:
            with scope:
                try:
                    await run_user_task(function, args, {})
                except BaseException as error:
                    if is_cancellation(error):
                        self._process.record_masked_error(error)
                    raise
        except BaseException as error:
            self.crash_server(error)
        del self.tasks[scope]
        if not self.tasks and self._all_done is not None:
            self._all_done.set_result()
        self._process.on_helper_exited(trio.lowlevel.current_task())

    def crash_server(self, error: BaseException) -> None:
        """Crash the server from outside its main task."""
        process = self._process
        is_exiting = process.exit_reason is not UNSET or process.stop_phase >= StopPhase.TERMINATING
        if is_exiting or self.failure is not None:
            process.report_cleanup_error(error)
        elif self.loop_scope is not None:
            self.failure = error
            self.loop_scope.cancel()
        else:
            process.record_exception(error)
            process.cancel(process.exit_reason)

    def cancel(self) -> None:
        for scope in self.tasks:
            scope.cancel()

    async def cancel_and_join(self) -> None:
        self._all_done = self._all_done or OneShot()
        if self.tasks:
            self._process.start_shutdown_timer()
            self.cancel()
            with trio.CancelScope(shield=True):
                await self._all_done.wait()
        failure, self.failure = self.failure, None
        if failure is not None:
            self._process.report_cleanup_error(failure)  # Another cause ended the server first.


def iterate_frames(task: Task) -> Iterator[FrameType]:
    """Iterate over the frames of `task` and of its descendants."""
    tasks = [task]
    for task in tasks:
        yield from (frame for frame, _ in task.iter_await_frames())
        tasks += (child for nursery in task.child_nurseries for child in nursery.child_tasks)
