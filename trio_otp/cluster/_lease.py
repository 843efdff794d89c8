"""The local view of an incarnation's lease, which fences the owners of global names."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from math import inf
from typing import Final

# A lease expires in the broker while this machine is suspended, so the clock must count that time.
if sys.platform == "linux":
    read_lease_clock = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
elif sys.platform == "darwin":
    read_lease_clock = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
else:
    read_lease_clock = time.monotonic

_LEASE_SAFETY_FACTOR: Final = 0.8  # The remainder allows for clocks that run at different rates.


class Lease:
    def __init__(self, duration: float, on_expired: Callable[[str], None]) -> None:
        self.duration = duration
        self._on_expired = on_expired
        self._deadline = inf

    @property
    def remaining_seconds(self) -> float:
        return max(0, self._deadline - read_lease_clock())

    def extend(self, requested_at: float) -> None:
        """Record a renewal that was sent at `requested_at`, on the lease clock."""
        self._deadline = requested_at + _LEASE_SAFETY_FACTOR * self.duration

    def check(self) -> None:
        """Call `on_expired` if the broker may be about to grant this node's names to another."""
        if read_lease_clock() >= self._deadline:
            self._on_expired(f"its lease (lease={self.duration:g} s) was not renewed in time")
