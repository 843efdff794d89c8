"""Finding the new version of a class or function in a reloaded module."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import TypeVar, cast

from .._process.spec import ChildSpec, retarget

T = TypeVar("T")


def find_reloaded(code: T, modules: Mapping[str, ModuleType]) -> T:
    """Return the object that now has the qualified name of `code`, or else `code`."""
    found: object = modules.get(getattr(code, "__module__", ""))
    if found is None or hasattr(code, "__self__"):
        return code
    for name in getattr(code, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    is_same_kind = callable(found) and isinstance(found, type) == isinstance(code, type)
    return cast("T", found) if is_same_kind else code


def upgrade_spec(spec: ChildSpec[T], modules: Mapping[str, ModuleType]) -> ChildSpec[T]:
    """Return `spec` for the newest code. If that rejects its arguments, its start fails."""
    target = find_reloaded(spec.target, modules)
    if target is spec.target:
        return spec
    try:
        return retarget(spec, target)
    except TypeError:
        return spec._replace(target=target)
