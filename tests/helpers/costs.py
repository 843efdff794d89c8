"""Measures cost in executed lines, which is deterministic where time is not."""

import sys
from pathlib import Path

import trio_otp

PACKAGE_DIRECTORY = str(Path(trio_otp.__file__).parent)


class LineCounter:
    """Counts the lines of the package that any task executes inside the `with` block.

    Work inside a single C call, such as copying a list, counts as one line.
    """

    line_count = 0

    def __enter__(self):
        self._previous_trace = sys.gettrace()
        sys.settrace(self._trace)
        return self

    def __exit__(self, *exception_info):
        sys.settrace(self._previous_trace)

    def _trace(self, frame, event, arg):
        if not frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
            return None
        self.line_count += event == "line"
        return self._trace
