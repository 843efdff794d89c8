"""Invalid data in an inbox is refused and reported, and never stops the node."""

import contextlib
import struct
import sys

import msgspec
import trio
import trio.testing
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import trio_otp as otp
from tests.helpers.waiting import wait_until
from trio_otp import cluster
from trio_otp._process.runtime import current_runtime
from trio_otp._remote.protocol import Message, ProtocolError
from trio_otp.cluster import _wire
from trio_otp.cluster._codec import Codec
from trio_otp.cluster._node import Node
from trio_otp.cluster._session import Session
from trio_otp.cluster._settings import make_settings
from trio_otp.cluster._types import TypeRegistry

from .harness import (
    get_details,
)
from .servers import Worker

FAKE_INCARNATION = "f" * 24
encode = msgspec.msgpack.encode


def make_frame(number, body, version=2, sender=FAKE_INCARNATION):
    return struct.pack(">B24sQ", version, sender.encode(), number) + body


@contextlib.asynccontextmanager
async def open_node_with_fake_peer(broker):
    """Yields a function that writes an entry to the node's inbox, and the node's events."""
    events = []
    children = [cluster.node("a", broker.url), otp.child(Worker, name="worker")]
    with otp.events.subscribe(events.append):
        async with otp.open_supervisor(children, name="top", max_restarts=0):
            inbox = broker.get_inbox_key("a")
            broker.execute("XADD", inbox, "*", "up", FAKE_INCARNATION, "name", "fake_peer")
            yield lambda *fields: broker.execute("XADD", inbox, "*", *fields), events
            assert broker.get_inbox_key("a") == inbox


async def test_invalid_frames_and_entries_are_refused(broker):
    hello = encode([[0, "worker", "handle_cast", ["hello"]]])
    cases = [
        (("frame", b""), "malformed"),
        (("frame", make_frame(1, b"\xc1")), "malformed"),
        (("frame", make_frame(1, encode([[99]]))), "malformed"),
        (("frame", make_frame(1, hello[:-1])), "malformed"),
        (("frame", make_frame(1, b"\xdd\xff\xff\xff\xff")), "malformed"),
        (("frame", make_frame(1, hello, version=1)), "unknown version 1"),
        (("frame", make_frame(1, bytes(9 << 20))), "oversized"),
        (("frame", make_frame(1, b"\x91\x93\x02\x01" + b"\x91" * 1_000_000)), "nested too deeply"),
        (("frame", make_frame(1, hello, sender="e" * 24)), "not in the cluster"),
        (("frame", make_frame(0, hello)), "before"),
        (("up", "e" * 24, "name", "line\nbreak"), "invalid name"),
        (("down", "e" * 24, "cause", "x"), "KeyError"),
        (("granted", "7", "token", "1"), "KeyError"),
        (("registered", "k", "owner", FAKE_INCARNATION + "invalid_data"), "refused an entry"),
        (("what", "ever"), "no known kind"),
    ]
    async with open_node_with_fake_peer(broker) as (write, events):
        for fields, _ in cases:
            write(*fields)
        write("frame", make_frame(1, hello))
        await wait_until(lambda: len(get_details(events, "refused")) == len(cases))
        for (_, pattern), detail in zip(cases, get_details(events, "refused"), strict=True):
            assert pattern in detail
        while not (received := await Worker.ref("worker").call(Worker.pop_received)):
            pass
        assert received == ["hello"]


async def test_only_handlers_callbacks_and_registered_types_are_reachable(broker, tmp_path):
    path = str(tmp_path / "written")
    deep = 1
    for _ in range(100):
        deep = ["l", deep]
    requests = [
        ("worker", "$replace_state", [None]),
        ("worker", "$change_code", [None, None, False, False]),
        ("worker", "$log_to_file", [path]),
        ("worker", "$step", [None]),
        ("worker", "$debug", ["log", "many"]),
        ("worker", "!continue", [1]),
        ("worker", "!tick", [1, 2]),
        ("worker", "", []),
        ("worker", "handle_cast", [1, 2]),
        ("top", "!exited", [1, 2, 3, 4, 5]),
        ("top", "start_child", [None, "child"]),
        ("top", "terminate_child", ["worker"]),
        ("worker", "echo", [["record", "logging:FileHandler", 1, ["filename", path], []]]),
        ("worker", "echo", [["record", "this:Zen", 0, [], []]]),
        ("worker", "echo", [["record", "builtins:OSError", 0, [], []]]),
        ("worker", "echo", [["bytearray", 1 << 40]]),
        ("worker", "echo", [msgspec.msgpack.Ext(1, b"")]),
        ("worker", "echo", [deep]),
    ]
    messages = [[0, *request] for request in requests]
    messages += [[1, id, *request, None, False] for id, request in enumerate(requests)]
    async with open_node_with_fake_peer(broker) as (write, events):
        write("frame", make_frame(1, encode(messages)))
        await wait_until(lambda: len(get_details(events, "refused")) == len(messages))
        methods = ["terminate", "__init__", "init", "handle_continue", "code_change"]
        write("frame", make_frame(2, encode([[0, "worker", name, []] for name in methods])))
        await wait_until(
            lambda: sum("no handler" in str(event) for event in events) == len(methods)
        )
        assert await Worker.ref("worker").call(Worker.pop_received) == []
    assert not [*tmp_path.glob("written")]
    assert "this" not in sys.modules


