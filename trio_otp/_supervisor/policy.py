"""The decisions of a supervisor, as functions of plain values. Nothing here uses trio.

A supervisor makes two decisions on an exit. `should_restart` or `should_retry_start` is evaluated
in the scheduler step of the exit, so that messages can wait for the next instance. `decide_exit`
is evaluated when the exit reaches the front of the supervisor's mailbox, like `do_restart` in
OTP's `supervisor.erl`.
"""

from __future__ import annotations

import enum
import random
from collections import deque
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from .._process.backoff import Backoff
from .._process.options import Restart
from .._process.reasons import is_normal_exit

T = TypeVar("T")
Strategy: TypeAlias = Literal["one_for_one", "one_for_all", "rest_for_one"]
AutoShutdown: TypeAlias = Literal["never", "any_significant", "all_significant"]
RestartLimit: TypeAlias = Literal["per_child", "shared"]
# How a child was added.
Role: TypeAlias = Literal[
    "declared",  # By `children()`.
    "added",  # By `start_child` or `get_or_start`.
    "keyed",  # By a message to a `Keyed` address.
    "task",  # By `start_soon` or `start`.
    "unordered_task",  # By `temporary.start_soon`, `start_task` or `map_tasks`.
]
Decision: TypeAlias = Literal["restart", "leave", "remove", "fail_start", "give_up", "shut_down"]


class SupervisorFlags(NamedTuple):
    """The options of a supervisor. Each type of supervisor sets some of them."""

    max_restarts: int = 0
    max_seconds: float = 0
    restart_limit: RestartLimit = "shared"
    strategy: Strategy = "one_for_one"
    auto_shutdown: AutoShutdown = "never"
    max_children: int | None = None


class StartCause(enum.Enum):
    """Why a child's current or next start happens."""

    FIRST = True, False
    FIRST_RETRY = True, True  # The first start failed, and the child has a backoff.
    MANUAL = False, False  # `restart_child`. It is also the value while no start is pending.
    RESTART = False, True

    def __init__(self, is_first_start: bool, is_automatic: bool) -> None:
        self.is_first_start = is_first_start
        self.is_automatic = is_automatic


def should_restart(restart: Restart, reason: object) -> bool:
    return restart == "permanent" or (restart == "transient" and not is_normal_exit(reason))


def should_retry_start(cause: StartCause, has_backoff: bool, is_name_conflict: bool) -> bool:
    """A requested start is retried only with a backoff, and not if its name is in use."""
    return cause.is_automatic or (has_backoff and not is_name_conflict)


def decide_exit(
    flags: SupervisorFlags,
    role: Role,
    cause: StartCause,
    *,
    needs_restart: bool,
    is_within_limit: bool,
    is_significant: bool,
    other_significant_count: int,
) -> Decision:
    """Return what the supervisor does after a child's exit.

    `"leave"` leaves the child stopped, and `"remove"` deletes one that exceeded its own limit.
    The supervisor itself stops for `"give_up"` (the restart limit) and `"shut_down"`
    (`auto_shutdown`).
    """
    if not needs_restart:
        is_last = flags.auto_shutdown == "all_significant" and not other_significant_count
        ends_supervisor = is_last or flags.auto_shutdown == "any_significant"
        return "shut_down" if is_significant and ends_supervisor else "leave"
    if is_within_limit:
        return "restart"
    if cause.is_first_start:
        return "fail_start"  # It has never run, so its starter gets the error.
    if flags.restart_limit == "per_child" and role in ("added", "keyed"):
        return "remove"
    return "give_up"


def select_restart_group(strategy: Strategy, children: Iterable[T], failed: T) -> list[T]:
    """Return the children that are restarted with `failed`, in start order."""
    if strategy == "one_for_one":
        return [failed]
    ordered = list(children)
    return ordered if strategy == "one_for_all" else ordered[ordered.index(failed) :]


class Intensity:
    """The times of the recent restarts of one supervisor, or of one child."""

    __slots__ = ("_times",)

    def __init__(self) -> None:
        self._times: deque[float] = deque()

    def record_restart(self, now: float, max_restarts: int, max_seconds: float) -> bool:
        """Count one more restart, and return whether it is within the limit."""
        self._times.append(now)
        while self._times[0] < now - max_seconds:
            self._times.popleft()
        return len(self._times) <= max_restarts


class BackoffState:
    """The position of one child in its sequence of delays."""

    __slots__ = ("_attempt_count", "_last_delay")

    def __init__(self) -> None:
        self._attempt_count = 0
        self._last_delay = 0.0

    def compute_next_delay(self, backoff: Backoff, uptime: float | None) -> float | None:
        """Return the delay before the next attempt, or `None` if `max_attempts` is exceeded.

        `uptime` is how long the last instance ran, or `None` if it failed to start.
        """
        if uptime is not None and uptime >= backoff.reset_after:
            self._attempt_count = 0
        self._attempt_count += 1
        if backoff.max_attempts is not None and self._attempt_count > backoff.max_attempts:
            return None
        delay = self._last_delay * backoff.factor if self._attempt_count > 1 else backoff.initial
        self._last_delay = min(delay, backoff.maximum)
        return self._last_delay * (1 - backoff.jitter * random.random())
