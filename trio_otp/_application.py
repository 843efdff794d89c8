"""`run`: an application's entry point, with its stop signals, deadline and exit status.

A stop has three stages. The first signal stops the tree in order. The deadline or a second signal
kills it. If the interpreter is still running after that, the watchdog ends it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import signal
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from math import inf
from typing import Any, TypeAlias, Unpack

import trio

from ._process.errors import OtpError
from ._process.options import CHILD_VALIDATORS
from ._process.reasons import unwrap_exception_group
from ._process.reporter import logger
from ._process.runtime import current_runtime
from ._process.spec import ChildSpec, build_spec
from ._signals import StopSignalHandler, get_default_signals
from ._supervisor.context_managers import SupervisorManager, validate_root_options
from ._supervisor.definitions import DynamicSupervisor, Supervisor, supervisor
from ._supervisor.options import ChildLike, SupervisorOptions
from ._supervisor.refs import SupervisorRef
from ._util.formatting import escape_control_chars, format_id, safe_repr
from ._watchdog import Watchdog
from .events import (
    CleanupFailed,
    Event,
    ProcessEnded,
    ShutdownTimedOut,
    SupervisorDecided,
    subscribe,
)

Tree: TypeAlias = Iterable[ChildLike] | ChildLike | Callable[[], Iterable[ChildLike] | ChildLike]

# With the watchdog's grace period, this fits in Kubernetes' default of 30 seconds.
DEFAULT_SHUTDOWN_TIMEOUT = 25.0


def run(
    tree: Tree,
    /,
    *,
    within: Iterable[AbstractAsyncContextManager[object]] = (),
    signals: Iterable[int] | None = None,
    **options: Unpack[SupervisorOptions],
) -> None:
    """Call `trio.run`, start a tree, and return after it has stopped in order.

    The first signal stops the tree, also during startup. After its `shutdown` timeout (25 seconds
    by default, for the whole tree), or at a second signal, all processes are killed. The same
    signal repeated within half a second counts once. If a thread, a shielded scope or a busy loop
    is still running three seconds after the kill, all threads' stacks are printed and the
    interpreter exits with status 1. The same deadline applies to the interpreter's own exit.

    Args:
        tree: A list of children, a supervisor's spec or class, one child, or a plain `def` that
            takes no arguments and returns one of these. An `async def` is a child.
        within: Async context managers to enter before the tree starts and to exit after it has
            stopped, such as `open_observer()` and `open_node(...)`.
        signals: The signals that stop the tree. The default is SIGINT, SIGTERM, and SIGHUP unless
            it is ignored or has a handler. Outside the main thread, pass `()`.
        options: Options of the root supervisor, as for `open_supervisor`. A supervisor's spec or
            class already has its restart policy.

    Raises:
        SystemExit: With status 1 if the tree failed to start, exceeded its restart limit or missed
            its deadline, or if a process crashed or exceeded its `shutdown` timeout during the
            stop. With 128 plus the signal number after a second signal. The cause has been logged.
    """
    run_application(trio.run, tree, within, signals, options)


def run_application(
    run_event_loop: Callable[..., object],
    tree: Tree,
    within: Iterable[AbstractAsyncContextManager[object]],
    signals: Iterable[int] | None,
    options: Mapping[str, object],
) -> None:
    """The body of `run`. `run_event_loop` is `trio.run`, or a function that works like it."""
    application = _Application()
    signal_handler = StopSignalHandler(application.request_stop, application.request_kill)
    try:
        with signal_handler.install(get_default_signals() if signals is None else signals):
            run_event_loop(application.run_tree, tree, list(within), options)
    except BaseException as raised:
        # A nursery in a `within` context manager wraps it in a group.
        error = unwrap_exception_group(raised)
        if isinstance(error, OtpError):
            log_failure(error)
            raise SystemExit(1) from error
        is_successful_exit = isinstance(error, SystemExit) and not error.code
        if is_successful_exit and application.report_stop_failures():
            raise SystemExit(1) from error
        if error is raised:
            raise
        raise error from error.__cause__
    finally:
        application.finish()
    if application.exit_status:
        raise SystemExit(application.exit_status)


class _Application:
    """The state of one call to `run`."""

    def __init__(self) -> None:
        self.exit_status = 0
        self._watchdog = Watchdog()
        self._shutdown_timeout = DEFAULT_SHUTDOWN_TIMEOUT
        self._is_stopping = False
        self._stop_failure_count = 0
        self._first_failed_path = ""
        self._token: trio.lowlevel.TrioToken | None = None
        self._root_manager: SupervisorManager[SupervisorRef] | None = None
        # Two scopes, because the `within` context managers must work until the tree has stopped.
        self._outer_scope = trio.CancelScope()
        self._tree_scope = trio.CancelScope()

    async def run_tree(
        self,
        tree: Tree,
        within: Sequence[AbstractAsyncContextManager[object]],
        options: Mapping[str, object],
    ) -> None:
        self._token = trio.lowlevel.current_trio_token()
        if self._is_stopping:  # A signal arrived while trio was starting.
            return
        with subscribe(self._on_event, level=logging.INFO), self._outer_scope:
            spec = build_root_spec(tree, options)
            self._shutdown_timeout = 0 if isinstance(spec.shutdown, str) else spec.shutdown
            current_runtime().is_application_starting = True
            async with contextlib.AsyncExitStack() as stack:
                for manager in within:
                    await stack.enter_async_context(manager)
                await trio.lowlevel.checkpoint()
                self._root_manager = SupervisorManager(spec, SupervisorRef)
                stack.callback(self._start_deadline)  # for a failed start, which skips `finally`
                with self._tree_scope:
                    async with self._root_manager as root:
                        current_runtime().is_application_starting = False
                        try:
                            await root.wait()
                        finally:
                            self._start_deadline()
        self._set_exit_status()

    def finish(self) -> None:
        """Leave the deadline in force for the interpreter's exit only, however the run ended."""
        self._watchdog.arm(self._shutdown_timeout)
        self._watchdog.disarm()

    def _set_exit_status(self) -> None:
        if self.exit_status:
            return
        if trio.current_time() >= self._outer_scope.deadline:
            self.exit_status = 1
            _log_safely(
                logging.ERROR,
                "the application did not stop within shutdown=%g s, and was killed",
                self._shutdown_timeout,
            )
        elif self.report_stop_failures():
            self.exit_status = 1

    def report_stop_failures(self) -> bool:
        """Log a summary of the failures during the stop. Return whether there were any."""
        if self._stop_failure_count:
            _log_safely(
                logging.ERROR,
                "the application stopped with %d crash(es) or shutdown timeout(s), the first in %s",
                self._stop_failure_count,
                self._first_failed_path,
            )
        return self._stop_failure_count > 0

    def _on_event(self, event: Event) -> None:
        """Count the crashes and shutdown timeouts that occur after the stop has begun."""
        if isinstance(event, ProcessEnded):
            is_failure = event.crashed
        elif isinstance(event, SupervisorDecided):
            # An automatic shutdown begins in this step, before `run_tree` is scheduled again.
            if event.action == "shut_down" and event.supervisor == self._get_root_path():
                self._start_deadline()
            return
        else:
            is_failure = isinstance(event, CleanupFailed | ShutdownTimedOut)
        if is_failure and (self._is_stopping or self._is_root_stopping()):
            self._start_deadline()
            self._stop_failure_count += 1
            self._first_failed_path = self._first_failed_path or event.path

    def _get_root_path(self) -> str | None:
        root = None if self._root_manager is None else self._root_manager.root
        return None if root is None else root.path

    def _is_root_stopping(self) -> bool:
        """Whether the application's own code has stopped the root, as with `otp.stop`."""
        root = None if self._root_manager is None else self._root_manager.root
        return root is not None and root.is_stopping

    def _start_deadline(self) -> None:
        # The root's own `shutdown` timeout kills the tree. This deadline bounds `within`.
        self._is_stopping = True
        if self._outer_scope.deadline == inf:
            self._outer_scope.deadline = trio.current_time() + self._shutdown_timeout
            self._watchdog.arm(self._shutdown_timeout)

    # These two run in a signal handler. They arm the watchdog there, since the event loop may be
    # blocked, and leave everything else to the loop.

    def request_stop(self, signal_number: int) -> None:
        self._is_stopping = True
        self._watchdog.arm(self._shutdown_timeout)
        self._call_in_event_loop(self._stop_tree, signal_number)

    def request_kill(self, signal_number: int) -> None:
        self.exit_status = 128 + signal_number
        self._watchdog.arm(0)
        self._call_in_event_loop(self._kill_tree, signal_number)

    def _call_in_event_loop(self, callback: Callable[[int], None], signal_number: int) -> None:
        if self._token is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(callback, signal_number)

    def _stop_tree(self, signal_number: int) -> None:
        self._start_deadline()
        (self._outer_scope if self._root_manager is None else self._tree_scope).cancel()
        description = signal.strsignal(signal_number)
        _log_safely(logging.INFO, "stopping on signal %d (%s)", signal_number, description)

    def _kill_tree(self, signal_number: int) -> None:
        _log_safely(
            logging.WARNING, "killing the application on a second signal (%d)", signal_number
        )
        self._outer_scope.cancel()
        if self._root_manager is not None and self._root_manager.root is not None:
            self._root_manager.cancel()


