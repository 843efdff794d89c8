"""The handlers that turn OS signals into a stop request and a kill request."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import TypeAlias

_Handler: TypeAlias = Callable[[int, FrameType | None], object] | int

# A wrapper such as `uv run` forwards a signal that the whole process group has already received.
DUPLICATE_WINDOW_SECONDS = 0.5
_HANGUP_SIGNALS = () if sys.platform == "win32" else (signal.SIGHUP,)

_replaced_handlers: dict[int, _Handler] = {}
_masks_before_fork: dict[int, set[int | signal.Signals]] = {}  # by thread identifier


def get_default_signals() -> list[int]:
    """SIGINT, SIGTERM, and SIGHUP unless it is ignored (`nohup`) or already has a handler."""
    hangup = [number for number in _HANGUP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


class StopSignalHandler:
    """Calls `on_stop` for the first signal, and `on_kill` for a second, distinct request.

    Both are called with the signal number, from a Python signal handler. Unlike
    `trio.open_signal_receiver`, that works while a child blocks the event loop.
    """

    def __init__(self, on_stop: Callable[[int], None], on_kill: Callable[[int], None]) -> None:
        self._on_stop = on_stop
        self._on_kill = on_kill
        self._is_stop_requested = False
        self._is_kill_requested = False
        self._first_signal_number: int | None = None
        self._duplicate_deadline = 0.0

    @contextlib.contextmanager
    def install(self, signal_numbers: Iterable[int]) -> Iterator[None]:
        """Handle `signal_numbers` inside a `with` block, then restore the previous handlers."""
        with contextlib.ExitStack() as stack:
            for number in dict.fromkeys(signal_numbers):
                # None means a handler installed outside Python, which cannot be restored.
                previous = signal.signal(number, self._handle_signal) or signal.SIG_DFL
                _replaced_handlers[number] = previous
                stack.callback(_restore_handler, number)
            try:
                yield
            finally:
                # After a fast stop, a duplicate would reach the restored handler and end the
                # interpreter before it has run `atexit` functions and flushed its files.
                if self._is_stop_requested and not self._is_kill_requested:
                    time.sleep(max(0, self._duplicate_deadline - time.monotonic()))

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        # SIGHUP never counts toward a kill: terminals repeat it, and systemd pairs it with SIGTERM.
        is_counted = number not in _HANGUP_SIGNALS
        if self._first_signal_number is None:
            self._first_signal_number = number if is_counted else None
            self._duplicate_deadline = now + DUPLICATE_WINDOW_SECONDS
            if not self._is_stop_requested:
                self._is_stop_requested = True
                self._on_stop(number)
            return
        is_duplicate = number == self._first_signal_number and now < self._duplicate_deadline
        if is_counted and not is_duplicate and not self._is_kill_requested:
            self._is_kill_requested = True
            self._on_kill(number)


def _restore_handler(number: int) -> None:
    if number in _replaced_handlers:
        signal.signal(number, _replaced_handlers.pop(number))


if sys.platform != "win32":
    # Python discards the signals that a child receives before its fork hooks run. They are blocked
    # across the fork, so that they are delivered after the child has restored the handlers.

    def _block_signals() -> None:
        if _replaced_handlers:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced_handlers))
            _masks_before_fork[threading.get_ident()] = mask

    def _unblock_signals() -> None:
        if (mask := _masks_before_fork.pop(threading.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _restore_handlers_in_child() -> None:
        for number in list(_replaced_handlers):
            _restore_handler(number)
        _unblock_signals()

    os.register_at_fork(
        before=_block_signals,
        after_in_parent=_unblock_signals,
        after_in_child=_restore_handlers_in_child,
    )
