"""A value arrives equal, or the sender gets an error."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import enum
import functools
import itertools
import sys
import textwrap
import threading
import types
import typing
import zoneinfo

import msgspec
import pytest
import trio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import trio_otp as otp
from trio_otp import cluster
from trio_otp._remote.protocol import CallReply, ProtocolError, decode_batch, encode_batch

from .servers import Color, Note, Order, OutOfStock, Pair
from .test_wire import SHARED_TYPE_REGISTRY, make_offline_member

if typing.TYPE_CHECKING:
    import pathlib
    from collections.abc import Sequence

BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")


@dataclasses.dataclass
class Price:
    cents: int
    note: str = "none"

    def __post_init__(self):
        self.cents *= 100
        self.lookups = {}


class Weight(msgspec.Struct):
    grams: int

    def __post_init__(self):
        self.grams *= 1000


@dataclasses.dataclass(frozen=True)
class Login:
    user: str
    secret: dataclasses.InitVar[str]


@dataclasses.dataclass(init=False)
class Parsed:
    number: int

    def __init__(self, text):
        self.number = int(text)


@dataclasses.dataclass
class Plain:
    number: int


@dataclasses.dataclass
class Mixed:
    number: int


Special = typing.NewType("Special", Plain)


class AnnotatedServer(otp.GenServer):
    @dataclasses.dataclass
    class Nested:
        number: int

    @otp.handler
    def take_records(self, a: Price | Weight | Login | Parsed, b: Special, c: Nested):
        pass

    @otp.handler
    def take_beside_undefined_names(self, value: Sequence[Mixed] | pathlib.Path):
        pass


@cluster.register_type
@dataclasses.dataclass(slots=True)
class Slotted(Exception):
    code: int


@cluster.register_type
class DiskError(OSError):
    def __init__(self, message):
        super().__init__(5, message)


@cluster.register_type
@dataclasses.dataclass
class TaxedPrice:
    net: int
    tax_rate: dataclasses.InitVar[float]
    gross = 0  # It is not a field: `__post_init__` sets it on the instance.

    def __post_init__(self, tax_rate):
        self.gross = round(self.net * (1 + tax_rate))


@cluster.register_type
@dataclasses.dataclass
class Guarded:
    number: int

    def __post_init__(self):
        self.number *= 2
        self.successor = self.number + 1
        self.lock = threading.Lock()
        self.cycle = (self, self)

    @functools.cached_property
    def condition(self):
        return threading.Condition()


@cluster.register_type
class Permission(enum.Flag):
    READ = 1
    WRITE = 2


def serialize(value, type_registry=None):
    peer = make_offline_member(type_registry).peer
    return encode_batch([peer.outbox.encode(CallReply(1, peer.codec.pack(value)))])


def deserialize(data, type_registry=None):
    codec = make_offline_member(type_registry).peer.codec
    return codec.unpack(decode_batch(data)[0].value)


def round_trip(value, type_registry=None):
    return deserialize(serialize(value, type_registry), type_registry)


@pytest.mark.parametrize(
    "record",
    [
        Price(1),
        Weight(1),
        Login("me", "x"),
        Parsed("3"),
        Plain(1),
        AnnotatedServer.Nested(1),
        Mixed(1),
    ],
    ids=lambda record: type(record).__name__,
)
async def test_record_keeps_fields(record):
    assert round_trip(record) == record


async def test_record_with_init_var_keeps_derived_attributes():
    price = TaxedPrice(100, 0.19)
    assert round_trip(price).gross == 119
    price.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"TaxedPrice\.lock: the class lock is not serializable"):
        serialize(price)


async def test_constructor_recreates_unserializable_attributes():
    record = Guarded(1)
    assert record.condition
    copy = round_trip(record)
    assert (copy.number, copy.successor, copy.cycle[0] is copy) == (2, 3, True)
    assert not copy.lock.locked()
    record.other_lock = threading.Lock()
    with pytest.raises(ProtocolError, match=r"Guarded\.other_lock is not serializable"):
        round_trip(record)


async def test_dataclass_that_is_also_a_container_is_refused():
    with pytest.raises(TypeError, match="takes a dataclass"):
        cluster.register_type(dataclasses.make_dataclass("Page", ["number"], bases=(list,)))


async def test_times_keep_zone_and_fold():
    sent, day = datetime.datetime(2027, 3, 27, 9, tzinfo=BERLIN), datetime.timedelta(days=1)
    assert (round_trip(sent) + day).timestamp() == (sent + day).timestamp()
    assert round_trip(datetime.time(9, tzinfo=BERLIN)).tzinfo is BERLIN
    assert round_trip(datetime.datetime(2026, 10, 25, 2, 30, fold=1)).fold == 1


async def test_other_tzinfo_is_sent_only_if_its_offset_is_fixed():
    class FixedZone(datetime.tzinfo):
        def utcoffset(self, moment):
            return datetime.timedelta(hours=2)

    class SeasonalZone(datetime.tzinfo):
        def utcoffset(self, moment):
            return moment and datetime.timedelta(hours=moment.month // 6)

    sent = datetime.datetime(2027, 1, 1, tzinfo=FixedZone())
    assert round_trip(sent) == sent
    with pytest.raises(TypeError, match="SeasonalZone is not serializable"):
        serialize(sent.replace(tzinfo=SeasonalZone()))


@pytest.mark.parametrize(
    ("error", "attribute"),
    [
        (Slotted(code=4), "code"),
        (DiskError("full"), "errno"),
        (OSError("no number"), "errno"),
        (ImportError("absent", name="module"), "name"),
    ],
)
async def test_exception_keeps_slot_attributes(error, attribute):
    copy = round_trip(error)
    assert (type(copy), str(copy)) == (type(error), str(error))
    assert getattr(copy, attribute) == getattr(error, attribute)


async def test_maximum_depth_is_the_same_in_both_directions():
    value = 1
    with pytest.raises(ValueError, match="64 deep"):
        for depth in itertools.count():  # noqa: B007
            assert round_trip(value) == value
            value = [value]
    assert depth == 65


# Two versions of one class


@pytest.fixture
def load_release(monkeypatch):
    """Return a function that replaces the module `release` by one with the given source."""

    def load(source):
        module = types.ModuleType("release")
        monkeypatch.setitem(sys.modules, "release", module)
        # Annotations are deferred by default from Python 3.14.
        header = "from __future__ import annotations\n" if sys.version_info < (3, 14) else ""
        header += "import dataclasses, enum, msgspec, typing, trio_otp as otp\n"
        header += "from trio_otp.cluster import register_type\n"
        exec(
            compile(header + textwrap.dedent(source), "release", "exec", dont_inherit=True),
            vars(module),
        )
        return module

    return load


RECORD_HEADERS = {
    "dataclass": "@dataclasses.dataclass\nclass Item:",
    "custom_init": "@dataclasses.dataclass(init=False)\nclass Item:\n"
    "  def __init__(self, *values): vars(self).update(zip(self.__dataclass_fields__, values))",
    "named_tuple": "class Item(typing.NamedTuple):",
    "struct": "class Item(msgspec.Struct):",
}


@pytest.mark.parametrize("header", RECORD_HEADERS.values(), ids=RECORD_HEADERS)
async def test_record_versions_differ_only_by_fields_with_defaults(load_release, header):
    def load(*fields, prelude=""):
        return load_release("\n  ".join([f"{prelude}@register_type\n{header}", *fields]))

    old_data = serialize(load("name: str").Item("tea"))
    new = load("name: str", "size: Size = None", prelude="Size = enum.Enum('Size', 'LARGE')\n")
    new_data = serialize(new.Item("tea", new.Size.LARGE))
    assert deserialize(old_data) == new.Item("tea", None)
    incompatible_data = serialize(load("name: str", "count: int").Item("tea", 2))
    with pytest.raises(ProtocolError, match=r"Item\.count has no default on the receiving node"):
        deserialize(old_data)
    old = load("name: str")
    assert deserialize(new_data) == old.Item("tea")
    with pytest.raises(ProtocolError, match=r"Item\.count has no default on the sending node"):
        deserialize(incompatible_data)


async def test_unknown_enum_member_is_named(load_release):
    data = serialize(load_release("Size = register_type(enum.Enum('Size', 'S L'))").Size.L)
    release = load_release("Size = register_type(enum.Enum('Size', 'S'))")
    with pytest.raises(ProtocolError, match=r"Size\.L is not defined"):
        deserialize(data)
    assert round_trip(release.Size.S) is release.Size.S


@pytest.mark.parametrize(
    "signature",
    [
        "order: Basket) -> Undefined[int]",
        "order: Basket | Undefined)",
        "order: Undefined[Basket])",
        "order: undefined.Name | list[Basket])",
        "order: Fields)",
    ],
)
async def test_undefined_name_in_annotation_hides_no_other_class(load_release, signature):
    source = f"""
        @dataclasses.dataclass
        class Basket:
            counts: Undefined[int]

        class Fields(typing.TypedDict):
            order: Basket
            other: Undefined

        class Shop(otp.GenServer):
            @otp.handler
            def place_order(self, {signature}: ...
    """
    release = load_release(source)
    assert round_trip(release.Basket([1])) == release.Basket([1])


# Every supported type

offsets = st.timedeltas(datetime.timedelta(hours=-23), datetime.timedelta(hours=23))
zones = (
    st.timezones()
    | st.builds(datetime.timezone, offsets)
    | st.builds(datetime.timezone, offsets, st.just("X"))
)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers() | st.integers(-(2**80), 2**80),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    st.text() | st.sampled_from(["l", "record"]),
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.timedeltas(),
    st.times(timezones=st.none() | zones),
    st.datetimes(timezones=st.none() | zones),
    zones,
    st.sampled_from([Color.RED, Permission(0), Permission(3), otp.NORMAL, otp.IGNORE]),
    st.builds(otp.Remote, st.text(), st.text()),
)
hashables = st.recursive(
    scalars,
    lambda inner: (
        st.tuples(inner, inner) | st.frozensets(inner, max_size=3) | st.builds(otp.Global, inner)
    ),
    max_leaves=4,
)
values = st.recursive(
    hashables | st.binary().map(bytearray) | st.floats() | st.decimals(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.builds(collections.deque, st.lists(inner, max_size=3), st.sampled_from([None, 5])),
        st.sets(hashables, max_size=3),
        st.dictionaries(hashables, inner, max_size=3),
        st.builds(types.SimpleNamespace, name=inner),
        st.builds(Order, st.just(Color.RED), st.lists(st.builds(Pair, inner, inner), max_size=2)),
        st.builds(Note, inner),
        st.builds(TaxedPrice, st.integers(0, 1000), st.floats(0, 1)),
        st.builds(otp.Shutdown, inner),
        st.builds(KeyError, inner),
        st.builds(OutOfStock, st.text(), inner),
    ),
    max_leaves=10,
)


def describe_value(value):
    """Everything observable about `value`. `==` ignores types, zones, folds and attributes."""
    if isinstance(value, set | frozenset):
        parts = sorted(map(describe_value, value))
    elif isinstance(value, dict):
        parts = [*map(describe_value, value.items())]
    elif isinstance(value, list | tuple | collections.deque):
        parts = [str(getattr(value, "maxlen", None)), *map(describe_value, value)]
    elif isinstance(value, Exception):
        parts = describe_value((value.args, vars(value)))
    elif isinstance(value, Order | TaxedPrice | types.SimpleNamespace):
        parts = describe_value(vars(value))
    elif isinstance(value, Note | otp.Shutdown | otp.Global):
        parts = describe_value([getattr(value, name) for name in type(value).__match_args__])
    else:
        parts = repr(value)
    return f"{type(value).__name__}({parts if isinstance(parts, str) else ', '.join(parts)})"


@settings(
    max_examples=500, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(values)
def test_every_supported_value_round_trips(value):
    async def main():
        return round_trip(value, SHARED_TYPE_REGISTRY)

    assert describe_value(trio.run(main)) == describe_value(value)
