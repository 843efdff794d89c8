"""Refs, addresses and supervisors, used from asyncio tasks."""

import asyncio
import contextvars
import gc
import weakref

import pytest
import trio

import trio_otp as otp
from trio_otp import aio

from ..helpers.actors import Counter, FlakyServer, capture_result, wait_forever
from .servers import COUNTER, block_counter, counter


async def test_call_cast_and_stop():
    async with aio.open_supervisor([COUNTER]):
        counter.cast(Counter.increment, 1)
        await counter.cast_wait(Counter.increment, 2)
        assert await counter.call(Counter.increment, 3) == 6
        assert (await otp.sys.get_state(counter)).value == 6
        pid = counter.pid
        await otp.stop(counter)
        assert await pid.wait() is otp.NORMAL
        assert await counter.call(Counter.get_value) == 0


async def test_concurrent_callers_each_get_their_own_reply():
    async def echo(value):
        return value

    async def make_calls(index):
        return [await counter.call(Counter.run_function, echo, (index, n)) for n in range(20)]

    async with aio.open_supervisor([COUNTER]):
        results = await asyncio.gather(*map(make_calls, range(50)))
    assert results == [[(index, n) for n in range(20)] for index in range(50)]


async def test_calls_fail_with_the_usual_errors():
    async with aio.open_supervisor([COUNTER]):
        with pytest.raises(otp.ProcessExited) as exited:
            await counter.call(Counter.crash)
        assert exited.value.begun
        assert str(exited.value.reason) == "boom"
        with pytest.raises(otp.NoProcess):
            await Counter.ref("missing").call(Counter.get_value)
        with pytest.raises(ValueError, match="timeout"):
            await counter.call(Counter.get_value, timeout=-1)
        may_continue = await block_counter()
        with pytest.raises(otp.CallTimeout, match=r"Counter.get_value.*timeout=0.01"):
            await counter.call(Counter.get_value, timeout=0.01)
        may_continue.set()


async def test_reply_to_cancelled_call_is_reported_dropped():
    events = []
    async with aio.open_supervisor([COUNTER]):
        with otp.events.subscribe(events.append):
            may_continue = await block_counter()
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.01):
                    await counter.call(Counter.increment, 1)
            may_continue.set()
            assert await counter.call(Counter.get_value) == 1
    drops = [event.cause for event in events if isinstance(event, otp.events.MessagesDropped)]
    assert drops == ["late_reply"]


async def test_cancelling_the_caller_cancels_a_cancel_with_caller_handler():
    has_begun, was_cancelled = asyncio.Event(), asyncio.Event()

    class Slow(otp.GenServer):
        @otp.handler(concurrent=True, cancel_with_caller=True)
        async def wait(self):
            try:
                has_begun.set()
                await trio.sleep_forever()
            finally:
                was_cancelled.set()

    async with aio.open_supervisor([otp.child(Slow, name="slow")]):
        task = asyncio.create_task(Slow.ref("slow").call(Slow.wait))
        await has_begun.wait()
        task.cancel("reason")
        with pytest.raises(asyncio.CancelledError, match="reason"):
            await task
        await was_cancelled.wait()


async def test_cast_wait_blocks_on_a_full_mailbox_and_sends_nothing_if_cancelled():
    async with aio.open_supervisor([otp.child(Counter, name="counter", mailbox_size=1)]):
        may_continue = await block_counter()
        counter.cast(Counter.increment, 1)
        with pytest.raises(otp.MailboxFull):
            counter.cast(Counter.increment, 1000)
        cancelled = asyncio.create_task(counter.cast_wait(Counter.increment, 100))
        accepted = asyncio.create_task(counter.cast_wait(Counter.increment, 10))
        done, _ = await asyncio.wait([cancelled, accepted], timeout=0.01)
        assert not done
        may_continue.set()  # The server runs before the cancelled task does.
        cancelled.cancel()
        await accepted
        assert await counter.call(Counter.get_value) == 11
        assert cancelled.cancelled()


async def test_retry_loop_lets_a_server_in_backoff_restart():
    attempts = []
    backoff = otp.Backoff(initial=0.001)
    spec = otp.child(FlakyServer, lambda: len(attempts) == 2, attempts, name="x", backoff=backoff)
    async with aio.open_supervisor([spec]):
        ref = FlakyServer.ref("x")
        ref.cast(Counter.crash)
        while isinstance(await capture_result(ref.call(Counter.get_value)), otp.OtpError):
            pass
    assert len(attempts) == 3


