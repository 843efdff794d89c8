"""The guest run of trio that all the trees on one asyncio loop share."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from threading import get_ident
from typing import TypeVar, TypeVarTuple, cast

import outcome
import trio
from trio.lowlevel import in_trio_run, in_trio_task

from .._process.hosts import explain_asyncio_misuse, hosts
from .._process.reasons import unwrap_exception_group
from .._util.callables import call_async_function
from . import _calls
from ._scheduler import POLL_COUNT, Scheduler

T = TypeVar("T")
Args = TypeVarTuple("Args")


class AsyncioHost(Scheduler):
    """A guest run, which lasts for as long as an `open_host` block is open."""

    create_caller = staticmethod(_calls.create_caller)
    wait_for_reply = _calls.wait_for_reply
    is_awaited_by = staticmethod(_calls.is_awaited_by)

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.user_count = 0
        self.finished: asyncio.Future[None] = loop.create_future()
        self._is_unused = trio.Event()
        contextvars.Context().run(
            trio.lowlevel.start_guest_run,
            self._wait_until_unused,
            run_sync_soon_threadsafe=self.schedule_tick_from_thread,
            run_sync_soon_not_threadsafe=self.schedule_tick,
            done_callback=self._on_finished,
            # Otherwise trio takes the wakeup fd, and asyncio's signal handlers never run.
            host_uses_signal_set_wakeup_fd=True,
            clock=self,
        )
        hosts[get_ident()] = self

    async def _wait_until_unused(self) -> None:
        while not self._is_unused.is_set():
            try:
                await self._is_unused.wait()
            except KeyboardInterrupt as interrupt:
                # trio handles SIGINT if nothing else does, as under `loop.run_forever`.
                self.raise_in_loop(interrupt)

    def _on_finished(self, result: outcome.Outcome[None]) -> None:
        del hosts[get_ident()]
        self.finished.set_result(None)
        if isinstance(result, outcome.Error):
            self.raise_in_loop(result.error)

    def raise_in_loop(self, error: BaseException) -> None:
        """Raise `error` in a callback. `SystemExit` and `KeyboardInterrupt` then stop the loop."""
        self.loop.call_soon(outcome.Error(error).unwrap)

    async def release(self) -> None:
        self.user_count -= 1
        if not self.user_count:
            self._is_unused.set()
            if cancellation := await wait_uninterrupted(self.finished):
                raise cancellation

    def start_task(
        self, function: Callable[..., Awaitable[T]], *args: object
    ) -> asyncio.Future[outcome.Outcome[T]]:
        """Run `function` in a trio task, in a copy of the current context."""
        future: asyncio.Future[outcome.Outcome[T]] = self.loop.create_future()

        async def capture_result() -> None:
            future.set_result(await outcome.acapture(function, *args))
            self.remaining_polls = POLL_COUNT

        context = contextvars.copy_context()
        trio.lowlevel.spawn_system_task(capture_result, name=function, context=context)
        return future

    def checkpoint(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    def run_trio(self, function: Callable[..., Awaitable[T]], /, *args: object) -> Awaitable[T]:
        return run_trio(function, *args)


@contextlib.asynccontextmanager
async def open_host(operation: str, trio_alternative: str) -> AsyncIterator[AsyncioHost]:
    """Keep the guest run of the current loop open, and start it if there is none."""
    if in_trio_task():
        raise RuntimeError(f"{operation} is for asyncio tasks: in a trio task, {trio_alternative}")
    loop = asyncio.get_running_loop()
    while isinstance(host := hosts.get(get_ident()), AsyncioHost) and host.loop is loop:
        if host.user_count:
            break
        await asyncio.wait([host.finished])
    else:
        if in_trio_run():
            raise RuntimeError(
                f"{operation} cannot start trio, because this thread has another trio run: "
                "close the trees of the previous event loop first"
            )
        host = AsyncioHost(loop)
    host.user_count += 1
    try:
        yield host
    finally:
        await host.release()


async def wait_uninterrupted(
    future: asyncio.Future[T], on_cancel: Callable[[], object] | None = None
) -> asyncio.CancelledError | None:
    """Wait for `future` even if the task is cancelled. Return the cancellation to raise, if any."""
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = cancellation or error
            if on_cancel is not None:
                on_cancel()
    return cancellation


async def run_trio(function: Callable[[*Args], Awaitable[T]], /, *args: *Args) -> T:
    """From an asyncio task, run `function(*args)` in a trio task and return its result.

    The trio task has a copy of the caller's context variables. Cancelling the caller cancels it,
    and waits until it has ended.
    """
    scope = trio.CancelScope()

    async def run_in_scope() -> T | None:
        with scope:
            try:
                return await call_async_function("run_trio", function, args)
            except Exception as error:
                explain_asyncio_misuse(unwrap_exception_group(error))
                raise
        return None  # The caller was cancelled, and raises that instead.

    async with open_host("aio.run_trio", "await the function directly") as host:
        future = host.start_task(run_in_scope)
        cancellation = await wait_uninterrupted(future, scope.cancel)
    result = cast("T", future.result().unwrap())
    if cancellation is not None:
        raise cancellation
    return result
