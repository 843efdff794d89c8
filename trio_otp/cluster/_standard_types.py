"""How the standard library's value types are split into serializable parts and rebuilt."""

from __future__ import annotations

import datetime
import decimal
import itertools
import uuid
import zoneinfo
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Final, NamedTuple

from .._process.addresses import Global, Keyed, Remote
from .._remote.protocol import ProtocolError
from .._util.formatting import format_type_name


class TypeCodec(NamedTuple):
    tag: str
    encode: Callable[[Any], Collection[object]]
    decode: Callable[..., object]


def flatten_items(mapping: Mapping[Any, object]) -> list[object]:
    return list(itertools.chain.from_iterable(mapping.items()))


def pair_items(items: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _require_types(decode: Callable[..., object], *types: type) -> Callable[..., object]:
    """Some constructors do far more for an argument of another type, such as `bytearray(n)`."""

    def decode_checked(*parts: object) -> object:
        if tuple(map(type, parts)) != types:
            raise ProtocolError("a value has parts of the wrong types")
        return decode(*parts)

    return decode_checked


def _encode_time(value: datetime.datetime | datetime.time) -> list[object]:
    zone = value.tzinfo
    if zone is not None and type(zone) not in (datetime.timezone, zoneinfo.ZoneInfo):
        # Only a zone with a fixed offset has one that does not depend on the date.
        if (offset := zone.utcoffset(None)) is None:
            raise TypeError(
                f"a {format_type_name(value)} whose tzinfo is a {format_type_name(zone)} "
                "is not serializable: "
                "use zoneinfo.ZoneInfo or datetime.timezone"
            )
        zone = datetime.timezone(offset)
    return [value.replace(tzinfo=None).isoformat(), zone, value.fold]


def _make_time_decoder(cls: type[datetime.datetime | datetime.time]) -> Callable[..., object]:
    return lambda text, zone, fold: cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _encode_timezone(zone: datetime.timezone) -> list[object]:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    return [offset] if name == datetime.timezone(offset).tzname(None) else [offset, name]


def _encode_zone_info(zone: zoneinfo.ZoneInfo) -> list[object]:
    if zone.key is None:
        raise TypeError("a ZoneInfo that was read from a file with no key is not serializable")
    return [zone.key]


STANDARD_TYPES: Final[dict[type, TypeCodec]] = {
    int: TypeCodec(
        "int",
        lambda number: [number.to_bytes(number.bit_length() // 8 + 1, signed=True)],
        _require_types(lambda data: int.from_bytes(data, signed=True), bytes),
    ),
    dict: TypeCodec("d", flatten_items, lambda *items: pair_items(items)),
    SimpleNamespace: TypeCodec(
        "ns",
        lambda namespace: flatten_items(vars(namespace)),
        lambda *items: SimpleNamespace(**pair_items(items)),
    ),
    deque: TypeCodec(
        "deque", lambda items: [items.maxlen, *items], lambda maxlen, *items: deque(items, maxlen)
    ),
    bytearray: TypeCodec("bytearray", lambda data: [bytes(data)], _require_types(bytearray, bytes)),
    complex: TypeCodec(
        "complex", lambda number: [number.real, number.imag], _require_types(complex, float, float)
    ),
    decimal.Decimal: TypeCodec(
        "decimal", lambda number: [str(number)], _require_types(decimal.Decimal, str)
    ),
    uuid.UUID: TypeCodec("uuid", lambda value: [value.hex], _require_types(uuid.UUID, str)),
    datetime.datetime: TypeCodec("datetime", _encode_time, _make_time_decoder(datetime.datetime)),
    datetime.time: TypeCodec("time", _encode_time, _make_time_decoder(datetime.time)),
    datetime.date: TypeCodec("date", lambda date: [date.isoformat()], datetime.date.fromisoformat),
    datetime.timedelta: TypeCodec(
        "timedelta", lambda span: [span.days, span.seconds, span.microseconds], datetime.timedelta
    ),
    datetime.timezone: TypeCodec("timezone", _encode_timezone, datetime.timezone),
    zoneinfo.ZoneInfo: TypeCodec("zone", _encode_zone_info, _require_types(zoneinfo.ZoneInfo, str)),
    Remote: TypeCodec("remote", lambda address: [address.name, address.node], Remote),
    Keyed: TypeCodec("keyed", lambda address: [address.supervisor, address.key], Keyed),
    Global: TypeCodec("global", lambda name: [name.key], Global),
}
