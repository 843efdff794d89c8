"""The state that the processes of one `trio.run` share."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol
from weakref import WeakSet

import trio

from .._util.timer_queue import TimerQueue, VirtualTimerQueue
from . import propagation
from .endpoint import Endpoint, Pid
from .hosts import make_wrong_thread_error
from .reporter import Reporter


class Cluster(Protocol):
    """The core's interface to other nodes. Addresses are the classes of `addresses.py`."""

    def locate(self, address: Any) -> Endpoint:
        """Resolve a `Remote`."""

    def locate_global(self, name: Any) -> Endpoint:
        """Resolve a `Global`."""

    def grants_names(self) -> bool:
        """Whether `register` can complete without waiting for the end of an outage."""

    async def register(self, name: Any, pid: Pid) -> None:
        """Register the `Global` for `pid` until it exits, or raise `AlreadyStarted`."""


class Runtime:
    def __init__(self) -> None:
        clock = trio.lowlevel.current_clock()
        # A MockClock is recognized by its attribute: importing `trio.testing` imports pytest.
        is_virtual = hasattr(clock, "autojump_threshold")
        self.timers = VirtualTimerQueue(clock) if is_virtual else TimerQueue(clock)
        # Measures a busy server's time slice. Tests on a virtual clock must be repeatable, so
        # there each reading is 35 microseconds after the previous one.
        self.perf_counter: Callable[[], float] = (
            itertools.count(1, 35e-6).__next__ if is_virtual else time.perf_counter
        )
        self.reporter = Reporter(self.timers)
        # Local names, and names of any type that are reserved for a restart.
        self.names: dict[Hashable, Endpoint] = {}
        # These two are set while a block is open. `thread_local.names` is `names`, and so exists
        # only where this is the current runtime.
        self.thread_id: int | None = None
        self.thread_local = threading.local()
        self.pid_numbers: Iterator[int] = itertools.count(1)
        self.task_numbers = itertools.count(1)
        self.cluster: Cluster | None = None
        self.has_joined_cluster = False
        # While `otp.run` starts its tree, remote requests wait for names to be registered.
        self.is_application_starting = False
        self.trio_token = trio.lowlevel.current_trio_token()

    def activate(self) -> None:
        self.thread_id = threading.get_ident()
        self.thread_local.names = self.names

    def deactivate(self) -> None:
        """The last block has closed."""
        self.thread_id = None
        vars(self.thread_local).clear()
        self.reporter.end_window()

    @property
    def is_lone_node(self) -> bool:
        """Whether global names are local. After a join they never are: other nodes may own them."""
        return self.cluster is None and not self.has_joined_cluster


_runtime_var: trio.lowlevel.RunVar[Runtime] = trio.lowlevel.RunVar("trio_otp")
_runtimes: WeakSet[Runtime] = WeakSet()
_runtimes_lock = threading.Lock()


def get_runtimes() -> list[Runtime]:
    """Return the runtimes of all threads. Some of their runs may have finished."""
    with _runtimes_lock:
        return list(_runtimes)


def current_runtime() -> Runtime:
    try:
        return _runtime_var.get()
    except LookupError:
        runtime = Runtime()
        _runtime_var.set(runtime)
        with _runtimes_lock:
            _runtimes.add(runtime)
        if (tracer := propagation.tracer) is not None:
            tracer.attach_runtime(runtime)
        return runtime
    except RuntimeError:
        raise make_wrong_thread_error() from None
