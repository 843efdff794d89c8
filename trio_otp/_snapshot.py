"""The tree at one moment, as frozen data and as text.

A snapshot is a flat list in tree order, so that nothing that builds, compares, prints or encodes
one has to recurse.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from ._process.addresses import Address, make_route
from ._process.context_managers import ProcessContextManager
from ._process.endpoint import Pid
from ._process.errors import NoProcess
from ._process.group import ProcessGroup, get_root_groups
from ._process.options import ChildType
from ._process.process import Process
from ._process.runtime import current_runtime
from ._process.states import EXITED, RUNNING
from ._server.loop import LoopProcess
from ._server.process import GenServerProcess
from ._supervisor.child import Child
from ._supervisor.dynamic import DynamicSupervisorProcess
from ._supervisor.process import SupervisorProcess
from ._util.formatting import format_id

T = TypeVar("T")
ProcessStatus: TypeAlias = Literal[
    "starting", "running", "suspended", "stopping", "restarting", "waiting", "stopped"
]
# A supervisor's record of a child, a process that has no supervisor, or a `ProcessProxy`'s entry.
TreeNode: TypeAlias = "Child | Process | ProcessInfo"

# So that one long name or deep branch does not widen the first column of every row.
_MAX_NAME_WIDTH = 60


class ProcessInfo(NamedTuple):
    """One process, or one child that has no instance, in a `Snapshot`.

    Attributes:
        path: Its path in the tree, such as `root/workers/mailer`.
        label: The last part of the path: its id, as one line of printable text.
        depth: How many levels it is below the top of the snapshot.
        pid: Its current instance, if it has one.
        type: `"worker"` or `"supervisor"`.
        status: As in `ChildInfo`, or `"suspended"`.
        restarts: How many times its supervisor has restarted it.
        uptime: The seconds since this instance finished starting.
        mailbox: The number of queued messages.
        handled: The number of messages that this instance has dequeued.
        last_exit: Its last unrequested exit reason other than `NORMAL`, as text.
        healthy: False while it is suspended, crashing or being restarted, while it is a supervisor
            that is down after exceeding its restart limit, and while the root of the snapshot is
            not running. A restart of a dynamic supervisor's run-time child does not count.
        busy_seconds: How long a server has been in its current callback, or 0.
    """

    path: str
    label: str
    depth: int
    pid: Pid | None
    type: ChildType
    status: ProcessStatus
    restarts: int
    uptime: float | None
    mailbox: int
    handled: int
    last_exit: str | None
    healthy: bool
    busy_seconds: float = 0


class ProcessProxy(Process):
    """A process whose code, and whose descendants, run in another OS process."""

    __slots__ = ()

    def describe(self, info: ProcessInfo) -> ProcessInfo:
        """Complete this process's entry with what only the other OS process knows."""
        raise NotImplementedError

    def get_descendants(self) -> list[ProcessInfo]:
        """Their last reported entries. A `depth` is relative to this process."""
        raise NotImplementedError

    def uses_module(self, name: str) -> bool:
        """Whether it was started with a class or function of the module `name` in its spec."""
        raise NotImplementedError

    async def inspect(self, number: int, function: Callable[[Process], Awaitable[T]]) -> T | None:
        """Run `function` there, on the process with this pid number. `None` if there is none.

        Raises:
            OtpError: The other OS process is blocked, or has exited.
        """
        raise NotImplementedError


