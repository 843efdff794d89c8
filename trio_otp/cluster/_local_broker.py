"""A private broker process, for tests and demos."""

from __future__ import annotations

import contextlib
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import trio

from .._subprocess import Command, open_subprocess
from .._util.formatting import escape_control_chars
from ._broker import read_info
from ._connection import BROKER_ERRORS, open_connection
from ._url import parse_url

_PROGRAMS = ("valkey-server", "redis-server")
_START_TIMEOUT = 20
_MAX_START_ATTEMPTS = 3


@contextlib.asynccontextmanager
async def open_broker() -> AsyncIterator[str]:
    """Run a private `valkey-server` or `redis-server` from PATH, and give its URL.

    It listens on a free loopback port, has a random password, and stores nothing on disk. It is
    killed at the end of the block and, on Linux, when this program dies.

    Raises:
        FileNotFoundError: Neither program is on PATH.
        RuntimeError: It did not start.
    """
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    if program is None:
        raise FileNotFoundError(
            "neither valkey-server nor redis-server is on PATH: get one with "
            "`apt install redis-server`, `brew install valkey` or "
            "`conda install -c conda-forge valkey-server`"
        )
    password = secrets.token_hex(16)
    with tempfile.TemporaryDirectory(prefix="trio-otp-broker-") as name:
        directory = Path(name)
        # Another program may take the port between the choice and the start.
        for _ in range(_MAX_START_ATTEMPTS):
            port = _find_free_port()
            async with _open_server(program, directory, port, password) as process:
                url = f"redis://:{password}@127.0.0.1:{port}"
                if run_id := await _wait_until_ready(process, url):
                    yield f"{url}?first_run={run_id}"
                    return
        log = await trio.Path(directory / "log").read_text(errors="replace")
        raise RuntimeError(f"{program} did not start: {escape_control_chars(log.strip()[-500:])}")


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextlib.asynccontextmanager
async def _open_server(
    program: str, directory: Path, port: int, password: str
) -> AsyncIterator[trio.Process]:
    # The password goes in a file, as every user of the machine can read a command line.
    config = f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\nappendonly no\n'
    await trio.Path(directory / "config").write_text(config)
    command: Command = [program, directory / "config"]
    async with (
        await trio.open_file(directory / "log", "wb") as log,
        open_subprocess(
            command, cwd=directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process,
    ):
        yield process


async def _wait_until_ready(process: trio.Process, url: str) -> str | None:
    """The broker's run id, or `None` if it has exited or is stuck."""
    address = parse_url(url)
    with trio.move_on_after(_START_TIMEOUT):
        while process.poll() is None:
            with contextlib.suppress(*BROKER_ERRORS):
                async with open_connection(address.hosts[0], address.connection) as connection:
                    return (await read_info(connection, "server"))["run_id"]
            await trio.sleep(0.01)
    return None
