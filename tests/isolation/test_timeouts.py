"""A blocked child is killed on time, and one that is slow or not scheduled keeps its cleanup.

A test with `clock` moves the parent's time itself. The child's own timers are real and too long to
fire, so no result depends on the speed of the machine.
"""

import atexit
import os
import signal
import time
from functools import partial
from math import inf
from types import SimpleNamespace

import pytest
import trio
import trio.testing

import trio_otp as otp
from tests.helpers.waiting import wait_until, wait_until_sync
from trio_otp.isolation import _proxy, _watchdog

from .harness import begin_blocking, call_worker, open_worker, worker
from .inspection import get_cpu_seconds, get_state, is_running
from .servers import (
    Terminating,
    Worker,
    block_in_c,
    block_with_signals_masked,
    raise_error,
    run_then_clean_up,
    sleep_and_send,
    sleep_shielded,
    spin,
    spin_in_terminate,
    start_endless_thread,
    stop_self,
    stop_self_and_sleep,
)

BLOCKERS = pytest.mark.parametrize("blocker", [spin, block_in_c])
ASYNC_METHODS = pytest.mark.parametrize("method", [Worker.run_async, Worker.run_async_concurrently])
LONG_TIMEOUT = 600
STEP_SECONDS = 0.005
LONG_GRACE_SECONDS = 0.5


@pytest.fixture
def clock():
    return trio.testing.MockClock()


@pytest.fixture
def long_grace_period(monkeypatch):
    """Coverage measurement can use the whole default period on one line of the child."""
    monkeypatch.setattr(_proxy, "_GRACE_SECONDS", LONG_GRACE_SECONDS)
    monkeypatch.setattr(_watchdog, "_MAX_UNSCHEDULED_SECONDS", inf)


async def jump_clock(clock, seconds):
    await trio.testing.wait_all_tasks_blocked()
    clock.jump(seconds)
    await trio.testing.wait_all_tasks_blocked()


async def advance_clock(clock, end_time, os_pid, step_seconds=STEP_SECONDS):
    """A runnable child gets each step as CPU time, as it would on a core of its own."""
    while clock.current_time() < end_time:
        target = get_cpu_seconds(os_pid) + step_seconds
        wait_until_sync(
            lambda t=target: get_state(os_pid) not in "RD" or get_cpu_seconds(os_pid) >= t
        )
        await jump_clock(clock, min(step_seconds, end_time - clock.current_time() + 1e-6))


async def assert_killed_on_time(clock, os_pid, earliest_deadline, latest_deadline):
    await jump_clock(clock, earliest_deadline - clock.current_time() - 0.3)
    await advance_clock(clock, earliest_deadline, os_pid)
    assert is_running(os_pid)
    await advance_clock(clock, latest_deadline + 0.1, os_pid)
    wait_until_sync(lambda: not is_running(os_pid), "the kill")  # No timer fires meanwhile.


@BLOCKERS
async def test_brutal_kill_ends_blocked_child_without_delay(blocker, clock, events):
    async with otp.open_mailbox(), open_worker(shutdown="brutal_kill") as supervisor:
        pid = worker.pid
        await begin_blocking(blocker)
        await supervisor.terminate_child("worker")
        assert await pid.wait() is otp.KILLED and clock.current_time() == 0
    assert events.get_by_type(otp.events.ShutdownTimedOut) == []
    assert events.get_drops() == [("exited", 1)]


@pytest.mark.parametrize("blocker", [spin, block_in_c, block_with_signals_masked])
async def test_shutdown_kills_blocked_child_within_100_ms(blocker, clock, events):
    async with otp.open_mailbox(), open_worker(shutdown=LONG_TIMEOUT) as supervisor:
        pid, os_pid = worker.pid, await call_worker(Worker.run, os.getpid)
        await begin_blocking(blocker)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(supervisor.terminate_child, "worker")
            await assert_killed_on_time(clock, os_pid, LONG_TIMEOUT, LONG_TIMEOUT)
        assert await pid.wait() is otp.KILLED
    [event] = events.get_by_type(otp.events.ShutdownTimedOut)
    assert (blocker.__name__ in event.stack) == (blocker is not block_with_signals_masked)
    assert events.get_drops() == [("exited", 1)]


