"""casty, with the state in a local variable: `ctx.state` is slower, and survives a crash."""

import contextlib
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace

from casty import ActorSystem, Askable, Backoff, Context, actor

from . import run_concurrently_on_asyncio, run_on_asyncio

run = run_on_asyncio
run_concurrently = run_concurrently_on_asyncio
STARTS_ON_FIRST_MESSAGE = True


@dataclass(frozen=True)
class Add(Askable[int]):
    amount: int


@dataclass(frozen=True)
class Tell:
    amount: int | None


@actor(initial=0)
async def run_counter(ctx: Context[int, Add | Tell]) -> None:
    total = 0
    async for message in ctx.inbox:
        total += message.amount
        if type(message) is Add:
            message.reply_to.tell(total)


class NullObserver:
    """Subscribes to no event, so that casty builds none."""

    def wants(self, kind):
        return False

    def __call__(self, event):
        raise AssertionError(f"unexpected event {event!r}")


def make_system():
    return ActorSystem(backoff=Backoff(timedelta(0), timedelta(0)), observer=NullObserver())


@contextlib.asynccontextmanager
async def open_counter():
    async with make_system() as node:
        ref = node.ref(run_counter, "counter")

        async def crash_and_call():
            ref.tell(Tell(None))
            return await ref.ask(Add(0))

        async def call_repeatedly(count):
            for _ in range(count):
                await ref.ask(Add(1))

        def cast_repeatedly(count):
            for _ in range(count):
                ref.tell(Tell(1))

        yield SimpleNamespace(
            call_repeatedly=call_repeatedly,
            cast_repeatedly=cast_repeatedly,
            call=lambda amount: ref.ask(Add(amount)),
            cast=lambda amount: ref.tell(Tell(amount)),
            crash_and_call=crash_and_call,
        )


@contextlib.asynccontextmanager
async def start_servers(count):
    async with make_system() as node:
        refs = [node.ref(run_counter, str(number)) for number in range(count)]

        async def call_all_servers(amount):
            return sum([await ref.ask(Add(amount)) for ref in refs])

        yield call_all_servers
