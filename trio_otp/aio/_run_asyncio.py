"""Awaiting asyncio code in a trio task."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from threading import get_ident
from typing import Final, Generic, NoReturn, TypeVar, TypeVarTuple

import outcome
import trio
from trio.lowlevel import Abort

from .._process.hosts import explain_trio_misuse, hosts
from .._process.process import current_process
from .._process.states import Cancellable
from .._util.callables import call_async_function
from .._util.formatting import format_id
from .._util.oneshot import WAKE
from ._calls import awaited_task_var
from ._host import AsyncioHost
from ._scheduler import POLL_COUNT

T = TypeVar("T")
Args = TypeVarTuple("Args")

_KILL_REPEAT_SECONDS: Final = 0.01


class _AsyncioCall(Generic[T]):
    """An asyncio task, and the trio task that is blocked until it has ended."""

    __slots__ = ("_cleanups", "_process", "_trio_task", "raise_cancel", "task")

    def __init__(
        self, host: AsyncioHost, function: Callable[..., Awaitable[T]], args: tuple[object, ...]
    ) -> None:
        self._trio_task = trio.lowlevel.current_task()
        self._process = current_process()
        self._cleanups: dict[Cancellable, None] | None = None
        self.raise_cancel: Callable[[], NoReturn] | None = None
        # Not `create_task`: an eager task factory would run the first step in this trio task.
        self.task = asyncio.Task(self._run(function, args), loop=host.loop)
        self.task.add_done_callback(self._on_done)
        host.remaining_polls = POLL_COUNT

    async def _run(
        self, function: Callable[..., Awaitable[T]], args: tuple[object, ...]
    ) -> outcome.Maybe[T]:
        if self._process is not None:
            awaited_task_var.set((self.task, self._trio_task))
        try:
            return outcome.Value(await call_async_function("run_asyncio", function, args))
        except BaseException as error:  # As the task's result, `SystemExit` would stop the loop.
            explain_trio_misuse(error)
            return outcome.Error(error)
        finally:
            awaited_task_var.set((None, None))  # The task holds this context.

    def _on_done(self, task: object) -> None:
        if self._cleanups is not None:
            self._cleanups.pop(self, None)
        trio.lowlevel.reschedule(self._trio_task, WAKE)

    def abort(self, raise_cancel: Callable[[], NoReturn]) -> Abort:
        self.raise_cancel = raise_cancel
        self.task.cancel()
        if self._process is not None and self._process.whereis() is not None:
            self._cleanups = self._process.add_cleanup(self)
        return Abort.FAILED

    def cancel(self) -> None:
        """The process has been killed. asyncio cancels one `await` at a time, so this repeats."""
        if self.task.cancel():
            self.task.get_loop().call_later(_KILL_REPEAT_SECONDS, self.cancel)


async def run_asyncio(function: Callable[[*Args], Awaitable[T]], /, *args: *Args) -> T:
    """From a trio task in a hosted tree, await `function(*args)` in an asyncio task.

    The asyncio task has a copy of the caller's context variables, and acts as the caller's
    process. Cancelling the caller cancels it once, and waits until it has ended. Killing the
    process also cancels its cleanup.

    Raises:
        RuntimeError: The tree is not hosted on asyncio, or other code cancelled the asyncio task.
    """
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "aio.run_asyncio is for trio tasks: in an asyncio task, await the function directly"
        )
    host = hosts.get(get_ident())
    if not isinstance(host, AsyncioHost):
        raise RuntimeError(
            "aio.run_asyncio requires a tree that is hosted on asyncio: start it with aio.run, "
            "aio.open_supervisor, aio.lifespan or `trio-otp run --asyncio`"
        )
    await trio.lowlevel.checkpoint_if_cancelled()
    call = _AsyncioCall(host, function, args)
    await trio.lowlevel.wait_task_rescheduled(call.abort)
    try:
        result = call.task.result().unwrap()
    except asyncio.CancelledError as cancellation:
        if call.raise_cancel is None:
            raise RuntimeError(
                f"the asyncio task of {format_id(function)} was cancelled, but its caller was not"
            ) from cancellation
        call.raise_cancel()
    return result
