"""A node: the state that outlives its incarnations, and the process that runs them in turn."""

from __future__ import annotations

import itertools
import random
import secrets
from math import inf
from typing import Final

import trio
from trio.lowlevel import enable_ki_protection

from .._process.addresses import Global, Remote, resolve_address
from .._process.endpoint import NOTIFICATION, Endpoint, Pid
from .._process.null_endpoint import UnreachableEndpoint
from .._process.process import Process, require_process
from .._process.reasons import UNSET, Exit
from .._process.runtime import Runtime, current_runtime
from .._process.scopes import stop_requested
from .._remote.identities import Identities
from .._util.formatting import safe_repr
from .._util.timer_queue import VirtualTimerQueue
from ._broker import ServerInfo
from ._codec import Codec
from ._events import ClusterEvent, EventKind, JoinFailed, NodeDown, NodeLeftEvent, NodeUp
from ._handover import Handovers
from ._keys import encode_key
from ._session import Session
from ._settings import Settings
from ._types import TypeRegistry

_STOP_POLL_SECONDS: Final = 0.1
_FIRST_RECONNECT_DELAY: Final = 0.02
# A handover takes one lease to detect a crash, or one lease of grace after a loss of data.
_HANDOVER_TIMEOUT_LEASES: Final = 2


class NodeLeaving(RuntimeError):
    """The awaited change cannot happen, because the node is leaving its cluster."""


