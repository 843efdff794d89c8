"""The trio half of an `open_supervisor` block whose body runs on asyncio or on another thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager

import trio

from ._process.reasons import unwrap_exception_group
from ._process.runtime import current_runtime
from ._supervisor.context_managers import SupervisorManager
from ._supervisor.refs import SupervisorRef


class EmbeddedTree:
    """Holds a supervisor's block open in a trio task, in which `_run_body` represents the body.

    The callbacks and the methods run on the thread of the tree.

    Args:
        manager: The supervisor's block.
        within: The context managers to enter around that block.
        on_started: Called in the block's context once the children have started.
        on_interrupted: Called when the block cancels its body, which must then `request_exit`.
    """

    def __init__(
        self,
        manager: SupervisorManager[SupervisorRef],
        within: Iterable[AbstractAsyncContextManager[object]],
        on_started: Callable[[SupervisorRef], None],
        on_interrupted: Callable[[], None],
    ) -> None:
        self._manager = manager
        self._within = list(within)
        self._on_started = on_started
        self._on_interrupted = on_interrupted
        self._exit_requested = trio.Event()
        self._body_error: BaseException | None = None
        self._has_entered_within = False
        # Two scopes, because the `within` context managers must work until the tree has stopped.
        self._outer_scope = trio.CancelScope()
        self._tree_scope = trio.CancelScope()

    async def run(self) -> None:
        """Run the block, and raise what it raises."""
        try:
            with self._outer_scope:
                await self._run_blocks()
        except BaseExceptionGroup as group:
            # A nursery in a `within` context manager wraps the error in a group.
            error = unwrap_exception_group(group)
        else:
            return
        body_error = self._body_error
        raise body_error if body_error and error is unwrap_exception_group(body_error) else error

    async def _run_blocks(self) -> None:
        runtime = current_runtime()
        async with contextlib.AsyncExitStack() as stack:
            if self._within:
                runtime.is_application_starting = True
                stack.callback(setattr, runtime, "is_application_starting", False)
            for manager in self._within:
                await stack.enter_async_context(manager)
            self._has_entered_within = True
            with self._tree_scope:
                async with self._manager as supervisor:
                    if self._within:
                        runtime.is_application_starting = False
                    await self._run_body(supervisor)

    async def _run_body(self, supervisor: SupervisorRef) -> None:
        self._on_started(supervisor)
        try:
            await self._exit_requested.wait()
        except trio.Cancelled:
            if not self._exit_requested.is_set():
                self._on_interrupted()
            with trio.CancelScope(shield=True):
                await self._exit_requested.wait()
            if self._body_error is None:
                raise
        if self._body_error is not None:
            raise self._body_error

    def request_exit(self, body_error: BaseException | None = None) -> None:
        """Leave the block as a body does that returns, or that raises `body_error`."""
        self._body_error = body_error
        self._exit_requested.set()

    def cancel(self) -> None:
        """Stop the tree in order without waiting for its tasks, also during its start."""
        self._exit_requested.set()
        (self._tree_scope if self._has_entered_within else self._outer_scope).cancel()

    def kill(self) -> None:
        self._exit_requested.set()
        self._outer_scope.cancel()
        if self._manager.root is not None:
            self._manager.cancel()
