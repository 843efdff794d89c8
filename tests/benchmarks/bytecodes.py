"""Count the bytecodes per operation in each layer: `python -m tests.benchmarks.bytecodes ROW...`.

Unlike a time, the count is almost the same in every run. It requires Python 3.12 or later.
"""

import argparse
import collections
import logging
import sys
from functools import partial
from pathlib import Path

import trio

import trio_otp

from .adapters import with_trio_otp
from .measurement import Stopwatch
from .workloads import WORKLOADS

TOOL_ID = sys.monitoring.PROFILER_ID
INSTRUCTION = sys.monitoring.events.INSTRUCTION


class BytecodeCounter(Stopwatch):
    def __init__(self):
        self.counts_by_file = collections.Counter()

    def start(self):
        sys.monitoring.register_callback(TOOL_ID, INSTRUCTION, self._record_instruction)
        sys.monitoring.set_events(TOOL_ID, INSTRUCTION)

    def stop(self):
        sys.monitoring.set_events(TOOL_ID, 0)

    def _record_instruction(self, code, offset):
        self.counts_by_file[code.co_filename] += 1


def get_layer_name(file_name):
    path = Path(file_name)
    if path.is_relative_to(trio_otp.__path__[0]):
        return path.relative_to(trio_otp.__path__[0]).parts[0]
    return "benchmark" if path.is_relative_to(Path(__file__).parent) else "trio and stdlib"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    timed_rows = [row for row, workload in WORKLOADS.items() if not workload.measures_memory]
    parser.add_argument("rows", nargs="+", choices=timed_rows)
    logging.disable()
    sys.monitoring.use_tool_id(TOOL_ID, __name__)
    for row in parser.parse_args().rows:
        counter, layers = BytecodeCounter(), collections.Counter()
        workload = WORKLOADS[row]
        operation_count = trio.run(
            partial(workload.function, with_trio_otp, counter, **workload.otp_options)
        )
        for file_name, count in counter.counts_by_file.items():
            layers[get_layer_name(file_name)] += count / operation_count
        counts = ", ".join(f"{layer} {count:,.0f}" for layer, count in layers.most_common())
        print(f"{workload.title}: {layers.total():,.0f} ({counts})")


if __name__ == "__main__":
    main()