@BLOCKERS
@pytest.mark.parametrize("method", [Worker.run, Worker.run_concurrently])
async def test_handler_timeout_kills_blocked_child_within_100_ms(
    blocker, method, clock, monkeypatch
):
    clock.jump(time.monotonic())
    monkeypatch.setattr(_proxy, "time", SimpleNamespace(monotonic=clock.current_time))
    async with otp.open_mailbox(), open_worker(handler_timeout=LONG_TIMEOUT, restart="temporary"):
        pid, os_pid = worker.pid, await call_worker(Worker.run, os.getpid)
        earliest_deadline = time.monotonic() + LONG_TIMEOUT
        await begin_blocking(blocker, method)
        latest_deadline = time.monotonic() + LONG_TIMEOUT
        await assert_killed_on_time(clock, os_pid, earliest_deadline, latest_deadline)
        reason = await pid.wait()
    assert isinstance(reason, otp.HandlerTimeout) and blocker.__name__ in reason.stack
    assert f"handler_timeout={LONG_TIMEOUT}" in str(reason)


async def test_handler_timeout_ignores_idle_time(clock, monkeypatch):
    clock.jump(time.monotonic())
    monkeypatch.setattr(_proxy, "time", SimpleNamespace(monotonic=clock.current_time))
    async with open_worker(handler_timeout=LONG_TIMEOUT):
        os_pid = await call_worker(Worker.run, os.getpid)
        wait_until_sync(lambda: not otp.snapshot()["root/worker"].busy_seconds)
        os.kill(os_pid, signal.SIGSTOP)  # So it answers no probe.
        await advance_clock(clock, clock.current_time() + 3 * LONG_TIMEOUT, os_pid, 10)
        os.kill(os_pid, signal.SIGCONT)
        assert await call_worker(Worker.run, os.getpid) == os_pid


@ASYNC_METHODS
@pytest.mark.parametrize(
    "cleanup",
    [partial(time.sleep, 2 * LONG_GRACE_SECONDS), partial(sleep_shielded, 2 * LONG_GRACE_SECONDS)],
    ids=["sync", "async"],
)
async def test_handler_timeout_lets_slow_finally_and_terminate_run(
    method, cleanup, long_grace_period
):
    async with (
        otp.open_mailbox() as pid,
        open_worker(partial(sleep_and_send, pid), cls=Terminating, handler_timeout=0.1),
    ):
        with pytest.raises(otp.ProcessExited, match="handler_timeout"):
            await call_worker(method, run_then_clean_up, trio.sleep_forever, cleanup, pid)
        assert await otp.receive(str, timeout=0) == "cleaned up"
        assert isinstance(await otp.receive(timeout=0), otp.HandlerTimeout)


@ASYNC_METHODS
async def test_handler_timeout_lets_unscheduled_child_run_terminate(method, long_grace_period):
    async with (
        otp.open_mailbox() as pid,
        open_worker(partial(otp.send, pid), cls=Terminating, handler_timeout=0.1),
    ):
        worker.cast(method, stop_self_and_sleep, pid)
        os_pid = await otp.receive(int, timeout=60)
        await wait_until(lambda: get_state(os_pid) == "T")
        await trio.sleep(0.1 + 2 * LONG_GRACE_SECONDS)
        os.kill(os_pid, signal.SIGCONT)
        assert isinstance(await otp.receive(timeout=60), otp.HandlerTimeout)


