"""Ends the interpreter when a stop outlasts its deadline for a reason that trio cannot cancel.

The timer is `faulthandler.dump_traceback_later`, whose thread needs neither the event loop nor the
GIL. An interpreter has only one such timer.
"""

from __future__ import annotations

import atexit
import faulthandler
import os
import sys
import threading
import time
import traceback
from math import inf

# Long enough for ProcessStuck to be logged, which happens one second after a kill.
_GRACE_SECONDS = 3.0
# faulthandler rejects much larger timeouts, so these count as infinite.
_MAX_TIMEOUT_SECONDS = 1e9
# The time that the caller of `run` gets to begin exiting if the deadline has already passed.
_MIN_EXIT_SECONDS = 1.0
_STDERR_FILENO = 2

_armed_watchdogs: set[Watchdog] = set()
_forking_thread_ids: set[int] = set()


class Watchdog:
    """Prints every thread's stack and exits with status 1, three seconds after `deadline`."""

    def __init__(self) -> None:
        self.deadline = inf  # on the clock of `time.monotonic`
        self._os_pid = os.getpid()

    def arm(self, timeout: float) -> None:
        """Set the deadline to `timeout` seconds from now, unless it is already earlier."""
        if timeout < _MAX_TIMEOUT_SECONDS:
            self.deadline = min(self.deadline, time.monotonic() + timeout)
            self._enable()

    def disarm(self) -> None:
        """Stop the timer, but apply the deadline again if the interpreter exits before it.

        The timer cannot stay on, because the caller of `run` may continue for any length of time.
        """
        if self not in _armed_watchdogs:
            return
        _armed_watchdogs.remove(self)
        faulthandler.cancel_dump_traceback_later()
        _update_timer()
        if threading.current_thread() is not threading.main_thread():
            return  # The main thread decides when the program ends.
        self.deadline = max(self.deadline, time.monotonic() + _MIN_EXIT_SECONDS)
        atexit.register(self._enable_before_deadline)
        # The interpreter joins non-daemon threads before it calls `atexit` functions, and there is
        # no public hook for that stage.
        if sum(not thread.daemon for thread in threading.enumerate()) > 1:
            timer = threading.Timer(self.deadline - time.monotonic(), self._enable_if_exiting)
            timer.daemon = True
            timer.start()

    def _enable(self) -> None:
        if os.getpid() == self._os_pid:
            _armed_watchdogs.add(self)
            _update_timer()

    def _enable_before_deadline(self) -> None:
        if time.monotonic() < self.deadline:
            self._enable()

    def _enable_if_exiting(self) -> None:
        if _is_interpreter_exiting():
            self._enable()


def _is_interpreter_exiting() -> bool:
    """Whether the main thread has left the program: it runs no code, or that of `threading`."""
    main_thread = threading.main_thread()
    frame = sys._current_frames().get(main_thread.ident or 0)
    if frame is None or not main_thread.is_alive():
        return True
    *_, (outermost_frame, _) = traceback.walk_stack(frame)
    return outermost_frame.f_globals is vars(threading)


def _update_timer() -> None:
    if _armed_watchdogs and not _forking_thread_ids:
        deadline = min(watchdog.deadline for watchdog in _armed_watchdogs) + _GRACE_SECONDS
        timeout = max(deadline - time.monotonic(), 0.001)  # faulthandler rejects 0.
        faulthandler.dump_traceback_later(timeout, exit=True, file=_STDERR_FILENO)


if sys.platform != "win32":
    # A forked child inherits faulthandler's locks but not its thread, and would deadlock at exit
    # waiting for that thread. The timer is therefore off during a fork.

    def _pause_timer() -> None:
        _forking_thread_ids.add(threading.get_ident())
        if _armed_watchdogs:
            faulthandler.cancel_dump_traceback_later()

    def _resume_timer() -> None:
        _forking_thread_ids.discard(threading.get_ident())
        _update_timer()

    def _reset_in_child() -> None:
        _forking_thread_ids.clear()
        _armed_watchdogs.clear()

    os.register_at_fork(
        before=_pause_timer, after_in_parent=_resume_timer, after_in_child=_reset_in_child
    )
