"""Runs one benchmark in its own OS process, once for each line on standard input.

Separate processes keep one library's heap from affecting another's garbage collection. A process
is reused for all rounds, so that rounds after the first run warm.
"""

import contextlib
import gc
import importlib
import json
import logging
import subprocess
import sys
from functools import partial
from pathlib import Path

from .measurement import Stopwatch
from .workloads import WORKLOADS


class BenchmarkFailed(Exception):
    """The worker process exited without a result. Its traceback is on standard error."""


@contextlib.contextmanager
def open_worker(python, *arguments, stderr=None):
    """Start a worker on the interpreter `python`, and yield a function that runs one round."""
    with subprocess.Popen(
        [python, "-m", "benchmarks.worker", *arguments],
        # In the project root, the checkout would shadow the trio_otp that `python` has installed.
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        bufsize=0,
    ) as process:

        def run_round():
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(b"\n")
            if line := process.stdout.readline():
                return json.loads(line)
            raise BenchmarkFailed(f"{' '.join(arguments)} exited with status {process.wait()}")

        yield run_round


def run_workload(library, row):
    """Return bytes per server, or operations per CPU second."""
    adapter = importlib.import_module(f"{__package__}.adapters.with_{library}")
    workload = WORKLOADS[row]
    options = workload.otp_options if library == "trio_otp" else {}
    function = partial(workload.function, adapter, **options)
    if workload.measures_memory:
        return adapter.run(function)
    stopwatch = Stopwatch()
    return adapter.run(partial(function, stopwatch)) / stopwatch.seconds


def run_benchmark(suite, *arguments):
    if suite == "peers":
        return run_workload(*arguments)
    # Imported here, so that a peer's process never loads trio_otp.
    return importlib.import_module(f"{__package__}.{suite}").run_benchmark(*arguments)


if __name__ == "__main__":
    logging.disable()  # For all libraries: the crashes are intentional.
    for _ in sys.stdin:
        gc.collect()
        print(json.dumps(run_benchmark(*sys.argv[1:])), flush=True)