# Fuzzing. It needs no broker: the frames go straight to the code that the reader hands them to.

fuzz = settings(
    max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
TAGS = "l t s f d int ns deque bytearray complex decimal uuid datetime date time timedelta zone"
WORDS = [
    *TAGS.split(),
    *("remote", "global", "pid", "ref", "caller", "enum", "record", "error", "a", FAKE_INCARNATION),
    *("trio_otp:Reason", "trio_otp:Shutdown", "trio_otp:ProcessExited", "builtins:OSError"),
    *("tests.cluster.servers:Pair", "KILL", "detail", "left", "right"),
]
strings = st.sampled_from(WORDS)
numbers = st.integers(-2, 6)
scalars = st.none() | st.booleans() | numbers | st.floats() | st.binary(max_size=5) | strings
invalid_data = st.recursive(
    scalars,
    lambda inner: (
        st.builds(lambda tag, rest: [tag, *rest], strings, st.lists(inner, max_size=4))
        | st.lists(inner, max_size=3)
        | st.dictionaries(strings, inner, max_size=2)
    ),
    max_leaves=12,
)
targets = numbers | st.sampled_from(["worker", "top", "mailbox", "", (b"key",)])
kinds = st.sampled_from(
    ["handle_call", "handle_cast", "handle_info", "!notice", "echo", "$stop", "$debug", "$suspend"]
)
pids = st.tuples(st.integers(0, 3), strings)
arguments = st.lists(invalid_data, max_size=2)
well_formed = st.one_of(
    st.tuples(st.just(0), targets, kinds, arguments),
    st.tuples(st.just(1), numbers, targets, kinds, arguments, st.none() | pids, st.booleans()),
    st.tuples(st.sampled_from([2, 3]), numbers, invalid_data),
    st.tuples(st.just(5), numbers, invalid_data, st.booleans()),
    st.tuples(st.sampled_from([4, 7]), numbers),
    st.tuples(st.just(6), numbers, targets),
    st.tuples(st.just(8), numbers, st.none() | pids, invalid_data),
    st.tuples(st.sampled_from([9, 11]), pids, targets),
    st.tuples(st.just(10), numbers, targets, pids),
    st.tuples(st.just(12), targets, targets, invalid_data),
    st.tuples(st.just(13), st.none() | pids, targets, invalid_data),
    st.tuples(st.just(14), targets, st.booleans()),
)


# A new registry scans every server class of the test suite, which is too slow for each example.
SHARED_TYPE_REGISTRY = TypeRegistry()


def make_offline_member(type_registry=None):
    """Make this run the node `a`, with a member `b` and no connection."""
    runtime = current_runtime()
    node = runtime.cluster = Node(runtime, make_settings("a", "unix:///never-opened", {}))
    if type_registry is not None:
        node.codec = Codec(type_registry, node.identities)
    node.session = Session(node, "0" * 24)
    node.session.members.add(FAKE_INCARNATION, "b")
    return node.session.members.by_name["b"]


@fuzz
@given(
    st.lists(well_formed, max_size=4), st.lists(st.tuples(st.integers(0), st.binary(max_size=4)))
)
def test_corrupted_frame_is_decoded_or_refused(messages, corruptions):
    data = bytearray(make_frame(1, encode(messages)))
    assert len(_wire.decode_frame(bytes(data))[2]) == len(messages)
    for index, replacement in corruptions:
        index %= len(data) + 1
        data[index : index + 1] = replacement
    with contextlib.suppress(ProtocolError):
        assert all(isinstance(message, Message) for message in _wire.decode_frame(bytes(data))[2])


@fuzz
@given(st.lists(well_formed, max_size=12))
def test_no_message_raises_in_reader_or_hangs_caller(messages):
    async def main():
        member, ended = make_offline_member(SHARED_TYPE_REGISTRY), []

        async def call():
            with contextlib.suppress(Exception):
                await otp.call(otp.Remote("x", "b"), 1, timeout=float("inf"))
            ended.append(True)

        async def unrelated_process():
            otp.link(otp.Remote("x", "b"))
            otp.monitor(otp.Remote("x", "b"))
            await trio.sleep_forever()

        async with otp.open_supervisor(), trio.open_nursery() as nursery:
            await otp.start(Worker, name="worker")
            await otp.start(otp.supervisor([], name="top"))
            otp.spawn(unrelated_process, name="mailbox", trap_exit=True, graceful=False, shutdown=0)
            nursery.start_soon(call)
            await trio.testing.wait_all_tasks_blocked()
            for message in _wire.decode_frame(make_frame(1, encode(messages)))[2]:
                await member.dispatcher.dispatch_batch([message])
                await trio.lowlevel.checkpoint()
            current_runtime().cluster.session.members.remove(member)
        assert ended

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
