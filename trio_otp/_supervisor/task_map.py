"""The block of `map_tasks`: one task for each item of an iterable, a bounded number at a time.

An item occupies one of `concurrency` slots from when it is read until its result is taken, which
bounds the memory however slow the consumer is. A sync iterable is read by the consumer's task. An
async one is read by a task of its own, because it may be waiting for the consumer.
"""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from types import TracebackType
from typing import Generic, TypeVar

import outcome
import trio
from trio.lowlevel import ParkingLot, current_task, disable_ki_protection, enable_ki_protection

from .._process.cancellation import is_cancellation
from .._process.deadlock import AnyOf, break_cycle
from .._process.endpoint import Endpoint, Pid
from .._process.errors import NoProcess, OtpError
from .._process.events import TaskFailed
from .._process.hosts import make_trio_only_error, require_host
from .._process.process import Process, current_process
from .._process.spec import ChildSpec
from .._util.formatting import format_id, safe_repr
from .._util.validation import make_int_validator
from .process import SupervisorProcess
from .tasks import Job, RetryPolicy, is_wait_interruptible, stop_task

Item = TypeVar("Item")
T = TypeVar("T")


@disable_ki_protection
def _read_next(items: Iterator[Item]) -> Item:
    return next(items)


def _get_blocked_process() -> Process | None:
    """Return the process whose main task is the current task."""
    process = current_process()
    return process if process is not None and process.task is current_task() else None


def _add_wait_edge(waiter: Process, awaited: Collection[Endpoint]) -> None:
    waiter.waiting_on = awaited
    for endpoint in awaited:
        break_cycle(waiter, endpoint)


