"""The refs through which programs send requests to a supervisor."""

from __future__ import annotations

import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, TypeVar, TypeVarTuple, Unpack, cast, overload

import outcome
import trio
from trio.lowlevel import enable_ki_protection

from .._process.addresses import Handle, Via, resolve_address
from .._process.backoff import Backoff
from .._process.calls import Caller, request
from .._process.endpoint import Endpoint, ExitCallback
from .._process.errors import AlreadyStarted, NoProcess
from .._process.events import TaskRejected
from .._process.hosts import require_host
from .._process.null_endpoint import NullEndpoint
from .._process.options import PROCESS_VALIDATORS, ChildOptions, ProcessOptions
from .._process.reasons import KILL, NOPROC, NORMAL, SHUTDOWN, Shutdown
from .._process.runtime import current_runtime
from .._process.spec import ChildSpec, build_spec
from .._server.ref import Ref, stop
from .._signals import DUPLICATE_WINDOW_SECONDS
from .._util.formatting import format_id
from .._util.signatures import check_target
from .._util.validation import check_hashable, check_options
from .child import Child, ChildInfo
from .process import CANCEL_START, SupervisorProcess
from .task_map import TaskMap
from .tasks import Job, RetryPolicy, Task

T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")


@dataclass(frozen=True, slots=True)
class ChildCounts:
    """The result of `count_children`.

    Attributes:
        specs: All its children, running or not.
        active: Those that have a current instance.
        supervisors: Those whose type is `"supervisor"`, running or not.
        workers: The others.
    """

    specs: int
    active: int
    supervisors: int
    workers: int


