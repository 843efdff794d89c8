"""The outgoing half of a connection to another runtime.

Every message for the peer passes through one outbox, which orders casts, calls, replies, exit
signals and monitor notifications relative to each other.
"""

from __future__ import annotations

import itertools
from collections import Counter
from typing import NamedTuple, Protocol

from .._process.endpoint import ExitListener, PendingCall, Pid
from .._process.errors import ProcessExited
from .._process.runtime import Runtime
from .._util.formatting import format_id
from .links import LinkTable
from .outbox import Outbox
from .protocol import Call, Cast, ExportedPid, Message, Target, ValueCodec, decode_batch


class PidTable(Protocol):
    """The part of `Identities` that sending needs."""

    runtime: Runtime
    codec: ValueCodec
    peers: dict[str, Peer]

    def export_pid(self, pid: Pid) -> ExportedPid: ...

    def get_remote_pid(self, peer: Peer, key: Target, remote_path: str = "") -> Pid: ...


class BlockedSend(NamedTuple):
    target: Target
    data: bytes
    is_call: bool


class Peer:
    """It is listed in `pids.peers` from its creation until `close`."""

    def __init__(
        self, name: str, incarnation: str, pids: PidTable, codec: ValueCodec, outbox: Outbox
    ) -> None:
        self.name = name
        self.incarnation = incarnation
        self.pids = pids
        self.codec = codec
        self.outbox = outbox
        self.is_up = True
        self.is_trusted = False  # Whether it accepts system messages beyond `SYSTEM_KINDS`.
        self.request_ids = itertools.count(1)
        self.full_targets: set[Target] = set()  # the peer's mailboxes that have no capacity
        self.blocked_sends: dict[PendingCall, BlockedSend] = {}
        self.calls: dict[int, PendingCall] = {}
        self.monitors: dict[int, tuple[ExitListener, Target]] = {}
        self.monitor_ids: dict[tuple[ExitListener, Target], int] = {}
        self.links = LinkTable()
        pids.peers[incarnation] = self

    def send(self, message: Message) -> None:
        self.outbox.append(self.outbox.encode(message))

    def on_batch_written(self) -> None:
        """Release the oldest batch, which the transport has written."""
        if not self.is_up:
            return
        self.outbox.pop_batch()
        if self.blocked_sends:
            self.flush_blocked_sends()

    def flush_blocked_sends(self) -> None:
        """Send, oldest first, each blocked message for which there is capacity."""
        for caller, (target, data, is_call) in list(self.blocked_sends.items()):
            if self.outbox.free_bytes <= 0:
                return
            if target not in self.full_targets:
                del self.blocked_sends[caller]
                self.outbox.append(data)
                if not is_call:
                    caller.reply(None)

    def close(self, in_flight_count: int, reason: object) -> None:
        """Report the unsent casts, and end every call, monitor and link with `reason`."""
        for _ in range(in_flight_count):
            self.outbox.pop_batch()
        self.is_up = False
        del self.pids.peers[self.incarnation]
        unsent_call_ids = self._discard_unsent_messages()
        for caller, blocked_send in list(self.blocked_sends.items()):
            if not blocked_send.is_call:  # `cast_wait` resolves its address again after this.
                caller._fail(ProcessExited(None, reason, begun=False))
        for call_id, caller in list(self.calls.items()):
            pid = None if caller._holder is None else caller._holder.get_last_pid()  # type: ignore[attr-defined]
            was_sent = call_id not in unsent_call_ids and caller not in self.blocked_sends
            caller._fail(ProcessExited(pid, reason, begun=was_sent))
        monitors = list(self.monitors.values())
        self.monitors.clear()
        self.monitor_ids.clear()
        for listener, key in monitors:
            listener._on_exit(self.pids.get_remote_pid(self, key), reason)
        for local_pid, remote_pid in self.links.drain():
            local_pid._endpoint.on_link_exit(remote_pid, reason)

    def _discard_unsent_messages(self) -> set[int]:
        """Return the ids of the calls among them. Decoding them spares `send` all bookkeeping."""
        call_ids = set()
        cast_counts: Counter[str] = Counter()
        for batch in self.outbox.close():
            for message in decode_batch(batch):
                if type(message) is Cast:
                    cast_counts[message.kind] += 1
                elif type(message) is Call:
                    call_ids.add(message.id)
        if cast_counts:
            kinds = ", ".join(
                f"{count:,} {format_id(kind)}" for kind, count in cast_counts.most_common(5)
            )
            detail = f"the node went down before they were sent: {kinds}"
            self.pids.runtime.reporter.report_dropped(
                None, f"node {self.name}", "no_process", cast_counts.total(), detail
            )
        return call_ids
