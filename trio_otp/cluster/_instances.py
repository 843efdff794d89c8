"""Reading and building records and exceptions, so that a copy has the original's attributes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from types import FunctionType, MemberDescriptorType
from typing import Any, Final, NamedTuple

import msgspec

from .._remote.protocol import ProtocolError
from .._util.formatting import format_id
from .._util.signatures import find_binding_error

# The attributes of built-in exceptions that their `args` do not always restore.
_BUILT_IN_ATTRIBUTES: Final = ("errno", "strerror", "name", "path")
# A dataclass that derives from one of these has contents that are not attributes.
_CONTAINER_TYPES: Final = (int, float, str, bytes, bytearray, tuple, list, dict, set, frozenset)
_CACHED_CLASSES: Final = 1000


class RecordLayout(NamedTuple):
    required: tuple[str, ...]  # the fields that have no default
    optional: tuple[str, ...]
    fields: frozenset[str]
    # The fields that the constructor takes, or `None` if it needs other arguments.
    init_fields: tuple[str, ...] | None


def is_record_class(cls: type) -> bool:
    if dataclasses.is_dataclass(cls):
        return not issubclass(cls, _CONTAINER_TYPES)
    return issubclass(cls, msgspec.Struct) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


@functools.lru_cache(_CACHED_CLASSES)
def get_layout(cls: Any) -> RecordLayout:
    init_fields: tuple[str, ...] | None
    if hasattr(cls, "__dataclass_fields__"):
        fields = dataclasses.fields(cls)
        names = tuple(field.name for field in fields)
        optional = {field.name for field in fields if _has_default(field)}
        init_fields = tuple(field.name for field in fields if field.init)
        if not _accepts_keywords(cls.__init__, init_fields):
            init_fields = None
    elif issubclass(cls, msgspec.Struct):
        names = init_fields = cls.__struct_fields__
        defaults = zip(reversed(names), reversed(cls.__struct_defaults__), strict=False)
        optional = {name for name, default in defaults if default is not msgspec.NODEFAULT}
    else:
        names = init_fields = cls._fields
        optional = set(cls._field_defaults)
    return RecordLayout(
        tuple(name for name in names if name not in optional),
        tuple(name for name in names if name in optional),
        frozenset(names),
        init_fields,
    )


def _has_default(field: dataclasses.Field[object]) -> bool:
    return not (field.default is dataclasses.MISSING is field.default_factory)


def _accepts_keywords(constructor: object, names: Collection[str]) -> bool:
    return isinstance(constructor, FunctionType) and not find_binding_error(constructor, 1, *names)


def build_record(cls: Any, fields: dict[str, object]) -> object:
    """The constructor validates `fields` and derives other attributes, but may not change them."""
    layout = get_layout(cls)
    if len(fields) < len(layout.fields):
        for name in layout.required:
            if name not in fields:
                raise ProtocolError(
                    f"{format_id(cls.__qualname__)}.{name} has no default on the receiving node, "
                    "and the sending node's class has no such field"
                )
    if issubclass(cls, tuple):
        values = cls._field_defaults | fields
        return tuple.__new__(cls, [values[name] for name in cls._fields])
    if issubclass(cls, msgspec.Struct):
        struct = cls(**fields)
        if hasattr(cls, "__post_init__"):
            for name, value in fields.items():
                msgspec.structs.force_setattr(struct, name, value)
        return struct
    if layout.init_fields is None:
        record = object.__new__(cls)
        fields = _make_defaults(cls, layout.fields - fields.keys()) | fields
    else:
        record = cls(**{name: fields[name] for name in layout.init_fields if name in fields})
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _make_defaults(cls: type, names: Collection[str]) -> dict[str, object]:
    return {
        field.name: field.default
        if field.default_factory is dataclasses.MISSING
        else field.default_factory()
        for field in dataclasses.fields(cls)
        if field.name in names
    }


@functools.lru_cache(_CACHED_CLASSES)
def _get_slot_names(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
        and (base.__module__ != "builtins" or name in _BUILT_IN_ATTRIBUTES)
    )


def get_attributes(instance: object, exclude: Collection[str] = ()) -> dict[str, object]:
    """The instance's `__dict__` and slots."""
    cls: type = type(instance)
    attributes = {
        name: value
        for name, value in getattr(instance, "__dict__", {}).items()
        if name not in exclude
    }
    for name in _get_slot_names(cls):
        if name not in exclude and hasattr(instance, name):
            attributes[name] = getattr(instance, name)
    if isinstance(instance, OSError) and instance.errno is None:
        del attributes["errno"], attributes["strerror"]  # Set to None, they show in its message.
    return attributes


def set_attributes(instance: object, attributes: dict[str, object]) -> None:
    cls: type = type(instance)
    for name, value in attributes.items():
        if name in _get_slot_names(cls):
            object.__setattr__(instance, name, value)
        elif hasattr(instance, "__dict__"):
            vars(instance)[name] = value