@pytest.mark.parametrize("cls", [Worker, Terminating])
@pytest.mark.parametrize("cleanup", [spin, partial(sleep_shielded, inf)], ids=["sync", "async"])
async def test_handler_that_never_leaves_finally_is_killed_at_shutdown_time(
    cls, cleanup, long_grace_period
):
    options = {"handler_timeout": 0.1, "shutdown": 0.1, "restart": "temporary"}
    async with open_worker(id, cls=cls, **options):
        with pytest.raises(otp.ProcessExited) as caught:
            await call_worker(Worker.run_async, run_then_clean_up, trio.sleep_forever, cleanup, "")
    assert isinstance(caught.value.reason, otp.HandlerTimeout)


async def test_blocked_terminate_after_crash_is_killed_and_keeps_reason():
    async with open_worker(spin_in_terminate, cls=Terminating, shutdown=0.2, restart="temporary"):
        with pytest.raises(otp.ProcessExited, match="bad input"):
            await call_worker(Worker.run, raise_error)


async def test_shutdown_lets_unscheduled_child_run_terminate(clock):
    async with (
        otp.open_mailbox() as pid,
        open_worker(partial(otp.send, pid), cls=Terminating, shutdown=LONG_TIMEOUT) as supervisor,
    ):
        child_pid, os_pid = worker.pid, await call_worker(Worker.run, os.getpid)
        os.kill(os_pid, signal.SIGSTOP)
        wait_until_sync(lambda: get_state(os_pid) == "T")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(supervisor.terminate_child, "worker")
            await jump_clock(clock, LONG_TIMEOUT)
            await advance_clock(clock, LONG_TIMEOUT + 1, os_pid)
            os.kill(os_pid, signal.SIGCONT)
        assert await child_pid.wait() is await otp.receive(timeout=0) is otp.SHUTDOWN


async def test_child_that_is_never_scheduled_is_killed(clock):
    async with open_worker(shutdown=1) as supervisor:
        pid, os_pid = worker.pid, await call_worker(Worker.run, os.getpid)
        os.kill(os_pid, signal.SIGSTOP)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(supervisor.terminate_child, "worker")
            wait_until_sync(lambda: get_state(os_pid) == "T")
            await advance_clock(clock, 12, os_pid, step_seconds=0.1)
            wait_until_sync(lambda: not is_running(os_pid), "the kill")
        assert await pid.wait() is otp.KILLED


async def test_exit_during_stall_of_parent_keeps_reason(clock, events):
    async with open_worker(shutdown=LONG_TIMEOUT) as supervisor:
        pid, os_pid = worker.pid, await call_worker(Worker.run, os.getpid)
        os.kill(os_pid, signal.SIGSTOP)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(supervisor.terminate_child, "worker")
            await trio.testing.wait_all_tasks_blocked()
            os.kill(os_pid, signal.SIGCONT)
            wait_until_sync(lambda: not is_running(os_pid))
            clock.jump(2 * LONG_TIMEOUT)
        assert await pid.wait() is otp.SHUTDOWN
    assert events.get_by_type(otp.events.ShutdownTimedOut) == []


async def test_unscheduled_interpreter_still_runs_atexit(clock, tmp_path):
    async with open_worker() as supervisor:
        os_pid = await call_worker(Worker.run, os.getpid)
        for function in ((tmp_path / "done").touch, stop_self):  # The last runs first.
            await call_worker(Worker.run, atexit.register, function)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(supervisor.terminate_child, "worker")
            await trio.testing.wait_all_tasks_blocked()
            await trio.to_thread.run_sync(wait_until_sync, lambda: get_state(os_pid) == "T")
            await advance_clock(clock, 3, os_pid, step_seconds=0.1)
            os.kill(os_pid, signal.SIGCONT)
    assert (tmp_path / "done").exists()


async def test_thread_that_never_ends_does_not_block_stop():
    async with open_worker():
        await call_worker(Worker.run, start_endless_thread)
        pid = worker.pid
    assert await pid.wait() is otp.SHUTDOWN
