"""Addressing a server: typed refs, and Elixir's `call`, `cast` and `stop`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable
from math import inf
from types import FunctionType
from typing import Any, Generic, TypeVar, TypeVarTuple, overload

from .._process.addresses import Address, Handle, Route, make_route, resolve_address
from .._process.calls import Caller, request, send_with_backpressure
from .._process.endpoint import CALL, CAST, KEYWORDS_SUFFIX, STOP, Endpoint, Envelope
from .._process.errors import ProcessExited
from .._process.reasons import NORMAL
from .._process.spec import get_server_class
from .._util.formatting import format_id, safe_repr
from .._util.signatures import get_qualified_name
from .actions import Action, Reply, Step
from .handlers import find_method_name, is_handler

S_co = TypeVar("S_co", covariant=True)
R = TypeVar("R")
Args = TypeVarTuple("Args")


class Ref(Handle, Generic[S_co]):
    """A typed address of a server. One made from a name or by a supervisor follows restarts.

    Get one from `Class.ref(address)`, `start_child`, `start` or `open_server`.
    """

    __slots__ = ("_class", "_handler_names")

    def __init__(self, route: Route, target: object) -> None:
        self._route = route
        self._class = target
        class_info = getattr(target, "__otp__", None)
        self._handler_names: dict[object, str] = (
            _NO_HANDLER_NAMES if class_info is None else class_info.names_by_method
        )

    @overload
    async def call(
        self,
        method: Callable[[S_co, *Args], Awaitable[Step] | Step],
        /,
        *args: *Args,
        timeout: float = 5,
        wait_for_restart: bool = False,
    ) -> None: ...
    @overload
    async def call(
        self,
        method: Callable[[S_co, *Args], Awaitable[Reply[R] | Action]],
        /,
        *args: *Args,
        timeout: float = 5,
        wait_for_restart: bool = False,
    ) -> R: ...
    @overload
    async def call(
        self,
        method: Callable[[S_co, *Args], Awaitable[R | Reply[R] | Action]],
        /,
        *args: *Args,
        timeout: float = 5,
        wait_for_restart: bool = False,
    ) -> R: ...
    @overload
    async def call(
        self,
        method: Callable[[S_co, *Args], Reply[R] | Action],
        /,
        *args: *Args,
        timeout: float = 5,
        wait_for_restart: bool = False,
    ) -> R: ...
    @overload
    async def call(
        self,
        method: Callable[[S_co, *Args], R | Reply[R] | Action],
        /,
        *args: *Args,
        timeout: float = 5,
        wait_for_restart: bool = False,
    ) -> R: ...
    async def call(
        self, method: object, /, *args: object, timeout: float = 5, wait_for_restart: bool = False
    ) -> Any:
        """Run a `@handler` method in the server and return its result. See `call` for failures.

        For keyword arguments, pass `functools.partial(method, name=value)`, here and to `cast`.
        """
        try:
            name = self._handler_names[method]
        except (KeyError, TypeError):
            name, args = self._resolve_method(method, args)
        return await request(self._route, name, args, timeout, wait_for_restart)

    def cast(self, method: Callable[[S_co, *Args], object], /, *args: *Args) -> None:
        """Have the server run a `@handler` method, without waiting. See `cast`."""
        try:
            name = self._handler_names[method]
        except (KeyError, TypeError):
            name, args = self._resolve_method(method, args)
        self._route._endpoint.deliver((name, args, None))

    async def cast_wait(self, method: Callable[[S_co, *Args], object], /, *args: *Args) -> None:
        """Like `cast`, but wait while the mailbox is full. See `cast_wait`."""
        await send_with_backpressure(self._route, *self._resolve_method(method, args))

    def _resolve_method(
        self, method: object, args: tuple[object, ...]
    ) -> tuple[str, tuple[Any, ...]]:
        """Return the kind and the arguments of the envelope."""
        if type(method) is FunctionType and (name := self._handler_names.get(method)):
            return name, args
        if not isinstance(method, functools.partial):
            return self._find_handler_name(method), args
        if method.args:
            raise TypeError(
                f"partial({format_id(method.func)}, ...) takes only keyword arguments here, as its "
                "first parameter is the server: pass positional arguments after the partial"
            ) from None
        name = self._find_handler_name(method.func)
        if not method.keywords:
            return name, args
        return name + KEYWORDS_SUFFIX, (*args, method.keywords.copy())

    def _find_handler_name(self, method: object) -> str:
        if getattr(self._class, "_otp_is_wrapper", False):
            spec = getattr(self._route._endpoint, "spec", None)
            Ref.__init__(self, self._route, None if spec is None else get_server_class(spec))
        if type(method) is FunctionType and (name := self._handler_names.get(method)):
            return name
        # After a code change the running class may have handlers that this ref's class lacks.
        running_class = type(getattr(self._route._endpoint, "state", None))
        for cls in (self._class, running_class):
            class_info = getattr(cls, "__otp__", None)
            if class_info is None or not isinstance(cls, type):
                continue
            if (name := find_method_name(cls, method)) and name in class_info.handlers:
                if cls is self._class and inspect.isfunction(method):
                    self._handler_names[method] = name
                return name
        if inspect.ismethod(method):
            problem = f"take {format_id(method)} from the class, not from an instance"
        elif not inspect.isfunction(method):
            problem = (
                f"a ref takes a @handler method, not {safe_repr(method)}: "
                "for a plain request use otp.call(ref, request) or otp.cast(ref, request)"
            )
        elif not is_handler(method):
            problem = f"{method.__qualname__} is not a handler: mark it with @otp.handler"
        elif self._class is None or (
            isinstance(self._class, type) and _is_defined_in(method, self._class)
        ):
            # The ref has come from a node whose class is unknown here, or a reload has added
            # the handler. The server rejects a name that it does not have.
            return method.__name__
        else:
            problem = f"{method.__qualname__} is not a handler of {format_id(self._class)}"
        raise TypeError(problem) from None


_NO_HANDLER_NAMES: dict[object, str] = {}


def _is_defined_in(method: Callable[..., object], cls: type) -> bool:
    owner_name = method.__module__, method.__qualname__.rpartition(".")[0]
    return owner_name in map(get_qualified_name, cls.__mro__)


def _validate_plain_request(message: object) -> None:
    if is_handler(message):
        raise TypeError(f"{format_id(message)} is a handler: use Class.ref(address).call or .cast")


async def call(
    server: Address, message: object, /, timeout: float = 5, *, wait_for_restart: bool = False
) -> Any:
    """Send a request to a server's `handle_call`, and return the reply.

    A call that times out or is cancelled while it waits still runs, and its reply is dropped.
    One made in a scope that is cancelled already is not sent.

    Args:
        server: Its address.
        message: Any value. It is passed by reference.
        timeout: The seconds to wait for the reply.
        wait_for_restart: Wait through a backoff, rather than fail at once.

    Raises:
        NoProcess: No server is running at the address.
        ProcessExited: It exited first. `begun` says whether the request may have had an effect.
        CallTimeout: `timeout` expired.
        Deadlock: The server is the caller, or is waiting for it.
    """
    if type(message) is FunctionType:
        _validate_plain_request(message)
    return await request(make_route(server), CALL, (message,), timeout, wait_for_restart)


def cast(server: Address, message: object, /) -> None:
    """Send a request to a server's `handle_cast`. With no server, it is reported dropped.

    Raises:
        MailboxFull: The mailbox is full. `cast_wait` waits instead.
    """
    if type(message) is FunctionType:
        _validate_plain_request(message)
    resolve_address(server).deliver((CAST, (message,), None))


async def cast_wait(server: Address, message: object, /) -> None:
    """Like `cast`, but wait while the mailbox is full. If it is cancelled, nothing was sent.

    The request also stays queued during a backoff.

    Raises:
        NoProcess: There is no server to accept the request.
    """
    _validate_plain_request(message)
    await send_with_backpressure(make_route(server), CAST, (message,))


def reply(caller: Caller, value: object) -> None:
    """Elixir's spelling of `caller.reply(value)`."""
    caller.reply(value)


async def stop(server: Address, /, reason: object = NORMAL, timeout: float = inf) -> None:
    """Stop a server or a supervisor, and wait until it has exited.

    A server first handles the messages ahead of the request, then runs `terminate`. Its
    supervisor treats the exit like any other, so a permanent child is restarted. A graceful child
    that stops a supervisor above it returns from here when it is asked to stop.

    Raises:
        NoProcess: No process is running at the address.
        ProcessExited: It exited for some other reason.
        CallTimeout: `timeout` expired. The stop continues.
        Deadlock: It is the caller, or is waiting for it.
    """
    try:
        await request(
            make_route(server), STOP, (reason,), timeout, send_function=_send_stop_request
        )
    except ProcessExited as exited:
        if exited.reason is not reason and exited.reason != reason:
            raise


def _send_stop_request(endpoint: Endpoint, envelope: Envelope, caller: Caller) -> None:
    caller._mark_stop_request()
    endpoint.request_stop(envelope[1][0], caller)
