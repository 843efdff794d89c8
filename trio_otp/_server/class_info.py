"""The information about a `GenServer` class that its process needs, and the class's validation."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

from trio.lowlevel import disable_ki_protection

from .._process.endpoint import ACKED_NOTIFICATION, CALL, CAST, INFO, KEYWORDS_SUFFIX, NOTIFICATION
from .._process.monitors import Monitor
from .._process.timers import Timer
from .._util.signatures import get_signature
from .handler_context import wrap_with_context
from .handlers import Handler, find_handlers
from .keywords import wrap_with_keywords
from .load_shedding import wrap_with_load_shedding
from .loop import CONTINUE, DispatchTable
from .process import wrap_concurrent
from .system_messages import SYSTEM_TABLE

_CALLBACK_PARAMETERS = {
    "init": (),
    "lifespan": (),
    "handle_call": ("request", "caller"),
    "handle_cast": ("request",),
    "handle_info": ("message",),
    "handle_continue": ("value",),
    "terminate": ("reason",),
    "code_change": ("old_version", "extra"),
    "format_status": ("reason",),
}


class ServerClassInfo:
    """Stored as the class's `__otp__`, a name that no field of a user's class shadows."""

    def __init__(self, cls: type, base: type) -> None:
        _validate_callbacks(cls, base)
        self._class, self._base = cls, base
        self.handlers: dict[str, Handler] = find_handlers(cls)
        if conflicts := self.handlers.keys() & dir(base):
            raise TypeError(f"{min(conflicts)} is a GenServer attribute: rename the handler")
        self.handlers_by_kind = self.handlers | {
            name + KEYWORDS_SUFFIX: handler for name, handler in self.handlers.items()
        }
        self.names_by_method: dict[object, str] = {}  # A cache that refs fill.
        self._read_methods = operator.attrgetter(*_CALLBACK_PARAMETERS, *self.handlers)
        self._methods: object = None
        self.refresh()

    def refresh(self) -> ServerClassInfo:
        """Update the information if a test or a class decorator has replaced a method."""
        methods = self._read_methods(self._class)
        if methods == self._methods:
            return self
        self._methods = methods
        self.has_init = self._is_overridden("init")
        self.has_lifespan = self._is_overridden("lifespan")
        self.start_may_block = self.has_init or self.has_lifespan
        self.has_cleanup = self.has_lifespan or self._is_overridden("terminate")
        self.formats_status = self._is_overridden("format_status")
        self.has_exit_callbacks = self.has_cleanup or self.formats_status
        if inspect.isfunction(lifespan := inspect.unwrap(self._get_method("lifespan"))):
            # Only the user's frame: an interrupt in contextlib's would leak what they hold.
            disable_ki_protection(lifespan)
        self.dispatch_table = self._build_table(lambda function: function)
        self._context_table: DispatchTable | None = None
        return self

    def get_context_table(self) -> DispatchTable:
        """Return the dispatch table for `context="sender"` and for tracing."""
        self._context_table = self._context_table or self._build_table(wrap_with_context)
        return self._context_table

    def _build_table(
        self, wrap: Callable[[Callable[..., object]], Callable[..., Any]]
    ) -> DispatchTable:
        callbacks: DispatchTable = {
            **{kind: self._get_method(kind) for kind in (CALL, CAST, INFO)},
            NOTIFICATION: self._get_method(INFO),
            ACKED_NOTIFICATION: _handle_acked_notification,
            CONTINUE: self._get_method("handle_continue"),
        }
        table = SYSTEM_TABLE | {kind: wrap(callback) for kind, callback in callbacks.items()}
        for kind, handler in self.handlers_by_kind.items():
            method = self._get_method(kind.removesuffix(KEYWORDS_SUFFIX))
            if kind not in self.handlers:
                method = wrap_with_keywords(method, is_async=handler.concurrent)
            method = wrap(method)
            if handler.concurrent:
                method = wrap_concurrent(method)
            elif handler.cancel_with_caller:
                method = wrap_with_load_shedding(method)
            table[kind] = method
        return table

    def _is_overridden(self, name: str) -> bool:
        return getattr(self._class, name) is not getattr(self._base, name)

    def _get_method(self, name: str) -> Callable[..., Any]:
        member = inspect.getattr_static(self._class, name)
        if inspect.isfunction(member):
            return member
        # A descriptor, such as `singledispatchmethod`, has to be bound to the instance.
        return lambda server, *args: getattr(server, name)(*args)


def _handle_acked_notification(server: Any, message: object, source: Timer | Monitor) -> object:
    source._on_dequeued()
    return server.handle_info(message)


def _validate_callbacks(cls: type, base: type) -> None:
    if inspect.isasyncgenfunction(vars(cls).get("lifespan")):
        raise TypeError(f"put @contextlib.asynccontextmanager on {cls.__name__}.lifespan")
    for name, parameters in _CALLBACK_PARAMETERS.items():
        if inspect.isfunction(callback := vars(cls).get(name)):
            try:
                get_signature(callback, follow_wrapped=False).bind("self", *parameters)
            except TypeError:
                raise TypeError(
                    f"write {cls.__name__}.{name}({', '.join(('self', *parameters))}): the "
                    "instance is the state, and the spec's arguments go to __init__"
                ) from None
        owners = [owner for owner in cls.__mro__ if name in vars(owner)]
        if owners[0] is base and len(owners) > 1:
            raise TypeError(
                f"GenServer's default hides {owners[1].__name__}.{name}: "
                f"put {owners[1].__name__} before GenServer among the bases of {cls.__name__}"
            )
