"""The implementation of `propagation.Tracer`: a span and a duration for each handler's run."""

from __future__ import annotations

import functools
import logging
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from typing import Final

from opentelemetry import context as otel_context
from opentelemetry import propagate, trace
from opentelemetry.trace import Span, SpanKind

from .._process.endpoint import CALL, CAST, INFO, Envelope, is_priority
from .._process.process import Process
from .._process.propagation import AnnotatedKind, SpanOutcome, TraceHeaders
from .._process.runtime import Runtime
from .._process.spec import get_server_class
from .._server.loop import CALLBACK_NAMES, CONTINUE, PLAIN_TYPES, get_handler_name, is_awaitable
from .._server.process import GenServerProcess
from .._util.formatting import format_type_name
from ._metrics import SERVER_ATTRIBUTE, Metrics
from ._outcomes import describe_error, describe_exit, describe_result, end_span, log_sdk_error

SCOPE_NAME: Final = "trio_otp"
_CACHED_HANDLERS: Final = 10_000
_EMPTY_CONTEXT: Final = otel_context.Context()
_MESSAGE_KINDS: Final = frozenset({CALL, CAST, INFO})


class Tracer:
    def __init__(self, otel_tracer: trace.Tracer, metrics: Metrics) -> None:
        self._otel_tracer = otel_tracer
        self.metrics = metrics

    def attach_runtime(self, runtime: Runtime) -> None:
        subscription = (self.metrics.record_event, logging.DEBUG)
        if subscription not in runtime.reporter.subscriptions:
            runtime.reporter.set_subscriptions([*runtime.reporter.subscriptions, subscription])

    def detach_runtime(self, runtime: Runtime) -> None:
        reporter, hook = runtime.reporter, self.metrics.record_event
        reporter.set_subscriptions([entry for entry in reporter.subscriptions if entry[0] != hook])

    def on_message(self, server: Process) -> None:
        if server not in self.metrics.servers:
            self.metrics.add_server(server)

    def make_headers(self) -> TraceHeaders | None:
        headers: TraceHeaders = {}
        try:
            propagate.inject(headers)
        except Exception as error:
            log_sdk_error(error)
        return headers or None

    def run_handler(
        self,
        server: GenServerProcess,
        envelope: Envelope,
        function: Callable[..., object],
        args: tuple[object, ...],
    ) -> object:
        run = _HandlerRun(self, server, envelope)
        try:
            result = function(*args)
        except BaseException as error:
            run.finish(None, error)
            raise
        if type(result) not in PLAIN_TYPES and is_awaitable(result):
            return _await_handler(run, result)
        run.finish(result, None)
        return result

    def start_isolated_span(
        self, proxy: Process, envelope: Envelope
    ) -> tuple[_IsolatedSpan, TraceHeaders]:
        name, attributes = _describe_handler(
            get_server_class(proxy.spec).__name__, str(envelope[0])
        )
        parent = _get_parent_context(envelope[0])
        span = self.start_span(proxy, envelope, name, attributes, parent)
        otel_context.attach(trace.set_span_in_context(span, parent))
        return _IsolatedSpan(span), self.make_headers() or {}

    def start_span(
        self,
        server: Process,
        envelope: Envelope,
        name: str,
        attributes: dict[str, str],
        parent: otel_context.Context,
    ) -> Span:
        kind, args, caller = envelope
        if caller is not None:
            span_kind = SpanKind.SERVER
        else:
            span_kind = SpanKind.INTERNAL if kind == CONTINUE else SpanKind.CONSUMER
        # Attributes that are set later cost the SDK twice as much.
        entry = self.metrics.servers.get(server)
        attributes = {**attributes, "trio_otp.path": (entry or server).path}
        if kind in _MESSAGE_KINDS:
            attributes["trio_otp.message_type"] = format_type_name(args[0])
        try:
            return self._otel_tracer.start_span(name, parent, span_kind, attributes)
        except Exception as error:
            log_sdk_error(error)
            return make_transparent_span(parent)

    def record_duration(self, duration: float, attributes: dict[str, str]) -> None:
        self.metrics.handler_duration.record(duration, attributes)

    def finish_handler(
        self,
        kind: str,
        span: Span | None,
        outcome: SpanOutcome | None,
        duration: float,
        attributes: dict[str, str],
    ) -> None:
        self.record_duration(duration, attributes)
        if span is not None:
            end_span(span, outcome)


def make_transparent_span(parent: otel_context.Context) -> Span:
    """Return a span that records nothing, and whose children become those of `parent`."""
    return trace.NonRecordingSpan(trace.get_current_span(parent).get_span_context())


async def _await_handler(run: _HandlerRun, awaitable: Awaitable[object]) -> object:
    try:
        result = await awaitable
    except BaseException as error:
        run.finish(None, error)
        raise
    run.finish(result, None)
    return result


class _HandlerRun:
    """Its span, if it has one, is the current span from `__init__` until `finish`."""

    __slots__ = ("_attributes", "_kind", "_server", "_span", "_start_time", "_token", "_tracer")

    def __init__(self, tracer: Tracer, server: GenServerProcess, envelope: Envelope) -> None:
        kind = self._kind = envelope[0]
        self._tracer, self._server = tracer, server
        name, self._attributes = _describe_handler(type(server.state).__name__, str(kind))
        parent = _get_parent_context(kind)
        self._span: Span | None = None
        # A notification or a timeout has no sender, and a `Continue` may follow one.
        if not is_priority(kind) or trace.get_current_span(parent).get_span_context().is_valid:
            span = self._span = tracer.start_span(server, envelope, name, self._attributes, parent)
            self._token = otel_context.attach(trace.set_span_in_context(span, parent))
        self._start_time = server.timers.now()

    def finish(self, result: object, error: BaseException | None) -> None:
        server, kind, span = self._server, self._kind, self._span
        duration = server.timers.now() - self._start_time
        outcome = None
        if error is not None:
            outcome = describe_error(server, kind, error)
        elif type(result) not in PLAIN_TYPES or kind in CALLBACK_NAMES:
            outcome = describe_result(kind, result)
        # While the span is current, so that it can be the duration's exemplar.
        self._tracer.finish_handler(kind, span, outcome, duration, self._attributes)
        if span is not None:
            if type(kind) is AnnotatedKind:
                kind.handler_context = copy_context()
            otel_context.detach(self._token)


class _IsolatedSpan:
    def __init__(self, span: Span) -> None:
        self._span = span

    def end(self, outcome: SpanOutcome | None = None) -> None:
        end_span(self._span, outcome)

    def end_at_exit(self, reason: object, has_begun: bool) -> None:
        self.end(describe_exit(reason) if has_begun else {"trio_otp.begun": False})


@functools.lru_cache(_CACHED_HANDLERS)
def _describe_handler(server: str, kind: str) -> tuple[str, dict[str, str]]:
    """Return the span's name, and the attributes of the span and of the duration."""
    handler = get_handler_name(kind)
    return f"{server}.{handler}", {SERVER_ATTRIBUTE: server, "trio_otp.handler": handler}


def _get_parent_context(kind: str) -> otel_context.Context:
    if type(kind) is AnnotatedKind:
        if kind.sender_context is not None:
            return kind.sender_context.run(otel_context.get_current)
        if kind.headers is not None:
            try:
                return propagate.extract(kind.headers)
            except Exception as error:
                log_sdk_error(error)
    return _EMPTY_CONTEXT
