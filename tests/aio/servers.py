"""Servers for the tests of hosted trees. Isolated children import this module."""

import asyncio
import os

import trio

import trio_otp as otp

from ..helpers.actors import Counter

COUNTER = otp.child(Counter, name="counter")
counter = Counter.ref("counter")


class PidServer(otp.GenServer):
    @otp.handler
    def get_os_pid(self):
        return os.getpid()

    @otp.handler
    async def increment_parent_counter(self):
        return await counter.call(Counter.increment, 1)


async def block_counter():
    """Make the counter wait in a handler. Return the event that lets it continue."""
    has_begun, may_continue = asyncio.Event(), trio.Event()

    async def wait():
        has_begun.set()
        await may_continue.wait()

    counter.cast(Counter.run_function, wait)
    await has_begun.wait()
    return may_continue
