"""`blocking.open_supervisor` and its portal."""

import contextlib
import contextvars
import linecache
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import trio

import trio_otp as otp
from trio_otp import blocking

from ..helpers.actors import Counter, FlakyServer, make_recording_spec, raise_error, wait_forever
from ..helpers.subprocesses import run_python
from ..helpers.waiting import TIMEOUT_SECONDS, wait_until

COUNTER = otp.child(Counter, name="counter")
counter = Counter.ref("counter")


@pytest.fixture(autouse=True)
def check_no_thread_is_left():
    yield
    assert "trio_otp" not in [thread.name for thread in threading.enumerate()]


def is_main_thread_blocked():
    """Whether the main thread waits for a lock, in a portal method or a `threading.Event`."""
    thread = threading.main_thread()
    frame = sys._current_frames()[thread.ident]
    if ".acquire()" not in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
        return False
    # Python misses a signal that arrives between the release of the GIL and the system call.
    status_path = Path(f"/proc/self/task/{thread.native_id}/status")
    return sys.platform != "linux" or "(sleeping)" in status_path.read_text()


async def press_ctrl_c():
    await wait_until(is_main_thread_blocked)
    await trio.sleep(0.01)  # If the main thread was only waiting for the GIL, it gets it here.
    await wait_until(is_main_thread_blocked)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def test_threads_call_and_cast_concurrently():
    def make_requests(_):
        for _ in range(100):
            portal.cast(counter, Counter.increment, 1)
        return [portal.call(counter, Counter.increment, 1) for _ in range(100)]

    with blocking.open_supervisor([COUNTER]) as portal, ThreadPoolExecutor(8) as executor:
        totals = [total for totals in executor.map(make_requests, range(8)) for total in totals]
        assert len(set(totals)) == 800
        assert portal.call(counter, Counter.get_value) == 1600


def test_requests_fail_with_the_usual_errors():
    with blocking.open_supervisor([otp.child(COUNTER, mailbox_size=1)]) as portal:
        with pytest.raises(otp.ProcessExited, match="boom"):
            portal.call(counter, Counter.crash)
        with pytest.raises(otp.NoProcess):
            portal.call(Counter.ref("missing"), Counter.get_value)
        with pytest.raises(TypeError, match="not a handler"):
            portal.call(counter, Counter.__init__)
        with pytest.raises(ValueError, match="timeout"):
            portal.call(counter, Counter.get_value, timeout=-1)
        may_continue = trio.Event()
        with pytest.raises(otp.CallTimeout, match=r"timeout=0\.01"):
            portal.call(counter, Counter.run_function, may_continue.wait, timeout=0.01)
        portal.cast(counter, Counter.increment, 1)
        with pytest.raises(otp.MailboxFull):
            portal.cast(counter, Counter.increment, 1)
        portal.run_sync(may_continue.set)


def test_run_and_run_sync_reach_the_rest_of_the_api_in_the_callers_context():
    variable = contextvars.ContextVar("variable")
    with blocking.open_supervisor() as portal:
        ref = portal.run(portal.supervisor.start_child, otp.child(Counter, 5))
        assert portal.call(ref, Counter.get_value) == 5
        assert portal.run_sync(portal.supervisor.count_children).active == 1
        pid = portal.run_sync(otp.spawn, wait_forever)
        variable.set("caller")
        assert portal.run_sync(variable.get) == "caller"
        with pytest.raises(KeyError):
            portal.run(raise_error, KeyError())
    assert not pid.alive


def test_misuse_is_explained():
    with blocking.open_supervisor([COUNTER]) as portal:
        with pytest.raises(RuntimeError, match="portal"):
            counter.cast(Counter.increment, 1)
        with pytest.raises(TypeError, match=r"Class\.ref\(address\)"):
            portal.call("counter", Counter.get_value)
        with pytest.raises(TypeError, match="requires an async function"):
            portal.run(int)
        with pytest.raises(TypeError, match="requires a sync function"):
            portal.run_sync(trio.sleep, 0)
        with pytest.raises(RuntimeError, match="would block its own tree"):
            portal.run_sync(portal.call, counter, Counter.get_value)
    for operation in (portal.call, portal.cast):
        with pytest.raises(otp.NoProcess, match="has stopped"):
            operation(counter, Counter.get_value)


def test_exit_waits_for_tasks_then_stops_children_then_leaves_within():
    log = []

    @contextlib.asynccontextmanager
    async def open_resource():
        yield
        log.append("resource")

    async def finish_later():
        await trio.sleep(0.01)
        log.append("task")

    children = [make_recording_spec(log, "a"), make_recording_spec(log, "b")]
    with blocking.open_supervisor(children, within=[open_resource()]) as portal:
        portal.run_sync(portal.supervisor.start_soon, finish_later)
    assert log == ["+a", "+b", "task", "-b", "-a", "resource"]


