"""The exceptions that the package raises."""

from __future__ import annotations

from typing import Literal

import trio

from .._util.formatting import safe_repr
from .endpoint import Pid


class OtpError(Exception):
    """The base of every failure of a process, a call or a supervisor.

    Attributes:
        begun: Whether the request that failed may have had an effect. If not, a retry is safe.
    """

    begun = False

    def __reduce__(self) -> tuple[object, ...]:
        # The default would pass the formatted message to `__init__`.
        return _rebuild_error, (type(self), self.args), self.__dict__


def _rebuild_error(cls: type[OtpError], args: tuple[object, ...]) -> OtpError:
    return cls.__new__(cls, *args)


class _ExitReasonError(OtpError):
    def __init__(self, summary: str, reason: object) -> None:
        super().__init__(f"{summary}: {safe_repr(reason)}")
        self.reason = reason
        if isinstance(reason, BaseException):
            self.__cause__ = reason


class ProcessExited(_ExitReasonError):
    """A process exited while a call or a block depended on it.

    Attributes:
        pid: The process that exited.
        reason: Its exit reason.
        begun: For a call, whether the server may have begun to handle it. If it is false the
            request had no effect, and a retry is safe.
    """

    def __init__(self, pid: Pid | None, reason: object, *, begun: bool | None = None) -> None:
        when = {None: "", True: " during the call", False: " before it began the call"}[begun]
        super().__init__(f"{pid or 'the process'} exited{when}", reason)
        self.pid = pid
        self.begun = begun is not False


class NoProcess(OtpError):
    """No process is running at an address. The request had no effect."""


class CallTimeout(OtpError, trio.TooSlowError):
    """A call got no reply within its `timeout`. The request may still run."""

    begun = True


class HandlerTimeout(OtpError, trio.TooSlowError):
    """The exit reason of a server whose callback ran for longer than `handler_timeout`.

    Attributes:
        stack: Where the callback was blocked.
    """

    begun = True

    def __init__(self, message: str, stack: str = "") -> None:
        super().__init__(message)
        self.stack = stack


class Deadlock(OtpError):
    """A call could never complete, because its server is waiting for the caller."""


class MailboxFull(OtpError):
    """A mailbox holds `mailbox_size` messages already."""


class BadReturn(OtpError, TypeError):
    """The exit reason of a server whose callback returned an invalid value."""


class AlreadyStarted(OtpError):
    """A name or a child id is in use.

    Attributes:
        name: The name or id.
        pid: Its holder, or `None` while the holder is being restarted.
    """

    def __init__(self, name: object, pid: Pid | None) -> None:
        holder = pid or "a child that is being restarted"
        super().__init__(f"{safe_repr(name)} is already in use by {holder}")
        self.name = name
        self.pid = pid


class StartFailed(_ExitReasonError):
    """A process exited before it had started.

    Attributes:
        id: Its child id.
        reason: Its exit reason. For a supervisor that is the `StartFailed` of the child that
            failed, and after `start_timeout` it is a `trio.TooSlowError`.
    """

    def __init__(self, path: str, id: object, reason: object) -> None:
        super().__init__(f"{path} failed to start", reason)
        self.id = id
        self.begun = True
        if isinstance(reason, StartFailed):
            self.args = reason.args  # The path in it names the supervisors that failed too.


class MaxRestartsExceeded(_ExitReasonError):
    """The supervisor at the root of a tree exceeded its restart limit.

    Attributes:
        reason: The exit reason of the last crash.
    """


ChildProblem = Literal["not_found", "running", "restarting", "already_present", "max_children"]


class ChildError(OtpError):
    """A supervisor rejected a request to add, restart, delete or stop a child.

    Attributes:
        problem: `"not_found"`, `"running"`, `"restarting"`, `"already_present"` or
            `"max_children"`.
    """

    def __init__(self, message: str, problem: ChildProblem) -> None:
        super().__init__(message)
        self.problem = problem
