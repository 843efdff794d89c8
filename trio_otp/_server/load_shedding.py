"""Skipping the calls of a `cancel_with_caller` handler that would time out before the reply.

Under sustained overload, skipping only the expired calls is not enough: the oldest remaining call
is always about to expire, so each reply is late and no call succeeds. So from the first expired
call until the mailbox is empty, a call is also rejected if its remaining timeout is shorter than
the handler's last duration.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from inspect import isawaitable
from typing import cast

from trio.lowlevel import disable_ki_protection

from .._process.calls import Caller
from .._process.context_managers import get_task_owner
from .._process.endpoint import Envelope
from .._process.errors import CallTimeout
from .._process.process import process_var
from .actions import NoReply
from .loop import LoopProcess


def wrap_with_load_shedding(function: Callable[..., object]) -> Callable[..., Awaitable[object]]:
    @disable_ki_protection
    async def run_unless_late(state: object, *args: object) -> object:
        process = cast("LoopProcess", get_task_owner(process_var.get()))
        envelope = process.current_envelope
        assert envelope is not None
        kind, _, caller = envelope
        if isinstance(caller, Caller) and skip_if_late(process, envelope, caller):
            return NoReply()
        start_time = process.timers.now()
        result = function(state, *args)
        if isawaitable(result):
            result = await result
        if (durations := process.loop_state.handler_durations) is not None:
            durations[kind] = process.timers.now() - start_time
        return result

    return run_unless_late


def skip_if_late(process: LoopProcess, envelope: Envelope, caller: Caller) -> bool:
    """Drop a call that has expired or would expire in its handler, and return whether it did."""
    kind, _, _ = envelope
    durations = process.loop_state.handler_durations
    if not caller.waiting:
        process.get_loop_state().handler_durations = durations or {}
    elif durations is None:
        return False
    elif not process.queue_length:
        process.loop_state.handler_durations = None
        return False
    elif process.timers.get_deadline(caller) - process.timers.now() >= durations.get(kind, 0):
        return False
    error = CallTimeout(
        f"call to {process.path} ({process.format_operation(kind)}) was not run: the server is "
        "overloaded, and the handler would not finish within the call's timeout"
    )
    error.begun = False
    process.runtime.reporter.drop_message(process, envelope, "caller_left", error)
    process.restore_timeout(kind)
    return True
