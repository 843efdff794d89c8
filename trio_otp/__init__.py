"""Elixir's Supervisor and GenServer, native to trio."""

from . import events, sys
from ._application import run
from ._process.addresses import Address, Global, Keyed, Name, NameRegistry, Remote, Via
from ._process.api import (
    demonitor,
    link,
    monitor,
    receive,
    register,
    self_pid,
    send,
    send_exit,
    send_wait,
    trap_exits,
    unlink,
    unregister,
    whereis,
)
from ._process.backoff import Backoff
from ._process.calls import Caller
from ._process.context_managers import open_mailbox
from ._process.endpoint import Exited, Pid
from ._process.errors import (
    AlreadyStarted,
    BadReturn,
    CallTimeout,
    ChildError,
    Deadlock,
    HandlerTimeout,
    MailboxFull,
    MaxRestartsExceeded,
    NoProcess,
    OtpError,
    ProcessExited,
    StartFailed,
)
from ._process.monitors import Down, Monitor
from ._process.options import ChildOptions, MailboxOptions, ProcessOptions, ServerOptions
from ._process.reasons import (
    IGNORE,
    KILL,
    KILLED,
    NOCONNECTION,
    NOPROC,
    NORMAL,
    SHUTDOWN,
    Exit,
    Ignore,
    Shutdown,
)
from ._process.scopes import cleanup_scope, move_on_at_stop, stop_requested
from ._process.spawn import spawn, spawn_link
from ._process.spec import ChildSpec, child
from ._process.timers import Timer, send_after, send_interval
from ._program import run_program
from ._registry import Registry
from ._server.actions import HIBERNATE, TIMEOUT, Continue, NoReply, Reply, Step, Stop, Timeout
from ._server.genserver import GenServer
from ._server.handlers import handler
from ._server.process import current_caller
from ._server.ref import Ref, call, cast, cast_wait, reply, stop
from ._server.starting import open_server, start, start_link
from ._snapshot import ProcessInfo, Snapshot, snapshot
from ._supervisor.child import ChildInfo
from ._supervisor.context_managers import open_dynamic_supervisor, open_supervisor
from ._supervisor.definitions import (
    DynamicSupervisor,
    Supervisor,
    dynamic_supervisor,
    keyed_supervisor,
    supervisor,
)
from ._supervisor.options import ChildLike, DynamicSupervisorOptions, SupervisorOptions
from ._supervisor.pool_definition import PoolOptions, pool
from ._supervisor.refs import ChildCounts, DynamicSupervisorRef, SupervisorRef
from ._supervisor.tasks import Task

__all__ = [
    "HIBERNATE",
    "IGNORE",
    "KILL",
    "KILLED",
    "NOCONNECTION",
    "NOPROC",
    "NORMAL",
    "SHUTDOWN",
    "TIMEOUT",
    "Address",
    "AlreadyStarted",
    "Backoff",
    "BadReturn",
    "CallTimeout",
    "Caller",
    "ChildCounts",
    "ChildError",
    "ChildInfo",
    "ChildLike",
    "ChildOptions",
    "ChildSpec",
    "Continue",
    "Deadlock",
    "Down",
    "DynamicSupervisor",
    "DynamicSupervisorOptions",
    "DynamicSupervisorRef",
    "Exit",
    "Exited",
    "GenServer",
    "Global",
    "HandlerTimeout",
    "Ignore",
    "Keyed",
    "MailboxFull",
    "MailboxOptions",
    "MaxRestartsExceeded",
    "Monitor",
    "Name",
    "NameRegistry",
    "NoProcess",
    "NoReply",
    "OtpError",
    "Pid",
    "PoolOptions",
    "ProcessExited",
    "ProcessInfo",
    "ProcessOptions",
    "Ref",
    "Registry",
    "Remote",
    "Reply",
    "ServerOptions",
    "Shutdown",
    "Snapshot",
    "StartFailed",
    "Step",
    "Stop",
    "Supervisor",
    "SupervisorOptions",
    "SupervisorRef",
    "Task",
    "Timeout",
    "Timer",
    "Via",
    "call",
    "cast",
    "cast_wait",
    "child",
    "cleanup_scope",
    "current_caller",
    "demonitor",
    "dynamic_supervisor",
    "events",
    "handler",
    "keyed_supervisor",
    "link",
    "monitor",
    "move_on_at_stop",
    "open_dynamic_supervisor",
    "open_mailbox",
    "open_server",
    "open_supervisor",
    "pool",
    "receive",
    "register",
    "reply",
    "run",
    "run_program",
    "self_pid",
    "send",
    "send_after",
    "send_exit",
    "send_interval",
    "send_wait",
    "snapshot",
    "spawn",
    "spawn_link",
    "start",
    "start_link",
    "stop",
    "stop_requested",
    "supervisor",
    "sys",
    "trap_exits",
    "unlink",
    "unregister",
    "whereis",
]
