"""Formatting users' values for a log or a terminal: printable, bounded and never raising."""

from __future__ import annotations

import reprlib
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

from trio.lowlevel import Task

_MAX_TEXT_LENGTH = 300
_MAX_TASKS = 10
_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = _MAX_TEXT_LENGTH
_repr.maxlist = _repr.maxtuple = _repr.maxdict = _repr.maxset = 20
_repr.maxlevel = 3


def escape_control_chars(text: str) -> str:
    """Replace newlines, terminal escape codes and other unprintable characters by escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _format_safely(formatter: Callable[[object], str], value: object) -> str:
    try:
        text = formatter(value)
        text = text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "..."
        return escape_control_chars(text)
    except KeyboardInterrupt:
        raise
    except BaseException:
        return f"<unprintable {format_type_name(value)}>"


def safe_repr(value: object) -> str:
    """Return the `repr` of `value`, or the type and message of an exception, on one line."""
    if isinstance(value, BaseException):
        name, message = format_type_name(value), _format_safely(str, value)
        return f"{name}: {message}" if message else name
    return _format_safely(_repr.repr, value)


def format_id(value: object) -> str:
    """Format a name or a child id as it appears in a path."""
    if isinstance(value, str):
        return _format_safely(str, value)
    if callable(value):
        return _format_safely(
            lambda target: getattr(target, "__name__", type(target).__name__), value
        )
    return safe_repr(value)


def format_type_name(value: object) -> str:
    """Return the type name of `value`, for reports that must not contain the value."""
    return escape_control_chars(type(value).__name__)


def _is_internal_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("trio_otp.")


def _indent_lines(lines: Iterable[str]) -> str:
    # The indentation prevents any line from being parsed as a log record.
    return "\n".join(f"  {escape_control_chars(line)}" for line in lines)


def format_error(error: BaseException) -> str:
    """Format the traceback of `error`, without the leading frames of this package."""
    frames = error.__traceback__
    while frames and frames.tb_next and _is_internal_frame(frames.tb_frame):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return _indent_lines(text.rstrip("\n").split("\n"))


def format_tasks(tasks: Iterable[Task]) -> str:
    """Format the stacks of `tasks` and of their child tasks, since any of them may be blocked."""
    selected_tasks = list(tasks)[:_MAX_TASKS]
    lines = []
    for task in selected_tasks:
        lines.append(f"task {task.name}:")
        stack = traceback.StackSummary.extract(task.iter_await_frames())
        lines += "".join(stack.format()).splitlines()
        for nursery in task.child_nurseries:
            selected_tasks += list(nursery.child_tasks)[: _MAX_TASKS - len(selected_tasks)]
    return _indent_lines(lines)
