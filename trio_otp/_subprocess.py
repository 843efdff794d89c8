"""Starts an OS process in a process group that cannot outlive this interpreter.

On Linux the kernel enforces this, so it also holds after SIGKILL or `os._exit`. The interpreter
keeps both ends of an otherwise unused pipe. Each end has `O_ASYNC` set, the child's process group
as its owner (`F_SETOWN`) and SIGKILL as its signal (`F_SETSIG`). When the interpreter exits, the
kernel closes one end, and the I/O event on the other end kills the group.

`PR_SET_PDEATHSIG` is not used. It reaches the direct child only and is cleared when the child
changes its user ID. It also fires when the spawning thread exits, and trio can create a
`trio.Process` only from a worker thread, which exits after 10 idle seconds.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias

import trio

Command: TypeAlias = Sequence[str | os.PathLike[str]]
_PreexecFunction: TypeAlias = Callable[[], object] | None

# There is no notification for the exit of a process group, so it is polled.
_POLL_INTERVAL_SECONDS = 0.02

_kill_pipes: set[tuple[int, int]] = set()
# trio copies the context to the worker thread that forks, so the fork hook can read this.
_pipe_being_armed: ContextVar[tuple[int, int] | None] = ContextVar("trio_otp.pipe", default=None)


@contextlib.asynccontextmanager
async def open_subprocess(command: Command, **options: Any) -> AsyncIterator[trio.Process]:
    """Start `command` in a new session. On exit, kill its process group and reap it.

    The new session also keeps a terminal's Ctrl-C from reaching the program directly.

    Args:
        command: The program and its arguments.
        options: Passed to `trio.lowlevel.open_process`.

    Raises:
        NotImplementedError: The platform has no process groups. Nothing was started.
    """
    if not hasattr(os, "killpg"):
        raise NotImplementedError(
            f"cannot start {command[0]!r}: a supervised subprocess requires POSIX process groups, "
            f"which sys.platform={sys.platform!r} does not have"
        )
    with _open_kill_pipe(options.pop("preexec_fn", None)) as preexec_fn:
        try:
            process = await trio.lowlevel.open_process(
                command, start_new_session=True, preexec_fn=preexec_fn, **options
            )
        finally:
            _pipe_being_armed.set(None)
        try:
            yield process
        finally:
            signal_group(process, signal.SIGKILL)
            with trio.CancelScope(shield=True):
                await process.wait()
                while _reap_group(process.pid):  # noqa: ASYNC110
                    await trio.sleep(_POLL_INTERVAL_SECONDS)
                for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                    await pipe.aclose()


def signal_group(process: trio.Process, signal_number: int) -> bool:
    """Signal the group that `process` leads. Return whether any member received the signal."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal_number)
        return True
    return False


async def wait_for_group(process: trio.Process) -> None:
    """Wait until `process` and every other member of its group have exited."""
    await process.wait()
    while True:
        _reap_group(process.pid)
        if not signal_group(process, 0) or _has_only_zombies(process.pid):
            return
        await trio.sleep(_POLL_INTERVAL_SECONDS)


def _reap_group(group_id: int) -> bool:
    """Reap this interpreter's exited children in a group. Return whether others still run.

    Orphaned members become its children when it is PID 1 or a subreaper. The leader must have been
    reaped already, or `trio.Process` would lose its exit status.
    """
    try:
        while os.waitpid(-group_id, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _has_only_zombies(group_id: int) -> bool:
    """Whether /proc lists members of the group, and all of them have exited.

    A zombie accepts signals until its parent reaps it, which some containers' PID 1 never does.
    """
    has_zombie = False
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(directory.name)) == group_id:
                fields = (directory / "stat").read_bytes().rpartition(b")")[2].split()
                # The state is that of the main thread, which may exit before the other threads.
                state, thread_count = fields[0], int(fields[17])
                if state != b"Z" or thread_count > 1:
                    return False
                has_zombie = True
    return has_zombie


if sys.platform == "linux":
    import fcntl

    @contextlib.contextmanager
    def _open_kill_pipe(preexec_fn: _PreexecFunction) -> Iterator[_PreexecFunction]:
        """Hold the pipe open, and yield a `preexec_fn` that arms it before the given one."""

        # The child arms the pipe before exec, so the program never runs unprotected.
        def arm_pipe() -> None:
            for descriptor in pipe:
                fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpid())
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
            if preexec_fn is not None:
                preexec_fn()

        pipe = os.pipe()
        _kill_pipes.add(pipe)
        _pipe_being_armed.set(pipe)
        try:
            yield arm_pipe
        finally:
            _close_kill_pipe(pipe)

    def _close_kill_pipe(pipe: tuple[int, int]) -> None:
        if pipe in _kill_pipes:
            _kill_pipes.remove(pipe)
            for descriptor in pipe:
                os.close(descriptor)

    def _close_inherited_pipes() -> None:
        """Keep a forked child from holding the pipes open after this interpreter has exited."""
        for pipe in _kill_pipes - {_pipe_being_armed.get()}:
            _close_kill_pipe(pipe)

    os.register_at_fork(after_in_child=_close_inherited_pipes)

else:
    _open_kill_pipe = contextlib.nullcontext
