"""Applying a supervisor's decision on an exit: the handlers of its exit and retry messages."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable
from typing import Final

from trio.lowlevel import enable_ki_protection

from .._process.errors import MaxRestartsExceeded, StartFailed
from .._process.events import ChildRemoved
from .._process.reasons import UNSET
from .._process.transfer import enter_backoff
from .._server.loop import DispatchTable
from .._util.timer_queue import TimerCallback
from . import policy
from .child import Child
from .policy import StartCause
from .process import CHILD_EXITED, RETRY, ChildExit, SupervisorProcess

_CLUSTER_POLL_SECONDS: Final = 0.05


@enable_ki_protection
def handle_child_exit(
    supervisor: SupervisorProcess, child_exit: ChildExit
) -> Awaitable[None] | None:
    child, pid, reason = child_exit.child, child_exit.pid, child_exit.reason
    if child_exit.generation != child.generation:
        return None
    needs_restart = child.next_process is not None  # `on_child_exited` has decided this.
    is_within_limit, delay = (
        _record_restart(supervisor, child_exit) if needs_restart else (True, None)
    )
    if supervisor.is_shutting_down:
        if delay is not None and supervisor.restarts_during_shutdown(child):
            supervisor.publish_decision(child, pid, reason, "restart", delay)
            child.count_restart()
            child.start_cause = StartCause.RESTART
            schedule_restart(supervisor, child, [child], delay)
        elif needs_restart:
            child.cancel_restart()
        return None
    significant_children = supervisor.children.significant_children
    decision = policy.decide_exit(
        supervisor.flags,
        child.role,
        child.start_cause,
        needs_restart=needs_restart,
        is_within_limit=is_within_limit,
        is_significant=child.spec._settings.significant,
        other_significant_count=len(significant_children) - (child in significant_children),
    )
    match decision:
        case "restart":
            supervisor.publish_decision(child, pid, reason, "restart", delay or 0)
            return _restart_child(supervisor, child, delay)
        case "fail_start":
            pending_starts = child.restart_state.pending_starts
            supervisor.handle_start_failure(child, StartFailed(child.path, child.spec.id, reason))
            if pending_starts and not supervisor.is_shutting_down:
                return supervisor.start_children(pending_starts)
        case "remove":
            limit = _format_limit(supervisor, child)
            supervisor.runtime.reporter.publish(
                ChildRemoved(pid, child.path, supervisor.path, reason, limit)
            )
            supervisor.mark_stopped(child)
        case "give_up":
            supervisor.publish_decision(child, pid, reason, decision)
            supervisor.owner.on_supervisor_shutdown(
                _make_restart_limit_error(supervisor, child, reason)
            )
            child.cancel_restart()
            supervisor.stop_self()
        case "leave" | "shut_down":
            supervisor.mark_stopped(child)
            supervisor.publish_decision(child, pid, reason, decision)
            if decision == "shut_down":
                supervisor.owner.on_supervisor_shutdown(None)
                supervisor.stop_self()
    return None


def _record_restart(
    supervisor: SupervisorProcess, child_exit: ChildExit
) -> tuple[bool, float | None]:
    """Count a restart. Return whether it is within the limit, and its backoff delay."""
    if not child_exit.counts_toward_limit:
        return True, None
    child, flags = child_exit.child, supervisor.flags
    restart_state = child.get_restart_state()
    if (backoff := child.spec._settings.backoff) is not None:
        restart_state.backoff = restart_state.backoff or policy.BackoffState()
        delay = restart_state.backoff.compute_next_delay(backoff, child_exit.uptime)
        return delay is not None, delay
    intensity = supervisor.intensity
    if flags.restart_limit == "per_child":
        intensity = restart_state.intensity = restart_state.intensity or policy.Intensity()
    now = supervisor.timers.now()
    return intensity.record_restart(now, flags.max_restarts, flags.max_seconds), None


def _restart_child(
    supervisor: SupervisorProcess, child: Child, delay: float | None
) -> Awaitable[None] | None:
    child.count_restart()
    is_first_start = child.start_cause.is_first_start
    child.start_cause = StartCause.FIRST_RETRY if is_first_start else StartCause.RESTART
    if not supervisor.restarts_without_siblings(child):
        return supervisor.restart_group(child, delay)
    if delay is not None:
        schedule_restart(supervisor, child, [child], delay)
    elif not defer_until_cluster_ready(supervisor, child, (child,)):
        supervisor.start_one_child(child)
    return None


def _format_limit(supervisor: SupervisorProcess, child: Child) -> str:
    if child.spec.backoff is not None:
        return f"max_attempts={child.spec.backoff.max_attempts}"
    flags = supervisor.flags
    return f"max_restarts={flags.max_restarts} in max_seconds={flags.max_seconds}"


def _make_restart_limit_error(
    supervisor: SupervisorProcess, child: Child, reason: object
) -> MaxRestartsExceeded:
    limit = _format_limit(supervisor, child)
    summary = f"{supervisor.path} exceeded {limit}; the last exit was that of {child.path}"
    if (inner_error := child.restart_state.restart_limit_error) is not None:
        summary, reason = f"{summary}, which exceeded its own limit", inner_error.reason
    return MaxRestartsExceeded(summary, reason)


def schedule_restart(
    supervisor: SupervisorProcess, child: Child, pending_starts: list[Child], delay: float
) -> None:
    """Start `pending_starts`, which includes `child`, after a backoff of `delay`."""
    for pending_child in pending_starts:
        enter_backoff(pending_child.prepare_next_process())
    _schedule_retry(supervisor, child, pending_starts, delay)


def defer_until_cluster_ready(
    supervisor: SupervisorProcess, child: Child, pending_starts: Iterable[Child]
) -> bool:
    """Postpone a restart that would block the supervisor on a global name."""
    if not (supervisor.needs_unavailable_cluster(child) and child.start_cause.is_automatic):
        return False
    _schedule_retry(supervisor, child, list(pending_starts), _CLUSTER_POLL_SECONDS)
    return True


def _schedule_retry(
    supervisor: SupervisorProcess, child: Child, pending_starts: list[Child], delay: float
) -> None:
    child.start_waiters = [caller for caller in child.start_waiters or () if caller.waiting]
    for caller in child.start_waiters:
        supervisor.defer_call(caller)
    child.transition("restarting")
    envelope = (RETRY, (child, child.generation), None)

    def deliver_retry() -> None:
        if supervisor.exit_reason is UNSET:
            supervisor.deliver(envelope)
        else:
            supervisor.dispatch_now(envelope)  # The loop has returned.

    restart_state = child.get_restart_state()
    restart_state.pending_starts = pending_starts
    restart_state.retry_timer = TimerCallback(deliver_retry)
    supervisor.timers.schedule(restart_state.retry_timer, supervisor.timers.now() + delay)


@enable_ki_protection
def handle_retry(
    supervisor: SupervisorProcess, child: Child, generation: int
) -> Awaitable[None] | None:
    pending_starts = child.restart_state.pending_starts
    if generation != child.generation or not pending_starts:
        return None
    if supervisor.is_shutting_down:
        if not supervisor.restarts_during_shutdown(child):
            return None
        pending_starts = [child]
    child.cancel_retry()
    child.transition("waiting")
    if defer_until_cluster_ready(supervisor, child, pending_starts):
        return None
    if pending_starts != [child]:
        return supervisor.start_children(pending_starts)
    child.start()  # Without waiting, so that a slow attempt does not delay its siblings.
    return None


RESTART_TABLE: Final[DispatchTable] = {CHILD_EXITED: handle_child_exit, RETRY: handle_retry}
