"""Starting processes that have no supervisor."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVarTuple, Unpack

from trio.lowlevel import checkpoint_if_cancelled, current_task, enable_ki_protection, in_trio_task

from .._util.formatting import format_id
from .._util.oneshot import OneShot
from .addresses import Via, resolve_address
from .endpoint import Pid
from .function_process import create_process
from .group import require_group
from .hosts import require_host
from .options import PROCESS_VALIDATORS, ProcessOptions
from .process import NULL_OWNER, Process, ProcessOwner, current_process, require_process
from .reasons import UNSET
from .spec import ChildSpec, build_spec
from .startup import make_start_error
from .states import EXITED

Args = TypeVarTuple("Args")


class StartWaiter(ProcessOwner):
    """Waits for a process to start, and links it to `parent` only if it does."""

    __slots__ = ("_done", "_error", "_parent", "_waiter")

    def __init__(self, parent: Process | None = None) -> None:
        self._done = OneShot()
        self._error: Exception | None = None
        self._parent = parent
        self._waiter: Process | None = None

    def on_started(self, process: Process, value: object) -> None:
        if self._parent is not None:
            _link_to_parent(self._parent, process)
        self._set_result(None)

    def on_exited(self, process: Process, reason: object) -> None:
        if not self._done.is_done:
            self._set_result(make_start_error(process, reason))

    def _set_result(self, error: Exception | None) -> None:
        # Now, not when the waiter resumes: the new process may call the waiter in this step.
        self._remove_wait_edge()
        self._parent, self._error = None, error
        self._done.set_result()

    def _remove_wait_edge(self) -> None:
        if self._waiter is not None:
            self._waiter.waiting_on = None
            self._waiter = None

    async def wait(self, process: Process) -> None:
        waiter = current_process()
        if waiter is not None and waiter.task is current_task() and not self._done.is_done:
            self._waiter = waiter
            waiter.waiting_on = (process,)
        try:
            await self._done.wait()
            if self._error is not None:
                raise self._error
        finally:
            self._error = None
            self._remove_wait_edge()


def _link_to_parent(parent: Process, process: Process) -> None:
    if parent.status is EXITED:
        process.shut_down()
    else:
        parent.link(process.pid)
        process.link(parent.pid)


def _start_unsupervised(
    spec: ChildSpec[object], operation: str, parent: Process | None, owner: ProcessOwner
) -> tuple[Process, Pid]:
    group = require_group(operation)
    process = create_process(spec, group)
    pid = process.pid
    process.owner = owner
    process.parent = None if parent is None else parent.pid
    group.start_unsupervised(process)
    return process, pid


@enable_ki_protection
async def start_process(spec: ChildSpec[object], operation: str, linked: bool) -> Pid:
    """Start a process and wait until it has started. Cancelling the wait stops the process."""
    if not in_trio_task():
        return await require_host().run_trio(start_process, spec, operation, linked)
    require_group(operation)
    parent = require_process(operation) if linked else None
    await checkpoint_if_cancelled()
    if isinstance(spec.name, str | Via):
        # In Elixir, a holder that has received a fatal signal would have exited already.
        holder = resolve_address(spec.name)
        is_exiting = isinstance(holder, Process) and holder.exit_reason is not UNSET
        if is_exiting and holder is not current_process() and (holder_pid := holder.whereis()):
            await holder_pid.wait()
    start_waiter = StartWaiter(parent)
    process, pid = _start_unsupervised(spec, operation, parent, start_waiter)
    try:
        await start_waiter.wait(process)
    except BaseException:
        process.owner = NULL_OWNER
        if process.status is not EXITED:
            process.shut_down()
        raise
    return pid


@enable_ki_protection
def _spawn_function(
    function: object, args: tuple[object, ...], options: Mapping[str, object], linked: bool
) -> Pid:
    operation = "spawn_link" if linked else "spawn"
    spec = build_spec(function, args, options, PROCESS_VALIDATORS)
    if isinstance(spec.target, type):
        raise TypeError(
            f"{operation} takes a function: use `await otp.start({format_id(spec.target)})`"
        )
    require_group(operation)
    parent = require_process(operation) if linked else None
    process, pid = _start_unsupervised(spec, operation, parent, NULL_OWNER)
    if isinstance(name_error := pid._endpoint.recorded_reason, BaseException):
        raise name_error
    if parent is not None:
        _link_to_parent(parent, process)
    process.mark_started()
    return pid


def spawn(
    function: Callable[[*Args], Awaitable[object]], *args: *Args, **options: Unpack[ProcessOptions]
) -> Pid:
    """Run an async function as a process with no supervisor and no link.

    It outlives the task that started it, but is stopped with the nearest enclosing supervisor or
    block. A crash is logged and affects no other process.
    """
    return _spawn_function(function, args, options, linked=False)


def spawn_link(
    function: Callable[[*Args], Awaitable[object]], *args: *Args, **options: Unpack[ProcessOptions]
) -> Pid:
    """Like `spawn`, and atomically link the new process to the current one."""
    return _spawn_function(function, args, options, linked=True)
