"""The job queue. All durable state is in SQLite, so any process may crash at any time."""

import contextlib
import sqlite3
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import trio

import trio_otp as otp

MAX_FAILURES = 3
SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS jobs (
        id INTEGER PRIMARY KEY,
        file TEXT NOT NULL,
        state TEXT NOT NULL DEFAULT 'queued',
        failures INTEGER NOT NULL DEFAULT 0,
        sha256 TEXT,
        error TEXT
    );
    CREATE INDEX IF NOT EXISTS jobs_by_state ON jobs (state);
"""


@dataclass(frozen=True)
class Job:
    id: int
    file: str
    state: Literal["queued", "running", "done", "failed"]
    failures: int
    sha256: str | None
    error: str | None


class BacklogFull(Exception):
    pass


class Store(otp.GenServer, name="store", mailbox_size=1000):
    """Owns the database, assigns jobs to workers, and requeues the job of a worker that exits."""

    def __init__(self, path: Path, backlog: int) -> None:
        self.path, self.backlog = path, backlog
        self.idle_workers: deque[otp.Caller] = deque()
        self.assigned_jobs: dict[otp.Monitor, Job] = {}

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        # Autocommit mode. Several threads use the connection, but never concurrently.
        self.db = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        with contextlib.closing(self.db):
            await trio.to_thread.run_sync(self.db.executescript, SCHEMA)
            yield

    async def init(self) -> None:
        # No worker outlives the store, so these jobs were interrupted.
        await self.execute_sql("UPDATE jobs SET state = 'queued' WHERE state = 'running'")

    @otp.handler(raises=BacklogFull)
    async def submit_job(self, file: str) -> Job:
        job = await self.execute_sql(
            "INSERT INTO jobs (file) SELECT ?"
            " WHERE (SELECT count(*) FROM jobs WHERE state = 'queued') < ? RETURNING *",
            file,
            self.backlog,
        )
        if job is None:
            raise BacklogFull(f"the backlog is full at {self.backlog} jobs")
        await self.assign_jobs()
        return job

    @otp.handler
    async def get_job(self, id: int) -> Job | None:
        return await self.execute_sql("SELECT * FROM jobs WHERE id = ?", id)

    @otp.handler
    async def take_job(self) -> otp.Reply[Job]:
        """Reply with the oldest queued job, as soon as there is one."""
        self.idle_workers.append(otp.current_caller())
        await self.assign_jobs()
        return otp.NoReply()

    @otp.handler
    async def finish_job(self, job: Job, sha256: str) -> None:
        [monitor] = (monitor for monitor, assigned in self.assigned_jobs.items() if assigned == job)
        del self.assigned_jobs[monitor]
        otp.demonitor(monitor, flush=True)
        await self.execute_sql(
            "UPDATE jobs SET state = 'done', sha256 = ?, error = NULL WHERE id = ?", sha256, job.id
        )

    async def handle_info(self, message: object) -> None:
        if not isinstance(message, otp.Down):
            return
        job = self.assigned_jobs.pop(message.monitor)
        if isinstance(message.reason, Exception):
            await self.execute_sql(
                "UPDATE jobs SET state = ?, failures = failures + 1, error = ? WHERE id = ?",
                "queued" if job.failures + 1 < MAX_FAILURES else "failed",
                repr(message.reason),
                job.id,
            )
        else:  # A kill or a shutdown does not count as a failure of the job.
            await self.execute_sql("UPDATE jobs SET state = 'queued' WHERE id = ?", job.id)
        await self.assign_jobs()

    async def assign_jobs(self) -> None:
        while self.idle_workers:
            worker = self.idle_workers[0]
            if worker.waiting and worker.pid:
                job = await self.execute_sql(
                    "UPDATE jobs SET state = 'running'"
                    " WHERE id = (SELECT min(id) FROM jobs WHERE state = 'queued') RETURNING *"
                )
                if job is None:
                    return
                # If the worker exited during the query, its Down is sent immediately.
                self.assigned_jobs[otp.monitor(worker.pid)] = job
                worker.reply(job)
            self.idle_workers.popleft()

    async def execute_sql(self, statement: str, *values: object) -> Job | None:
        """Run one statement in a thread, and return the job that it yields, if any."""
        rows = await trio.to_thread.run_sync(lambda: self.db.execute(statement, values).fetchall())
        return Job(*rows[0]) if rows else None


store = Store.ref("store")
