"""`start_task` and `map_tasks`."""

import gc
import itertools
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf

import outcome
import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

import trio_otp as otp
from trio_otp.events import TaskFailed
from trio_otp.testing import UnexpectedCrash, fail_on_crash

from ..helpers.actors import Counter, capture_result, raise_error, wait_forever

any_supervisor = pytest.mark.parametrize(
    "open_supervisor", [otp.open_supervisor, otp.open_dynamic_supervisor]
)


async def sleep_and_return(seconds):
    await trio.sleep(seconds)
    return seconds


async def fail_until(attempt_times, success_count=inf):
    attempt_times.append(trio.current_time())
    if len(attempt_times) < success_count:
        raise KeyError(len(attempt_times))
    return "value"


async def wait_and_clean_up(log, item):
    try:
        await trio.sleep(item)
    finally:
        with otp.cleanup_scope():
            await trio.sleep(1)
            log.append(item)


async def iterate_async(items):
    for item in items:
        yield item


any_iterable = pytest.mark.parametrize("make_iterable", [iter, iterate_async])


# start_task


@any_supervisor
async def test_result_is_available_to_every_waiter_and_after_block(open_supervisor):
    async with open_supervisor() as sup, trio.open_nursery() as nursery:
        task = sup.start_task(sleep_and_return, 2)
        unawaited_task = sup.start_task(partial(sleep_and_return, seconds=3))
        nursery.start_soon(task.get_result)
        assert not task.done
        assert await task.get_result() == 2
        assert task.done
    with assert_checkpoints():
        assert await unawaited_task.get_result() == 3


async def test_failures_affect_neither_supervisor_nor_siblings(caplog):
    caplog.set_level(logging.INFO, "trio_otp")
    async with otp.open_supervisor(strategy="one_for_all", max_restarts=0) as sup:
        counter = await sup.start_child(Counter)
        pid = counter.pid
        for _ in range(10):
            error = KeyError()
            assert await capture_result(sup.start_task(raise_error, error).get_result()) is error
        assert (counter.pid, sup.count_children().specs) == (pid, 1)
        gc.collect()
        await wait_all_tasks_blocked()
    assert caplog.records == []


async def test_backoff_retries_until_success(events):
    attempt_times = []
    async with otp.open_supervisor() as sup:
        backoff = otp.Backoff(initial=1, jitter=0)
        task = sup.start_task(fail_until, attempt_times, 4, backoff=backoff)
        assert await task.get_result() == "value"
    assert attempt_times == [0, 1, 3, 7]
    assert [event.retry_delay for event in events.get_by_type(TaskFailed)] == [1, 2, 4]


@pytest.mark.parametrize("max_attempts", [1, 3])
async def test_max_attempts_includes_first_and_last_error_is_raised(max_attempts):
    async with otp.open_supervisor() as sup:
        task = sup.start_task(fail_until, [], backoff=otp.Backoff(max_attempts=max_attempts))
        with pytest.raises(KeyError, match=str(max_attempts)):
            await task.get_result()


async def test_timeout_bounds_each_attempt_even_above_reset_after():
    backoff = otp.Backoff(initial=1, factor=1, jitter=0, max_attempts=3, reset_after=5)
    async with otp.open_supervisor() as sup:
        with pytest.raises(trio.TooSlowError, match=r"root/wait_forever#\d+ .* timeout=10 s"):
            await sup.start_task(wait_forever, timeout=10, backoff=backoff).get_result()
    assert trio.current_time() == 32


@any_supervisor
async def test_cancel_stops_task_after_cleanup(open_supervisor):
    log = []
    async with open_supervisor() as sup:
        task = sup.start_task(wait_and_clean_up, log, inf, backoff=otp.Backoff())
        task.cancel()
        with pytest.raises(otp.ProcessExited, match="SHUTDOWN"):
            await task.get_result()
        task.cancel()
        assert (log, sup.count_children().specs) == ([inf], 0)


