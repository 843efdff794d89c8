"""Step 2: a supervisor is a nursery with a built-in retry loop and a restart limit."""

import itertools
from collections.abc import Iterator

import trio

import trio_otp as otp


async def read_thermometer(lines: Iterator[str]) -> None:
    for line in lines:
        await trio.sleep(0.01)
        print("temperature", float(line))


async def run_clock() -> None:
    try:
        await trio.sleep_forever()
    finally:
        print("the clock has stopped")


async def main() -> None:
    print("-- one bad line")
    async with otp.open_supervisor([run_clock]) as sup:
        sup.start_soon(read_thermometer, iter(["20", "#?!", "22"]))

    print("-- only bad lines")
    try:
        async with otp.open_supervisor([run_clock]) as sup:
            sup.start_soon(read_thermometer, itertools.repeat("#?!"))
    except otp.MaxRestartsExceeded as error:
        print("restart limit exceeded:", error.reason)


if __name__ == "__main__":
    trio.run(main)
