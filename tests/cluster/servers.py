"""The other node of most tests: `python -m tests.cluster.servers name url options`."""

import dataclasses
import enum
import json
import logging
import os
import signal
import sys
import threading
from typing import NamedTuple

import msgspec
import trio

import trio_otp as otp
from trio_otp import cluster

LEADER = otp.Global("leader")


class Color(enum.Enum):
    RED = 1


class Pair(NamedTuple):
    left: int
    right: object


@dataclasses.dataclass(frozen=True)
class Order:
    color: "Color"
    pairs: list[Pair]


@cluster.register_type
class Note(msgspec.Struct):
    text: str


class OutOfStock(Exception):
    def __init__(self, item, count):
        super().__init__(f"no {item}")
        self.count = count


class UnregisteredError(Exception):
    pass


class Worker(otp.GenServer):
    def __init__(self):
        self.received = []
        self.callers = []
        self.lock = threading.Lock()  # An attribute that is not serializable.

    def handle_call(self, request, caller):
        return otp.Reply((cluster.this_node(), request))

    def handle_cast(self, request):
        self.received.append(request)

    def handle_info(self, message):
        self.received.append(message)

    @otp.handler
    def echo(self, value):
        return value

    @otp.handler
    def place_order(self, order: Order | None) -> object:
        return order

    @otp.handler
    def pop_received(self):
        received, self.received = self.received, []
        return received

    @otp.handler(raises=(OutOfStock, LookupError, OSError))
    def raise_error(self, kind):
        if kind == "file":
            os.stat("/no/such/file")
        if kind == "subclass":
            raise type("Missing", (KeyError,), {})("gone")
        raise OutOfStock("tea", 3)

    @otp.handler
    def add(self, left, right=1):
        return left + right

    @otp.handler
    def crash(self):
        raise UnregisteredError("on purpose")

    @otp.handler
    def exit(self, reason):
        return otp.Stop(self.lock if reason == "a lock" else reason)

    @otp.handler
    def get_lock(self):
        return self.lock

    @otp.handler
    def defer(self):
        self.callers.append(otp.current_caller())
        return otp.NoReply()

    @otp.handler
    def get_waiting_flags(self):
        return [caller.waiting for caller in self.callers]

    @otp.handler
    def forward_caller(self, address):
        otp.send(address, otp.current_caller())
        return otp.NoReply()

    @otp.handler
    def get_caller_pid(self):
        return otp.current_caller().pid

    @otp.handler
    async def start(self, options):
        return await otp.start(Worker, **options)

    @otp.handler
    async def start_child(self):
        return await otp.Supervisor.ref("top").start_child(otp.child(Worker, id=object()))

    @otp.handler
    async def relay(self, ref, value):
        return await ref.call(Worker.echo, value)

    @otp.handler
    def link_to(self, pid):
        otp.link(pid)

    @otp.handler
    def send_numbers(self, address, count, then_exit):
        for number in range(count):
            otp.send(address, number)
        return otp.Stop(otp.Shutdown("done")) if then_exit else None

    @otp.handler
    def get_token(self):
        return cluster.this_node(), cluster.fencing_token(LEADER)

    @otp.handler
    def write_around_pause(self, path):
        for _ in range(100):
            Worker.ref(otp.self_pid()).cast(Worker.write_line, path)
        self.write_line(path)
        os.kill(os.getpid(), signal.SIGSTOP)

    @otp.handler
    def write_line(self, path):
        with open(path, "a") as file:
            file.write("acted\n")


def make_leader_spec():
    return cluster.singleton(otp.child(Worker, name=LEADER))


tree = otp.supervisor([make_leader_spec()])


async def main(name, url, options):
    children = [otp.child(Worker, name="worker")]
    singletons = [make_leader_spec()] if options.pop("leader", False) else []
    children += [cluster.node(name, url, **options), *singletons]
    async with otp.open_supervisor(children, name="top", max_restarts=1000) as top:
        await top.wait(signals=[signal.SIGTERM])


if __name__ == "__main__":
    logging.disable()
    trio.run(main, sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
