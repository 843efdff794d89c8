"""Resolves `package.module:tree` or `path/to/file.py:tree` to the object that it names."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from ._util.formatting import safe_repr

_LIBRARY_PACKAGES = {"trio_otp", *sys.stdlib_module_names}


class InvalidTargetError(Exception):
    """A target could not be loaded. The message is one line."""


def load_target(target: str) -> object:
    location, _, attribute_path = target.rpartition(":")
    if not location or not attribute_path:
        raise InvalidTargetError(
            "expected a module and an attribute, as in package.module:tree or app.py:tree"
        )
    # `python -m` puts the working directory on sys.path, but an installed script does not.
    sys.path.insert(0, str(Path.cwd()))
    try:
        is_file = location.endswith(".py") or "/" in location
        value: object = _import_file(Path(location)) if is_file else _import_module(location)
    except InvalidTargetError:
        raise
    except Exception as error:
        raise InvalidTargetError(f"importing {location} raised {describe_error(error)}") from error
    for name in attribute_path.split("."):
        try:
            value = getattr(value, name)
        except AttributeError:
            raise InvalidTargetError(f"{location} has no attribute {name!r}") from None
        location = f"{location}.{name}"
    return value


def describe_error(error: BaseException) -> str:
    """Format `error` with the innermost traceback entry that is in the application's code."""
    locations = [
        f" ({frame.f_code.co_filename}, line {line_number})"
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARY_PACKAGES
    ]
    return safe_repr(error) + "".join(locations[-1:])


def _import_module(name: str) -> ModuleType:
    if name.startswith("."):
        raise InvalidTargetError(f"{name} is relative: pass the module's absolute name")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise InvalidTargetError(f"there is no module named {error.name!r}") from None
        raise


def _import_file(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise InvalidTargetError(f"there is no Python file {path}")
    path = path.resolve()
    # The file is imported under its qualified name if possible, so that relative imports work and
    # other modules that import it get the same classes.
    name_parts = [] if path.stem == "__init__" else [path.stem]
    import_root = path.parent
    while (import_root / "__init__.py").is_file() and import_root != import_root.parent:
        name_parts.insert(0, import_root.name)
        import_root = import_root.parent
    sys.path.insert(0, str(import_root))
    name = ".".join(name_parts)
    if "." not in path.stem:
        spec = importlib.util.find_spec(name) if name_parts[0] not in sys.modules else None
        if spec is not None and spec.origin == str(path):
            return importlib.import_module(name)
    # The name belongs to another module, as with `queue.py`, or is not a valid module name.
    name = f"_trio_otp_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
