"""One incarnation of a node: joining, reading the inbox, the heartbeat, and leaving.

A session is never repaired. After a lost connection, a late renewal or a gap in the frames, it is
unknown which messages were delivered. So the session ends, every node sees a node-down, and the
node joins again as a new incarnation.
"""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from math import inf
from typing import Final, Protocol

import msgspec
import trio
from trio.lowlevel import enable_ki_protection

from .._process.endpoint import Pid
from .._process.reasons import NOCONNECTION
from .._remote.identities import Identities
from .._remote.protocol import ProtocolError
from .._util.formatting import format_id, safe_repr
from ._broker import Broker, JoinResult, ServerInfo
from ._codec import Codec
from ._connection import BROKER_ERRORS, BrokerError, format_broker_error, open_connection
from ._events import EventKind
from ._handover import Handovers
from ._lease import Lease, read_lease_clock
from ._membership import Membership
from ._names import GlobalNames
from ._sentinel import find_primary, watch_primary
from ._settings import Settings
from ._writer import Member, Writer

_REPLY_POLL_SECONDS: Final = 0.005


class SessionOwner(Protocol):
    """The state that outlives a session, and the listener for its events. `Node` implements it."""

    settings: Settings
    identities: Identities
    codec: Codec
    handovers: Handovers
    cluster_epoch: bytes

    def publish_event(self, kind: EventKind, detail: str) -> None: ...
    def notify_change(self) -> None: ...
    def on_joined(self, session: Session, server: ServerInfo, cluster_epoch: bytes) -> None: ...
    def on_disconnected(self, cause: str) -> None: ...
    def on_node_up(self, name: str) -> None: ...
    def on_node_down(self, name: str, cause: str | None) -> None: ...


