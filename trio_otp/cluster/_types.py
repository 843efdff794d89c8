"""The classes that may be deserialized. A name that arrives is looked up, never imported.

They are those given to `register_type`, and those named by the handlers and callbacks of any
`GenServer` class that this program has defined.
"""

from __future__ import annotations

import builtins
import enum
import inspect
import sys
from typing import Any, Final, TypeVar
from weakref import WeakSet

import trio

from .._process import errors
from .._process.endpoint import Exited
from .._process.reasons import Exit, Ignore, Reason, Shutdown
from .._server.actions import IdleTimeout
from .._server.debugger import Statistics
from .._server.genserver import GenServer
from .._server.system_messages import Status
from .._supervisor.child import ChildInfo
from .._supervisor.refs import ChildCounts
from .._util.formatting import safe_repr
from ._annotations import find_annotated_classes
from ._events import NodeDown, NodeUp, RemoteError
from ._instances import is_record_class

T = TypeVar("T", bound=type)
_CALLBACKS: Final = ("handle_call", "handle_cast", "handle_info")
_MAIN_MODULES: Final = ("__main__", "__mp_main__")
_BUILT_IN_CLASSES: Final = (
    *(Reason, Ignore, IdleTimeout, Shutdown, Exit, Exited, Status, Statistics),
    *(ChildInfo, ChildCounts, NodeUp, NodeDown, RemoteError, trio.TooSlowError),
    *(
        cls
        for module in (builtins, errors)
        for cls in vars(module).values()
        if isinstance(cls, type) and issubclass(cls, Exception)
    ),
)


def register_type(cls: T) -> T:
    """Make a class's instances serializable between nodes. It works as a decorator.

    Both nodes must do it. A class that a handler's annotations or `raises` name needs none, and
    the classes of a record's annotated fields are registered with it.

    Raises:
        TypeError: It is not a dataclass, a `NamedTuple`, a `msgspec.Struct`, an `Enum` or an
            `Exception`.
    """
    if not _is_serializable(cls):
        raise TypeError(
            "register_type takes a dataclass, a NamedTuple, a msgspec.Struct, an Enum or an "
            f"Exception class, not {safe_repr(cls)}"
        )
    _registered_classes.add(cls)
    return cls


# Like a class's list of subclasses, this describes the program's code and not any one run.
_registered_classes: Final[WeakSet[type]] = WeakSet()


def _is_serializable(cls: object) -> bool:
    if not isinstance(cls, type):
        return False
    return issubclass(cls, enum.Enum | Exception) or is_record_class(cls)


def get_wire_name(cls: type) -> str:
    # The package's own modules are private, and may move between two versions of it.
    module = "trio_otp" if cls.__module__.startswith("trio_otp.") else cls.__module__
    return f"{module}:{cls.__qualname__}"


class TypeRegistry:
    """One node's index of those classes. A failed lookup rescans the program."""

    def __init__(self) -> None:
        self._names: dict[type, str] = {}
        self._classes: dict[str, type] = {}
        self._servers: dict[str, type] = {}
        self._scanned: WeakSet[type] = WeakSet()
        for cls in _BUILT_IN_CLASSES:
            self._names[cls] = get_wire_name(cls)
            self._classes[get_wire_name(cls)] = cls

    def find_name(self, cls: type) -> str | None:
        """The class's name on the wire, or `None` if it is not serializable."""
        if cls not in self._names:
            self._rescan_classes()
        return self._names.get(cls)

    def find_class(self, name: str) -> type | None:
        cls = self._classes.get(name)
        if cls is None or _is_superseded(cls):
            self._rescan_classes()
            cls = _find_by_name(self._classes, name)
        return cls

    def find_server(self, name: str) -> type | None:
        cls = self._servers.get(name)
        if cls is None or _is_superseded(cls):
            self._rescan_classes()
            cls = _find_by_name(self._servers, name)
        return cls

    def _rescan_classes(self) -> None:
        for cls in list(_registered_classes):
            self._add(cls)
        servers: list[Any] = GenServer.__subclasses__()
        for server in servers:
            servers += server.__subclasses__()
            if server in self._scanned or "__otp__" not in vars(server):
                continue
            self._scanned.add(server)
            _add_to_index(self._servers, server)
            functions = [getattr(server, name) for name in _CALLBACKS]
            for name, handler in server.__otp__.handlers.items():
                functions.append(getattr(server, name))
                for error in handler.raises:
                    self._add(error)
            for function in functions:
                self._add_annotated(inspect.unwrap(function), server)

    def _add(self, cls: type) -> None:
        if cls not in self._names:
            self._names[cls] = get_wire_name(cls)
            _add_to_index(self._classes, cls)
            for base in cls.__mro__:
                self._add_annotated(base, cls)

    def _add_annotated(self, owner: object, enclosing_class: type) -> None:
        for cls in find_annotated_classes(owner, enclosing_class):
            is_library_class = get_wire_name(cls).partition(":")[0] in ("trio_otp", "trio")
            if _is_serializable(cls) and not is_library_class:
                self._add(cls)


def _add_to_index(classes: dict[str, type], cls: type) -> None:
    if get_wire_name(cls) not in classes or not _is_superseded(cls):
        classes[get_wire_name(cls)] = cls


def _is_superseded(cls: type) -> bool:
    """Whether a reload has replaced it."""
    return getattr(sys.modules.get(cls.__module__), cls.__qualname__, cls) is not cls


def _find_by_name(classes: dict[str, type], name: str) -> type | None:
    if name in classes:
        return classes[name]
    # One node may run as a script the file that another imports.
    module, _, qualname = name.partition(":")
    matches = [
        cls
        for cls in classes.values()
        if cls.__qualname__ == qualname
        and (module in _MAIN_MODULES or cls.__module__ in _MAIN_MODULES)
    ]
    return matches[0] if len(matches) == 1 else None
