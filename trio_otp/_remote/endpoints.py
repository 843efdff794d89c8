"""The pids and endpoints through which local code reaches a peer's processes."""

from __future__ import annotations

from collections.abc import Hashable
from threading import get_ident
from typing import Final

from trio.lowlevel import enable_ki_protection

from .._process import propagation
from .._process.endpoint import (
    ACKED_NOTIFICATION,
    NOTIFICATION,
    STOP,
    Endpoint,
    Envelope,
    ExitListener,
    PendingCall,
    Pid,
)
from .._process.errors import MailboxFull
from .._process.hosts import make_wrong_thread_error
from .._process.null_endpoint import UnreachableEndpoint
from .._process.propagation import get_trace_headers
from .._util.formatting import format_id
from . import protocol
from .links import Link
from .peer import BlockedSend, Peer, PidTable
from .permissions import SYSTEM_KINDS
from .protocol import Call, Cast, Target, encode_message

_PRIORITY_PREFIXES: Final = "!$"


class RemoteEndpoint(Endpoint):
    """It outlives a `Peer`, and finds the next one with the same incarnation after a reconnect."""

    __slots__ = ("_peer", "incarnation", "key", "node", "pids", "remote_path", "runtime", "timers")

    def __init__(
        self, pids: PidTable, node: str, incarnation: str, key: Target, remote_path: str
    ) -> None:
        self.pids = pids
        self.runtime = pids.runtime
        self.timers = pids.runtime.timers
        self.node = node
        self.incarnation = incarnation
        self.key = key
        self.remote_path = remote_path
        self._peer: Peer | None = None

    @property
    def path(self) -> str:
        return f"{format_id(self.remote_path)}@{format_id(self.node)}"

    def find_peer(self) -> Peer | None:
        peer = self._peer
        if peer is None or not peer.is_up:
            peer = self._peer = self.pids.peers.get(self.incarnation)
        return peer

    def get_last_pid(self) -> Pid | None:
        """Its pid, even if the peer has gone down since the last use."""
        if self._peer is None:
            return None
        return self.pids.get_remote_pid(self._peer, self.key, self.remote_path)

    def whereis(self) -> Pid | None:
        return self.get_last_pid() if self.find_peer() else None

    def resolve_key(self, key: Hashable) -> Endpoint:
        if isinstance(self.key, tuple) and len(self.key) > 1:
            return super().resolve_key(key)  # A keyed server is never a supervisor.
        target = (encode_message(self.key), encode_message(self.pids.codec.pack(key)))
        remote_path = f"{self.remote_path}/{format_id(key)}"
        return RemoteEndpoint(self.pids, self.node, self.incarnation, target, remote_path)

    def _as_unreachable(self) -> Endpoint:
        return UnreachableEndpoint(self.runtime, self.node, self.remote_path)

    # Messages

    def has_capacity(self) -> bool:
        peer = self.find_peer()
        return peer is not None and peer.outbox.free_bytes > 0 and self.key not in peer.full_targets

    @enable_ki_protection
    def deliver(self, envelope: Envelope, is_admitted: bool = False) -> None:
        """With `is_admitted`, the caller has applied a limit of its own, and no other applies."""
        if self.runtime.thread_id != get_ident() and self.runtime.thread_id is not None:
            raise make_wrong_thread_error()
        kind, args, caller = envelope
        peer = self._peer
        if (peer is None or not peer.is_up) and (peer := self.find_peer()) is None:
            self._as_unreachable().deliver(envelope)
            return
        outbox = peer.outbox
        has_capacity = is_admitted or (
            outbox.free_bytes > 0 and not (peer.full_targets and self.key in peer.full_targets)
        )
        if kind[0] not in _PRIORITY_PREFIXES:
            packed_args = peer.codec.pack_all(args)
        else:
            if kind == ACKED_NOTIFICATION:
                args[1]._on_dequeued()
                if not has_capacity:
                    return
                kind, args = NOTIFICATION, args[:1]
            elif kind != NOTIFICATION and kind not in SYSTEM_KINDS and not peer.is_trusted:
                raise TypeError(f"{kind[1:]} on {self.path} works only on that process's own node")
            pack = peer.codec.pack_or_repr if kind == STOP else peer.codec.pack
            packed_args, has_capacity = [pack(arg) for arg in args], True
        headers = None
        if propagation.tracer is not None or type(kind) is not str:
            kind, headers = str(kind), get_trace_headers(kind)
        if caller is None:
            if not has_capacity:
                raise MailboxFull(f"the mailbox of {self.path}, or the outbox to its node, is full")
            outbox.append(outbox.encode(Cast(self.key, kind, packed_args, headers)))
            return
        call_id = caller._id = next(peer.request_ids)
        sender = None if caller.pid is None else self.pids.export_pid(caller.pid)
        data = outbox.encode(
            Call(call_id, self.key, kind, packed_args, sender, caller._wait_for_restart, headers)
        )
        peer.calls[call_id] = caller
        if has_capacity:
            outbox.append(data)
        else:
            peer.blocked_sends[caller] = BlockedSend(self.key, data, is_call=True)

    @enable_ki_protection
    def enqueue_or_block(self, envelope: Envelope, caller: PendingCall) -> None:
        if (peer := self.find_peer()) is None:
            self._as_unreachable().enqueue_or_block(envelope, caller)
            return
        kind, args, _ = envelope
        data = peer.outbox.encode(
            Cast(self.key, str(kind), peer.codec.pack_all(args), get_trace_headers(kind))
        )
        peer.blocked_sends[caller] = BlockedSend(self.key, data, is_call=False)

    def remove_caller(self, caller: PendingCall) -> None:
        if (peer := self._peer) is not None:
            call_id = getattr(caller, "_id", 0)
            was_sent = peer.blocked_sends.pop(caller, None) is None
            if peer.calls.get(call_id) is caller:
                del peer.calls[call_id]
                if was_sent:
                    peer.send(protocol.CancelCall(call_id))

    # Signals, links and monitors

    @enable_ki_protection
    def send_exit_signal(self, sender: Pid | None, reason: object) -> None:
        if peer := self.find_peer():
            exported = None if sender is None else self.pids.export_pid(sender)
            peer.send(protocol.ExitSignal(exported, self.key, peer.codec.pack_or_repr(reason)))

    def link(self, other: Pid) -> None:
        if peer := self.find_peer():
            remote_pid = self.pids.get_remote_pid(peer, self.key, self.remote_path)
            peer.links.add(other, Link(remote_pid, self.key, self.key))
            peer.send(protocol.AddLink(self.pids.export_pid(other), self.key))

    def unlink(self, other: Pid) -> None:
        if peer := self.find_peer():
            for link in peer.links.find(other, self.key):
                peer.links.remove(other, link.remote_pid)
                other._endpoint.unlink(link.remote_pid)
                peer.send(protocol.RemoveLink(self.pids.export_pid(other), link.key))

    def on_link_exit(self, other: Pid, reason: object) -> None:
        peer = self.find_peer()
        if peer and peer.links.remove(other, self.pids.get_remote_pid(peer, self.key)):
            number, _ = self.pids.export_pid(other)
            peer.send(protocol.LinkExit(number, self.key, peer.codec.pack_or_repr(reason)))

    def add_exit_listener(self, listener: ExitListener) -> None:
        if (peer := self.find_peer()) is None:
            self._as_unreachable().add_exit_listener(listener)
        elif (listener, self.key) not in peer.monitor_ids:
            monitor_id = next(peer.request_ids)
            peer.send(protocol.AddMonitor(monitor_id, self.key))
            peer.monitor_ids[listener, self.key] = monitor_id
            peer.monitors[monitor_id] = (listener, self.key)

    def remove_exit_listener(self, listener: ExitListener) -> None:
        peer = self.find_peer()
        if peer and (monitor_id := peer.monitor_ids.pop((listener, self.key), None)):
            del peer.monitors[monitor_id]
            peer.send(protocol.RemoveMonitor(monitor_id))


class RemotePid(Pid):
    """A peer's process or, if `key` is a name, whichever process has that name."""

    __slots__ = ("incarnation", "key", "node", "pids", "remote_path")

    def __init__(
        self, pids: PidTable, node: str, incarnation: str, key: Target, remote_path: str
    ) -> None:
        endpoint = RemoteEndpoint(pids, node, incarnation, key, remote_path)
        super().__init__(endpoint, key if isinstance(key, int) else 0)
        self.pids = pids
        self.node = node
        self.incarnation = incarnation
        self.key = key
        self.remote_path = remote_path

    def __repr__(self) -> str:
        return f"<Pid {self._number} {self.path}>" if self._number > 0 else f"<Pid {self.path}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RemotePid):
            return NotImplemented
        return (other.incarnation, other.key) == (self.incarnation, self.key)

    def __hash__(self) -> int:
        return hash((self.incarnation, self.key))

    @property
    def path(self) -> str:
        return f"{format_id(self.remote_path)}@{format_id(self.node)}"

    @property
    def alive(self) -> bool:
        """False once its exit has been reported here, and while its node is unreachable."""
        return self._endpoint.whereis() is not None
