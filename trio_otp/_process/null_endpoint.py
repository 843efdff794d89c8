"""The endpoints of addresses at which no process can be reached."""

from __future__ import annotations

from collections.abc import Hashable

from .._util.formatting import format_id
from .endpoint import ACKED_NOTIFICATION, Endpoint, Envelope, ExitListener, PendingCall
from .errors import NoProcess, ProcessExited
from .reasons import NOCONNECTION, NOPROC
from .runtime import Runtime, current_runtime


def reject_message(endpoint: Endpoint, envelope: Envelope) -> None:
    """Fail or report a message for an `endpoint` that has no process."""
    error = NoProcess(f"no process is running at {endpoint.path}")
    current_runtime().reporter.drop_message(endpoint, envelope, "no_process", error)


class NullEndpoint(Endpoint):
    """An unregistered name, a stopped child, or the pid of a process that has exited."""

    __slots__ = ("_id", "_path_prefix", "recorded_reason")

    def __init__(self, path_prefix: str, id: object, reason: object = NOPROC) -> None:
        self._path_prefix = path_prefix
        self._id = id
        self.recorded_reason = reason

    @property
    def path(self) -> str:
        return self._path_prefix + format_id(self._id)

    def resolve_key(self, key: Hashable) -> Endpoint:
        return NullEndpoint(self.path + "/", key)

    def deliver(self, envelope: Envelope) -> None:
        reject_message(self, envelope)


class UnreachableEndpoint(Endpoint):
    """An address on a node that is down, or that this run has never been connected to."""

    __slots__ = ("node", "remote_path", "runtime", "timers")

    def __init__(self, runtime: Runtime, node: str, remote_path: str) -> None:
        self.runtime = runtime
        self.timers = runtime.timers
        self.node = node
        self.remote_path = remote_path

    @property
    def path(self) -> str:
        return f"{format_id(self.remote_path)}@{format_id(self.node)}"

    def resolve_key(self, key: Hashable) -> Endpoint:
        return UnreachableEndpoint(self.runtime, self.node, f"{self.remote_path}/{format_id(key)}")

    def deliver(self, envelope: Envelope) -> None:
        kind, args, _ = envelope
        if kind == ACKED_NOTIFICATION:
            args[1]._on_dequeued()
        error = ProcessExited(None, NOCONNECTION, begun=False)
        error.args = (f"{self.path} is unreachable, as its node is down: {NOCONNECTION}",)
        self.runtime.reporter.drop_message(self, envelope, "no_process", error, "its node is down")

    def enqueue_or_block(self, envelope: Envelope, caller: PendingCall) -> None:
        caller._fail(NoProcess(f"{self.path} is unreachable, as its node is down"))

    def add_exit_listener(self, listener: ExitListener) -> None:
        listener._on_exit(None, NOCONNECTION)
