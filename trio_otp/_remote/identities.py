"""Serializing pids, refs and callers so that they keep their meaning in another runtime."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TypeAlias
from weakref import WeakValueDictionary

from trio.lowlevel import enable_ki_protection

from .._process.addresses import Global, Handle, Keyed, LocalName, Remote, Route, Via, make_route
from .._process.calls import Caller
from .._process.endpoint import Endpoint, Envelope, Pid
from .._process.null_endpoint import NullEndpoint
from .._process.runtime import Runtime, current_runtime
from .._supervisor.child import Child
from .._util.formatting import format_id, safe_repr
from .endpoints import RemoteEndpoint, RemotePid
from .peer import Peer
from .protocol import (
    ExportedPid,
    ForwardedReply,
    ProtocolError,
    Target,
    ValueCodec,
    decode_keyed_target,
)

# The node's name, its incarnation, the key and the path.
EncodedPid: TypeAlias = tuple[str, str, Target, str]


class Identities:
    """This runtime as the peers of one transport know it.

    Args:
        node_name: The name under which the peers know it.
        incarnation_prefix: Unique among all runtimes. Each `incarnation` must start with it.
        find_global: Returns the local owner of the global name with a given key.
    """

    codec: ValueCodec  # For the keys of `Keyed` addresses. The codec sets it.

    def __init__(
        self,
        runtime: Runtime,
        node_name: str,
        incarnation_prefix: str,
        find_global: Callable[[bytes], Endpoint | None] = lambda key: None,
    ) -> None:
        self.runtime = runtime
        self.node_name = node_name
        self.incarnation = self.incarnation_prefix = incarnation_prefix
        self.peers: dict[str, Peer] = {}  # by incarnation
        self.forwarded_callers: dict[int, Caller] = {}
        self._find_global = find_global
        self._exported_pids: WeakValueDictionary[int, Pid] = WeakValueDictionary()
        self._export_cache: dict[Pid, ExportedPid] = {}  # Every call exports its caller's pid.
        self._proxy_numbers: dict[Pid, int] = {}  # for the pids of other transports
        # The core compares pids with `is`, so each remote process has one object.
        self._remote_pids: WeakValueDictionary[tuple[str, Target], Pid]
        self._remote_pids = WeakValueDictionary()
        self._aliases: dict[Pid, EncodedPid] = {}
        self._numbers = itertools.count(1)
        self._children: dict[int, Child] = {}  # the routes of refs that have no name
        self._child_numbers: dict[Child, int] = {}

    def is_own_incarnation(self, incarnation: object) -> bool:
        return isinstance(incarnation, str) and incarnation.startswith(self.incarnation_prefix)

    def sweep(self) -> None:
        """Release the objects that no peer can use any more."""
        self._export_cache.clear()
        self._proxy_numbers = {pid: n for pid, n in self._proxy_numbers.items() if pid.alive}
        self.forwarded_callers = {n: c for n, c in self.forwarded_callers.items() if c.waiting}
        for child in [c for c in self._child_numbers if not c.is_in_table]:
            del self._children[self._child_numbers.pop(child)]

    # Pids

    def export_pid(self, pid: Pid) -> ExportedPid:
        if (exported := self._export_cache.get(pid)) is None:
            number = pid._number
            if isinstance(pid, RemotePid):  # Its own number may equal that of a local process.
                number = self._proxy_numbers.setdefault(pid, next(self.runtime.pid_numbers))
            self._exported_pids[number] = pid
            exported = self._export_cache[pid] = number, pid.path
        return exported

    def add_alias(self, pid: Pid, node: str, incarnation: str) -> None:
        """Make the local `pid` the identity of the peer's process that has the same number."""
        self._remote_pids[incarnation, pid._number] = pid
        self._aliases[pid] = node, incarnation, pid._number, pid.path

    def find_exported_pid(self, number: int) -> Pid | None:
        return self._exported_pids.get(number)

    def get_remote_pid(self, peer: Peer, key: Target, remote_path: str = "") -> Pid:
        pid = self._remote_pids.get((peer.incarnation, key))
        return pid or self._import_pid(
            peer.name, peer.incarnation, key, remote_path or format_id(key)
        )

    def _import_pid(self, node: str, incarnation: str, key: Target, remote_path: str) -> Pid:
        pid = RemotePid(self, node, incarnation, key, remote_path)
        return self._remote_pids.setdefault((incarnation, key), pid)

    def resolve_target(self, target: Target) -> Endpoint:
        """The endpoint that a peer's address for a local process leads to."""
        if isinstance(target, str):
            return self.runtime.names.get(target) or NullEndpoint("", target)
        if isinstance(target, tuple):
            if len(target) > 1:
                return self._resolve_keyed_target(target)
            return self._find_global(target[0]) or NullEndpoint("", "a global name")
        route = self._exported_pids.get(target) if target >= 0 else self._children.get(target)
        return NullEndpoint("", "a process that has exited") if route is None else route._endpoint

    def _resolve_keyed_target(self, target: tuple[bytes, ...]) -> Endpoint:
        try:
            supervisor, packed_key = decode_keyed_target(target)
            return self.resolve_target(supervisor).resolve_key(self.codec.unpack(packed_key))
        except Exception as error:  # A key's `__hash__` may raise anything.
            return _InvalidKeyEndpoint(f"node {self.node_name}: {safe_repr(error)}")

    def encode_pid(self, pid: Pid) -> EncodedPid:
        if isinstance(pid, RemotePid) and pid.pids is self:
            return pid.node, pid.incarnation, pid.key, pid.remote_path
        return self._aliases.get(pid) or (self.node_name, self.incarnation, *self.export_pid(pid))

    def decode_pid(self, node: str, incarnation: str, key: Target, path: str) -> Pid:
        if {type(node), type(incarnation), type(path)} != {str} or not _is_target(key):
            raise ProtocolError("a pid has fields of the wrong types")
        if not self.is_own_incarnation(incarnation):
            return self._import_pid(node, incarnation, key, path)
        if isinstance(key, int) and (pid := self._exported_pids.get(key)):
            return pid
        return self.resolve_target(key).whereis() or Pid(NullEndpoint("", path), 0)

    # Refs

    def encode_route(self, handle: Handle) -> Route | EncodedPid:
        """Return a local `Pid`, another address or a tuple, for the codec to serialize."""
        route = _prefer_name(handle._route)
        if isinstance(route, LocalName):
            return Remote(route.name, self.node_name)
        if isinstance(route, Keyed):
            supervisor = _prefer_name(route._supervisor_route)
            if isinstance(supervisor, LocalName):
                return Remote(Keyed(supervisor.name, route.key), self.node_name)
        if isinstance(route, Child):
            return self.encode_child(route)
        if isinstance(route, Via):
            raise TypeError(
                f"{safe_repr(handle)} is not serializable, as it uses a Via: send its pid"
            )
        return self.encode_pid(route) if isinstance(route, RemotePid) else route

    def encode_child(self, child: Child) -> EncodedPid:
        if child not in self._child_numbers:
            number = self._child_numbers[child] = -next(self._numbers)
            self._children[number] = child
        return self.node_name, self.incarnation, self._child_numbers[child], child.path

    def decode_route(self, address: object) -> Route:
        if type(address) is tuple:
            _, incarnation, key, _ = address
            child = self._children.get(key) if self.is_own_incarnation(incarnation) else None
            return child or self.decode_pid(*address)
        if not isinstance(address, Pid | Remote | Global | Keyed):
            raise ProtocolError("a ref has no address")
        if isinstance(address, Remote) and address.node == self.node_name:
            return make_route(address.name)
        return address

    # Callers

    def encode_caller(self, caller: Caller) -> tuple[str, int, Pid | None]:
        if isinstance(caller, ForwardedCaller) and caller.origin.pids is self:
            return caller.origin.incarnation, caller.caller_id, caller.pid
        caller_id = next(self._numbers)
        self.forwarded_callers[caller_id] = caller
        return self.incarnation, caller_id, caller.pid

    def decode_caller(self, incarnation: str, caller_id: int, pid: Pid | None) -> Caller:
        if (type(incarnation), type(caller_id)) != (str, int) or not isinstance(pid, Pid | None):
            raise ProtocolError("a caller has fields of the wrong types")
        if self.is_own_incarnation(incarnation):
            return self.forwarded_callers.get(caller_id) or Caller(pid, None)
        origin = RemoteEndpoint(self, "its node", incarnation, caller_id, "a caller")
        return ForwardedCaller(pid, origin, caller_id)


