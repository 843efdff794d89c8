import contextlib
import math
import random

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_otp._util.timer_queue import TimerCallback, TimerQueue, VirtualTimerQueue


@pytest.fixture(params=[TimerQueue, VirtualTimerQueue])
async def timers(request):
    return request.param(trio.lowlevel.current_clock())


@contextlib.asynccontextmanager
async def attach_nursery(timers):
    async with trio.open_nursery() as nursery:
        timers.attach(nursery)
        try:
            yield nursery
        finally:
            timers.detach(nursery)


def schedule_append(timers, log, label, deadline):
    timer = TimerCallback(lambda: log.append((timers.now(), label)))
    timers.schedule(timer, deadline)
    return timer


@pytest.mark.parametrize("seed", range(5))
async def test_random_timers_fire_once_in_deadline_then_scheduling_order(timers, seed):
    rng, log, scheduled = random.Random(seed), [], {}
    async with attach_nursery(timers):
        for label in range(1500):
            deadline = timers.now() + rng.choice([0.5, 1.5, 2.5, 400.5])
            scheduled[schedule_append(timers, log, label, deadline)] = (deadline, label)
            if rng.random() < 0.8:  # Often enough that the heap is compacted.
                timer = rng.choice(list(scheduled))
                is_pending = scheduled[timer][0] > timers.now()
                assert timers.get_deadline(timer) == (
                    scheduled[timer][0] if is_pending else math.inf
                )
                assert timers.cancel(timer) == is_pending
                assert not timers.cancel(timer)
                if is_pending:
                    del scheduled[timer]
            if rng.random() < 0.02:
                await trio.sleep(1)
        await trio.sleep(500)
    assert log == sorted(scheduled.values())


async def test_cancelled_timers_do_not_accumulate_in_heap(timers):
    async with attach_nursery(timers):
        schedule_append(timers, [], "earliest", 5)
        cancelled = [schedule_append(timers, [], index, 10) for index in range(1000)]
        await wait_all_tasks_blocked()
        for timer in cancelled:
            timers.cancel(timer)
        assert len(timers._heap) <= 102


async def test_handler_can_cancel_and_schedule_timers_that_are_due(timers):
    def replace_timer():
        timers.cancel(cancelled)
        schedule_append(timers, log, "added", 1)

    async with attach_nursery(timers):
        timers.schedule(TimerCallback(replace_timer), 1)
        cancelled = schedule_append(timers, log := [], "cancelled", 1)
        await trio.sleep(2)
    assert log == [(1, "added")]


async def test_many_due_timers_let_other_tasks_run(timers):
    async with attach_nursery(timers):
        log, observed_counts = [], set()
        for label in range(5000):
            schedule_append(timers, log, label, 0)
        while len(log) < 5000:
            await trio.lowlevel.checkpoint()
            observed_counts.add(len(log))
    assert observed_counts - {0, 5000}


async def test_timers_survive_detach_of_oldest_nursery_but_not_of_last(timers):
    log = []
    async with trio.open_nursery() as later_nursery:
        async with attach_nursery(timers):
            timers.attach(later_nursery)
            schedule_append(timers, log, "kept", 2)
            discarded = schedule_append(timers, log, "discarded", 4)
            await trio.sleep(1)
        await trio.sleep(2)
        timers.detach(later_nursery)
    assert (timers.is_running, timers.cancel(discarded), log) == (False, False, [(2, "kept")])


async def test_timers_fire_while_nursery_is_cancelled(timers):
    async with attach_nursery(timers) as nursery:
        schedule_append(timers, log := [], "fired", 1)
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            await trio.sleep(2)
    assert log == [(1, "fired")]


async def test_virtual_clock_does_not_jump_to_cancelled_deadline():
    async with attach_nursery(timers := VirtualTimerQueue(trio.lowlevel.current_clock())):
        timer = schedule_append(timers, [], "cancelled", 5)
        await wait_all_tasks_blocked()
        timers.cancel(timer)
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline > 5
