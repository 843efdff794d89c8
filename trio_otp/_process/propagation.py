"""Carrying a sender's context variables, or its trace, with a message.

They are attributes of the envelope's `kind`, which is then an `AnnotatedKind`. It is equal to the
plain string, so it survives everything that rebuilds, packs or transfers an envelope, and code
that does not propagate context needs no check for it.

The receiver annotates a message in `_admit`, which runs in the sender's task. Code that delivers
a message later, or from another task, must call `annotate_envelope` while it is in the sender's.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any, Final, Protocol, TypeAlias

from .endpoint import Envelope, WaitingEnvelope

TraceHeaders: TypeAlias = dict[str, str]
SpanOutcome: TypeAlias = dict[str, str | bool]  # The attributes that say how a handler ended.
# The number under which the parent of an isolated child keeps a message's context and span.
NUMBER_HEADER: Final = "trio_otp.number"


class AnnotatedKind(str):
    """Built by `annotate_kind`, since a `__new__` method would double the cost."""

    __slots__ = ("handler_context", "headers", "sender_context")

    sender_context: Context | None  # `None` if the sender is not a task of this interpreter.
    headers: TraceHeaders | None  # The trace of a remote sender.
    handler_context: Context | None  # For the handler's `Continue`, and for its crash report.


def annotate_kind(
    kind: str, sender_context: Context | None, headers: TraceHeaders | None = None
) -> AnnotatedKind:
    annotated = AnnotatedKind(kind)
    annotated.sender_context = sender_context
    annotated.headers = headers
    annotated.handler_context = None
    return annotated


def annotate_envelope(envelope: Envelope) -> Envelope:
    """Record the current task as the sender, unless a sender has been recorded."""
    kind, args, caller = envelope
    if type(kind) is AnnotatedKind or kind[0] in "!$":
        return envelope
    annotated = (annotate_kind(kind, copy_context()), args, caller)
    return annotated if type(envelope) is tuple else WaitingEnvelope((annotated[0], args, None))


def inherit_annotation(kind: str, cause: Envelope | None) -> str:
    """Return `kind` for a message that continues the handling of `cause`."""
    if cause is None or type(cause_kind := cause[0]) is not AnnotatedKind:
        return kind
    context = cause_kind.handler_context
    return annotate_kind(kind, cause_kind.sender_context if context is None else context)


def get_trace_headers(kind: str) -> TraceHeaders | None:
    """Return the headers with which to send a message to another runtime."""
    context = None
    if type(kind) is AnnotatedKind and (context := kind.sender_context) is None:
        return kind.headers  # This runtime only relays the message.
    if (active_tracer := tracer) is None or kind[0] in "!$":
        return None
    if context is None:
        return active_tracer.make_headers()
    return context.copy().run(active_tracer.make_headers)


def get_message_number(kind: str) -> int:
    """Return the `NUMBER_HEADER` of a message, or 0. A `Continue` has none."""
    if type(kind) is not AnnotatedKind or kind.headers is None:
        return 0
    try:
        return int(kind.headers.get(NUMBER_HEADER, 0))
    except ValueError:  # The parent has relayed the headers of another node.
        return 0


class IsolatedSpan(Protocol):
    """The span of a message that an isolated child handles. Its parent owns it."""

    def end(self, outcome: SpanOutcome | None = None) -> None: ...
    def end_at_exit(self, reason: object, has_begun: bool) -> None: ...


class Tracer(Protocol):
    """The core's interface to `trio_otp.otel`. `Any` stands for classes of higher layers."""

    def attach_runtime(self, runtime: Any) -> None:
        """A `Runtime` has been created."""

    def on_message(self, server: Any) -> None:
        """A message is being delivered to `server`."""

    def make_headers(self) -> TraceHeaders | None:
        """Serialize the current trace context."""

    def run_handler(
        self,
        server: Any,
        envelope: Envelope,
        function: Callable[..., object],
        args: tuple[object, ...],
    ) -> object:
        """Return the result of `function(*args)`, which may be an awaitable."""

    def start_isolated_span(
        self, proxy: Any, envelope: Envelope
    ) -> tuple[IsolatedSpan, TraceHeaders]:
        """Start a span, make it the current one, and return the headers for the child."""

    def record_duration(self, duration: float, attributes: dict[str, str]) -> None:
        """Record the duration of a handler that has run in an isolated child."""


# Shared by all threads. Read it as `propagation.tracer`, because `otel.instrument` replaces it.
tracer: Tracer | None = None
