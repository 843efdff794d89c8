"""The messages that two runtimes exchange, and their msgpack encoding.

Fields typed `Packed` hold application values in the form that a `ValueCodec` gives them. Decoding
here builds only these structs and plain data.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Annotated, Final, Protocol, TypeAlias

import msgspec

from .._util.formatting import safe_repr

_ARRAY_HEADER: Final = struct.Struct(">BI")
_ARRAY_32: Final = 0xDD

# A pid's number, the negative number of an unnamed child's ref, a local name, `(global_key,)`, or
# for a keyed server the msgpack encodings of its supervisor's target and of its packed key.
Target: TypeAlias = (
    int | str | Annotated[tuple[bytes, ...], msgspec.Meta(min_length=1, max_length=2)]
)
# A process of the sending runtime: its number and its path.
ExportedPid: TypeAlias = tuple[Annotated[int, msgspec.Meta(ge=0)], str]
# Anything that msgpack can encode.
Packed: TypeAlias = object


class ProtocolError(ValueError):
    """Received data is malformed, not permitted, or incompatible with this runtime's code."""


class ValueCodec(Protocol):
    """Converts application values. It uses `Identities` for the pids, refs and callers in them."""

    def pack_all(self, values: Sequence[object]) -> Sequence[Packed]:
        """Raise if a value is not serializable."""

    def pack(self, value: object) -> Packed:
        """Raise if `value` is not serializable."""

    def pack_lenient(self, value: object) -> Packed:
        """Replace each part that is not serializable by its `repr`."""

    def pack_or_repr(self, value: object) -> Packed:
        """For a value that must be delivered, such as an exit reason. Never raises."""

    def unpack_all(self, items: Sequence[Packed]) -> tuple[object, ...]:
        """Raise `ProtocolError`, and nothing else, if an item cannot be deserialized."""

    def unpack(self, item: Packed) -> object:
        """Raise `ProtocolError`, and nothing else, if `item` cannot be deserialized."""

    def unpack_or_error(self, item: Packed) -> object:
        """Return an exception in place of an item that cannot be deserialized. Never raises."""


class _Message(msgspec.Struct, array_like=True, gc=False):
    pass


class Cast(_Message, tag=0, omit_defaults=True):
    target: Target
    kind: str
    args: Sequence[Packed]
    headers: dict[str, str] | None = None  # The sender's trace, if it is instrumented.


class Call(_Message, tag=1, omit_defaults=True):
    id: int
    target: Target
    kind: str
    args: Sequence[Packed]
    sender: ExportedPid | None
    wait_for_restart: bool
    headers: dict[str, str] | None = None


class CallReply(_Message, tag=2):
    id: int
    value: Packed


class CallError(_Message, tag=3):
    id: int
    error: Packed


class CancelCall(_Message, tag=4):
    """The caller has timed out or was cancelled."""

    id: int


class ForwardedReply(_Message, tag=5):
    """The reply to a `Caller` that the receiver sent inside a value."""

    caller_id: int
    value: Packed
    is_error: bool


class AddMonitor(_Message, tag=6):
    id: int
    target: Target


class RemoveMonitor(_Message, tag=7):
    id: int


class MonitorDown(_Message, tag=8):
    id: int
    pid: ExportedPid | None
    reason: Packed


class AddLink(_Message, tag=9):
    sender: ExportedPid
    target: Target


class LinkResolved(_Message, tag=10):
    """The link that the receiver's process `number` made to `name` is a link to `pid`."""

    number: int
    name: Target
    pid: ExportedPid


class RemoveLink(_Message, tag=11):
    sender: ExportedPid
    target: Target


class LinkExit(_Message, tag=12):
    exited: Target
    target: Target
    reason: Packed


class ExitSignal(_Message, tag=13):
    sender: ExportedPid | None
    target: Target
    reason: Packed


class FlowControl(_Message, tag=14):
    """The mailbox of `target` has become full, or has capacity again."""

    target: Target
    has_capacity: bool


Message: TypeAlias = (
    Cast
    | Call
    | CallReply
    | CallError
    | CancelCall
    | ForwardedReply
    | AddMonitor
    | RemoveMonitor
    | MonitorDown
    | AddLink
    | LinkResolved
    | RemoveLink
    | LinkExit
    | ExitSignal
    | FlowControl
)

encode_message: Final = msgspec.msgpack.Encoder().encode
_decode_messages: Final = msgspec.msgpack.Decoder(list[Message]).decode
_decode_supervisor: Final = msgspec.msgpack.Decoder(int | str | tuple[bytes]).decode


def decode_keyed_target(target: tuple[bytes, ...]) -> tuple[Target, Packed]:
    """Return the target of the supervisor, and the key."""
    try:
        return _decode_supervisor(target[0]), msgspec.msgpack.decode(target[1])
    except (msgspec.DecodeError, RecursionError, ValueError, TypeError, OverflowError) as error:
        raise ProtocolError(f"a keyed target is malformed: {safe_repr(error)}") from None


def encode_batch(encoded_messages: list[bytes]) -> bytes:
    return b"".join([_ARRAY_HEADER.pack(_ARRAY_32, len(encoded_messages)), *encoded_messages])


EMPTY_BATCH: Final = encode_batch([])


def decode_batch(batch: bytes | memoryview) -> list[Message]:
    try:
        return _decode_messages(batch)
    except RecursionError:
        raise ProtocolError("it is nested too deeply") from None
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError) as error:
        raise ProtocolError(f"it is malformed: {safe_repr(error)}") from None
