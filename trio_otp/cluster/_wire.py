"""Version 2 of the wire format.

A frame is a header (the version, the sender's incarnation, and a sequence number for the pair of
nodes) followed by a batch of the messages in `trio_otp._remote.protocol`.
"""

from __future__ import annotations

import struct
from typing import Final

from .._remote.outbox import FULL_BATCH_BYTES
from .._remote.protocol import Message, ProtocolError, decode_batch

VERSION: Final = 2
INCARNATION_LENGTH: Final = 24
MAX_MESSAGE_BYTES: Final = 8 << 20
# By how much a frame can exceed its largest message.
MAX_FRAME_OVERHEAD: Final = 2 * FULL_BATCH_BYTES
_HEADER: Final = struct.Struct(f">B{INCARNATION_LENGTH}sQ")


def encode_frame(sender: str, sequence_number: int, batch: bytes) -> bytes:
    return _HEADER.pack(VERSION, sender.encode(), sequence_number) + batch


def decode_frame(frame: bytes) -> tuple[str, int, list[Message]]:
    """Return the sender's incarnation, the sequence number and the messages."""
    if len(frame) > MAX_MESSAGE_BYTES + MAX_FRAME_OVERHEAD:
        raise ProtocolError(f"it is oversized, at {len(frame):,} bytes")
    if frame and frame[0] != VERSION:
        raise ProtocolError(f"it has the unknown version {frame[0]}")
    if len(frame) < _HEADER.size:
        raise ProtocolError("it is malformed: the header is truncated")
    _, sender, sequence_number = _HEADER.unpack_from(frame)
    messages = decode_batch(memoryview(frame)[_HEADER.size :])
    return sender.decode("latin-1"), sequence_number, messages