async def test_busy_callers_starve_neither_loop():
    async def call_forever():
        while True:
            await counter.call(Counter.increment, 1)

    async with aio.open_supervisor([COUNTER]):
        task = asyncio.create_task(call_forever())
        await asyncio.sleep(0.01)
        await aio.run_trio(trio.to_thread.run_sync, int)
        task.cancel()
        await asyncio.wait([task])
        assert await counter.call(Counter.get_value) > 0


async def test_asyncio_task_can_reply_to_a_deferred_call():
    callers = asyncio.Queue()

    class Deferring(otp.GenServer):
        @otp.handler
        def defer(self):
            callers.put_nowait(otp.current_caller())
            return otp.NoReply()

    async with aio.open_supervisor() as supervisor:
        ref = await supervisor.start_child(Deferring)
        task = asyncio.create_task(ref.call(Deferring.defer))
        (await callers.get()).reply("later")
        assert await task == "later"


async def test_supervisor_methods():
    async def report_ready(task_status):
        task_status.started("ready")

    async with aio.open_supervisor() as supervisor:
        ref = await supervisor.start_child(otp.child(Counter, 5, id="c"))
        assert await ref.call(Counter.get_value) == 5
        await supervisor.terminate_child("c")
        assert supervisor.count_children().active == 0
        await supervisor.restart_child("c")
        assert [child.id for child in supervisor.which_children()] == ["c"]
        with pytest.raises(otp.ChildError):
            await supervisor.delete_child("c")
        assert await supervisor.start(report_ready) == "ready"
        assert otp.snapshot().healthy
        waiter = asyncio.create_task(supervisor.wait())
        await supervisor.stop()
        assert await waiter is otp.NORMAL


async def test_unsupervised_processes_stop_with_the_block():
    async with aio.open_supervisor():
        pid = otp.spawn(wait_forever)
        ref = await otp.start(Counter, 7)
        assert await ref.call(Counter.get_value) == 7
    assert not pid.alive
    assert ref.pid is None


async def test_keyed_server_starts_on_a_call():
    async with aio.open_supervisor([otp.keyed_supervisor(Counter, name="counters")]):
        assert await Counter.ref(otp.Keyed("counters", 40)).call(Counter.increment, 2) == 42


@pytest.mark.parametrize(("context", "expected"), [("server", "unset"), ("sender", "caller")])
async def test_handler_sees_the_callers_context_only_on_request(context, expected):
    variable = contextvars.ContextVar("variable", default="unset")

    async def get_variable():
        return variable.get()

    async with aio.open_supervisor([otp.child(COUNTER, context=context)]):
        variable.set("caller")
        assert await counter.call(Counter.run_function, get_variable) == expected
        assert variable.get() == "caller"


async def test_reply_is_freed_without_the_cycle_collector():
    class Payload:
        pass

    async def make_payload():
        return Payload()

    async with aio.open_supervisor([COUNTER]):
        gc.disable()
        try:
            reply_ref = weakref.ref(await counter.call(Counter.run_function, make_payload))
            await counter.call(Counter.get_value)
            assert reply_ref() is None
        finally:
            gc.enable()


async def test_trio_only_blocks_name_the_alternative():
    async with aio.open_supervisor():
        for block in (otp.open_supervisor(), otp.open_mailbox(), otp.open_server(Counter)):
            with pytest.raises(RuntimeError, match=r"aio\.open_supervisor.*aio\.run_trio"):
                async with block:
                    pass


async def test_ref_without_a_hosted_tree_names_the_alternative():
    for operation in (counter.call, counter.cast_wait):
        with pytest.raises(RuntimeError, match=r"aio\.open_supervisor"):
            await operation(Counter.increment, 1)


@pytest.mark.parametrize("state", ["hibernating", "idle", "busy"])
async def test_send_from_another_thread_raises_and_enqueues_nothing(state):
    async def cast_in_trio(ref):
        ref.cast(Counter.increment, 1)

    async with aio.open_supervisor([COUNTER]):
        if state != "hibernating":
            may_continue = await block_counter()
        if state == "idle":
            may_continue.set()
            await counter.call(Counter.get_value)
        for ref in (counter, Counter.ref(counter.pid)):
            with pytest.raises(RuntimeError, match="run_coroutine_threadsafe"):
                await asyncio.to_thread(ref.cast, Counter.increment, 1)
            with pytest.raises(RuntimeError, match="portal"):
                await asyncio.to_thread(asyncio.run, ref.call(Counter.increment, 1))
        with pytest.raises(RuntimeError, match="portal"):
            await asyncio.to_thread(trio.run, cast_in_trio, Counter.ref(counter.pid))
        if state == "busy":
            may_continue.set()
        assert await counter.call(Counter.get_value) == 0