class _BaseSupervisorRef(Handle):
    __slots__ = ()

    def _get_process(self) -> SupervisorProcess:
        target = self._endpoint
        if target.whereis() is None:
            raise NoProcess(f"no supervisor is running at {target.path}")
        if not isinstance(target, SupervisorProcess):
            raise TypeError(f"{target.path} is not a supervisor in this OS process")
        return target

    def _send_request(self, operation: str, *args: object) -> Awaitable[Any]:
        return request(self._route, operation, args, inf)

    def which_children(self) -> list[ChildInfo]:
        """The children in start order. It returns at once, even during a slow start."""
        return [child.get_info() for child in self._get_process().children]

    def count_children(self) -> ChildCounts:
        """Count the children, in constant time. It returns at once, even during a slow start."""
        children = self._get_process().children
        total, supervisors = len(children), children.supervisor_count
        return ChildCounts(total, children.active_count, supervisors, total - supervisors)

    @overload
    async def start_child(self, spec: ChildSpec[T] | type[T], /) -> Ref[T]: ...
    @overload
    async def start_child(
        self, spec: Callable[..., object] | tuple[object, ...], /
    ) -> Ref[Any]: ...
    async def start_child(self, spec: object, /) -> Ref[Any]:
        """Add a child, and wait until it has started. The ref follows it across restarts.

        If it returns `IGNORE`, the ref's `pid` is `None`. With a `backoff`, this waits through
        the retries. If this call is cancelled, the child still starts.

        Raises:
            StartFailed: It did not start, and has not been added.
            AlreadyStarted: Its name is in use, or a running child has its id.
            ChildError: A stopped child has its id, or there are `max_children` already.
        """
        spec = spec if type(spec) is ChildSpec else build_spec(spec)
        ref: Ref[Any] = await request(self._route, "start_child", (spec,), inf)
        return ref

    async def terminate_child(self, child: object, /) -> None:
        """Shut a child down, given its id, ref or pid. It is not restarted.

        An ordinary supervisor keeps its spec for `restart_child`, unless it is temporary.

        Raises:
            ChildError: There is no such child.
        """
        await self._send_request("terminate_child", check_hashable("a child's id", child))

    def start_soon(
        self,
        function: Callable[[*Args], Awaitable[object]],
        /,
        *args: *Args,
        **options: Unpack[ChildOptions],
    ) -> None:
        """Run a task as a nursery would, but restart it if it crashes.

        Leaving the supervisor's block waits for it. It is `"transient"` by default, and is
        removed once it has finished.
        """
        spec = _ignore_task_status(_make_task_spec(function, args, options))
        self._get_process_for_task(spec).add_task(spec, "task")

    def _get_process_for_task(self, spec: ChildSpec[object]) -> SupervisorProcess:
        process = self._get_process()
        process.validate_new_child(spec)
        if isinstance(spec.name, str | Via) and not isinstance(
            holder := resolve_address(spec.name), NullEndpoint
        ):
            raise AlreadyStarted(spec.name, holder.whereis())
        return process

    @enable_ki_protection
    async def start(
        self,
        function: Callable[..., Awaitable[object]],
        /,
        *args: object,
        **options: Unpack[ChildOptions],
    ) -> Any:
        """Like `start_soon`, but wait for `task_status.started(value)` and return the value.

        Cancelling this stops the task.

        Raises:
            StartFailed: It exited before that.
        """
        if not trio.lowlevel.in_trio_task():
            return await require_host().run_trio(partial(self.start, function, *args, **options))
        spec = _make_task_spec(function, args, options)
        if not spec.takes_task_status:  # It may, behind a decorator.
            check_target(spec.target, spec.args, {**spec.kwargs, "task_status": None})
        spec = spec._replace(takes_task_status=True)
        started_children: list[Child] = []

        def start_task(endpoint: object, envelope: object, caller: Caller) -> None:
            started_children.append(self._get_process_for_task(spec).add_task(spec, "task", caller))

        try:
            return await request(self._route, "start", (), inf, send_function=start_task)
        except (trio.Cancelled, KeyboardInterrupt):
            if started_children and started_children[0].status != "stopped":
                started_children[0].supervisor.pid._endpoint.deliver(
                    (CANCEL_START, (started_children[0],), None)
                )
            raise

    @enable_ki_protection
    def start_task(
        self,
        function: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        timeout: float = inf,
        backoff: Backoff | None = None,
        **options: Unpack[ProcessOptions],
    ) -> Task[T]:
        """Run a function as a temporary child, and return a `Task` that has its result.

        A failure affects neither the supervisor nor any other child. It is logged if the `Task`
        is garbage collected before `get_result` has raised it. Leaving the supervisor's block
        waits for the task.

        Args:
            function: An async function.
            args: Passed to it at each attempt.
            timeout: An attempt is cancelled after this many seconds, and fails with
                `trio.TooSlowError`.
            backoff: Retry a failed attempt after these delays, up to `max_attempts` attempts in
                all. By default there is one attempt.
            options: See `ProcessOptions`.

        Raises:
            NoProcess: The supervisor is not running.
            ChildError: It has `max_children` already.
        """
        policy = RetryPolicy(timeout, backoff)
        spec = _ignore_task_status(_make_task_spec(function, args, _make_result_options(options)))
        if spec._settings.process_class is not None:
            raise TypeError(
                "start_task cannot return the result of an isolated function: make it a handler, "
                "and call that through otp.pool(isolated(Server), size=...)"
            )
        job: Job[T] = Job(spec, spec.args, policy, copy_context())
        return Task(job, job.start(self._get_process_for_task(spec), spec.id))

    def map_tasks(
        self,
        function: Callable[[Item], Awaitable[T]],
        items: Iterable[Item] | AsyncIterable[Item],
        /,
        *,
        concurrency: int,
        timeout: float = inf,
        backoff: Backoff | None = None,
        **options: Unpack[ProcessOptions],
    ) -> AbstractAsyncContextManager[AsyncIterator[tuple[Item, outcome.Maybe[T]]]]:
        """Run `function(item)` for each item, as `start_task` does, in an `async with` block.

        The block's value yields `(item, result)` in completion order, where `result` is an
        `outcome.Value` or an `outcome.Error`. Leaving the block stops the remaining tasks and
        waits for them.

        Args:
            function: An async function of one argument.
            items: A sync or async iterable, which is read lazily. If it raises, the iteration
                raises that exception after the results of the earlier items.
            concurrency: The limit on running tasks plus results that have not been taken.
            timeout: As for `start_task`.
            backoff: As for `start_task`.
            options: See `ProcessOptions`. The tasks cannot have a `name`.

        Raises:
            NoProcess: The supervisor is not running, or stopped before the last item.
            ChildError: Other children occupy all of `max_children`.
        """
        if options.get("name") is not None:
            raise ValueError("map_tasks starts many tasks, so it does not take name=")
        spec = _ignore_task_status(
            _make_task_spec(function, (None,), _make_result_options(options))
        )
        policy = RetryPolicy(timeout, backoff)
        return TaskMap(lambda: self._get_process_for_task(spec), spec, items, concurrency, policy)

    @property
    def temporary(self) -> trio.Nursery:
        """A nursery-like object whose tasks are temporary children, for `handler_nursery=`.

        It has `start_soon` and `start`. The tasks from `start_soon` are stopped concurrently, and
        one that would exceed `max_children` is cancelled at its first checkpoint.
        """
        return cast("trio.Nursery", _TemporaryNursery(self))

    async def stop(self, reason: object = NORMAL, timeout: float = inf) -> None:
        """Stop every child, tasks included, and then the supervisor. See `trio_otp.stop`."""
        await stop(self, reason, timeout)

    @enable_ki_protection
    async def wait(self, signals: Iterable[int] = ()) -> object:
        """Wait until the supervisor has stopped, and return its exit reason.

        Args:
            signals: The first of these to arrive stops the supervisor in order, and the second
                kills it. A repeat of the first within half a second is the same request. They
                are caught only during this call.
        """
        if not trio.lowlevel.in_trio_task():
            return await require_host().run_trio(self.wait, signals)
        target = self._endpoint
        pid = target.pid if isinstance(target, SupervisorProcess) else target.whereis()
        if pid is None:
            await trio.lowlevel.checkpoint()
            return target.recorded_reason if isinstance(target, NullEndpoint) else NOPROC
        if signals := list(signals):
            await _stop_on_signals(target, signals)
        return await pid.wait()


