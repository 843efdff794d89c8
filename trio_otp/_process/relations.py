"""What must be notified or released when a process exits. Allocated on first use."""

from __future__ import annotations

from collections.abc import Callable

import trio

from .endpoint import ExitListener, PendingCall, Pid


class Relations:
    """The dicts are ordered sets."""

    __slots__ = ("deferred_calls", "exit_callbacks", "exit_listeners", "links")

    def __init__(self) -> None:
        self.links: dict[Pid, None] = {}
        self.exit_listeners: dict[ExitListener, None] = {}
        # They release what the process holds on others, such as its monitors.
        self.exit_callbacks: dict[Callable[[], object], None] = {}
        # Calls that have begun and await a reply, each with its `cancel_with_caller` scope.
        self.deferred_calls: dict[PendingCall, trio.CancelScope | None] = {}

    def is_empty(self) -> bool:
        return not (self.links or self.exit_listeners or self.exit_callbacks or self.deferred_calls)

    def notify_exit(self, pid: Pid, reason: object) -> None:
        for callback in list(self.exit_callbacks):
            callback()
        # Listeners first: registries are among them, and must be updated before any exit signal.
        for listener in list(self.exit_listeners):
            listener._on_exit(pid, reason)
        for other in list(self.links):
            other._endpoint.on_link_exit(pid, reason)
