"""Deciding when to kill a child that has passed a deadline.

Wall time cannot tell a blocked child from one that the OS has not scheduled, and the second would
lose its cleanup. So a grace period counts only the time in which the child could run.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Final

from .._util.timer_queue import TimerQueue
from ._os_process import OSProcess
from ._progress import PROBE_COUNT

_POLLS_PER_GRACE_PERIOD: Final = 8
_MAX_UNSCHEDULED_SECONDS: Final = 5.0  # A child that has received SIGSTOP may never run again.


class Watchdog:
    """Calls `on_expired` once the child is overdue, and has used `grace_seconds` without progress.

    Args:
        get_remaining_seconds: Returns the time until the deadline, which may move.
        send_probe: Asks the child's event loop to increment `PROBE_COUNT`, which is progress.
        lead_seconds: How long before the deadline to begin probing. A busy loop that shares its
            core has then used its grace period by the time that the period ends in wall time.
    """

    def __init__(
        self,
        timers: TimerQueue,
        os_process: OSProcess,
        get_remaining_seconds: Callable[[], float],
        grace_seconds: float,
        on_expired: Callable[[], None],
        send_probe: Callable[[], None] = lambda: None,
        lead_seconds: float = 0,
    ) -> None:
        self.grace_seconds = grace_seconds
        self._timers = timers
        self._os_process = os_process
        self._get_remaining_seconds = get_remaining_seconds
        self._on_expired = on_expired
        self._send_probe = send_probe
        self._lead_seconds = lead_seconds
        self._probe_count: float | None = None  # `None` until the first probe for a deadline.
        self._probe_time = self._poll_time = self._cpu_seconds = self._used_seconds = 0.0
        self._schedule_poll(get_remaining_seconds() - lead_seconds)

    def cancel(self) -> None:
        self._timers.cancel(self)

    def _schedule_poll(self, delay: float) -> None:
        if delay != inf:
            self._timers.schedule(self, self._timers.now() + delay)

    def _on_timeout(self) -> None:
        remaining_seconds = self._get_remaining_seconds()
        if remaining_seconds > self._lead_seconds:
            self._probe_count = None
            self._schedule_poll(remaining_seconds - self._lead_seconds)
            return
        now, interval = self._timers.now(), self.grace_seconds / _POLLS_PER_GRACE_PERIOD
        is_sleeping, cpu_seconds = self._os_process.read_scheduler_state()
        probe_count = self._os_process.progress.numbers[PROBE_COUNT]
        if probe_count != self._probe_count:
            self._probe_count, self._probe_time, self._used_seconds = probe_count, now, 0.0
            self._send_probe()
        else:
            # After a late poll, the child may be waiting for this process to write or to read.
            elapsed = now - self._poll_time if is_sleeping else cpu_seconds - self._cpu_seconds
            self._used_seconds += min(elapsed, 2 * interval)
        self._poll_time, self._cpu_seconds = now, cpu_seconds
        unscheduled_seconds = now - self._probe_time - self._used_seconds
        is_unresponsive = self._used_seconds >= self.grace_seconds or (
            not is_sleeping and unscheduled_seconds >= _MAX_UNSCHEDULED_SECONDS
        )
        if is_unresponsive and -remaining_seconds >= self.grace_seconds:
            self._on_expired()
        else:
            self._schedule_poll(interval)