class Session:
    _broker: Broker  # set once it has connected

    def __init__(self, owner: SessionOwner, incarnation: str) -> None:
        settings = owner.settings
        self.incarnation = incarnation
        self.is_up = False
        self.end_cause: str | None = None
        self.killed_name_owners: list[Pid] = []
        self.lease = Lease(settings.lease, self.end)
        self._writer = Writer(incarnation, self.lease, settings.backlog)
        self.names = GlobalNames(
            owner.identities, owner.handovers, self.lease, self._writer, owner.notify_change
        )
        self.members = Membership(
            owner.identities, owner.codec, self._writer, settings.backlog, self._report_refusal
        )
        self._owner = owner
        self._scope = trio.CancelScope()
        self._inbox_drained = trio.Event()
        self._read_deadline = inf

    def _report_refusal(self, detail: str) -> None:
        self._owner.publish_event("refused", detail)

    @enable_ki_protection
    async def run(self) -> None:
        """Join, and serve until the incarnation ends. `end_cause` then says why."""
        try:
            with self._scope:
                async with contextlib.AsyncExitStack() as stack, trio.open_nursery() as nursery:
                    nursery.start_soon(self._end_on_error, self._run_session, stack, nursery)
        finally:
            self.end("it was cancelled")

    @enable_ki_protection
    async def _end_on_error(self, function: Callable[..., Awaitable[None]], *args: object) -> None:
        try:
            await function(*args)
        except BROKER_ERRORS as error:
            self.end(format_broker_error(error))
        except trio.TooSlowError:
            timeout = self._owner.settings.connect_timeout
            self.end(f"it did not respond within connect_timeout={timeout} s")

    # Joining, leaving and ending

    async def _run_session(self, stack: contextlib.AsyncExitStack, nursery: trio.Nursery) -> None:
        settings = self._owner.settings
        address, timeout = settings.address, settings.connect_timeout
        host = address.hosts[0]
        if address.sentinel is not None:
            host, sentinel = await find_primary(address, timeout)
            arguments = (address, host, sentinel, settings.heartbeat_interval, timeout)
            nursery.start_soon(self._end_on_error, watch_primary, *arguments)
        with trio.fail_after(timeout):
            writer = await stack.enter_async_context(open_connection(host, address.connection))
            reader = await stack.enter_async_context(open_connection(host, address.connection))
            self._broker = Broker(settings, self.incarnation, writer, reader)
            server = await self._broker.get_server_info()
        result = await self._join(server)
        if self.end_cause is not None:
            return
        self.lease.extend(result.requested_at)
        self.names.grants_resume_at = trio.current_time() + result.grace_seconds
        self.is_up = True
        self._owner.on_joined(self, server, result.epoch)
        for fields in result.entries:
            self._handle_entry(fields)
        nursery.start_soon(self._end_on_error, self._run_writer, server)
        nursery.start_soon(self._end_on_error, self._run_reader)
        await self._run_heartbeat()

    async def _join(self, server: ServerInfo) -> JoinResult:
        """Wait for the lease of a crashed node that has the same name, but not of a running one."""
        owner, first_result = self._owner, None
        while isinstance(result := await self._broker.try_join(server, owner.cluster_epoch), bytes):
            if first_result not in (None, result):
                raise BrokerError(f"the name {owner.settings.name!r} is in use by a running node")
            if first_result is None and not owner.cluster_epoch:
                owner.publish_event("waiting", "finds its name taken, and waits for that lease")
            first_result = result
            await trio.sleep(owner.settings.heartbeat_interval / 4)
        return result

    async def leave(self) -> None:
        """Close and drain the inbox, flush the outboxes, and leave. Return only on a timeout."""
        settings = self._owner.settings
        self._writer.schedule_inbox_close()
        bytes_read = None
        while not self._inbox_drained.is_set():
            if bytes_read == self._broker.bytes_read:
                return
            bytes_read = self._broker.bytes_read
            with trio.move_on_after(settings.connect_timeout):
                await self._inbox_drained.wait()
        with trio.move_on_after(settings.heartbeat_interval):
            while self.members.has_unanswered_calls():  # noqa: ASYNC110
                await trio.sleep(_REPLY_POLL_SECONDS)
        self._writer.schedule_leave(trio.current_time() + settings.connect_timeout)
        await trio.sleep(settings.connect_timeout + settings.heartbeat_interval)

    @enable_ki_protection
    def end(self, cause: str) -> None:
        if self.end_cause is not None:
            return
        self.end_cause = cause
        self._scope.cancel()
        if not self.is_up:
            return
        self.is_up = False
        name_owners = self.names.get_local_owners()
        self.names.close()
        self._owner.on_disconnected(cause)
        for process in name_owners:
            self.killed_name_owners.append(process.pid)
            process.kill(NOCONNECTION)
        for member in list(self.members.by_name.values()):
            self._remove_member(member, None)

    def _remove_member(self, member: Member, cause: str | None) -> None:
        self.names.on_node_down(member.peer.incarnation)
        self.members.remove(member)
        self._owner.on_node_down(member.peer.name, cause)

    # Its tasks

    async def _run_heartbeat(self) -> None:
        interval, bytes_read = self._owner.settings.heartbeat_interval, 0
        while True:
            await trio.sleep(min(interval, self.lease.remaining_seconds))
            self.lease.check()
            if bytes_read != self._broker.bytes_read:
                bytes_read = self._broker.bytes_read
                self._read_deadline = max(self._read_deadline, self._compute_read_deadline())
            elif read_lease_clock() > self._read_deadline:
                raise BrokerError("the broker did not respond to a read of the inbox")
            self._owner.identities.sweep()
            self.members.send_trailing_frames()
            self._writer.schedule_renewal()

    async def _run_writer(self, server: ServerInfo) -> None:
        await self._writer.run(self._broker, server.max_write_bytes)
        self.end("it left")

    def _compute_read_deadline(self) -> float:
        return read_lease_clock() + 2 * self.lease.duration  # An empty read returns after one.

    async def _run_reader(self) -> None:
        entry_id = b"0"
        while True:
            self._read_deadline = self._compute_read_deadline()
            entries = await self._broker.read_inbox(entry_id)
            self._read_deadline = inf
            for entry_id, fields in entries:
                if fields[0] == b"down":
                    incarnation = fields[1].decode("latin-1")
                    if member := self.members.by_incarnation.get(incarnation):
                        await self._writer.stop_writing_to(member)
                self.lease.check()
                if not self.is_up:
                    return
                if fields[0] == b"frame":
                    await self.members.handle_frame(fields[1])
                    self._writer.record_consumed(entry_id, len(fields[1]))
                else:
                    self._handle_entry(fields)
                    self._writer.record_consumed(entry_id, 0)
            # The receivers run, and then the writer, so that replies precede the next read.
            await trio.lowlevel.cancel_shielded_checkpoint()
            await trio.lowlevel.cancel_shielded_checkpoint()

    def _handle_entry(self, fields: list[bytes]) -> None:
        try:
            match fields:
                case [b"up", incarnation, b"name", name]:
                    self.members.add(incarnation.decode("ascii"), name.decode())
                    self._owner.on_node_up(name.decode())
                case [b"down", incarnation, b"cause", cause]:
                    member = self.members.by_incarnation[incarnation.decode()]
                    self._remove_member(member, format_id(cause.decode(errors="replace")))
                case [b"registered", key, b"owner", record]:
                    self.names.on_registered(key, record)
                case [b"unregistered", key]:
                    self.names.on_unregistered(key)
                case [b"granted", claim_number, b"token", token]:
                    self.names.on_granted(int(claim_number), int(token))
                case [b"denied", claim_number, b"wait", milliseconds]:
                    self.names.on_denied(int(claim_number), int(milliseconds) / 1000)
                case [b"closed", _]:
                    self._inbox_drained.set()
                case _:
                    raise ProtocolError("it is of no known kind")
        except (ValueError, KeyError, OverflowError, msgspec.DecodeError) as error:
            self._report_refusal(f"refused an entry in its inbox: {safe_repr(error)}")
