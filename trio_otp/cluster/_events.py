"""The errors, messages and events that only a cluster has."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Literal

from .._process.errors import OtpError
from .._process.events import Event
from .._util.formatting import escape_control_chars


class JoinFailed(OtpError):
    """The broker is unusable, the node's name is taken, or a `Global` name predates the join."""


class RemoteError(OtpError):
    """Represents an exception from another node whose class is not known here.

    Attributes:
        type_name: The name of its class.
        message: Its `str`.
    """

    begun = True

    def __init__(self, type_name: str, message: str) -> None:
        super().__init__(f"{escape_control_chars(type_name)}: {escape_control_chars(message)}")
        self.type_name = type_name
        self.message = message


@dataclass(frozen=True, slots=True)
class NodeUp:
    """The message that `monitor_nodes` sends when another node can be reached."""

    node: str


@dataclass(frozen=True, slots=True)
class NodeDown:
    """The message that `monitor_nodes` sends after the last message from a node."""

    node: str


EventKind = Literal[
    "joined", "disconnected", "node_up", "node_down", "waiting", "refused", "misconfigured"
]


@dataclass(frozen=True, slots=True)
class ClusterEvent(Event):
    """A change in this node's connection to its cluster. `path` is the node's name.

    Attributes:
        kind: `"joined"`, `"disconnected"`, `"node_up"`, `"node_down"`, `"waiting"` for a name
            that is not available yet, `"refused"` for a frame or a message that was rejected or
            could not be sent, or `"misconfigured"` for a broker that can evict keys.
        detail: A description, with the cause.
    """

    kind: EventKind
    detail: str

    @property
    def level(self) -> int:
        return logging.INFO if self.kind in ("joined", "node_up") else logging.WARNING

    def __str__(self) -> str:
        return f"node {self.path} {self.detail}"


@dataclass(frozen=True, slots=True)
class NodeLeftEvent(ClusterEvent):
    """A node-down after an orderly leave, which is not a warning."""

    @property
    def level(self) -> int:
        return logging.INFO
