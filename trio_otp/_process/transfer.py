"""Moving queued messages from one instance of a child to the next."""

from __future__ import annotations

from .deadlock import fail_call_in_cycle
from .endpoint import ACKED_NOTIFICATION, Envelope, PendingCall, WaitingEnvelope, is_priority
from .process import Process
from .states import BACKOFF, PENDING
from .timers import Timer


def transfer_messages(
    source: Process, next_process: Process, *, wait_for_restart: bool = False
) -> None:
    """Move the messages that other processes sent to `source`, ahead of any in `next_process`.

    The messages that concern one instance stay in `source`, and so do those that a failed start
    sent to itself. With `wait_for_restart`, the moved messages stay queued during a backoff.
    """
    start_state = source.start_state
    self_sent_ids = () if start_state is None else set(map(id, start_state.self_sent))
    envelopes, blocked_senders = _remove_messages(source)
    later_envelopes, later_senders = _remove_messages(next_process)
    moved_callers = [*blocked_senders]
    for envelope in envelopes:
        kind, args, caller = envelope
        if _concerns_one_instance(envelope) or id(envelope) in self_sent_ids:
            Process.deliver(source, envelope, is_admitted=True)
            continue
        if caller is not None:
            caller._transfer(next_process, wait_for_restart)
            moved_callers.append(caller)
        elif wait_for_restart:
            envelope = WaitingEnvelope((kind, args, None))
        next_process.force_enqueue(envelope)
    for sender in blocked_senders:
        sender._transfer(next_process, wait_for_restart)
    _enqueue_again(next_process, later_envelopes, blocked_senders | later_senders)
    # The next instance waits for its supervisor, which may be waiting for one of these callers.
    for moved_caller in moved_callers:
        fail_call_in_cycle(moved_caller)


def _concerns_one_instance(envelope: Envelope) -> bool:
    kind, args, _ = envelope
    if kind == ACKED_NOTIFICATION and isinstance(args[1], Timer):
        return not args[1]._follows_restarts
    return is_priority(kind)


def enter_backoff(process: Process) -> None:
    """Until the start, reject the queued and future messages that do not wait for a restart."""
    if process.status is PENDING:
        process.transition(BACKOFF)
        _enqueue_again(process, *_remove_messages(process))


def leave_backoff(process: Process) -> None:
    if process.status is BACKOFF:
        process.transition(PENDING)


def _remove_messages(process: Process) -> tuple[list[Envelope], dict[PendingCall, Envelope]]:
    if not (process.queue_length or process.backlog.blocked_senders):
        return [], {}
    iterator, blocked_senders = process.drain()
    envelopes = list(iterator)
    process.current_envelope = None
    return envelopes, blocked_senders


def _enqueue_again(
    process: Process, envelopes: list[Envelope], blocked_senders: dict[PendingCall, Envelope]
) -> None:
    for envelope in envelopes:
        process.force_enqueue(envelope)
    for sender, envelope in blocked_senders.items():
        if envelope[2] is None:
            process.enqueue_or_block(envelope, sender)
        else:
            process.deliver(envelope)
