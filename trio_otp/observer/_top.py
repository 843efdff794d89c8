"""`trio-otp top`. Text from the application goes into `Text` objects, never into markup."""

from __future__ import annotations

import itertools
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.message import Message
from textual.widgets import Footer, Input, Static

from .._util.formatting import escape_control_chars
from ._client import Report, fetch_details, fetch_report
from ._process_list import ProcessList
from ._protocol import ProcessDetails
from ._sockets import ObserverError, find_socket
from ._table import SORT_KEYS, Row, build_rows, filter_and_sort_rows


@dataclass
class ReportReceived(Message):
    report: Report
    rows: list[Row]


@dataclass
class ConnectionLost(Message):
    cause: str


@dataclass
class DetailsReceived(Message):
    pid: int
    details: ProcessDetails | None


def _make_placeholder(text: str) -> ProcessDetails:
    return ProcessDetails(about=[text], stack=[], state=[])


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "ProcessList"
    CSS = """
    #summary { padding: 0 1; background: $panel; max-height: 3; }
    ProcessList { height: 3fr; overflow-x: hidden; padding-left: 1; scrollbar-size-vertical: 1; }
    #panes { height: 2fr; }
    VerticalScroll { border: round $panel-lighten-2; border-title-color: $text; padding: 0 1;
                     scrollbar-size-vertical: 1; }
    VerticalScroll:focus { border: round $accent; }
    Input { display: none; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
        Binding("s", "sort", "Sort"),
        # These move the focus. With priority they do so before the next key is routed.
        Binding("slash", "filter", "Filter", priority=True),
        Binding("enter", "apply_filter", show=False, priority=True),
        Binding("escape", "clear_filter", "Clear filter", priority=True),
    ]

    def __init__(
        self, path: Path, first_report: Report, interval: float, rediscover: bool = False
    ) -> None:
        """With `rediscover`, a socket that is removed is looked up in the default directory."""
        super().__init__()
        self._path, self._interval, self._rediscover = path, interval, rediscover
        self._report = first_report
        self._rows = build_rows(first_report, None)
        self._orders = itertools.cycle(SORT_KEYS)
        self._order = next(self._orders)
        self._connection_error: str | None = None
        self._details = DetailsReceived(0, None)
        self._selected_pid: int | None = None
        self._selection_changed = threading.Event()
        self._finished = threading.Event()
        self._list = ProcessList()
        self._filter = Input(placeholder="part of a path", compact=True)
        self._summary = Static(id="summary")
        self._process = Static(id="process")
        self._crashes = Static(id="crashes")

    def compose(self) -> ComposeResult:
        yield self._summary
        yield self._list
        yield self._filter
        with Horizontal(id="panes"):
            for title, content in (("Process", self._process), ("Recent crashes", self._crashes)):
                pane = VerticalScroll(content)
                pane.border_title = title
                yield pane
        yield Footer()

    def on_mount(self) -> None:
        self._draw()
        # Not Textual's workers: quitting would wait for a request to a blocked application.
        for poll in (self._poll_tree, self._poll_details):
            threading.Thread(target=poll, daemon=True).start()

    def on_unmount(self) -> None:
        self._finished.set()
        self._selection_changed.set()

    # Polling threads

    def _poll_tree(self) -> None:
        previous, is_disconnected = self._report, False
        while not self._finished.wait(self._interval):
            try:
                if is_disconnected and self._rediscover and not self._path.exists():
                    self._path = find_socket()
                report = fetch_report(self._path)
            except ObserverError as error:
                is_disconnected = True
                self.post_message(ConnectionLost(str(error)))
            else:
                self.post_message(ReportReceived(report, build_rows(report, previous)))
                previous, is_disconnected = report, False

    def _poll_details(self) -> None:
        while not self._finished.is_set():
            self._selection_changed.clear()
            if (pid := self._selected_pid) is not None:
                try:
                    self.post_message(DetailsReceived(pid, fetch_details(self._path, pid)))
                except ObserverError as error:
                    self.post_message(
                        DetailsReceived(pid, _make_placeholder(escape_control_chars(str(error))))
                    )
            self._selection_changed.wait(self._interval)

    # Message handlers and actions

    def on_report_received(self, message: ReportReceived) -> None:
        self._report, self._rows, self._connection_error = message.report, message.rows, None
        self._draw()

    def on_connection_lost(self, message: ConnectionLost) -> None:
        self._connection_error = message.cause
        self._draw_summary()

    def on_details_received(self, message: DetailsReceived) -> None:
        self._details = message
        self._draw_process()

    def on_process_list_moved(self) -> None:
        row = self._list.selected
        if (pid := None if row is None else row.pid) != self._selected_pid:
            self._selected_pid = pid
            self._selection_changed.set()
        self._draw_process()

    def on_input_changed(self) -> None:
        self._draw(reset_cursor=True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        is_filter_focused = self.focused is self._filter
        if action == "filter":
            return not is_filter_focused  # A slash in the filter is part of a path.
        return is_filter_focused or action != "apply_filter"

    def action_sort(self) -> None:
        self._order = next(self._orders)
        self._draw(reset_cursor=True)

    def action_filter(self) -> None:
        self._filter.display = True
        self.set_focus(self._filter)

    def action_apply_filter(self) -> None:
        self.set_focus(self._list)
        self._filter.call_later(self._hide_empty_filter)  # after its queued key events

    def action_clear_filter(self) -> None:
        self._filter.call_later(self._filter.clear)
        self.action_apply_filter()

    def _hide_empty_filter(self) -> None:
        self._filter.display = bool(self._filter.value) or self.focused is self._filter

    # Rendering

    def _draw(self, reset_cursor: bool = False) -> None:
        text = self._filter.value
        rows = filter_and_sort_rows(self._rows, self._order, text)
        self._list.set_rows(rows, self._order == "tree" and not text, reset_cursor)
        self._draw_summary()
        self._draw_crashes()

    def _draw_summary(self) -> None:
        if self._connection_error is not None:
            self._summary.update(
                Text(f"out of date: {escape_control_chars(self._connection_error)}", "bold red")
            )
            return
        report, rows = self._report, self._rows
        metrics = [
            f"pid {report.os_pid}",
            f"{sum(row.pid is not None for row in rows):,} processes",
            f"{sum(row.rate or 0 for row in rows):,.0f} msg/s",
            f"{sum(row.info.mailbox for row in rows):,} queued",
            f"{report.crash_count:,} crashes",
            f"order: {self._order}",
        ]
        health = ("healthy", "bold green") if report.tree.healthy else ("unhealthy", "bold red")
        separator = "  ·  " if self.size.width >= 110 else " · "
        self._summary.update(Text.assemble(health, separator, separator.join(metrics)))

    def _draw_crashes(self) -> None:
        lines = []
        for crash in reversed(self._report.crashes):
            timestamp = time.strftime("%H:%M:%S ", time.localtime(crash.time))
            lines.append(
                Text.assemble(
                    (timestamp, "dim"), (crash.path, "bold"), (f"  {crash.origin}", "dim")
                )
            )
            lines.append(Text(f"  {crash.reason}", "red"))
        self._crashes.update(Text("\n").join(lines or [Text("none", "dim")]))

    def _draw_process(self) -> None:
        row = self._list.selected
        if row is None:
            self._process.update(Text("none", "dim"))
            return
        info = row.info
        lines = [Text.assemble((info.path, "bold"), f"  {info.status}, {info.handled:,} handled")]
        if info.last_exit is not None:
            lines.append(Text(f"last exit: {info.last_exit}", "red"))
        if self._details.pid == row.pid:
            details = self._details.details or _make_placeholder("the process has exited")
            lines += map(Text, details["about"])
            for heading, section in (("Stack", details["stack"]), ("State", details["state"])):
                if section:
                    lines.append(Text(heading, "bold cyan"))
                    lines += (Text(f"  {line}") for line in section)
        self._process.update(Text("\n").join(lines))
