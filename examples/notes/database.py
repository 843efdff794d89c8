"""A server that holds a pool of PostgreSQL connections. A connection error crashes it."""

import contextlib
from collections.abc import AsyncIterator

import asyncpg

import trio_otp as otp
from trio_otp import aio

SCHEMA = "CREATE TABLE IF NOT EXISTS notes (id bigserial PRIMARY KEY, text text NOT NULL)"


class Database(otp.GenServer):
    def __init__(self, url: str) -> None:
        self.url = url

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self.pool = await aio.run_asyncio(self.create_pool)
        try:
            await aio.run_asyncio(self.pool.execute, SCHEMA)
            yield
        finally:
            with otp.cleanup_scope():
                await aio.run_asyncio(self.pool.close)

    async def create_pool(self) -> "asyncpg.Pool[asyncpg.Record]":
        return await asyncpg.create_pool(self.url, min_size=1, max_size=10)

    # A value that PostgreSQL rejects is the caller's error, and must not crash the server.

    @otp.handler(concurrent=True, raises=asyncpg.DataError)
    async def add_note(self, text: str) -> int:
        query = "INSERT INTO notes (text) VALUES ($1) RETURNING id"
        note_id: int = await aio.run_asyncio(self.pool.fetchval, query, text)
        return note_id

    @otp.handler(concurrent=True, cancel_with_caller=True, raises=asyncpg.DataError)
    async def get_note(self, note_id: int) -> str | None:
        query = "SELECT text FROM notes WHERE id = $1"
        text: str | None = await aio.run_asyncio(self.pool.fetchval, query, note_id)
        return text
