"""The one task that uses the writing connection, so a renewed lease also proves that it works."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from math import inf
from typing import Final

import trio

from .._process.runtime import current_runtime
from .._remote.dispatcher import Dispatcher
from .._remote.endpoints import RemoteEndpoint
from .._remote.peer import Peer
from .._remote.protocol import EMPTY_BATCH
from .._util.oneshot import OneShot
from . import _scripts
from ._broker import Broker
from ._connection import Argument, ReplyError
from ._lease import Lease, read_lease_clock
from ._wire import MAX_FRAME_OVERHEAD, encode_frame

_MAX_FRAMES_PER_WRITE: Final = 16  # for each member
_MAX_BYTES_PER_WRITE: Final = 1 << 20  # A renewal has to wait for the write before it.
_MAX_NAME_UPDATES_PER_WRITE: Final = 100
_RETRY_SECONDS: Final = 0.01  # for a full inbox, or a broker that is out of memory


@dataclass(eq=False, slots=True)
class Member:
    """Another node's incarnation, and the state of the frames to and from it."""

    peer: Peer
    dispatcher: Dispatcher
    sent_count: int = 0
    received_count: int = 0
    in_flight_count: int = 0  # the frames in a write whose result is not known yet
    needs_trailing_frame: bool = False  # The loss of a frame shows only when a later one arrives.
    is_inbox_full: bool = False
    is_inbox_closed: bool = False
    endpoint_cache: dict[str, RemoteEndpoint] = field(default_factory=dict)


