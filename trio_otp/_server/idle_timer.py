"""The deadlines of an idle server: its `TIMEOUT` message, hibernation and passivation."""

from __future__ import annotations

from math import inf
from typing import Final

from .._process.process import Process

# A request in progress postpones passivation by at least this, so that the checks do not spin.
_MIN_PASSIVATION_DELAY: Final = 1.0


class IdleTimer:
    """One timer for all three deadlines. It is scheduled while the server is idle."""

    __slots__ = ("_idle_since", "_process", "_timeout_deadline", "is_hibernation_requested")

    def __init__(self, process: Process) -> None:
        self._process = process
        self._idle_since: float | None = None
        self._timeout_deadline: float | None = None
        self.is_hibernation_requested = False  # By `HIBERNATE`.

    @property
    def is_started(self) -> bool:
        return self._idle_since is not None

    def start(self, timeout: float | None) -> None:
        """Begin or continue an idle period. A `timeout` overrides `idle_timeout`."""
        now = self._process.timers.now()
        if self._idle_since is None:
            self._idle_since = now
        if self._timeout_deadline is None:
            settings = self._process.spec._settings
            self._timeout_deadline = now + (settings.idle_timeout if timeout is None else timeout)

    def stop(self, is_activity: bool) -> None:
        """End the idle period. `TIMEOUT` is not activity, and delays no other deadline."""
        self._process.timers.cancel(self)
        self._timeout_deadline = None
        if is_activity:
            self._idle_since = None

    def is_timeout_due(self) -> bool:
        deadline = self._timeout_deadline
        return deadline is not None and self._process.timers.now() >= deadline

    def is_hibernation_due(self) -> bool:
        deadline = self._get_deadline(self._process.spec._settings.hibernate_after)
        return self.is_hibernation_requested or self._process.timers.now() >= deadline

    def _get_deadline(self, idle_seconds: float) -> float:
        return inf if self._idle_since is None else self._idle_since + idle_seconds

    def schedule(self, include_hibernation: bool) -> bool:
        """Schedule the earliest deadline, and return whether there is one."""
        timers, settings = self._process.timers, self._process.spec._settings
        deadline = min(
            inf if self._timeout_deadline is None else self._timeout_deadline,
            self._get_deadline(settings.passivate_after),
            self._get_deadline(settings.hibernate_after) if include_hibernation else inf,
        )
        timers.cancel(self)
        if deadline != inf:
            timers.schedule(self, deadline)
        return deadline != inf

    def _on_timeout(self) -> None:
        process = self._process
        now = process.timers.now()
        is_due = now >= self._get_deadline(process.spec._settings.passivate_after)
        if is_due and not process.queue_length and not process.is_stopping:
            if not process.has_pending_work():
                process.owner.on_idle(process)
                return
            passivate_after = process.spec._settings.passivate_after
            self._idle_since = now + max(0, _MIN_PASSIVATION_DELAY - passivate_after)
        process.wake()
