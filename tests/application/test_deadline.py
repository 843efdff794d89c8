"""The shutdown deadline of `otp.run`, and the watchdog that enforces it."""

import contextlib
import signal

import pytest

from .scripts import start_application, stop_application


def test_deadline_covers_the_whole_tree():
    status, lines, log = stop_application("""
        blocked = make_spec("b", stop_seconds=math.inf, shutdown=math.inf)
        otp.run([make_spec("a"), blocked, print_ready], shutdown=0.2)
    """)
    assert status == 1
    assert "stopping a" not in lines
    assert "did not stop within shutdown=0.2 s" in log


SERVICE = """
@contextlib.asynccontextmanager
async def open_service(enter_seconds=0, exit_seconds=0):
    async def run_service():
        try:
            await trio.sleep_forever()
        finally:
            print("service ended")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_service)
        print("entering")
        await trio.sleep(enter_seconds)
        yield
        await trio.sleep(exit_seconds)
        print("exited")
        nursery.cancel_scope.cancel()
"""


@pytest.mark.parametrize(
    ("options", "trigger_line", "expected"),
    [
        (
            "within=[open_service()]",
            "ready",
            (0, ["stopping a", "stopped a", "exited", "service ended"]),
        ),
        ("within=[open_service(enter_seconds=math.inf)]", "entering", (0, ["service ended"])),
        (
            "within=[open_service(exit_seconds=math.inf)], shutdown=2",
            "ready",
            (1, ["stopping a", "stopped a", "service ended"]),
        ),
    ],
    ids=["outlives the tree", "signal while entering", "deadline while exiting"],
)
def test_within_context_manager_during_stop(options, trigger_line, expected):
    source = f"{SERVICE}\notp.run([make_spec('a'), print_ready], {options})"
    with start_application(source) as application:
        application.wait_for_line(trigger_line)
        application.send_signal()
        assert application.wait_for_exit()[:2] == expected


BLOCKING_PRELUDE = """
import atexit, concurrent.futures, threading

def block_forever():
    time.sleep(1000)

async def send_sigterm():
    signal.raise_signal(signal.SIGTERM)
    await trio.sleep_forever()

async def block_event_loop():
    signal.raise_signal(signal.SIGTERM)
    block_forever()

async def crash():
    raise ValueError

async def fail_start(task_status):
    await trio.sleep(0.2)
    raise ValueError

blocked_thread = otp.child(trio.to_thread.run_sync, block_forever, shutdown=0.1)
"""
BLOCKED_APPLICATIONS = {
    "blocked event loop": "otp.run(block_event_loop, shutdown=0.1)",
    "thread during a failed start": "otp.run([blocked_thread, fail_start], shutdown=0.5)",
    "executor at exit after a signal": """
concurrent.futures.ThreadPoolExecutor().submit(block_forever)
otp.run(send_sigterm, shutdown=1)""",
    "executor at exit after max_restarts": """
concurrent.futures.ThreadPoolExecutor().submit(block_forever)
otp.run(crash, max_restarts=0, shutdown=1)""",
    "thread at exit after a failed start": """
threading.Thread(target=block_forever).start()
otp.run(fail_start, shutdown=1)""",
    "atexit function": "atexit.register(block_forever); otp.run(send_sigterm, shutdown=1)",
    "blocked event loop after a fork": """
async def fork_and_block():
    signal.raise_signal(signal.SIGTERM)
    if os.fork() == 0:
        os._exit(0)
    block_forever()
otp.run(fork_and_block, shutdown=0.1)""",
}


def test_watchdog_ends_an_application_that_cannot_be_cancelled():
    # The applications run concurrently, because each takes the watchdog's 3 seconds.
    with contextlib.ExitStack() as stack:
        applications = {
            name: stack.enter_context(start_application(BLOCKING_PRELUDE + source))
            for name, source in BLOCKED_APPLICATIONS.items()
        }
        for name, application in applications.items():
            status, _, log = application.wait_for_exit()
            assert (status, "in block_forever" in log) == (1, True), name


def test_second_signal_arms_the_watchdog_when_shutdown_is_infinite():
    source = """
        def block_forever():
            print("ready")
            time.sleep(1000)
        otp.run(otp.child(trio.to_thread.run_sync, block_forever), shutdown=math.inf)
    """
    with start_application(source) as application:
        application.wait_for_line("ready")
        application.send_signal(signal.SIGTERM)
        application.send_signal(signal.SIGINT)
        status, _, log = application.wait_for_exit()
    assert status == 1
    assert "in block_forever" in log


def test_watchdog_spares_a_program_that_continues_after_run():
    result = stop_application("""
        import threading
        is_done = threading.Event()
        threading.Thread(target=is_done.wait).start()
        otp.run(print_ready, shutdown=2)
        time.sleep(5.5)
        is_done.set()
        print("continued")
    """)
    assert result == (0, ["continued"], "")


def test_child_forked_during_the_stop_does_not_inherit_the_watchdog():
    # With the inherited timer, cancelling it deadlocks, as the interpreter does at exit.
    result = stop_application("""
        import faulthandler

        class Forker(otp.GenServer):
            def terminate(self, reason):
                if (pid := os.fork()) == 0:
                    signal.alarm(10)
                    faulthandler.cancel_dump_traceback_later()
                    os._exit(7)
                print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

        otp.run([Forker, print_ready])
    """)
    assert result[:2] == (0, ["7"])
