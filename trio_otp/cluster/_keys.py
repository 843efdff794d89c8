"""The bytes by which the broker and the other nodes know a global name."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Final

import msgspec

from .._process.addresses import Global
from .._util.formatting import safe_repr

_MAX_KEY_BYTES: Final = 1024


def encode_key(name: Global) -> bytes:
    """Equal names must give equal bytes on every node, which excludes floats and sets."""
    parts: list[object] = [name.key]
    for part in parts:
        if len(parts) > _MAX_KEY_BYTES:
            break
        if type(part) is tuple:
            parts += part[:_MAX_KEY_BYTES]
        elif type(part) not in (str, int, bytes):
            raise TypeError(
                f"the key of {safe_repr(name)} must be a str, int, bytes or tuple of them"
            )
    else:
        try:
            key = msgspec.msgpack.encode(name.key)
        except (OverflowError, UnicodeError, RecursionError) as error:
            raise ValueError(
                f"the key of {safe_repr(name)} cannot be encoded: {safe_repr(error)}"
            ) from None
        if len(key) <= _MAX_KEY_BYTES:
            return key
    raise ValueError(f"the key of a global name may take {_MAX_KEY_BYTES} bytes at most")


def format_key(key: bytes) -> str:
    """The text of the name that `key` encodes. `key` may be arbitrary bytes from the broker."""
    try:
        return safe_repr(Global(_convert_lists(msgspec.msgpack.decode(key))))
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
        return safe_repr(key)


def _convert_lists(part: Hashable | list[Hashable]) -> Hashable:
    return tuple(map(_convert_lists, part)) if isinstance(part, list) else part