@dataclass(frozen=True, slots=True, repr=False)
class Snapshot:
    """The result of `snapshot`. `str()` of it is the tree as a table.

    Attributes:
        processes: Each parent, followed by its children in start order.
    """

    processes: tuple[ProcessInfo, ...]

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self.processes):,}: {'' if self.healthy else 'un'}healthy>"

    def __iter__(self) -> Iterator[ProcessInfo]:
        return iter(self.processes)

    def __len__(self) -> int:
        return len(self.processes)

    def __getitem__(self, path: str) -> ProcessInfo:
        """The first entry with this path. Raises `KeyError` if there is none."""
        for info in self.processes:
            if info.path == path:
                return info
        raise KeyError(path)

    @property
    def healthy(self) -> bool:
        """Whether a tree is running, and every entry is `healthy`."""
        return bool(self.processes) and all(info.healthy for info in self.processes)

    def to_dict(self) -> dict[str, Any]:
        """`healthy` and `processes` as plain data for `json.dumps`, with each pid as a number."""
        processes = [{**info._asdict(), "pid": get_pid_number(info)} for info in self.processes]
        return {"healthy": self.healthy, "processes": processes}

    def to_mermaid(self) -> str:
        """The source of a Mermaid flowchart. Supervisors are boxes, and workers are rounded."""
        lines = ["flowchart TD"]
        parents: list[int] = []
        for index, info in enumerate(self.processes):
            text = _escape_mermaid(info.label)
            if info.status != "running":
                text += f" ({info.status})"
            node = f'p{index}["{text}"]' if info.type == "supervisor" else f'p{index}(["{text}"])'
            del parents[info.depth :]
            lines.append(f"    p{parents[-1]} --> {node}" if parents else f"    {node}")
            parents.append(index)
        return "\n".join(lines)

    def __str__(self) -> str:
        rows = [("PROCESS", "PID", "STATUS", "RESTARTS", "UPTIME", "MAILBOX", "LAST EXIT")]
        rows += (
            (
                prefix + info.label,
                str(get_pid_number(info) or "-"),
                info.status,
                str(info.restarts),
                format_duration(info.uptime),
                str(info.mailbox),
                info.last_exit or "",
            )
            for prefix, info in zip(
                build_tree_prefixes(self.processes), self.processes, strict=True
            )
        )
        widths = [max(len(row[column]) for row in rows) for column in range(6)]
        widths[0] = min(widths[0], _MAX_NAME_WIDTH)
        layout = "{{:<{}}}  {{:>{}}}  {{:<{}}}  {{:>{}}}  {{:>{}}}  {{:>{}}}  {{}}".format(*widths)
        return "\n".join(layout.format(*row).rstrip() for row in rows)


def snapshot(address: Address | None = None) -> Snapshot:
    """Describe every process in this `trio.run`, or the one at `address` and its descendants.

    It sends no message, so it returns at once whatever the processes are doing.

    Raises:
        NoProcess: The address is neither a process on this node nor a supervised child.
    """
    now = current_runtime().timers.now()  # First, because it rejects the wrong thread.
    roots = get_root_nodes() if address is None else [_find_node(address)]
    check_root_health = address is not None
    return Snapshot(
        tuple(describe_node(*entry, now, check_root_health) for entry in walk_tree(roots))
    )


def _get_unsupervised(group: ProcessGroup) -> list[TreeNode]:
    return [process for process in group.unsupervised if isinstance(process, Process)]


def get_root_nodes() -> list[TreeNode]:
    return [node for group in get_root_groups() for node in _get_unsupervised(group)]


def _find_node(address: Address) -> TreeNode:
    route = make_route(address)
    if isinstance(route, Child) and route.is_in_table:
        return route
    endpoint = route._endpoint
    if isinstance(endpoint, Process):
        return endpoint.owner if isinstance(endpoint.owner, Child) else endpoint
    raise NoProcess(f"no process is running on this node at {endpoint.path}")


def walk_tree(roots: Iterable[TreeNode]) -> Iterator[tuple[TreeNode, Process | None, int]]:
    """Yield each node, its process and its depth. Nodes that are removed meanwhile are skipped."""
    levels = [iter(roots)]
    while levels:
        depth = len(levels) - 1
        for node in levels[-1]:
            if isinstance(node, Child):
                if not node.is_in_table:
                    continue
                process = node.process
            elif isinstance(node, Process) and node.status is not EXITED:
                process = node
            else:
                continue
            yield node, process, depth
            if isinstance(process, ProcessProxy):
                yield from ((info, None, depth + info.depth) for info in process.get_descendants())
            if process is not None and (child_nodes := _get_child_nodes(process)):
                levels.append(iter(child_nodes))
                break
        else:
            levels.pop()


def _is_block_root(node: TreeNode) -> bool:
    return isinstance(node, Process) and isinstance(node.owner, ProcessContextManager)


