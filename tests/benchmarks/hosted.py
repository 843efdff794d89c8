"""Trees on asyncio and on a thread: `python -m tests.benchmarks.hosted`. See docs/asyncio.md."""

import argparse
import asyncio
import contextlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import trio_otp as otp
from trio_otp import aio, blocking

from .adapters import UVLOOP_VARIABLE, run_concurrently_on_asyncio, run_on_asyncio
from .adapters.with_trio_otp import Counter
from .comparison import Column, measure_in_turn
from .measurement import Stopwatch, check_result, print_table_header, print_table_row
from .workloads import WORKLOADS

PEERS = ["everything_is_an_actor", *(["casty"] if sys.version_info >= (3, 12) else [])]
COMPARED_ROWS = ["call-100", "call", "cast"]
CHILDREN = [otp.child(Counter, name="counter")]
counter = Counter.ref("counter")


@contextlib.asynccontextmanager
async def open_counter():
    async with aio.open_supervisor(CHILDREN):
        yield SimpleNamespace(
            call=partial(counter.call, Counter.add), cast=partial(counter.cast, Counter.add)
        )


ADAPTER = SimpleNamespace(open_counter=open_counter, run_concurrently=run_concurrently_on_asyncio)


async def call_idle_tree(stopwatch, call_count=500):
    """Each call wakes trio's I/O thread. The cost of the same sleeps alone is subtracted."""
    async with aio.open_supervisor(CHILDREN):
        sleep_stopwatch = Stopwatch()
        with sleep_stopwatch:
            for _ in range(call_count):
                await asyncio.sleep(0.001)
        with stopwatch:
            for _ in range(call_count):
                await asyncio.sleep(0.001)
                total = await counter.call(Counter.add, 1)
    check_result(total, call_count)
    stopwatch.seconds -= sleep_stopwatch.seconds
    return call_count


async def get_one():
    return 1


async def cross_repeatedly(run_function, client_count, stopwatch, call_count=10_000):
    total = 0

    async def run_client():
        nonlocal total
        for _ in range(call_count // client_count):
            result = await run_function(get_one)
            total += result

    is_client_on_trio = run_function is aio.run_asyncio
    async with aio.open_supervisor():
        with stopwatch:
            await run_concurrently_on_asyncio(
                client_count, partial(aio.run_trio, run_client) if is_client_on_trio else run_client
            )
    check_result(total, call_count)
    return call_count


def call_through_portal(thread_count, stopwatch, call_count=8_000):
    def run_client(_):
        for _ in range(call_count // thread_count):
            portal.call(counter, Counter.add, 1)

    with blocking.open_supervisor(CHILDREN) as portal, ThreadPoolExecutor(thread_count) as executor:
        with stopwatch:
            list(executor.map(run_client, range(thread_count)))
        check_result(portal.call(counter, Counter.add, 0), call_count)
    return call_count


ASYNCIO_CASES = {
    **{WORKLOADS[row].title: partial(WORKLOADS[row].function, ADAPTER) for row in COMPARED_ROWS},
    "calls, 1 ms apart": call_idle_tree,
    "`run_asyncio`, one task": partial(cross_repeatedly, aio.run_asyncio, 1),
    "`run_asyncio`, 100 tasks": partial(cross_repeatedly, aio.run_asyncio, 100),
    "`run_trio`, one task": partial(cross_repeatedly, aio.run_trio, 1),
}
THREAD_CASES = {
    "`portal.call`, one thread": partial(call_through_portal, 1),
    "`portal.call`, 8 threads": partial(call_through_portal, 8),
}


def run_benchmark(title):
    """Return operations per CPU second. The worker process calls this for each round."""
    stopwatch = Stopwatch()
    if title in THREAD_CASES:
        return THREAD_CASES[title](stopwatch) / stopwatch.seconds
    return run_on_asyncio(partial(ASYNCIO_CASES[title], stopwatch)) / stopwatch.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--uvloop", action="store_true", help="run every library on uvloop")
    options = parser.parse_args()
    if options.uvloop:
        os.environ[UVLOOP_VARIABLE] = "1"
    peer_rows = {WORKLOADS[row].title: row for row in COMPARED_ROWS}
    print_table_header(["Per CPU second", "trio_otp", *PEERS, "vs. best peer"])
    for title in [*ASYNCIO_CASES, *THREAD_CASES]:
        columns = [Column("trio_otp", sys.executable, ("hosted", title))]
        if row := peer_rows.get(title):
            columns += [Column(peer, sys.executable, ("peers", peer, row)) for peer in PEERS]
        rate, *peer_rates = map(max, measure_in_turn(columns, options.rounds).values())
        cells = [f"{each:,.0f}" for each in peer_rates] or [""] * len(PEERS)
        ratio = f"{rate / max(peer_rates):.2f}x" if peer_rates else ""
        print_table_row([title, f"{rate:,.0f}", *cells, ratio])


if __name__ == "__main__":
    main()
