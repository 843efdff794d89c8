"""All the deadlines of one `trio.run`, served by one task.

A cancel scope per call would cost more than the call. Here, scheduling a timer is a store in a
dict, and cancelling it is a removal. Nearly all timers are cancelled before the task next wakes;
only the remaining ones are sorted into the heap.
"""

from __future__ import annotations

import contextvars
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable
from math import inf
from typing import Any, Final, Protocol

import trio
from trio.lowlevel import enable_ki_protection

_MAX_TIMERS_PER_STEP: Final = 1000


class TimerHandler(Protocol):
    def _on_timeout(self) -> None:
        """Called at the deadline, on the timer task. Must not raise."""


class TimerCallback:
    """A `TimerHandler` that calls a function."""

    __slots__ = ("_on_timeout",)

    def __init__(self, callback: Callable[[], None]) -> None:
        self._on_timeout = callback


class TimerQueue:
    def __init__(self, clock: trio.abc.Clock) -> None:
        self.now = clock.current_time
        self._unsorted: dict[TimerHandler, float] = {}
        # Entries are [deadline, sequence number, handler], with None for a cancelled handler.
        self._heap: list[list[Any]] = []
        self._sorted: dict[TimerHandler, list[Any]] = {}
        self._sequence_numbers = itertools.count()
        self._next_deadline = inf
        self._sleep_scope = trio.CancelScope()
        self._nurseries: OrderedDict[trio.Nursery, None] = OrderedDict()

    def schedule(self, handler: TimerHandler, deadline: float) -> None:
        """Call `handler` at `deadline`. It must not be scheduled already."""
        self._unsorted[handler] = deadline
        if deadline < self._next_deadline:
            self._next_deadline = self._sleep_scope.deadline = deadline

    def cancel(self, handler: TimerHandler) -> bool:
        """Remove `handler`, and return whether it was scheduled."""
        if self._unsorted.pop(handler, None) is not None:
            return True
        entry = self._sorted.pop(handler, None)
        if entry is None:
            return False
        entry[2] = None
        if len(self._heap) > 2 * len(self._sorted) + 100:
            self._heap = list(self._sorted.values())
            heapq.heapify(self._heap)
        return True

    def get_deadline(self, handler: TimerHandler) -> float:
        """Return the deadline of `handler`, or `math.inf` if it is not scheduled."""
        entry = self._sorted.get(handler)
        return self._unsorted.get(handler, inf) if entry is None else entry[0]

    def _find_earliest_deadline(self) -> float:
        for handler, deadline in self._unsorted.items():
            entry = self._sorted[handler] = [deadline, next(self._sequence_numbers), handler]
            heapq.heappush(self._heap, entry)
        self._unsorted.clear()
        while self._heap and self._heap[0][2] is None:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else inf

    # The task runs in the oldest attached nursery, and moves when that one is detached.

    @property
    def is_running(self) -> bool:
        return bool(self._nurseries)

    def attach(self, nursery: trio.Nursery) -> None:
        self._nurseries[nursery] = None
        if len(self._nurseries) == 1:
            self._start_task()

    def detach(self, nursery: trio.Nursery) -> None:
        was_owner = self._is_owner(nursery)
        del self._nurseries[nursery]
        if not was_owner:
            return
        self._sleep_scope.cancel()
        if self._nurseries:
            self._start_task()
        else:
            self._unsorted.clear()
            self._sorted.clear()
            self._heap.clear()

    def _is_owner(self, nursery: trio.Nursery) -> bool:
        return next(iter(self._nurseries), None) is nursery

    def _start_task(self) -> None:
        nursery = next(iter(self._nurseries))
        # The context is empty because the task belongs to no process.
        contextvars.Context().run(
            lambda: nursery.start_soon(self._run_timers, nursery, name="timers")
        )

    @enable_ki_protection
    async def _run_timers(self, owner_nursery: trio.Nursery) -> None:
        while self._is_owner(owner_nursery):
            now = self.now()
            # Beyond the limit the deadline has passed already, so the sleep is only a checkpoint.
            for _ in range(_MAX_TIMERS_PER_STEP):
                if self._find_earliest_deadline() > now:
                    break
                self._fire_next()
            self._next_deadline = self._find_earliest_deadline()
            self._sleep_scope = trio.CancelScope(deadline=self._next_deadline, shield=True)
            with self._sleep_scope:
                await trio.sleep_forever()

    def _fire_next(self) -> None:
        handler = heapq.heappop(self._heap)[2]
        del self._sorted[handler]
        handler._on_timeout()


class VirtualTimerQueue(TimerQueue):
    """Updates the task's deadline at each `cancel`: a virtual clock would jump to a stale one."""

    def cancel(self, handler: TimerHandler) -> bool:
        was_scheduled = super().cancel(handler)
        if was_scheduled:
            self._next_deadline = self._sleep_scope.deadline = self._find_earliest_deadline()
        return was_scheduled
