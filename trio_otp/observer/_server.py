"""The application side of the observer socket.

Nothing is pushed to or queued for a client, so a slow client blocks only its own task. The tree is
read in batches, between which the application runs, and a rate limiter delays each request to
bound the observer's share of CPU time.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import trio

from .._process.events import Event, ProcessEnded
from .._process.runtime import current_runtime
from .._snapshot import (
    ProcessInfo,
    ProcessProxy,
    describe_node,
    get_pid_number,
    get_root_nodes,
    walk_tree,
)
from .._util.formatting import escape_control_chars, safe_repr
from ..events import subscribe
from ._details import inspect_process
from ._protocol import PROTOCOL_VERSION, Crash, ProcessDetails, TreeSummary, encode_message
from ._sockets import open_listener

_MAX_CLIENTS = 16
_MAX_REQUEST_LENGTH = 1024
_REQUEST_TIMEOUT = 5.0
_RESPONSE_TIMEOUT = 60.0
_MAX_RECENT_CRASHES = 50
_ROW_BATCH_SIZE = 200
_SEARCH_BATCH_SIZE = 2000
# The fraction of the application's time that each kind of request may use.
_TREE_CPU_FRACTION = 0.08
_PROCESS_CPU_FRACTION = 0.02
# A batch that appears to cost more has been charged for a garbage collection or another task.
_MAX_DELAY_PER_BATCH = 1.0


@contextlib.asynccontextmanager
async def open_observer(
    path: str | os.PathLike[str] | None = None, *, show_state: bool = False
) -> AsyncIterator[Path]:
    """Serve a read-only view of this `trio.run` on a Unix socket, and yield the socket's path.

    Only this user can open the socket, and it is removed when the block exits. Open it outside
    the tree, so that it covers startup and shutdown. No client can make the block raise.

    Args:
        path: The socket's path. The default is in a directory that `tree` and `top` search. A stale
            socket at the path is replaced.
        show_state: Let clients see a server's fields, or what its `format_status` returns.
            Otherwise they see only the fields' names and types.

    Raises:
        ObserverError: It cannot listen at `path`.
    """
    observer = _Observer(show_state)
    with open_listener(path) as (listener, socket_path), subscribe(observer.record_crash):
        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.serve_listeners, observer.serve_client, listeners)
                yield socket_path
                nursery.cancel_scope.cancel()
            return
        except BaseExceptionGroup as group:
            if len(group.exceptions) > 1:
                raise
            error = group.exceptions[0]
    raise error  # Outside the `except`, so that the group does not become its context.


class _RequestError(Exception):
    """Its message is sent to the client as the error."""


class _CpuRateLimiter:
    """Limits one kind of request, across all clients, to a fraction of the elapsed time."""

    def __init__(self, cpu_fraction: float) -> None:
        self._cpu_fraction = cpu_fraction
        self._next_allowed_time = trio.current_time()

    async def wait(self, stream: trio.SocketStream) -> None:
        allowed_time = self._next_allowed_time
        while allowed_time > trio.current_time() + 1:
            await trio.sleep(1)
            await _send_message(stream, {"rows": []})  # Prevents a timeout in the client.
        await trio.sleep_until(allowed_time)

    @contextlib.contextmanager
    def measure_cpu_time(self) -> Iterator[None]:
        # CPU time, not wall time: load from other programs must not add to the delay.
        start_time = time.thread_time()
        yield
        delay = min((time.thread_time() - start_time) / self._cpu_fraction, _MAX_DELAY_PER_BATCH)
        self._next_allowed_time = max(self._next_allowed_time, trio.current_time()) + delay


class _Observer:
    def __init__(self, show_state: bool) -> None:
        self._show_state = show_state
        self._client_count = 0
        self._tree_limiter = _CpuRateLimiter(_TREE_CPU_FRACTION)
        self._process_limiter = _CpuRateLimiter(_PROCESS_CPU_FRACTION)
        self._crash_count = 0
        self._crashes: deque[Crash] = deque(maxlen=_MAX_RECENT_CRASHES)

    def record_crash(self, event: Event) -> None:
        if isinstance(event, ProcessEnded) and event.crashed:
            self._crash_count += 1
            crash = Crash(time.time(), event.path, safe_repr(event.reason), _format_origin(event))
            self._crashes.append(crash)

    async def serve_client(self, stream: trio.SocketStream) -> None:
        self._client_count += 1
        try:
            with trio.move_on_after(_RESPONSE_TIMEOUT):
                await _send_message(stream, await self._handle_request(stream))
        except trio.BrokenResourceError:
            pass  # The client has disconnected.
        finally:
            self._client_count -= 1

    async def _handle_request(self, stream: trio.SocketStream) -> dict[str, object]:
        """Send all lines of the response but the last, and return that one."""
        try:
            if self._client_count > _MAX_CLIENTS:
                raise _RequestError(f"the limit of {_MAX_CLIENTS} concurrent requests is reached")
            pid = await _read_request(stream)
            if pid is None:
                return {"end": await self._send_tree(stream)}
            return {"end": await self._find_details(stream, pid)}
        except _RequestError as error:
            return {"error": str(error)}
        except trio.BrokenResourceError:
            raise
        except Exception as error:
            # Describing a process runs user code, such as a `__getattribute__`.
            current_runtime().reporter.log_callback_error("the observer", error)
            return {"error": f"it raised {type(error).__name__}: see the application's log"}

    async def _send_tree(self, stream: trio.SocketStream) -> TreeSummary:
        await self._tree_limiter.wait(stream)
        start_time = trio.current_time()
        entries = walk_tree(get_root_nodes())
        while True:
            with self._tree_limiter.measure_cpu_time():
                now = trio.current_time()
                infos = [
                    describe_node(*entry, now)
                    for entry in itertools.islice(entries, _ROW_BATCH_SIZE)
                ]
                line = encode_message(
                    {"rows": [(*info[:3], get_pid_number(info), *info[4:]) for info in infos]}
                )
            if not infos:
                break
            await stream.send_all(line)
        return {
            "os_pid": os.getpid(),
            "clock": start_time,
            "crashes": list(self._crashes),
            "crash_count": self._crash_count,
        }

    async def _find_details(self, stream: trio.SocketStream, number: int) -> ProcessDetails | None:
        await self._process_limiter.wait(stream)
        entries = walk_tree(get_root_nodes())
        proxy = None  # The entries of a proxy's descendants follow its own.
        while True:
            found = None
            with self._process_limiter.measure_cpu_time():
                batch = list(itertools.islice(entries, _SEARCH_BATCH_SIZE))
                for node, process, _ in batch:
                    if isinstance(process, ProcessProxy):
                        proxy = process
                    if process is not None and process.pid._number == number:
                        found = process
                    elif isinstance(node, ProcessInfo) and get_pid_number(node) == number:
                        found = found or proxy
            if found is not None:
                with self._process_limiter.measure_cpu_time():
                    return await inspect_process(found, self._show_state, number)
            if not batch:
                return None
            await trio.lowlevel.checkpoint()


def _format_origin(event: Event) -> str:
    """Format the file and line that raised the event's exception."""
    frames = [] if event.error is None else list(traceback.walk_tb(event.error.__traceback__))
    if not frames:
        return ""
    frame, line = frames[-1]
    return escape_control_chars(f"{os.path.basename(frame.f_code.co_filename)}:{line}")


async def _read_request(stream: trio.SocketStream) -> int | None:
    """Return the requested pid number, or `None` for a tree request."""
    line = b""
    with trio.move_on_after(_REQUEST_TIMEOUT):
        while not line.endswith(b"\n") and len(line) < _MAX_REQUEST_LENGTH:
            if not (chunk := await stream.receive_some(_MAX_REQUEST_LENGTH - len(line))):
                break
            line += chunk
    try:
        request = json.loads(line)
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict) or not isinstance(pid := request.get("pid"), int | None):
        raise _RequestError("the request is malformed")
    if request.get("version") != PROTOCOL_VERSION:
        raise _RequestError(
            "the protocol versions differ: use the application's own trio-otp command"
        )
    return pid


async def _send_message(stream: trio.SocketStream, message: dict[str, object]) -> None:
    await stream.send_all(encode_message(message))
