"""One namespace for a parent and its isolated child.

The parent's table is the authority. The child adds each of its names to it, and asks it about any
other name. `whereis` is synchronous, so that question blocks the child until the parent replies.
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Hashable
from typing import Any, cast

from .._process.addresses import Global, Remote, resolve_address
from .._process.endpoint import Endpoint, Pid
from .._process.null_endpoint import NullEndpoint
from .._remote.endpoints import RemoteEndpoint
from .._remote.peer import Peer
from .._remote.protocol import Packed, Target
from .._util.formatting import format_id, safe_repr
from .._util.timer_queue import TimerCallback
from ._connection import Connection
from ._framing import make_frame, receive_frame


class NameEndpoint(RemoteEndpoint):
    """Whichever process has a name in the other interpreter, including one that is restarting."""

    __slots__ = ("_find_pid",)

    def __init__(
        self, peer: Peer, key: Target, name: Hashable, find_pid: Callable[[], Pid | None]
    ) -> None:
        super().__init__(peer.pids, peer.name, peer.incarnation, key, format_id(name))
        self._find_pid = find_pid

    def whereis(self) -> Pid | None:
        return self._find_pid()

    def link(self, other: Pid) -> None:
        if (pid := self.whereis()) is not None:
            pid._endpoint.link(other)

    def unlink(self, other: Pid) -> None:
        if (pid := self.whereis()) is not None:
            pid._endpoint.unlink(other)


class ChildNames(dict[Hashable, Endpoint]):
    """The child's `Runtime.names`."""

    def __init__(self, connection: Connection, replies: socket.socket, root_name: object) -> None:
        super().__init__()
        self._connection = connection
        self._replies = replies
        self._root_name = root_name  # The proxy holds it in the parent.
        self._parent_names: dict[Hashable, NameEndpoint] = {}

    def _query_parent(self, name: Hashable) -> tuple[bool, Pid | None]:
        """Return whether the name is in use, and the process that is running under it."""
        codec = self._connection.codec
        self._connection.send_control("on_name_query", codec.dump(name))
        is_used, pid = cast("tuple[bool, Pid | None]", codec.unpack(receive_frame(self._replies)))
        if not is_used:
            self._parent_names.pop(name, None)
        return is_used, pid

    def _find_in_parent(self, name: Hashable) -> Endpoint | None:
        if not isinstance(name, str | Global | Remote) or not self._query_parent(name)[0]:
            return None
        connection = self._connection
        key = name if isinstance(name, str) else (connection.codec.dump(name),)
        endpoint = NameEndpoint(connection.peer, key, name, lambda: self._query_parent(name)[1])
        return self._parent_names.setdefault(name, endpoint)

    def __missing__(self, name: Hashable) -> Endpoint:
        endpoint: Endpoint | None = self.get(name)
        if endpoint is None:
            raise KeyError(name)
        return endpoint

    def get(self, name: Hashable, default: Any = None) -> Any:
        if (endpoint := super().get(name)) is not None or name == self._root_name:
            return endpoint or default
        # A message for a name that has since been released is rejected by the parent. Only a
        # registration, which is the use that has a `default`, needs a current answer.
        cached = self._parent_names.get(name) if default is None else None
        return cached or self._find_in_parent(name) or default

    def __setitem__(self, name: Hashable, endpoint: Endpoint) -> None:
        if isinstance(name, Global):
            raise RuntimeError(
                f"cannot register {safe_repr(name)} inside an isolated child: "
                "give the name to the spec that is passed to isolated()"
            )
        super().__setitem__(name, endpoint)
        if isinstance(name, str) and name != self._root_name:
            packed_pid = self._connection.codec.pack(endpoint.whereis())
            self._connection.send_control("on_name_registered", name, packed_pid)

    def setdefault(self, name: Hashable, default: Endpoint, /) -> Endpoint:
        if name not in self and not isinstance(name, Global):
            self[name] = default
        return super().get(name, default)

    def __delitem__(self, name: Hashable) -> None:
        super().__delitem__(name)
        if isinstance(name, str) and name != self._root_name:
            # A supervisor reserves the name for a restart later in this step. The parent must not
            # reject a call in between, so at first it only learns that no process has the name.
            self._connection.send_control("on_name_registered", name, None)
            timers = self._connection.runtime.timers
            timers.schedule(TimerCallback(lambda: self._release_if_unused(name)), timers.now())

    def _release_if_unused(self, name: str) -> None:
        if name not in self:
            self._connection.send_control("on_name_released", name)


class ParentNames:
    """The entries of the parent's `Runtime.names` that lead to one child."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._names = connection.runtime.names
        self._endpoints: dict[Hashable, NameEndpoint] = {}

    def answer_query(self, packed_name: Packed) -> bytes:
        codec = self._connection.codec
        name = cast("str | Global | Remote | Exception", codec.unpack_or_error(packed_name))
        is_used, pid = False, None
        if not isinstance(name, Exception) and name not in self._endpoints:
            endpoint = resolve_address(name)
            is_used, pid = not isinstance(endpoint, NullEndpoint), endpoint.whereis()
        return make_frame(codec.dump((is_used, pid)))

    def register(self, name: str, packed_pid: Packed) -> None:
        pid = cast("Pid | None", self._connection.codec.unpack(packed_pid))
        self.release(name)
        if name not in self._names:
            endpoint = NameEndpoint(self._connection.peer, name, name, lambda: pid)
            self._names[name] = self._endpoints[name] = endpoint

    def release(self, name: Hashable) -> None:
        if self._endpoints.pop(name, None) is not None:
            del self._names[name]

    def release_all(self) -> None:
        for name in list(self._endpoints):
            self.release(name)
