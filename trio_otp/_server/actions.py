"""The return values of callbacks: a reply, and the server's next action."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeAlias, TypeVar

from .._process.reasons import NORMAL, Constant
from .._util.validation import check_seconds

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, slots=True)
class Continue:
    """Run `handle_continue(value)` next, before any message."""

    value: object


@dataclass(frozen=True, slots=True)
class Timeout:
    """Deliver `TIMEOUT` to `handle_info` if no message arrives within `seconds`."""

    seconds: float

    def __post_init__(self) -> None:
        check_seconds("seconds", self.seconds)


@dataclass(frozen=True, slots=True)
class Stop:
    """Run `terminate(reason)` and exit."""

    reason: object = NORMAL


class Hibernate(Constant):
    HIBERNATE = enum.auto()


class IdleTimeout(Constant):
    TIMEOUT = enum.auto()


HIBERNATE: Final = Hibernate.HIBERNATE
"""Release the task and the buffers until the next message arrives."""
TIMEOUT: Final = IdleTimeout.TIMEOUT
"""The message that `handle_info` gets when a `Timeout` or `idle_timeout` expires."""

Action: TypeAlias = Continue | Timeout | Stop | Hibernate
Step: TypeAlias = Continue | Timeout | Stop | Hibernate | None
"""The server's next action. `None` waits for the next message."""


class Reply(Generic[T_co]):
    """Reply to the caller with `value`, and then apply `then`.

    If that is `Stop`, the reply is sent after `terminate`.
    """

    __slots__ = ("then", "value")

    def __init__(self, value: T_co, then: Step = None) -> None:
        self.value = value
        self.then = then

    def __repr__(self) -> str:
        return f"Reply({self.value!r}, then={self.then!r})"


class NoReply(Reply[Any]):
    """Leave the caller waiting for `caller.reply(value)`, and apply `then`.

    It is a `Reply` to type checkers, so `-> Reply[int]` means "an int, now or later".
    """

    __slots__ = ()

    def __init__(self, then: Step = None) -> None:
        self.value = None
        self.then = then

    def __repr__(self) -> str:
        return f"NoReply(then={self.then!r})"


ACTION_TYPES: Final = (Continue, Timeout, Stop, Hibernate)


@dataclass(frozen=True, slots=True)
class Downgrade:
    """Passed to `code_change` instead of the old version in a downgrade to `version`."""

    version: object
