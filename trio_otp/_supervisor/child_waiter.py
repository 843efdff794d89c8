"""A supervisor's wait for children to finish starting or stopping."""

from __future__ import annotations

from collections.abc import Collection
from math import inf

from .._process.deadlock import break_cycle
from .._process.process import Process
from .._util.oneshot import OneShot


class ChildWaiter:
    __slots__ = ("_done", "awaited", "is_interruptible")

    def __init__(self) -> None:
        self.awaited: set[Process] = set()
        self._done: OneShot | None = None
        self.is_interruptible = False  # Whether a stop request ends the current wait.

    async def wait(
        self, supervisor: Process, processes: Collection[Process], deadline: float = inf
    ) -> None:
        """Wait until each process has started if it is starting, or exited if it is stopping."""
        awaited = self.awaited = {process for process in processes if process.whereis()}
        if not awaited:
            return
        supervisor.waiting_on = awaited
        self._done = OneShot()
        for process in processes:
            if process.waiting_on is not None:
                break_cycle(supervisor, process)
        try:
            await self._done.wait_until(deadline, supervisor.timers)
        finally:
            awaited.clear()
            supervisor.waiting_on = self._done = None

    def mark_done(self, process: Process) -> None:
        if process in self.awaited:
            self.awaited.remove(process)
            if not self.awaited:
                self.end_wait()

    def end_wait(self) -> None:
        if self._done is not None:
            self._done.set_result()
