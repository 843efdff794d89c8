"""However an isolated child ends, only that child is affected."""

import gc
import os
import signal
import tracemalloc

import pytest
import trio
import trio.testing

import trio_otp as otp
from tests.helpers.actors import capture_result
from tests.helpers.waiting import wait_until
from trio_otp.isolation import OSProcessExited

from .harness import begin_blocking, call_worker, open_worker, worker
from .inspection import count_descriptors, get_state, is_running
from .servers import (
    Worker,
    block_in_c,
    exit_abruptly,
    kill_self,
    raise_error,
    raise_system_exit,
    segfault,
    spin,
)


@pytest.mark.parametrize(
    ("function", "returncode", "text"),
    [
        (segfault, -signal.SIGSEGV, "was killed by SIGSEGV"),
        (exit_abruptly, 3, "exited with status 3"),
        (kill_self, -signal.SIGKILL, "was killed by SIGKILL"),
    ],
)
async def test_death_fails_callers_with_cause_and_later_calls_wait(function, returncode, text):
    async with open_worker():
        sibling, os_pid = otp.whereis("sibling"), await call_worker(Worker.run, os.getpid)
        with pytest.raises(otp.ProcessExited, match=text) as caught:
            await call_worker(Worker.run, function)
        assert caught.value.begun and caught.value.reason.returncode == returncode
        assert await call_worker(Worker.run, os.getpid) not in (os_pid, os.getpid())
        assert otp.whereis("sibling") is sibling and not is_running(os_pid)


@pytest.mark.parametrize("keep_mailbox", [False, True])
@pytest.mark.parametrize("function", [segfault, raise_error])
async def test_only_running_call_has_begun(function, keep_mailbox, events):
    results = {}

    async def call(label, *args):
        results[label] = await capture_result(call_worker(*args))

    async with open_worker(keep_mailbox=keep_mailbox):
        os.kill(os_pid := await call_worker(Worker.run, os.getpid), signal.SIGSTOP)
        await wait_until(lambda: get_state(os_pid) == "T")
        async with trio.open_nursery() as nursery:
            calls = [(Worker.echo, 1), (Worker.run, function), (Worker.echo, 3)]
            for index, arguments in enumerate(calls):
                nursery.start_soon(call, index, *arguments)
                await wait_until(lambda n=index: otp.snapshot()["root/worker"].mailbox > n)
            worker.cast(Worker.append, "queued")
            os.kill(os_pid, signal.SIGCONT)
        assert results[0] == 1 and results[1].begun
        if keep_mailbox:
            assert results[2] == 3 and await call_worker(Worker.get_items) == ["queued"]
            assert events.get_drops() == []
        else:
            assert results[2].begun is False and events.get_drops() == [("exited", 1)]


@pytest.mark.parametrize("blocker", [spin, block_in_c])
async def test_outside_sigkill_ends_blocked_child(blocker):
    async with otp.open_mailbox(), open_worker():
        os_pid = await call_worker(Worker.run, os.getpid)
        await begin_blocking(blocker)
        assert await otp.call("sibling", "responsive") == "responsive"
        otp.monitor("worker")
        os.kill(os_pid, signal.SIGKILL)
        assert isinstance((await otp.receive(otp.Down, timeout=60)).reason, OSProcessExited)
        assert await call_worker(Worker.echo, 1) == 1


@pytest.mark.parametrize("keep_mailbox", [False, True])
async def test_kill_accounts_for_blocked_senders(keep_mailbox):
    results = {}

    async def record_result(label, function, *args):
        results[label] = await capture_result(function(*args))

    async with otp.open_mailbox(), open_worker(mailbox_size=1, keep_mailbox=keep_mailbox):
        await begin_blocking(spin)
        worker.cast(Worker.append, "queued")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(record_result, "cast", worker.cast_wait, Worker.append, "blocked")
            await trio.testing.wait_all_tasks_blocked()
            nursery.start_soon(record_result, "call", call_worker, Worker.get_items)
            await trio.testing.wait_all_tasks_blocked()
            assert results == {}
            otp.send_exit(worker, otp.KILL)
        assert results["cast"] is None  # Without `keep_mailbox`, it sends to the next instance.
        if keep_mailbox:
            assert results["call"] == ["queued", "blocked"]
        else:
            assert results["call"].begun is False
            assert await call_worker(Worker.get_items) == ["blocked"]


async def test_system_exit_is_crash_of_child_alone():
    async with open_worker():
        with pytest.raises(otp.ProcessExited, match=r"SystemExit\(2\)"):
            await call_worker(Worker.run, raise_system_exit)
        assert await call_worker(Worker.echo, 1) == 1


@pytest.mark.parametrize(
    ("function", "line"), [(raise_error, "in raise_error"), (segfault, "in segfault")]
)
async def test_crash_report_has_traceback_of_child(function, line, caplog):
    async with open_worker():
        await capture_result(call_worker(Worker.run, function))
    assert caplog.text.count("root/worker crashed") == 1
    assert line in caplog.text and "last message: run" in caplog.text


async def test_restarts_leave_descriptors_and_memory_flat(caplog):
    """`TRIO_OTP_RESTARTS=200` is the long form. Each restart takes a fifth of a second."""

    async def restart(count):
        for index in range(count):
            function = (exit_abruptly, raise_error)[index % 2]
            assert isinstance(
                await capture_result(call_worker(Worker.run, function)), otp.ProcessExited
            )
        await call_worker(Worker.echo, 1)
        gc.collect()
        return count_descriptors(), tracemalloc.get_traced_memory()[0]

    caplog.set_level("CRITICAL", "trio_otp")
    initial_count, restart_count = count_descriptors(), int(os.environ.get("TRIO_OTP_RESTARTS", 20))
    tracemalloc.start()
    try:
        async with open_worker():
            descriptors_before, bytes_before = await restart(4)
            descriptors_after, bytes_after = await restart(restart_count)
    finally:
        tracemalloc.stop()
    assert descriptors_after == descriptors_before and count_descriptors() == initial_count
    assert bytes_after - bytes_before < 10_000 + 100 * restart_count
