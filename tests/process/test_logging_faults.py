"""State transitions complete even if `logging` or a trace file raises."""

import contextvars
import io
import logging
import os
import sys

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import (
    Counter,
    FlakyServer,
    capture_result,
    make_recording_spec,
    raise_error,
    wait_forever,
)
from tests.helpers.faults import (
    LOGGING_FAULTS,
    FailingCallback,
    break_logging,
    install_log_handler,
)
from tests.helpers.subprocesses import run_python

requires_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@pytest.fixture(params=LOGGING_FAULTS)
def broken_logging(request):
    with break_logging(request.param) as callback:
        yield
    assert callback.call_count > 0


def test_raising_root_log_filter_does_not_prevent_restart():
    # A subprocess, because a regression spins without a checkpoint.
    program = """
import contextvars, logging, trio, trio.testing, trio_otp as otp
request_id = contextvars.ContextVar("request_id")
logging.basicConfig()
logging.getLogger().handlers[0].addFilter(lambda record: request_id.get())

class Server(otp.GenServer):
    pass

async def main():
    async with otp.open_supervisor([otp.child(Server, name="server")]):
        old_pid = otp.whereis("server")
        otp.cast("server", "no handle_cast, so this crashes")
        await trio.testing.wait_all_tasks_blocked()
        print(otp.whereis("server") not in (None, old_pid))

trio.run(main)
"""
    result = run_python("-c", program)
    assert (result.returncode, result.stdout_lines) == (0, ["True"])


async def test_crash_with_broken_logging_notifies_everyone_and_restarts(broken_logging, events):
    async with (
        otp.open_supervisor([otp.child(Counter, name="c")]),
        otp.open_mailbox(trap_exit=True),
    ):
        pid = otp.whereis("c")
        monitor = otp.monitor(pid)
        otp.link(pid)
        error = await capture_result(Counter.ref("c").call(Counter.crash))
        assert (type(error), type(error.reason)) == (otp.ProcessExited, RuntimeError)
        assert await otp.receive(otp.Down) == otp.Down(monitor, pid, error.reason)
        assert await otp.receive(otp.Exited) == otp.Exited(pid, error.reason)
        assert await Counter.ref("c").call(Counter.get_value) == 0
    ended = events.get_by_type(otp.events.ProcessEnded)
    assert [event.pid for event in ended if event.crashed] == [pid]
    assert trio.current_time() == 0


async def test_group_restart_and_stop_with_broken_logging_keep_their_order(broken_logging):
    log = []
    children = [make_recording_spec(log, label) for label in "ab"]
    async with otp.open_supervisor(children, strategy="one_for_all"):
        otp.send_exit("a", otp.KILL)
        await wait_all_tasks_blocked()
    assert " ".join(log) == "+a +b -b +a +b -b -a"


async def test_restart_limit_with_broken_logging_raises_max_restarts_exceeded(broken_logging):
    log = []
    with pytest.raises(otp.MaxRestartsExceeded):
        async with otp.open_supervisor([make_recording_spec(log, "a"), (raise_error, None, 1)]):
            await wait_forever()
    assert (log, trio.current_time()) == (["+a", "-a"], 4)


async def test_failed_startup_with_broken_logging_rolls_back(broken_logging):
    log = []
    children = [make_recording_spec(log, "a"), otp.child(FlakyServer, lambda: True)]
    with pytest.raises(otp.StartFailed) as raised:
        async with otp.open_supervisor(children):
            pytest.fail("the body ran")
    assert (log, type(raised.value.reason)) == (["+a", "-a"], ConnectionError)


async def test_slow_start_and_shutdown_timeout_with_broken_logging_complete(broken_logging):
    log = []
    slow_child = make_recording_spec(log, "slow", start_seconds=10, stop_seconds=99, shutdown=2)
    async with otp.open_supervisor([make_recording_spec(log, "a"), slow_child]):
        pid = otp.whereis("slow")
    assert (log, trio.current_time()) == (["+a", "+slow", "-a"], 12)
    assert await pid.wait() is otp.KILLED


