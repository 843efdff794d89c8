"""Exit reasons, and how exceptions map to them."""

from __future__ import annotations

import enum
import sys
from dataclasses import dataclass
from typing import Final

from .._util.formatting import safe_repr
from .hosts import explain_asyncio_misuse


class Constant(enum.Enum):
    """A base for the package's named constants, which print as users write them."""

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


class Reason(Constant):
    """The predefined exit reasons."""

    NORMAL = enum.auto()
    SHUTDOWN = enum.auto()
    KILL = enum.auto()
    KILLED = enum.auto()
    NOPROC = enum.auto()
    NOCONNECTION = enum.auto()


NORMAL: Final = Reason.NORMAL
"""The process finished its work. Linked processes keep running."""
SHUTDOWN: Final = Reason.SHUTDOWN
"""The process was stopped on purpose. Linked processes stop too."""
KILL: Final = Reason.KILL
"""Given to `send_exit`, ends a process even if it traps exits."""
KILLED: Final = Reason.KILLED
"""The process was ended by `KILL`, by `brutal_kill` or by its shutdown deadline."""
NOPROC: Final = Reason.NOPROC
"""The process had already exited when it was linked or monitored."""
NOCONNECTION: Final = Reason.NOCONNECTION
"""The process's node is unreachable."""


class Unset(Constant):
    UNSET = enum.auto()


# Any value can be a reason, None included, so "no reason yet" needs its own marker.
UNSET: Final = Unset.UNSET


class Ignore(Constant):
    IGNORE = enum.auto()


IGNORE: Final = Ignore.IGNORE
"""Returned while starting: exit without running, and without counting as a failure."""


@dataclass(frozen=True, slots=True)
class Shutdown:
    """An exit reason that counts as `SHUTDOWN` and carries a detail."""

    detail: object


class Exit(Exception):
    """Raise it to end the current process with any value as the reason."""

    def __init__(self, reason: object = NORMAL) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return safe_repr(self.reason)


def is_normal_exit(reason: object) -> bool:
    """Whether `reason` is not logged as a crash and does not restart a transient child."""
    return reason is NORMAL or reason is SHUTDOWN or isinstance(reason, Shutdown)


def is_failure(error: BaseException) -> bool:
    """Whether `error` crashes one process. Others, such as `KeyboardInterrupt`, stop the tree."""
    if isinstance(error, Exception):
        return True
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_failure, error.exceptions))
    # asyncio never cancels a trio task, so its `CancelledError` has leaked from a library.
    # Importing asyncio only for this check would slow every program's start.
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and isinstance(error, asyncio.CancelledError)


def unwrap_exception_group(error: BaseException) -> BaseException:
    """Remove the groups that nurseries put around a single exception."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def get_exit_reason(error: BaseException) -> object:
    """Return the exit reason of a process whose code raised `error`."""
    if not is_failure(error):
        return SHUTDOWN
    error = unwrap_exception_group(error)
    explain_asyncio_misuse(error)
    return error.reason if isinstance(error, Exit) else error
