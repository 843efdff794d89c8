"""A supervisor's record of one child, which outlives the child's instances.

`STATUS_TRANSITIONS` is its state machine, and only `Child.transition` writes the status.
The usual paths are:

    waiting --> starting --> running --> exited --> starting, waiting or restarting
                   |            |
                   |            +------> stopping_for_restart --> waiting
                   |            +------> stopping --> stopped
                   +--> restarting --> starting or waiting

`exited` lasts from an exit until the supervisor decides on it. `restarting` is a backoff, or the
time between a failed start and its retry. `waiting` is for the child's turn to start.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Literal, Protocol, TypeAlias

from .._process.endpoint import Endpoint, PendingCall, Pid
from .._process.errors import MaxRestartsExceeded
from .._process.function_process import create_process
from .._process.group import ProcessGroup
from .._process.null_endpoint import NullEndpoint
from .._process.options import ChildType
from .._process.process import NULL_OWNER, Process, ProcessOwner
from .._process.reasons import NOPROC
from .._process.spec import ChildSpec, retarget
from .._process.states import RUNNING
from .._util.formatting import format_id
from .._util.timer_queue import TimerCallback
from .policy import BackoffState, Intensity, Role, StartCause

ChildStatus: TypeAlias = Literal[
    "starting", "running", "stopping", "restarting", "waiting", "stopped"
]
InternalStatus: TypeAlias = ChildStatus | Literal["exited", "stopping_for_restart"]

STATUS_TRANSITIONS: Final[dict[InternalStatus, tuple[InternalStatus, ...]]] = {
    "waiting": ("starting", "restarting", "stopped"),
    "starting": ("running", "restarting", "stopping", "stopping_for_restart", "stopped"),
    "running": ("exited", "stopping", "stopping_for_restart", "waiting", "stopped"),
    "exited": ("starting", "waiting", "restarting", "stopped"),
    "restarting": ("starting", "waiting", "stopped"),
    "stopping": ("stopping_for_restart", "waiting", "stopped"),
    "stopping_for_restart": ("stopping", "waiting", "stopped"),
    "stopped": ("starting", "waiting"),
}
_NOT_STARTED: Final = NullEndpoint("", "a child that is not running")


@dataclass(frozen=True, slots=True)
class ChildInfo:
    """One entry of `which_children`.

    Attributes:
        id: Its id.
        pid: Its current instance, if it has one.
        status: `"starting"`, `"running"`, `"stopping"`, `"restarting"` (between two instances),
            `"waiting"` (for its turn to start) or `"stopped"`.
        type: `"worker"` or `"supervisor"`.
        modules: The modules whose upgrade applies to it.
        restarts: How many times its supervisor has restarted it.
    """

    id: object
    pid: Pid | None
    status: ChildStatus
    type: ChildType
    modules: tuple[str, ...]
    restarts: int


class ChildSupervisor(Protocol):
    """The part of `SupervisorProcess` that a `Child` uses."""

    pid: Pid
    child_group: ProcessGroup
    is_shutting_down: bool

    def has_child(self, child: Child) -> bool: ...
    def will_restart(self, child: Child, reason: object) -> bool: ...
    def on_child_starting(self, child: Child) -> None: ...
    def on_child_started(self, child: Child, value: object) -> None: ...
    def on_child_idle(self, child: Child) -> None: ...
    def on_child_exited(
        self, child: Child, process: Process, reason: object
    ) -> Callable[[], None] | None: ...
    def set_child_spec(self, child: Child, spec: ChildSpec[object]) -> None: ...


class RestartState:
    """The restart history and the pending retry of a child. Allocated on first use."""

    __slots__ = (
        "backoff",
        "intensity",
        "is_in_restart_count",
        "last_exit",
        "pending_starts",
        "previous_linked_children",
        "previous_pid",
        "restart_count",
        "restart_limit_error",
        "retry_timer",
    )

    def __init__(self) -> None:
        self.restart_count = 0
        self.is_in_restart_count = False  # Whether `restart_count` includes the pending restart.
        self.last_exit: str | None = None
        self.intensity: Intensity | None = None
        self.backoff: BackoffState | None = None
        self.retry_timer: TimerCallback | None = None
        self.pending_starts: list[Child] = []  # They start in order when this child is retried.
        self.previous_pid: Pid | None = None  # Of its last running instance, until the restart.
        self.previous_linked_children: list[Pid] = []
        self.restart_limit_error: MaxRestartsExceeded | None = None  # Of its last instance.


# Shared by all the children that have never exited. It is never written.
NO_RESTARTS: Final = RestartState()


class Child(ProcessOwner):
    """The owner of each instance, and the route of the `Ref` that `start_child` returns."""

    __slots__ = (
        "_endpoint",
        "generation",
        "is_task",
        "next_process",
        "process",
        "restart_state",
        "role",
        "spec",
        "start_cause",
        "start_waiters",
        "status",
        "supervisor",
    )

    def __init__(self, supervisor: ChildSupervisor, spec: ChildSpec[object], role: Role) -> None:
        self.supervisor = supervisor
        self.spec = spec
        self.role = role
        self.is_task = role == "task" or role == "unordered_task"
        self.status: InternalStatus = "waiting"
        self.start_cause = StartCause.FIRST
        self.process: Process | None = None
        # The pending next instance. Its mailbox holds the messages that wait for the restart.
        self.next_process: Process | None = None
        self._endpoint: Endpoint = _NOT_STARTED
        # Incremented by `start` and `cancel_retry`. An exit or a retry message with an older
        # generation is ignored.
        self.generation = 0
        self.start_waiters: list[PendingCall] | None = None
        self.restart_state = NO_RESTARTS

    @property
    def path(self) -> str:
        return self.supervisor.child_group.path_prefix + format_id(self.spec.id)

    @property
    def is_in_table(self) -> bool:
        return self.supervisor.has_child(self)

    @property
    def is_stopping(self) -> bool:
        return self.status == "stopping" or self.status == "stopping_for_restart"

    @property
    def public_status(self) -> ChildStatus:
        if self.status == "exited":
            return "stopped" if self.next_process is None else "restarting"
        return "stopping" if self.status == "stopping_for_restart" else self.status

    def get_info(self) -> ChildInfo:
        spec, pid = self.spec, None if self.process is None else self.process.pid
        restart_count = self.restart_state.restart_count
        return ChildInfo(spec.id, pid, self.public_status, spec.type, spec.modules, restart_count)

    def get_restart_state(self) -> RestartState:
        """Return `restart_state` for writing."""
        if self.restart_state is NO_RESTARTS:
            self.restart_state = RestartState()
        return self.restart_state

    def transition(self, status: InternalStatus) -> None:
        assert status in STATUS_TRANSITIONS[self.status] or status == self.status, (
            f"{self.status} -> {status}"
        )
        self.status = status

    def start(self) -> None:
        """Start an instance. It may have started, or even failed, by the time this returns."""
        supervisor = self.supervisor
        process = self.next_process or create_process(self.spec, supervisor.child_group)
        process.spec, process.owner, process.parent = self.spec, self, supervisor.pid
        self._endpoint = self.process = process
        self.next_process = None
        if (restart_state := self.restart_state) is not NO_RESTARTS:
            restart_state.is_in_restart_count, restart_state.restart_limit_error = False, None
            if linked_children := restart_state.previous_linked_children:
                process.get_start_state().previous_linked_children = linked_children
                restart_state.previous_linked_children = []
        self.transition("starting")
        self.generation += 1
        supervisor.on_child_starting(self)
        process.start()

    def count_restart(self) -> None:
        """Count the pending restart, once, even if several exits caused it."""
        restart_state = self.get_restart_state()
        restart_state.restart_count += not restart_state.is_in_restart_count
        restart_state.is_in_restart_count = True

    def prepare_next_process(self) -> Process:
        """Point the name and the refs at the next instance."""
        if (next_process := self.next_process) is None:
            next_process = create_process(self.spec, self.supervisor.child_group)
            self._endpoint = self.next_process = next_process
            next_process.owner = self
            self.update_wait_edge()
            if self.process is not None:
                self.process.release_name()
        if self.spec.name is not None:
            next_process.runtime.names.setdefault(self.spec.name, next_process)
        return next_process

    def update_wait_edge(self) -> None:
        """Record which main tasks must run before the next instance can start."""
        assert self.next_process is not None
        # During a shutdown, a timer restarts a child, not the supervisor's main task.
        awaited = () if self.supervisor.is_shutting_down else (self.supervisor.pid._endpoint,)
        self.next_process.waiting_on = awaited if self.process is None else (*awaited, self.process)

    def cancel_restart(self) -> None:
        """No restart follows, so fail the messages that wait for one."""
        self.cancel_retry()
        next_process, self.next_process = self.next_process, None
        path_prefix = self.supervisor.child_group.path_prefix
        self._endpoint = self.process or NullEndpoint(path_prefix, self.spec.id)
        if next_process is not None:
            next_process.owner = NULL_OWNER
            next_process.set_exit_reason(NOPROC, is_own=False)
            next_process.finalize_exit()

    def cancel_retry(self) -> None:
        self.generation += 1
        if (restart_state := self.restart_state) is not NO_RESTARTS:
            restart_state.pending_starts = []
            if restart_state.retry_timer is not None:
                self.supervisor.child_group.runtime.timers.cancel(restart_state.retry_timer)
                restart_state.retry_timer = None

    # `ProcessOwner`

    def on_started(self, process: Process, value: object) -> None:
        if self.status == "starting":
            self.transition("running")
            self.supervisor.on_child_started(self, value)

    def on_cancelled(self, process: Process) -> None:
        # Before the exit, so that a call made just after a kill reaches the next instance.
        if process.status is RUNNING and self.supervisor.will_restart(self, process.exit_reason):
            self.prepare_next_process()

    def on_supervisor_shutdown(self, error: MaxRestartsExceeded | None) -> None:
        self.get_restart_state().restart_limit_error = error

    def on_code_changed(self, cls: type) -> None:
        # If the new class does not accept the spec's arguments, restarts use the old class.
        with contextlib.suppress(TypeError):
            self.supervisor.set_child_spec(self, retarget(self.spec, cls))

    def transfers_mailbox(self) -> bool:
        keeps_mailbox = self.role == "keyed" or self.spec.keep_mailbox
        return keeps_mailbox and not self.supervisor.is_shutting_down

    def on_idle(self, process: Process) -> None:
        self.supervisor.on_child_idle(self)

    def on_exited(self, process: Process, reason: object) -> Callable[[], None] | None:
        self.process = None
        if process.relations is not None and process.relations.links:
            self.get_restart_state().previous_linked_children = [
                pid
                for pid in process.relations.links
                if isinstance(pid._endpoint, Process) and pid._endpoint.parent is process.pid
            ]
        process.owner = NULL_OWNER
        return self.supervisor.on_child_exited(self, process, reason)