def log_failure(error: BaseException) -> None:
    _log_safely(logging.ERROR, "the application failed: %s", escape_control_chars(str(error)))


def _log_safely(level: int, message: str, *arguments: object) -> None:
    """Log a record. A log filter or handler that raises must not change how `run` ends."""
    try:
        logger.log(level, message, *arguments)
    except Exception:
        if logging.raiseExceptions:
            traceback.print_exc()


class InvalidTreeError(TypeError):
    """The value passed to `run` is not a tree."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"a tree is a list of children, a supervisor or one child, but {detail}")


def validate_root(tree: object, options: Mapping[str, Any]) -> None:
    """Check what can be checked without calling or iterating over `tree`."""
    validate_root_options(options, "the tree")
    if not _is_tree(tree):
        raise InvalidTreeError(f"got {safe_repr(tree)}")


def build_root_spec(tree: Any, options: Mapping[str, Any]) -> ChildSpec[object]:
    """Build the root supervisor's spec from any form of `tree` that `run` accepts."""
    validate_root(tree, options)
    if _is_tree_factory(tree):
        factory, tree = tree, tree()
        if not _is_tree(tree):
            if inspect.iscoroutine(tree):
                tree.close()
            raise InvalidTreeError(f"{format_id(factory)}() returned {safe_repr(tree)}")
    if _is_child(tree):
        spec = build_spec(tree)
        target = spec.target
        if isinstance(target, type) and issubclass(target, Supervisor | DynamicSupervisor):
            return _apply_root_defaults(build_spec(spec, (), options, CHILD_VALIDATORS), options)
        tree = [spec]
    return _apply_root_defaults(supervisor(tree, **options), options)


def _apply_root_defaults(spec: ChildSpec[Any], options: Mapping[str, object]) -> ChildSpec[object]:
    if spec.id in ("supervisor", "dynamic_supervisor") and "id" not in options:
        spec = spec._replace(id="root")
    if spec.shutdown == inf and "shutdown" not in options:
        spec = spec._replace(shutdown=DEFAULT_SHUTDOWN_TIMEOUT)
    return spec


def _is_tree_factory(tree: object) -> bool:
    """Whether `tree` is a synchronous function, which `run` calls to get the tree."""
    while isinstance(tree, functools.partial):
        tree = tree.func
    return (
        callable(tree)
        and not isinstance(tree, type)
        and not inspect.iscoroutinefunction(tree)
        and not inspect.iscoroutinefunction(type(tree).__call__)
    )


def _is_child(tree: object) -> bool:
    if isinstance(tree, ChildSpec):
        return True
    return callable(tree[0] if isinstance(tree, tuple) and tree else tree)


def _is_tree(tree: object) -> bool:
    return _is_child(tree) or (
        isinstance(tree, Iterable) and not isinstance(tree, str | bytes | Mapping)
    )
