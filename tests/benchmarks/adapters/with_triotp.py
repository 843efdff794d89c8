"""triotp, whose calls have no timeout by default, which is its fastest configuration."""

import contextlib
import sys
from functools import partial
from types import SimpleNamespace

import logbook
import trio
from triotp import gen_server, mailbox, supervisor

from . import run_concurrently_on_trio

run_concurrently = run_concurrently_on_trio
STARTS_ON_FIRST_MESSAGE = False
started = []


def run(function):
    async def main():
        mailbox._init()  # What `node.run` does before it starts an application.
        return await function()

    with logbook.NullHandler():
        return trio.run(main)


async def init(_):
    started.append(None)
    return 0


async def handle_call(amount, caller, total):
    return gen_server.Reply(total + amount), total + amount


async def handle_cast(amount, total):
    return gen_server.NoReply(), total + amount


async def terminate(reason, total):
    pass


async def wait_until_started(count):
    while len(started) < count:
        await trio.lowlevel.checkpoint()


@contextlib.asynccontextmanager
async def open_supervised_servers(names):
    started.clear()
    module = sys.modules[__name__]
    specs = [supervisor.child_spec(name, gen_server.start, [module, None, name]) for name in names]
    async with trio.open_nursery() as nursery:
        await nursery.start(supervisor.start, specs, supervisor.options(max_restarts=10**9))
        await wait_until_started(len(names))
        yield
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def open_counter():
    async def crash_and_call():
        instance_count = len(started)
        await gen_server.cast("counter", None)
        await wait_until_started(instance_count + 1)
        return await gen_server.call("counter", 0)

    async with open_supervised_servers(["counter"]):
        yield SimpleNamespace(
            call=partial(gen_server.call, "counter"),
            cast=partial(gen_server.cast, "counter"),
            crash_and_call=crash_and_call,
        )


@contextlib.asynccontextmanager
async def start_servers(count):
    names = [str(number) for number in range(count)]

    async def call_all_servers(amount):
        return sum([await gen_server.call(name, amount) for name in names])

    async with open_supervised_servers(names):
        yield call_all_servers
