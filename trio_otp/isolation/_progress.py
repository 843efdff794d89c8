"""What the child is doing, in memory that it shares with its parent.

The parent can read it while the child is in a busy loop, and after the child has died. Each
number is one aligned word, and only the child writes.
"""

from __future__ import annotations

import mmap
import os
import tempfile
from typing import Final

_SIZE: Final = 256
_KIND_OFFSET: Final = 56

# Indexes in `Progress.numbers`.
BEGUN_COUNT: Final = 0  # How many of the parent's messages may have begun. They begin in order.
LOOP_BUSY_SINCE: Final = 1  # `time.monotonic()` at the start of the loop's running handler, or 0.
HANDLED_COUNT: Final = 2  # The root's `dequeued_count`.
IS_SUSPENDED: Final = 3
IS_CLEANING_UP: Final = 4  # The `shutdown` time then applies, and `handler_timeout` does not.
PROBE_COUNT: Final = 5  # How many of the watchdog's probes the event loop has answered.
CONCURRENT_BUSY_SINCE: Final = 6  # Like `LOOP_BUSY_SINCE`, for the oldest concurrent handler.


def create_progress_file() -> int:
    """Return the descriptor of a file that has no name."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("trio_otp")  # A container may have no writable directory.
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _SIZE)
    return descriptor


class Progress:
    """It has no file, and only zeros, if `descriptor` is -1."""

    def __init__(self, descriptor: int = -1) -> None:
        self._memory = bytearray(_SIZE) if descriptor < 0 else mmap.mmap(descriptor, _SIZE)
        self.numbers = memoryview(self._memory)[:_KIND_OFFSET].cast("d")

    def get_busy_since(self) -> float:
        """Return the start time of the oldest running handler, or 0."""
        start_times = self.numbers[LOOP_BUSY_SINCE], self.numbers[CONCURRENT_BUSY_SINCE]
        return min(filter(None, start_times), default=0)

    def get_kind(self) -> str:
        """Return the kind of the last message that the root has dequeued."""
        return self._memory[_KIND_OFFSET:].partition(b"\0")[0].decode(errors="replace")

    def set_kind(self, kind: str) -> None:
        data = kind.encode(errors="replace")[: _SIZE - _KIND_OFFSET - 1] + b"\0"
        self._memory[_KIND_OFFSET : _KIND_OFFSET + len(data)] = data

    def detach(self) -> None:
        """Close the file, and keep a copy of its contents."""
        memory, self._memory = self._memory, bytearray(self._memory)
        self.numbers.release()
        self.numbers = memoryview(self._memory)[:_KIND_OFFSET].cast("d")
        if isinstance(memory, mmap.mmap):
            memory.close()
