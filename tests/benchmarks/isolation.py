"""Isolated children, compared with `ProcessPoolExecutor` and with casty between two processes.

    python -m tests.benchmarks.isolation --rounds 9

The libraries take turns, and each rate is the best round. Every round checks its results.
"""

import argparse
import asyncio
import contextlib
import importlib.util
import logging
import multiprocessing
import os
import platform
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import trio

import trio_otp as otp
from tests.cluster.harness import find_free_port
from tests.isolation.inspection import get_rss_bytes
from tests.isolation.workloads import Counter, add_squares, increment
from trio_otp.isolation import isolated

from . import cluster

JOB_COUNT, JOB_SIZE = 20, 500_000


async def run_concurrently(jobs):
    async with trio.open_nursery() as nursery:
        for job in jobs:
            nursery.start_soon(*job)


async def measure_otp():
    async with otp.open_server(isolated(otp.child(Counter, name="counter"))):
        counter = Counter.ref("counter")
        return await cluster.measure_rates(
            lambda amount: counter.call(Counter.increment, amount, timeout=60),
            lambda amount: counter.cast(Counter.increment, amount),
            run_concurrently,
        )


def measure_executor():
    """Sequential calls block on the future, which is faster than awaiting it."""
    rates = {}
    with ProcessPoolExecutor(1) as executor:
        for workload, window in (("sequential calls", 1), ("calls, 100 callers", cluster.CALLERS)):
            count, base = 2000, executor.submit(increment, 0).result()
            start_time = time.perf_counter()
            for _ in range(count // window):
                futures = [executor.submit(increment, 1) for _ in range(window)]
                replies = [future.result() for future in futures]
            rates[workload] = count / (time.perf_counter() - start_time)
            assert replies[-1] == base + count
    return rates


def measure_casty():
    address = f"127.0.0.1:{find_free_port()}"
    with cluster.start_role("run_casty_server", address):
        if importlib.util.find_spec("uvloop"):
            import uvloop

            return uvloop.run(cluster.run_casty_client(address))
        return asyncio.run(cluster.run_casty_client(address))


async def measure_start():
    start_time = time.perf_counter()
    async with otp.open_server(isolated(Counter)) as counter:
        seconds = time.perf_counter() - start_time
        return seconds, get_rss_bytes(await counter.call(Counter.get_os_pid))


async def measure_pool(size):
    """Return the jobs per second."""
    expected = add_squares(JOB_SIZE)

    async def run_job():
        assert await Counter.ref("pool").call(Counter.add_squares, JOB_SIZE, timeout=60) == expected

    async with otp.open_supervisor([otp.pool(isolated(Counter), size=size, name="pool")]):
        start_time = time.perf_counter()
        await run_concurrently([(run_job,)] * JOB_COUNT)
        return JOB_COUNT / (time.perf_counter() - start_time)


def measure_multiprocessing_pool(size):
    """Return the jobs per second. This is the most that the machine's cores allow."""
    with multiprocessing.Pool(size) as pool:
        pool.map(time.sleep, [0.2] * size, chunksize=1)  # Every worker has started.
        start_time = time.perf_counter()
        results = pool.map(add_squares, [JOB_SIZE] * JOB_COUNT, chunksize=1)
        rate = JOB_COUNT / (time.perf_counter() - start_time)
    assert results == [add_squares(JOB_SIZE)] * JOB_COUNT
    return rate


async def measure_kill_delay():
    """Return the seconds from the `handler_timeout` of a busy loop to the failure of its call."""
    spec = isolated(otp.child(Counter, name="counter", handler_timeout=1, restart="temporary"))
    async with otp.open_supervisor([spec]):
        start_time = time.perf_counter()
        with contextlib.suppress(otp.ProcessExited):
            await Counter.ref("counter").call(Counter.spin)
        return time.perf_counter() - start_time - spec.handler_timeout


def compare_pools(rounds):
    libraries = {
        "trio_otp": lambda size: trio.run(measure_pool, size),
        "multiprocessing": measure_multiprocessing_pool,
    }
    # A core's speed drifts between rounds, so each ratio is of two adjacent measurements.
    ratios = {library: [] for library in libraries}
    for _ in range(rounds):
        for library, measure in libraries.items():
            one_worker_rate = measure(1)
            ratios[library].append(measure(2) / one_worker_rate)
    for library, values in ratios.items():
        print(
            f"CPU-bound work on two workers, {library}: {statistics.median(values):.2f}x one "
            f"worker (median; {min(values):.2f} to {max(values):.2f})"
        )


def compare_libraries(rounds):
    libraries = {"trio_otp": lambda: trio.run(measure_otp), "executor": measure_executor}
    if importlib.util.find_spec("casty"):
        libraries["casty"] = measure_casty
    best_rates = {library: {} for library in libraries}
    for _ in range(rounds):
        for library, measure in libraries.items():
            for workload, rate in measure().items():
                best_rates[library][workload] = max(best_rates[library].get(workload, 0), rate)
    print(f"{'per second':<20}" + "".join(f"{library:>20}" for library in libraries))
    for workload, otp_rate in best_rates.pop("trio_otp").items():
        rates = [peer_rates.get(workload) for peer_rates in best_rates.values()]
        cells = [f"{rate:,.0f} ({otp_rate / rate:.2f}x)" if rate else "-" for rate in rates]
        print(f"{workload:<20}{otp_rate:>20,.0f}" + "".join(f"{cell:>20}" for cell in cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    logging.getLogger("trio_otp").setLevel(logging.CRITICAL)  # A backlog and a kill are expected.
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores")
    compare_libraries(rounds)
    seconds, rss_bytes = min(trio.run(measure_start) for _ in range(rounds))
    print(f"start of a child: {seconds * 1000:.0f} ms, RSS {rss_bytes / 1e6:.0f} MB")
    delay = max(trio.run(measure_kill_delay) for _ in range(rounds))
    print(f"kill of a busy loop, worst round: {delay * 1000:.0f} ms after its handler_timeout")
    compare_pools(rounds)


if __name__ == "__main__":
    main()
