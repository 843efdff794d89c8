"""Nodes that communicate through a Valkey or Redis server. Needs the extra `cluster`.

Inside `open_node`, the rest of the package takes `Remote`, `Global` and other nodes' pids as
addresses.
"""

import importlib.util

if not (importlib.util.find_spec("hiredis") and importlib.util.find_spec("msgspec")):
    raise ModuleNotFoundError(
        "trio_otp.cluster needs hiredis and msgspec: pip install 'trio-otp[cluster]'"
    )

from ._api import (
    MultiCallResult,
    abcast,
    fencing_token,
    monitor_nodes,
    multi_call,
    node,
    nodes,
    open_node,
    resolve,
    this_node,
    wait_for_nodes,
)
from ._events import ClusterEvent, JoinFailed, NodeDown, NodeUp, RemoteError
from ._local_broker import open_broker
from ._settings import NodeOptions
from ._singleton import singleton
from ._types import register_type

__all__ = [
    "ClusterEvent",
    "JoinFailed",
    "MultiCallResult",
    "NodeDown",
    "NodeOptions",
    "NodeUp",
    "RemoteError",
    "abcast",
    "fencing_token",
    "monitor_nodes",
    "multi_call",
    "node",
    "nodes",
    "open_broker",
    "open_node",
    "register_type",
    "resolve",
    "singleton",
    "this_node",
    "wait_for_nodes",
]
