"""Tracing, the event log and statistics of one server. It exists only while one of them is on."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TextIO

from .._process.endpoint import ACKED_NOTIFICATION, CALL, CAST, INFO, NOTIFICATION, Envelope
from .._process.options import DebugOption
from .._process.reporter import Reporter, get_message_type
from .._util.formatting import safe_repr

DEFAULT_LOG_LENGTH = 10
_PLAIN_KINDS = {
    CALL: "call",
    CAST: "cast",
    INFO: "message",
    NOTIFICATION: "message",
    ACKED_NOTIFICATION: "message",
}


@dataclass(frozen=True, slots=True)
class Statistics:
    """What a server has done since `sys.statistics` was turned on. Times are on trio's clock.

    Attributes:
        start_time: When counting began.
        current_time: When this was read.
        messages_in: The messages that it has dequeued, except system messages.
        messages_out: The replies that its callbacks have returned or sent before returning.
        busy_seconds: The time spent in callbacks, including their waits.
    """

    start_time: float
    current_time: float
    messages_in: int
    messages_out: int
    busy_seconds: float


class Debugger:
    def __init__(self, process_label: str, now: Callable[[], float], reporter: Reporter) -> None:
        self._reporter = reporter
        self._process_label = process_label
        self._now = now
        self.is_tracing = False
        self.log: deque[str] | None = None
        self._file: TextIO | None = None
        self._statistics_start_time: float | None = None
        self._received_count = self._reply_count = 0
        self._busy_seconds = 0.0
        self._current_message: tuple[Envelope, float] | None = None

    def enable(self, options: Iterable[DebugOption]) -> None:
        for option in options:
            if option == "trace":
                self.is_tracing = True
            elif option == "log":
                self.set_log_length(DEFAULT_LOG_LENGTH)
            elif option == "statistics":
                self.set_statistics(True)
            else:
                self.set_log_file(option)

    @property
    def enabled_options(self) -> tuple[str, ...]:
        switches = {
            "trace": self.is_tracing,
            "log": self.log is not None,
            "log_to_file": self._file is not None,
            "statistics": self._statistics_start_time is not None,
        }
        return tuple(name for name, is_enabled in switches.items() if is_enabled)

    def set_log_length(self, length: int) -> None:
        self.log = deque(self.log or (), maxlen=length) if length else None

    def set_log_file(self, path: str | os.PathLike[str] | None) -> None:
        new_file = None if path is None else open(path, "a", encoding="utf-8", buffering=1)  # noqa: SIM115
        old_file, self._file = self._file, new_file
        if old_file is not None:
            # Each line is flushed as it is written, so any error has been logged by `_emit`.
            with contextlib.suppress(OSError):
                old_file.close()

    def set_statistics(self, is_enabled: bool) -> None:
        if is_enabled != (self._statistics_start_time is not None):
            self._statistics_start_time = self._now() if is_enabled else None
            self._received_count = self._reply_count = 0
            self._busy_seconds = 0.0

    def get_statistics(self) -> Statistics | None:
        if self._statistics_start_time is None:
            return None
        return Statistics(
            self._statistics_start_time,
            self._now(),
            self._received_count,
            self._reply_count,
            self._busy_seconds,
        )

    def record_received(self, envelope: Envelope) -> None:
        kind, args, caller = envelope
        self._current_message = (envelope, self._now())
        self._received_count += 1
        if not self._shows_values:
            return
        if kind in _PLAIN_KINDS:
            description = f"{_PLAIN_KINDS[kind]} {safe_repr(args[0])}"
        else:
            verb = "" if kind[0] == "!" else "cast " if caller is None else "call "
            description = f"{verb}{get_message_type(envelope)}({', '.join(map(safe_repr, args))})"
        self._emit(
            f"got {description}" + ("" if caller is None else f" from {caller.pid or 'a task'}")
        )

    @property
    def is_handling(self) -> bool:
        return self._current_message is not None

    def record_handled(self, state: object) -> None:
        assert self._current_message is not None
        (_, _, caller), start_time = self._current_message
        self._current_message = None
        self._busy_seconds += self._now() - start_time
        sent = ""
        if caller is not None and not caller.waiting:
            self._reply_count += 1
            sent = (
                f"sent {safe_repr(getattr(caller, '_value', None))} to {caller.pid or 'a task'}, "
            )
        if self._shows_values:
            self._emit(f"{sent}new state {safe_repr(state)}")

    @property
    def _shows_values(self) -> bool:
        return self.is_tracing or self.log is not None or self._file is not None

    def _emit(self, event: str) -> None:
        line = f"*DBG* {self._process_label} {event}"
        if self.log is not None:
            self.log.append(event)
        # An output that cannot be written is turned off, and the server keeps running.
        if self.is_tracing and not self._write_line(line, sys.stdout):
            self.is_tracing = False
        if self._file is not None and not self._write_line(line, self._file):
            self.set_log_file(None)

    def _write_line(self, line: str, file: TextIO) -> bool:
        try:
            print(line, file=file)
        except Exception as error:
            self._reporter.log_callback_error(f"writing the trace of {self._process_label}", error)
            return False
        return True
