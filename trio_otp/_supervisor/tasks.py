"""Tasks with results: temporary children whose value or exception is returned to the starter.

A task catches its own exceptions and repeats its own attempts, so its supervisor sees one normal
exit. The exit reason after a failure is `Shutdown(exception)`, which also stops linked processes.
"""

from __future__ import annotations

import logging
from collections.abc import Awaitable
from contextlib import nullcontext
from contextvars import Context
from math import inf
from threading import get_ident
from typing import Generic, TypeVar, cast

import outcome
import trio
from trio.lowlevel import enable_ki_protection

from .._process.addresses import Handle, resolve_address
from .._process.backoff import Backoff
from .._process.calls import Caller, request
from .._process.context_managers import get_task_owner
from .._process.deadlock import check_call_soon
from .._process.endpoint import Endpoint, Envelope, Pid
from .._process.errors import AlreadyStarted, ProcessExited
from .._process.events import TaskFailed
from .._process.function_process import run_user_task
from .._process.hosts import explain_asyncio_misuse, make_wrong_thread_error
from .._process.options import CHILD_VALIDATORS
from .._process.process import Process, current_process, process_var
from .._process.reasons import UNSET, Exit, Shutdown, is_failure, unwrap_exception_group
from .._process.reporter import logger
from .._process.scopes import move_on_at_stop
from .._process.spec import ChildSpec
from .._server.handler_context import adopt_variables
from .._util.validation import check_seconds
from .child import Child
from .policy import BackoffState
from .process import SupervisorProcess

T_co = TypeVar("T_co", covariant=True)


class RetryPolicy:
    """The `timeout` and `backoff` options of a task."""

    __slots__ = ("backoff", "timeout")

    def __init__(self, timeout: float, backoff: Backoff | None) -> None:
        self.timeout = check_seconds("timeout", timeout)
        self.backoff = backoff
        CHILD_VALIDATORS["backoff"]("backoff", backoff)


class Job(Generic[T_co]):
    """The function and the arguments of a task, and its return value for `get_outcome`."""

    # The traceback of a failure holds this object, so the exception is not stored here.
    __slots__ = ("_args", "_context", "_policy", "_spec", "_value", "has_failed")

    def __init__(
        self,
        spec: ChildSpec[object],
        args: tuple[object, ...],
        policy: RetryPolicy,
        context: Context,
    ) -> None:
        self._context: Context | None = context  # The starter's, until the task has its variables.
        self._spec = spec
        self._args = args
        self._policy = policy
        self._value: object = UNSET
        self.has_failed = False  # Whether the last attempt raised, rather than being stopped.

    def start(self, supervisor: SupervisorProcess, id: object) -> Process:
        spec = self._spec
        child_spec: ChildSpec[object] = ChildSpec(
            run_task, (self,), {}, id, spec.name, spec._settings
        )
        process = supervisor.add_task(child_spec, "unordered_task").process
        if process is None:  # Only a name can fail the start before the task has run.
            assert spec.name is not None
            raise AlreadyStarted(spec.name, resolve_address(spec.name).whereis())
        return process

    def get_outcome(self, pid: Pid | None, reason: object) -> outcome.Maybe[T_co]:
        """Return the result of a task that has exited with `reason`."""
        if self._value is not UNSET:
            return outcome.Value(cast("T_co", self._value))
        if self.has_failed:
            return outcome.Error(cast("BaseException", cast("Shutdown", reason).detail))
        return outcome.Error(ProcessExited(pid, reason))

    def begin_attempt(self, process: Process) -> Awaitable[object]:
        if self._policy.timeout == inf:
            return run_user_task(self._spec.target, self._args, self._spec.kwargs)
        return self._run_with_timeout(process)

    async def _run_with_timeout(self, process: Process) -> object:
        timeout = self._policy.timeout
        with trio.CancelScope(relative_deadline=timeout):
            return await run_user_task(self._spec.target, self._args, self._spec.kwargs)
        raise trio.TooSlowError(f"{process.path} did not return within timeout={timeout} s")


@enable_ki_protection
async def run_task(job: Job[object]) -> None:
    process = cast("Process", process_var.get())
    if job._context is not None:
        adopt_variables(job._context)
        job._context = None
    backoff = job._policy.backoff
    backoff_state = None if backoff is None else BackoffState()
    attempt_count = 0
    while True:
        attempt_count += 1
        try:
            job._value = await job.begin_attempt(process)
        except BaseException as error:
            explain_asyncio_misuse(unwrap_exception_group(error))
            is_exit = isinstance(unwrap_exception_group(error), Exit)
            if is_exit or not is_failure(error) or process.exit_reason is not UNSET:
                raise
            if backoff and backoff_state and attempt_count != backoff.max_attempts:
                # No uptime: `reset_after` would let a slow task be retried for ever.
                delay = backoff_state.compute_next_delay(backoff, None)
                if delay is not None and await _wait_for_retry(process, error, delay):
                    continue
            job.has_failed = True
            process.set_exit_reason(Shutdown(error), is_own=False)
        # As for a requested stop, the supervisor then publishes no decision for the exit.
        cast("Child", process.owner).transition("stopping")
        return