def _get_child_nodes(process: Process) -> list[TreeNode]:
    nodes: list[TreeNode] = []
    if isinstance(process, SupervisorProcess) and process.child_group is not process.group:
        nodes += process.children
        nodes += _get_unsupervised(process.child_group)
    for cleanup in process.stop_state.cleanups if process.stop_state else ():
        if isinstance(cleanup, ProcessContextManager):
            nodes += _get_unsupervised(cleanup.group)
    return nodes


def _is_recovering(child: Child) -> bool:
    """Whether `child` is being restarted, or is a supervisor that exceeded its restart limit."""
    # A child that waits for its first start does not count, but the sibling before it may.
    return (
        (child.next_process is not None and not child.start_cause.is_first_start)
        or child.start_cause.is_automatic
        or child.public_status == "restarting"
        or child.restart_state.restart_limit_error is not None
    )


def _is_dynamic_child(node: TreeNode) -> bool:
    """Whether `node` is a run-time child of a dynamic supervisor. Its restarts are healthy."""
    return (
        isinstance(node, Child)
        and node.role in ("added", "keyed")
        and isinstance(node.supervisor, DynamicSupervisorProcess)
    )


def describe_node(
    node: TreeNode, process: Process | None, depth: int, now: float, check_root_health: bool = False
) -> ProcessInfo:
    status: ProcessStatus
    if isinstance(node, ProcessInfo):
        return node._replace(depth=depth)
    if isinstance(node, Child):
        path_prefix = node.supervisor.child_group.path_prefix
        status, is_failing = node.public_status, _is_recovering(node)
        restarts, last_exit = node.restart_state.restart_count, node.restart_state.last_exit
        receiver = process or node.next_process
    else:
        path_prefix = node.group.path_prefix
        status, is_failing = "running" if node.status is RUNNING else "starting", False
        restarts, last_exit, receiver = 0, None, node
    pid, uptime, handled, busy_seconds = None, None, 0, 0.0
    if process is not None:
        pid, handled = process.pid, process.dequeued_count
        if process.started_at is not None:
            uptime = now - process.started_at
        if process.is_stopping:
            status, is_failing = "stopping", is_failing or process.is_crashing
        elif isinstance(process, LoopProcess) and process.loop_state.is_suspended:
            status = "suspended"
        if isinstance(process, GenServerProcess) and process.busy_since is not None:
            busy_seconds = now - process.busy_since
    healthy = status != "suspended" and not (is_failing and not _is_dynamic_child(node))
    # Unsupervised functions and mailbox blocks start and exit routinely, so they do not count.
    if not depth and status != "running" and (check_root_health or _is_block_root(node)):
        healthy = False
    label = format_id(node.spec.id)
    info = ProcessInfo(
        path_prefix + label,
        label,
        depth,
        pid,
        node.spec._settings.type,
        status,
        restarts,
        uptime,
        0 if receiver is None else receiver.queue_length,
        handled,
        last_exit,
        healthy,
        busy_seconds,
    )
    return process.describe(info) if isinstance(process, ProcessProxy) else info


def get_pid_number(info: ProcessInfo) -> int | None:
    return None if info.pid is None else info.pid._number


def build_tree_prefixes(processes: Sequence[ProcessInfo]) -> list[str]:
    """Return the line-drawing prefix that joins each entry to its parent."""
    has_next = []
    has_later_sibling: list[bool] = []  # Indexed by depth.
    for info in reversed(processes):
        has_later_sibling += [False] * (info.depth + 1 - len(has_later_sibling))
        has_next.append(has_later_sibling[info.depth])
        has_later_sibling[info.depth :] = [True]
    prefixes = []
    indents: list[str] = []
    for info, has_sibling in zip(processes, reversed(has_next), strict=True):
        del indents[info.depth :]
        prefixes.append(indents[-1] + ("├─ " if has_sibling else "└─ ") if indents else "")
        indents.append(indents[-1] + ("│  " if has_sibling else "   ") if indents else "")
    return prefixes


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


# Mermaid reads HTML, Markdown and its own syntax in a label. Only letters and digits are safe,
# and a few separators between two of them.
_MERMAID_SAFE = re.compile(r"([^\W_]+(?:[ _./-][^\W_]+)*)|(.)")


def _escape_mermaid(text: str) -> str:
    return _MERMAID_SAFE.sub(lambda match: match[1] or f"#{ord(match[2])};", text or " ")
