"""Deciding when a busy server yields to other tasks."""

from __future__ import annotations

from collections.abc import Callable

import trio

from .._process.process import Process

# A call to another server takes two or three scheduler steps, and each may include one slice.
_SLICE_SECONDS = 0.0005
# Reading the clock is a large part of the cost of a fast message, so those are timed in groups.
_FAST_MESSAGE_SECONDS = 0.00004
_MAX_CHECK_INTERVAL = 16


class TimeSlice:
    """Exists from the first message of a backlog until the server is idle again."""

    __slots__ = ("_check_interval", "_last_check_time", "_perf_counter", "_start_time")

    def __init__(self, perf_counter: Callable[[], float]) -> None:
        self._perf_counter = perf_counter
        self._start_time = self._last_check_time = perf_counter()
        self._check_interval = 0

    async def yield_if_expired(self, process: Process) -> int:
        """Return how many messages may be handled before the next call."""
        now = self._perf_counter()
        if now - self._last_check_time > _FAST_MESSAGE_SECONDS:
            self._check_interval = 0
        elif self._check_interval < _MAX_CHECK_INTERVAL:
            self._check_interval += 1
        if now - self._start_time > _SLICE_SECONDS:
            process.enter_scope()
            await trio.lowlevel.checkpoint()
            self._start_time = now = self._perf_counter()
        self._last_check_time = now
        return self._check_interval