def test_exit_releases_threads_that_wait_in_the_portal():
    has_begun = threading.Event()

    async def wait():
        has_begun.set()
        await trio.sleep_forever()

    with ThreadPoolExecutor() as executor:
        with blocking.open_supervisor() as portal:
            future = executor.submit(portal.run, wait)
            has_begun.wait()
        with pytest.raises(RuntimeError, match="the tree stopped"):
            future.result()


def test_body_error_propagates_unchanged():
    error = KeyError()
    with pytest.raises(KeyError) as raised, blocking.open_supervisor() as portal:
        portal.run_sync(portal.supervisor.start_soon, wait_forever)
        raise error
    assert raised.value is error


def test_start_failure():
    block = blocking.open_supervisor([otp.child(FlakyServer, lambda: True)])
    with pytest.raises(otp.StartFailed, match="down"), block:
        pytest.fail("the body ran")


@pytest.mark.parametrize("waits_for_reply", [False, True])
def test_restart_limit_interrupts_the_main_thread(waits_for_reply):
    block = blocking.open_supervisor([COUNTER], max_restarts=0)
    with pytest.raises(otp.MaxRestartsExceeded), block as portal:
        (portal.call if waits_for_reply else portal.cast)(counter, Counter.crash)
        time.sleep(TIMEOUT_SECONDS)
        pytest.fail("the body was not interrupted")


def test_restart_limit_is_raised_at_the_exit_on_another_thread():
    def run_block():
        with blocking.open_supervisor([COUNTER], max_restarts=0) as portal:
            portal.cast(counter, Counter.crash)
            portal.run(portal.supervisor.wait)

    with ThreadPoolExecutor() as executor, pytest.raises(otp.MaxRestartsExceeded):
        executor.submit(run_block).result()


def test_ctrl_c_cancels_the_operation_and_stops_the_tree_in_order():
    log = []

    async def wait_for_ctrl_c():
        try:
            await press_ctrl_c()
            await trio.sleep_forever()
        finally:
            log.append("cancelled")

    children = [make_recording_spec(log, "a"), make_recording_spec(log, "b")]
    with pytest.raises(KeyboardInterrupt), blocking.open_supervisor(children) as portal:
        portal.run(wait_for_ctrl_c)
    assert log == ["+a", "+b", "cancelled", "-b", "-a"]


def test_ctrl_c_abandons_a_call_and_the_portal_keeps_working():
    may_reply = trio.Event()

    async def wait_for_ctrl_c():
        await press_ctrl_c()
        await may_reply.wait()

    with blocking.open_supervisor([COUNTER]) as portal:
        with pytest.raises(KeyboardInterrupt):
            portal.call(counter, Counter.run_function, wait_for_ctrl_c)
        portal.run_sync(may_reply.set)
        assert portal.call(counter, partial(Counter.increment, amount=2)) == 2


def test_sender_context_reaches_the_handler():
    variable, values = contextvars.ContextVar("variable"), []

    async def record_value():
        values.append(variable.get())

    with blocking.open_supervisor([otp.child(COUNTER, context="sender")]) as portal:
        for operation in (portal.cast, portal.call):
            variable.set(operation.__name__)
            operation(counter, Counter.run_function, record_value)
    assert values == ["cast", "call"]


def test_ctrl_c_during_the_start_rolls_it_back():
    log = []

    async def start_slowly(task_status):
        await press_ctrl_c()
        await trio.sleep_forever()

    block = blocking.open_supervisor([make_recording_spec(log, "a"), start_slowly])
    with pytest.raises(KeyboardInterrupt), block:
        log.append("body")
    assert log == ["+a", "-a"]


def test_second_ctrl_c_kills_the_tree():
    class SlowToStop(otp.GenServer, shutdown=3600):
        async def terminate(self, reason):
            await press_ctrl_c()
            await trio.sleep_forever()

    with pytest.raises(KeyboardInterrupt), blocking.open_supervisor([SlowToStop]):
        raise KeyboardInterrupt


def test_portal_in_a_forked_process_raises_instead_of_hanging():
    program = """
import os
from trio_otp import blocking

with blocking.open_supervisor() as portal:
    if os.fork() == 0:
        try:
            portal.run_sync(int)
        except RuntimeError as error:
            print(error)
        os._exit(0)
    os.wait()
"""
    result = run_python("-c", program)
    assert result.returncode == 0
    assert "open the supervisor after the fork" in result.stdout_lines[0]


def test_atexit_function_can_exit_the_block():
    program = """
import atexit, contextlib, sys
import trio_otp as otp
from trio_otp import blocking

class Server(otp.GenServer):
    def terminate(self, reason):
        print("terminated", "asyncio" in sys.modules)

stack = contextlib.ExitStack()
stack.enter_context(blocking.open_supervisor([Server]))
atexit.register(stack.close)
"""
    assert run_python("-c", program) == (0, ["terminated False"], "")
