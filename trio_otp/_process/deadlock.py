"""Finding cycles of processes that wait for each other.

`Endpoint.waiting_on` is an edge: a call, or a collection of processes. Each edge is checked as it
is added, so a cycle is broken as it forms, and a search seldom goes past its first step.

A request in a pool's queue needs only one of the workers, and the consumer of `map_tasks` only one
of the tasks. Their edges lead to an `AnyOf`, which is part of a cycle only if no member can run.

A supervisor may wait for thousands of children at once. Visiting them all for each new call would
take quadratic time, so a "wide" edge gets only a membership test. The cycles that pass through
its members are found by one `_DeferredCheck`, shared by all the calls of a short interval.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Final

from .._util.timer_queue import TimerCallback, TimerQueue
from .endpoint import Endpoint, PendingCall
from .errors import Deadlock

_MAX_EDGE_WIDTH: Final = 32
# The delay is proportional to the cost of the check, which bounds its share of the CPU.
_CHECK_DELAY_PER_PROCESS: Final = 20e-6
_MAX_ANY_OF_DEPTH: Final = 32  # Bounds the recursion through nested pools and `map_tasks` blocks.


class AnyOf(Endpoint):
    """A node of the wait graph that waits for whichever of its members proceeds first.

    `get_members` is called during a search, so it may be a generator: most searches read only the
    first member. `None` is a member that can proceed without any process's main task.
    """

    __slots__ = ("_path", "get_members", "unblocked_candidates")

    def __init__(self, path: str, get_members: Callable[[], Iterable[Endpoint | None]]) -> None:
        self._path = path
        self.get_members = get_members
        # The members that a long search did not find blocked. The next search reads them first,
        # so that it takes linear time, not quadratic, for the members to block one by one.
        self.unblocked_candidates: list[Endpoint] = []

    @property
    def path(self) -> str:
        return self._path


def get_pending_call(waiter: Endpoint) -> PendingCall | None:
    """Return the call that the main task of `waiter` is blocked on, if any."""
    edge = waiter.waiting_on
    return None if isinstance(edge, Collection) else edge


def _get_awaited(waiter: Endpoint) -> Collection[Endpoint]:
    edge = waiter.waiting_on
    if edge is None or isinstance(edge, Collection):
        return edge or ()
    return () if edge._blocked_by is None else (edge._blocked_by,)


def _are_all_members_blocked(any_of: AnyOf, blocked: set[Endpoint], depth: int = 0) -> bool:
    """Whether each member waits for `any_of` or one of `blocked`. If so, extend `blocked`."""
    if depth == _MAX_ANY_OF_DEPTH:
        return False
    assumed = blocked | {any_of}
    candidates = any_of.unblocked_candidates
    while candidates:
        if candidates[-1].whereis() is not None and not _is_blocked(candidates[-1], assumed, depth):
            return False
        candidates.pop()
    members = iter(any_of.get_members())
    for index, member in enumerate(members):
        if member is None or not _is_blocked(member, assumed, depth):
            if index > _MAX_EDGE_WIDTH:
                candidates += filter(None, (member, *members))
            return False
    blocked |= assumed
    return True


def _is_blocked(first: Endpoint, blocked: set[Endpoint], depth: int) -> bool:
    reached, frontier = {first}, [first]
    while frontier:
        waiter = frontier.pop()
        if waiter in blocked:
            return True
        if isinstance(waiter, AnyOf):
            if _are_all_members_blocked(waiter, blocked, depth + 1):
                return True
        elif len(awaited := _get_awaited(waiter)) > _MAX_EDGE_WIDTH:
            if any(other in awaited for other in blocked):
                return True
        else:
            frontier += [other for other in awaited if other not in reached]
            reached.update(awaited)
    return False


def _build_chain(predecessors: dict[Endpoint, Endpoint | None], last: Endpoint) -> list[Endpoint]:
    chain = [last]
    while (previous := predecessors[chain[-1]]) is not None:
        chain.append(previous)
    return chain[::-1]


def find_wait_chain(first: Endpoint, last: Endpoint) -> list[Endpoint] | None:
    """Return the processes through which `first` waits for `last`, including both."""
    predecessors: dict[Endpoint, Endpoint | None] = {first: None}
    frontier = [first]
    while frontier and last not in predecessors:
        waiter = frontier.pop()
        awaited = _get_awaited(waiter)
        if isinstance(waiter, AnyOf):
            if _are_all_members_blocked(waiter, {last}):
                awaited = list(filter(None, waiter.get_members()))
        elif last in awaited:
            awaited = (last,)
        elif len(awaited) > _MAX_EDGE_WIDTH:
            _DeferredCheck(waiter).schedule(len(awaited) * _CHECK_DELAY_PER_PROCESS)
            continue
        for other in awaited:
            if other not in predecessors:
                predecessors[other] = waiter
                frontier.append(other)
    return _build_chain(predecessors, last) if last in predecessors else None


def make_deadlock_error(chain: list[Endpoint]) -> Deadlock:
    """Return the error for a `chain` whose last process is about to wait for its first."""
    cycle = " -> ".join(process.path for process in [chain[-1], *chain])
    return Deadlock(f"deadlock: {chain[-1].path} would wait for itself: {cycle}")


def _abort_last_call(chain: list[Endpoint]) -> None:
    for process in reversed(chain[:-1]):
        if (call := get_pending_call(process)) is not None:
            call._abort_for_deadlock(make_deadlock_error(chain))
            return


def break_cycle(waiter: Endpoint, awaited: Endpoint) -> None:
    """`waiter` must wait for `awaited`, so fail a call through which `awaited` waits for it."""
    if (chain := find_wait_chain(awaited, waiter)) is not None:
        _abort_last_call(chain)


def fail_call_in_cycle(caller: PendingCall) -> None:
    """Fail `caller` if the process that it is now blocked by is waiting for it."""
    waiter = None if caller.pid is None else caller.pid._endpoint
    if waiter is not None and waiter.waiting_on is caller and caller._blocked_by is not None:
        chain = find_wait_chain(caller._blocked_by, waiter)
        if chain is not None:
            caller._abort_for_deadlock(make_deadlock_error(chain))


def check_call_soon(caller: PendingCall, timers: TimerQueue) -> None:
    """`fail_call_in_cycle` for a call that is being sent, and so is not an edge yet.

    It becomes one only if a main task has sent it, which is known once the sender is suspended.
    """
    if caller.pid is None or caller._blocked_by is None:
        return
    if find_wait_chain(caller._blocked_by, caller.pid._endpoint) is not None:
        timers.schedule(TimerCallback(partial(fail_call_in_cycle, caller)), timers.now())


@dataclass(frozen=True, slots=True)
class _DeferredCheck:
    """Breaks the cycles through the wide edge of `waiter`. Equal checks share one timer."""

    waiter: Endpoint

    def schedule(self, delay: float) -> None:
        timers = self.waiter.timers
        if timers.get_deadline(self) == inf:
            timers.schedule(self, timers.now() + delay)

    def _on_timeout(self) -> None:
        predecessors: dict[Endpoint, Endpoint | None] = {self.waiter: None}
        reached = [self.waiter]
        for process in reached:
            for other in _get_awaited(process):
                if other not in predecessors:
                    predecessors[other] = process
                    reached.append(other)
        # Farthest first: failing the last call of a cycle lets the earlier ones complete.
        for process in reversed(reached):
            call = get_pending_call(process)
            if call is None or call._blocked_by is None:
                continue
            if (chain := find_wait_chain(call._blocked_by, self.waiter)) is not None:
                chain += _build_chain(predecessors, process)[1:]
                call._abort_for_deadlock(make_deadlock_error(chain))
