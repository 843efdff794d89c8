"""Suspending one task until one result is set. It is cheaper than a `trio.Event`."""

from __future__ import annotations

from math import inf
from typing import Final, NoReturn

import outcome
import trio
from trio.lowlevel import Abort, enable_ki_protection

from .timer_queue import TimerQueue


class _Wake(outcome.Outcome[None]):
    """An outcome with no value. Unlike `outcome.Value` it can be unwrapped repeatedly.

    Sharing one instance saves 14% of a call. trio calls only `unwrap` on it.
    """

    __slots__ = ()

    def unwrap(self) -> None:
        pass

    def send(self, gen: object) -> NoReturn:
        raise NotImplementedError

    async def asend(self, agen: object) -> NoReturn:
        raise NotImplementedError


WAKE: Final[outcome.Outcome[object]] = _Wake()


class OneShot:
    """One task's wait for one result. As an exit listener, its result is the exit reason."""

    __slots__ = ("_task", "is_done", "result")

    def __init__(self) -> None:
        self._task: trio.lowlevel.Task | None = None
        self.is_done = False
        self.result: object = None

    def set_result(self, result: object = None) -> None:
        if not self.is_done:
            self.is_done = True
            self.result = result
            if self._task is not None:
                trio.lowlevel.reschedule(self._task, WAKE)

    def _on_timeout(self) -> None:
        self.set_result()

    def _on_exit(self, pid: object, reason: object) -> None:
        self.set_result(reason)

    def _abort(self, raise_cancel: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED

    @enable_ki_protection
    async def wait(self) -> object:
        """Return the result. After a cancellation this can be awaited again."""
        if self.is_done:
            await trio.lowlevel.checkpoint()
            return self.result
        self._task = trio.lowlevel.current_task()
        try:
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        finally:
            self._task = None
        return self.result

    @enable_ki_protection
    async def wait_until(self, deadline: float, timers: TimerQueue) -> object:
        """Like `wait`, but the result is `None` if `deadline` passes first."""
        if deadline == inf:
            return await self.wait()
        timers.schedule(self, deadline)
        try:
            return await self.wait()
        finally:
            timers.cancel(self)
