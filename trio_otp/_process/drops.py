"""Accounting for the messages that a process has not handled when it exits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from .endpoint import Envelope, PendingCall, Pid, is_priority, is_system
from .errors import NoProcess, OtpError, ProcessExited
from .events import DropCause
from .reporter import Reporter, get_message_type


def fail_in_flight_calls(callers: Iterable[PendingCall], pid: Pid, reason: object) -> None:
    for caller in callers:
        if caller.waiting:
            caller._fail(ProcessExited(pid, reason, begun=True))
            # The traceback of `reason` holds `caller`, and the calling process may now crash too.
            caller.pid = None


def discard_messages(
    reporter: Reporter, envelopes: Iterable[Envelope], pid: Pid, reason: object, was_started: bool
) -> None:
    """Fail each waiting caller, and report the other messages as dropped."""
    message_counts: Counter[str] = Counter()
    notification_counts: Counter[str] = Counter()
    for envelope in envelopes:
        kind, _, caller = envelope
        if caller is not None and caller.waiting:
            caller._fail(_make_queued_call_error(pid, reason, was_started))
        elif not is_priority(kind):
            message_counts[get_message_type(envelope)] += 1
        elif not is_system(kind):
            notification_counts[get_message_type(envelope)] += 1
    reports: list[tuple[DropCause, Counter[str]]] = [
        ("exited" if was_started else "no_process", message_counts),
        ("late_notice", notification_counts),
    ]
    for cause, counts in reports:
        if counts:
            reporter.report_dropped(
                None,
                pid.path,
                cause,
                counts.total(),
                message_types=dict(counts),
                exit_reason=reason,
            )


def _make_queued_call_error(pid: Pid, reason: object, was_started: bool) -> OtpError:
    if was_started:
        return ProcessExited(pid, reason, begun=False)
    return NoProcess(f"{pid.path} was not restarted")
