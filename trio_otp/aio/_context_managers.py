"""`async with aio.open_supervisor()`: a supervisor's block whose body is an asyncio task."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Unpack

from .._embedded import EmbeddedTree
from .._process.group import group_var
from .._supervisor.context_managers import SupervisorManager, make_supervisor_manager
from .._supervisor.options import ChildLike, SupervisorOptions
from .._supervisor.refs import SupervisorRef
from ._host import AsyncioHost, open_host, wait_uninterrupted


class HostedTree:
    """Starts and stops an `EmbeddedTree` from an asyncio task."""

    def __init__(
        self,
        host: AsyncioHost,
        manager: SupervisorManager[SupervisorRef],
        within: Iterable[AbstractAsyncContextManager[object]],
        on_interrupted: Callable[[], None],
    ) -> None:
        self._manager = manager
        self._started: asyncio.Future[SupervisorRef] = host.loop.create_future()
        self._tree = EmbeddedTree(manager, within, self._started.set_result, on_interrupted)
        self._finished = host.start_task(self._tree.run)
        self._outer_group = group_var.get()

    async def wait_for_start(self) -> SupervisorRef:
        futures: list[asyncio.Future[object]] = [self._started, self._finished]  # type: ignore[list-item]
        try:
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.cancel_and_wait()
            raise
        if not self._started.done():
            self._finished.result().unwrap()
            raise RuntimeError("the tree stopped before its start had completed")
        group_var.set(self._manager.group)  # The owner of what the body starts with `otp.spawn`.
        return self._started.result()

    async def exit_and_wait(self, body_error: BaseException | None) -> None:
        self._tree.request_exit(body_error)
        await self._wait_for_exit()

    async def cancel_and_wait(self) -> None:
        self._tree.cancel()
        await self._wait_for_exit()

    async def _wait_for_exit(self) -> None:
        cancellation = await wait_uninterrupted(self._finished, self._tree.cancel)
        group_var.set(self._outer_group)
        self._finished.result().unwrap()
        if cancellation is not None:
            raise cancellation


def open_supervisor(
    children: Iterable[ChildLike] = (),
    *,
    within: Iterable[AbstractAsyncContextManager[object]] = (),
    **options: Unpack[SupervisorOptions],
) -> AbstractAsyncContextManager[SupervisorRef]:
    """`trio_otp.open_supervisor` for an asyncio task, with the same options, exit and errors.

    While the block is open, every task on the loop can use refs and addresses.

    Args:
        children: The children to start, in order.
        within: trio context managers to enter before the tree starts and to exit after it has
            stopped, such as `open_observer()` and `open_node(...)`.
        options: Options of the supervisor.
    """
    return _open_block(make_supervisor_manager(children, options), list(within))


@contextlib.asynccontextmanager
async def _open_block(
    manager: SupervisorManager[SupervisorRef], within: list[AbstractAsyncContextManager[object]]
) -> AsyncIterator[SupervisorRef]:
    async with open_host("aio.open_supervisor", "use trio_otp.open_supervisor") as host:
        task = asyncio.current_task()
        assert task is not None
        outer_cancel_count = task.cancelling()
        is_in_body = is_interrupted = has_cancelled_body = False

        def cancel_body() -> None:
            nonlocal is_interrupted, has_cancelled_body
            is_interrupted = True
            if is_in_body:
                has_cancelled_body = task.cancel()

        tree = HostedTree(host, manager, within, cancel_body)
        supervisor = await tree.wait_for_start()
        is_in_body = True
        if is_interrupted:  # The tree ended between its start and this step.
            cancel_body()
        body_error = None
        try:
            yield supervisor
        except BaseException as error:
            body_error = error
        is_in_body = False
        is_cancelled = isinstance(body_error, asyncio.CancelledError)
        if has_cancelled_body:
            if not is_cancelled:  # The request may be pending, and must not reach later code.
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(0)
            if task.uncancel() <= outer_cancel_count and is_cancelled:
                body_error, is_cancelled = None, False
        if is_cancelled:
            assert body_error is not None
            await tree.cancel_and_wait()
            raise body_error
        await tree.exit_and_wait(body_error)
