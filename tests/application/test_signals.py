"""How `otp.run` handles real signals."""

import os
import shutil
import signal
import sys
import textwrap
import time

import pytest

from ..helpers.subprocesses import Subprocess
from .scripts import PRELUDE, run_application, start_application, stop_application

DEFAULT_SIGHUP = "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
# The signal handler's clock advances only when a test sets `signal_clock.now`.
MANUAL_SIGNAL_CLOCK = """
class ManualClock:
    now = 0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

signal_clock = otp._signals.time = ManualClock()
"""
NEVER_STOPS = "make_spec('b', stop_seconds=math.inf, shutdown=math.inf)"


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_signal_stops_children_in_reverse_order(signal_number):
    source = "otp.run([make_spec('a'), make_spec('b'), print_ready]); print('returned')"
    with start_application(DEFAULT_SIGHUP + source) as application:
        application.wait_for_line("ready")
        application.send_signal(signal_number)
        expected = ["stopping b", "stopped b", "stopping a", "stopped a", "returned"]
        assert application.wait_for_exit() == (0, expected, "")


@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "lambda *_: None"])
def test_sighup_that_is_ignored_or_handled_does_not_stop_the_tree(handler):
    result = run_application(f"""
        async def send_signals():
            signal.raise_signal(signal.SIGHUP)
            await trio.testing.wait_all_tasks_blocked()
            print("running")
            signal.raise_signal(signal.SIGTERM)
            await trio.sleep_forever()

        import trio.testing
        signal.signal(signal.SIGHUP, {handler})
        otp.run(send_signals)
    """)
    assert result == (0, ["running"], "")


def test_signal_during_startup_stops_started_children():
    source = """
        blocked = make_spec("b", start_seconds=math.inf, graceful=False)
        otp.run([make_spec("a"), blocked, make_spec("c")])
    """
    with start_application(source) as application:
        application.wait_for_line("starting b")
        application.send_signal()
        assert application.wait_for_exit() == (0, ["stopping a", "stopped a"], "")


def test_signal_before_the_event_loop_starts_nothing():
    result = run_application("""
        def generate_managers():
            signal.raise_signal(signal.SIGTERM)
            yield from ()

        otp.run([make_spec("a")], within=generate_managers())
    """)
    assert result == (0, [], "")


def test_signal_during_backoff_stops_the_tree():
    result = stop_application("""
        async def connect(task_status):
            raise OSError("connection refused")

        def print_decision(event):
            if isinstance(event, otp.events.SupervisorDecided):
                print("ready")

        @contextlib.asynccontextmanager
        async def subscribe():
            with otp.events.subscribe(print_decision):
                yield

        backoff = otp.Backoff(1000, 1000)
        otp.run([make_spec("a"), otp.child(connect, backoff=backoff)], within=[subscribe()])
    """)
    assert result[:2] == (0, ["stopping a", "stopped a"])


@pytest.mark.parametrize(
    ("signal_number", "delay", "expected_status"),
    [(signal.SIGINT, 0, 130), (signal.SIGTERM, 0.5, 143)],
    ids=["different signal at once", "same signal after the duplicate window"],
)
def test_second_signal_kills_the_tree(signal_number, delay, expected_status):
    with start_application(f"otp.run([make_spec('a'), {NEVER_STOPS}, print_ready])") as application:
        application.wait_for_line("ready")
        application.send_signal()
        application.wait_for_line("stopping b")
        time.sleep(delay)
        application.send_signal(signal_number)
        status, lines, log = application.wait_for_exit()
    assert (status, lines) == (expected_status, [])
    assert log.startswith("killing the application on a second signal")


@pytest.mark.parametrize(
    ("first", "second", "delay"),
    [
        ("SIGTERM", "SIGTERM", 0.49),
        ("SIGINT", "SIGINT", 0.02),
        ("SIGHUP", "SIGHUP", 0.6),
        ("SIGTERM", "SIGHUP", 0),
        ("SIGHUP", "SIGTERM", 0),
    ],
)
def test_duplicate_signal_or_sighup_does_not_kill(first, second, delay):
    source = textwrap.dedent(f"""
        class Store(otp.GenServer):
            async def terminate(self, reason):
                signal_clock.now += {delay}
                signal.raise_signal(signal.{second})
                await trio.sleep(0.1)
                print("flushed")

        async def send_signal():
            signal.raise_signal(signal.{first})
            await trio.sleep_forever()

        otp.run([Store, send_signal])
    """)
    assert run_application(DEFAULT_SIGHUP + MANUAL_SIGNAL_CLOCK + source) == (0, ["flushed"], "")


def test_duplicate_signal_after_a_fast_stop_does_not_interrupt_the_exit():
    source = textwrap.dedent("""
        import atexit

        def send_duplicate_during_sleep(seconds):
            signal_clock.now += 0.1
            signal.raise_signal(signal.SIGTERM)
            print("waited", seconds)

        async def send_signal():
            signal.raise_signal(signal.SIGTERM)
            await trio.sleep_forever()

        atexit.register(print, "atexit ran")
        signal_clock.sleep = send_duplicate_during_sleep
        otp.run(send_signal)
    """)
    assert run_application(MANUAL_SIGNAL_CLOCK + source) == (0, ["waited 0.5", "atexit ran"], "")


def test_group_signal_forwarded_by_a_wrapper_stops_in_order():
    """`timeout`, like `uv run`, is in the application's process group and forwards signals."""
    source = PRELUDE + MANUAL_SIGNAL_CLOCK
    source += "otp.run([make_spec('a', stop_seconds=0.2), print_ready])"
    command = [shutil.which("timeout"), "--foreground", 60, sys.executable, "-u", "-c", source]
    with Subprocess(*command, start_new_session=True) as wrapper:
        wrapper.wait_for_line("ready")
        os.killpg(wrapper.pid, signal.SIGTERM)
        assert wrapper.wait_for_exit() == (0, ["stopping a", "stopped a"], "")


def test_raising_log_filter_does_not_prevent_the_stop():
    result = stop_application("""
        import logging
        logging.getLogger("trio_otp").setLevel("INFO")
        logging.getLogger("trio_otp").addFilter(lambda record: record.missing_attribute)
        otp.run([make_spec("a"), print_ready])
    """)
    assert result[:2] == (0, ["stopping a", "stopped a"])
    assert "missing_attribute" in result.stderr


def test_forked_child_does_not_inherit_the_handlers():
    result = run_application("""
        import multiprocessing

        async def run_job():
            for _ in range(10):
                worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,))
                worker.start()
                worker.terminate()  # It can arrive before the child has run any Python code.
                worker.join()
                print(worker.exitcode)
            if (pid := os.fork()) == 0:
                print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
                os._exit(0)
            os.waitpid(pid, 0)
            print(signal.pthread_sigmask(signal.SIG_BLOCK, []))

        job = otp.child(run_job, restart="temporary", significant=True)
        otp.run([job], auto_shutdown="any_significant")
    """)
    assert result[:2] == (0, [f"{-signal.SIGTERM}"] * 10 + ["True", "set()"])
