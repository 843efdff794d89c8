"""The rows of the comparison, written once for all adapters. Every result is checked.

A timed workload runs its measured part under `stopwatch` and returns the number of operations.
A memory workload returns bytes per server.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from .measurement import check_result, read_resident_bytes

SERVER_COUNT = 5_000


async def make_calls(adapter, stopwatch, *, client_count, call_count):
    async with adapter.open_counter() as counter:
        call = counter.call

        async def call_repeatedly(count):
            for _ in range(count):
                await call(1)

        # An adapter has its own loop if its `call` is a wrapper that users would not write.
        run_client = partial(
            getattr(counter, "call_repeatedly", call_repeatedly), call_count // client_count
        )
        with stopwatch:
            await adapter.run_concurrently(client_count, run_client)
        check_result(await call(0), call_count)
    return call_count


async def make_casts(adapter, stopwatch, cast_count=100_000):
    async with adapter.open_counter() as counter:
        cast = counter.cast
        first_cast = cast(0)
        if is_async := inspect.isawaitable(first_cast):
            await first_cast
        with stopwatch:
            if hasattr(counter, "cast_repeatedly"):
                counter.cast_repeatedly(cast_count)
            elif is_async:
                for _ in range(cast_count):
                    await cast(1)
            else:
                for _ in range(cast_count):
                    cast(1)
            check_result(await counter.call(0), cast_count)
    return cast_count


async def start_servers(adapter, stopwatch):
    stopwatch.start()
    async with adapter.start_servers(SERVER_COUNT) as call_all_servers:
        if adapter.STARTS_ON_FIRST_MESSAGE:
            await call_all_servers(0)
        stopwatch.stop()
        check_result(await call_all_servers(1), SERVER_COUNT)
    return SERVER_COUNT


async def stop_servers(adapter, stopwatch, *, after_call):
    async with adapter.start_servers(SERVER_COUNT) as call_all_servers:
        if after_call or adapter.STARTS_ON_FIRST_MESSAGE:
            check_result(await call_all_servers(1), SERVER_COUNT)
        stopwatch.start()
    stopwatch.stop()
    return SERVER_COUNT


async def start_call_and_stop_servers(adapter, stopwatch):
    with stopwatch:
        async with adapter.start_servers(SERVER_COUNT) as call_all_servers:
            check_result(await call_all_servers(1), SERVER_COUNT)
    return SERVER_COUNT


async def restart_server(adapter, stopwatch, crash_count=2_000, **child_options):
    async with adapter.open_counter(**child_options) as counter:
        await counter.call(7)
        with stopwatch:
            for _ in range(crash_count):
                check_result(await counter.crash_and_call(), 0)
    return crash_count


async def measure_server_bytes(adapter, **child_options):
    async with adapter.start_servers(10, **child_options) as call_all_servers:
        await call_all_servers(1)  # One-time allocations are not a cost per server.
    initial_bytes = read_resident_bytes()
    async with adapter.start_servers(SERVER_COUNT, **child_options) as call_all_servers:
        check_result(await call_all_servers(1), SERVER_COUNT)
        return (read_resident_bytes() - initial_bytes) / SERVER_COUNT


@dataclass(frozen=True)
class Workload:
    title: str
    function: Callable
    measures_memory: bool = False
    # Child options for trio_otp. The other libraries run the same workload without them.
    otp_options: dict = field(default_factory=dict)


WORKLOADS = {
    "call": Workload("calls, one client", partial(make_calls, client_count=1, call_count=20_000)),
    "call-100": Workload(
        "calls, 100 clients", partial(make_calls, client_count=100, call_count=30_000)
    ),
    "cast": Workload("casts", make_casts),
    "start": Workload("start", start_servers),
    "stop": Workload("stop, never called", partial(stop_servers, after_call=False)),
    "stop-called": Workload("stop, after a call", partial(stop_servers, after_call=True)),
    "lifecycle": Workload("start, first call, stop", start_call_and_stop_servers),
    "restart": Workload("crash, restart, call", restart_server),
    "restart-keep": Workload(
        "crash by a cast, call (`keep_mailbox`)", restart_server, otp_options={"keep_mailbox": True}
    ),
    "memory": Workload(
        "bytes per server, awake after a call", measure_server_bytes, measures_memory=True
    ),
    "memory-hibernated": Workload(
        "bytes per server, hibernated after a call",
        measure_server_bytes,
        measures_memory=True,
        otp_options={"hibernate_after": 0},
    ),
}
