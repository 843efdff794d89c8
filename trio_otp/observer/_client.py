"""The client side of the observer socket. It uses blocking I/O and no event loop."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._process.endpoint import Pid
from .._process.null_endpoint import NullEndpoint
from .._snapshot import ProcessInfo, Snapshot
from ._protocol import PROTOCOL_VERSION, Crash, ProcessDetails, TreeSummary, encode_message
from ._sockets import ObserverError

DEFAULT_TIMEOUT = 10.0
_MAX_LINE_LENGTH = 1 << 26
_OBSERVED_ENDPOINT = NullEndpoint("", "a process in the observed application")


@dataclass(frozen=True, slots=True)
class Report:
    """The response to a tree request."""

    tree: Snapshot
    os_pid: int
    clock: float
    crashes: list[Crash]  # the most recent ones, oldest first
    crash_count: int


def fetch_report(path: Path, timeout: float = DEFAULT_TIMEOUT) -> Report:
    summary: TreeSummary
    rows, summary = _send_request(path, {}, timeout)
    for row in rows:
        row[3] = row[3] and Pid(_OBSERVED_ENDPOINT, row[3])
    return Report(
        Snapshot(tuple(map(ProcessInfo._make, rows))),
        summary["os_pid"],
        summary["clock"],
        [Crash(*crash) for crash in summary["crashes"]],
        summary["crash_count"],
    )


def fetch_details(path: Path, pid: int, timeout: float = DEFAULT_TIMEOUT) -> ProcessDetails | None:
    """Return the details of the process numbered `pid`, or `None` if it has exited."""
    details: ProcessDetails | None = _send_request(path, {"pid": pid}, timeout)[1]
    return details


def _send_request(path: Path, request: dict[str, int], timeout: float) -> tuple[list[Any], Any]:
    """Return the decoded JSON of the response: its rows and its `"end"` value."""
    rows: list[Any] = []
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(os.fspath(path))
            # The observer may send an error and close the socket before the request is sent.
            with contextlib.suppress(BrokenPipeError):
                connection.sendall(encode_message({"version": PROTOCOL_VERSION, **request}))
            with connection.makefile("rb") as response:
                while (line := response.readline(_MAX_LINE_LENGTH)).endswith(b"\n"):
                    match json.loads(line):
                        case {"rows": list(new_rows)}:
                            rows += new_rows
                        case {"end": result}:
                            return rows, result
                        case {"error": error}:
                            raise ObserverError(
                                f"the observer at {path} rejected the request: {error}"
                            )
                        case _:
                            raise ValueError(line)
    except TimeoutError:
        raise ObserverError(
            f"request to the observer at {path} timed out after {timeout:g} s: "
            "the application's event loop may be blocked"
        ) from None
    except OSError as error:
        raise ObserverError(
            f"cannot connect to the observer at {path}: {error.strerror or error}"
        ) from None
    except ValueError:
        raise ObserverError(f"the server at {path} is not a trio-otp observer") from None
    raise ObserverError(f"the observer at {path} closed the connection")
