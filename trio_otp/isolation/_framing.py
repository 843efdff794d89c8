"""Batches of messages on a stream socket, each preceded by its length.

The socket is in blocking mode, and each operation that must not block says so with a flag.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
from typing import Final

import trio
from trio.lowlevel import enable_ki_protection

from .._remote.outbox import FULL_BATCH_BYTES, Outbox
from .._remote.peer import Peer
from .._remote.protocol import EMPTY_BATCH, Message, decode_batch

_HEADER: Final = struct.Struct(">Q")
_HEADER_SIZE: Final = _HEADER.size
_unpack_header: Final = _HEADER.unpack_from
_pack_single_header: Final = struct.Struct(">QB").pack
_ARRAY_OF_ONE: Final = 0x91  # In msgpack.
_READ_BYTES: Final = 256 << 10
_MAX_MESSAGE_BYTES: Final = 2 << 30
_OUTBOX_BYTES: Final = 8 << 20
# The program may have restored the default action of SIGPIPE.
_SEND_FLAGS: Final = socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0)


def make_frame(payload: bytes) -> bytes:
    return _HEADER.pack(len(payload)) + payload


_EMPTY_FRAME: Final = make_frame(EMPTY_BATCH)


def receive_frame(connection: socket.socket) -> bytes:
    """Block until one frame has arrived, and read nothing beyond it."""

    def receive_exactly(length: int) -> bytes:
        chunks = []
        while length:
            if not (chunk := connection.recv(length, socket.MSG_WAITALL)):
                raise EOFError
            chunks.append(chunk)
            length -= len(chunk)
        return b"".join(chunks)

    return receive_exactly(*_HEADER.unpack(receive_exactly(_HEADER.size)))


class FrameReader:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()
        self._chunk = memoryview(bytearray(_READ_BYTES))

    def read_messages(self) -> list[Message]:
        """Read once, and return the messages of each frame that is now complete.

        Raises:
            BlockingIOError: There is nothing to read.
            EOFError: The other end is closed.
        """
        try:
            length = self._connection.recv_into(self._chunk, 0, socket.MSG_DONTWAIT)
        except ConnectionError:
            length = 0
        if not length:
            raise EOFError
        if not self._buffer:  # The usual case needs no copy.
            messages, offset = _decode_frames(self._chunk, length)
            if offset < length:
                self._buffer += self._chunk[offset:length]
            return messages
        self._buffer += self._chunk[:length]
        with memoryview(self._buffer) as view:
            messages, offset = _decode_frames(view, len(view))
        del self._buffer[:offset]
        return messages


def _decode_frames(view: memoryview, size: int) -> tuple[list[Message], int]:
    """Return the messages of the complete frames in `view[:size]`, and the offset of the rest."""
    messages: list[Message] = []
    offset = 0
    while (start := offset + _HEADER_SIZE) <= size:
        if (end := start + _unpack_header(view, offset)[0]) > size:
            break
        messages += decode_batch(view[start:end])
        offset = end
    return messages, offset


class BlockingOutbox(Outbox):
    """The child's outbox, which any thread may use. It writes each message at once.

    A buffered reply or log record would be lost if the next line of user code never returned.
    Blocking is safe because the parent always reads, and never blocks on the child.
    """

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(_OUTBOX_BYTES, _MAX_MESSAGE_BYTES, lambda: None)
        self._connection = connection
        self._lock = threading.RLock()  # A finalizer may log.

    def append(self, data: bytes) -> None:
        frame = _pack_single_header(len(data) + 1, _ARRAY_OF_ONE) + data if data else _EMPTY_FRAME
        with self._lock:
            try:  # noqa: SIM105 (`suppress` would cost 4% of a call.)
                self._connection.sendall(frame)
            except ConnectionError:
                pass  # The parent is gone, and the reader is about to exit.

    def wake_reader(self) -> None:
        self.append(b"")


class NonBlockingOutbox(Outbox):
    """The parent's outbox. The messages of one scheduler turn share a write."""

    def __init__(self) -> None:
        self._data_ready = trio.lowlevel.ParkingLot()
        super().__init__(_OUTBOX_BYTES, _MAX_MESSAGE_BYTES, self._data_ready.unpark_all)
        self._unwritten: bytes | memoryview = b""
        self._connection: socket.socket | None = None
        # Set for a call that nothing is likely to follow. It saves that call a scheduler turn.
        self.is_next_urgent = False

    def append(self, data: bytes) -> None:
        if self.is_next_urgent:
            self.is_next_urgent = False
            # A parked writer has nothing left to write.
            if self._data_ready and self._connection and len(data) < FULL_BATCH_BYTES:
                self._unwritten = _pack_single_header(len(data) + 1, _ARRAY_OF_ONE) + data
                try:
                    if not self._write_some(self._connection):
                        self._data_ready.unpark_all()
                except ConnectionError:
                    self._unwritten = b""  # The child has exited.
                return
        Outbox.append(self, data)

    @enable_ki_protection
    async def run_writer(self, connection: socket.socket, first_frame: bytes, peer: Peer) -> None:
        """Write `first_frame` and then each batch, until cancelled or the other end is closed."""
        self._connection, self._unwritten = connection, first_frame
        with contextlib.suppress(ConnectionError, trio.ClosedResourceError):
            while True:
                if self._unwritten:
                    if not self._write_some(connection):
                        await trio.lowlevel.wait_writable(connection)
                elif self.is_empty:
                    await self._data_ready.park()
                else:
                    self.finish_batch()
                    self._unwritten = make_frame(self.batches[0])
                    peer.on_batch_written()

    def _write_some(self, connection: socket.socket) -> bool:
        """Return whether the frame is complete."""
        try:
            length = connection.send(self._unwritten, _SEND_FLAGS)
        except BlockingIOError:
            return False
        is_complete = length == len(self._unwritten)
        self._unwritten = b"" if is_complete else memoryview(self._unwritten)[length:]
        return is_complete