def _prefer_name(route: Route) -> Route:
    if isinstance(route, Child) and isinstance(name := route.spec.name, str | Global):
        return make_route(name)
    return route


def _is_target(key: object) -> bool:
    if type(key) is tuple:
        return len(key) in (1, 2) and all(type(part) is bytes for part in key)
    return type(key) in (int, str)


class _InvalidKeyEndpoint(NullEndpoint):
    """A key that cannot be deserialized, or whose supervisor is not a keyed one."""

    __slots__ = ("_problem",)

    def __init__(self, problem: str) -> None:
        super().__init__("", "a keyed server")
        self._problem = problem

    def deliver(self, envelope: Envelope) -> None:
        error = TypeError(self._problem)
        current_runtime().reporter.drop_message(self, envelope, "unhandled", error, self._problem)


class ForwardedCaller(Caller):
    """A caller that arrived inside a value. Its reply goes through the node that holds the call."""

    __slots__ = ("caller_id", "origin")

    def __init__(self, pid: Pid | None, origin: RemoteEndpoint, caller_id: int) -> None:
        super().__init__(pid, origin)
        self.origin = origin
        self.caller_id = caller_id

    @property
    def waiting(self) -> bool:
        return self._holder is not None and self.origin.find_peer() is not None

    @enable_ki_protection
    def reply(self, value: object) -> None:
        if self._holder is not None and (peer := self.origin.find_peer()):
            try:
                peer.send(ForwardedReply(self.caller_id, peer.codec.pack(value), False))
            except Exception as error:
                peer.send(ForwardedReply(self.caller_id, peer.codec.pack_or_repr(error), True))
        else:
            self._holder = None
        super().reply(None)
