"""Inspecting, debugging and upgrading running servers and supervisors: Erlang's `sys`.

Each request is queued in the mailbox, even in a full one, and is handled by a suspended
process too. Each raises what `call` raises, and takes a `timeout` in seconds.
"""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any, TypeVar, cast, overload

from ._process.addresses import Address, make_route, resolve_address
from ._process.calls import request
from ._process.errors import NoProcess, ProcessExited
from ._process.spec import Behaviour
from ._server.actions import Downgrade
from ._server.debugger import DEFAULT_LOG_LENGTH, Statistics
from ._server.loop import LoopProcess
from ._server.ref import Ref
from ._server.system_messages import Status
from ._snapshot import ProcessProxy
from ._supervisor.process import SupervisorProcess
from ._supervisor.upgrades import find_reloaded
from ._util.validation import make_int_validator

__all__ = [
    "Downgrade",
    "Statistics",
    "Status",
    "change_code",
    "get_log",
    "get_state",
    "get_statistics",
    "get_status",
    "log",
    "log_to_file",
    "no_debug",
    "replace_state",
    "resume",
    "statistics",
    "suspend",
    "trace",
    "upgrade",
]

S = TypeVar("S")


def _send_request(server: Address, kind: str, timeout: float, *args: object) -> Awaitable[Any]:
    return request(make_route(server), kind, args, timeout)


@overload
async def get_state(server: Ref[S], /, *, timeout: float = 5) -> S: ...
@overload
async def get_state(server: Address, /, *, timeout: float = 5) -> Any: ...
async def get_state(server: Address, /, *, timeout: float = 5) -> object:
    """A shallow copy of the instance. The containers in it are still the server's own.

    An instance that has a `__del__` is returned as it is.
    """
    return await _send_request(server, "$get_state", timeout)


@overload
async def replace_state(
    server: Ref[S], replace: Callable[[S], S | Awaitable[S | None] | None], /, *, timeout: float = 5
) -> S: ...
@overload
async def replace_state(
    server: Address, replace: Callable[[Any], Any], /, *, timeout: float = 5
) -> Any: ...
async def replace_state(server: Address, replace: object, /, *, timeout: float = 5) -> object:
    """Run `replace(instance)` in the server, and return a shallow copy of the result.

    It changes the instance in place, or returns another whose fields are copied. If it
    raises, the state is restored and the exception is raised here.
    """
    return await _send_request(server, "$replace_state", timeout, replace)


async def get_status(server: Address, /, *, timeout: float = 5) -> Status:
    """Its state as `format_status` shows it, its context, its ancestors and its debug settings."""
    status: Status = await _send_request(server, "$get_status", timeout)
    return status


async def suspend(server: Address, /, *, timeout: float = 5) -> None:
    """Make it handle only system messages and stop requests. Suspensions do not nest."""
    await _send_request(server, "$suspend", timeout, True)


async def resume(server: Address, /, *, timeout: float = 5) -> None:
    """End a suspension. The messages that have waited are handled in order."""
    await _send_request(server, "$suspend", timeout, False)


async def trace(server: Address, /, on: bool = True, *, timeout: float = 5) -> None:
    """Print each message, reply and new state to standard output."""
    await _send_request(server, "$debug", timeout, "trace", on)


async def log(server: Address, /, keep: int | bool = True, *, timeout: float = 5) -> None:
    """Keep the last `keep` trace events (10 for true), for `get_log` and for crash reports."""
    length = (
        DEFAULT_LOG_LENGTH * keep if isinstance(keep, bool) else make_int_validator(0)("keep", keep)
    )
    await _send_request(server, "$debug", timeout, "log", length)


async def get_log(server: Address, /, *, timeout: float = 5) -> list[str]:
    """The events that `log` has kept, oldest first."""
    return list(await _send_request(server, "$debug", timeout, "get_log", None))


async def log_to_file(
    server: Address, path: str | os.PathLike[str] | None, /, *, timeout: float = 5
) -> None:
    """Append trace events to a file, or with `None` close it."""
    await _send_request(server, "$log_to_file", timeout, None if path is None else os.fspath(path))


