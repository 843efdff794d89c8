"""The handlers of system messages, which run in the server or supervisor that receives them."""

from __future__ import annotations

import contextvars
import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Final, Literal

from trio.lowlevel import enable_ki_protection

from .._process.context_managers import get_task_owner
from .._process.endpoint import BARRIER, STOP, Pid
from .._process.function_process import run_user_code
from .._process.group import group_var
from .._process.process import Process, process_var
from .._process.spec import Behaviour
from .._util.formatting import format_id, safe_repr
from .actions import Downgrade, NoReply, Stop
from .debugger import Statistics
from .loop import ACTION, DispatchTable, LoopProcess
from .state import Savepoint, get_fields, replace_instance_state


@dataclass(frozen=True, slots=True)
class Status:
    """The result of `sys.get_status`.

    Attributes:
        pid: The process.
        cls: The class whose code it runs.
        status: `"running"` or `"suspended"`.
        parent: Its supervisor, or the process that called `start_link`.
        ancestors: The parent, its parent and so on, as far as they are alive.
        context: Its context variables by name, the equivalent of the process dictionary.
        debug: Which of `"trace"`, `"log"`, `"log_to_file"` and `"statistics"` are on.
        log: The events that `sys.log` has kept.
        state: The result of `format_status("normal")`, or else the instance's fields by name.
    """

    pid: Pid
    cls: type
    status: Literal["running", "suspended"]
    parent: Pid | None
    ancestors: tuple[Pid, ...]
    context: dict[str, object]
    debug: tuple[str, ...]
    log: tuple[str, ...]
    state: object


def _handle_stop(process: LoopProcess, reason: object) -> NoReply:
    return NoReply(then=Stop(reason))


def _apply_action(process: LoopProcess, action: object) -> None:
    process.apply_action(action, "a concurrent handler")


def _set_suspended(process: LoopProcess, is_suspended: bool) -> None:
    process.get_loop_state().is_suspended = bool(is_suspended)
    process.update_slow_path()


def _get_state(process: LoopProcess) -> object:
    # A copy, because the server handles its next message before the caller resumes. But a copy's
    # `__del__` would close resources that the server still uses.
    state = process.state
    return state if hasattr(state, "__del__") else copy.copy(state)


async def _replace_state(process: LoopProcess, replace: Callable[[object], object]) -> object:
    async def apply_change() -> None:
        state = process.state
        new_state = await run_user_code(replace, (state,), {})
        if new_state is not None and new_state is not state:
            if not isinstance(new_state, type(state)):
                raise TypeError(
                    f"replace_state's function must change the {format_id(type(state))} in place "
                    f"or return another, not a {format_id(type(new_state))}"
                )
            replace_instance_state(state, type(new_state), get_fields(new_state))

    await _run_with_rollback(process, apply_change, is_code_change=False)
    return _get_state(process)


async def _change_code(
    process: LoopProcess, cls: object, extra: object, downgrade: bool, must_be_suspended: bool
) -> NoReply | None:
    envelope = process.current_envelope
    if envelope is None or (caller := envelope[2]) is None or not caller.waiting:
        return None  # The caller has timed out or was cancelled, so the change is skipped.
    process.remove_caller(caller)
    if must_be_suspended and not process.loop_state.is_suspended:
        raise RuntimeError(f"{process.path} must be suspended before its code is changed")
    state = process.state
    old_class = type(state)
    new_class = old_class if cls is None else cls
    if not (isinstance(new_class, type) and issubclass(new_class, Behaviour)):
        raise TypeError(
            f"the new code must be a GenServer or Supervisor class, not {safe_repr(new_class)}"
        )
    if getattr(new_class, "_otp_process", None) is not old_class._otp_process:
        raise TypeError(
            f"a {format_id(old_class)} cannot become a {format_id(new_class)}, "
            "which is another kind of process"
        )
    if blocking_tasks := await process.find_tasks_bound_to_class(new_class):
        if process.loop_state.pending_code_change is not None:
            raise RuntimeError(f"{process.path} has another code change in progress")
        process.get_loop_state().pending_code_change = (envelope, blocking_tasks)
        process.update_slow_path()
        return NoReply()

    async def apply_change() -> None:
        if downgrade:
            await run_user_code(state.code_change, (Downgrade(_get_version(new_class)), extra), {})
        replace_instance_state(state, new_class, get_fields(state))
        if not downgrade:
            await run_user_code(state.code_change, (_get_version(old_class), extra), {})

    await _run_with_rollback(process, apply_change, is_code_change=True)
    process.owner.on_code_changed(new_class)
    return None


def _get_version(cls: type) -> object:
    return getattr(cls, "version", None)


async def _run_with_rollback(
    process: LoopProcess, apply_change: Callable[[], Awaitable[None]], is_code_change: bool
) -> None:
    savepoint = Savepoint(process.state)
    try:
        await apply_change()
        await process.reload_options(is_code_change)
    except Exception:
        savepoint.restore()
        raise


async def _get_status(process: LoopProcess) -> Status:
    ancestors: list[Pid] = []
    parent = process.parent
    while parent is not None:
        ancestors.append(parent)
        parent = parent._endpoint.parent if isinstance(parent._endpoint, Process) else None
    debugger = process.loop_state.debugger
    return Status(
        pid=process.pid,
        cls=type(process.state),
        status="suspended" if process.loop_state.is_suspended else "running",
        parent=process.parent,
        ancestors=tuple(ancestors),
        context={
            variable.name: value
            for variable, value in contextvars.copy_context().items()
            if variable not in (process_var, group_var)
        },
        debug=() if debugger is None else debugger.enabled_options,
        log=tuple((debugger and debugger.log) or ()),
        state=await process.describe_state(),
    )


def _set_log_file(process: LoopProcess, path: str | None) -> None:
    # It is not a `$debug` option, so that a node can reject it from other nodes.
    try:
        process.get_debugger().set_log_file(path)
    finally:
        _release_unused_debugger(process)


def _handle_debug_request(
    process: LoopProcess, option: str, value: int
) -> tuple[str, ...] | Statistics | None:
    debugger = process.get_debugger()
    try:
        match option:
            case "trace":
                debugger.is_tracing = bool(value)
            case "log":
                debugger.set_log_length(value)
            case "statistics":
                debugger.set_statistics(bool(value))
            case "get_log":
                return tuple(debugger.log or ())
            case "get_statistics":
                return debugger.get_statistics()
            case "off":
                debugger.set_log_file(None)
                process.loop_state.debugger = None
        return None
    finally:
        _release_unused_debugger(process)


def _release_unused_debugger(process: LoopProcess) -> None:
    debugger = process.loop_state.debugger
    if debugger is not None and not debugger.enabled_options:
        process.loop_state.debugger = None


def _bind_current_process(operation: Callable[..., object]) -> Callable[..., object]:
    """The loop passes a handler the user's instance, and these handlers need the process."""
    enable_ki_protection(operation)
    return lambda receiver, *args: operation(get_task_owner(process_var.get()), *args)


SYSTEM_TABLE: Final[DispatchTable] = {
    STOP: _bind_current_process(_handle_stop),
    BARRIER: lambda receiver: None,
    ACTION: _bind_current_process(_apply_action),
    "$suspend": _bind_current_process(_set_suspended),
    "$get_state": _bind_current_process(_get_state),
    "$replace_state": _bind_current_process(_replace_state),
    "$change_code": _bind_current_process(_change_code),
    "$get_status": _bind_current_process(_get_status),
    "$log_to_file": _bind_current_process(_set_log_file),
    "$debug": _bind_current_process(_handle_debug_request),
}
