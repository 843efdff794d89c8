"""Waits until no task can make progress."""

from __future__ import annotations

import trio
import trio.testing

# A task that loops on checkpoints never blocks and keeps a virtual clock from advancing, so the
# wait is bounded by task steps, not by time.
_MAX_STEPS = 20_000


class _StepLimit(trio.abc.Instrument):
    def __init__(self, scope: trio.CancelScope) -> None:
        self._scope = scope
        self._step_count = 0

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self._step_count += 1
        if self._step_count == _MAX_STEPS:
            self._scope.cancel()


async def wait_until_idle() -> None:
    """Wait until every other task is blocked. The clock does not jump meanwhile."""
    with trio.CancelScope() as scope:
        limit = _StepLimit(scope)
        trio.lowlevel.add_instrument(limit)
        try:
            await trio.testing.wait_all_tasks_blocked()
        finally:
            trio.lowlevel.remove_instrument(limit)
