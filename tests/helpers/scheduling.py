"""Deterministic scheduling on the virtual clock."""

import contextlib
from unittest import mock

import trio
import trio.testing


@contextlib.contextmanager
def seed_scheduler(seed):
    # trio has no public switch for this. These are the two that its Hypothesis plugin sets.
    with mock.patch.object(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True):
        trio._core._run._r.seed(seed)
        yield


def run_seeded(function, seed, *args, instruments=()):
    """Run `function(*args)` on the virtual clock, with the task order determined by `seed`."""
    with seed_scheduler(seed):
        clock = trio.testing.MockClock(autojump_threshold=0)
        return trio.run(function, *args, clock=clock, instruments=instruments)
