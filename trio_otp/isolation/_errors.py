"""The exceptions that describe what happened in another interpreter."""

from __future__ import annotations

import signal

from .._process.errors import OtpError


class OSProcessExited(OtpError):
    """The exit reason of an isolated child whose interpreter ended without reporting one.

    Attributes:
        returncode: Its exit status, or the negated number of the signal that ended it.
        stack: What `faulthandler` wrote after a fatal signal such as SIGSEGV. It may be empty.
    """

    begun = True

    def __init__(self, os_pid: int, returncode: int, stack: str = "") -> None:
        super().__init__(f"OS process {os_pid} {_describe_returncode(returncode)}")
        self.returncode = returncode
        self.stack = stack


def _describe_returncode(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:  # Real-time signals have no names.
        return f"was killed by signal {-returncode}"


class RemoteTraceback(Exception):
    """The `__cause__` of a copied exception. Frames cannot be pickled, so it holds their text."""
