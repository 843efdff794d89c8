"""What a new interpreter needs in order to run a spec: its command line and its modules."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Final, NamedTuple

from .._util.formatting import safe_repr
from ._codec import MAIN_ALIAS, is_unpickling

# The name under which `multiprocessing` runs the main module again, so that both can share it.
_BOOTSTRAP_CODE: Final = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from trio_otp.isolation._child import run_child; run_child(*map(int, sys.argv[1:4]))"
)
_FLAG_OPTIONS: Final = {
    "optimize": "-O",
    "dont_write_bytecode": "-B",
    "bytes_warning": "-b",
    "ignore_environment": "-E",
    "no_user_site": "-s",
    "dev_mode": "-Xdev",
    "utf8_mode": "-Xutf8",
}
GUARD_ADVICE: Final = 'start the program under `if __name__ == "__main__":`'


class MainModule(NamedTuple):
    """How the parent was started: with `python -m name`, with `python path`, or with neither."""

    name: str | None
    path: str | None


class LaunchConfig(NamedTuple):
    argv: list[str]
    main_module: MainModule
    module_names: list[str]  # Those that `packed_spec` refers to.
    packed_spec: bytes  # The spec, and the pid of the root's parent.
    root_key: int
    path_prefix: str
    incarnation: str
    parent_incarnation: str
    log_levels: dict[str, int]
    transfers_mailbox: bool


def build_command(descriptors: tuple[int, int, int]) -> list[str]:
    options = [f"-W{option}" for option in sys.warnoptions]
    for flag, option in _FLAG_OPTIONS.items():
        options += [option] * getattr(sys.flags, flag)
    paths = [path for path in sys.path if isinstance(path, str)]
    return [sys.executable, *options, "-c", _BOOTSTRAP_CODE, *map(str, descriptors), *paths]


def describe_main_module() -> MainModule:
    """Also make the classes that a child has taken from the main module importable here."""
    main = sys.modules["__main__"]
    if isinstance(main, LazyMainModule):
        if main.is_loading:  # Each child would start another.
            main.report_unguarded()
        return main.source
    sys.modules[MAIN_ALIAS] = main
    name = getattr(main.__spec__, "name", "__main__")
    if name != "__main__":
        return MainModule(name, None)
    path = getattr(main, "__file__", None)
    return MainModule(None, os.path.abspath(path) if path and path != "<stdin>" else None)


class LazyMainModule(ModuleType):
    """The child's `__main__`, which runs the parent's main module when a name is first needed.

    `multiprocessing` always runs it. Most programs keep their classes elsewhere, and so need
    neither the time that takes nor a guard.
    """

    # Slots, because the instance's dict is the namespace of the module.
    __slots__ = ("is_loaded", "is_loading", "report_unguarded", "source")

    def __init__(self, source: MainModule, report_unguarded: Callable[[], None]) -> None:
        super().__init__(MAIN_ALIAS)
        self.source = source
        self.report_unguarded = report_unguarded
        self.is_loading = self.is_loaded = False
        sys.modules["__main__"] = sys.modules[MAIN_ALIAS] = self

    def load(self) -> None:
        if not (self.is_loaded or self.is_loading):
            self.is_loading = True
            try:
                vars(self).update(_run_main_module(self.source))
            finally:
                self.is_loading = False
            self.is_loaded = True

    def __getattr__(self, name: str) -> object:
        # Libraries probe `__main__` for optional attributes, which must not run it.
        if name.startswith("__") or not is_unpickling():
            raise AttributeError(name)
        self.load()
        if name not in vars(self):
            raise AttributeError(f"module {MAIN_ALIAS!r} has no attribute {name!r}")
        return vars(self)[name]


def _run_main_module(source: MainModule) -> dict[str, object]:
    try:
        if source.name is not None:
            return runpy.run_module(source.name, run_name=MAIN_ALIAS, alter_sys=True)
        if source.path is not None:
            return runpy.run_path(source.path, run_name=MAIN_ALIAS)
    except BaseException as error:
        raise ImportError(
            f"cannot import the main module: {GUARD_ADVICE}; it raised {safe_repr(error)}"
        ) from error
    raise ImportError(
        "the main module has no file, so another interpreter cannot import what it defines: "
        "move the class or function to a module"
    )


def import_modules(module_names: list[str], main: LazyMainModule) -> None:
    """Import the spec's modules before `trio.run`, which their top-level code may use."""
    for name in module_names:
        if name in ("__main__", MAIN_ALIAS):
            main.load()
        else:
            importlib.import_module(name)
