"""A pool that another node addresses."""

import pytest

import trio_otp as otp

from .harness import join_with_peer
from .servers import Worker

remote_worker = Worker.ref(otp.Remote("worker", "b"))


async def test_other_node_calls_and_sends_to_pool(shared_broker):
    pool = otp.pool(Worker, size=1, name="pool")
    async with join_with_peer(shared_broker), otp.open_supervisor([pool]):
        ref = Worker.ref(otp.Remote("pool", "a"))
        assert await remote_worker.call(Worker.relay, ref, "value") == "value"
        await remote_worker.call(Worker.send_numbers, ref, 100, False)
        assert await ref.call(Worker.pop_received) == list(range(100))
        with pytest.raises(otp.ProcessExited):
            await ref.call(Worker.crash)
        assert await remote_worker.call(Worker.relay, Worker.ref(ref.pid), 1) == 1
