"""Addresses, their resolution to endpoints, and the registration of names."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Final, Protocol, TypeAlias

from .._util.formatting import format_id, safe_repr
from .endpoint import Endpoint, Pid
from .errors import AlreadyStarted
from .null_endpoint import NullEndpoint, UnreachableEndpoint
from .runtime import Cluster, Runtime, current_runtime

LONE_NODE_NAME: Final = "nonode@nohost"  # As in Erlang.


class Route(Protocol):
    """An address in the form that is resolved for each message."""

    @property
    def _endpoint(self) -> Endpoint: ...


class NameRegistry(Protocol):
    """The interface that `Via` requires. `Registry` implements it."""

    def register_name(self, key: Any, pid: Pid, /) -> bool:
        """Register `key` for `pid`, or return false if it is in use."""

    def unregister_name(self, key: Any, /) -> None:
        """Release `key`. Called in the scheduler step in which its process exits."""

    def whereis_name(self, key: Any, /) -> Pid | None:
        """Return the holder of `key`, if it has one."""


class LocalName:
    """The route of a name that is a plain string."""

    __slots__ = ("_thread_local", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self._thread_local: Any = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LocalName) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[object, ...]:
        return LocalName, (self.name,)

    @property
    def _endpoint(self) -> Endpoint:
        # `current_runtime` would be a fifth of the cost of a cast, so the runtime that last
        # resolved this name is tried first.
        try:
            return self._thread_local.names[self.name]  # type: ignore[no-any-return]
        except (AttributeError, KeyError):
            self._thread_local = current_runtime().thread_local
            return resolve_address(self.name)


@dataclass(frozen=True, slots=True, eq=False)
class Via:
    """The name `key` in a registry."""

    registry: NameRegistry
    key: Hashable

    def __post_init__(self) -> None:
        if not hasattr(self.registry, "whereis_name"):
            raise TypeError(
                f"Via requires a Registry or a NameRegistry, not {safe_repr(self.registry)}"
            )
        hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Via) and other.registry is self.registry and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"Via({format_id(self.key)})"

    @property
    def _endpoint(self) -> Endpoint:
        pid = self.registry.whereis_name(self.key)
        if pid is not None and pid.alive:
            return pid._endpoint
        return current_runtime().names.get(self) or NullEndpoint("", self)


@dataclass(frozen=True, slots=True)
class Global:
    """A name that one process holds in the whole cluster."""

    key: Hashable

    def __post_init__(self) -> None:
        hash(self.key)

    @property
    def _endpoint(self) -> Endpoint:
        runtime = current_runtime()
        if process := runtime.names.get(self):
            return process
        cluster = runtime.cluster
        return NullEndpoint("", self) if cluster is None else cluster.locate_global(self)


@dataclass(frozen=True, slots=True)
class Keyed:
    """The server for `key` under a keyed supervisor. A call, cast or send starts it on demand.

    Attributes:
        supervisor: The name, or another address, of a `keyed_supervisor`.
        key: Any hashable value. It is the server's child id and last positional argument.
    """

    supervisor: Address
    key: Hashable
    _supervisor_route: Route = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        hash(self.key)
        object.__setattr__(self, "_supervisor_route", make_route(self.supervisor))

    def __reduce__(self) -> tuple[object, ...]:
        return Keyed, (self.supervisor, self.key)

    @property
    def _endpoint(self) -> Endpoint:
        return self._supervisor_route._endpoint.resolve_key(self.key)


@dataclass(frozen=True, slots=True)
class Remote:
    """The process at `name` on the node `node`: a local name, or a `Keyed` made from one."""

    name: str | Keyed
    node: str

    def __post_init__(self) -> None:
        name = self.name.supervisor if isinstance(self.name, Keyed) else self.name
        if not (isinstance(name, str) and isinstance(self.node, str)):
            raise TypeError(
                "Remote takes two strings: a process name and a node name; "
                "the first may also be Keyed(supervisor_name, key); "
                f"got name={safe_repr(self.name)}, node={safe_repr(self.node)}"
            )

    @property
    def _endpoint(self) -> Endpoint:
        if isinstance(name := self.name, Keyed):
            return Remote(str(name.supervisor), self.node)._endpoint.resolve_key(name.key)
        runtime = current_runtime()
        if runtime.cluster is not None:
            return runtime.cluster.locate(self)
        if self.node == LONE_NODE_NAME:
            return resolve_address(self.name)
        # In an isolated child, `names` resolves it through the parent.
        return runtime.names.get(self) or UnreachableEndpoint(runtime, self.node, name)


class Handle:
    """An address with methods: the base of `Ref` and of the refs to supervisors."""

    __slots__ = ("_route",)

    def __init__(self, route: Route) -> None:
        self._route = route

    def __repr__(self) -> str:
        route = self._route
        if isinstance(route, LocalName | Via | Global | Keyed | Remote):
            address = safe_repr(route.name if isinstance(route, LocalName) else route)
        else:
            address = route._endpoint.path
        return f"<{type(self).__name__} {address}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other._route == self._route

    def __hash__(self) -> int:
        return hash(self._route)

    @property
    def _endpoint(self) -> Endpoint:
        return self._route._endpoint

    @property
    def pid(self) -> Pid | None:
        """The current instance, or `None` while there is none."""
        return self._route._endpoint.whereis()


Name: TypeAlias = str | Via | Global
Address: TypeAlias = Pid | Handle | str | Via | Global | Keyed | Remote


_ROUTE_TYPES: Final = (Pid, Via, Keyed, Global, Remote)
# A new `LocalName` would take the slow path at each `otp.call(name, ...)`.
_get_local_name: Final = functools.lru_cache(1024, typed=True)(LocalName)


def make_route(address: Address) -> Route:
    if isinstance(address, str):
        return _get_local_name(address)
    if isinstance(address, _ROUTE_TYPES):
        return address
    if isinstance(address, Handle):
        return address._route
    raise TypeError(
        f"{safe_repr(address)} is not an address: "
        "pass a Pid, a Ref, a name, a Via, a Keyed, a Global or a Remote"
    )


def resolve_address(address: Address) -> Endpoint:
    if isinstance(address, Pid):
        return address._endpoint
    if isinstance(address, str):
        return current_runtime().names.get(address) or NullEndpoint("", address)
    return make_route(address)._endpoint


def current_cluster(name: Global) -> Cluster:
    cluster = current_runtime().cluster
    if cluster is None:
        raise RuntimeError(
            f"cannot register {safe_repr(name)}: this run has left its cluster, where another "
            "node may own the name; rejoin with trio_otp.cluster.open_node"
        )
    return cluster


def register_name(runtime: Runtime, name: Name, pid: Pid) -> None:
    """Register `name` for `pid`. In a cluster a `Global` is only checked: claiming it blocks."""
    endpoint = pid._endpoint
    holder = runtime.names.get(name, endpoint)
    if holder is not endpoint:
        raise AlreadyStarted(name, holder.whereis())
    if isinstance(name, str) or (isinstance(name, Global) and runtime.is_lone_node):
        runtime.names[name] = endpoint
    elif isinstance(name, Via):
        if not name.registry.register_name(name.key, pid):
            raise AlreadyStarted(name, name.registry.whereis_name(name.key))
        runtime.names.pop(name, None)


async def claim_global_name(runtime: Runtime, name: Global, pid: Pid) -> None:
    """Complete `register_name` for a `Global`."""
    if not (runtime.is_lone_node and runtime.names.get(name) is pid._endpoint):
        await current_cluster(name).register(name, pid)
        runtime.names.pop(name, None)


def unregister_name(runtime: Runtime, name: Name, pid: Pid) -> None:
    """Release `name` if `pid` holds it or has reserved it. Never raises."""
    try:
        if runtime.names.get(name) is pid._endpoint:
            del runtime.names[name]
        elif isinstance(name, Via) and name.registry.whereis_name(name.key) is pid:
            name.registry.unregister_name(name.key)
    except BaseException as error:
        runtime.reporter.log_callback_error(f"the registry of {pid.path}", error)
