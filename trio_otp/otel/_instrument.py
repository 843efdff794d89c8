"""Turning the instrumentation on and off, in every thread's run."""

from __future__ import annotations

import contextlib
import threading

import trio
from opentelemetry import metrics, trace

from .._process import propagation
from .._process.runtime import Runtime, get_runtimes
from .._snapshot import get_root_nodes, walk_tree
from ._metrics import Metrics
from ._tracer import SCOPE_NAME, Tracer

_lock = threading.Lock()  # Held while the instrumentation is active.


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> contextlib.AbstractContextManager[object]:
    """Record a span for each call, cast and send that a server handles, and record metrics.

    It takes effect immediately, in every tree in the program, including those that are running
    already, so it works inside or outside `trio.run`. Used in a `with` statement, it ends with the
    block. No argument, result or exception message is recorded.

    Args:
        tracer_provider: By default the global one.
        meter_provider: By default the global one.

    Raises:
        RuntimeError: The instrumentation is active already.
    """
    if not _lock.acquire(blocking=False):
        raise RuntimeError("otel.instrument() is active already: one call covers the program")
    with contextlib.ExitStack() as cleanups:
        cleanups.callback(_lock.release)
        tracer = Tracer(
            trace.get_tracer(SCOPE_NAME, tracer_provider=tracer_provider),
            Metrics(metrics.get_meter(SCOPE_NAME, meter_provider=meter_provider)),
        )
        cleanups.callback(set_tracer, None)
        set_tracer(tracer)
        return cleanups.pop_all()


def set_tracer(tracer: Tracer | None) -> None:
    """Replace the tracer, and update the processes that are running."""
    previous = propagation.tracer
    assert previous is None or isinstance(previous, Tracer)  # Only this function sets it.
    propagation.tracer = tracer
    current_token = trio.lowlevel.current_trio_token() if trio.lowlevel.in_trio_run() else None
    for runtime in get_runtimes():
        if runtime.trio_token is current_token:
            _update_runtime(runtime, previous)
        else:
            with contextlib.suppress(trio.RunFinishedError):
                runtime.trio_token.run_sync_soon(_update_runtime, runtime, previous)


def _update_runtime(runtime: Runtime, previous: Tracer | None) -> None:
    if previous is not None:
        previous.detach_runtime(runtime)
    if (tracer := propagation.tracer) is not None:
        tracer.attach_runtime(runtime)
    for _, process, _ in walk_tree(get_root_nodes()):
        if process is not None:
            process.on_tracer_changed()
            if previous is not None:
                previous.metrics.remove_server(process)
