"""Calls and one-way messages between two processes on loopback, compared with casty.

    python -m tests.benchmarks.cluster            # speed, best of several rounds
    python -m tests.benchmarks.cluster --load     # the broker's load at 2, 8 and 24 nodes

It needs `valkey-server` or `redis-server` on PATH. Every round checks its results.
"""

import argparse
import asyncio
import contextlib
import importlib.metadata
import importlib.util
import json
import logging
import platform
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta

import trio

import trio_otp as otp
from tests.cluster.harness import Broker, find_free_port
from tests.helpers.waiting import wait_until_sync
from trio_otp import cluster

CALLERS = 100
SIZES = {"sequential calls": 2_000, "calls, 100 callers": 40_000, "one-way messages": 200_000}
LOAD_SECONDS = 5
CALLS_PER_SECOND = 100  # from each node, in the load test


class Counter(otp.GenServer):
    def __init__(self):
        self.value = 0

    @otp.handler
    def increment(self, amount):
        self.value += amount
        return self.value


async def measure_rates(increment, cast, run_concurrently):
    """Each workload's rate, given one library's way to call, to cast and to run tasks."""
    rates = {}
    for workload, size in SIZES.items():
        base, replies = await increment(0), []

        async def make_calls(calls, replies=replies):
            for _ in range(calls):
                replies.append(await increment(1))

        start_time = time.perf_counter()
        if workload == "one-way messages":
            for _ in range(size // 1000):
                for _ in range(1000):
                    cast(1)
                await run_concurrently([])
            total = await increment(0)
        else:
            tasks = 1 if workload == "sequential calls" else CALLERS
            await run_concurrently([(make_calls, size // tasks)] * tasks)
        rates[workload] = size / (time.perf_counter() - start_time)
        if workload == "one-way messages":
            assert total == base + size, f"{base + size - total} messages are missing"
        else:
            assert sorted(replies) == list(range(base + 1, base + size + 1))
    return rates


async def run_otp_server(url):
    async with otp.open_server(Counter, name="counter"), cluster.open_node("server", url):
        print("ready", flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


async def run_otp_client(url):
    async def run_concurrently(tasks_to_run):
        async with trio.open_nursery() as nursery:
            for job in tasks_to_run:
                nursery.start_soon(*job)

    counter = Counter.ref(otp.Remote("counter", "server"))
    async with cluster.open_node("client", url):
        return await measure_rates(
            lambda amount: counter.call(Counter.increment, amount, timeout=60),
            lambda amount: counter.cast(Counter.increment, amount),
            run_concurrently,
        )


if importlib.util.find_spec("casty"):
    import casty

    @dataclass(frozen=True)
    class Add:
        amount: int

    @dataclass(frozen=True)
    class Increment(casty.Askable[int]):
        amount: int

    # The count is a local variable: casty's saved state is replicated, which would cost it more.
    @casty.actor(initial=0, replicas=1)
    async def counter(ctx: casty.Context[int, Add | Increment]) -> None:
        value = 0
        async for message in ctx.inbox:
            value += message.amount
            if type(message) is Increment:
                message.reply_to.tell(value)


async def run_casty_server(address):
    async with casty.ActorSystem(cluster=casty.Cluster(bind=address)) as system:
        await system.ref(counter, "counter").ask(Increment(0))
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


async def run_casty_client(address):
    async def run_concurrently(tasks_to_run):
        await asyncio.gather(asyncio.sleep(0), *(job(size) for job, size in tasks_to_run))

    async with casty.Client(seeds=(address,), ask_timeout=timedelta(seconds=60)) as client:
        ref = client.ref(counter, "counter")
        return await measure_rates(
            lambda amount: ref.ask(Increment(amount)),
            lambda amount: ref.tell(Add(amount)),
            run_concurrently,
        )


async def run_load_node(url, name):
    """Idle until a line comes, then call other nodes at a steady rate until the input ends."""
    async with otp.open_server(Counter, name="counter"), cluster.open_node(name, url):
        print("ready", flush=True)
        await trio.to_thread.run_sync(sys.stdin.readline)
        counters = [Counter.ref(otp.Remote("counter", other)) for other in cluster.nodes()]
        deadline = trio.current_time() + random.random() / CALLS_PER_SECOND
        for _ in range(LOAD_SECONDS * CALLS_PER_SECOND):
            await trio.sleep_until(deadline)
            deadline += 1 / CALLS_PER_SECOND
            assert await random.choice(counters).call(Counter.increment, 1) > 0
        print("done", flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


def run_role(role, *arguments):
    logging.getLogger("trio_otp").setLevel(logging.ERROR)
    function = globals()[role]
    run = asyncio.run(function(*arguments)) if "casty" in role else trio.run(function, *arguments)
    if run is not None:
        print(json.dumps(run), flush=True)


@contextlib.contextmanager
def start_role(*arguments):
    """Another process in a role, and the first line that it prints."""
    code = "import sys, tests.benchmarks.cluster as b; b.run_role(*sys.argv[1:])"
    command = [sys.executable, "-c", code, *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as process:
        line = process.stdout.readline()
        assert line, f"{arguments[0]} failed"
        yield process, line


def compare_libraries(broker, rounds):
    libraries = ["otp", "casty"] if importlib.util.find_spec("casty") else ["otp"]
    best_rates = {library: dict.fromkeys(SIZES, 0) for library in libraries}
    for _ in range(rounds):
        for library in libraries:
            address = broker.url if library == "otp" else f"127.0.0.1:{find_free_port()}"
            with (
                start_role(f"run_{library}_server", address),
                start_role(f"run_{library}_client", address) as client,
            ):
                for workload, rate in json.loads(client[1]).items():
                    best_rates[library][workload] = max(best_rates[library][workload], rate)
    peer_name = (
        f"casty {importlib.metadata.version('casty')}" if "casty" in best_rates else "no casty"
    )
    print(f"{'per second':<20}{'trio_otp':>12}{peer_name:>14}{'ratio':>8}")
    for workload, otp_rate in best_rates["otp"].items():
        peer_rate = best_rates.get("casty", {}).get(workload)
        comparison = f"{peer_rate:>14,.0f}{otp_rate / peer_rate:>8.2f}" if peer_rate else ""
        print(f"{workload:<20}{otp_rate:>12,.0f}{comparison}")


def read_usage(broker):
    info = broker.get_info("cpu") | broker.get_info("stats")
    seconds = float(info["used_cpu_sys"]) + float(info["used_cpu_user"])
    return time.perf_counter(), seconds, int(info["total_commands_processed"])


def format_rates_since(broker, before):
    elapsed, seconds, commands = (b - a for a, b in zip(before, read_usage(broker), strict=True))
    return elapsed, f"{commands / elapsed:>12,.0f}{seconds / elapsed:>8.1%}"


def measure_load(broker):
    print("nodes  idle cmds/s     CPU   calls/s      cmds/s     CPU  memory")
    for count in (2, 8, 24):
        with contextlib.ExitStack() as stack:
            nodes = [
                stack.enter_context(start_role("run_load_node", broker.url, f"n{number}"))[0]
                for number in range(count)
            ]
            before = read_usage(broker)
            time.sleep(LOAD_SECONDS)
            _, idle = format_rates_since(broker, before)
            before = read_usage(broker)
            for node in nodes:
                node.stdin.write("go\n")
            assert all(node.stdout.readline() == "done\n" for node in nodes)
            elapsed, busy = format_rates_since(broker, before)
            calls = count * LOAD_SECONDS * CALLS_PER_SECOND / elapsed
            memory = broker.get_info("memory")["used_memory_human"]
            print(f"{count:>5} {idle}{calls:>10,.0f}{busy}{memory:>8}")
        wait_until_sync(lambda: not broker.execute("DBSIZE"), "the keys to expire")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--load", action="store_true", help="measure the broker's load instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Broker(directory) as broker:
        info = broker.get_info("server")
        name = info.get("server_name", "redis")
        print(f"Python {platform.python_version()}, {name} {info[f'{name}_version']}")
        measure_load(broker) if options.load else compare_libraries(broker, options.rounds)


if __name__ == "__main__":
    main()
