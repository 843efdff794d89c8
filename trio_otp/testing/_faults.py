"""Fault injection: kills one given child, or random children at intervals."""

from __future__ import annotations

import contextlib
import random
from collections.abc import AsyncIterator, Callable
from math import inf

import trio

from .._process.addresses import Address, resolve_address
from .._process.api import send_exit
from .._process.endpoint import Pid
from .._process.errors import NoProcess, ProcessExited
from .._process.process import Process
from .._process.reasons import KILL
from .._snapshot import ProcessInfo, Snapshot, snapshot
from .._supervisor.child import Child
from .._util.formatting import safe_repr
from .._util.validation import check_seconds
from ..events import Event, ProcessStarted, subscribe
from ..sys import get_state
from ._crashes import allow_crashes

_RECOVERY_POLL_SECONDS = 0.5


async def kill(child: Address, *, timeout: float = 5) -> Pid:
    """Kill a supervised child, and return its replacement once that has started.

    The siblings that were restarted along with it have started too, unless one is in backoff.

    Raises:
        NoProcess: No process is running at `child`.
        ValueError: It has no supervisor, or is temporary. It has not been killed.
        AssertionError: No replacement started within `timeout` seconds.
    """
    __tracebackhide__ = True
    check_seconds("timeout", timeout)
    await trio.lowlevel.checkpoint_if_cancelled()
    process = resolve_address(child)
    if not isinstance(process, Process) or process.whereis() is None:
        raise NoProcess(f"no process is running on this node at {process.path}")
    path, child_record = process.path, process.owner
    if not isinstance(child_record, Child) or child_record.spec.restart == "temporary":
        raise ValueError(
            f"{path} is temporary or unsupervised, so it would not restart: "
            f"use send_exit(address, KILL)"
        )
    supervisor = child_record.supervisor.pid
    ancestors: list[Pid] = []
    replaced = trio.Event()

    def on_event(event: Event) -> None:
        if not isinstance(event, ProcessStarted) or event.path != path or ancestors:
            return
        # Dynamic children can share a path. The path alone identifies the replacement only if the
        # supervisor has exceeded its restart limit and was itself replaced.
        if event.pid is not None and (
            event.pid._endpoint is child_record.process or not supervisor.alive
        ):
            ancestors.extend(_get_ancestors(event.pid))
            replaced.set()

    with subscribe(on_event), trio.move_on_after(timeout):
        send_exit(process.pid, KILL)
        await replaced.wait()
        for ancestor in ancestors[1:]:
            # A supervisor reads this request only when it has finished the restart.
            with contextlib.suppress(NoProcess, ProcessExited):
                await get_state(ancestor, timeout=inf)
        return ancestors[0]
    outcome = "its siblings were still restarting" if ancestors else "it had no replacement"
    raise AssertionError(
        f"kill of {path} timed out after timeout={timeout} s, as {outcome}:\n{snapshot()}"
    )


def _get_ancestors(pid: Pid) -> list[Pid]:
    """Return `pid`, then its supervisors up to the root."""
    pids = [pid]
    while isinstance(child_record := getattr(pids[-1]._endpoint, "owner", None), Child):
        pids.append(child_record.supervisor.pid)
    return pids


def _is_worker(info: ProcessInfo) -> bool:
    return info.type == "worker"


@contextlib.asynccontextmanager
async def chaos(
    tree: Address,
    *,
    seed: int,
    interval: float = 2,
    victims: Callable[[ProcessInfo], object] = _is_worker,
    timeout: float = 60,
) -> AsyncIterator[list[str]]:
    """Kill random processes under `tree` during an `async with`, then wait until it is healthy.

    A process may crash meanwhile with `ProcessExited` or `NoProcess`, as the caller of a killed
    process does. Any other crash is still unexpected. It yields a list that receives the killed
    paths. An exception that leaves the block gets a note with the seed and the kills.

    Args:
        tree: The supervisor, which is never killed itself.
        seed: Determines when kills occur and which processes are killed.
        interval: Kills are `interval` to `2 * interval` seconds apart. The default keeps them
            within the default restart limit.
        victims: A predicate for the snapshot entries that may be killed. The default is workers.
        timeout: The seconds to wait for the tree to recover after the body.

    Raises:
        NoProcess: `tree` is not running.
        AssertionError: Nothing was killed, or the tree did not recover.
    """
    __tracebackhide__ = True
    if not isinstance(seed, int):
        raise TypeError(f"seed must be an int, not {safe_repr(seed)}")
    if not 0 < check_seconds("interval", interval) < inf:
        raise ValueError(f"interval must be finite and more than 0, not {interval!r}")
    check_seconds("timeout", timeout)
    snapshot(tree)
    await trio.lowlevel.checkpoint()
    killed_paths: list[str] = []
    failure: BaseException | None = None
    with allow_crashes((ProcessExited, NoProcess)):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                _kill_periodically, tree, random.Random(seed), interval, victims, killed_paths
            )
            try:
                yield killed_paths
            except trio.Cancelled:
                raise
            except BaseException as error:
                failure = error  # Raised outside the nursery, which would wrap it in a group.
            nursery.cancel_scope.cancel()
        failure = failure or await _check_recovery(tree, killed_paths, timeout)
    if failure is not None:
        last_paths = ", ".join(killed_paths[-10:]) or "none"
        failure.add_note(
            f"chaos with seed {seed} made {len(killed_paths)} kill(s); the last: {last_paths}"
        )
        raise failure


def _take_snapshot(tree: Address) -> Snapshot:
    try:
        return snapshot(tree)
    except NoProcess:  # A supervisor above it is restarting it.
        return Snapshot(())


async def _kill_periodically(
    tree: Address,
    rng: random.Random,
    interval: float,
    victims: Callable[[ProcessInfo], object],
    killed_paths: list[str],
) -> None:
    while True:
        await trio.sleep(interval * (1 + rng.random()))
        # Drawn even if there is no candidate, so that later times depend only on the seed.
        fraction = rng.random()
        candidates = [
            (info.path, info.pid)
            for info in _take_snapshot(tree)
            if info.depth and info.pid is not None and info.status != "stopping" and victims(info)
        ]
        if candidates:
            # The order of dynamic children depends on trio's scheduler, not on the seed.
            candidates.sort(key=lambda candidate: candidate[0])
            path, pid = candidates[int(fraction * len(candidates))]
            killed_paths.append(path)
            send_exit(pid, KILL)


async def _check_recovery(
    tree: Address, killed_paths: list[str], timeout: float
) -> AssertionError | None:
    if not killed_paths:
        return AssertionError(
            "chaos killed nothing: let the body run for longer, shorten interval=, "
            "or widen victims="
        )
    changed = trio.Event()
    with subscribe(lambda event: changed.set()), trio.move_on_after(timeout):
        while not _take_snapshot(tree).healthy:
            changed = trio.Event()
            # The entries of an isolated subtree change shortly after its events.
            with trio.move_on_after(_RECOVERY_POLL_SECONDS):
                await changed.wait()
    if (final_snapshot := _take_snapshot(tree)).healthy:
        return None
    return AssertionError(
        f"the tree did not recover from chaos within timeout={timeout} s:\n{final_snapshot}"
    )