async def test_drop_and_backlog_reports_with_broken_logging_do_not_raise(broken_logging, events):
    async with otp.open_server(Counter) as counter, otp.open_mailbox() as own_pid:
        for _ in range(20):
            otp.cast("unregistered", None)
        for _ in range(10_001):
            counter.cast(Counter.increment)
        assert await counter.call(Counter.get_value) == 10_001
        # The rate limit's summary is logged from the timer task, which must survive it.
        otp.send_after(own_pid, "timer", 30)
        assert await otp.receive() == "timer"
    assert events.get_drops() == [("no_process", 1)] * 20


async def test_raising_hook_with_broken_logging_does_not_prevent_restart(broken_logging):
    with otp.events.subscribe(FailingCallback()):
        async with otp.open_supervisor([otp.child(Counter, name="c")]):
            await capture_result(Counter.ref("c").call(Counter.crash))
            assert await Counter.ref("c").call(Counter.get_value) == 0


async def test_log_handler_that_casts_to_missing_process_does_not_recurse():
    records = []

    class ForwardingHandler(logging.Handler):
        def emit(self, record):
            records.append(record)
            otp.cast("unregistered", record)

    with install_log_handler(ForwardingHandler()):
        async with otp.open_server(Counter) as counter:
            assert await counter.call(Counter.increment) == 1
    assert 0 < len(records) < 50


@pytest.mark.parametrize("origin", ["handler", "function"])
async def test_crash_record_is_emitted_in_context_of_crashed_process(origin, events):
    request_id = contextvars.ContextVar("request_id", default=None)
    request_ids = []

    class ContextHandler(logging.Handler):
        def emit(self, record):
            request_ids.append(request_id.get())

    async def set_request_id_and_crash():
        request_id.set(7)
        await raise_error()

    with install_log_handler(ContextHandler(logging.ERROR)):
        async with otp.open_supervisor() as supervisor:
            if origin == "function":
                supervisor.temporary.start_soon(set_request_id_and_crash)
            else:
                counter = await supervisor.start_child(Counter)
                counter.cast(Counter.run_function, set_request_id_and_crash)
            await wait_all_tasks_blocked()
    assert request_ids == [7]


@requires_dev_full
async def test_unwritable_trace_file_does_not_affect_siblings_or_stop():
    log = []
    async with otp.open_supervisor([make_recording_spec(log, label) for label in "ab"]):
        sibling_pid = otp.whereis("a")
        await otp.sys.log_to_file("b", "/dev/full")
        Counter.ref("b").cast(Counter.increment)
        await trio.sleep(1)
        assert sibling_pid.alive
        assert await Counter.ref("b").call(Counter.sleep, 1) == "slept"
    assert (log[-2:], trio.current_time()) == (["-b", "-a"], 2)


@requires_dev_full
async def test_crash_with_unwritable_trace_file_restarts_server():
    async with otp.open_supervisor([otp.child(Counter, name="c")]):
        pid = otp.whereis("c")
        await otp.sys.log_to_file("c", "/dev/full")
        with pytest.raises(otp.ProcessExited):
            await Counter.ref("c").call(Counter.crash)
        assert await Counter.ref("c").call(Counter.get_value) == 0
        assert not pid.alive


@requires_dev_full
async def test_unwritable_trace_file_of_supervisor_does_not_stop_its_children():
    async with otp.open_supervisor([otp.child(Counter, name="c")]) as supervisor:
        pid = otp.whereis("c")
        await otp.sys.log_to_file(supervisor, "/dev/full")
        await supervisor.start_child(Counter)
        await wait_all_tasks_blocked()
        assert pid.alive


async def test_trace_to_closed_stdout_does_not_affect_siblings(monkeypatch):
    closed_stream = io.StringIO()
    closed_stream.close()
    children = [otp.child(Counter, name="a"), otp.child(Counter, name="b", debug=["trace"])]
    async with otp.open_supervisor(children):
        sibling_pid = otp.whereis("a")
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", closed_stream)
            for _ in range(5):
                Counter.ref("b").cast(Counter.increment)
                await wait_all_tasks_blocked()
        assert sibling_pid.alive
