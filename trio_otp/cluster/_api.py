"""Joining a cluster, and the functions that concern several nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from math import inf
from typing import Any, NamedTuple, Unpack

import trio
from trio.lowlevel import enable_ki_protection

from .._process.addresses import (
    LONE_NODE_NAME,
    Address,
    Global,
    Remote,
    make_route,
    resolve_address,
)
from .._process.calls import request as send_request
from .._process.context_managers import RootProcessManager
from .._process.endpoint import CALL, NOTIFICATION, Pid
from .._process.errors import MailboxFull, NoProcess, StartFailed
from .._process.hosts import require_host
from .._process.null_endpoint import UnreachableEndpoint
from .._process.process import require_process
from .._process.spec import ChildSpec, child
from .._remote.endpoints import RemoteEndpoint
from .._remote.permissions import WHEREIS
from .._remote.protocol import Cast
from .._server.ref import call, cast
from .._util.formatting import safe_repr
from .._util.validation import check_seconds
from ._events import NodeUp
from ._keys import encode_key
from ._node import find_node, require_node, run_node
from ._settings import NodeOptions, make_settings, validate_name


def node(name: str, url: str, **options: Unpack[NodeOptions]) -> ChildSpec[Any]:
    """The node as a child. Put it before the children that use the cluster.

    It fails to start, with a `JoinFailed` as the reason, where `open_node` would raise one. To
    wait for a broker that is not up yet, use `otp.child(node(...), backoff=otp.Backoff())`.

    Raises:
        ValueError: The name, the URL or an option is invalid.
    """
    settings = make_settings(name, url, options)
    # It has its own timeouts for leaving, and so have the owners of global names.
    return child(run_node, settings, id="node", graceful=True, shutdown=inf, modules=())


class _NodeContextManager(RootProcessManager[None]):
    async def _start_root(self) -> None:
        try:
            await self._start_root_process()
        except StartFailed as failure:
            if not isinstance(cause := failure.reason, Exception):
                raise
        else:
            return
        raise cause


def open_node(
    name: str, url: str, **options: Unpack[NodeOptions]
) -> AbstractAsyncContextManager[None]:
    """Make this `trio.run` the node `name` for the length of an `async with`.

    After the first join it reconnects automatically. Leaving the block stops the owners of global
    names, delivers the messages in the inbox, flushes the outboxes and notifies the other nodes.

    Args:
        name: Unique in the cluster. If a crashed node still has it, joining waits for that
            node's lease to expire.
        url: The broker: `redis://`, `valkey://`, `rediss://`, `valkeys://`, `unix://`,
            `redis+sentinel://` or `host:port`, with optional credentials and database number.
        options: See `NodeOptions`.

    Raises:
        ValueError: The name, the URL or an option is invalid.
        JoinFailed: The broker is absent or refuses the node, a running node has the name, or a
            process has registered a `Global` name before the join.
    """
    return _NodeContextManager(node(name, url, **options))


def this_node() -> str:
    """This node's name, or `"nonode@nohost"` outside a cluster."""
    local_node = find_node()
    return LONE_NODE_NAME if local_node is None else local_node.name


def nodes() -> list[str]:
    """The names of the other nodes that are up, sorted. Empty while disconnected."""
    if (local_node := find_node()) is None or local_node.session is None:
        return []
    return sorted(local_node.session.members.by_name)


async def wait_for_nodes(*names: str) -> None:
    """Wait until this node is in the cluster and all of these are up. It has no timeout."""
    if not trio.lowlevel.in_trio_task():
        return await require_host().run_trio(wait_for_nodes, *names)
    local_node = require_node("wait_for_nodes")
    expected = {validate_name("a node's name", name) for name in names} - {local_node.name}
    await trio.lowlevel.checkpoint()
    while local_node.session is None or not expected <= local_node.session.members.by_name.keys():
        await local_node.wait_for_change()
    return None


@enable_ki_protection
def monitor_nodes(on: bool = True) -> None:
    """Subscribe the current process to `NodeUp` and `NodeDown`, or unsubscribe if `on` is false.

    It begins with a `NodeUp` for each node that is up already, so none can be missed.
    """
    local_node, process = require_node("monitor_nodes"), require_process("monitor_nodes")
    if not on:
        local_node.subscribers.pop(process.pid, None)
        process.remove_exit_listener(local_node)
    elif process.pid not in local_node.subscribers:
        local_node.subscribers[process.pid] = None
        process.add_exit_listener(local_node)
        for name in nodes():
            process.deliver((NOTIFICATION, (NodeUp(name),), None))