async def _stop_on_signals(supervisor: Endpoint, signals: list[int]) -> None:
    """Return when `supervisor` has exited."""
    duplicate_deadline = -inf
    with trio.open_signal_receiver(*signals) as received:
        with trio.CancelScope() as scope:
            listener = ExitCallback(lambda pid: scope.cancel())
            supervisor.add_exit_listener(listener)
            try:
                first_signal = await anext(received)
                duplicate_deadline = time.monotonic() + DUPLICATE_WINDOW_SECONDS
                supervisor.request_stop(SHUTDOWN)
                async for number in received:
                    if number != first_signal or time.monotonic() >= duplicate_deadline:
                        duplicate_deadline = -inf
                        supervisor.send_exit_signal(None, KILL)
            finally:
                supervisor.remove_exit_listener(listener)
        # After a fast stop, a duplicate would reach the restored handler and end the interpreter.
        if (seconds := duplicate_deadline - time.monotonic()) > 0:
            with trio.move_on_after(seconds):
                await anext(received)


class SupervisorRef(_BaseSupervisorRef):
    """A ref to a `Supervisor`, from `open_supervisor` or `Supervisor.ref`. Also an address."""

    __slots__ = ()

    async def restart_child(self, child: object, /) -> Ref[Any]:
        """Start a stopped child again. It does not count toward `max_restarts`.

        Raises:
            ChildError: There is no such child, or it is running or restarting.
            StartFailed: It did not start, and is still stopped.
        """
        ref: Ref[Any] = await self._send_request(
            "restart_child", check_hashable("a child's id", child)
        )
        return ref

    async def delete_child(self, child: object, /) -> None:
        """Remove a stopped child.

        Raises:
            ChildError: There is no such child, or it is running or restarting.
        """
        await self._send_request("delete_child", check_hashable("a child's id", child))


class DynamicSupervisorRef(_BaseSupervisorRef):
    """A ref to a `DynamicSupervisor`, from `open_dynamic_supervisor` or `.ref`."""

    __slots__ = ()

    @overload
    async def get_or_start(self, spec: ChildSpec[T] | type[T], /) -> Ref[T]: ...
    @overload
    async def get_or_start(
        self, spec: Callable[..., object] | tuple[object, ...], /
    ) -> Ref[Any]: ...
    async def get_or_start(self, spec: object, /) -> Ref[Any]:
        """The child with this spec's name, or else its id, started now if there is none.

        Concurrent requests start one instance. If one is stopping, this waits for its exit.
        """
        spec = build_spec(spec)
        if spec.id is spec.target:
            raise ValueError(
                f"give {format_id(spec.id)} a name= or an id= for get_or_start to find it by"
            )
        ref: Ref[Any] | None = None
        while ref is None:
            ref = await self._send_request("get_or_start", spec)
        return ref


class _TemporaryNursery:
    def __init__(self, handle: _BaseSupervisorRef) -> None:
        self._handle = handle

    async def start(
        self, function: Callable[..., Awaitable[object]], *args: object, name: object = None
    ) -> Any:
        return await self._handle.start(function, *args, restart="temporary")

    def start_soon(
        self, function: Callable[..., Awaitable[object]], *args: object, name: object = None
    ) -> None:
        process = self._handle._get_process()
        spec = _ignore_task_status(_make_task_spec(function, args, {"restart": "temporary"}, name))
        if process.is_full():
            child = process.add_task(spec, "unordered_task", reject_reason=Shutdown("max_children"))
            limit = process.flags.max_children or 0
            pid = child.get_info().pid
            process.runtime.reporter.publish(TaskRejected(pid, child.path, process.path, limit))
        else:
            process.add_task(spec, "unordered_task")


def _make_task_spec(
    function: object, args: tuple[object, ...], options: ChildOptions, name: object = None
) -> ChildSpec[object]:
    spec = build_spec(function, args, {"restart": "transient", **options})
    if isinstance(spec.target, type):
        raise TypeError(
            f"{format_id(spec.target)} is a class: add it with `await sup.start_child(...)`"
        )
    if "id" in options or spec.name is not None:
        return spec
    # One function is often started many times.
    id = f"{format_id(name or spec.id)}#{next(current_runtime().task_numbers)}"
    return ChildSpec(spec.target, spec.args, spec.kwargs, id, None, spec._settings)


def _make_result_options(options: ProcessOptions) -> ChildOptions:
    return cast(
        "ChildOptions", check_options(options, PROCESS_VALIDATORS) | {"restart": "temporary"}
    )


def _ignore_task_status(spec: ChildSpec[object]) -> ChildSpec[object]:
    if not spec._settings.takes_task_status:
        return spec
    kwargs = {**spec.kwargs, "task_status": trio.TASK_STATUS_IGNORED}
    return spec._replace(kwargs=kwargs, takes_task_status=False)
