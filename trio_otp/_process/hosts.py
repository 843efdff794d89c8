"""The core's interface to an asyncio loop that hosts trio as a guest. `trio_otp.aio` implements it.

An asyncio task on the host's thread can use every synchronous operation as it is. Only waiting
differs, so each function that waits passes its work to the host.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from threading import get_ident
from typing import Any, Final, Protocol, TypeVar

T = TypeVar("T")

_THREAD_ADVICE: Final = (
    "From another thread, use the portal of trio_otp.blocking.open_supervisor, or else "
    "trio.from_thread or asyncio.run_coroutine_threadsafe, to run it on the thread of the tree"
)
# The errors that trio and asyncio raise when a trio task uses an asyncio library.
_ASYNCIO_MISUSE_MESSAGES: Final = (
    "trio.run received unrecognized yield message",
    "no running event loop",
    "Timeout should be used inside a task",
)
_RUN_ASYNCIO_ADVICE: Final = (
    "asyncio code cannot run in a trio task: use `await trio_otp.aio.run_asyncio(function, *args)`"
    " in a tree that trio_otp.aio hosts"
)
_RUN_TRIO_ADVICE: Final = (
    "trio code cannot run in an asyncio task: use `await trio_otp.aio.run_trio(function, *args)`"
)


class Host(Protocol):
    is_running_trio: bool  # Otherwise the code on this thread is asyncio's.

    # `Any` stands for `Caller` and the types of its arguments, which are in higher layers.

    def create_caller(self, pid: Any, holder: Any, wait_for_restart: bool, /) -> Any:
        """Return a `Caller` for a request from the current asyncio task."""

    def wait_for_reply(self, caller: Any, /) -> Awaitable[None]:
        """Wait until `caller`, which is from `create_caller`, has a reply or an error."""

    def is_awaited_by(self, trio_task: object, /) -> bool:
        """Whether `trio_task` is blocked until the current asyncio task ends."""

    def checkpoint(self) -> Awaitable[None]:
        """Let the other tasks of both event loops run."""

    def run_trio(self, function: Callable[..., Awaitable[T]], /, *args: object) -> Awaitable[T]:
        """Run `function` in a trio task, and wait for it in the current asyncio task."""


hosts: Final[dict[int, Host]] = {}  # By thread identifier. Empty in a trio program.


def require_host() -> Host:
    """Return the host of this thread, for a caller that is not a trio task."""
    host = hosts.get(get_ident())
    if host is None:
        raise make_wrong_thread_error() from None
    return host


def make_wrong_thread_error() -> RuntimeError:
    return RuntimeError(
        "this operation works only on the thread that runs the tree: inside trio.run, or on an "
        "asyncio loop while trio_otp.aio.open_supervisor or aio.lifespan is open. " + _THREAD_ADVICE
    )


def make_trio_only_error(operation: str) -> RuntimeError:
    return RuntimeError(
        f"{operation} works only in a trio task. From asyncio, use trio_otp.aio.open_supervisor, "
        "or put the code in a function for `await aio.run_trio(function)`. From a plain thread, "
        "use trio_otp.blocking.open_supervisor and its portal"
    )


def explain_asyncio_misuse(error: BaseException) -> None:
    """Name `run_asyncio` in the message of an `error` that asyncio code caused in a trio task."""
    _add_advice(error, _ASYNCIO_MISUSE_MESSAGES, _RUN_ASYNCIO_ADVICE)


def explain_trio_misuse(error: BaseException) -> None:
    """Name `run_trio` in the message of an `error` that trio code caused in an asyncio task."""
    _add_advice(error, ("must be called from async context",), _RUN_TRIO_ADVICE)


def _add_advice(error: BaseException, message_prefixes: tuple[str, ...], advice: str) -> None:
    if type(error) in (TypeError, RuntimeError) and len(error.args) == 1:
        (message,) = error.args
        if type(message) is str and message.startswith(message_prefixes):
            error.args = (f"{advice} ({message})",)
