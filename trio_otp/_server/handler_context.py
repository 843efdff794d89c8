"""Running a handler in its sender's context variables, and under the tracer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context, ContextVar, copy_context
from types import CoroutineType
from typing import Any, Final, Self

from .._process import propagation
from .._process.group import group_var
from .._process.process import process_var
from .._process.propagation import AnnotatedKind, annotate_kind
from .loop import PLAIN_TYPES, is_awaitable
from .process import concurrent_envelope_var, get_current_message

# The variables that say which process is running. A handler has the server's values of these.
_IDENTITY_VARIABLES: Final[tuple[ContextVar[Any], ...]] = (
    process_var,
    group_var,
    concurrent_envelope_var,
)


def wrap_with_context(function: Callable[..., object]) -> Callable[..., object]:
    def run_in_context(*args: object) -> object:
        server, envelope = get_current_message()
        tracer = propagation.tracer
        if server.spec._settings.context == "server":
            if tracer is None:
                return function(*args)
            return tracer.run_handler(server, envelope, function, args)
        kind = envelope[0]
        if type(kind) is not AnnotatedKind:
            # A notification. Its crash report needs the handler's context too.
            kind = annotate_kind(kind, None)
            envelope = server.current_envelope = (kind, envelope[1], envelope[2])
        context = kind.handler_context = _make_handler_context(kind.sender_context)
        if tracer is None:
            result = context.run(function, *args)
        else:
            result = context.run(tracer.run_handler, server, envelope, function, args)
        if type(result) in PLAIN_TYPES:
            return result
        if type(result) is CoroutineType:
            return _CoroutineInContext(result, context)
        return (
            _CoroutineInContext(_await_result(result), context) if is_awaitable(result) else result
        )

    return run_in_context


def _make_handler_context(sender_context: Context | None) -> Context:
    if sender_context is None:
        return copy_context()
    context = sender_context.copy()
    for variable in _IDENTITY_VARIABLES:
        if (value := variable.get()) is not context.get(variable):
            context.run(variable.set, value)
    return context


def adopt_variables(context: Context) -> None:
    """Set the variables of `context` in the current task, which keeps its own identity."""
    for variable, value in context.items():
        if variable not in _IDENTITY_VARIABLES:
            variable.set(value)


async def _await_result(awaitable: Awaitable[object]) -> object:
    return await awaitable


class _CoroutineInContext:
    """Awaits a coroutine, and runs each of its steps in `context`.

    Replacing `Task.context` takes effect only at the task's next step, so it would add two
    scheduler steps to each message. It is not a generator, because `Task.iter_await_frames` must
    reach the handler's frames through it.
    """

    __slots__ = ("_context", "_coroutine")

    def __init__(self, coroutine: Coroutine[Any, Any, object], context: Context) -> None:
        self._coroutine: Any = coroutine
        self._context = context

    def __await__(self) -> Self:
        return self

    def __next__(self) -> object:
        return self._context.run(self._coroutine.send, None)

    def send(self, value: object) -> object:
        return self._context.run(self._coroutine.send, value)

    def throw(self, *error: object) -> object:
        return self._context.run(self._coroutine.throw, *error)

    def close(self) -> None:
        self._context.run(self._coroutine.close)

    @property
    def cr_frame(self) -> object:
        return self._coroutine.cr_frame

    @property
    def cr_await(self) -> object:
        return self._coroutine.cr_await
