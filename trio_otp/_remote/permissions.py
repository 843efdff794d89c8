"""Which requests another runtime may make of a local process."""

from __future__ import annotations

from types import FunctionType, UnionType
from typing import Final

from .._process.endpoint import (
    BARRIER,
    CALL,
    CAST,
    INFO,
    KEYWORDS_SUFFIX,
    NOTIFICATION,
    STOP,
    Endpoint,
)
from .._process.process import Process
from .._process.spec import get_server_class
from .._server.genserver import GenServer
from .._server.process import GenServerProcess
from .._supervisor.keyed import KeyEndpoint
from .._util.formatting import format_id, safe_repr
from .._util.signatures import find_binding_error, get_signature
from .protocol import Call, Cast, ProtocolError

WHEREIS: Final = "$whereis"  # The dispatcher replies to it; no process receives it.
# The system messages that may be sent, with the types of their arguments.
SYSTEM_KINDS: Final[dict[str, tuple[type | UnionType, ...]]] = {
    WHEREIS: (),
    BARRIER: (),
    STOP: (object,),
    "$get_state": (),
    "$get_status": (),
    "$suspend": (bool,),
    "$debug": (str, int | None),
}
_CALLBACK_KINDS: Final = frozenset({CALL, CAST, INFO, NOTIFICATION})


def validate_request(target: Endpoint, request: Call | Cast) -> None:
    """Accept only callbacks, handlers with matching parameters, and `SYSTEM_KINDS`."""
    kind, args = request.kind, request.args
    if kind in _CALLBACK_KINDS:
        is_allowed = len(args) == 1 and (type(request) is Call) == (kind == CALL)
    elif not kind.removesuffix(KEYWORDS_SUFFIX).isidentifier():
        types = SYSTEM_KINDS.get(kind)
        is_allowed = (
            types is not None
            and (type(request) is Call or kind == STOP)
            and len(args) == len(types)
            and all(map(isinstance, args, types))
        )
    elif (cls := _find_server_class(target)) is not None:
        handler = getattr(cls, kind, None)  # `None` with keywords, which the server checks.
        if (
            type(handler) is FunctionType
            and kind in cls.__otp__.handlers  # The server itself refuses any other method.
            and (problem := find_binding_error(handler, 1 + len(args)))
        ):
            signature = get_signature(handler, follow_wrapped=False)
            raise ProtocolError(
                f"{format_id(cls)}.{format_id(kind)}{signature} of {target.path} "
                f"cannot take {len(args)} argument(s): {problem}"
            )
        return
    else:
        is_allowed = not isinstance(target, Process)  # A supervisor's requests are identifiers too.
    if not is_allowed:
        raise ProtocolError(f"{target.path} does not accept {safe_repr(kind)} from another node")


def _find_server_class(target: Endpoint) -> type[GenServer] | None:
    """Return the `GenServer` class that handles the requests for `target`, if it is local."""
    if isinstance(target, GenServerProcess) and target.state is not None:
        return type(target.state)
    if isinstance(target, KeyEndpoint):
        cls = target.get_server_class()
    else:
        cls = get_server_class(target.spec) if isinstance(target, Process) else None
    return cls if isinstance(cls, type) and issubclass(cls, GenServer) else None
