"""Calling a function that a user has passed, with a clear error for the wrong kind of value."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import TypeVar

from .formatting import format_id, format_type_name

T = TypeVar("T")


def call_async_function(
    operation: str, function: Callable[..., Awaitable[T]], args: tuple[object, ...]
) -> Awaitable[T]:
    """Return the awaitable from `function(*args)`. `operation` names the caller in errors."""
    if not callable(function):
        if isinstance(function, CoroutineType):
            function.close()
        raise TypeError(
            f"{operation} takes a function and its arguments, not a {format_type_name(function)}: "
            f"write {operation}(function, *args)"
        )
    awaitable = function(*args)
    if type(awaitable) is not CoroutineType and not inspect.isawaitable(awaitable):
        raise TypeError(
            f"{operation} requires an async function, but {format_id(function)} returned a "
            f"{format_type_name(awaitable)}"
        )
    return awaitable


def call_sync_function(operation: str, function: Callable[..., T], args: tuple[object, ...]) -> T:
    """Return `function(*args)`, which must not be a coroutine."""
    result = function(*args)
    if isinstance(result, CoroutineType):
        result.close()
        raise TypeError(f"{operation} requires a sync function, but {format_id(function)} is async")
    return result
