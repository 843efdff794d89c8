"""Running a server or a supervisor that has no supervisor above it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar, TypeVarTuple, Unpack, overload

from .._process.context_managers import RootProcessManager
from .._process.options import PROCESS_VALIDATORS, ProcessOptions
from .._process.spawn import start_process
from .._process.spec import Behaviour, ChildSpec, build_spec
from .ref import Ref

B = TypeVar("B", bound=Behaviour)
T = TypeVar("T")
Args = TypeVarTuple("Args")


@overload
async def start(target: ChildSpec[T], /, **options: Unpack[ProcessOptions]) -> Ref[T]: ...
@overload
async def start(
    target: Callable[[*Args], B], /, *args: *Args, **options: Unpack[ProcessOptions]
) -> Ref[B]: ...
async def start(target: object, /, *args: object, **options: object) -> Ref[object]:
    """Start a server or a supervisor with no link, and wait until its `init` has returned.

    It is not restarted. It outlives the task that started it, but is stopped with the nearest
    enclosing supervisor or block. If `init` returns `IGNORE`, the ref's `pid` is `None`.
    Cancelling the start stops the process.

    Raises:
        StartFailed: `init` raised, stopped or exceeded `start_timeout`.
        AlreadyStarted: The name is in use.
    """
    spec = build_spec(target, args, options, PROCESS_VALIDATORS)
    return Ref(await start_process(spec, "start", linked=False), spec.target)


@overload
async def start_link(target: ChildSpec[T], /, **options: Unpack[ProcessOptions]) -> Ref[T]: ...
@overload
async def start_link(
    target: Callable[[*Args], B], /, *args: *Args, **options: Unpack[ProcessOptions]
) -> Ref[B]: ...
async def start_link(target: object, /, *args: object, **options: object) -> Ref[object]:
    """Like `start`, and link it to the current process, which becomes its parent.

    A server that traps exits terminates when its parent exits, whatever the reason. A failed
    start raises, and sends no signal.
    """
    spec = build_spec(target, args, options, PROCESS_VALIDATORS)
    return Ref(await start_process(spec, "start_link", linked=True), spec.target)


class _ServerManager(RootProcessManager[Ref[object]]):
    async def _start_root(self) -> Ref[object]:
        return Ref(await self._start_root_process(), self._spec.target)


@overload
def open_server(
    target: ChildSpec[T], /, **options: Unpack[ProcessOptions]
) -> AbstractAsyncContextManager[Ref[T]]: ...
@overload
def open_server(
    target: Callable[[*Args], B], /, *args: *Args, **options: Unpack[ProcessOptions]
) -> AbstractAsyncContextManager[Ref[B]]: ...
def open_server(
    target: object, /, *args: object, **options: object
) -> AbstractAsyncContextManager[Ref[object]]:
    """Run one server while an `async with` block is open, and then shut it down.

    Raises:
        StartFailed: It did not start.
        ProcessExited: It crashed. The body is cancelled first.
    """
    return _ServerManager(build_spec(target, args, options, PROCESS_VALIDATORS))
