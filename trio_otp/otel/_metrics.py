"""The metrics. No attribute holds a key or a child's id, so the number of series is bounded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Final

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from .._process import propagation
from .._process.endpoint import Pid
from .._process.events import Event, MessagesDropped, SupervisorDecided
from .._process.process import Process
from .._process.spec import get_server_class
from .._process.states import EXITED
from .._supervisor.pool import PoolProcess

SERVER_ATTRIBUTE: Final = "trio_otp.server"
# The SDK's default buckets are for milliseconds, and most handlers take microseconds.
_DURATION_BUCKETS: Final = (1e-5, 1e-4, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5, 10)


class ServerEntry:
    """Removes itself from `entries` when `server` exits."""

    __slots__ = ("_entries", "_server", "path")

    def __init__(self, server: Process, entries: dict[Process, ServerEntry]) -> None:
        self._server, self._entries = server, entries
        self.path = server.path  # Formatting it is an eighth of what this package adds to a span.

    def _on_exit(self, pid: Pid | None, reason: object) -> None:
        self._entries.pop(self._server, None)


class Metrics:
    def __init__(self, meter: Meter) -> None:
        self.servers: dict[Process, ServerEntry] = {}  # Those that have been sent a message.
        self.handler_duration = meter.create_histogram(
            "trio_otp.handler.duration",
            "s",
            "The time for which a handler ran, including its waits.",
            explicit_bucket_boundaries_advisory=_DURATION_BUCKETS,
        )
        self._restart_count = meter.create_counter(
            "trio_otp.supervisor.restarts", "{restart}", "Exits that led to a restart."
        )
        self._drop_count = meter.create_counter(
            "trio_otp.messages.dropped", "{message}", "Messages that were not handled."
        )
        meter.create_observable_up_down_counter(
            "trio_otp.mailbox.length",
            [_observe_mailbox_lengths],
            "{message}",
            "The queued messages of all the servers of a class.",
        )

    def record_event(self, event: Event) -> None:
        if isinstance(event, MessagesDropped):
            self._drop_count.add(event.count, {"trio_otp.cause": event.cause})
        elif isinstance(event, SupervisorDecided) and event.action == "restart":
            self._restart_count.add(1, {"trio_otp.supervisor": event.supervisor})

    def add_server(self, server: Process) -> None:
        if server.status is not EXITED:
            entry = self.servers[server] = ServerEntry(server, self.servers)
            server.add_exit_listener(entry)

    def remove_server(self, server: Process) -> None:
        if (entry := self.servers.pop(server, None)) is not None:
            server.remove_exit_listener(entry)


def _observe_mailbox_lengths(options: CallbackOptions) -> Iterable[Observation]:
    # A meter keeps the first callback of an instrument forever, so this one is not a method.
    metrics: Metrics | None = getattr(propagation.tracer, "metrics", None)
    lengths: Counter[str] = Counter()
    # A copy, because this runs on the exporter's thread.
    for server in () if metrics is None else metrics.servers.copy():
        parent = server.parent
        if parent is not None and isinstance(parent._endpoint, PoolProcess):
            continue  # Its requests wait in the pool's mailbox.
        lengths[get_server_class(server.spec).__name__] += server.queue_length
    return [Observation(length, {SERVER_ATTRIBUTE: name}) for name, length in lengths.items()]
