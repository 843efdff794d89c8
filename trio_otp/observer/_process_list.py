"""The list widget of `top`. It renders only visible lines, so the row count does not slow it."""

from __future__ import annotations

from typing import ClassVar

from rich.cells import set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from .._snapshot import format_duration
from ._table import Row, find_selected_row

_COLUMN_WIDTHS = {"PID": 8, "STATUS": 11, "MSG/S": 9, "MAILBOX": 10, "RESTARTS": 9, "UPTIME": 8}
_MIN_NAME_WIDTH = 16
_PLAIN, _BOLD, _DIM = Style(), Style(bold=True), Style(dim=True)
_OK, _WARNING, _ERROR = Style(color="green"), Style(color="yellow"), Style(color="red", bold=True)
_HEADING = Style(bold=True, color="cyan")
_SELECTED = Style(reverse=True)


class ProcessList(ScrollView, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", "jump(False)", show=False),
        Binding("end", "jump(True)", show=False),
    ]

    class Moved(Message):
        """The selection has changed, or the selected row has new values."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self.cursor = 0
        self._as_tree = True

    @property
    def selected(self) -> Row | None:
        return self.rows[self.cursor] if self.rows else None

    def set_rows(self, rows: list[Row], as_tree: bool, reset_cursor: bool = False) -> None:
        selected, cursor = self.selected, self.cursor
        # A cursor on the first row of a sorted list stays there, to keep the top rows visible.
        if reset_cursor or selected is None or not (cursor or as_tree):
            cursor = 0
        elif (selected_index := find_selected_row(selected, rows)) is not None:
            cursor = selected_index
        self.rows, self._as_tree = rows, as_tree
        self.virtual_size = Size(0, len(rows) + 1)
        self._select_row(cursor, should_scroll=reset_cursor or cursor != self.cursor)

    def _select_row(self, index: int, should_scroll: bool = True) -> None:
        self.cursor = max(0, min(index, len(self.rows) - 1))
        if should_scroll:
            # Two lines: the row, and the heading that covers the first line of the view.
            self.scroll_to_region(Region(0, self.cursor, 1, 2), animate=False, force=True)
        self.refresh()
        self.post_message(self.Moved())

    def action_move(self, step: int) -> None:
        self._select_row(self.cursor + step)

    def action_page(self, step: int) -> None:
        self._select_row(self.cursor + step * max(1, self.size.height - 2))

    def action_jump(self, to_end: bool) -> None:
        self._select_row(len(self.rows) if to_end else 0)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None and offset.y:
            self._select_row(self.scroll_offset.y + offset.y - 1)

    def render_line(self, y: int) -> Strip:
        width = self.scrollable_content_region.width
        name_width = max(_MIN_NAME_WIDTH, width - sum(_COLUMN_WIDTHS.values()) - 1)
        index = self.scroll_offset.y + y - 1
        if y == 0:
            titles = "".join(title.rjust(size) for title, size in _COLUMN_WIDTHS.items())
            segments = [Segment("PROCESS".ljust(name_width) + titles, _HEADING)]
        elif index < len(self.rows):
            segments = self._render_row(self.rows[index], name_width)
            if index == self.cursor:
                segments = [Segment("".join(segment.text for segment in segments), _SELECTED)]
        else:
            segments = []
        return Strip(segments).adjust_cell_length(width, _PLAIN).apply_style(self.rich_style)

    def _render_row(self, row: Row, name_width: int) -> list[Segment]:
        info = row.info
        # Text is truncated on the left, where rows differ least.
        if self._as_tree:
            tree_prefix, name = _truncate_left(row.tree_prefix, name_width // 2), info.label
        else:
            tree_prefix, name = "", _truncate_left(info.path, name_width)
        status_style = _ERROR if not info.healthy else _OK if info.status == "running" else _WARNING
        cells = [
            (str(row.pid or "-"), _DIM),
            (info.status, status_style),
            ("-" if row.rate is None else f"{row.rate:,.0f}", _PLAIN if row.rate else _DIM),
            (f"{info.mailbox:,}", _WARNING if info.mailbox else _DIM),
            (f"{info.restarts:,}", _WARNING if info.restarts else _DIM),
            (format_duration(info.uptime), _PLAIN),
        ]
        return [
            Segment(tree_prefix, _DIM),
            Segment(
                set_cell_size(name, name_width - len(tree_prefix)),
                _BOLD if info.type == "supervisor" else _PLAIN,
            ),
            *(
                Segment(text.rjust(size), style)
                for (text, style), size in zip(cells, _COLUMN_WIDTHS.values(), strict=True)
            ),
        ]


def _truncate_left(text: str, width: int) -> str:
    return text if len(text) <= width else "…" + text[1 - width :]
