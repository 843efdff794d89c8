"""Costs grow no faster than the job. They are counted in executed lines or in bytes."""

import math
import tracemalloc

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import Counter
from tests.helpers.costs import LineCounter


async def assert_linear_cost(count_lines):
    """With 8 times the input, a linear cost grows 8-fold and a quadratic one 64-fold."""
    small_count, large_count = await count_lines(100), await count_lines(800)
    assert 0 < large_count < 12 * small_count


async def test_calls_during_group_restart_have_linear_cost():
    async def count_lines(process_count):
        calls_allowed, stop_allowed = trio.Event(), trio.Event()
        replies = []

        async def stop_when_allowed():
            await otp.stop_requested()
            await stop_allowed.wait()

        async def call_database():
            await calls_allowed.wait()
            replies.append(await Counter.ref("db").call(Counter.get_value, timeout=math.inf))

        worker = otp.child(stop_when_allowed, graceful=True)
        children = [otp.child(Counter, name="db"), otp.dynamic_supervisor([worker] * process_count)]
        async with (
            otp.open_supervisor(children, strategy="rest_for_one"),
            otp.open_supervisor() as clients,
        ):
            for _ in range(process_count):
                clients.start_soon(call_database)
            otp.send_exit("db", otp.KILL)
            await wait_all_tasks_blocked()
            with LineCounter() as counter:
                calls_allowed.set()
                await wait_all_tasks_blocked()
                assert replies == []
                stop_allowed.set()
                await wait_all_tasks_blocked()
        assert replies == [0] * process_count
        return counter.line_count

    await assert_linear_cost(count_lines)


@pytest.mark.parametrize("has_older_cast", [False, True])
async def test_drop_oldest_behind_timers_has_linear_cost(has_older_cast):
    async def count_lines(message_count):
        # With room for one cast, each new cast must find its predecessor behind the timers.
        mailbox_size = message_count + 1 if has_older_cast else 10
        async with otp.open_server(
            Counter, mailbox_size=mailbox_size, on_full="drop_oldest", graceful=False
        ) as ref:
            await otp.sys.suspend(ref)
            for _ in range(message_count):
                otp.send_after(ref, "tick", 0)
            await trio.sleep(1)
            with LineCounter() as counter:
                for _ in range(message_count):
                    ref.cast(Counter.increment)
            assert otp.snapshot(ref).processes[0].mailbox == message_count + has_older_cast
        return counter.line_count

    await assert_linear_cost(count_lines)


@pytest.mark.parametrize("open_block", [otp.open_supervisor, otp.open_dynamic_supervisor])
async def test_count_children_has_constant_cost(open_block):
    async def count_lines(child_count):
        children = [otp.child(Counter, id=index) for index in range(child_count)]
        async with open_block([*children, otp.supervisor()]) as supervisor:
            with LineCounter() as counter:
                counts = supervisor.count_children()
        assert counts == otp.ChildCounts(child_count + 1, child_count + 1, 1, child_count)
        return counter.line_count

    assert await count_lines(10) == await count_lines(500) > 0


@pytest.mark.parametrize("stop_cause", ["graceful", "suspended", "non_graceful", "crash"])
async def test_stop_does_not_multiply_memory_of_backlog(stop_cause):
    tracemalloc.start()
    try:
        async with otp.open_supervisor() as supervisor:
            spec = otp.child(Counter, graceful=stop_cause != "non_graceful")
            ref = await supervisor.start_child(spec)
            if stop_cause == "suspended":
                await otp.sys.suspend(ref)
            else:
                ref.cast(Counter.sleep, 1)
            if stop_cause == "crash":
                ref.cast(Counter.crash)
            for index in range(50_000):
                ref.cast(Counter.increment, index)
            backlog_bytes, _ = tracemalloc.get_traced_memory()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.5 * backlog_bytes


async def test_selective_receive_of_oldest_message_has_constant_cost():
    async def count_lines(message_count):
        async with otp.open_mailbox() as pid:
            for number in range(message_count):
                otp.send(pid, number)
            with LineCounter() as counter:
                assert [await otp.receive(int) for _ in range(100)] == list(range(100))
        return counter.line_count

    assert await count_lines(50_000) < 1.1 * await count_lines(1000)
