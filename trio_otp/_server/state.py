"""Reading, replacing and restoring the fields of a server's instance.

The instance keeps its identity through every change, because its helper tasks and its lifespan
refer to it.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, deque
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

_CONTAINER_TYPES = (OrderedDict, dict, set, list, deque, tuple)


def get_fields(instance: object) -> dict[str, object]:
    fields = dict(getattr(instance, "__dict__", ()))
    for cls in type(instance).__mro__:
        if MemberDescriptorType not in map(type, vars(cls).values()):
            continue  # It has no slots. This test runs in C, unlike the loop.
        for name, member in vars(cls).items():
            if isinstance(member, MemberDescriptorType) and hasattr(instance, name):
                fields[name] = getattr(instance, name)
    return fields


def replace_instance_state(instance: object, cls: type, fields: dict[str, object]) -> None:
    if type(instance) is not cls:
        object.__setattr__(instance, "__class__", cls)
    for name in get_fields(instance).keys() - fields.keys():
        object.__delattr__(instance, name)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)


class Savepoint:
    """The current state, recursively through built-in containers and dataclasses.

    A subclass of a container is read and restored with the built-in type's methods, because its
    own may raise or have side effects. If it has attributes, they may index its contents, so it
    is not restored. Nor are other objects, such as sockets, which cannot be rolled back.
    """

    def __init__(self, instance: object) -> None:
        self._containers: list[tuple[Any, Any, list[Any]]] = []
        self._records: list[tuple[object, type, dict[str, object]]] = []
        visited: dict[int, object] = {}
        pending = [instance]
        while pending:
            item = pending.pop()
            if id(item) in visited:
                continue
            visited[id(item)] = item
            if item is instance or _is_record(item):
                fields = get_fields(item)
                self._records.append((item, type(item), fields))
                pending += fields.values()
            elif isinstance(item, _CONTAINER_TYPES) and not getattr(item, "__dict__", None):
                base: Any = next(cls for cls in _CONTAINER_TYPES if isinstance(item, cls))
                is_dict = isinstance(item, dict)
                contents = list(base.items(item) if is_dict else base.__iter__(item))
                self._containers.append((item, base, contents))
                pending += [value for _, value in contents] if is_dict else contents

    def restore(self) -> None:
        for record, cls, fields in self._records:
            replace_instance_state(record, cls, fields)
        for container, base, contents in self._containers:
            if base is tuple:
                continue
            base.clear(container)
            if issubclass(base, dict):
                for key, value in contents:
                    base.__setitem__(container, key, value)
            else:
                (base.update if base is set else base.extend)(container, contents)


def _is_record(item: object) -> bool:
    return isinstance(item, SimpleNamespace) or (
        dataclasses.is_dataclass(item) and not isinstance(item, type)
    )
