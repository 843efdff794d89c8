"""The tracer of an isolated child, which reports to its parent and so needs no SDK."""

from __future__ import annotations

from collections.abc import Callable

from opentelemetry import context as otel_context
from opentelemetry import metrics, trace
from opentelemetry.trace import Span

from .._process.endpoint import Envelope
from .._process.process import Process
from .._process.propagation import SpanOutcome, get_message_number
from .._process.runtime import Runtime
from ._metrics import Metrics
from ._tracer import SCOPE_NAME, Tracer, make_transparent_span

# Takes the message's number or 0, the outcome, and the duration and its attributes.
ReportFunction = Callable[[int, SpanOutcome | None, float, dict[str, str]], None]


class ChildTracer(Tracer):
    """The parent has the span of each numbered message. Others use this interpreter's provider."""

    def __init__(self, report: ReportFunction) -> None:
        super().__init__(trace.get_tracer(SCOPE_NAME), Metrics(metrics.NoOpMeter(SCOPE_NAME)))
        self._report = report

    def attach_runtime(self, runtime: Runtime) -> None:
        """The parent counts the child's events."""

    def start_span(
        self,
        server: Process,
        envelope: Envelope,
        name: str,
        attributes: dict[str, str],
        parent: otel_context.Context,
    ) -> Span:
        if not get_message_number(envelope[0]):
            span = super().start_span(server, envelope, name, attributes, parent)
            if span.is_recording():
                return span
        return make_transparent_span(parent)

    def record_duration(self, duration: float, attributes: dict[str, str]) -> None:
        self._report(0, None, duration, attributes)

    def finish_handler(
        self,
        kind: str,
        span: Span | None,
        outcome: SpanOutcome | None,
        duration: float,
        attributes: dict[str, str],
    ) -> None:
        if number := get_message_number(kind):
            self._report(number, outcome, duration, attributes)
        else:
            super().finish_handler(kind, span, outcome, duration, attributes)
