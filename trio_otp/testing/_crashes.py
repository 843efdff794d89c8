"""Fails a test on a crash that it does not expect, which a restart would otherwise hide."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from math import inf

import trio

from .._process.endpoint import Pid
from .._process.errors import ProcessExited, StartFailed
from .._process.reasons import KILLED, is_normal_exit, unwrap_exception_group
from .._util.formatting import safe_repr
from .._util.validation import check_seconds
from ..events import CleanupFailed, Event, ProcessEnded, SupervisorDecided, TaskFailed, subscribe
from ._matching import format_expected, matches_path, matches_value, validate_path


class UnexpectedCrash(AssertionError):
    """A process crashed unexpectedly during a test. `__cause__` is the process's exception.

    Attributes:
        events: The event of each unexpected crash, oldest first.
    """

    def __init__(self, events: list[Event]) -> None:
        first_event, *later_events = events
        super().__init__(str(first_event))
        self.events = events
        if later_events:
            self.add_note(f"and {len(later_events)} more, the last in {later_events[-1].path}")
        self.add_note("if the crash is intended, use expect_crash or allow_crashes")


@dataclass(eq=False)
class _CrashExpectation:
    expected: object
    path: str | None
    max_count: float
    reasons: list[object] = field(default_factory=list)
    matched: trio.Event = field(default_factory=trio.Event)

    def record_if_matching(self, path: str, reason: object) -> bool:
        if len(self.reasons) >= self.max_count or not matches_path(self.path, path):
            return False
        if not matches_value(self.expected, reason):
            return False
        self.reasons.append(reason)
        self.matched.set()
        return True


@dataclass(eq=False)
class _FailOnCrashScope:
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    crashes: list[tuple[Event, object]] = field(default_factory=list)


class _CrashMonitor:
    """One event hook per `trio.run`, so that expectations see a crash before `fail_on_crash`."""

    def __init__(self) -> None:
        self._registrations: list[_CrashExpectation | _FailOnCrashScope] = []
        self._subscription = contextlib.ExitStack()
        self._failed_starts: dict[Pid | None, ProcessEnded] = {}
        self._expected_start_errors: list[object] = []

    @contextlib.contextmanager
    def register(self, registration: _CrashExpectation | _FailOnCrashScope) -> Iterator[None]:
        if not self._registrations:
            self._subscription.enter_context(subscribe(self._on_event))
        self._registrations.append(registration)
        try:
            yield
        finally:
            self._registrations.remove(registration)
            if not self._registrations:
                self._subscription.close()
                self._failed_starts.clear()
                self._expected_start_errors.clear()

    def _on_event(self, event: Event) -> None:
        match event:
            case ProcessEnded(started=False):
                # The caller gets StartFailed, so nothing is hidden unless a supervisor retries.
                if event.crashed and self._record_if_expected(event.path, event.reason):
                    self._expected_start_errors.append(event.reason)
                else:
                    self._failed_starts[event.pid] = event
            case ProcessEnded(crashed=True):
                self._check_crash(event, event.reason)
            case CleanupFailed() | TaskFailed(retry_delay=None):
                self._check_crash(event, event.exception)
            case SupervisorDecided() if event.pid in self._failed_starts:
                exit_event = self._failed_starts.pop(event.pid)
                reason = _get_root_cause(event.reason)
                is_expected = any(reason is error for error in self._expected_start_errors)
                if not (is_expected or reason is KILLED or is_normal_exit(reason)):
                    self._check_crash(exit_event if exit_event.crashed else event, reason)

    def _record_if_expected(self, path: str, reason: object) -> bool:
        expectations = [
            registration
            for registration in reversed(self._registrations)
            if isinstance(registration, _CrashExpectation)
        ]
        # `expect_crash` is tried first, or `allow_crashes` would consume its crash.
        expectations.sort(key=lambda expectation: expectation.max_count)
        return any(expectation.record_if_matching(path, reason) for expectation in expectations)

    def _check_crash(self, event: Event, reason: object) -> None:
        is_expected = False
        try:
            is_expected = self._record_if_expected(event.path, reason)
        finally:  # A predicate that raises must not hide the crash.
            failure_scopes = [
                registration
                for registration in self._registrations
                if isinstance(registration, _FailOnCrashScope)
            ]
            if failure_scopes and not is_expected:
                failure_scopes[-1].crashes.append((event, reason))
                failure_scopes[-1].scope.cancel()


_monitor_var: trio.lowlevel.RunVar[_CrashMonitor] = trio.lowlevel.RunVar("trio_otp.testing")


def _register(
    registration: _CrashExpectation | _FailOnCrashScope,
) -> contextlib.AbstractContextManager[None]:
    try:
        monitor = _monitor_var.get()
    except LookupError:
        _monitor_var.set(monitor := _CrashMonitor())
    return monitor.register(registration)


def _get_root_cause(reason: object) -> object:
    """Unwrap the `StartFailed` and `ProcessExited` errors that propagated `reason`."""
    while isinstance(reason, StartFailed | ProcessExited):
        reason = reason.reason
    return reason


def _is_caused_by(error: BaseException, reason: object) -> bool:
    cause, expected_cause = _get_root_cause(error), _get_root_cause(reason)
    # From another OS process, the event and the error each bring a copy of the reason.
    is_copy = isinstance(error, ProcessExited) and error.pid and type(error.pid) is not Pid
    return safe_repr(cause) == safe_repr(expected_cause) if is_copy else cause is expected_cause


@contextlib.contextmanager
def fail_on_crash() -> Iterator[None]:
    """Cancel the body of a `with` when any process of this `trio.run` crashes unexpectedly.

    An error during a process's cleanup counts, and so does a failed start that a supervisor
    retries. A kill does not, nor a failed start that is raised to its caller.

    Raises:
        UnexpectedCrash: From the crash's own exception, so the child's traceback is shown.
    """
    __tracebackhide__ = True
    failure_scope = _FailOnCrashScope()
    body_error_note = None
    try:
        with _register(failure_scope), failure_scope.scope:
            yield
    except Exception as error:
        if not failure_scope.crashes:
            raise
        body_error_note = f"the test then raised {safe_repr(unwrap_exception_group(error))}"
    if failure_scope.crashes:
        failure = UnexpectedCrash([event for event, _ in failure_scope.crashes])
        if body_error_note is not None:
            failure.add_note(body_error_note)
        reason = failure_scope.crashes[0][1]
        raise failure from reason if isinstance(reason, BaseException) else None


@contextlib.asynccontextmanager
async def expect_crash(
    reason: object = object, *, path: str | None = None, timeout: float = 5
) -> AsyncIterator[list[object]]:
    """Expect one crash during an `async with`, and wait for it at the end.

    The `ProcessExited` or `StartFailed` that this crash raises in the body ends the body and is
    suppressed, as in `pytest.raises`. It yields a list that receives the crash's reason.

    Args:
        reason: A class, a tuple of classes, a predicate, or a value to equal. Any by default.
        path: The process's path, or its last components. Any by default.
        timeout: The seconds to wait once the body has ended.

    Raises:
        AssertionError: No matching crash occurred.
    """
    __tracebackhide__ = True
    validate_path(path)
    check_seconds("timeout", timeout)
    expectation = _CrashExpectation(reason, path, max_count=1)
    with _register(expectation):
        try:
            yield expectation.reasons
        except Exception as raised:
            error = unwrap_exception_group(raised)
            is_propagated = isinstance(error, StartFailed | ProcessExited)
            if not (
                is_propagated
                and expectation.reasons
                and _is_caused_by(error, expectation.reasons[0])
            ):
                raise
        with trio.move_on_after(timeout):
            await expectation.matched.wait()
    if not expectation.reasons:
        raise AssertionError(
            f"no crash matched {format_expected(reason, path)} within timeout={timeout} s"
        )


@contextlib.contextmanager
def allow_crashes(reason: object = object, *, path: str | None = None) -> Iterator[list[object]]:
    """Allow zero or more matching crashes inside a `with` block.

    The arguments are those of `expect_crash`. It yields a list that receives their reasons.
    """
    validate_path(path)
    expectation = _CrashExpectation(reason, path, max_count=inf)
    with _register(expectation):
        yield expectation.reasons