class TaskMap(Generic[Item, T]):
    """Both the context manager and the iterator that it returns."""

    def __init__(
        self,
        get_supervisor: Callable[[], SupervisorProcess],
        spec: ChildSpec[object],
        items: Iterable[Item] | AsyncIterable[Item],
        concurrency: int,
        policy: RetryPolicy,
    ) -> None:
        """The last of `spec.args` is a placeholder for the item."""
        make_int_validator(1)("concurrency", concurrency)
        self._sync_items: Iterator[Item] | None = None
        self._async_items: AsyncIterator[Item] | None = None
        if isinstance(items, AsyncIterable):
            self._async_items = aiter(items)
        else:
            try:
                self._sync_items = iter(items)
            except TypeError as error:
                message = f"items must be an iterable or an async iterable, not {safe_repr(items)}"
                raise TypeError(message) from error
        self._get_supervisor = get_supervisor
        self._spec = spec
        self._id_prefix = f"{format_id(spec.target)}#"
        self._label = f"map_tasks({format_id(spec.target)})"
        self._leading_args = spec.args[:-1]
        self._concurrency = concurrency
        self._policy = policy
        self._context = copy_context()  # An item's task may be started by the exit of another.
        self._running: dict[Pid | None, tuple[Item, Job[T], Process]] = {}
        # Each has the pid of its task if the function failed.
        self._results: deque[tuple[Item, outcome.Maybe[T], Pid | None]] = deque()
        self._is_entered = self._is_reading = self._is_closed = False
        self._read_error: Exception | None = None  # Raised after the last result.
        self._consumers = ParkingLot()
        self._any_task: AnyOf | None = None  # What a consumer waits for.
        self._reader = ParkingLot()
        self._nursery_manager: AbstractAsyncContextManager[trio.Nursery] | None = None
        self._reader_scope = trio.CancelScope()

    # Starting tasks

    def _has_free_slot(self) -> bool:
        if len(self._running) + len(self._results) >= self._concurrency:
            return False
        # Under `max_children`, the exit of one of its own tasks frees a slot for the next.
        return not (self._running and self._supervisor.is_full())

    @enable_ki_protection
    def _start_task(self, item: Item) -> None:
        supervisor = self._supervisor
        try:
            if supervisor.is_shutting_down:
                raise NoProcess(f"{supervisor.path} is shutting down, or has stopped")
            supervisor.validate_new_child(self._spec)
        except OtpError as error:
            self._results.append((item, outcome.Error(error), None))
            self._stop_reading(error)
            return
        job: Job[T] = Job(self._spec, (*self._leading_args, item), self._policy, self._context)
        process = job.start(supervisor, f"{self._id_prefix}{next(supervisor.runtime.task_numbers)}")
        self._running[process.pid] = (item, job, process)
        process.add_exit_listener(self)

    def _stop_reading(self, error: Exception | None) -> None:
        self._is_reading, self._read_error = False, error
        self._consumers.unpark_all()

    def _fill_slots(self) -> None:
        if self._sync_items is None:
            if self._reader:
                self._reader.unpark_all()
            return
        while self._is_reading and self._has_free_slot():
            try:
                item = _read_next(self._sync_items)
            except StopIteration:
                self._stop_reading(None)
            except Exception as error:
                self._stop_reading(error)
            else:
                self._start_task(item)

    async def _read_async_items(self, items: AsyncIterator[Item]) -> None:
        with self._reader_scope:
            try:
                async for item in items:
                    while not self._has_free_slot():  # Another task may have taken the last one.
                        await self._reader.park()
                    if not self._is_reading:
                        break
                    self._start_task(item)
                    while self._is_reading and not self._has_free_slot():
                        await self._reader.park()
                    if not self._is_reading:
                        break
                else:
                    self._stop_reading(None)
            except Exception as error:
                self._stop_reading(error)
            finally:
                if inspect.isasyncgen(items):
                    await items.aclose()

    def _on_exit(self, pid: Pid | None, reason: object) -> None:
        item, job, _ = self._running.pop(pid)
        self._results.append((item, job.get_outcome(pid, reason), pid if job.has_failed else None))
        if self._consumers:
            self._consumers.unpark_all()

    # The iterator

    def __aiter__(self) -> TaskMap[Item, T]:
        return self

    @enable_ki_protection
    async def __anext__(self) -> tuple[Item, outcome.Maybe[T]]:
        if not trio.lowlevel.in_trio_task():
            # The result is removed in this task, so that a cancellation cannot lose it.
            await require_host().checkpoint()
            while self._is_result_pending():
                await require_host().run_trio(self._wait_for_result)
        else:
            if not self._is_result_pending():
                await trio.lowlevel.checkpoint()  # Another consumer may take the result meanwhile.
            if self._is_result_pending():
                await self._wait_for_result()
        if self._is_closed:
            raise trio.ClosedResourceError("read the results of map_tasks inside its block")
        if not self._is_entered:
            raise RuntimeError(
                "map_tasks starts no task until its block is entered: "
                "write `async with sup.map_tasks(...) as results:`, and iterate over `results`"
            )
        if not self._results:
            try:
                raise self._read_error or StopAsyncIteration
            finally:
                self._read_error = None
        item, result, _ = self._results.popleft()
        self._fill_slots()
        return item, result

    def _is_result_pending(self) -> bool:
        return not (self._results or self._is_closed) and bool(self._running or self._is_reading)

    @enable_ki_protection
    async def _wait_for_result(self) -> None:
        while self._is_result_pending():
            consumer = None if is_wait_interruptible() else _get_blocked_process()
            try:
                if consumer is not None:
                    self._any_task = self._any_task or AnyOf(self._label, self._iter_result_sources)
                    _add_wait_edge(consumer, (self._any_task,))
                await self._consumers.park()
            finally:
                if consumer is not None:
                    consumer.waiting_on = None

    def _iter_result_sources(self) -> Iterator[Endpoint | None]:
        """Yield the tasks of which one must exit before there is a result. See `AnyOf`."""
        if not self._is_result_pending() or (self._is_reading and self._has_free_slot()):
            yield None
        for _, _, process in self._running.values():
            yield process

    # The context manager

    @enable_ki_protection
    async def __aenter__(self) -> TaskMap[Item, T]:
        if self._is_entered:
            raise RuntimeError("a block can be entered only once: call map_tasks again")
        if trio.lowlevel.in_trio_task():
            await trio.lowlevel.checkpoint()
        elif self._async_items is None:
            await require_host().checkpoint()
        else:
            raise make_trio_only_error("map_tasks over an async iterable")
        self._supervisor = self._get_supervisor()
        self._is_entered = self._is_reading = True
        if self._async_items is not None:
            self._nursery_manager = trio.open_nursery()
            nursery = await self._nursery_manager.__aenter__()
            nursery.start_soon(self._read_async_items, self._async_items)
        try:
            self._fill_slots()
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        return self

    @enable_ki_protection
    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._is_closed = True
        self._any_task = None  # It refers to this object.
        self._stop_reading(None)
        self._reader_scope.cancel()
        try:
            if trio.lowlevel.in_trio_task():
                await self._stop_tasks()
            else:
                await require_host().run_trio(self._stop_tasks)
        finally:
            if self._nursery_manager is not None:
                try:
                    # The body's exception is not passed, so that it is not wrapped in a group.
                    await self._nursery_manager.__aexit__(None, None, None)
                except BaseException as reader_error:
                    if error is None or not is_cancellation(reader_error):
                        raise

    async def _stop_tasks(self) -> None:
        for _, _, process in list(self._running.values()):
            stop_task(process)
        enclosing_process = current_process()
        cleanups = {} if enclosing_process is None else enclosing_process.add_cleanup(self)
        waiter = _get_blocked_process()
        try:
            if waiter is not None:
                _add_wait_edge(waiter, {process: None for _, _, process in self._running.values()})
            with trio.CancelScope(shield=True):
                while self._running:
                    await self._consumers.park()
        finally:
            cleanups.pop(self, None)
            if waiter is not None:
                waiter.waiting_on = None
        while self._results:
            _, result, failed_pid = self._results.popleft()
            if failed_pid is not None and isinstance(result, outcome.Error):
                event = TaskFailed(failed_pid, failed_pid.path, result.error)
                self._supervisor.runtime.reporter.publish(event)

    def cancel(self) -> None:
        """Kill the tasks. Called when the enclosing process is killed while it waits for them."""
        for _, _, process in list(self._running.values()):
            process.kill()
