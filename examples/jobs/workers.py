"""The workers. A job is to compute the SHA-256 of a file."""

import hashlib
import math
from pathlib import Path

import trio

import trio_otp as otp

from .store import Store, store


async def run_worker(directory: Path) -> None:
    """Run one job at a time. An exception crashes the worker, and the store receives a `Down`."""
    while True:
        # A stop request cancels only this wait. A running job has until the shutdown timeout.
        with otp.move_on_at_stop() as wait_scope:
            job = await store.call(Store.take_job, timeout=math.inf)
        if wait_scope.cancelled_caught:
            return
        # The thread only reads, so it is safe to abandon when the worker is killed.
        sha256 = await trio.to_thread.run_sync(
            compute_checksum, directory / job.file, abandon_on_cancel=True
        )
        await store.call(Store.finish_job, job, sha256, timeout=math.inf)


def compute_checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1024 * 1024):
            trio.from_thread.check_cancelled()
            digest.update(chunk)
    return digest.hexdigest()
