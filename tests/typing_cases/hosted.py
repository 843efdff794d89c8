"""Input for mypy and pyright on `aio` and `blocking`. See `handlers.py` for the markers."""

import asyncio
from functools import partial
from typing import assert_type

import trio
from fastapi import FastAPI

import trio_otp as otp
from trio_otp import aio, blocking


class Store(otp.GenServer):
    @otp.handler
    def put(self, key: str, *, ttl: float = 0) -> int:
        return 1

    @otp.handler
    async def get(self, key: str) -> str | otp.Stop:
        return key

    @otp.handler
    def get_later(self) -> otp.Reply[bytes]:
        return otp.Reply(b"")

    @otp.handler
    def close(self) -> otp.Stop:
        return otp.Stop()


class Other(otp.GenServer):
    @otp.handler
    def ping(self) -> None:
        pass


store = Store.ref("store")
app = FastAPI(lifespan=aio.lifespan([Store]))


def use_portal() -> None:
    with blocking.open_supervisor([Store], max_restarts=1) as portal:
        assert_type(portal.call(store, Store.put, "key", timeout=1), int)
        assert_type(portal.call(store, partial(Store.put, ttl=5), "key"), int)
        assert_type(portal.call(store, Store.get, "key"), str)
        assert_type(portal.call(store, Store.get_later), bytes)
        assert_type(portal.call(store, Store.close), None)
        assert_type(portal.run_sync(otp.whereis, "store"), otp.Pid | None)
        assert_type(portal.run(trio.sleep, 1.0), None)
        portal.cast(store, Store.put, "key")
        portal.call(store, Store.put, 1)  # rejected
        portal.call(store, Store.put)  # rejected
        portal.call(store, Other.ping)  # rejected
        portal.cast(store, Store.put, 1)  # rejected
        portal.cast(store, Other.ping)  # rejected
        portal.run(trio.sleep, "1")  # rejected


async def fetch(url: str) -> bytes:
    await asyncio.sleep(0)
    return url.encode()


async def use_asyncio() -> None:
    async with aio.open_supervisor([Store]) as supervisor:
        assert_type(supervisor, otp.SupervisorRef)
        assert_type(await aio.run_asyncio(fetch, "url"), bytes)
        assert_type(await aio.run_trio(fetch, "url"), bytes)
        await aio.run_asyncio(fetch, 1)  # rejected
        await aio.run_trio(fetch)  # rejected
