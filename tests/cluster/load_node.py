"""A node under load, for the fault test. It prints what it observes, one JSON list per line."""

import contextlib
import itertools
import json
import logging
import math
import os
import signal
import sys
import time

import trio

import trio_otp as otp
from trio_otp import cluster

NODES = ("a", "b", "c")
OWNER = otp.Global("owner")
BURST_SIZE = 100


def print_record(*fields):
    os.write(1, json.dumps(fields).encode() + b"\n")


class Sink(otp.GenServer):
    """Checks that each sender's numbers increase by one, except across a node-down."""

    def __init__(self):
        self.last_numbers = {}
        self.disconnected_nodes = set()

    def init(self):
        cluster.monitor_nodes()

    def handle_info(self, message):
        if isinstance(message, cluster.NodeDown):
            self.disconnected_nodes.add(message.node)

    @otp.handler
    def check_number(self, node, os_pid, number, padding):
        last = self.last_numbers.get((node, os_pid))
        if last is not None and number <= last:
            print_record("violation", f"{number} from {node} came after {last}")
        elif last is not None and number != last + 1 and node not in self.disconnected_nodes:
            print_record("violation", f"{last} to {number} from {node}, with no node-down")
        self.disconnected_nodes.discard(node)
        self.last_numbers[node, os_pid] = number

    @otp.handler
    def get_last_number(self, node, os_pid):
        return self.last_numbers.get((node, os_pid))


class Owner(otp.GenServer):
    def init(self):
        otp.send_interval(otp.self_pid(), "write", 0.01)

    def handle_info(self, message):
        # The time is read first, as a pause may fall between any two lines.
        start_time = time.monotonic()
        with contextlib.suppress(otp.NoProcess):
            print_record("write", cluster.fencing_token(OWNER), start_time)


async def generate_load(sender, receiver):
    """Send bursts, each followed by a call with no timeout, so that a hang stops all progress."""
    sink, os_pid, numbers = Sink.ref(otp.Remote("sink", receiver)), os.getpid(), itertools.count()
    while True:
        start_time = time.monotonic()
        with contextlib.suppress(otp.NoProcess, otp.ProcessExited):
            for number in itertools.islice(numbers, BURST_SIZE):
                await sink.cast_wait(Sink.check_number, sender, os_pid, number, b"x" * 300)
            if await sink.call(Sink.get_last_number, sender, os_pid, timeout=math.inf) == number:
                print_record("progress", receiver, start_time)
        await trio.sleep(0.01)


async def throttle_on_signal():
    """Read very slowly for a while, though fast enough to keep the lease."""
    with trio.open_signal_receiver(signal.SIGUSR1) as signals:
        async for _ in signals:
            for _ in range(100):
                time.sleep(0.015)  # noqa: ASYNC251
                await trio.lowlevel.checkpoint()
            print_record("throttled")


def record_violation(event):
    if getattr(event, "crashed", False) or getattr(event, "kind", "") == "refused":
        print_record("violation", str(event))


async def main(name, url, options):
    children = [
        throttle_on_signal,
        cluster.node(name, url, **options),
        otp.child(Sink, name="sink", mailbox_size=50),
        cluster.singleton(otp.child(Owner, name=OWNER)),
        # A reconnection kills it, which must not count against max_restarts=0.
        otp.supervisor([], name=otp.Global((name, os.getpid()))),
        *(otp.child(generate_load, name, other, id=other) for other in NODES if other != name),
    ]
    with otp.events.subscribe(record_violation):
        async with otp.open_supervisor(children, max_restarts=0) as supervisor:
            await supervisor.wait(signals=[signal.SIGTERM])


if __name__ == "__main__":
    logging.disable()
    trio.run(main, sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
