"""Finding the classes that annotations name, where some names may exist only for type checkers."""

from __future__ import annotations

import contextlib
import inspect
import sys
import typing
from collections.abc import Iterator
from types import GenericAlias, SimpleNamespace
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib


class _UndefinedMeta(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls


class _Undefined(metaclass=_UndefinedMeta):
    """Replaces an undefined name, so that `Order` is found in `Missing[Order] | module.Other`."""

    __class_getitem__: Any = classmethod(GenericAlias)


def find_annotated_classes(owner: object, enclosing_class: type) -> Iterator[type]:
    """The classes in the annotations of `owner`, a method or a base of `enclosing_class`."""
    module = sys.modules.get(getattr(owner, "__module__", ""))
    nested_classes = {
        name: member
        for base in reversed(enclosing_class.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, type)
    }
    namespace = {**(vars(module) if module else {}), **nested_classes}
    visited: set[object] = set()
    for annotation in _read_annotations(owner):
        yield from _find_classes(annotation, namespace, visited)


def _read_annotations(owner: Any) -> list[object]:
    with contextlib.suppress(Exception):  # A deferred annotation can raise anything.
        return list(inspect.get_annotations(owner).values())
    annotations: list[object] = []
    if sys.version_info >= (3, 14):
        # FORWARDREF resolves a function's local classes, and STRING keeps every expression whole.
        for format in (annotationlib.Format.FORWARDREF, annotationlib.Format.STRING):
            with contextlib.suppress(Exception):
                annotations += annotationlib.get_annotations(owner, format=format).values()
    return annotations


def _find_classes(
    annotation: Any, namespace: dict[str, Any], visited: set[object]
) -> Iterator[type]:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        if annotation not in visited:
            visited.add(annotation)
            yield from _find_classes(
                _evaluate_annotation(annotation, namespace), namespace, visited
            )
        return
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        arguments = tuple(map(type, arguments))
    elif origin is typing.Annotated:
        arguments = arguments[:1]
    head = origin or annotation
    if typing.is_typeddict(head) or type(head).__name__ == "TypeAliasType":
        if head not in visited:
            visited.add(head)
            arguments += tuple(_expand_definition(head))
    elif isinstance(head, type):
        yield head
    elif isinstance(head, typing.NewType):
        arguments += (head.__supertype__,)
    for argument in arguments:
        yield from _find_classes(argument, namespace, visited)


def _expand_definition(definition: Any) -> list[object]:
    """The annotations inside a `TypedDict` or a `type` statement."""
    if typing.is_typeddict(definition):
        return _read_annotations(definition)
    with contextlib.suppress(Exception):
        return [definition.__value__]
    if sys.version_info >= (3, 14):
        with contextlib.suppress(Exception):
            format = annotationlib.Format.STRING
            return [annotationlib.call_evaluate_function(definition.evaluate_value, format)]
    return []


def _evaluate_annotation(annotation: str, namespace: dict[str, Any]) -> object:
    """`annotation` comes from the program's own source, never from another node."""
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, namespace)["value"]
    except NameError as error:
        if error.name is None or error.name in namespace:
            return None
        return _evaluate_annotation(annotation, {**namespace, error.name: _Undefined})
    except Exception:
        return None
