"""`async with open_supervisor()`: a supervisor at the root of a tree, used like a nursery."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, Unpack

from .._process.addresses import Route
from .._process.context_managers import RootProcessManager
from .._process.errors import StartFailed
from .._process.process import current_process
from .._process.spec import ChildSpec
from .._util.oneshot import OneShot
from .definitions import dynamic_supervisor, supervisor
from .options import ChildLike, DynamicSupervisorOptions, SupervisorOptions
from .process import SupervisorProcess
from .refs import DynamicSupervisorRef, SupervisorRef

H = TypeVar("H")


class SupervisorManager(RootProcessManager[H]):
    def __init__(self, spec: ChildSpec[object], make_ref: Callable[[Route], H]) -> None:
        super().__init__(spec)
        self._make_ref = make_ref

    async def _start_root(self) -> H:
        try:
            return self._make_ref(await self._start_root_process())
        except StartFailed as failure:
            # Name the child that failed, not the block's supervisor.
            cause = failure.reason
            if not isinstance(cause, StartFailed):
                raise
        raise cause

    async def _wait_for_tasks(self) -> None:
        while isinstance(root := self.root, SupervisorProcess) and root.children.task_count:
            root.tasks_done = OneShot()
            await root.tasks_done.wait()


def validate_root_options(options: Mapping[str, object], subject: str) -> None:
    for name in ("restart", "significant", "backoff", "type"):
        if name in options:
            raise TypeError(
                f"{subject} has no supervisor above it, so {name}= would have no effect"
            )


def _make_root_options(options: Mapping[str, object]) -> Any:
    validate_root_options(options, "a block")
    if options.get("name") is not None or current_process() is not None:
        return options
    return {"id": "root", **options}


def make_supervisor_manager(
    children: Iterable[ChildLike], options: Mapping[str, object]
) -> SupervisorManager[SupervisorRef]:
    return SupervisorManager(supervisor(children, **_make_root_options(options)), SupervisorRef)


def open_supervisor(
    children: Iterable[ChildLike] = (), **options: Unpack[SupervisorOptions]
) -> AbstractAsyncContextManager[SupervisorRef]:
    """Start the children in order, and supervise them while an `async with` block is open.

    Leaving the block waits for the tasks from `start_soon` and `start`, then stops the other
    children in reverse order. If the body raises or is cancelled, it stops them all in reverse
    order without waiting, and the body's exception propagates unchanged. An automatic shutdown
    cancels the body and exits the block without an error.

    Raises:
        StartFailed: A child did not start. Those before it have been stopped.
        MaxRestartsExceeded: The supervisor exceeded its restart limit. The body is cancelled first.
        ProcessExited: Something outside the block killed the supervisor.
    """
    return make_supervisor_manager(children, options)


def open_dynamic_supervisor(
    children: Iterable[ChildLike] = (),
    **options: Unpack[DynamicSupervisorOptions],
) -> AbstractAsyncContextManager[DynamicSupervisorRef]:
    """Like `open_supervisor`, for a `DynamicSupervisor`."""
    return SupervisorManager(
        dynamic_supervisor(children, **_make_root_options(options)), DynamicSupervisorRef
    )
