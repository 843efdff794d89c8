"""The cancel scopes through which a process's code takes part in its own stop."""

from __future__ import annotations

from types import TracebackType

import trio
from trio.lowlevel import enable_ki_protection

from .context_managers import get_task_owner
from .process import current_process, require_process
from .reasons import UNSET
from .states import Cancellable

_DEFAULT_CLEANUP_SECONDS = 5


class _RegisteredScope:
    """A cancel scope that is registered with its process while it is open."""

    def _open(
        self, scope: trio.CancelScope, registered_in: dict[Cancellable, None]
    ) -> trio.CancelScope:
        self._scope, self._registered_in = scope, registered_in
        registered_in[scope] = None
        return scope.__enter__()

    @enable_ki_protection
    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        del self._registered_in[self._scope]
        return self._scope.__exit__(error_type, error, traceback)


class cleanup_scope(_RegisteredScope):
    """A shield for the awaits in a `finally`, which a kill still cancels.

    It is cancelled when the process is killed, when its shutdown deadline passes, or at the
    latest after its `shutdown` time, which also bounds the cleanup after a crash. Outside a
    process the limit is 5 seconds. `with` returns the `trio.CancelScope`.
    """

    @enable_ki_protection
    def __enter__(self) -> trio.CancelScope:
        process = current_process()
        seconds = _DEFAULT_CLEANUP_SECONDS if process is None else process.shutdown_timeout
        scope = trio.CancelScope(relative_deadline=seconds, shield=True)
        return self._open(scope, {} if process is None else process.add_cleanup(scope))


class move_on_at_stop(_RegisteredScope):
    """A scope that is cancelled when the current process is asked to stop, or has been already.

    Put it around a wait for work, and leave the work itself outside. Entering it makes a process
    graceful, unless its spec says `graceful=False`. `with` returns the `trio.CancelScope`.
    """

    @enable_ki_protection
    def __enter__(self) -> trio.CancelScope:
        process = require_process("move_on_at_stop or stop_requested")
        process = get_task_owner(process) or process
        if process.graceful is None:
            process.graceful = True
        scope = trio.CancelScope()
        if process.stop_reason is not UNSET:
            scope.cancel()
        return self._open(scope, process.get_stop_state().stop_scopes)


@enable_ki_protection
async def stop_requested() -> None:
    """Wait until the current process is asked to stop. It then has its `shutdown` time to exit.

    Any number of its tasks may wait. Like `move_on_at_stop`, this makes the process graceful.
    """
    with move_on_at_stop():
        await trio.sleep_forever()
