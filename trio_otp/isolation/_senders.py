"""Relating what a server in the child does to the sender of each message.

Context variables cannot be copied to another interpreter, and the child has no span exporter. So
the parent keeps the sender's context and the span of each message until the child has handled it.
The child's log records, crash and span attributes name the message by its number.

A message is tracked only with `context="sender"` or while tracing is on.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Final, NamedTuple

from .._process import propagation
from .._process.endpoint import Envelope
from .._process.process import Process
from .._process.propagation import (
    NUMBER_HEADER,
    AnnotatedKind,
    IsolatedSpan,
    SpanOutcome,
    annotate_kind,
)

# A span takes kilobytes, so one for a message behind a longer backlog ends at once.
_MAX_OPEN_SPANS: Final = 10_000
# In the child, the number of the tracked message that is being handled.
message_number_var: ContextVar[int] = ContextVar("trio_otp.message_number", default=0)


class _TrackedMessage(NamedTuple):
    context: Context
    span: IsolatedSpan | None


class TrackedMessages:
    """The parent's record of the messages that one instance of a child has not finished."""

    def __init__(self) -> None:
        self._messages: dict[int, _TrackedMessage] = {}

    def add(self, proxy: Process, number: int, envelope: Envelope) -> Envelope:
        """Return the envelope to send."""
        kind, args, caller = envelope
        assert type(kind) is AnnotatedKind
        context = proxy.group.context
        if proxy.spec._settings.context == "sender" and kind.sender_context is not None:
            context = kind.sender_context
        context = context.copy()
        span, headers = None, kind.headers or {}
        if (tracer := propagation.tracer) is not None:
            span, headers = context.run(tracer.start_isolated_span, proxy, envelope)
            if len(self._messages) >= _MAX_OPEN_SPANS:
                span.end()
                span = None
        self._messages[number] = _TrackedMessage(context, span)
        return annotate_kind(kind, None, headers | {NUMBER_HEADER: str(number)}), args, caller

    def run_in_context(self, number: int, function: Callable[..., object], *args: object) -> None:
        if (message := self._messages.get(number)) is None:
            function(*args)
        else:
            message.context.copy().run(function, *args)

    def end_span(self, number: int, outcome: SpanOutcome | None) -> None:
        if (message := self._messages.get(number)) is not None and message.span is not None:
            self._messages[number] = message._replace(span=None)
            message.span.end(outcome)

    def remove(self, number: int) -> None:
        if (message := self._messages.pop(number, None)) is not None and message.span is not None:
            message.span.end()

    def end_all_spans(self, begun_count: int, exit_reason: object) -> None:
        for number, (_, span) in self._messages.items():
            if span is not None:
                span.end_at_exit(exit_reason, has_begun=number <= begun_count)
