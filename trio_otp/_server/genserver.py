"""The class that users subclass to write a server."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypeVar, TypeVarTuple, Unpack

from .._process.addresses import Address, make_route
from .._process.calls import Caller
from .._process.options import ChildOptions
from .._process.process import process_var
from .._process.reasons import Ignore
from .._process.spec import Behaviour
from .._util.formatting import format_type_name
from .._util.signatures import check_target
from .actions import Reply, Step
from .class_info import ServerClassInfo
from .loop import LoopProcess
from .process import GenServerProcess, current_server
from .ref import Ref

T = TypeVar("T")
Args = TypeVarTuple("Args")
MaybeAsync: TypeAlias = T | Awaitable[T]


class GenServer(Behaviour):
    """A process that handles one message at a time. The instance is its state.

    Every start and restart builds a new instance from the spec's arguments. Each callback is
    optional, and may be `def` or `async def`. Class keywords set the defaults of the child spec:
    `class Cache(GenServer, restart="transient", shutdown=10)`.

    A class attribute `version`, if there is one, is passed to the next version's `code_change`.

    Attributes:
        trap_exit: Whether exit signals reach `handle_info` as `Exited` messages.
        graceful: Whether its supervisor asks it to stop, so that it handles the messages that
            it has accepted, rather than cancels it. `None` means true, except during `init` for a
            server that has neither `terminate` nor `lifespan`.
    """

    __slots__ = ()

    trap_exit: bool = False
    graceful: bool | None = None

    __otp__: ClassVar[ServerClassInfo]
    _otp_process = GenServerProcess

    def __init_subclass__(cls, **options: Unpack[ChildOptions]) -> None:
        super().__init_subclass__(**options)
        cls.__otp__ = ServerClassInfo(cls, GenServer)

    @classmethod
    def ref(cls, address: Address) -> Ref[Self]:
        """A typed ref to the server at `address`, which need not be running yet."""
        return Ref(make_route(address), cls)

    def start_soon(self, function: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Run a helper task, such as a socket reader or a slow reply, concurrently with the loop.

        If it raises, the server crashes. It is cancelled after `terminate`, and has ended before
        the lifespan does.
        """
        check_target(function, args, {})
        server = current_server("start_soon")
        if server.state is not self and server.state is not None:
            raise RuntimeError("start_soon must be called from this server's own callbacks")
        server.start_helper(function, args)

    def lifespan(self) -> AbstractAsyncContextManager[object]:
        """An async context manager around `init`, the loop and `terminate`.

        Write it with `@contextlib.asynccontextmanager`, and hold sockets and nurseries in it. It
        sees the exception of a crash, and gets the server's `shutdown` time to exit.
        """
        return contextlib.nullcontext()

    def init(self) -> MaybeAsync[Step | Ignore]:
        """Initialize the server. The starter waits for it, so move slow work to `Continue`.

        `Stop`, an exception or `IGNORE` ends the server without `terminate`.
        """
        return None

    def handle_call(self, request: Any, caller: Caller, /) -> MaybeAsync[Reply[Any]]:
        """Handle a request from `call`, and return a `Reply` or a `NoReply`."""
        raise NotImplementedError(f"{format_type_name(self)} got a call but has no handle_call")

    def handle_cast(self, request: Any, /) -> MaybeAsync[Step]:
        """Handle a request from `cast`."""
        raise NotImplementedError(f"{format_type_name(self)} got a cast but has no handle_cast")

    def handle_info(self, message: Any, /) -> MaybeAsync[Step]:
        """Handle any other message. By default it is reported as dropped."""
        if isinstance(server := process_var.get(), LoopProcess):
            server.report_unhandled(message, "it has no handle_info")
        return None

    def handle_continue(self, value: Any, /) -> MaybeAsync[Step]:
        """Do the work that a `Continue` step asked for."""
        raise NotImplementedError(
            f"{format_type_name(self)} returned Continue but has no handle_continue"
        )

    def terminate(self, reason: object, /) -> MaybeAsync[object]:
        """Clean up after a `Stop`, a crash, a call to `stop` or a graceful shutdown.

        It does not run after a kill, a fatal exit signal or a failed `init`. An exception from it
        becomes the exit reason.
        """
        return None

    def code_change(self, old_version: Any, extra: Any, /) -> MaybeAsync[None]:
        """Convert the state during a hot code change. Raise to reject the change.

        In an upgrade the new class's method gets the old class's `version`. In a downgrade the
        outgoing class's method gets `Downgrade(version)`.
        """
        return None

    def format_status(self, reason: Literal["normal", "terminate"], /) -> Any:
        """Return the state to show in `sys.get_status`, or in a crash report for `"terminate"`.

        By default `get_status` shows the fields, and a crash report only their types.
        """
        return NotImplemented