class Writer:
    def __init__(self, incarnation: str, lease: Lease, backlog: int) -> None:
        self._incarnation = incarnation
        self._lease = lease
        self._backlog = backlog
        self._wakeup = OneShot()
        self._write_finished: trio.Event | None = None
        self._ready_members: dict[Member, None] = {}  # those with data, in round-robin order
        self._name_updates: list[tuple[bytes, int, bytes]] = []
        self._is_renewal_due = False
        self._is_close_due = False
        self._leave_deadline: float | None = None
        self._consumed_id = b""  # the last entry that has been read but not trimmed
        self._consumed_bytes = 0

    def schedule_write(self, member: Member) -> None:
        if not member.is_inbox_closed:
            self._ready_members[member] = None
            self._wakeup.set_result()

    def schedule_renewal(self) -> None:
        self._is_renewal_due = True
        self._wakeup.set_result()

    def schedule_name_update(self, key: bytes, claim_number: int, owner: bytes) -> None:
        """Claim or release a name, ahead of every frame that is written from now on."""
        self._name_updates.append((key, claim_number, owner))
        self._wakeup.set_result()

    def schedule_inbox_close(self) -> None:
        self._is_close_due = True
        self._wakeup.set_result()

    def schedule_leave(self, deadline: float) -> None:
        """Leave the cluster when the outboxes are empty, or at `deadline`."""
        self._leave_deadline = deadline
        self._wakeup.set_result()

    def record_consumed(self, entry_id: bytes, size: int) -> None:
        """The next renewal trims the inbox up to `entry_id`, and restores its capacity."""
        self._consumed_id = entry_id
        self._consumed_bytes += size
        if (
            self._consumed_bytes >= _MAX_BYTES_PER_WRITE
            or 4 * self._consumed_bytes >= self._backlog
        ):
            self.schedule_renewal()

    async def stop_writing_to(self, member: Member) -> None:
        """Return once the outbox of `member` holds exactly the batches that were not written."""
        self._mark_closed(member)
        if member.in_flight_count:
            self._write_finished = trio.Event()
            await self._write_finished.wait()

    def _mark_closed(self, member: Member) -> None:
        member.is_inbox_closed = True
        self._ready_members.pop(member, None)

    async def run(self, broker: Broker, max_write_bytes: int) -> None:
        """Return after leaving the cluster."""
        max_write_bytes = min(max_write_bytes - MAX_FRAME_OVERHEAD, _MAX_BYTES_PER_WRITE)
        retry_at, timers = inf, current_runtime().timers
        while True:
            await self._wakeup.wait_until(retry_at, timers)
            self._wakeup = OneShot()
            if self._is_renewal_due:
                await self._renew_lease(broker)
            if self._is_close_due:
                self._is_close_due = False
                await broker.run_script(_scripts.CLOSE_INBOX)
            if self._name_updates:
                await self._update_names(broker)
                if self._name_updates:
                    self._wakeup.set_result()
                    continue
            has_progressed = await self._write_frames(broker, max_write_bytes)
            retry_at = inf
            if self._ready_members:
                retry_at = trio.current_time() + (0 if has_progressed else _RETRY_SECONDS)
            if self._leave_deadline is not None and (
                not self._ready_members or trio.current_time() >= self._leave_deadline
            ):
                await broker.run_script(_scripts.LEAVE)
                return

    async def _renew_lease(self, broker: Broker) -> None:
        self._is_renewal_due = False
        self._lease.check()
        requested_at = read_lease_clock()
        consumed = (self._consumed_id, self._consumed_bytes)
        self._consumed_id, self._consumed_bytes = b"", 0
        milliseconds = int(self._lease.duration * 1000)
        await broker.run_script(_scripts.RENEW, milliseconds, *consumed, self._backlog)
        self._lease.extend(requested_at)

    async def _update_names(self, broker: Broker) -> None:
        updates = self._name_updates[:_MAX_NAME_UPDATES_PER_WRITE]
        del self._name_updates[:_MAX_NAME_UPDATES_PER_WRITE]
        await broker.run_script(_scripts.UPDATE_NAMES, *(arg for row in updates for arg in row))

    def _select_frames(self, max_bytes: int) -> list[tuple[Member, bytes]]:
        frames: list[tuple[Member, bytes]] = []
        size = 0
        for member in self._ready_members:
            if member.is_inbox_full:
                frames.append((member, b""))  # A refused frame is not uploaded again until it fits.
                continue
            outbox = member.peer.outbox
            if len(outbox.batches) < _MAX_FRAMES_PER_WRITE:
                outbox.finish_batch()
            for batch in itertools.islice(outbox.batches, _MAX_FRAMES_PER_WRITE):
                if size and size + len(batch) > max_bytes:
                    return frames
                size += len(batch)
                member.in_flight_count += 1
                number = member.sent_count + member.in_flight_count
                frames.append((member, encode_frame(self._incarnation, number, batch)))
        return frames

    async def _write_frames(self, broker: Broker, max_bytes: int) -> bool:
        """Return whether any inbox had capacity."""
        if not (frames := self._select_frames(max_bytes)):
            return False
        arguments: list[Argument] = []
        for member, frame in frames:
            arguments += (member.peer.incarnation, frame)
        try:
            results = await broker.run_script(_scripts.SEND, *arguments)
        except ReplyError as error:
            if error.code != "OOM":
                raise
            results = [_scripts.INBOX_FULL] * len(frames)
        for (member, frame), result in zip(frames, results, strict=True):
            self._record_result(member, frame, result)
        if self._write_finished is not None:
            self._write_finished.set()
            self._write_finished = None
        return _scripts.WRITTEN in results

    def _record_result(self, member: Member, frame: bytes, result: int) -> None:
        member.in_flight_count = 0
        member.is_inbox_full = result == _scripts.INBOX_FULL
        peer = member.peer
        if result == _scripts.INBOX_CLOSED:
            self._mark_closed(member)
        elif result == _scripts.WRITTEN and frame and peer.is_up:
            member.sent_count += 1
            member.needs_trailing_frame = peer.outbox.batches[0] != EMPTY_BATCH
            peer.on_batch_written()
            self._ready_members.pop(member, None)
            if not (peer.outbox.is_empty or member.is_inbox_closed):
                self._ready_members[member] = None  # after the members that had no turn
