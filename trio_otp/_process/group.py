"""The nursery in which processes run, and the owner of those that have no supervisor."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Protocol

import trio

from .endpoint import Pid
from .runtime import Runtime


class GroupMember(Protocol):
    """The part of `Process` that a group uses."""

    pid: Pid

    def start(self) -> None: ...
    def shut_down(self) -> None: ...
    def kill(self) -> None: ...


class ProcessGroup:
    """Each supervisor and each block has one."""

    def __init__(
        self,
        runtime: Runtime,
        nursery: trio.Nursery,
        path_prefix: str,
        interrupt: Callable[[BaseException], None],
    ) -> None:
        self.runtime = runtime
        self.nursery = nursery
        self.path_prefix = path_prefix
        # They pass an exception that is not a crash, such as `KeyboardInterrupt`, to the enclosing
        # block. In a supervisor's group, `interrupt` also stops that supervisor's restarts.
        self.interrupt = self.interrupt_block = interrupt
        self.parent = get_current_group()
        self.unsupervised: dict[GroupMember, None] = {}
        self.is_closing = False
        self.is_closed = False
        group_var.set(self)
        # Each process runs in a copy of this, whichever task starts it.
        self.context = contextvars.copy_context()

    def start_unsupervised(self, process: GroupMember) -> None:
        self.unsupervised[process] = None
        process.start()
        if self.is_closing:
            process.shut_down()

    async def stop_unsupervised(self) -> None:
        """Stop them concurrently, since they have no order. It can be retried if interrupted."""
        if not self.is_closing:
            self.is_closing = True
            for process in list(self.unsupervised):
                process.shut_down()
        while self.unsupervised:
            for process in list(self.unsupervised):
                if process in self.unsupervised:
                    await process.pid.wait()

    def kill_unsupervised(self) -> None:
        self.is_closing = True
        for process in list(self.unsupervised):
            process.kill()

    def close(self) -> None:
        self.is_closed = True
        del self.context, self.nursery, self.interrupt, self.interrupt_block  # Reference cycles.
        group_var.set(self.parent)


group_var: contextvars.ContextVar[ProcessGroup | None] = contextvars.ContextVar(
    "trio_otp.group", default=None
)
_root_groups_var: trio.lowlevel.RunVar[dict[ProcessGroup, None]] = trio.lowlevel.RunVar(
    "trio_otp.root_groups"
)


def get_root_groups() -> dict[ProcessGroup, None]:
    """Return the groups of the blocks that are open outside any process, as an ordered set."""
    try:
        return _root_groups_var.get()
    except LookupError:
        _root_groups_var.set({})
        return _root_groups_var.get()


def get_current_group() -> ProcessGroup | None:
    """Return the group of the nearest enclosing supervisor or block that is still open."""
    group = group_var.get()
    while group is not None and group.is_closed:
        group = group.parent
    return group


def require_group(operation: str) -> ProcessGroup:
    group = get_current_group()
    if group is None:
        raise RuntimeError(
            f"{operation} requires an open supervisor or mailbox, which stops the process at its "
            "exit: use it inside `async with otp.open_supervisor():` or "
            "`async with otp.open_mailbox():`"
        )
    return group
