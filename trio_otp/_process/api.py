"""The functions that code calls from inside a process, as in Elixir's `Process` module."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any, TypeVar, overload

from trio.lowlevel import enable_ki_protection

from .._util.formatting import safe_repr
from .._util.validation import check_seconds
from .addresses import Address, Global, Via, make_route, resolve_address
from .calls import send_with_backpressure
from .endpoint import ACKED_NOTIFICATION, INFO, NOTIFICATION, Exited, Pid
from .errors import NoProcess
from .function_process import FunctionProcess
from .monitors import Monitor
from .null_endpoint import NullEndpoint
from .process import Process, current_process, require_process
from .reasons import NOPROC
from .states import PENDING

T = TypeVar("T")


def self_pid() -> Pid:
    """The pid of the current process. Child tasks share the pid of the process they are in."""
    return require_process("self_pid").pid


def whereis(address: Address) -> Pid | None:
    """Return the running process at an address, or `None`."""
    return resolve_address(address).whereis()


def send(address: Address, message: object) -> None:
    """Put a message in a mailbox. One for a pid that has exited is dropped and reported.

    Raises:
        NoProcess: `address` is a name that is not registered.
        MailboxFull: The mailbox is full. `send_wait` waits instead.
    """
    endpoint = resolve_address(address)
    if isinstance(endpoint, NullEndpoint) and isinstance(address, str | Via | Global):
        raise NoProcess(f"no process has the name {safe_repr(address)}")
    endpoint.deliver((INFO, (message,), None))


async def send_wait(address: Address, message: object) -> None:
    """Like `send`, but wait while the mailbox is full. If it is cancelled, nothing was sent.

    The message also stays queued during a backoff.

    Raises:
        NoProcess: There is no process to accept the message.
    """
    await send_with_backpressure(make_route(address), INFO, (message,))


@overload
async def receive(match: type[T], *, timeout: float = inf) -> T: ...
@overload
async def receive(match: Callable[[Any], object] | None = None, *, timeout: float = inf) -> Any: ...
async def receive(match: Callable[[Any], object] | None = None, *, timeout: float = inf) -> Any:
    """Remove and return the oldest message that matches, and leave the others in their order.

    If it is cancelled or times out, no message is lost.

    Args:
        match: A predicate, or a class whose instances match. By default anything does.
        timeout: The seconds to wait. With 0, only the queued messages are examined.

    Raises:
        trio.TooSlowError: No message matched within `timeout`.
    """
    process = require_process("receive")
    if not isinstance(process, FunctionProcess):
        raise RuntimeError(
            f"{process.path} is a server, whose loop reads its mailbox: "
            "handle the message in handle_info, not with receive"
        )
    if isinstance(match, type):
        match = _make_instance_predicate(match)
    elif match is not None and not callable(match):
        raise TypeError(f"receive requires a predicate or a class, not {safe_repr(match)}")
    if timeout is not inf:
        check_seconds("timeout", timeout)
    return await process.receive(match, timeout)


def _make_instance_predicate(cls: type) -> Callable[[object], bool]:
    return lambda message: isinstance(message, cls)


@enable_ki_protection
def register(name: str | Via, address: Address | None = None) -> None:
    """Register a name for a process, by default the current one, until it exits.

    Raises:
        AlreadyStarted: The name is in use.
        NoProcess: The process is not running on this node.
    """
    if not isinstance(name, str | Via):
        raise TypeError(
            f"register takes a str or a Via, not {safe_repr(name)}; pass a Global as name="
        )
    process = require_process("register") if address is None else resolve_address(address)
    if not isinstance(process, Process) or process.whereis() is None:
        raise NoProcess(f"no process is running on this node at {process.path}")
    if process.name is not None:
        raise ValueError(f"{process.path} has the name {safe_repr(process.name)} already")
    process.claim_name(name)


@enable_ki_protection
def unregister(name: str | Via) -> None:
    """Release a name while its process keeps running.

    Raises:
        NoProcess: No process holds the name.
    """
    process = resolve_address(name)
    if not isinstance(process, Process) or process.name != name:
        raise NoProcess(f"no process has the name {safe_repr(name)}")
    process.release_name()


def trap_exits(trap: bool = True) -> bool:
    """Choose whether exit signals come as `Exited` messages. Returns the old setting."""
    process = require_process("trap_exits")
    previous, process.trap_exit = process.trap_exit, bool(trap)
    return previous


@enable_ki_protection
def link(address: Address) -> None:
    """Link the current process to another, so that the exit of either signals the other.

    Raises:
        NoProcess: The other is not running. A process that traps exits gets
            `Exited(pid, NOPROC)` instead, if `address` is a pid.
    """
    process = require_process("link")
    endpoint = resolve_address(address)
    other = endpoint.whereis()
    if other is None:
        if not (process.trap_exit and isinstance(address, Pid)):
            raise NoProcess(f"cannot link to {endpoint.path}: no process is running there")
        process.deliver((NOTIFICATION, (Exited(address, NOPROC),), None))
    elif endpoint is not process:
        process.link(other)
        endpoint.link(process.pid)


@enable_ki_protection
def unlink(address: Address) -> None:
    """Remove a link, if there is one. An `Exited` that has arrived stays in the mailbox."""
    process = require_process("unlink")
    endpoint = resolve_address(address)
    if (other := endpoint.whereis()) is not None:
        process.unlink(other)
        endpoint.unlink(process.pid)


@enable_ki_protection
def monitor(address: Address) -> Monitor:
    """Request a `Down` message for the exit of the process that is now at `address`."""
    process = require_process("monitor")
    endpoint = resolve_address(address)
    pid = address if isinstance(address, Pid) else endpoint.whereis()
    if isinstance(endpoint, Process) and endpoint.status <= PENDING:
        endpoint = NullEndpoint("", address)
    return Monitor(process, endpoint, pid)


@enable_ki_protection
def demonitor(monitor: Monitor, *, flush: bool = False) -> bool:
    """Remove a monitor, and return whether it was still active.

    With `flush`, also remove its `Down` if that is in the mailbox already.
    """
    process = require_process("demonitor")
    was_active = monitor._cancel()
    if flush and monitor._is_queued:
        process.remove_first_match(
            lambda queued: queued[0] == ACKED_NOTIFICATION and queued[1][1] is monitor
        )
        monitor._is_queued = False
    return was_active


@enable_ki_protection
def send_exit(address: Address, reason: object) -> None:
    """Send an exit signal.

    `KILL` always ends the process, with the reason `KILLED`. With any other reason, a process
    that traps exits receives a message, and one that does not exits, unless it is `NORMAL`.
    """
    sender = current_process()
    endpoint = resolve_address(address)
    if not (isinstance(endpoint, Process) and endpoint.status <= PENDING):
        endpoint.send_exit_signal(None if sender is None else sender.pid, reason)
