"""Trees that last as long as the program: `run`, and the lifespan of an ASGI application."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import TypeAlias, Unpack

from .._application import Tree, build_root_spec, log_failure, run_application, validate_root
from .._process.endpoint import ExitCallback
from .._supervisor.context_managers import SupervisorManager
from .._supervisor.options import SupervisorOptions
from .._supervisor.refs import SupervisorRef
from ._context_managers import HostedTree
from ._host import open_host, run_trio

_Managers: TypeAlias = Iterable[AbstractAsyncContextManager[object]]


def run(
    tree: Tree,
    /,
    *,
    within: _Managers = (),
    signals: Iterable[int] | None = None,
    loop_factory: Callable[[], asyncio.AbstractEventLoop] | None = None,
    **options: Unpack[SupervisorOptions],
) -> None:
    """`trio_otp.run` on a new asyncio loop, with the same arguments, signals and exit statuses.

    `loop_factory` creates the loop, as for `asyncio.Runner`: pass `uvloop.new_event_loop` for
    uvloop.
    """

    def run_on_asyncio(function: Callable[..., Awaitable[object]], *args: object) -> None:
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(run_trio(function, *args))

    run_application(run_on_asyncio, tree, within, signals, options)


def lifespan(
    tree: Tree,
    /,
    *,
    within: _Managers | Callable[[], _Managers] = (),
    **options: Unpack[SupervisorOptions],
) -> Callable[[object], AbstractAsyncContextManager[None]]:
    """Return a `lifespan=` for FastAPI, Starlette or Litestar that runs a tree.

    The tree starts before the first request, and stops in order after the last one. If it stops
    by itself, the web server gets SIGTERM and finishes its requests. If the tree has failed, the
    program then exits with status 1. A web server that does not handle SIGTERM on this thread,
    such as `TestClient`, keeps running, and the error is raised at the end of the lifespan.

    Args:
        tree: As for `trio_otp.run`.
        within: As for `trio_otp.run`. A context manager can be entered only once, so pass a
            function that returns them if the application starts repeatedly, as in tests.
        options: As for `trio_otp.run`.
    """
    validate_root(tree, options)
    reusable_tree = list(tree) if isinstance(tree, Iterator) else tree

    @contextlib.asynccontextmanager
    async def run_lifespan(app: object) -> AsyncIterator[None]:
        is_serving = True
        has_stopped_server = False

        def stop_server(pid: object = None) -> None:
            nonlocal has_stopped_server
            if is_serving and not has_stopped_server and _is_sigterm_handled():
                has_stopped_server = True
                signal.raise_signal(signal.SIGTERM)  # ASGI has no message that stops a server.

        async with open_host("aio.lifespan", "use trio_otp.open_supervisor") as host:
            manager = SupervisorManager(build_root_spec(reusable_tree, options), SupervisorRef)
            managers = within() if callable(within) else within
            hosted_tree = HostedTree(host, manager, managers, stop_server)
            root = await hosted_tree.wait_for_start()
            root._endpoint.add_exit_listener(ExitCallback(stop_server))
            try:
                yield
            finally:
                is_serving = False
                try:
                    await hosted_tree.cancel_and_wait()
                except (Exception, SystemExit) as error:
                    if not has_stopped_server:
                        raise
                    failure: BaseException | None = error
                else:
                    failure = None
        if failure is not None:
            if not isinstance(failure, SystemExit):
                log_failure(failure)
                failure = SystemExit(1)
            # uvicorn catches every exception of a lifespan, and would exit as after any SIGTERM.
            host.raise_in_loop(failure)
            with contextlib.suppress(asyncio.CancelledError):
                await host.loop.create_future()  # Until the exit of the loop cancels its tasks.

    return run_lifespan


def _is_sigterm_handled() -> bool:
    is_main_thread = threading.current_thread() is threading.main_thread()
    return is_main_thread and callable(signal.getsignal(signal.SIGTERM))
