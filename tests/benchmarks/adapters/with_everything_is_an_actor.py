"""everything-is-an-actor, with an unbounded mailbox (`mailbox_size=0`), which is its fastest."""

import asyncio
import contextlib
from types import SimpleNamespace

from actor_for_agents import Actor, ActorSystem, OneForOneStrategy

from . import run_concurrently_on_asyncio, run_on_asyncio

run = run_on_asyncio
run_concurrently = run_concurrently_on_asyncio
STARTS_ON_FIRST_MESSAGE = False


class Counter(Actor):
    def __init__(self):
        self.total = 0

    async def on_receive(self, amount):
        self.total += amount
        return self.total


class Parent(Actor):
    def supervisor_strategy(self):
        return OneForOneStrategy(max_restarts=10**9)

    async def on_receive(self, count):
        spawn = self.context.spawn
        return [await spawn(Counter, str(number), mailbox_size=0) for number in range(count)]


@contextlib.asynccontextmanager
async def open_supervised_servers(count):
    system = ActorSystem()
    parent = await system.spawn(Parent, "parent")
    refs = await parent.ask(count, timeout=60)
    await asyncio.sleep(0)  # `spawn` returns before the actor's task has run.
    yield refs
    await system.shutdown()


@contextlib.asynccontextmanager
async def open_counter():
    async with open_supervised_servers(1) as (ref,):

        async def crash_and_call():
            await ref.tell(None)
            return await ref.ask(0)

        yield SimpleNamespace(call=ref.ask, cast=ref.tell, crash_and_call=crash_and_call)


@contextlib.asynccontextmanager
async def start_servers(count):
    async with open_supervised_servers(count) as refs:

        async def call_all_servers(amount):
            return sum([await ref.ask(amount) for ref in refs])

        yield call_all_servers