async def statistics(server: Address, /, on: bool = True, *, timeout: float = 5) -> None:
    """Start or stop counting, for `get_statistics`."""
    await _send_request(server, "$debug", timeout, "statistics", on)


async def get_statistics(server: Address, /, *, timeout: float = 5) -> Statistics | None:
    """Return the statistics, or `None` if `statistics` is off."""
    result: Statistics | None = await _send_request(
        server, "$debug", timeout, "get_statistics", None
    )
    return result


async def no_debug(server: Address, /, *, timeout: float = 5) -> None:
    """Turn off tracing, both logs and statistics."""
    await _send_request(server, "$debug", timeout, "off", None)


async def change_code(
    server: Address,
    cls: type[Behaviour] | None = None,
    /,
    *,
    extra: object = None,
    downgrade: bool = False,
    timeout: float = 5,
) -> None:
    """Move a suspended server to the class `cls`, keeping its pid, mailbox and waiting callers.

    The instance changes class, and then its `code_change(old_version, extra)` runs. With
    `downgrade`, the outgoing class's `code_change(Downgrade(version), extra)` runs first instead.
    If that raises, the old class and state are restored and the exception is raised here.
    Restarts use the new class, if it takes the same arguments.

    Raises:
        RuntimeError: The server is not suspended.
    """
    await _send_request(server, "$change_code", timeout, cls, extra, downgrade, True)


async def upgrade(
    tree: Address,
    module: ModuleType,
    /,
    *,
    extra: object = None,
    downgrade: bool = False,
    timeout: float = 5,
) -> int:
    """After `importlib.reload(module)`, move a whole tree to the new code.

    Every server and supervisor whose spec has the module among its `modules` gets a code change
    between two messages, so nothing is suspended and no call is lost. A function keeps its old
    code until it is restarted. Returns how many processes were changed.

    Raises:
        ExceptionGroup: The changes that failed. Each of those processes keeps its old code and
            state, and the others are still changed. An isolated child that uses the module is
            among them, because only a restart changes its code.
    """
    root = resolve_address(tree)
    if not isinstance(root, LoopProcess) or root.whereis() is None:
        raise NoProcess(f"no server or supervisor is running in this OS process at {root.path}")
    modules = {module.__name__: module}
    processes = [root]
    failures: list[Exception] = []
    for process in processes:
        if isinstance(process, SupervisorProcess):
            # First, so that a child that restarts from now on needs no code change.
            process.upgrade_specs(modules)
            processes += (c.process for c in process.children if isinstance(c.process, LoopProcess))
            failures += (
                RuntimeError(
                    f"{c.path} is isolated, so it keeps the version of module "
                    f"{module.__name__!r} that it imported at its start: restart it"
                )
                for c in process.children
                if isinstance(c.process, ProcessProxy) and c.process.uses_module(module.__name__)
            )
    changed_count = 0
    for process in processes:
        if module.__name__ not in process.spec.modules or process.whereis() is None:
            continue
        old_class = (
            cast("type", process.spec.target) if process.state is None else type(process.state)
        )
        new_class = find_reloaded(old_class, modules)
        if new_class is old_class and getattr(old_class, "__module__", None) == module.__name__:
            continue  # It runs the newest code already.
        try:
            _check_bases(new_class, modules)
            await _send_request(
                process.pid, "$change_code", timeout, new_class, extra, downgrade, False
            )
        except (NoProcess, ProcessExited):
            continue  # Its next instance has the new code.
        except Exception as error:
            error.add_note(f"while upgrading {process.path}")
            failures.append(error)
        else:
            changed_count += 1
    if failures:
        raise ExceptionGroup(f"{len(failures)} process(es) kept their old code", failures)
    return changed_count


def _check_bases(cls: type, modules: dict[str, ModuleType]) -> None:
    for base in cls.__mro__:
        if find_reloaded(base, modules) is not base:
            raise RuntimeError(
                f"{cls.__name__} still derives from the old {base.__name__}: "
                f"reload {cls.__module__} too, and upgrade with that"
            )
