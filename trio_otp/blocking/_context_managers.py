"""`with blocking.open_supervisor()`: a supervisor's block whose body is a plain thread."""

from __future__ import annotations

import contextlib
import contextvars
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import Final, Unpack

import outcome
import trio

from .._embedded import EmbeddedTree
from .._supervisor.context_managers import SupervisorManager, make_supervisor_manager
from .._supervisor.options import ChildLike, SupervisorOptions
from .._supervisor.refs import SupervisorRef
from ._portal import Portal

# The crash that ends a tree often fails a call in the body too. The body gets this long to exit by
# itself, since a signal that arrived during its exit would replace the tree's error.
_INTERRUPT_DELAY_SECONDS: Final = 0.1


class _TreeThread:
    """Runs an `EmbeddedTree` in a `trio.run` of its own."""

    def __init__(
        self,
        manager: SupervisorManager[SupervisorRef],
        within: list[AbstractAsyncContextManager[object]],
    ) -> None:
        self._manager = manager
        self._tree = EmbeddedTree(manager, within, self._on_started, self._on_interrupted)
        self._is_body_on_main_thread = threading.current_thread() is threading.main_thread()
        self._token: trio.lowlevel.TrioToken | None = None
        self._has_token = threading.Event()
        self._is_start_over = threading.Event()
        self._is_finished = threading.Event()
        self._portal: Portal | None = None
        self._result: outcome.Outcome[None] = outcome.Value(None)
        self._is_exiting = False
        self.has_interrupted_body = False
        # A daemon, because the interpreter joins other threads before it calls `atexit` functions,
        # and one of those may be what exits the block.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._run], name="trio_otp", daemon=True
        )

    def _run(self) -> None:
        try:
            trio.run(self._run_tree)
        except BaseException as error:
            self._result = outcome.Error(error)
        for event in (self._has_token, self._is_start_over, self._is_finished):
            event.set()

    async def _run_tree(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._has_token.set()
        async with trio.open_nursery() as self._nursery:
            self._result = await outcome.acapture(self._tree.run)
            self._nursery.cancel_scope.cancel()

    def _on_started(self, supervisor: SupervisorRef) -> None:
        self._portal = Portal(supervisor, self._manager.group, self._nursery)
        self._is_start_over.set()

    def _on_interrupted(self) -> None:
        if self._is_body_on_main_thread:
            self._nursery.start_soon(self._interrupt_body)

    async def _interrupt_body(self) -> None:
        await trio.sleep(_INTERRUPT_DELAY_SECONDS)
        # A shell starts a background job with SIGINT ignored.
        numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if callable(signal.getsignal(n))]
        if numbers and not self._is_exiting:
            self.has_interrupted_body = True
            if sys.platform == "win32":
                signal.raise_signal(numbers[0])
            else:  # Only a signal to that thread ends its blocking system call.
                signal.pthread_kill(threading.main_thread().ident or 0, numbers[0])

    def start(self) -> Portal:
        self._thread.start()
        try:
            self._is_start_over.wait()
        except BaseException:
            self.stop(self._tree.cancel, is_interrupted=True)
            raise
        if self._portal is None:
            self._thread.join()
            self._result.unwrap()
            raise RuntimeError("the tree stopped before its start had completed")
        return self._portal

    def exit_block(self, body_error: BaseException | None) -> None:
        self._is_exiting = True
        is_interrupted = isinstance(body_error, KeyboardInterrupt)
        if is_interrupted and self.has_interrupted_body:
            body_error = None
        self.stop(partial(self._tree.request_exit, body_error), is_interrupted)

    def stop(self, request: Callable[[], None], is_interrupted: bool) -> None:
        """Run `request` and join the thread. Ctrl-C cancels the tree, and a second one kills it."""
        interrupt = None
        while True:
            try:
                self._has_token.wait()
                if self._token is not None:
                    with contextlib.suppress(trio.RunFinishedError):
                        self._token.run_sync_soon(request)
                # Before Python 3.13, a `join` that is interrupted marks the thread as stopped.
                self._is_finished.wait()
                break
            except KeyboardInterrupt as error:
                request = self._tree.kill if is_interrupted else self._tree.cancel
                interrupt, is_interrupted = error, True
        self._thread.join()
        self._result.unwrap()
        if interrupt is not None:
            raise interrupt


def open_supervisor(
    children: Iterable[ChildLike] = (),
    *,
    within: Iterable[AbstractAsyncContextManager[object]] = (),
    **options: Unpack[SupervisorOptions],
) -> AbstractContextManager[Portal]:
    """`trio_otp.open_supervisor` as a `with` block, with the same options, exit and errors.

    The tree runs on a new thread, which has ended when the block exits. Ctrl-C stops the tree in
    order, and a second one kills it. If the tree ends first, a body on the main thread is
    interrupted as by Ctrl-C, and the block raises the tree's error instead.

    Args:
        children: The children to start, in order.
        within: trio context managers to enter before the tree starts and to exit after it has
            stopped, such as `open_observer()` and `open_node(...)`.
        options: Options of the supervisor.
    """
    return _open_block(make_supervisor_manager(children, options), list(within))


@contextlib.contextmanager
def _open_block(
    manager: SupervisorManager[SupervisorRef], within: list[AbstractAsyncContextManager[object]]
) -> Iterator[Portal]:
    thread = _TreeThread(manager, within)
    portal = thread.start()
    body_error = None
    try:
        yield portal
    except BaseException as error:
        body_error = error
    thread.exit_block(body_error)
