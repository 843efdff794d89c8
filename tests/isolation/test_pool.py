"""A pool whose workers are isolated, and a pool that is isolated as a whole."""

import os
import threading

import pytest
import trio

import trio_otp as otp
from trio_otp.isolation import isolated

from ..helpers.actors import BackgroundCall
from ..helpers.waiting import TIMEOUT_SECONDS, wait_until


class PoolWorker(otp.GenServer):
    def __init__(self):
        self.values = []

    @otp.handler
    def get_os_pid(self):
        return os.getpid()

    @otp.handler
    def append_value(self, value):
        self.values.append(value)
        return threading.Lock()  # The result of a cast is never serialized.

    @otp.handler(raises=IndexError)
    def pop_value(self):
        return self.values.pop()

    @otp.handler(concurrent=True)
    async def wait_for_value(self, observer):
        otp.send(observer, "begun")
        return await wait_until(lambda: self.values)

    @otp.handler(concurrent=True, cancel_with_caller=True)
    async def wait_for_cancellation(self, observer):
        otp.send(observer, "begun")
        try:
            await trio.sleep_forever()
        finally:
            otp.send(observer, "cancelled")

    @otp.handler
    def send_value(self, observer, value):
        otp.send(observer, value)

    @otp.handler
    def spin_forever(self):
        while True:
            pass

    @otp.handler
    async def sleep_forever(self, observer):
        otp.send(observer, "begun")
        await trio.sleep_forever()


workers = PoolWorker.ref("workers")


def open_pool(size=1, **options):
    pool = otp.pool(isolated(otp.child(PoolWorker)), size=size, name="workers", **options)
    return otp.open_supervisor([pool])


async def call_pool(method, *args):
    return await workers.call(method, *args, timeout=TIMEOUT_SECONDS)


async def test_workers_have_own_os_processes():
    async with open_pool(size=2):
        os_pids = {await call_pool(PoolWorker.get_os_pid) for _ in range(4)}
    assert len(os_pids - {os.getpid()}) == 2


async def test_casts_errors_and_unserializable_arguments_leave_worker_usable(events):
    async with open_pool():
        with pytest.raises(IndexError):
            await call_pool(PoolWorker.pop_value)
        with pytest.raises(TypeError, match="lock"):
            await call_pool(PoolWorker.append_value, threading.Lock())
        for value in (1, threading.Lock(), 2):
            workers.cast(PoolWorker.append_value, value)
        assert [await call_pool(PoolWorker.pop_value) for _ in range(2)] == [2, 1]
    assert events.get_drops() == [("unhandled", 1)]


async def test_concurrent_handler_leaves_worker_idle():
    async with open_pool(), otp.open_mailbox() as pid, trio.open_nursery() as nursery:
        call = BackgroundCall(nursery, call_pool, PoolWorker.wait_for_value, pid)
        await otp.receive()
        workers.cast(PoolWorker.append_value, 1)
    assert call.result == [1]


async def test_handler_timeout_ends_busy_loop_and_queue_continues(events):
    async with open_pool(handler_timeout=2):
        workers.cast(PoolWorker.spin_forever)
        workers.cast(PoolWorker.append_value, "queued")
        assert await call_pool(PoolWorker.pop_value) == "queued"
    [crash] = [event for event in events.get_by_type(otp.events.ProcessEnded) if event.crashed]
    assert isinstance(crash.reason, otp.HandlerTimeout)


async def test_cast_of_killed_worker_is_reported_dropped(events):
    async with open_pool(), otp.open_mailbox() as pid:
        workers.cast(PoolWorker.sleep_forever, pid)
        await otp.receive()
        otp.send_exit(otp.snapshot()["root/workers/1"].pid, otp.KILL)
        await call_pool(PoolWorker.get_os_pid)
    assert events.get_drops() == [("exited", 1)]


@pytest.mark.parametrize(
    "spec",
    [
        isolated(otp.child(PoolWorker, name="workers")),
        otp.pool(isolated(PoolWorker), size=1, name="workers"),
    ],
    ids=["server", "pool"],
)
async def test_concurrent_handler_is_cancelled_with_its_caller(spec):
    async with otp.open_supervisor([spec]), otp.open_mailbox() as pid:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call_pool, PoolWorker.wait_for_cancellation, pid)
            assert await otp.receive() == "begun"
            nursery.cancel_scope.cancel()
        with trio.fail_after(TIMEOUT_SECONDS):
            assert await otp.receive() == "cancelled"


async def test_isolated_pool_limits_its_queue_and_keeps_it_across_a_kill(events):
    pool = otp.pool(PoolWorker, size=1, name="workers", mailbox_size=2, keep_mailbox=True)
    async with otp.open_supervisor([isolated(pool)]), otp.open_mailbox() as pid:
        workers.cast(PoolWorker.sleep_forever, pid)
        await otp.receive()
        for value in ("first", "second"):
            workers.cast(PoolWorker.append_value, value)
        await otp.sys.get_state("workers")  # The child has read both casts.
        with pytest.raises(otp.MailboxFull):
            workers.cast(PoolWorker.append_value, "third")
        otp.send_exit("workers", otp.KILL)
        assert [await call_pool(PoolWorker.pop_value) for _ in range(2)] == ["second", "first"]
    assert events.get_drops() == []


async def test_isolated_pool_unblocks_senders_and_drains_its_queue():
    pool = otp.pool(PoolWorker, size=2, name="workers", mailbox_size=2)
    async with otp.open_mailbox() as pid:
        async with otp.open_supervisor([isolated(pool)]):
            for number in range(50):
                await workers.cast_wait(PoolWorker.send_value, pid, number)
        assert sorted([await otp.receive() for _ in range(50)]) == list(range(50))


async def test_isolated_pool_keeps_the_requests_that_its_stop_did_not_assign(events):
    worker = otp.child(PoolWorker, shutdown=0.05)
    pool = otp.pool(worker, size=1, name="workers", keep_mailbox=True)
    async with otp.open_supervisor([isolated(pool)]), otp.open_mailbox() as pid:
        workers.cast(PoolWorker.sleep_forever, pid)
        await otp.receive()
        workers.cast(PoolWorker.append_value, "queued")
        await otp.stop("workers")
        assert await call_pool(PoolWorker.pop_value) == "queued"
    assert events.get_drops() == [("exited", 1)]  # The cast that was running.
