"""The cluster's `ValueCodec`: application values as plain msgpack data, and back.

`None`, booleans, 64-bit integers, floats, strings and bytes represent themselves. Every other
value is an array whose first item is a tag, so that a tuple stays a tuple and a set a set.

A record is `["record", class, required_count, fields, attributes]`. `fields` alternates names and
values, those without a default first, so a receiver knows which unknown fields it may ignore.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Final

from .._process.addresses import Handle, Via
from .._process.calls import Caller
from .._process.endpoint import Pid
from .._process.reasons import Shutdown
from .._remote.identities import Identities
from .._remote.protocol import Packed, ProtocolError
from .._server.ref import Ref
from .._supervisor.refs import DynamicSupervisorRef, SupervisorRef
from .._util.formatting import format_id, format_type_name, safe_repr
from ._events import RemoteError
from ._instances import build_record, get_attributes, get_layout, is_record_class, set_attributes
from ._standard_types import STANDARD_TYPES, pair_items
from ._types import TypeRegistry, get_wire_name
from ._wire import MAX_MESSAGE_BYTES

_MAX_DEPTH: Final = 64
_SCALAR_TYPES: Final = frozenset({type(None), bool, int, float, str, bytes})
_FIXED_SIZE_TYPES: Final = frozenset({type(None), bool, float})
_MIN_CACHED_BYTES: Final = 256
_NATIVE_INTS: Final = range(-(1 << 63), 1 << 64)
_COLLECTION_TAGS: Final[dict[type, str]] = {list: "l", tuple: "t", set: "s", frozenset: "f"}
_COLLECTION_TYPES: Final = {tag: cls for cls, tag in _COLLECTION_TAGS.items()}
_SUPERVISOR_REFS: Final = {get_wire_name(cls): cls for cls in (SupervisorRef, DynamicSupervisorRef)}
# In place of a record's attribute that is not serializable. The constructor must recreate it.
_OMITTED: Final = ["omitted"]


class Codec:
    def __init__(self, types: TypeRegistry, identities: Identities) -> None:
        self._types = types
        self._identities = identities
        identities.codec = self
        self._decoder = _Decoder(types, identities)
        self.max_message_bytes = MAX_MESSAGE_BYTES  # The broker's own limits may lower it.

    def pack_all(self, values: Sequence[Any]) -> Sequence[Packed]:
        """Raise `TypeError` for an unserializable value, and `ValueError` for one over a limit."""
        for value in values:
            cls = type(value)
            if not (
                value in _NATIVE_INTS
                if cls is int
                else cls in _FIXED_SIZE_TYPES or (cls in _SCALAR_TYPES and len(value) < 65536)
            ):
                return self._encode(values, MAX_MESSAGE_BYTES, is_lenient=False)
        return values

    def pack(self, value: object) -> Packed:
        cls = type(value)
        if cls in _FIXED_SIZE_TYPES or (cls is int and value in _NATIVE_INTS):
            return value
        return self.pack_all((value,))[0]

    def pack_lenient(self, value: object) -> Packed:
        return self._encode((value,), MAX_MESSAGE_BYTES, is_lenient=True)[0]

    def pack_or_repr(self, value: object) -> Packed:
        try:
            # The limit counts items and characters, each of which may take up to nine bytes.
            return self._encode((value,), self.max_message_bytes // 16, is_lenient=True)[0]
        except Exception:
            if isinstance(value, Shutdown):
                return self.pack(Shutdown(safe_repr(value.detail)))
            if isinstance(value, BaseException):
                return ["error", *self.pack_all(_encode_error(value, is_registered=False))]
            return safe_repr(value)

    def _encode(self, values: Sequence[object], max_bytes: int, is_lenient: bool) -> list[Packed]:
        encoder = _Encoder(self._types, self._identities, max_bytes, is_lenient)
        return encoder.encode_items(values, 0)

    def unpack_all(self, items: Sequence[Packed]) -> tuple[object, ...]:
        for item in items:
            if type(item) not in _SCALAR_TYPES:
                break
        else:
            return tuple(items)
        try:
            return tuple(self._decoder.decode_items(items, 0))
        except ProtocolError:
            raise
        except Exception as error:  # A registered class's constructor may raise anything.
            raise ProtocolError(f"a value could not be deserialized: {safe_repr(error)}") from None

    def unpack(self, item: Packed) -> object:
        return item if type(item) in _SCALAR_TYPES else self.unpack_all([item])[0]

    def unpack_or_error(self, item: Packed) -> object:
        try:
            return self.unpack(item)
        except ProtocolError as error:
            return RemoteError("a value that cannot be deserialized here", str(error))


class _Encoder:
    """Encodes the values of one message."""

    __slots__ = ("_cache", "_free_bytes", "_identities", "_in_attribute", "_is_lenient", "_types")

    def __init__(
        self, types: TypeRegistry, identities: Identities, max_bytes: int, is_lenient: bool
    ) -> None:
        self._types = types
        self._identities = identities
        self._free_bytes = max_bytes  # so that a huge value is refused before it is copied
        self._is_lenient = is_lenient
        self._in_attribute = False
        # A small value that refers to one part many times can expand to a huge message.
        self._cache: dict[tuple[int, int], tuple[object, Packed, int]] = {}

    def encode_items(self, items: Collection[Any], depth: int) -> list[Packed]:
        self._free_bytes -= len(items) + 2  # The tag takes two bytes at least.
        if self._free_bytes < 0:
            raise _make_size_error()
        if depth > _MAX_DEPTH:
            raise ValueError(
                f"a value that is nested more than {_MAX_DEPTH} deep, or contains itself, "
                "is not serializable"
            )
        encoded = []
        for item in items:
            cls = type(item)
            if cls not in _SCALAR_TYPES or (cls is int and item not in _NATIVE_INTS):
                item = self._encode_with_cache(item, depth)
            elif cls is str or cls is bytes:
                self._free_bytes -= len(item)
                if self._free_bytes < 0:
                    raise _make_size_error()
                if self._is_lenient and cls is str and not item.isascii():
                    item = item.encode(errors="backslashreplace").decode()
            encoded.append(item)
        return encoded

    def _encode_with_cache(self, value: object, depth: int) -> Packed:
        if self._cache and (cached := self._cache.get((id(value), depth))):
            _, encoded, size = cached
            self._free_bytes -= size
            if self._free_bytes < 0:
                raise _make_size_error()
            return encoded
        free_bytes = self._free_bytes
        encoded = self._encode_compound(value, depth + 1)
        if free_bytes - self._free_bytes > _MIN_CACHED_BYTES:
            self._cache[id(value), depth] = (value, encoded, free_bytes - self._free_bytes)
        return encoded

    def _encode_compound(self, value: Any, depth: int) -> Packed:
        cls = type(value)
        parts: Collection[object]
        if cls in _COLLECTION_TAGS:
            tag, parts = _COLLECTION_TAGS[cls], value
        elif cls in STANDARD_TYPES:
            try:
                tag, parts = STANDARD_TYPES[cls].tag, STANDARD_TYPES[cls].encode(value)
            except TypeError:
                if self._is_lenient:
                    return safe_repr(value)
                raise
        elif isinstance(value, Pid):
            tag, parts = "pid", self._identities.encode_pid(value)
        elif isinstance(value, Handle) and not (self._is_lenient and isinstance(value._route, Via)):
            target = value._class if isinstance(value, Ref) else cls
            class_name = get_wire_name(target) if isinstance(target, type) else ""
            tag, parts = "ref", (self._identities.encode_route(value), class_name)
        elif isinstance(value, Caller):
            tag, parts = "caller", self._identities.encode_caller(value)
        elif isinstance(value, BaseException):
            tag, parts = "error", _encode_error(value, self._types.find_name(cls) is not None)
        elif (name := self._types.find_name(cls)) is None:
            if self._is_lenient:
                return safe_repr(value)
            raise TypeError(
                f"the class {format_type_name(value)} is not serializable: "
                "send plain data, or name the class in a handler's annotations or in "
                "trio_otp.cluster.register_type"
            )
        elif isinstance(value, enum.Enum):
            tag, parts = "enum", (name, value.value if isinstance(value, enum.Flag) else value.name)
        else:
            return self._encode_record(value, name, depth)
        return [tag, *self.encode_items(parts, depth)]

    def _encode_record(self, record: object, class_name: str, depth: int) -> Packed:
        cls: type = type(record)
        layout = get_layout(cls)
        fields: list[object] = []
        for name in layout.required + layout.optional:
            fields += (name, getattr(record, name))
        attributes: list[Packed] = []
        for name, value in get_attributes(record, layout.fields).items():
            if not isinstance(getattr(cls, name, None), functools.cached_property):
                attributes += (name, self._encode_attribute(cls, name, value, depth))
        self._free_bytes -= len(class_name)
        encoded_fields = self.encode_items(fields, depth)
        return ["record", class_name, len(layout.required), encoded_fields, attributes]

    def _encode_attribute(self, cls: type, name: str, value: object, depth: int) -> Packed:
        """An attribute that is not a field, such as one that `__post_init__` has derived."""
        if self._in_attribute:
            return self.encode_items((value,), depth)[0]  # The outermost attribute handles errors.
        free_bytes, self._in_attribute = self._free_bytes, True
        try:
            return self.encode_items((value,), depth)[0]
        except (TypeError, ValueError) as error:
            if self._free_bytes < 0:
                raise
            if get_layout(cls).init_fields is None:
                raise TypeError(
                    f"{format_id(cls.__qualname__)}.{format_id(name)}: {error}"
                ) from None
            self._free_bytes = free_bytes
            return _OMITTED
        finally:
            self._in_attribute = False


def _make_size_error() -> ValueError:
    return ValueError(f"a message to another node may take {MAX_MESSAGE_BYTES >> 20} MiB at most")


def _encode_error(error: BaseException, is_registered: bool) -> list[object]:
    cls = type(error)
    bases = tuple(map(get_wire_name, cls.__mro__[: cls.__mro__.index(BaseException)] or [cls]))
    message = safe_repr(error).partition(": ")[2]
    if not is_registered:
        return [bases, message, None, None]
    args = error.args
    if isinstance(error, OSError) and error.filename is not None:
        args = (error.errno, error.strerror, error.filename, None, error.filename2)
    return [bases, message, args, get_attributes(error)]


class _Decoder:
    def __init__(self, types: TypeRegistry, identities: Identities) -> None:
        self._types = types
        self._identities = identities
        self._decoders: dict[str, Callable[..., object]] = {
            **{codec.tag: codec.decode for codec in STANDARD_TYPES.values()},
            "pid": identities.decode_pid,
            "caller": identities.decode_caller,
            "ref": self._decode_ref,
            "enum": self._decode_enum,
            "error": self._decode_error,
        }

    def decode_items(self, items: Sequence[Packed], depth: int) -> Sequence[object]:
        if depth > _MAX_DEPTH:
            raise ProtocolError("a value is nested too deeply")
        if _SCALAR_TYPES.issuperset(map(type, items)):
            return items
        return [
            item if type(item) in _SCALAR_TYPES else self._decode_compound(item, depth + 1)
            for item in items
        ]

    def _decode_compound(self, item: Packed, depth: int) -> object:
        if type(item) is not list or not item or type(tag := item[0]) is not str:
            raise ProtocolError("a value has no tag")
        if tag == "record":
            return self._decode_record(depth, *item[1:])
        parts = self.decode_items(item[1:], depth)
        if tag in _COLLECTION_TYPES:
            return _COLLECTION_TYPES[tag](parts)
        if tag not in self._decoders:
            raise ProtocolError(f"a value has the unknown tag {safe_repr(tag)}")
        return self._decoders[tag](*parts)

    def _require_class(self, name: str) -> type:
        cls = self._types.find_class(name)
        if cls is None:
            raise ProtocolError(
                f"the class {format_id(name)} is not registered on the receiving node"
            )
        return cls

    def _decode_ref(self, address: object, class_name: str) -> Handle:
        route = self._identities.decode_route(address)
        if class_name in _SUPERVISOR_REFS:
            return _SUPERVISOR_REFS[class_name](route)
        return Ref(route, self._types.find_server(class_name))

    def _decode_enum(self, class_name: str, member: object) -> object:
        cls = self._require_class(class_name)
        if not issubclass(cls, enum.Enum):
            raise ProtocolError(f"{format_id(class_name)} is not an Enum")
        if issubclass(cls, enum.Flag):
            return cls(member)
        if member not in cls.__members__:
            raise ProtocolError(
                f"{format_id(cls)}.{format_id(member)} is not defined on the receiving node"
            )
        return cls.__members__[str(member)]

    def _decode_record(
        self,
        depth: int,
        class_name: str,
        required_count: int,
        items: list[Packed],
        attributes: list[Packed],
    ) -> object:
        cls: Any = self._require_class(class_name)
        if not is_record_class(cls):
            raise ProtocolError(f"{format_id(class_name)} is not a record")
        known_fields, fields = get_layout(cls).fields, pair_items(items)
        if not known_fields.issuperset(fields):
            for name in items[: 2 * required_count : 2]:
                if name not in known_fields:
                    raise ProtocolError(
                        f"{format_id(cls.__qualname__)}.{format_id(name)} has no default "
                        "on the sending node, and the receiving node's class has no such field"
                    )
            # They are removed before decoding, as their classes may be unknown here too.
            fields = {name: item for name, item in fields.items() if name in known_fields}
        values = self.decode_items(list(fields.values()), depth)
        record = build_record(cls, dict(zip(fields, values, strict=True)))
        for name, item in pair_items(attributes).items():
            self._restore_attribute(record, name, item, depth)
        return record

    def _restore_attribute(self, record: object, name: str, item: Packed, depth: int) -> None:
        try:
            [value] = self.decode_items([item], depth)
        except ProtocolError:
            if name not in get_attributes(record):
                raise ProtocolError(
                    f"{format_id(type(record).__qualname__)}.{format_id(name)} "
                    "is not serializable, and the constructor does not set it"
                ) from None
        else:
            set_attributes(record, {name: value})

    def _decode_error(
        self, bases: tuple[str, ...], message: str, args: object, attributes: object
    ) -> object:
        cls = self._types.find_class(bases[0])
        if cls is not None and args is not None and issubclass(cls, Exception):
            if type(args) is not tuple or type(attributes) is not dict:
                raise ProtocolError("an exception has parts of the wrong types")
            # Most `__init__`s take other arguments than those that they store in `args`.
            error = cls(*args) if cls.__module__ == "builtins" else cls.__new__(cls, *args)
            error.args = error.args or args
            set_attributes(error, attributes)
            return error
        class_name = bases[0].rpartition(":")[2]
        for base in map(self._types.find_class, bases[:100]):
            # The nearest built-in class keeps `except KeyError` working for a subclass of it.
            if base is None or base.__module__ != "builtins" or base in (Exception, ExceptionGroup):
                continue
            if issubclass(base, Exception) and not issubclass(base, UnicodeError):
                error = base(message)
                error.add_note(f"it was a {format_id(class_name)} on the node that raised it")
                return error
        return RemoteError(class_name, message)
