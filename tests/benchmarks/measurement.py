"""Timing, memory readings and result checks, shared by all benchmarks."""

import gc
import resource
from pathlib import Path
from time import process_time


class Stopwatch:
    """Measures CPU time, which other programs on the machine disturb less than elapsed time."""

    seconds = None

    def start(self):
        self._start_time = process_time()

    def stop(self):
        self.seconds = process_time() - self._start_time

    def __enter__(self):
        self.start()

    def __exit__(self, *exc_info):
        self.stop()


def check_result(actual, expected):
    if actual != expected:
        raise AssertionError(f"expected {expected!r}, got {actual!r}")


def read_resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def print_table_header(titles):
    print_table_row(titles)
    print_table_row(["---", *["---:"] * (len(titles) - 1)])


def print_table_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)
