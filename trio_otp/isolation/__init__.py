"""Running a child in an OS process of its own: on another core, and with a kill that always works.

It requires the `isolation` extra and a POSIX system.
"""

from __future__ import annotations

import importlib.util
import pickle
from collections.abc import Callable
from typing import Any, TypeVar, overload

if not importlib.util.find_spec("msgspec"):
    raise ModuleNotFoundError("trio_otp.isolation needs msgspec: pip install 'trio-otp[isolation]'")

from .._process.spec import ChildSpec, build_spec
from .._util.formatting import format_id, safe_repr
from ._errors import OSProcessExited
from ._proxy import IsolatedProcess

__all__ = ["OSProcessExited", "isolated"]

T = TypeVar("T")


@overload
def isolated(spec: ChildSpec[T] | type[T], /) -> ChildSpec[T]: ...
@overload
def isolated(spec: Callable[..., object] | tuple[Any, ...], /) -> ChildSpec[Any]: ...
def isolated(spec: Any, /) -> ChildSpec[Any]:
    """Return the spec of the same child, with each of its instances in a new interpreter.

    Its name, refs, links, monitors and restart rules are unchanged. Arguments, messages and
    replies are copied with `pickle`. A kill is SIGKILL.

    Args:
        spec: A server, a function or a supervisor, in any form that a list of children accepts.

    Raises:
        TypeError: Its class or function cannot be imported by name.
    """
    child_spec = build_spec(spec)
    try:
        pickle.dumps(child_spec.target)
    except Exception as error:
        raise TypeError(
            f"cannot isolate {format_id(child_spec.target)}, because another interpreter cannot "
            "import it: define it at the top level of a module, and call isolated() in the list of "
            f"children, not as a decorator ({safe_repr(error)})"
        ) from None
    return child_spec._replace(process_class=IsolatedProcess)
