"""`@handler`, and finding a class's handlers.

A message names its handler, and the server looks the name up in its own class. So a subclass's
override, a class from a reloaded module and a message from another node are all
dispatched in the same way.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, overload

from .._util.formatting import format_id, safe_repr
from .._util.signatures import get_qualified_name, is_async

F = TypeVar("F", bound=Callable[..., object])
_OPTIONS_ATTRIBUTE = "_otp_handler"


@dataclass(frozen=True, slots=True)
class Handler:
    """The options of one `@handler` method."""

    raises: tuple[type[Exception], ...]
    concurrent: bool
    cancel_with_caller: bool


@overload
def handler(method: F, /) -> F: ...
@overload
def handler(
    *,
    raises: type[Exception] | tuple[type[Exception], ...] = (),
    concurrent: bool = False,
    cancel_with_caller: bool = False,
) -> Callable[[F], F]: ...
def handler(
    method: F | None = None,
    /,
    *,
    raises: type[Exception] | tuple[type[Exception], ...] = (),
    concurrent: bool = False,
    cancel_with_caller: bool = False,
) -> F | Callable[[F], F]:
    """Make a `GenServer` method callable through `ref.call` and `ref.cast`.

    It may be `def` or `async def`. It returns a value, a `Reply`, a `NoReply` to reply later
    through `current_caller()`, or only a step such as `Stop()`, which replies `None`.

    Args:
        raises: Exceptions that are raised in the caller. Any other crashes the server.
        concurrent: Run it in a task of its own, so that other messages are handled while it
            waits. A graceful stop waits for it. At most `mailbox_size` run at once.
        cancel_with_caller: Skip a call whose caller has timed out or was cancelled, and cancel a
            concurrent one when that happens. Casts always run.
    """
    expected = raises if isinstance(raises, tuple) else (raises,)
    for error in expected:
        if not (isinstance(error, type) and issubclass(error, Exception)):
            raise TypeError(f"raises takes Exception classes, not {safe_repr(error)}")

    def mark_handler(method: F) -> F:
        if not inspect.isfunction(method):
            raise TypeError(f"@handler requires a plain method, not {safe_repr(method)}")
        if concurrent and not is_async(method):
            raise TypeError(f"{format_id(method)} must be `async def` to be concurrent")
        setattr(method, _OPTIONS_ATTRIBUTE, (expected, concurrent, cancel_with_caller))
        return method

    return mark_handler if method is None else mark_handler(method)


def find_handlers(cls: type) -> dict[str, Handler]:
    """An override is a handler too, with the options of the method that it overrides."""
    options_by_name = {
        name: getattr(member, _OPTIONS_ATTRIBUTE)
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if is_handler(member)
    }
    return {name: Handler(*options) for name, options in options_by_name.items()}


def find_method_name(cls: type, method: object) -> str | None:
    """Return the name in `cls` of `method`, or of its version from before a reload."""
    members: list[tuple[str, object]] = [
        member for base in cls.__mro__ for member in vars(base).items()
    ]
    for name, member in members:
        if member is method:
            return name
    if inspect.isfunction(method):
        qualified_name = get_qualified_name(method)
        for name, member in members:
            if name == method.__name__ and get_qualified_name(member) == qualified_name:
                return name
    return None


def is_handler(method: object) -> bool:
    return inspect.isfunction(method) and hasattr(method, _OPTIONS_ATTRIBUTE)


def is_expected_error(error: BaseException, expected: tuple[type[Exception], ...]) -> bool:
    """Whether `error` is an instance of one of `expected`, or of a reloaded version of one."""
    if isinstance(error, expected):
        return True
    # After a reload, old code that is still running raises the new classes.
    names = {get_qualified_name(cls) for cls in expected if "<locals>" not in cls.__qualname__}
    return any(get_qualified_name(cls) in names for cls in type(error).__mro__)
