"""fauxtp on trio, addressed by pid, which avoids its registry."""

import contextlib
from functools import partial
from types import SimpleNamespace

import anyio
import trio
from fauxtp import GenServer, call, cast
from fauxtp.supervisor import ChildSpec, Supervisor

from . import run_concurrently_on_trio

run = trio.run
run_concurrently = run_concurrently_on_trio
STARTS_ON_FIRST_MESSAGE = False
started = []


class Counter(GenServer):
    async def init(self):
        started.append(self.pid)
        return 0

    async def handle_call(self, amount, caller, total):
        return total + amount, total + amount

    async def handle_cast(self, amount, total):
        return total + amount


async def wait_until_started(count):
    while len(started) < count:
        await trio.lowlevel.checkpoint()


async def call_all_servers(amount):
    return sum([await call(pid, amount) for pid in started])


@contextlib.asynccontextmanager
async def start_servers(count):
    # Unsupervised, which is faster: its supervisor cannot wait for each child to start.
    started.clear()
    async with anyio.create_task_group() as group:
        for number in range(count):
            await Counter.start(task_group=group)
            await wait_until_started(number + 1)
        yield call_all_servers
        group.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def open_supervised_servers(count):
    started.clear()
    async with anyio.create_task_group() as group:
        children = [ChildSpec(Counter, str(number)) for number in range(count)]
        await Supervisor.start(children=children, task_group=group)
        await wait_until_started(count)
        yield
        group.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def open_counter():
    async def crash_and_call():
        instance_count = len(started)
        await cast(started[-1], None)
        await wait_until_started(instance_count + 1)
        return await call(started[-1], 0)

    async with open_supervised_servers(1):
        pid = started[0]
        yield SimpleNamespace(
            call=partial(call, pid), cast=partial(cast, pid), crash_and_call=crash_and_call
        )
