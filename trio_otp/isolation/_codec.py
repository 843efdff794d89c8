"""Copying values between a parent and its isolated child with `pickle`.

Both ends run the same program as the same user, so neither restricts what the other may send.
"""

from __future__ import annotations

import copy
import dataclasses
import io
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FunctionType, NoneType, SimpleNamespace
from typing import Any, Final

from .._process.addresses import Handle
from .._process.calls import Caller
from .._process.endpoint import Pid
from .._process.spec import Behaviour
from .._remote.identities import Identities
from .._remote.protocol import Packed, ProtocolError
from .._server.ref import Ref
from .._server.state import get_fields, replace_instance_state
from .._supervisor.child import Child
from .._supervisor.tasks import Task
from .._supervisor.upgrades import find_reloaded
from .._util.formatting import format_type_name, safe_repr
from ._errors import RemoteTraceback

# Values that msgpack carries exactly are sent as they are. A packed `bytes` is always a pickle.
_PLAIN_TYPES: Final = frozenset({NoneType, bool, float})
_INT_LIMIT: Final = 1 << 63
_MAX_LENIENT_DEPTH: Final = 6
MAIN_ALIAS: Final = "__mp_main__"

_loading_identities: ContextVar[Identities] = ContextVar("trio_otp.loading_identities")


def is_unpickling() -> bool:
    return _loading_identities.get(None) is not None


class _Pickler(pickle.Pickler):
    identities: Identities | None
    module_names: dict[str, None] | None = None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, (type, FunctionType)):
            if self.module_names is not None:
                self.module_names[value.__module__] = None
                # A spec may predate `importlib.reload`, and pickle rejects the old definition.
                if (reloaded := find_reloaded(value, sys.modules)) is not value:
                    return _load_definition, (reloaded,)
        elif isinstance(value, BaseException):
            return _reduce_error(value)
        elif isinstance(value, (Pid, Handle, Caller)) and self.identities is not None:
            return _reduce_identity(value, self.identities)
        return NotImplemented


def _reduce_identity(value: Pid | Handle | Caller, identities: Identities) -> tuple[object, ...]:
    if isinstance(value, Task):
        value = value._pid  # Its result stays in this interpreter.
    if isinstance(value, Pid):
        return _load_pid, identities.encode_pid(value)
    if isinstance(value, Caller):
        return _load_caller, identities.encode_caller(value)
    route: object = value._route
    if isinstance(route, Child):
        route = identities.encode_child(route)
    return _load_handle, (type(value), route, value._class if isinstance(value, Ref) else None)


def _load_definition(definition: object) -> object:
    return definition


def _load_pid(*fields: Any) -> Pid:
    return _loading_identities.get().decode_pid(*fields)


def _load_caller(*fields: Any) -> Caller:
    return _loading_identities.get().decode_caller(*fields)


def _load_handle(cls: type[Handle], route: Any, target: object) -> Handle:
    if type(route) is tuple:
        route = _loading_identities.get().decode_route(route)
    return cls(route, target) if issubclass(cls, Ref) else cls(route)


def _reduce_error(error: BaseException) -> tuple[object, ...]:
    reduced: Any = error.__reduce__()
    function, args, *rest = reduced
    if function is type(error) and args == error.args:
        function, args = _load_error, (function, args)
    state = (rest[0] if rest else None, _format_traceback(error))
    return function, args, state, None, None, _set_error_state


def _format_traceback(error: BaseException) -> str | None:
    if error.__traceback__ is not None:
        return "\n" + "".join(traceback.format_exception(error)).rstrip("\n")
    cause = error.__cause__
    return str(cause) if isinstance(cause, RemoteTraceback) else None


def _load_error(cls: type[BaseException], args: tuple[object, ...]) -> BaseException:
    # An `__init__` often takes other parameters than the `args` that it passes to its base.
    try:
        error = cls(*args)
    except Exception:
        error = cls.__new__(cls, *args)
    error.args = args
    return error


def _set_error_state(error: BaseException, state: tuple[dict[str, Any] | None, str | None]) -> None:
    attributes, traceback_text = state
    if attributes is not None:
        error.__setstate__(attributes)
    if traceback_text is not None:
        object.__setattr__(error, "__cause__", RemoteTraceback(traceback_text))
    elif isinstance(reason := vars(error).get("reason"), BaseException):
        object.__setattr__(error, "__cause__", reason)


