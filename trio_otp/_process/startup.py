"""The start of a process in a task: what precedes its own code, its timers and its errors."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import Final

import trio

from .._util.formatting import format_tasks
from .._util.timer_queue import TimerCallback
from .addresses import Global, claim_global_name
from .deadlock import break_cycle
from .errors import AlreadyStarted, StartFailed
from .events import SlowStart
from .process import Process
from .reasons import IGNORE, UNSET

_SLOW_START_SECONDS: Final = 5.0


def start_in_task(process: Process, may_block: bool) -> None:
    """Spawn the first task. `may_block` is false if its own code starts in one step."""
    start_state = process.start_state
    if (start_state and start_state.previous_linked_children) or type(process.name) is Global:
        process.get_start_state().prepare = partial(_prepare_start, process)
        may_block = True
    if may_block:
        _schedule_start_timer(process, 0)
    process.spawn_task()


async def _prepare_start(process: Process) -> None:
    # The previous instance's linked children may hold a name or a port that this one needs.
    for pid in process.start_state.previous_linked_children if process.start_state else ():
        if isinstance(other := pid._endpoint, Process) and other.is_stopping:
            other.start_shutdown_timer()
            process.waiting_on = (other,)
            break_cycle(process, other)
            try:
                await pid.wait()
            finally:
                process.waiting_on = None
    if type(process.name) is Global:
        await claim_global_name(process.runtime, process.name, process.pid)


def _schedule_start_timer(process: Process, elapsed: float) -> None:
    limit = process.spec.start_timeout
    if elapsed < _SLOW_START_SECONDS < limit:
        limit, callback = _SLOW_START_SECONDS, _on_slow_start
    else:
        callback = _on_start_timeout
    if limit != inf:
        timer = process.get_start_state().timer = TimerCallback(partial(callback, process))
        process.timers.schedule(timer, process.timers.now() + limit - elapsed)


def _on_slow_start(process: Process) -> None:
    _schedule_start_timer(process, _SLOW_START_SECONDS)
    if not process.is_start_delegated():
        stack = format_tasks(process.get_tasks())
        process.runtime.reporter.publish(
            SlowStart(process.pid, process.path, stack, _SLOW_START_SECONDS)
        )


def _on_start_timeout(process: Process) -> None:
    limit = process.spec.start_timeout
    process.get_start_state().result = trio.TooSlowError(
        f"{process.path} did not finish starting within start_timeout={limit} s"
    )
    process.kill()


def make_start_error(process: Process, reason: object) -> Exception | None:
    """Return the error for a process that exited while starting, or `None` for `IGNORE`."""
    result = UNSET if process.start_state is None else process.start_state.result
    if result is IGNORE:
        return None
    if isinstance(reason, AlreadyStarted) and reason.name is process.spec.name:
        return reason
    return StartFailed(process.path, process.spec.id, reason if result is UNSET else result)
