"""Monitors, and the message that reports the exit of a monitored process."""

from __future__ import annotations

from dataclasses import dataclass

from .endpoint import ACKED_NOTIFICATION, Endpoint, Pid
from .process import Process


@dataclass(frozen=True, slots=True)
class Down:
    """A monitored process has exited.

    Attributes:
        monitor: The return value of `monitor`.
        pid: The process, or `None` if the monitored name was not registered.
        reason: Its exit reason, or `NOPROC` if it had exited before the monitor was created.
    """

    monitor: Monitor
    pid: Pid | None
    reason: object


class Monitor:
    """One process's monitor of one instance of another. Returned by `monitor`."""

    __slots__ = ("_endpoint", "_is_queued", "_owner", "_pid")

    def __init__(self, owner: Process, endpoint: Endpoint, pid: Pid | None) -> None:
        self._owner: Process | None = owner
        self._endpoint: Endpoint | None = endpoint
        self._pid = pid
        self._is_queued = False  # Whether its `Down` is in the owner's mailbox.
        owner.get_relations().exit_callbacks[self._cancel] = None
        endpoint.add_exit_listener(self)

    def __repr__(self) -> str:
        return f"<Monitor of {self._pid}>"

    def _on_exit(self, pid: Pid | None, reason: object) -> None:
        owner = self._owner
        self._cancel()
        if owner is not None:
            self._is_queued = True
            owner.deliver((ACKED_NOTIFICATION, (Down(self, pid or self._pid, reason), self), None))

    def _on_dequeued(self) -> None:
        self._is_queued = False

    def _cancel(self) -> bool:
        owner, endpoint = self._owner, self._endpoint
        if owner is None or endpoint is None:
            return False
        self._owner = self._endpoint = None
        if owner.relations is not None:
            owner.relations.exit_callbacks.pop(self._cancel, None)
        endpoint.remove_exit_listener(self)
        return True
