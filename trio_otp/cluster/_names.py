"""Global names, as one incarnation knows them.

The broker grants them. Every node keeps a copy of the table, updated through its inbox, so a
lookup never waits.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Final, TypeAlias

import msgspec
import trio

from .._process.addresses import Global
from .._process.endpoint import Endpoint, Envelope, ExitListener, PendingCall, Pid
from .._process.errors import AlreadyStarted
from .._process.process import Process
from .._process.states import EXITED
from .._remote.endpoints import RemoteEndpoint, RemotePid
from .._remote.identities import Identities
from .._remote.protocol import ExportedPid
from .._util.oneshot import OneShot
from ._handover import Handovers
from ._keys import encode_key
from ._lease import Lease
from ._wire import INCARNATION_LENGTH
from ._writer import Writer

# What follows the incarnation in a name's record: the owner, and whether it is a singleton.
_OwnerRecord: TypeAlias = tuple[ExportedPid, bool]
_RELEASE: Final = 0  # in place of a claim number


class GlobalEndpoint(RemoteEndpoint):
    """Messages go to the name, and so wait for a restart. Links and monitors go to the pid."""

    __slots__ = ("_owner",)

    def __init__(self, key: bytes, owner: RemotePid) -> None:
        super().__init__(owner.pids, owner.node, owner.incarnation, (key,), owner.remote_path)
        self._owner = owner

    def get_last_pid(self) -> Pid:
        return self._owner

    def whereis(self) -> Pid | None:
        return self._owner._endpoint.whereis()

    def send_exit_signal(self, sender: Pid | None, reason: object) -> None:
        self._owner._endpoint.send_exit_signal(sender, reason)

    def link(self, other: Pid) -> None:
        self._owner._endpoint.link(other)

    def unlink(self, other: Pid) -> None:
        self._owner._endpoint.unlink(other)

    def add_exit_listener(self, listener: ExitListener) -> None:
        self._owner._endpoint.add_exit_listener(listener)

    def remove_exit_listener(self, listener: ExitListener) -> None:
        self._owner._endpoint.remove_exit_listener(listener)


class _SingletonEndpoint(GlobalEndpoint):
    __slots__ = ("_handovers", "_name_key")

    def __init__(self, key: bytes, owner: RemotePid, handovers: Handovers) -> None:
        super().__init__(key, owner)
        self._name_key = key
        self._handovers = handovers

    def deliver(self, envelope: Envelope, is_admitted: bool = False) -> None:
        if not self._handovers.intercept_call(self._name_key, envelope):
            super().deliver(envelope, is_admitted)

    def remove_caller(self, caller: PendingCall) -> None:
        self._handovers.cancel_call(caller)
        super().remove_caller(caller)


class NameLease:
    """A name that this node owns or has claimed. It listens for the exit of its process."""

    def __init__(
        self,
        name: Global,
        process: Process,
        is_singleton: bool,
        release: Callable[[NameLease], None],
    ) -> None:
        self.name = name
        self.key = encode_key(name)
        self.process = process
        self.is_singleton = is_singleton
        self.token: int | None = None  # set once the name is granted to `process` itself
        self.is_reachable = False  # whether it was granted to `process` or an earlier instance
        self._release = release
        process.add_exit_listener(self)

    def _on_exit(self, pid: Pid | None, reason: object) -> None:
        next_process = self.process.runtime.names.get(self.name)
        if not isinstance(next_process, Process) or not self.is_reachable:
            self._release(self)
        else:
            # Its supervisor is restarting it, and calls wait for that as they do for any name.
            self.process, self.token = next_process, None
            next_process.add_exit_listener(self)


class GlobalNames:
    def __init__(
        self,
        identities: Identities,
        handovers: Handovers,
        lease: Lease,
        writer: Writer,
        on_name_freed: Callable[[], None],
    ) -> None:
        self.local_names: dict[bytes, NameLease] = {}
        self.grants_resume_at = 0.0  # on trio's clock
        self._identities = identities
        self._handovers = handovers
        self._lease = lease
        self._writer = writer
        self._on_name_freed = on_name_freed
        self._remote_names: dict[bytes, GlobalEndpoint] = {}
        self._claims: dict[int, tuple[NameLease, Process, OneShot]] = {}
        self._claim_numbers = itertools.count(1)

    def find_local_owner(self, key: bytes) -> Endpoint | None:
        name_lease = self.local_names.get(key)
        if name_lease is None or not name_lease.is_reachable:
            return None
        return self._identities.runtime.names.get(name_lease.name) or name_lease.process

    def find_owner(self, key: bytes) -> Endpoint | None:
        return self.find_local_owner(key) or self._remote_names.get(key)

    def is_free(self, key: bytes) -> bool:
        return key not in self.local_names and key not in self._remote_names

    def get_local_owners(self) -> list[Process]:
        return [lease.process for lease in self.local_names.values() if lease.token is not None]

    async def claim(self, name: Global, process: Process, is_singleton: bool) -> bool:
        """Ask the broker once. Return false if it neither grants the name nor names an owner."""
        key = encode_key(name)
        name_lease = self.local_names.get(key)
        if name_lease is None:
            name_lease = NameLease(name, process, is_singleton, self._release)
            self.local_names[key] = name_lease
        elif name_lease.process is not process:
            raise AlreadyStarted(name, name_lease.process.whereis())
        if name_lease.token is not None:
            return True
        claim_number, waiter = next(self._claim_numbers), OneShot()
        self._claims[claim_number] = (name_lease, process, waiter)
        record: _OwnerRecord = (self._identities.export_pid(process.pid), is_singleton)
        self._writer.schedule_name_update(key, claim_number, msgspec.msgpack.encode(record))
        if isinstance(other_owner := await waiter.wait(), Pid):
            raise AlreadyStarted(name, other_owner)
        return name_lease.token is not None and self.local_names.get(key) is name_lease

    def _release(self, name_lease: NameLease) -> None:
        if self.local_names.get(name_lease.key) is name_lease:
            self._remove_local_name(name_lease)
            self._writer.schedule_name_update(name_lease.key, _RELEASE, b"")
            self._on_name_freed()

    def _remove_local_name(self, name_lease: NameLease) -> None:
        del self.local_names[name_lease.key]
        name_lease.process.remove_exit_listener(name_lease)
        if name_lease.is_singleton and name_lease.is_reachable:
            self._handovers.begin(name_lease.key)

    def _remove_remote_name(self, key: bytes) -> None:
        if isinstance(self._remote_names.pop(key, None), _SingletonEndpoint):
            self._handovers.begin(key)

    def close(self) -> None:
        for name_lease in list(self.local_names.values()):
            self._remove_local_name(name_lease)
        for key in list(self._remote_names):
            self._remove_remote_name(key)
        for _, _, waiter in self._claims.values():
            waiter.set_result()
        self._claims.clear()

    # Inbox entries

    def on_granted(self, claim_number: int, token: int) -> None:
        name_lease, process, waiter = self._claims.pop(claim_number)
        if name_lease.process is process and process.status is not EXITED:
            name_lease.token, name_lease.is_reachable = token, True
            process.set_pre_dispatch_hook(self._lease.check)
            self._handovers.finish(name_lease.key)
        waiter.set_result()

    def on_denied(self, claim_number: int, grace_seconds: float) -> None:
        name_lease, process, waiter = self._claims.pop(claim_number)
        self.grants_resume_at = trio.current_time() + grace_seconds
        if name_lease.process is process:
            self._release(name_lease)
        endpoint = self._remote_names.get(name_lease.key)
        waiter.set_result(endpoint and endpoint.get_last_pid())

    def on_registered(self, key: bytes, record: bytes) -> None:
        if peer := self._identities.peers.get(record[:INCARNATION_LENGTH].decode()):
            pid, is_singleton = msgspec.msgpack.decode(
                record[INCARNATION_LENGTH:], type=_OwnerRecord
            )
            owner = self._identities.get_remote_pid(peer, *pid)
            assert isinstance(owner, RemotePid)  # A cluster has no aliases.
            self._remote_names[key] = (
                _SingletonEndpoint(key, owner, self._handovers)
                if is_singleton
                else GlobalEndpoint(key, owner)
            )
            self._handovers.finish(key)

    def on_unregistered(self, key: bytes) -> None:
        self._remove_remote_name(key)
        self._on_name_freed()

    def on_node_down(self, incarnation: str) -> None:
        for key, endpoint in list(self._remote_names.items()):
            if endpoint.incarnation == incarnation:
                self._remove_remote_name(key)
