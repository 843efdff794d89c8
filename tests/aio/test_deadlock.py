"""Deadlock detection for an asyncio task that a process's main task awaits."""

from math import inf

import trio

import trio_otp as otp
from trio_otp import aio

from ..helpers.actors import Counter, capture_result


async def test_task_that_awaits_its_own_result_through_asyncio():
    async def wait_for_own_result():
        async with trio.open_nursery():
            return await capture_result(aio.run_asyncio(task.get_result))

    async with aio.open_supervisor() as sup:
        task = sup.start_task(wait_for_own_result)
        assert isinstance(await task.get_result(), otp.Deadlock)


async def test_only_worker_that_calls_its_pool_through_asyncio():
    ref = Counter.ref("workers")

    def call_pool():
        return capture_result(ref.call(Counter.get_value, timeout=inf))

    async with aio.open_supervisor([otp.pool(Counter, size=1, name="workers")]):
        result = await ref.call(Counter.run_function, aio.run_asyncio, call_pool, timeout=inf)
        assert isinstance(result, otp.Deadlock)
