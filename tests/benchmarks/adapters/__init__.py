"""One module per library, which uses that library's fastest documented configuration.

Each module defines:

- `run(function)`: runs an async function on the library's event loop.
- `run_concurrently(count, function)`: runs `function` in `count` tasks.
- `open_counter()`: an async context manager for one supervised server. Its value has
  `call(amount)`, which returns the new total; `cast(amount)`, sync or async as in the library; and
  `crash_and_call()`, which crashes the server and returns the next instance's total.
- `start_servers(count)`: an async context manager that starts `count` servers in sequence and stops
  them on exit. Its value is `call_all_servers(amount)`, which returns the sum of their replies.
- `STARTS_ON_FIRST_MESSAGE`: whether a server does not exist until it has received a message.
"""

import asyncio
import os

import trio

UVLOOP_VARIABLE = "BENCHMARK_UVLOOP"


async def run_concurrently_on_trio(count, function):
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(function)


async def run_concurrently_on_asyncio(count, function):
    await asyncio.gather(*(function() for _ in range(count)))


def run_on_asyncio(function):
    if os.environ.get(UVLOOP_VARIABLE):
        import uvloop

        return uvloop.run(function())
    return asyncio.run(function())
