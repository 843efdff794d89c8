"""Formats one process's details by reading its attributes, without sending it a message."""

from __future__ import annotations

import functools
import itertools
import linecache
from types import FrameType

import trio

from .._process.calls import Caller
from .._process.errors import OtpError
from .._process.process import Process, process_var
from .._server.loop import get_handler_name
from .._server.process import GenServerProcess
from .._server.state import get_fields
from .._snapshot import ProcessProxy
from .._supervisor.process import SupervisorProcess
from .._util.formatting import escape_control_chars, format_id, format_type_name, safe_repr
from ._protocol import ProcessDetails

_MAX_FIELDS = 30
_MAX_TASKS = 10
_MAX_FRAMES = 30
_MAX_SOURCE_LENGTH = 200
_FORMAT_STATUS_TIMEOUT = 1.0


async def inspect_process(process: Process, show_state: bool, number: int) -> ProcessDetails | None:
    """`number` is the pid number of `process`, or of one of its descendants if it is a proxy."""
    if isinstance(process, ProcessProxy):
        about = f"isolated: runs in another OS process, under {process.path}"
        function = functools.partial(inspect_process, show_state=show_state, number=number)
        try:
            copied: ProcessDetails | None = await process.inspect(number, function)
        except OtpError:
            return ProcessDetails(about=[about], stack=["its OS process does not reply"], state=[])
        if copied is not None:
            copied["about"].append(about)
        return copied
    details = ProcessDetails(about=_format_summary(process), stack=_format_stack(process), state=[])
    if isinstance(process, GenServerProcess) and process.state is not None:
        if show_state:
            details["state"] = await _format_state_values(process)
        else:
            details["state"] = _format_state_types(process)
    return details


def _format_summary(process: Process) -> list[str]:
    spec = process.spec
    lines = [f"{spec.restart} {spec.type}, shutdown {spec.shutdown}"]
    if isinstance(process, SupervisorProcess):
        strategy = process.flags.strategy if process.is_static else "dynamic"
        restart_limit = f"{process.flags.max_restarts} restarts in {process.flags.max_seconds} s"
        lines.append(f"{strategy}, {len(process.children):,} children, at most {restart_limit}")
    else:
        lines.append(
            f"runs {escape_control_chars(str(spec.target.__module__))}.{format_id(spec.target)}"
        )
    if process.name is not None:
        lines.append(f"named {format_id(process.name)}")
    if isinstance(process, GenServerProcess) and process.current_envelope is not None:
        kind = process.current_envelope[0]
        lines.append(f"handling {format_id(get_handler_name(kind))}")
    if isinstance(call := process.waiting_on, Caller) and call._blocked_by is not None:
        lines.append(f"calling {call._blocked_by.path}")
    return lines


def _format_state_types(process: GenServerProcess) -> list[str]:
    fields = itertools.islice(get_fields(process.state).items(), _MAX_FIELDS)
    return [f"{format_id(name)}: {format_type_name(value)}" for name, value in fields]


async def _format_state_values(process: GenServerProcess) -> list[str]:
    # Not `sys.get_status`: a busy server would not reply, and its idle timeout would be reset.
    with trio.move_on_after(_FORMAT_STATUS_TIMEOUT):
        state = await process.describe_state()
        if not isinstance(state, dict):
            return [safe_repr(state)]
        fields = itertools.islice(state.items(), _MAX_FIELDS)
        return [f"{format_id(name)} = {safe_repr(value)}" for name, value in fields]
    return [f"<format_status timed out after {_FORMAT_STATUS_TIMEOUT:g} s>"]


def _format_stack(process: Process) -> list[str]:
    tasks = process.get_tasks()[:_MAX_TASKS]
    lines = []
    for task in tasks:
        frames = [entry for entry in task.iter_await_frames() if not _is_library_frame(entry[0])]
        if frames and task is not process.task:
            lines.append(f"task {format_id(task.name)}")
        for frame, line_number in frames[-_MAX_FRAMES:]:
            code = frame.f_code
            lines.append(f"{code.co_qualname}  {frame.f_globals.get('__name__')}:{line_number}")
            if source := linecache.getline(code.co_filename, line_number).strip():
                lines.append(f"    {source[:_MAX_SOURCE_LENGTH]}")
        if isinstance(process, SupervisorProcess):
            break
        for nursery in task.child_nurseries:
            # The nursery of a supervisor or mailbox also holds other processes' tasks.
            subtasks = (
                subtask
                for subtask in nursery.child_tasks
                if subtask.context.get(process_var) is process
            )
            tasks += itertools.islice(subtasks, _MAX_TASKS - len(tasks))
    is_idle = process.reader is not None or process.is_hibernating
    placeholder = "waiting for a message" if is_idle else "in library code"
    return [escape_control_chars(line) for line in lines] or [placeholder]


def _is_library_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("trio", "trio_otp")
