"""Pools and tasks: `python -m tests.benchmarks.pools [ITEMS]`. ITEMS is for the memory test."""

import asyncio
import logging
import sys

import trio

import trio_otp as otp

from .measurement import (
    Stopwatch,
    check_result,
    print_table_header,
    print_table_row,
    read_resident_bytes,
)

OPERATION_COUNT = 20_000
ROUND_COUNT = 5
POOL_SIZE = 4
CONCURRENCY = 100


class Echo(otp.GenServer):
    @otp.handler
    def echo(self, value):
        return value


async def measure_calls(spec, client_count):
    ref = Echo.ref("echo")

    async def run_client():
        for number in range(OPERATION_COUNT // client_count):
            check_result(await ref.call(Echo.echo, number), number)

    async with otp.open_supervisor([spec]):
        with (stopwatch := Stopwatch()):
            async with trio.open_nursery() as nursery:
                for _ in range(client_count):
                    nursery.start_soon(run_client)
    return stopwatch.seconds


async def measure_casts(spec):
    ref = Echo.ref("echo")
    async with otp.open_supervisor([spec]):
        with (stopwatch := Stopwatch()):
            for number in range(OPERATION_COUNT):
                ref.cast(Echo.echo, number)
            check_result(await ref.call(Echo.echo, 1), 1)
    return stopwatch.seconds


async def return_item(item):
    return item


def check_total(total, item_count=OPERATION_COUNT):
    check_result(total, item_count * (item_count - 1) // 2)


async def measure_map_tasks():
    async with otp.open_supervisor() as sup:
        with (stopwatch := Stopwatch()):
            items = range(OPERATION_COUNT)
            async with sup.map_tasks(return_item, items, concurrency=CONCURRENCY) as results:
                check_total(sum([result.unwrap() async for _, result in results]))
    return stopwatch.seconds


async def measure_start_task():
    async with otp.open_supervisor() as sup:
        with (stopwatch := Stopwatch()):
            items = range(OPERATION_COUNT)
            check_total(sum([await sup.start_task(return_item, n).get_result() for n in items]))
    return stopwatch.seconds


async def measure_nursery():
    slots = trio.Semaphore(CONCURRENCY)
    send_channel, receive_channel = trio.open_memory_channel(CONCURRENCY)

    async def run_item(item):
        send_channel.send_nowait(await return_item(item))

    async def start_items():
        async with send_channel, trio.open_nursery() as nursery:
            for item in range(OPERATION_COUNT):
                await slots.acquire()
                nursery.start_soon(run_item, item)

    total = 0
    with (stopwatch := Stopwatch()):
        async with trio.open_nursery() as nursery, receive_channel:
            nursery.start_soon(start_items)
            async for value in receive_channel:
                total += value
                slots.release()
    check_total(total)
    return stopwatch.seconds


async def measure_task_group():
    slots, queue = asyncio.Semaphore(CONCURRENCY), asyncio.Queue()

    async def run_item(item):
        queue.put_nowait(await return_item(item))

    async def start_items():
        for item in range(OPERATION_COUNT):
            await slots.acquire()
            group.create_task(run_item(item))

    total = 0
    with (stopwatch := Stopwatch()):
        async with asyncio.TaskGroup() as group:
            group.create_task(start_items())
            for _ in range(OPERATION_COUNT):
                total += await queue.get()
                slots.release()
    check_total(total)
    return stopwatch.seconds


async def measure_map_memory(item_count):
    total = 0
    resident_sizes = []
    async with (
        otp.open_supervisor() as sup,
        sup.map_tasks(return_item, range(item_count), concurrency=CONCURRENCY) as results,
    ):
        async for item, result in results:
            total += result.unwrap()
            if not (item + 1) % (item_count // 10):
                resident_sizes.append(f"{read_resident_bytes() / 1e6:.1f}")
    check_total(total, item_count)
    print(f"\nRSS in MB after each tenth of {item_count:,} items: {', '.join(resident_sizes)}")


def measure_in_turn(*workloads):
    """Return the best microseconds per operation of each workload."""
    rounds = [[workload() for workload in workloads] for _ in range(ROUND_COUNT)]
    return [min(seconds) / OPERATION_COUNT * 1e6 for seconds in zip(*rounds, strict=True)]


def main(item_count=1_000_000):
    logging.disable()
    server, pool = otp.child(Echo, name="echo"), otp.pool(Echo, size=POOL_SIZE, name="echo")
    print_table_header(["CPU microseconds each", "One server", f"Pool of {POOL_SIZE}"])
    for title, function, args in [
        ("calls, one client", measure_calls, (1,)),
        ("calls, 100 clients", measure_calls, (100,)),
        ("casts", measure_casts, ()),
    ]:
        costs = measure_in_turn(
            lambda function=function, args=args: trio.run(function, server, *args),
            lambda function=function, args=args: trio.run(function, pool, *args),
        )
        print_table_row([title, *(f"{cost:.1f}" for cost in costs)])
    print()
    workloads = {
        "`map_tasks`": lambda: trio.run(measure_map_tasks),
        "`start_task` and `get_result`, one at a time": lambda: trio.run(measure_start_task),
        "trio: a nursery, a semaphore and a channel": lambda: trio.run(measure_nursery),
        "asyncio: a `TaskGroup`, a semaphore and a queue": lambda: asyncio.run(
            measure_task_group()
        ),
    }
    print_table_header(["A task for each item", "CPU microseconds each"])
    for title, cost in zip(workloads, measure_in_turn(*workloads.values()), strict=True):
        print_table_row([title, f"{cost:.1f}"])
    trio.run(measure_map_memory, item_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
