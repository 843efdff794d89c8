"""The links between local processes and the processes of one peer."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from .._process.endpoint import Pid
from .protocol import Target


class Link(NamedTuple):
    remote_pid: Pid
    key: Target  # of `remote_pid`
    requested_key: Target  # It differs from `key` if the link was made to a name.


class LinkTable:
    def __init__(self) -> None:
        self._links: dict[Pid, dict[Pid, Link]] = {}
        self._link_counts: Counter[Pid] = Counter()  # by remote pid

    def add(self, local_pid: Pid, link: Link) -> None:
        links = self._links.setdefault(local_pid, {})
        self._link_counts[link.remote_pid] += link.remote_pid not in links
        links[link.remote_pid] = link

    def remove(self, local_pid: Pid, remote_pid: Pid) -> bool:
        """Return whether the link existed."""
        links = self._links.get(local_pid)
        if links is None or links.pop(remote_pid, None) is None:
            return False
        if not links:
            del self._links[local_pid]
        self._link_counts[remote_pid] -= 1
        if not self._link_counts[remote_pid]:
            del self._link_counts[remote_pid]
        return True

    def find(self, local_pid: Pid, key: Target) -> list[Link]:
        links = self._links.get(local_pid, {}).values()
        return [link for link in links if key in (link.key, link.requested_key)]

    def is_linked(self, remote_pid: Pid) -> bool:
        return remote_pid in self._link_counts

    def drain(self) -> list[tuple[Pid, Pid]]:
        """Remove every link, and return the pairs of local and remote pids."""
        pairs = [(local, remote) for local, links in self._links.items() for remote in links]
        self._links.clear()
        self._link_counts.clear()
        return pairs
