"""A PostgreSQL server on its own loopback port, which a test can stop and start."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from ..cluster.harness import find_free_port
from ..helpers.requirements import skip_unless_required
from ..helpers.subprocesses import Subprocess
from ..helpers.waiting import TIMEOUT_SECONDS, wait_until_sync


def find_program_directory():
    # Debian does not put the server's programs on PATH.
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if initdb is None:
        message = (
            "needs PostgreSQL's initdb and postgres on PATH: `apt install postgresql`, "
            "`brew install postgresql` or `conda install -c conda-forge postgresql`"
        )
        skip_unless_required("TRIO_OTP_REQUIRE_POSTGRES", message)
    return Path(initdb).resolve().parent


class Postgres:
    def __init__(self):
        self._program_directory = find_program_directory()
        self._port = find_free_port()
        self.url = f"postgresql://test@127.0.0.1:{self._port}/postgres"
        # PostgreSQL refuses to run as root, and another user cannot enter pytest's directories.
        self._data_directory = tempfile.mkdtemp(prefix="trio_otp-postgres-")
        self._options = {"cwd": self._data_directory}
        if os.geteuid() == 0:
            shutil.chown(self._data_directory, "nobody")
            self._options["user"] = "nobody"
        self._process = None

    def __enter__(self):
        arguments = ["--username=test", "--auth=trust", "--encoding=UTF8", "--locale=C", "-N"]
        command = [self._program_directory / "initdb", *arguments, self._data_directory]
        with Subprocess(*command, **self._options) as initdb:
            assert initdb.wait_for_exit().returncode == 0
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self._data_directory)

    def start(self):
        if self._process is None:
            command = [self._program_directory / "postgres", "-D", self._data_directory, "-F"]
            address = ["-h", "127.0.0.1", "-p", self._port, "-k", ""]
            self._process = Subprocess(*command, *address, **self._options)
            self._process.wait_for_match("ready to accept connections", "stderr")

    def stop(self):
        """Disconnect the clients and exit, as `pg_ctl stop` does."""
        if self._process is not None:
            process, self._process = self._process, None
            process.send_signal(signal.SIGINT)
            process.wait_for_exit()

    def open_session(self):
        """Return a `psql` process, which executes the lines written to its stdin."""
        command = [self._program_directory / "psql", "-X", "-At", self.url]
        return Subprocess(*command, stdin=subprocess.PIPE, bufsize=1)

    def wait_for_blocked_query(self):
        query = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        command = [self._program_directory / "psql", "-X", "-Atc", query, self.url]
        wait_until_sync(lambda: int(subprocess.check_output(command, timeout=TIMEOUT_SECONDS)))