async def _wait_for_retry(process: Process, error: BaseException, delay: float) -> bool:
    """Return false if the task is stopped meanwhile, without being cancelled."""
    if process.runtime.reporter.is_enabled_for(logging.INFO):
        process.runtime.reporter.publish(TaskFailed(process.pid, process.path, error, delay))
    with move_on_at_stop() if process.graceful else nullcontext():
        await trio.sleep(delay)
    await trio.lowlevel.checkpoint_if_cancelled()
    return not process.is_stopping


def stop_task(process: Process) -> None:
    """Begin to stop a task, as its `shutdown` option specifies."""
    if isinstance(child := process.owner, Child):
        cast("SupervisorProcess", child.supervisor).request_child_stop(child)


def is_wait_interruptible() -> bool:
    """Whether a trio deadline or a stop request may end the current task's wait for a result.

    Such a wait is not an edge for `deadlock.py`. It is how a process polls a task, and the task's
    calls to that process complete once it ends.
    """
    if trio.lowlevel.in_trio_task() and trio.current_effective_deadline() != inf:
        return True
    process = get_task_owner(current_process())
    stop_state = None if process is None else process.stop_state
    return stop_state is not None and bool(stop_state.stop_scopes)


class _ExitRequest:
    """A wait for a task's exit in the form of a call, so that deadlock detection covers it."""

    __slots__ = ("_caller",)

    def send(self, process: Endpoint, envelope: Envelope, caller: Caller) -> None:
        self._caller = caller
        process.add_exit_listener(self)
        if caller.waiting:
            check_call_soon(caller, process.timers)

    def _on_exit(self, pid: Pid | None, reason: object) -> None:
        if self._caller.waiting:
            self._caller.reply(None)


class Task(Handle, Generic[T_co]):
    """A task from `start_task`. It is also an address, for `monitor`, `send` and the like."""

    __slots__ = ("_is_unreported", "_job", "_outcome", "_pid", "_reporter", "_trio_token")

    def __init__(self, job: Job[T_co], process: Process) -> None:
        self._is_unreported = False  # It has failed, and `get_result` has not raised.
        self._route = self._pid = process.pid
        self._job: Job[T_co] | None = job
        self._outcome: outcome.Maybe[T_co] | None = None
        self._reporter = process.runtime.reporter
        self._trio_token = trio.lowlevel.current_trio_token()
        process.add_exit_listener(self)

    def _on_exit(self, pid: Pid | None, reason: object) -> None:
        job, self._job = self._job, None
        assert job is not None
        self._outcome = job.get_outcome(pid, reason)
        self._is_unreported = job.has_failed

    @property
    def done(self) -> bool:
        """Whether it has exited, so that `get_result` does not wait."""
        return self._outcome is not None

    @enable_ki_protection
    async def get_result(self) -> T_co:
        """Wait for the task, and return its value or raise its last attempt's exception.

        Any number of tasks may call this, any number of times. Cancelling it does not stop the
        task.

        Raises:
            trio.TooSlowError: The last attempt exceeded `timeout`.
            ProcessExited: It was cancelled, killed or stopped with its supervisor.
            Deadlock: The task is the caller, or is waiting for it. The task is not affected. A
                wait under a deadline or in `move_on_at_stop` never causes this.
        """
        if self.done or is_wait_interruptible():
            await self._pid.wait()  # It adds no edge, and also works after the tree has stopped.
        else:
            exit_request = _ExitRequest()
            try:
                await request(self._pid, "get_result", (), inf, False, exit_request.send)
            finally:
                self._pid._endpoint.remove_exit_listener(exit_request)
        assert self._outcome is not None
        if isinstance(self._outcome, outcome.Value):
            return self._outcome.value
        self._is_unreported = False
        try:
            raise self._outcome.error
        finally:
            del self  # The error's traceback holds this frame.

    @enable_ki_protection
    def cancel(self) -> None:
        """Begin to stop the task, as its supervisor would. It does nothing once that is `done`."""
        if isinstance(process := self._pid._endpoint, Process):
            if process.runtime.thread_id != get_ident():
                raise make_wrong_thread_error()
            stop_task(process)

    def __del__(self) -> None:
        if not (self._is_unreported and isinstance(self._outcome, outcome.Error)):
            return
        event = TaskFailed(self._pid, self._pid.path, self._outcome.error)
        try:
            # A finalizer can run on any thread, and in the middle of any state transition.
            self._trio_token.run_sync_soon(self._reporter.publish, event)
        except trio.RunFinishedError:
            logger.error("%s", event, exc_info=event.error)
