"""Interleaving trio's scheduler steps (ticks) with the tasks of an asyncio loop.

An idle guest waits for I/O on a worker thread, and waking it takes two thread switches, which cost
ten times as much as a call. So after trio has woken an asyncio task or started one, it polls for
the next few iterations of the loop, during which that task usually sends it more work.
"""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import Callable
from typing import Final, Self

import trio

POLL_COUNT: Final = 3


class Scheduler(trio.abc.Clock):
    """Runs the ticks. It is also the guest's clock, which decides whether trio polls or sleeps."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.remaining_polls = 0
        self.is_running_trio = False
        self._completed_futures: deque[ReplyFuture] = deque()
        self._is_resume_scheduled = False
        # Otherwise each tick would copy, and keep alive, the context of the previous one.
        self._context = contextvars.Context()

    def start_clock(self) -> None:
        pass

    current_time = staticmethod(time.perf_counter)

    def deadline_to_sleep_time(self, deadline: float) -> float:
        if self.remaining_polls:
            self.remaining_polls -= 1
            return 0
        return deadline - time.perf_counter()

    def schedule_tick(self, tick: Callable[[], object]) -> None:
        self.loop.call_soon(self._run_tick, tick, context=self._context)

    def schedule_tick_from_thread(self, tick: Callable[[], object]) -> None:
        self.loop.call_soon_threadsafe(self._run_tick, tick, context=self._context)

    def resume_soon(self, future: ReplyFuture) -> None:
        """Resume the task that awaits `future`, at the end of the current tick if there is one."""
        self._completed_futures.append(future)
        self.remaining_polls = POLL_COUNT
        if not self.is_running_trio and not self._is_resume_scheduled:
            self._schedule_resume()

    def _schedule_resume(self) -> None:
        self._is_resume_scheduled = True
        self.loop.call_soon(self._resume_tasks, context=self._context)

    def _run_tick(self, tick: Callable[[], object]) -> None:
        self.is_running_trio = True
        try:
            tick()
        finally:
            self.is_running_trio = False
            if self._completed_futures:
                self._resume_tasks()

    def _resume_tasks(self) -> None:
        self._is_resume_scheduled = False
        futures = self._completed_futures
        try:
            # Futures that complete meanwhile wait for the next iteration, so I/O is not starved.
            for _ in range(len(futures)):
                future = futures.popleft()
                future.context.run(future.wake_task, future)
        finally:
            if futures and not self._is_resume_scheduled:  # A task has raised `SystemExit`.
                self._schedule_resume()


class ReplyFuture(asyncio.Future[None]):
    """A future for one task, which `Scheduler` resumes directly.

    That saves a loop callback for each call, and leaves no interval between a reply and the
    resumption in which an `asyncio.timeout` could discard the reply.
    """

    __slots__ = ("context", "on_cancel", "wake_task")

    context: contextvars.Context
    on_cancel: Callable[[], object]
    wake_task: Callable[[Self], object]

    def add_done_callback(
        self, fn: Callable[[Self], object], /, *, context: contextvars.Context | None = None
    ) -> None:
        assert context is not None  # A task always passes its own.
        self.wake_task = fn
        self.context = context

    def cancel(self, msg: object = None) -> bool:
        # Now, not when the task resumes: until then the server could still accept the request.
        was_pending = super().cancel(msg)
        if was_pending:
            self.on_cancel()
        return was_pending
