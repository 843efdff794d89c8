"""Keyed servers on another node."""

import functools
import threading
import uuid

import pytest

import trio_otp as otp
from trio_otp import cluster

from .harness import NodeThread, join_with_peer
from .servers import Worker


class Room(Worker):
    def __init__(self, key):
        super().__init__()
        self.key = key

    @otp.handler
    def get_location(self):
        return cluster.this_node(), self.key

    @otp.handler
    def make_ref(self, key):
        return Room.ref(otp.Keyed("rooms", key))

    @otp.handler
    async def call_address(self, address):
        return await Room.ref(address).call(Room.get_location)


def get_room(key, node="b"):
    return Room.ref(otp.Remote(otp.Keyed("rooms", key), node))


def with_two_nodes(test):
    @functools.wraps(test)
    async def run_test(broker):
        rooms = otp.keyed_supervisor(Room, name="rooms")
        children = [rooms, otp.child(Worker, name="worker"), cluster.node("b", broker.url)]
        async with NodeThread(children), join_with_peer(broker), otp.open_supervisor([rooms]):
            await test(broker)

    return run_test


@with_two_nodes
async def test_call_cast_and_send_start_server_and_preserve_order(broker):
    for key in ("tea", 7, ("a", 1), uuid.UUID(int=5)):
        room = get_room(key)
        for number in range(100):
            (otp.cast if number % 2 else otp.send)(room, number)
        await otp.cast_wait(room, "last")
        assert await room.call(Room.pop_received) == [*range(100), "last"]
        assert await room.call(Room.get_location) == ("b", key)
    assert await get_room("tea", "a").call(Room.get_location) == ("a", "tea")


@with_two_nodes
async def test_resolve_monitor_and_link_start_nothing(broker):
    room = get_room("tea")
    assert await cluster.resolve(room) is None
    otp.monitor(room)
    assert (await otp.receive(otp.Down, timeout=30)).reason is otp.NOPROC
    assert await cluster.resolve(room) is None

    await room.call(Room.get_location)
    pid = await cluster.resolve(room)
    assert await cluster.resolve(otp.whereis(room)) is pid
    assert await room.call(Room.echo, otp.whereis(room)) is pid
    monitor = otp.monitor(room)
    otp.link(room)
    room.cast(Room.exit, otp.SHUTDOWN)
    assert await otp.receive(otp.Down, timeout=30) == otp.Down(monitor, pid, otp.SHUTDOWN)
    assert await otp.receive(otp.Exited, timeout=30) == otp.Exited(pid, otp.SHUTDOWN)


@with_two_nodes
async def test_ref_keeps_its_node_and_address_is_relative_like_name(broker):
    room, address = get_room("tea"), otp.Keyed("rooms", "coffee")
    assert await room.call(Room.call_address, Room.ref(address)) == ("a", "coffee")
    assert await room.call(Room.call_address, address) == ("b", "coffee")
    assert await room.call(Room.make_ref, "milk") == get_room("milk")
    for value in (address, otp.Remote(address, "c"), Room.ref(address)):
        assert await room.call(Room.echo, value) == value
    by_pid = Room.ref(otp.Keyed(otp.whereis("rooms"), "water"))
    assert await room.call(Room.call_address, by_pid) == ("a", "water")


@with_two_nodes
async def test_invalid_request_fails_only_its_caller(broker):
    with pytest.raises(TypeError, match=r"Room\.add.* cannot take 0 argument"):
        await get_room("tea").call(Room.add)
    assert await cluster.resolve(get_room("tea")) is None
    with pytest.raises(TypeError, match="requires a keyed supervisor"):
        await otp.call(otp.Remote(otp.Keyed("worker", 1), "b"), "hello")
    with pytest.raises(otp.NoProcess):
        await otp.call(otp.Remote(otp.Keyed("absent", 1), "b"), "hello")
    with pytest.raises(TypeError, match="not serializable"):
        await get_room(threading.Lock()).call(Room.get_location)
    with pytest.raises(otp.ProcessExited, match="rooms/tea@c is unreachable"):
        await get_room("tea", "c").call(Room.get_location)
    assert otp.whereis(get_room("tea", "c")) is None
    with pytest.raises(TypeError, match="Remote takes"):
        otp.Remote(otp.Keyed(otp.self_pid(), 1), "b")


async def test_lone_node_resolves_its_own_keys():
    async with otp.open_supervisor([otp.keyed_supervisor(Room, name="rooms")]):
        room = get_room("tea", cluster.this_node())
        assert await room.call(Room.get_location) == (cluster.this_node(), "tea")