async def resolve(address: Address, /, timeout: float = 5) -> Pid | None:
    """Ask an address's own node which process is there now. `whereis` never asks.

    Raises:
        ProcessExited: The node is down. The reason is `NOCONNECTION`.
        CallTimeout: No reply arrived within `timeout` seconds.
    """
    if not trio.lowlevel.in_trio_task():
        return await require_host().run_trio(resolve, address, timeout)
    await trio.lowlevel.checkpoint()
    if not isinstance(target := resolve_address(address), RemoteEndpoint | UnreachableEndpoint):
        return target.whereis()
    pid: Pid | None = await send_request(make_route(address), WHEREIS, (), timeout)
    return pid


def fencing_token(name: Global, /) -> int:
    """A number that is higher for each new owner of a global name.

    Send it with every write to an external store, and have the store refuse a lower one than it
    has seen. That stops an owner that was paused in the middle of a handler.

    Raises:
        NoProcess: No process on this node has the name.
    """
    if not isinstance(name, Global):
        raise TypeError(f"fencing_token takes a Global, not {safe_repr(name)}")
    session = require_node("fencing_token").session
    if session is not None:
        session.lease.check()
        name_lease = session.names.local_names.get(encode_key(name))
        if name_lease is not None and name_lease.token is not None:
            return name_lease.token
    raise NoProcess(f"no process on this node has the name {safe_repr(name)}")


class MultiCallResult(NamedTuple):
    """What `multi_call` returns. Both parts are in the order in which the nodes were given.

    Attributes:
        replies: Each reply, by the name of its node.
        bad_nodes: Those that were down, had no such server, failed or timed out.
    """

    replies: dict[str, Any]
    bad_nodes: list[str]


def _select_nodes(name: str, request: object, node_names: Iterable[str] | None) -> list[str]:
    if not isinstance(name, str):
        raise TypeError(f"the server's name must be a str, not {safe_repr(name)}")
    if isinstance(node_names, str):
        raise TypeError(f"nodes must be a list of names, such as [{safe_repr(node_names)}]")
    selected = (
        sorted([this_node(), *nodes()]) if node_names is None else [*dict.fromkeys(node_names)]
    )
    for node_name in selected:
        validate_name("a node's name", node_name)
    for node_name in selected:
        endpoint = resolve_address(Remote(name, node_name))
        if isinstance(endpoint, RemoteEndpoint) and (peer := endpoint.find_peer()):
            # A request that is not serializable must raise before any node receives it.
            peer.outbox.encode(Cast(name, CALL, peer.codec.pack_all((request,))))
            break
    return selected


async def multi_call(
    name: str, request: object, /, *, nodes: Iterable[str] | None = None, timeout: float = inf
) -> MultiCallResult:
    """Call `handle_call` of the server with the local name `name` on several nodes concurrently.

    A node on which the call fails is listed in `bad_nodes`, and a late reply is dropped.

    Args:
        name: The server's name on each node.
        request: The same for all.
        nodes: By default all that are up, this one included.
        timeout: The seconds to wait for all the replies.

    Raises:
        TypeError: The request is not serializable. No node received it.
    """
    if not trio.lowlevel.in_trio_task():
        function = partial(multi_call, nodes=nodes, timeout=timeout)
        return await require_host().run_trio(function, name, request)
    check_seconds("timeout", timeout)
    local_name, selected = this_node(), _select_nodes(name, request, nodes)
    replies: dict[str, Any] = {}

    async def call_node(node_name: str) -> None:
        with contextlib.suppress(Exception):
            replies[node_name] = await call(Remote(name, node_name), request, timeout)

    async with trio.open_nursery() as nursery:
        for node_name in selected:
            if node_name != local_name:
                nursery.start_soon(call_node, node_name)
        if local_name in selected:
            await call_node(local_name)  # In this task, so that a call to itself is a `Deadlock`.
    return MultiCallResult(
        {node_name: replies[node_name] for node_name in selected if node_name in replies},
        [node_name for node_name in selected if node_name not in replies],
    )


def abcast(name: str, request: object, /, *, nodes: Iterable[str] | None = None) -> None:
    """Cast to the server with the local name `name` on several nodes: by default all that are up.

    Where there is no such node or server, the request is reported dropped.

    Raises:
        TypeError: The request is not serializable. No node received it.
        MailboxFull: The nodes that the error names had no capacity. The others got the request.
    """
    full_nodes = []
    for node_name in _select_nodes(name, request, nodes):
        try:
            cast(Remote(name, node_name), request)
        except MailboxFull:
            full_nodes.append(node_name)
    if full_nodes:
        raise MailboxFull(f"the mailbox of {safe_repr(name)} is full on {', '.join(full_nodes)}")
