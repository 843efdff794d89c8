"""`@handler(cancel_with_caller=True)` spends no time on a request whose caller has left."""

import math
import random

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import BackgroundCall, Counter, capture_result


class WorkServer(Counter):
    """Appends `(what happened, time)` to the list `value`."""

    async def record_sleep(self, seconds):
        self.value.append(("started", trio.current_time()))
        try:
            await trio.sleep(seconds)
        except trio.Cancelled:
            self.value.append(("cancelled", trio.current_time()))
            raise
        self.value.append(("finished", trio.current_time()))
        return "result"

    @otp.handler(cancel_with_caller=True)
    async def work(self, seconds):
        return await self.record_sleep(seconds)

    @otp.handler(concurrent=True, cancel_with_caller=True)
    async def work_concurrently(self, seconds):
        return await self.record_sleep(seconds)

    @otp.handler(concurrent=True)
    async def work_without_option(self, seconds):
        return await self.record_sleep(seconds)


async def call_and_leave(departure, ref, handler, *args):
    """Call `handler`, and stop waiting for the reply after one second."""
    match departure:
        case "timeout":
            with pytest.raises(otp.CallTimeout):
                await ref.call(handler, *args, timeout=1)
        case "cancellation":
            with trio.move_on_after(1):
                await ref.call(handler, *args)
        case "kill":
            pid = otp.spawn(ref.call, handler, *args)
            await trio.sleep(1)
            otp.send_exit(pid, otp.KILL)


with_each_departure = pytest.mark.parametrize("departure", ["timeout", "cancellation", "kill"])
with_each_handler = pytest.mark.parametrize("handler_name", ["work", "work_concurrently"])


@with_each_departure
@with_each_handler
async def test_queued_request_is_skipped_after_caller_leaves(handler_name, departure):
    async with otp.open_server(WorkServer, []) as ref:
        ref.cast(Counter.sleep, 2)
        await call_and_leave(departure, ref, getattr(WorkServer, handler_name), 1)
        await trio.sleep(9)
        assert await ref.call(Counter.get_value) == []


@with_each_departure
async def test_running_concurrent_handler_is_cancelled_when_caller_leaves(departure, caplog):
    async with otp.open_server(WorkServer, []) as ref:
        await call_and_leave(departure, ref, WorkServer.work_concurrently, 3)
        await trio.sleep(9)
        assert await ref.call(Counter.get_value) == [("started", 0), ("cancelled", 1)]
    assert caplog.records == []


@pytest.mark.parametrize("handler_name", ["work", "work_without_option"])
async def test_other_running_handlers_finish_after_caller_leaves(handler_name):
    async with otp.open_server(WorkServer, []) as ref:
        await call_and_leave("timeout", ref, getattr(WorkServer, handler_name), 3)
        await trio.sleep(9)
        assert await ref.call(Counter.get_value) == [("started", 0), ("finished", 3)]


@with_each_handler
async def test_cast_and_waiting_call_run_normally(handler_name):
    handler = getattr(WorkServer, handler_name)
    async with otp.open_server(WorkServer, []) as ref:
        ref.cast(handler, 1)
        await trio.sleep(2)
        assert await ref.call(Counter.get_value) == [("started", 0), ("finished", 1)]
        assert await ref.call(handler, 1) == "result"


async def test_cancelled_handler_frees_its_slot_and_does_not_affect_others():
    handler = WorkServer.work_concurrently
    async with otp.open_server(WorkServer, [], mailbox_size=2) as ref:
        async with trio.open_nursery() as nursery:
            calls = []
            for seconds, timeout in [(99, 1), (4, 9), (1, 9)]:
                calls.append(BackgroundCall(nursery, ref.call, handler, seconds, timeout=timeout))
                await wait_all_tasks_blocked()
    assert [(call.result, call.end_time) for call in calls[1:]] == [("result", 4), ("result", 2)]
    assert trio.current_time() == 4


async def test_handler_that_replied_early_is_not_cancelled():
    class EarlyReplyServer(Counter):
        @otp.handler(concurrent=True, cancel_with_caller=True)
        async def reply_then_increment(self):
            otp.current_caller().reply("accepted")
            await trio.sleep(1)
            self.value += 1

    async with otp.open_server(EarlyReplyServer) as ref:
        assert await ref.call(EarlyReplyServer.reply_then_increment) == "accepted"
        await trio.sleep(9)
        assert await ref.call(Counter.get_value) == 1


@pytest.mark.parametrize("arrivals", ["poisson", "even"])
@pytest.mark.parametrize(
    ("cancel_with_caller", "minimum", "maximum"), [(False, 0, 0), (True, 180, math.inf)]
)
async def test_calls_succeed_under_sustained_overload(
    cancel_with_caller, minimum, maximum, arrivals
):
    class Server(otp.GenServer):
        @otp.handler(cancel_with_caller=cancel_with_caller)
        async def work(self):
            await trio.sleep(1)

    # Arrivals at 120% of capacity. The server can handle 200 calls in the measured period.
    rng, success_times = random.Random(0), []

    async def call_server():
        if await capture_result(ref.call(Server.work)) is None:
            success_times.append(trio.current_time())

    async with otp.open_server(Server, graceful=False) as ref, trio.open_nursery() as nursery:
        while trio.current_time() < 500:
            nursery.start_soon(call_server)
            await trio.sleep(rng.expovariate(1.2) if arrivals == "poisson" else 1 / 1.2)
    assert minimum <= sum(time > 300 for time in success_times) <= maximum
