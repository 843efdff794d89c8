"""Runs an example service in an OS process, while the test's own trio tasks keep running."""

import contextlib
import re
import shlex

import trio

from ..helpers.subprocesses import PROJECT_ROOT, start_python


def read_documented_command(module):
    """Return the Python arguments of the command that the manual gives for `module`."""
    paths = [PROJECT_ROOT / "docs" / name for name in ("applications.md", "asyncio.md")]
    page = "".join(path.read_text(encoding="utf-8") for path in paths)
    [command] = re.findall(rf"^python (-m {re.escape(module)}\b.*)$", page, re.MULTILINE)
    return shlex.split(command)


@contextlib.asynccontextmanager
async def open_service(*arguments):
    """Yield the `Subprocess` and its port, once hypercorn is listening."""
    with start_python(*arguments, cwd=PROJECT_ROOT) as process:
        pattern = r"Running on http://127\.0\.0\.1:(\d+) "
        match = await trio.to_thread.run_sync(process.wait_for_match, pattern, "stderr")
        yield process, int(match[1])


async def wait_for_exit_status(process):
    return (await trio.to_thread.run_sync(process.wait_for_exit)).returncode
