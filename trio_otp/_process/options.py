"""The options of processes and children, and their validators."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from math import inf
from pathlib import Path
from types import ModuleType
from typing import Literal, TypeAlias, TypedDict

from .._util.formatting import safe_repr
from .._util.validation import (
    Validator,
    check_hashable,
    check_positive_seconds,
    check_seconds,
    make_choice_validator,
    make_int_validator,
    make_list_validator,
    make_type_validator,
)
from .addresses import Global, Name, Via
from .backoff import Backoff

Restart: TypeAlias = Literal["permanent", "transient", "temporary"]
ChildType: TypeAlias = Literal["worker", "supervisor"]
OnFull: TypeAlias = Literal["raise", "drop_oldest", "kill"]
HandlerContext: TypeAlias = Literal["server", "sender"]
DebugSwitch: TypeAlias = Literal["trace", "log", "statistics"]
DebugOption: TypeAlias = DebugSwitch | os.PathLike[str]


class MailboxOptions(TypedDict, total=False):
    """The options that any process takes.

    Attributes:
        name: A name that is registered until the process exits.
        trap_exit: Whether exit signals arrive as `Exited` messages. Default false.
        mailbox_size: The maximum number of queued messages. Default 5,000,000.
        on_full: `"raise"` (the default) makes `send` and `cast` raise `MailboxFull`, and blocks
            `call`, `send_wait` and `cast_wait`. `"drop_oldest"` and `"kill"` block no sender.
    """

    name: Name | None
    trap_exit: bool
    mailbox_size: int
    on_full: OnFull


class ServerOptions(TypedDict, total=False):
    """The options that only a `GenServer` takes. Times are in seconds, `math.inf` by default.

    Attributes:
        handler_timeout: The server crashes with `HandlerTimeout` if it takes longer than this to
            handle one message.
        idle_timeout: `handle_info` receives `TIMEOUT` after each idle period of this length.
        hibernate_after: The server releases its task after it has been idle for this long.
        context: With `"sender"`, each message is handled in a copy of its sender's context
            variables. With `"server"`, the default, all of them share the server's.
    """

    handler_timeout: float
    idle_timeout: float
    hibernate_after: float
    context: HandlerContext


class ProcessOptions(MailboxOptions, ServerOptions, total=False):
    """`MailboxOptions`, `ServerOptions`, and the options of a process that is not a block.

    Attributes:
        shutdown: The seconds allowed for a stop (5 for a worker), `math.inf` or `"infinity"` (the
            default for a supervisor), or `"brutal_kill"`.
        graceful: Whether it is asked to stop, rather than cancelled. By default true for a
            server, and for a function once it uses `stop_requested` or `move_on_at_stop`.
        start_timeout: The seconds allowed for a start. No limit by default.
        debug: Any of `"trace"`, `"log"`, `"statistics"`, and a `Path` to log to.
    """

    shutdown: float | Literal["brutal_kill", "infinity"]
    graceful: bool | None
    start_timeout: float
    debug: Sequence[DebugOption]


class ChildOptions(ProcessOptions, total=False):
    """`ProcessOptions`, and the options that its supervisor reads.

    Attributes:
        id: Distinguishes it from its siblings. By default its name, or else its class or function.
        restart: `"permanent"` (the default) is always restarted, `"transient"` only after a
            crash, and `"temporary"` never.
        significant: Whether its exit can shut its supervisor down. See `auto_shutdown`.
        backoff: Delays between its restarts. None by default.
        keep_mailbox: Whether a restart moves the messages that had not begun to the new
            instance. Default false.
        type: `"worker"` or `"supervisor"`. Derived from the target.
        modules: The modules whose upgrade applies to it. Derived from the target.
    """

    id: object
    restart: Restart
    significant: bool
    backoff: Backoff | None
    keep_mailbox: bool
    type: ChildType
    modules: Iterable[str | ModuleType]


def _check_shutdown(name: str, value: object) -> object:
    if not isinstance(value, str):
        return check_seconds(name, value)
    if value not in ("brutal_kill", "infinity"):
        raise ValueError(
            f"{name} must be seconds, 'brutal_kill' or 'infinity', not {safe_repr(value)}"
        )
    return inf if value == "infinity" else value


def _check_debug_option(name: str, value: object) -> object:
    if isinstance(value, os.PathLike):
        return Path(os.fsdecode(value))  # Settings are hashed, and `value` may be unhashable.
    return make_choice_validator(DebugSwitch)(name, value)


def _check_module(name: str, value: object) -> object:
    if isinstance(value, ModuleType):
        return value.__name__
    return make_type_validator(str, "a module or its name")(name, value)


_check_bool = make_type_validator(bool, "True or False")
MAILBOX_VALIDATORS: dict[str, Validator] = {
    "name": make_type_validator(str | Via | Global | None, "a str, a Via or a Global"),
    "trap_exit": _check_bool,
    "mailbox_size": make_int_validator(1),
    "on_full": make_choice_validator(OnFull),
}
SERVER_VALIDATORS: dict[str, Validator] = {
    "handler_timeout": check_positive_seconds,
    "idle_timeout": check_positive_seconds,
    "hibernate_after": check_seconds,
    "context": make_choice_validator(HandlerContext),
}
PROCESS_VALIDATORS: dict[str, Validator] = {
    **MAILBOX_VALIDATORS,
    **SERVER_VALIDATORS,
    "shutdown": _check_shutdown,
    "graceful": make_type_validator(bool | None, "True or False"),
    "start_timeout": check_seconds,
    "debug": make_list_validator(_check_debug_option),
}
CHILD_VALIDATORS: dict[str, Validator] = {
    **PROCESS_VALIDATORS,
    "id": check_hashable,
    "restart": make_choice_validator(Restart),
    "significant": _check_bool,
    "backoff": make_type_validator(Backoff | None, "a Backoff"),
    "keep_mailbox": _check_bool,
    "type": make_choice_validator(ChildType),
    "modules": make_list_validator(_check_module),
}
