"""The table model of `top`: rates, sorting, filtering and selection, with no terminal code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from .._snapshot import ProcessInfo, build_tree_prefixes, get_pid_number
from ._client import Report


class Row(NamedTuple):
    info: ProcessInfo
    pid: int | None
    tree_prefix: str
    rate: float | None  # messages per second; None until there are two reports


SORT_KEYS: Final[dict[str, Callable[[Row], float] | None]] = {
    "tree": None,
    "rate": lambda row: row.rate or 0,
    "mailbox": lambda row: row.info.mailbox,
    "restarts": lambda row: row.info.restarts,
}


def build_rows(report: Report, previous: Report | None) -> list[Row]:
    processes = report.tree.processes
    elapsed, previous_counts = 0.0, {}
    if previous is not None and previous.os_pid == report.os_pid:
        elapsed = report.clock - previous.clock
        previous_counts = {get_pid_number(info): info.handled for info in previous.tree}
    rows = []
    for info, tree_prefix in zip(processes, build_tree_prefixes(processes), strict=True):
        pid, rate = get_pid_number(info), None
        if pid is not None and elapsed > 0:
            rate = max(0, info.handled - previous_counts.get(pid, 0)) / elapsed
        rows.append(Row(info, pid, tree_prefix, rate))
    return rows


def filter_and_sort_rows(rows: list[Row], order: str, path_filter: str) -> list[Row]:
    """Return the rows whose path contains `path_filter`, in descending `order`."""
    if path_filter := path_filter.casefold():
        rows = [row for row in rows if path_filter in row.info.path.casefold()]
    key = SORT_KEYS[order]
    return rows if key is None else sorted(rows, key=key, reverse=True)


def find_selected_row(selected: Row, rows: Sequence[Row]) -> int | None:
    """Return the index of the selected process, or of its replacement after a restart."""
    replacement_index = None
    for index, row in enumerate(rows):
        if row.pid is not None and row.pid == selected.pid:
            return index
        # Dynamic children can share a path, so the highest restart count is preferred.
        if row.info.path == selected.info.path and (
            replacement_index is None or row.info.restarts > rows[replacement_index].info.restarts
        ):
            replacement_index = index
    return replacement_index
