"""trio_otp as the README uses it: a named child, `Counter.ref(name)` and a `def` handler."""

import contextlib
from functools import partial
from types import SimpleNamespace

import trio

import trio_otp as otp

from . import run_concurrently_on_trio

run = trio.run
run_concurrently = run_concurrently_on_trio
STARTS_ON_FIRST_MESSAGE = False


class Counter(otp.GenServer):
    def __init__(self):
        self.total = 0

    @otp.handler
    def add(self, amount):
        self.total += amount
        return self.total


@contextlib.asynccontextmanager
async def open_counter(**child_options):
    spec = otp.child(Counter, name="counter", **child_options)
    async with otp.open_supervisor([spec], max_restarts=10**9):
        ref = Counter.ref("counter")

        async def crash_by_call():
            # A crash drops the queued messages, so the next call must wait for this one to fail.
            with contextlib.suppress(otp.ProcessExited):
                await ref.call(Counter.add, None)
            return await ref.call(Counter.add, 0)

        async def crash_by_cast():
            ref.cast(Counter.add, None)
            return await ref.call(Counter.add, 0)

        async def call_repeatedly(count):
            for _ in range(count):
                await ref.call(Counter.add, 1)

        def cast_repeatedly(count):
            for _ in range(count):
                ref.cast(Counter.add, 1)

        yield SimpleNamespace(
            call_repeatedly=call_repeatedly,
            cast_repeatedly=cast_repeatedly,
            call=partial(ref.call, Counter.add),
            cast=partial(ref.cast, Counter.add),
            crash_and_call=crash_by_cast if child_options.get("keep_mailbox") else crash_by_call,
        )


@contextlib.asynccontextmanager
async def start_servers(count, **child_options):
    async with otp.open_dynamic_supervisor() as supervisor:
        spec = otp.child(Counter, **child_options)
        refs = [await supervisor.start_child(spec) for _ in range(count)]

        async def call_all_servers(amount):
            return sum([await ref.call(Counter.add, amount) for ref in refs])

        yield call_all_servers
