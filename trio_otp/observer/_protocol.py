"""The messages between a client (`tree`, `top`) and the observer in the application.

A client connects and sends one line of JSON: `{"version": 1}` for the tree, with a `"pid"` added
for one process's details. The response is any number of `{"rows": [...]}` lines, then one line with
either `"end"` or `"error"`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Final, NamedTuple, TypedDict

PROTOCOL_VERSION: Final = 2


class Crash(NamedTuple):
    """A crash as text. An exception would keep its frames, and so the server's state, alive."""

    time: float
    path: str
    reason: str
    origin: str  # the file and line that raised


class TreeSummary(TypedDict):
    """The `"end"` value of a tree response."""

    os_pid: int
    clock: float
    crashes: list[Crash]
    crash_count: int


class ProcessDetails(TypedDict):
    """The `"end"` value of a process response: lines of text for each section."""

    about: list[str]
    stack: list[str]
    state: list[str]


def encode_message(message: Mapping[str, object]) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"
