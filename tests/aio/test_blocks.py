"""Entering and leaving `aio.open_supervisor`."""

import asyncio
import contextlib
import signal

import pytest
import trio
from trio.lowlevel import checkpoint, in_trio_run

import trio_otp as otp
from trio_otp import aio

from ..helpers.actors import Counter, FlakyServer, make_recording_spec, wait_forever
from .servers import COUNTER, counter

ORDERLY_LOG = ["+a", "+b", "-b", "-a"]


def make_children(log):
    return [make_recording_spec(log, "a"), make_recording_spec(log, "b", stop_seconds=0.01)]


@contextlib.asynccontextmanager
async def open_resource(log):
    async with trio.open_nursery():
        log.append("enter")
        try:
            yield
        finally:
            await checkpoint()
            log.append("exit")


async def test_exit_waits_for_tasks_and_then_stops_children_in_order():
    log = []

    async def finish_later():
        await trio.sleep(0.01)
        log.append("task")

    async with aio.open_supervisor(make_children(log), within=[open_resource(log)]) as supervisor:
        supervisor.start_soon(finish_later)
    assert log == ["enter", "+a", "+b", "task", "-b", "-a", "exit"]


@pytest.mark.parametrize("error", [KeyError(), ExceptionGroup("", [KeyError()]), SystemExit(3)])
async def test_body_error_propagates_unchanged_without_waiting_for_tasks(error):
    log = []
    with pytest.raises(type(error)) as raised:
        async with aio.open_supervisor(make_children(log), within=[open_resource([])]) as root:
            root.start_soon(wait_forever)
            raise error
    assert raised.value is error
    assert log == ORDERLY_LOG


@pytest.mark.parametrize("body_seconds", [0, 3600], ids=["in the exit", "in the body"])
async def test_repeated_cancellation_still_stops_children_in_order(body_seconds):
    log, has_started = [], asyncio.Event()

    async def run_block():
        async with aio.open_supervisor(make_children(log), within=[open_resource(log)]) as root:
            root.start_soon(wait_forever)
            has_started.set()
            if body_seconds:
                await asyncio.sleep(body_seconds)

    task = asyncio.create_task(run_block())
    await has_started.wait()
    while not task.done():
        task.cancel()  # At each step, as anyio's cancel scopes do.
        await asyncio.sleep(0)
    assert task.cancelled()
    assert log == ["enter", *ORDERLY_LOG, "exit"]


@pytest.mark.parametrize("step_count", range(40))
async def test_cancellation_at_any_step_leaves_nothing_running(step_count):
    log = []

    async def run_block():
        async with aio.open_supervisor([make_recording_spec(log, "a")]):
            await Counter.ref("a").call(Counter.increment, 1)

    task = asyncio.create_task(run_block())
    for _ in range(step_count):
        await asyncio.sleep(0)
    was_running = task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() == was_running
    assert log in ([], ["+a", "-a"])


async def test_timeout_during_the_start_rolls_it_back():
    log = []

    async def start_slowly(task_status):
        timeout.reschedule(0)
        await trio.sleep_forever()

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            async with aio.open_supervisor([make_recording_spec(log, "a"), start_slowly]):
                log.append("body")
    assert log == ["+a", "-a"]


async def test_start_failure_is_raised_without_an_exception_group():
    log = []
    children = [*make_children(log), otp.child(FlakyServer, lambda: True)]
    with pytest.raises(otp.StartFailed, match="down"):
        async with aio.open_supervisor(children, within=[open_resource([])]):
            log.append("body")
    assert log == ORDERLY_LOG


@pytest.mark.parametrize("waits_for_reply", [False, True])
async def test_restart_limit_cancels_the_body(waits_for_reply):
    with pytest.raises(otp.MaxRestartsExceeded):
        async with aio.open_supervisor([COUNTER], max_restarts=0):
            if waits_for_reply:
                await counter.call(Counter.crash)
            counter.cast(Counter.crash)
            await asyncio.sleep(3600)
    assert asyncio.current_task().cancelling() == 0
    await asyncio.sleep(0)


async def test_automatic_shutdown_exits_the_block_without_an_error():
    spec = otp.child(trio.sleep, 0, restart="temporary", significant=True)
    async with aio.open_supervisor([spec], auto_shutdown="any_significant"):
        await asyncio.sleep(3600)
    assert asyncio.current_task().cancelling() == 0
    await asyncio.sleep(0)


async def test_trees_on_one_loop_share_names_and_close_in_any_order():
    may_close = asyncio.Event()

    async def hold_tree():
        async with aio.open_supervisor([COUNTER]):
            has_started.set()
            await may_close.wait()

    has_started = asyncio.Event()
    async with aio.open_supervisor([otp.child(Counter, name="first")]):
        task = asyncio.create_task(hold_tree())
        await has_started.wait()
        first = Counter.ref("first")
        assert await first.call(Counter.run_function, counter.call, Counter.increment, 1) == 1
    assert await counter.call(Counter.sleep, 0.001) == "slept"
    may_close.set()
    await task
    assert not in_trio_run()


async def test_tree_opens_while_the_previous_guest_run_is_ending():
    async def use_tree(delay_steps):
        for _ in range(delay_steps):
            await asyncio.sleep(0)
        await aio.run_trio(trio.sleep, 0)

    for delay_steps in range(20):
        await asyncio.gather(use_tree(0), use_tree(delay_steps))


async def test_idle_tree_does_not_poll():
    class WaitCounter(trio.abc.Instrument):
        wait_count = 0

        def before_io_wait(self, timeout):
            self.wait_count += 1

    async with aio.open_supervisor([COUNTER]):
        await counter.call(Counter.get_value)
        trio.lowlevel.add_instrument(instrument := WaitCounter())
        for _ in range(1000):
            await asyncio.sleep(0)
        assert instrument.wait_count < 10


async def test_asyncio_signal_handlers_still_run():
    received = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, received.set)
    async with aio.open_supervisor([COUNTER]):
        signal.raise_signal(signal.SIGUSR1)
        await received.wait()
    asyncio.get_running_loop().remove_signal_handler(signal.SIGUSR1)


def test_ctrl_c_interrupts_a_loop_that_has_no_sigint_handler(loop_factory):
    log = []

    async def run_block():
        async with aio.open_supervisor(make_children(log)):
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(3600)

    with contextlib.closing(loop_factory()) as loop:
        task = loop.create_task(run_block())
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(task)
        task.cancel()
        loop.run_until_complete(asyncio.wait([task]))
    assert log == ORDERLY_LOG


@pytest.mark.parametrize("error", [KeyError(), SystemExit(3)])
def test_exit_of_the_loop_stops_a_tree_in_a_background_task(loop_factory, error):
    log, tasks = [], []

    async def hold_tree(has_started):
        async with aio.open_supervisor(make_children(log)):
            has_started.set()
            await asyncio.sleep(3600)

    async def main():
        tasks.append(asyncio.create_task(hold_tree(has_started := asyncio.Event())))
        await has_started.wait()
        tasks.append(asyncio.create_task(Counter.ref("a").call(Counter.increment, 1)))
        await Counter.ref("a").call(Counter.increment, 1)
        raise error

    with pytest.raises(type(error)), asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(main())
    assert log == ORDERLY_LOG
    assert not in_trio_run()


def test_open_supervisor_in_a_trio_task_names_the_alternative():
    async def open_in_trio():
        async with aio.open_supervisor():
            pass

    with pytest.raises(RuntimeError, match=r"use trio_otp\.open_supervisor"):
        trio.run(open_in_trio)