class PickleCodec:
    """A `ValueCodec`. Without `identities` it needs no `trio.run`, and cannot carry pids."""

    def __init__(self, identities: Identities | None = None) -> None:
        self._identities = identities
        if identities is not None:
            identities.codec = self

    def dump(self, value: object, module_names: dict[str, None] | None = None) -> bytes:
        """Pickle `value`, and add the modules of its classes and functions to `module_names`."""
        buffer = io.BytesIO()
        pickler = _Pickler(buffer, pickle.HIGHEST_PROTOCOL)
        pickler.identities, pickler.module_names = self._identities, module_names
        try:
            pickler.dump(value)
        except Exception as error:
            raise TypeError(
                f"cannot pickle a {format_type_name(value)} for another OS process: "
                f"{safe_repr(error)}"
            ) from error
        return buffer.getvalue()

    def pack(self, value: Any) -> Packed:
        cls = type(value)
        if (
            cls in _PLAIN_TYPES
            or (cls is int and -_INT_LIMIT <= value < _INT_LIMIT)
            or (cls is str and value.isascii())
        ):
            return value
        return self.dump(value)

    def pack_all(self, values: Sequence[object]) -> Sequence[Packed]:
        # Calling `pack` through `map` would cost more than `pack` does.
        return (self.pack(values[0]),) if len(values) == 1 else [*map(self.pack, values)]

    def pack_lenient(self, value: object) -> Packed:
        try:
            return self.pack(value)
        except TypeError:
            return self.pack(self._make_picklable(value, _MAX_LENIENT_DEPTH))

    pack_or_repr = pack_lenient

    def _is_picklable(self, value: object) -> bool:
        try:
            self.pack(value)
        except TypeError:
            return False
        return True

    def _make_picklable(self, value: object, depth: int) -> object:
        """Return `value`, or a copy in which each part that cannot be pickled is its `repr`."""
        if self._is_picklable(value):
            return value
        try:
            if depth:
                replacement = _map_parts(value, lambda part: self._make_picklable(part, depth - 1))
                if self._is_picklable(replacement):
                    return replacement
        except Exception:  # Copying runs the user's code.
            pass
        if not isinstance(value, BaseException):
            return safe_repr(value)
        return _copy_traceback(value, RuntimeError(safe_repr(value)))

    def unpack(self, item: Packed) -> object:
        if type(item) is not bytes:
            return item
        token = None if self._identities is None else _loading_identities.set(self._identities)
        try:
            return pickle.loads(item)
        except Exception as error:
            cause = safe_repr(error)
            # The advice is added here, because Python 3.11's pickle replaces the module's message.
            if isinstance(error, AttributeError) and MAIN_ALIAS in cause:
                cause = f'move its class out of `if __name__ == "__main__":`; {cause}'
            raise ProtocolError(f"cannot unpickle a value: {cause}") from error
        finally:
            if token is not None:
                _loading_identities.reset(token)

    def unpack_all(self, items: Sequence[Packed]) -> tuple[object, ...]:
        for item in items:
            if type(item) is bytes:
                return (*map(self.unpack, items),)
        return tuple(items)

    def unpack_or_error(self, item: Packed) -> object:
        try:
            return self.unpack(item)
        except ProtocolError as error:
            return TypeError(str(error))


def _map_parts(value: Any, convert: Callable[[object], object]) -> object:
    """Copy a container, an exception, a record or a server's instance, converting each part."""
    if type(value) is dict:
        return {convert(key): convert(part) for key, part in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map(convert, value))
    if isinstance(value, BaseExceptionGroup):
        errors: Any = [*map(convert, value.exceptions)]
        return _copy_traceback(value, BaseExceptionGroup(value.message, errors))
    if isinstance(value, BaseException):
        error = type(value).__new__(type(value), *map(convert, value.args))
        vars(error).update({name: convert(part) for name, part in vars(value).items()})
        return _copy_traceback(value, error)
    if isinstance(value, (Behaviour, SimpleNamespace)) or dataclasses.is_dataclass(value):
        record = copy.copy(value)
        fields = {name: convert(part) for name, part in get_fields(value).items()}
        replace_instance_state(record, type(record), fields)
        return record
    return value


def _copy_traceback(source: BaseException, target: BaseException) -> BaseException:
    if (text := _format_traceback(source)) is not None:
        target.__cause__ = RemoteTraceback(text)
    return target