async def test_cancelled_get_result_leaves_task_running():
    async with otp.open_supervisor() as sup:
        task = sup.start_task(sleep_and_return, 2)
        with trio.move_on_after(1):
            await task.get_result()
        assert await task.get_result() == 2


async def test_task_is_address():
    async with otp.open_supervisor() as sup, otp.open_mailbox():
        task = sup.start_task(otp.receive, name="receiver")
        assert otp.whereis("receiver") is task.pid
        otp.send(task, "message")
        assert await task.get_result() == "message"
        task = sup.start_task(wait_forever)
        otp.monitor(task)
        otp.send_exit(task, otp.KILL)
        assert (await otp.receive()).reason is otp.KILLED
        with pytest.raises(otp.ProcessExited, match="KILLED"):
            await task.get_result()


@pytest.mark.parametrize("name", ["task", otp.Global("task")])
async def test_task_name_conflict_raises(name):
    async with otp.open_supervisor() as sup:
        sup.start_task(trio.sleep, 1, name=name)
        with pytest.raises(otp.AlreadyStarted):
            sup.start_task(trio.sleep, 1, name=name, timeout=1)


async def test_failure_stops_linked_process():
    pids = []

    async def link_and_fail():
        pids.append(otp.spawn_link(wait_forever))
        raise KeyError

    async with otp.open_supervisor() as sup:
        error = await capture_result(sup.start_task(link_and_fail).get_result())
        assert await pids[0].wait() == otp.Shutdown(error)


async def test_exit_is_not_retried():
    async with otp.open_supervisor() as sup:
        task = sup.start_task(raise_error, otp.Exit(otp.SHUTDOWN), backoff=otp.Backoff())
        assert (await capture_result(task.get_result())).reason is otp.SHUTDOWN


@pytest.mark.parametrize(("graceful", "error_type"), [(True, KeyError), (None, otp.ProcessExited)])
async def test_supervisor_stop_ends_backoff_at_once(graceful, error_type):
    async with otp.open_supervisor() as sup:
        task = sup.start_task(fail_until, [], backoff=otp.Backoff(initial=30), graceful=graceful)
        await trio.sleep(1)
        await sup.stop()
    assert trio.current_time() == 1
    with pytest.raises(error_type):
        await task.get_result()


async def test_discarded_failure_is_logged_once(caplog):
    async with otp.open_supervisor() as sup:
        sup.start_task(raise_error, KeyError("discarded"))
        held_task = sup.start_task(raise_error, KeyError("held"))
        await trio.sleep(1)
        assert [record.exc_info[1].args for record in caplog.records] == [("discarded",)]
        del held_task
        await trio.sleep(1)
    assert len(caplog.records) == 2
    assert "its result was never taken" in caplog.records[1].getMessage()


def test_failure_discarded_after_run_is_logged(caplog):
    async def start_failing_task():
        async with otp.open_supervisor() as sup:
            return sup.start_task(raise_error)

    trio.run(start_failing_task)
    gc.collect()
    assert "its result was never taken" in caplog.text


async def test_fail_on_crash_detects_discarded_failure():
    with pytest.raises(UnexpectedCrash), fail_on_crash():
        async with otp.open_supervisor() as sup:
            sup.start_task(raise_error)
            await trio.sleep(1)


async def test_invalid_start_task_raises_at_once():
    async with otp.open_dynamic_supervisor(max_children=1) as sup:
        with pytest.raises(ValueError, match="timeout must be zero or more"):
            sup.start_task(wait_forever, timeout=-1)
        with pytest.raises(TypeError, match="backoff must be a Backoff"):
            sup.start_task(wait_forever, backoff=3)
        with pytest.raises(TypeError, match="unknown option 'restart'"):
            sup.start_task(wait_forever, restart="permanent")
        with pytest.raises(TypeError, match="seconds"):
            sup.start_task(sleep_and_return)
        sup.start_task(sleep_and_return, 1)
        with pytest.raises(otp.ChildError, match="max_children=1"):
            sup.start_task(wait_forever)
    with pytest.raises(otp.NoProcess):
        sup.start_task(wait_forever)


