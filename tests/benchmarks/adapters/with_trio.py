"""Plain trio: a channel, a reply channel and a timeout for each call, and a retry loop."""

import contextlib
import math
from types import SimpleNamespace

import trio

from . import run_concurrently_on_trio

run = trio.run
run_concurrently = run_concurrently_on_trio
STARTS_ON_FIRST_MESSAGE = False


async def serve(task_status):
    outbox, inbox = trio.open_memory_channel(math.inf)
    task_status.started(outbox)
    while True:
        total = 0
        with contextlib.suppress(TypeError):
            async for amount, replies in inbox:
                total += amount
                if replies is not None:
                    replies.send_nowait(total)


async def call(server, amount):
    replies, reply_receiver = trio.open_memory_channel(1)
    with trio.fail_after(5):
        server.send_nowait((amount, replies))
        return await reply_receiver.receive()


@contextlib.asynccontextmanager
async def open_counter():
    async with trio.open_nursery() as nursery:
        server = await nursery.start(serve)

        def cast(amount):
            server.send_nowait((amount, None))

        async def crash_and_call():
            cast(None)
            return await call(server, 0)

        yield SimpleNamespace(
            call=lambda amount: call(server, amount), cast=cast, crash_and_call=crash_and_call
        )
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def start_servers(count):
    async with trio.open_nursery() as nursery:
        servers = [await nursery.start(serve) for _ in range(count)]

        async def call_all_servers(amount):
            return sum([await call(server, amount) for server in servers])

        yield call_all_servers
        nursery.cancel_scope.cancel()
