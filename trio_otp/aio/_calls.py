"""Requests from asyncio tasks. They need no trio task, only a `Caller` that completes a future."""

from __future__ import annotations

import asyncio
from contextvars import ContextVar

from trio.lowlevel import Task

from .._process.calls import Caller
from .._process.endpoint import Endpoint, Pid
from ._scheduler import ReplyFuture, Scheduler

# Set by `run_asyncio`: its asyncio task, and the trio task that is blocked until that one ends.
awaited_task_var: ContextVar[tuple[object, Task | None]] = ContextVar(
    "trio_otp.awaited_task", default=(None, None)
)


class AsyncioCaller(Caller):
    __slots__ = ("_future", "_scheduler")

    _future: ReplyFuture | None
    _scheduler: Scheduler

    def reply(self, value: object) -> None:
        Caller.reply(self, value)
        if (future := self._future) is not None:
            self._future = None
            future.set_result(None)
            self._scheduler.resume_soon(future)

    def _on_cancel(self) -> None:
        assert self._future is not None
        self._scheduler.resume_soon(self._future)
        self._future = None
        self._abort(None)


def create_caller(pid: Pid | None, holder: Endpoint, wait_for_restart: bool) -> AsyncioCaller:
    caller = AsyncioCaller(pid, holder, wait_for_restart)
    caller._future = None
    return caller


def wait_for_reply(scheduler: Scheduler, caller: AsyncioCaller) -> ReplyFuture:
    future = caller._future = ReplyFuture(loop=scheduler.loop)
    future.on_cancel = caller._on_cancel
    caller._scheduler = scheduler
    return future


def is_awaited_by(trio_task: object) -> bool:
    return awaited_task_var.get() == (asyncio.current_task(), trio_task)
