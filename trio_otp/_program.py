"""An OS process as a supervised child."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Literal

import trio

from ._process.scopes import cleanup_scope
from ._subprocess import open_subprocess, signal_group, wait_for_group


async def run_program(
    command: Sequence[str | os.PathLike[str]],
    *,
    sigterm_target: Literal["group", "leader"] = "group",
    task_status: trio.TaskStatus[trio.Process] = trio.TASK_STATUS_IGNORED,
    **options: object,
) -> None:
    """Run a program in its own process group: `child(run_program, ["redis-server"])`.

    A non-zero exit status is a crash, with `subprocess.CalledProcessError` as the reason. When
    the child exits for any reason, the group gets SIGTERM, then SIGKILL after the child's
    `shutdown` timeout. The program is reaped before any restart. On Linux the group is also killed
    if the application dies, even by SIGKILL. The child's id defaults to the program's name.

    Pass the keyword arguments with `functools.partial`.

    Args:
        command: The program and its arguments. No shell interprets them.
        sigterm_target: `"leader"` sends SIGTERM to the program alone, and to the rest of its group
            only after it has exited. Use it for a prefork server that stops its own workers.
        task_status: Receives the `trio.Process`.
        options: Passed to `trio.lowlevel.open_process`, such as `env` or `stdout`. `stdin`
            defaults to `subprocess.DEVNULL`.

    Raises:
        NotImplementedError: The platform is not POSIX. Nothing was started.
    """
    _validate_arguments(command, sigterm_target)
    options.setdefault("stdin", subprocess.DEVNULL)
    async with open_subprocess(command, **options) as process:
        try:
            task_status.started(process)
            returncode = await process.wait()
        finally:
            with cleanup_scope():
                await trio.lowlevel.checkpoint_if_cancelled()  # A killed child sends no SIGTERM.
                if sigterm_target == "leader":
                    process.terminate()
                    await process.wait()
                signal_group(process, signal.SIGTERM)
                await wait_for_group(process)
    if returncode:
        raise subprocess.CalledProcessError(returncode, command[0])


def _validate_arguments(command: object, sigterm_target: object) -> None:
    if isinstance(command, str | bytes) or not isinstance(command, Sequence) or not command:
        raise TypeError(
            "run_program takes command as a list of the program and its arguments: "
            "shlex.split builds one from a string"
        )
    if sigterm_target not in ("group", "leader"):
        raise ValueError(f"sigterm_target must be 'group' or 'leader', not {sigterm_target!r}")


def _get_program_name(
    command: Sequence[str | os.PathLike[str]], sigterm_target: object = "group", **options: object
) -> str:
    """Called by `child`, so that invalid arguments raise where the spec is built."""
    _validate_arguments(command, sigterm_target)
    return os.path.basename(os.fsdecode(command[0]))


run_program._default_id = _get_program_name  # type: ignore[attr-defined]