# map_tasks


async def collect_results(manager):
    async with manager as results:
        return [
            (item, result.value if isinstance(result, outcome.Value) else type(result.error))
            async for item, result in results
        ]


@any_supervisor
@any_iterable
async def test_map_yields_results_in_completion_order(open_supervisor, make_iterable):
    items = make_iterable([3.5, 1, -1, 9, 2])
    async with open_supervisor() as sup:
        results = await collect_results(
            sup.map_tasks(sleep_and_return, items, concurrency=2, timeout=5)
        )
    assert results == [(1, 1), (-1, ValueError), (3.5, 3.5), (2, 2), (9, trio.TooSlowError)]
    assert trio.current_time() == 6


@any_iterable
async def test_map_of_no_items_is_empty(make_iterable):
    async with otp.open_supervisor() as sup:
        assert not await collect_results(
            sup.map_tasks(trio.sleep, make_iterable([]), concurrency=1)
        )


async def test_map_retries_each_item():
    backoff = otp.Backoff(max_attempts=2)
    async with otp.open_supervisor() as sup:
        manager = sup.map_tasks(partial(fail_until, []), [2, 9], concurrency=1, backoff=backoff)
        assert await collect_results(manager) == [(2, "value"), (9, KeyError)]


@any_iterable
async def test_map_reads_only_concurrency_items_ahead_of_slow_consumer(make_iterable):
    counter = itertools.count()
    items = make_iterable(0 * number for number in counter)
    async with otp.open_supervisor() as sup:
        async with sup.map_tasks(trio.sleep, items, concurrency=3) as results:
            await trio.sleep(1)
            await anext(results)
            await trio.sleep(1)
    assert next(counter) == 4


async def test_map_releases_items_without_cycle_collector():
    class Item:
        pass

    live_items = weakref.WeakSet()

    def generate_items():
        for _ in range(200):
            live_items.add(item := Item())
            yield item

    async def fail(item):
        raise KeyError

    gc.disable()
    try:
        async with otp.open_supervisor() as sup:
            async with sup.map_tasks(fail, generate_items(), concurrency=4, timeout=1) as results:
                assert max([len(live_items) async for _ in results]) < 12
    finally:
        gc.enable()


async def test_map_consumer_can_feed_async_iterable():
    send_channel, receive_channel = trio.open_memory_channel(inf)
    send_channel.send_nowait(1)
    async with otp.open_supervisor() as sup:
        async with sup.map_tasks(sleep_and_return, receive_channel, concurrency=4) as results:
            async for item, _ in results:
                send_channel.send_nowait(item + 1) if item < 3 else send_channel.close()
    assert trio.current_time() == 6


@any_iterable
@pytest.mark.parametrize("exit_kind", ["break", "raise", "cancel"])
async def test_leaving_map_stops_remaining_tasks(make_iterable, exit_kind):
    log = []
    items = make_iterable([0, 10, 20, 30, 40])

    async def consume(sup):
        with trio.CancelScope() as scope:
            async with sup.map_tasks(
                partial(wait_and_clean_up, log), items, concurrency=3
            ) as results:
                async for _ in results:
                    await wait_all_tasks_blocked()
                    if exit_kind == "break":
                        break
                    scope.cancel()
                    if exit_kind == "raise":
                        raise KeyError

    async with otp.open_supervisor() as sup:
        result = await capture_result(consume(sup))
        assert type(result) is (KeyError if exit_kind == "raise" else type(None))
        assert (sorted(log), trio.current_time()) == ([0, 10, 20, 30], 2)
        assert sup.count_children().specs == 0


async def test_kill_of_consumer_kills_tasks_in_cleanup():
    log = []

    async def consume(sup):
        async with sup.map_tasks(partial(wait_and_clean_up, log), [10], concurrency=1):
            await trio.sleep_forever()

    async with otp.open_supervisor() as sup:
        task = sup.start_task(consume, sup)
        await wait_all_tasks_blocked()
        otp.send_exit(task, otp.KILL)
    assert (log, trio.current_time()) == ([], 0)


