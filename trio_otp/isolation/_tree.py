"""The child's part of the tree, for `snapshot` in the parent, which never waits for a reply."""

from __future__ import annotations

import time
from typing import Final

from .._process.process import Process
from .._snapshot import ProcessInfo, describe_node, get_root_nodes, walk_tree
from .._util.timer_queue import TimerCallback
from ._connection import Connection

_REFRESH_SECONDS: Final = 1.0  # For the counters, whose changes cause no event.
_MAX_CPU_FRACTION: Final = 0.05


def find_process(number: int) -> Process | None:
    """Return the process with this pid number, or the proxy of which it is a descendant."""
    last_process = None
    for node, process, _ in walk_tree(get_root_nodes()):
        last_process = process or last_process
        pid = node.pid if isinstance(node, ProcessInfo) else getattr(process, "pid", None)
        if pid is not None and pid._number == number:
            return last_process
    return None


class TreePublisher:
    """Sends the entries of the root's descendants after each event, and at an interval."""

    def __init__(self, connection: Connection, root: Process) -> None:
        self._connection = connection
        self._root = root
        self._timers = root.timers
        self._timer = TimerCallback(self.publish)
        self._earliest_time = root.timers.now()
        self._has_entries = False

    def schedule(self) -> None:
        self._timers.cancel(self._timer)
        self._timers.schedule(self._timer, self._earliest_time)

    def publish(self) -> None:
        timers, start_time = self._timers, time.thread_time()
        now = timers.now()
        # What the root has spawned is beside it here. It is shown below it, as it ends with it.
        others = [node for node in get_root_nodes() if node is not self._root]
        entries = [describe_node(*entry, now) for entry in walk_tree([self._root]) if entry[2]]
        entries += [
            describe_node(node, process, depth + 1, now)
            for node, process, depth in walk_tree(others)
        ]
        if entries or self._has_entries:
            self._connection.send_control("on_tree", self._connection.codec.pack(entries))
        self._has_entries = bool(entries)
        self._earliest_time = now + (time.thread_time() - start_time) / _MAX_CPU_FRACTION
        timers.cancel(self._timer)
        if entries:
            timers.schedule(self._timer, max(self._earliest_time, now + _REFRESH_SECONDS))
