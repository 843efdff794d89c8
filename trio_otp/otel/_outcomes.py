"""How a handler ended, as plain data that an isolated child can send to its parent.

No value is included, and so no exception's message, which often contains an argument.
"""

from __future__ import annotations

import traceback
from typing import Any, Final

from opentelemetry.trace import Span, StatusCode

from .._process.cancellation import is_cancellation
from .._process.endpoint import CALL
from .._process.errors import BadReturn
from .._process.propagation import SpanOutcome
from .._process.reasons import UNSET, Constant, get_exit_reason, is_normal_exit
from .._process.runtime import current_runtime
from .._server.actions import ACTION_TYPES, Reply, Stop
from .._server.loop import CALLBACK_NAMES
from .._server.process import GenServerProcess
from .._util.formatting import format_type_name

_ERROR_TYPE: Final = "error.type"
_STACKTRACE: Final = "exception.stacktrace"


def describe_error(server: GenServerProcess, kind: str, error: BaseException) -> SpanOutcome:
    if is_cancellation(error):
        # By a kill, `handler_timeout` or a helper's crash, or else because the caller left.
        reason = server.exit_reason
        if reason is UNSET and server.helpers is not None and server.helpers.failure is not None:
            reason = get_exit_reason(server.helpers.failure)
        return {"trio_otp.cancelled": True} | ({} if reason is UNSET else describe_exit(reason))
    if (expected_error := server.find_expected_error(kind, error)) is not None:
        return {"trio_otp.raised": format_type_name(expected_error)}
    return describe_exit(get_exit_reason(error))


def describe_result(kind: str, result: Any) -> SpanOutcome:
    is_callback = kind in CALLBACK_NAMES
    is_reply = isinstance(result, Reply) and (kind == CALL or not is_callback)
    action = result.then if is_reply else result
    is_valid_action = action is None or isinstance(action, ACTION_TYPES)
    if (kind == CALL and not is_reply) or (not is_valid_action and (is_reply or is_callback)):
        return {_ERROR_TYPE: BadReturn.__name__}
    return describe_exit(action.reason) if isinstance(action, Stop) else {}


def describe_exit(reason: object) -> SpanOutcome:
    if is_normal_exit(reason):
        return {}
    outcome: SpanOutcome = {
        _ERROR_TYPE: repr(reason) if isinstance(reason, Constant) else format_type_name(reason)
    }
    if isinstance(reason, BaseException) and reason.__traceback__ is not None:
        outcome[_STACKTRACE] = "".join(traceback.format_tb(reason.__traceback__))
    return outcome


def end_span(span: Span, outcome: SpanOutcome | None) -> None:
    if outcome:
        span.set_attributes({key: outcome[key] for key in outcome.keys() - {_STACKTRACE}})
        if (error_type := outcome.get(_ERROR_TYPE)) is not None:
            span.set_status(StatusCode.ERROR, f"the server exited with {error_type}")
            if (stacktrace := outcome.get(_STACKTRACE)) is not None:
                span.add_event("exception", {"exception.type": error_type, _STACKTRACE: stacktrace})
    try:
        span.end()
    except Exception as error:
        log_sdk_error(error)


def log_sdk_error(error: Exception) -> None:
    """A faulty sampler, span processor or propagator must not crash a server or its sender."""
    current_runtime().reporter.log_callback_error("OpenTelemetry", error)
