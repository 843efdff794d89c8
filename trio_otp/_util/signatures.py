"""Inspecting users' classes and functions without evaluating their annotations.

From Python 3.14 an annotation is evaluated when it is read, and it may name a class that is
defined later or imported only under `TYPE_CHECKING`.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Coroutine, Mapping
from traceback import walk_tb
from types import FunctionType
from typing import Final
from weakref import WeakKeyDictionary

from .formatting import escape_control_chars, format_id, safe_repr

if sys.version_info >= (3, 14):
    from annotationlib import Format

    get_signature = functools.partial(inspect.signature, annotation_format=Format.STRING)
    _get_annotations = functools.partial(inspect.get_annotations, format=Format.STRING)
else:
    get_signature = inspect.signature
    _get_annotations = inspect.get_annotations

_CACHED_CALL_SIGNATURES: Final = 10_000
# Reading a signature costs more than starting a process, so each call signature is checked once.
_signature_cache: WeakKeyDictionary[object, dict[tuple[object, ...], bool]] = WeakKeyDictionary()


def get_annotated_names(cls: type) -> Collection[str]:
    return _get_annotations(cls).keys()


def get_qualified_name(code: object) -> tuple[object, object]:
    """Return what identifies a class or function across a reload of its module."""
    return getattr(code, "__module__", None), getattr(code, "__qualname__", None)


def is_async(function: Callable[..., object]) -> bool:
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, candidates))


@functools.lru_cache(_CACHED_CALL_SIGNATURES)
def find_binding_error(
    function: Callable[..., object], positional_count: int, *names: str
) -> str | None:
    """Return why `function` cannot take that many positional arguments and these keywords.

    A decorator may add or consume arguments, so the function that it wraps is not examined.
    """
    signature = get_signature(function, follow_wrapped=False)
    try:
        signature.bind(*[None] * positional_count, **dict.fromkeys(names))
    except TypeError as error:
        return escape_control_chars(str(error))
    return None


def is_wrapped_binding_error(function: object, error: BaseException) -> bool:
    """Whether `error` means that the arguments did not fit the function that `function` wraps."""
    if type(error) is not TypeError or not callable(function):
        return False
    wrapped = inspect.unwrap(function)
    if wrapped is function or not isinstance(wrapped, FunctionType):
        return False
    message = error.args[0] if error.args else None
    # Python names the function in the message, and raises before the function has a frame.
    return (
        isinstance(message, str)
        and message.startswith(f"{wrapped.__qualname__}() ")
        and all(frame.f_code is not wrapped.__code__ for frame, _ in walk_tb(error.__traceback__))
    )


def check_target(
    target: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> bool:
    """Raise `TypeError` if the call is invalid. Return whether `target` takes a `task_status`."""
    function: object = getattr(target, "__func__", target)
    is_cacheable = isinstance(function, (type, FunctionType))
    call_signatures = _signature_cache.get(function) if is_cacheable else None
    if call_signatures is None:
        if isinstance(target, functools.partial):
            return check_target(target.func, (*target.args, *args), {**target.keywords, **kwargs})
        _check_callable(target)
        call_signatures = _signature_cache.setdefault(function, {}) if is_cacheable else {}
    call_signature = (function is target, len(args), *kwargs)
    if call_signature not in call_signatures:
        call_signatures[call_signature] = _check_arguments(target, args, kwargs)
    return call_signatures[call_signature]


def _check_callable(target: object) -> None:
    if isinstance(target, Coroutine):
        target.close()
        name = format_id(getattr(target, "__name__", target))
        raise TypeError(
            f"expected an async function but got a coroutine object: "
            f"write `{name}, arg` instead of `{name}(arg)`"
        )
    if not callable(target):
        raise TypeError(
            "expected a GenServer or Supervisor class, an async function or a child spec, not "
            f"{safe_repr(target)}; pass the class itself, since each restart builds a new instance"
        )
    if inspect.isabstract(target):
        raise TypeError(f"{format_id(target)} is abstract: start a subclass of it")
    if isinstance(target, type) or getattr(target, "__name__", "") == "<lambda>":
        return  # A lambda's return type is unknown until it runs.
    if not is_async(target):
        raise TypeError(
            f"{format_id(target)} is not an async function: define it with `async def`, "
            "even if it only returns an awaitable; if it blocks, use trio.to_thread.run_sync"
        )


def _check_arguments(
    target: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> bool:
    signature = get_signature(target, follow_wrapped=False)
    takes_status = "task_status" in get_signature(target).parameters and "task_status" not in kwargs
    try:
        signature.bind(*args, **kwargs, **({"task_status": None} if takes_status else {}))
    except TypeError as error:
        raise TypeError(
            f"{format_id(target)} cannot be started with these arguments: {error}"
        ) from None
    return takes_status