class Node:
    """Implements the core's `Cluster`, and `SessionOwner`."""

    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self.runtime = runtime
        self.settings = settings
        self.name = settings.name
        # An incarnation is this prefix and a counter, so a node can replace only itself.
        self.identities = Identities(
            runtime, self.name, secrets.token_hex(8), self._find_local_owner
        )
        self.codec = Codec(TypeRegistry(), self.identities)
        handover_timeout = _HANDOVER_TIMEOUT_LEASES * settings.lease
        self.handovers = Handovers(runtime, handover_timeout, self._find_owner)
        self.session: Session | None = None  # while it is in the cluster
        self.cluster_epoch = b""  # It changes when the broker loses the cluster's data.
        self.is_leaving = False
        self.subscribers: dict[Pid, None] = {}
        self.first_join = trio.Event()
        self._changed = trio.Event()
        self._eviction_policy: str | None = None

    def publish_event(self, kind: EventKind, detail: str) -> None:
        self.runtime.reporter.publish(ClusterEvent(None, self.name, kind, detail))

    def notify_change(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    async def wait_for_change(self, deadline: float = inf) -> None:
        """Wait until a node comes up or goes down, or a global name is freed."""
        if self.is_leaving:
            raise NodeLeaving(f"node {self.name} is leaving its cluster")
        with trio.move_on_at(deadline):
            await self._changed.wait()

    def _find_local_owner(self, key: bytes) -> Endpoint | None:
        return None if self.session is None else self.session.names.find_local_owner(key)

    def _find_owner(self, key: bytes) -> Endpoint | None:
        return None if self.session is None else self.session.names.find_owner(key)

    # Cluster

    def locate_global(self, name: Global) -> Endpoint:
        return self.handovers.resolve_name(encode_key(name))

    def locate(self, address: Remote) -> Endpoint:
        session = self.session
        assert isinstance(address.name, str)  # For a `Keyed`, it is given the supervisor's name.
        if session and (endpoint := session.members.find_endpoint(address.node, address.name)):
            return endpoint
        if address.node == self.name:
            return resolve_address(address.name)
        return UnreachableEndpoint(self.runtime, address.node, address.name)

    def grants_names(self) -> bool:
        if self.session is None or self.is_leaving:
            return False
        return self.session.names.grants_resume_at <= trio.current_time()

    @enable_ki_protection
    async def register(self, name: Global, pid: Pid, is_singleton: bool = False) -> None:
        process = pid._endpoint
        assert isinstance(process, Process)
        encode_key(name)
        was_reported = False
        while True:
            session = self.session
            if session is not None and self.grants_names():
                if await session.names.claim(name, process, is_singleton):
                    return
                continue
            # A graceful process is only asked to stop, and reads no message before it has started.
            if process.stop_reason is not UNSET:
                raise Exit(process.stop_reason)
            resume_at = inf if session is None else session.names.grants_resume_at
            if not was_reported and not self.is_leaving:
                was_reported = True
                seconds = resume_at - trio.current_time()
                condition = f"for {seconds:.1f} s, as the broker has just started or lost data"
                condition = "until it has rejoined" if session is None else condition
                self.publish_event("waiting", f"cannot register {safe_repr(name)} {condition}")
            await self.wait_for_change(min(resume_at, trio.current_time() + _STOP_POLL_SECONDS))

    # SessionOwner

    def on_joined(self, session: Session, server: ServerInfo, cluster_epoch: bytes) -> None:
        self.session, self.cluster_epoch = session, cluster_epoch
        self.identities.incarnation = session.incarnation
        self.codec.max_message_bytes = server.max_message_bytes
        self.runtime.has_joined_cluster = True
        self.first_join.set()
        self.publish_event("joined", f"has joined the cluster at {self.settings.address}")
        if server.eviction_policy not in (None, self._eviction_policy):
            self.publish_event(
                "misconfigured",
                f"uses a broker with maxmemory-policy {server.eviction_policy}, where an eviction "
                "disconnects nodes: set maxmemory-policy noeviction",
            )
        self._eviction_policy = server.eviction_policy
        self.notify_change()

    def on_disconnected(self, cause: str) -> None:
        self.session = None
        if not self.is_leaving:
            self.publish_event("disconnected", f"is disconnected from its cluster: {cause}")
        self.notify_change()

    def on_node_up(self, name: str) -> None:
        self.publish_event("node_up", f"sees {name} come up")
        self._notify_subscribers(NodeUp(name))

    def on_node_down(self, name: str, cause: str | None) -> None:
        """`cause` is `None` if it is this node that has disconnected."""
        if cause == "left":
            event = NodeLeftEvent(None, self.name, "node_down", f"sees {name} leave")
            self.runtime.reporter.publish(event)
        elif cause is not None:
            self.publish_event("node_down", f"sees {name} go down: {cause}")
        self._notify_subscribers(NodeDown(name))

    def _notify_subscribers(self, message: NodeUp | NodeDown) -> None:
        for pid in list(self.subscribers):
            pid._endpoint.deliver((NOTIFICATION, (message,), None))
        self.notify_change()

    def _on_exit(self, pid: Pid | None, reason: object) -> None:
        if pid is not None:
            self.subscribers.pop(pid, None)

    # Lifecycle

    @enable_ki_protection
    async def run_reconnect_loop(self) -> str | None:
        """Return `None` after leaving, or the cause if the first attempt to join fails."""
        failure_count, last_cause = 0, None
        for counter in itertools.count(1):
            session = Session(self, f"{self.identities.incarnation_prefix}{counter:08x}")
            await session.run()
            if not self.first_join.is_set() or self.is_leaving:
                break
            if self.identities.incarnation == session.incarnation:
                failure_count, last_cause = 0, None
            elif session.end_cause != last_cause:
                last_cause = session.end_cause
                self.publish_event("disconnected", f"cannot rejoin, and will retry: {last_cause}")
            # Rejoining frees its global names at once, so their owners must have exited first.
            with trio.move_on_after(self.settings.lease):
                for pid in session.killed_name_owners:
                    await pid.wait()
            delay = _FIRST_RECONNECT_DELAY * 2 ** min(failure_count, 6)
            await trio.sleep(min(delay, self.settings.heartbeat_interval) * random.uniform(0.5, 1))
            failure_count += 1
        return None if self.first_join.is_set() else session.end_cause

    async def leave(self) -> None:
        """Stop the owners of global names while the lease still covers them, and then leave."""
        self.is_leaving = True
        self.notify_change()
        owners = [] if self.session is None else self.session.names.get_local_owners()
        pids = [owner.pid for owner in owners]
        for owner in owners:
            owner.shut_down()
        for pid in pids:
            await pid.wait()
        if self.session is not None:
            await self.session.leave()

    def close(self) -> None:
        self.runtime.cluster = None
        self.is_leaving = True
        self.notify_change()
        self.handovers.finish_all()
        for pid in self.subscribers:
            pid._endpoint.remove_exit_listener(self)


def find_node() -> Node | None:
    node = current_runtime().cluster
    return node if isinstance(node, Node) else None


def require_node(operation: str) -> Node:
    if (node := find_node()) is None:
        raise RuntimeError(f"{operation} needs a cluster: join one with trio_otp.cluster.open_node")
    return node


@enable_ki_protection
async def run_node(settings: Settings, *, task_status: trio.TaskStatus[None]) -> None:
    runtime = current_runtime()
    if (running_node := find_node()) is not None:
        raise RuntimeError(f"this trio.run is the node {running_node.name} already")
    if isinstance(runtime.timers, VirtualTimerQueue):
        raise RuntimeError("a node cannot run on a virtual clock, as its lease is in real time")
    cause = _find_lone_name_conflict(runtime) or await _run_until_left(
        Node(runtime, settings), task_status
    )
    if cause is not None:
        error = JoinFailed(f"node {settings.name} cannot join through {settings.address}: {cause}")
        # Its starter gets the error. Raising it would also log it, with a useless traceback.
        require_process("a node").cancel(error)


def _find_lone_name_conflict(runtime: Runtime) -> str | None:
    for name, process in runtime.names.items() if runtime.is_lone_node else ():
        if isinstance(name, Global) and process.whereis() is not None:
            return (
                f"{process.path} registered {safe_repr(name)} before the join, and another "
                "node may own that name: start the node first"
            )
    return None


async def _run_until_left(node: Node, task_status: trio.TaskStatus[None]) -> str | None:
    @enable_ki_protection
    async def report_started() -> None:
        await node.first_join.wait()
        task_status.started()

    @enable_ki_protection
    async def leave_on_stop_request(scope: trio.CancelScope) -> None:
        await stop_requested()
        await node.leave()
        scope.cancel()  # The broker does not respond, so the lease has to expire.

    cause = None
    node.runtime.cluster = node
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(report_started)
            nursery.start_soon(leave_on_stop_request, nursery.cancel_scope)
            cause = await node.run_reconnect_loop()
            nursery.cancel_scope.cancel()
    finally:
        node.close()
    return cause
