"""Step 1: plain trio. One crash cancels every task in a nursery, so you write a retry loop."""

import itertools
from collections.abc import Awaitable, Callable, Iterator

import trio


async def read_thermometer(lines: Iterator[str]) -> None:
    for line in lines:
        await trio.sleep(0.01)
        print("temperature", float(line))


async def run_clock() -> None:
    try:
        await trio.sleep_forever()
    finally:
        print("the clock has stopped")


async def run_with_retries(
    function: Callable[[Iterator[str]], Awaitable[None]], lines: Iterator[str]
) -> None:
    for attempt in itertools.count(1):
        try:
            await function(lines)
            return
        except Exception as error:
            print(f"attempt {attempt} failed: {error}")


async def main() -> None:
    print("-- a bare nursery")
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_clock)
            nursery.start_soon(read_thermometer, iter(["20", "#?!", "22"]))
    except* ValueError:
        print("one bad line cancelled every task")

    print("-- with a retry loop")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_clock)
        await run_with_retries(read_thermometer, iter(["20", "#?!", "22"]))
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main)
