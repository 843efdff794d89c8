"""Benchmarks that run once and return a summary: large populations, latency and import time."""

import gc
import resource
import statistics
import subprocess
import sys
from functools import partial
from time import perf_counter

import trio

import trio_otp as otp

from .adapters.with_trio_otp import Counter
from .measurement import Stopwatch, check_result, read_resident_bytes


async def start_many_servers(server_count=500_000):
    start_stopwatch, stop_stopwatch = Stopwatch(), Stopwatch()
    initial_bytes = read_resident_bytes()
    async with otp.open_dynamic_supervisor() as supervisor:
        with start_stopwatch:
            for _ in range(server_count):
                await supervisor.start_child(Counter)
        gigabytes = (read_resident_bytes() - initial_bytes) / 1e9
        check_result(supervisor.count_children().active, server_count)
        stop_stopwatch.start()
    stop_stopwatch.stop()
    return (
        f"{server_count:,} servers start in {start_stopwatch.seconds:.1f} s, "
        f"stop in {stop_stopwatch.seconds:.1f} s and use {gigabytes:.2f} GB."
    )


class CollectorPauseTimer:
    """A callback for `gc.callbacks` that records the longest collection, in elapsed time."""

    max_seconds = 0

    def __call__(self, phase, info):
        if phase == "start":
            self._start_time = perf_counter()
        else:
            self.max_seconds = max(self.max_seconds, perf_counter() - self._start_time)


async def run_many_keyed_servers(server_count=1_000_000):
    class Device(Counter, hibernate_after=0):
        def __init__(self, key):
            super().__init__()
            self.key = key

    async def call_all_servers(expected):
        with (stopwatch := Stopwatch()):
            for index in range(server_count):
                device = Device.ref(otp.Keyed("devices", f"device-{index}"))
                check_result(await device.call(Device.add, 1), expected)
        return stopwatch.seconds

    pause_timer, stop_stopwatch = CollectorPauseTimer(), Stopwatch()
    gc.callbacks.append(pause_timer)
    devices = otp.keyed_supervisor(Device, name="devices")
    async with otp.open_supervisor([devices]):
        first_seconds = await call_all_servers(1)
        second_seconds = await call_all_servers(2)
        stop_stopwatch.start()
    stop_stopwatch.stop()
    gc.callbacks.remove(pause_timer)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return (
        f"{server_count:,} keyed servers with `hibernate_after=0` are started by a call in "
        f"{first_seconds:.1f} s, called again in {second_seconds:.1f} s and stopped in "
        f"{stop_stopwatch.seconds:.1f} s. Peak RSS is {peak_gigabytes:.2f} GB, and the longest "
        f"collector pause is {pause_timer.max_seconds * 1000:,.0f} ms."
    )


async def measure_latency_under_load(backlog_length):
    pending_count = 0

    class Consumer(otp.GenServer):
        @otp.handler
        async def consume(self):
            nonlocal pending_count
            pending_count -= 1

    async def refill_backlog(task_status):
        nonlocal pending_count
        task_status.started()
        while True:
            for _ in range(backlog_length - pending_count):
                consumer.cast(Consumer.consume)
            pending_count = backlog_length
            await trio.lowlevel.checkpoint()

    samples = []
    async with (
        otp.open_server(Consumer) as consumer,
        otp.open_server(Counter) as counter,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(refill_backlog)
        for index in range(1000):
            start_time = perf_counter()
            check_result(await counter.call(Counter.add, 1), index + 1)
            samples.append((perf_counter() - start_time) * 1000)
        nursery.cancel_scope.cancel()
    percentiles = statistics.quantiles(samples, n=100)
    return (
        f"With {backlog_length:,} casts queued at another server, a call takes "
        f"{percentiles[49]:.1f} ms (median) and {percentiles[98]:.1f} ms (99th percentile)."
    )


def measure_import_time():
    code = "import trio, timeit; print(timeit.timeit('import trio_otp', number=1))"
    seconds = min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    return f"`import trio_otp` takes {seconds * 1000:.0f} ms once trio is loaded."


CASES = {
    "many-servers": partial(trio.run, start_many_servers),
    "million-keyed": partial(trio.run, run_many_keyed_servers),
    "latency-10k": partial(trio.run, measure_latency_under_load, 10_000),
    "latency-100k": partial(trio.run, measure_latency_under_load, 100_000),
    "latency-500k": partial(trio.run, measure_latency_under_load, 500_000),
    "import": measure_import_time,
}


def run_benchmark(row):
    return CASES[row]()
