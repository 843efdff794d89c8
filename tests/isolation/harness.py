"""A tree with one isolated `Worker`. Its timeouts are so long that only a failure reaches them."""

import trio_otp as otp
from trio_otp.isolation import isolated

from .servers import Worker, notify

TIMEOUT_SECONDS = 60
worker = Worker.ref("worker")


def open_worker(*args, cls=Worker, shutdown=TIMEOUT_SECONDS, **options):
    spec = isolated(otp.child(cls, *args, name="worker", shutdown=shutdown, **options))
    return otp.open_supervisor([otp.child(Worker, name="sibling"), spec], max_restarts=1000)


async def call_worker(method, *args):
    return await worker.call(method, *args, timeout=TIMEOUT_SECONDS)


async def begin_blocking(blocker, method=Worker.run):
    worker.cast(method, notify, otp.self_pid(), "begun", blocker)
    assert await otp.receive(str, timeout=TIMEOUT_SECONDS) == "begun"