@any_iterable
async def test_map_raises_iterable_error_after_earlier_results(make_iterable):
    items = make_iterable(2 // number for number in [1, 2, 0])
    completed_items = []
    async with otp.open_supervisor() as sup:
        with pytest.raises(ZeroDivisionError):
            async with sup.map_tasks(sleep_and_return, items, concurrency=5) as results:
                async for item, _ in results:
                    completed_items.append(item)
    assert completed_items == [1, 2]


@any_iterable
async def test_map_ends_when_supervisor_stops(make_iterable):
    error_types = []
    async with otp.open_supervisor() as root:
        sup = otp.Supervisor.ref(await root.start_child(otp.supervisor(restart="temporary")))
        items = make_iterable(itertools.repeat(inf))
        with pytest.raises(otp.NoProcess):
            async with sup.map_tasks(trio.sleep, items, concurrency=2) as results:
                await wait_all_tasks_blocked()
                await sup.stop()
                async for _, result in results:
                    error_types.append(type(result.error))
    assert error_types == [otp.ProcessExited, otp.ProcessExited, otp.NoProcess]


@any_iterable
async def test_map_stays_within_max_children(make_iterable):
    async with otp.open_dynamic_supervisor(max_children=2) as sup:
        manager = sup.map_tasks(sleep_and_return, make_iterable([1] * 6), concurrency=5)
        assert await collect_results(manager) == [(1, 1)] * 6
    assert trio.current_time() == 3


async def test_map_logs_failure_that_was_not_taken(events):
    async with otp.open_supervisor() as sup:
        async with sup.map_tasks(trio.sleep, [-1, 0, inf], concurrency=3) as results:
            await trio.sleep(1)
        with pytest.raises(trio.ClosedResourceError):
            await anext(results)
    assert [type(event.exception) for event in events.get_by_type(TaskFailed)] == [ValueError]


@pytest.mark.parametrize(
    ("function", "items", "options", "message"),
    [
        (trio.sleep, [], {"concurrency": 0}, "concurrency must be 1 or more"),
        (trio.sleep, 3, {}, "items must be an iterable"),
        (trio.sleep, [], {"name": "task"}, "does not take name="),
        (wait_forever, [], {}, "wait_forever"),
        (abs, [], {}, "not an async function"),
    ],
)
async def test_invalid_map_tasks_raises_at_once(function, items, options, message):
    async with otp.open_supervisor() as sup:
        with pytest.raises((TypeError, ValueError), match=message):
            sup.map_tasks(function, items, **{"concurrency": 1, **options})


async def test_each_of_two_consumers_reads_until_the_last_result():
    items, end_times = [], []

    async def consume(results):
        async for item, _ in results:
            items.append(item)
        end_times.append(trio.current_time())

    async with otp.open_supervisor() as sup:
        async with sup.map_tasks(sleep_and_return, [1, 2, 3], concurrency=1) as results:
            await trio.sleep(1.5)  # Both consumers find the same result ready.
            async with trio.open_nursery() as nursery:
                nursery.start_soon(consume, results)
                nursery.start_soon(consume, results)
    assert items == [1, 2, 3]
    assert end_times == [6.5, 6.5]


async def test_iterating_over_map_tasks_without_entering_its_block_raises():
    async with otp.open_supervisor() as sup:
        with pytest.raises(RuntimeError, match=r"async with sup\.map_tasks"):
            await anext(sup.map_tasks(sleep_and_return, [1], concurrency=1))


async def test_cancel_from_another_thread_raises_and_leaves_the_task_running():
    async with otp.open_supervisor() as sup:
        task = sup.start_task(sleep_and_return, 1)
        with ThreadPoolExecutor() as executor, pytest.raises(RuntimeError, match="portal"):
            executor.submit(task.cancel).result()
        assert await task.get_result() == 1
