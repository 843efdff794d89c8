"""The observer's cost: `python -m tests.benchmarks.observer [PROCESSES] [SECONDS]`."""

import contextlib
import os
import pty
import select
import statistics
import subprocess
import sys
import tempfile
import time

import trio

import trio_otp as otp
from trio_otp.observer import open_observer

COMMAND = [sys.executable, "-m", "trio_otp"]


class IdleServer(otp.GenServer):
    pass


class StepTimer(trio.abc.Instrument):
    """Records the CPU time of each task step, for which it blocks the event loop."""

    def __init__(self):
        self.durations = []

    def before_task_step(self, task):
        self.start_time = time.thread_time()

    def after_task_step(self, task):
        with contextlib.suppress(AttributeError):  # the step that added this instrument
            self.durations.append(time.thread_time() - self.start_time)


def measure_top(path, seconds):
    master_descriptor, slave_descriptor = pty.openpty()

    def measure_time_until(text, key=b""):
        start_time, output = time.perf_counter(), b""
        os.write(master_descriptor, key)
        while text not in output:
            timeout = max(0, start_time + 20 - time.perf_counter())
            assert select.select([master_descriptor], [], [], timeout)[0], (
                f"top never showed {text}"
            )
            output += os.read(master_descriptor, 65536)
        return time.perf_counter() - start_time

    streams = {"stdin": slave_descriptor, "stdout": slave_descriptor, "stderr": slave_descriptor}
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "140", "LINES": "40"}
    with subprocess.Popen([*COMMAND, "top", path], env=environment, **streams) as top:
        try:
            print(f"top, first screen: {measure_time_until(b'MAILBOX'):.2f} s")
            sort_durations = []
            end_time = time.perf_counter() + seconds
            while not sort_durations or time.perf_counter() < end_time:
                for order in (b"rate", b"mailbox", b"restarts", b"tree"):
                    sort_durations.append(measure_time_until(b"order: " + order, b"s"))
                    time.sleep(0.2)
            median = statistics.median(sort_durations)
            print(
                f"top, key to new order: {median:.3f} s median, {max(sort_durations):.3f} s at most"
            )
        finally:
            top.kill()


async def main(process_count=50_000, seconds=15):
    with tempfile.TemporaryDirectory() as directory:
        async with (
            open_observer(f"{directory}/s") as path,
            otp.open_dynamic_supervisor() as supervisor,
        ):
            for number in range(process_count):
                await supervisor.start_child(otp.child(IdleServer, id=f"idle-{number}"))
            durations = []
            for _ in range(5):
                start_time = time.thread_time()
                otp.snapshot()
                durations.append(time.thread_time() - start_time)
            print(f"snapshot: {statistics.median(durations):.3f} s, {max(durations):.3f} s at most")

            start_time = time.perf_counter()
            await trio.run_process([*COMMAND, "tree", path], stdout=subprocess.DEVNULL)
            print(f"tree: {time.perf_counter() - start_time:.2f} s")
            await trio.sleep(process_count / 20_000)  # Wait for the observer's rate limiter.

            trio.lowlevel.add_instrument(step_timer := StepTimer())
            start_time, start_cpu_time = time.perf_counter(), time.thread_time()
            await trio.to_thread.run_sync(measure_top, path, seconds)
            cpu_fraction = (time.thread_time() - start_cpu_time) / (
                time.perf_counter() - start_time
            )
            trio.lowlevel.remove_instrument(step_timer)
            median, maximum = statistics.median(step_timer.durations), max(step_timer.durations)
            print(
                f"application, pause: {median * 1e3:.2f} ms median, {maximum * 1e3:.1f} ms at most"
            )
            print(f"application, share of a core: {cpu_fraction:.1%}")


if __name__ == "__main__":
    trio.run(main, *map(int, sys.argv[1:]))
