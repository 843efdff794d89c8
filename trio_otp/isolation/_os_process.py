"""The parent's handle on one child interpreter: its descriptors, its I/O tasks and its signals.

There are two socket pairs. One carries the messages. The side channel carries the answers to name
queries to the child, and `faulthandler`'s output to the parent.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from typing import Final

import trio
from trio.lowlevel import enable_ki_protection

from .._subprocess import open_subprocess, signal_group
from .._util.formatting import escape_control_chars
from ._connection import Connection
from ._framing import FrameReader, NonBlockingOutbox
from ._launch import build_command
from ._progress import Progress, create_progress_file

DUMP_STACK_SIGNAL: Final = signal.SIGVTALRM  # Hardly any program uses it.
_MAX_STACK_BYTES: Final = 64 << 10


class OSProcess:
    """`on_read` is called after each read from the child has been dispatched."""

    def __init__(self, on_read: Callable[[], None]) -> None:
        self.outbox = NonBlockingOutbox()
        self.progress = Progress()
        self.pid: int | None = None
        self.final_stack = ""
        self._on_read = on_read
        self._process: trio.Process | None = None
        self._side_channel: socket.socket | None = None
        self._is_killed = self._has_exited = False

    @enable_ki_protection
    async def run(self, connection: Connection, first_frame: bytes) -> int:
        """Return its `returncode`, once its group is gone and all that it sent is dispatched."""
        async with contextlib.AsyncExitStack() as stack:
            with contextlib.ExitStack() as child_ends:
                messages, child_messages = socket.socketpair()
                stack.enter_context(messages)
                child_ends.enter_context(child_messages)
                side_channel, child_side_channel = socket.socketpair()
                stack.enter_context(side_channel)
                child_ends.enter_context(child_side_channel)
                for end in (messages, child_messages, side_channel, child_side_channel):
                    end.setblocking(True)  # `socket.setdefaulttimeout` may have been called.
                child_ends.callback(os.close, progress_file := create_progress_file())
                self.progress = Progress(progress_file)
                stack.callback(self.progress.detach)
                descriptors = (child_messages.fileno(), child_side_channel.fileno(), progress_file)
                process = await stack.enter_async_context(
                    open_subprocess(
                        build_command(descriptors), stdin=subprocess.DEVNULL, pass_fds=descriptors
                    )
                )
            self.pid, self._process, self._side_channel = process.pid, process, side_channel
            if self._is_killed:
                self.kill()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read_messages, messages, connection)
                async with trio.open_nursery() as writers:
                    writers.start_soon(
                        self.outbox.run_writer, messages, first_frame, connection.peer
                    )
                    returncode = await process.wait()
                    self.kill()  # The rest of its group may hold the sockets, and write to them.
                    self._process, self._has_exited = None, True
                    writers.cancel_scope.cancel()
                trio.lowlevel.notify_closing(messages)  # Cancelling the reader could lose a batch.
            self.final_stack = _read_stack(side_channel)
            self._side_channel = None
        return returncode

    @enable_ki_protection
    async def _read_messages(self, messages: socket.socket, connection: Connection) -> None:
        reader, dispatcher = FrameReader(messages), connection.dispatcher
        while True:
            if not self._has_exited:
                try:  # noqa: SIM105 (`suppress` is slow.)
                    await trio.lowlevel.wait_readable(messages)
                except trio.ClosedResourceError:
                    pass
            try:
                batch = reader.read_messages()
            except BlockingIOError:
                if self._has_exited:
                    return
                continue
            except EOFError:
                return
            await dispatcher.dispatch_batch(batch)
            del batch
            self._on_read()

    def kill(self) -> None:
        self._is_killed = True
        if self._process is not None:
            signal_group(self._process, signal.SIGKILL)

    def read_scheduler_state(self) -> tuple[bool, float]:
        """Return whether the main thread is sleeping, and the CPU seconds that it has used.

        It counts as sleeping unless /proc shows that it is runnable or stopped.
        """
        if self._process is not None:
            with (
                contextlib.suppress(OSError, IndexError),
                open(f"/proc/{self._process.pid}/stat", "rb", buffering=0) as stat,
                open(f"/proc/{self._process.pid}/schedstat", "rb", buffering=0) as schedstat,
            ):
                state = stat.read().rpartition(b")")[2].split()[0]
                nanoseconds = int(schedstat.read().split()[0])
                return state not in b"RTt" or not nanoseconds, nanoseconds / 1e9
        return True, 0.0

    def answer_query(self, frame: bytes) -> None:
        # The child is waiting for this, so the write cannot block for long.
        if self._side_channel is not None and not self._is_killed:
            with contextlib.suppress(ConnectionError):
                self._side_channel.sendall(frame)

    def kill_with_stack(self) -> None:
        """Make it write `final_stack` and exit, even if it holds the GIL. `kill` must follow."""
        if self._process is not None:
            self._process.send_signal(DUMP_STACK_SIGNAL)


def _read_stack(side_channel: socket.socket) -> str:
    try:
        data = side_channel.recv(_MAX_STACK_BYTES, socket.MSG_DONTWAIT)
    except (BlockingIOError, ConnectionError):
        return ""
    lines = filter(None, data.decode(errors="replace").splitlines())
    return "\n".join(f"  {escape_control_chars(line)}" for line in lines)
