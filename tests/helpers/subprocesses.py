"""Runs an OS process for a test, with a timeout on every wait."""

import re
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from .waiting import TIMEOUT_SECONDS, wait_until_sync

PROJECT_ROOT = Path(__file__).parents[2]


class ProcessResult(NamedTuple):
    returncode: int
    stdout_lines: list[str]
    stderr: str


class _PipeReader(threading.Thread):
    """Reads a pipe to EOF, so that the writer never blocks on a full pipe."""

    def __init__(self, pipe):
        super().__init__(daemon=True)
        self._pipe = pipe
        self.lines = []
        self.consumed_count = 0
        self.start()

    def run(self):
        if self._pipe is not None:
            with self._pipe:
                for line in self._pipe:
                    self.lines.append(line)


class Subprocess:
    """A running OS process, which is killed when its `with` block exits.

    `options` go to `subprocess.Popen`. stdout and stderr are captured as text unless `options`
    redirect them. The methods block: an async test that must keep its own tasks running calls them
    through `trio.to_thread.run_sync`.
    """

    def __init__(self, *command, **options):
        defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        self.popen = subprocess.Popen(list(map(str, command)), **defaults | options)
        self.pid = self.popen.pid
        self._readers = {
            "stdout": _PipeReader(self.popen.stdout),
            "stderr": _PipeReader(self.popen.stderr),
        }

    @property
    def stdout(self):
        """Everything written to stdout so far."""
        return "".join(self._readers["stdout"].lines)

    @property
    def stderr(self):
        """Everything written to stderr so far."""
        return "".join(self._readers["stderr"].lines)

    def wait_for_match(self, pattern, stream="stdout"):
        """Consume lines of `stream` up to the first that contains `pattern`; return the match."""
        reader = self._readers[stream]

        def find_match():
            is_at_eof = not reader.is_alive()
            for line in reader.lines[reader.consumed_count :]:
                reader.consumed_count += 1
                if match := re.search(pattern, line):
                    return match
            assert not is_at_eof, f"{stream} closed with no match for {pattern!r}:\n{self.stderr}"
            return None

        return wait_until_sync(find_match, f"{pattern!r} on {stream}")

    def wait_for_line(self, text):
        """Consume lines of stdout up to the first that equals `text`."""
        self.wait_for_match(f"^{re.escape(text)}$")

    def wait_for_exit(self, timeout=TIMEOUT_SECONDS):
        """Return the exit status, the unconsumed lines of stdout, and all of stderr.

        This also waits for EOF on the pipes, and so for every descendant that inherited them.
        """
        returncode = self.popen.wait(timeout)
        for stream, reader in self._readers.items():
            reader.join(timeout)
            assert not reader.is_alive(), f"a descendant of pid {self.pid} keeps {stream} open"
        reader = self._readers["stdout"]
        lines = [line.removesuffix("\n") for line in reader.lines[reader.consumed_count :]]
        return ProcessResult(returncode, lines, self.stderr)

    def send_signal(self, signal_number=signal.SIGTERM):
        self.popen.send_signal(signal_number)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, error_type, error, traceback):
        self.kill()
        if self.popen.stdin is not None:
            self.popen.stdin.close()
        if error is not None and self.stderr:
            error.add_note(f"stderr of pid {self.pid}:\n{self.stderr}")


def start_python(*arguments, **options):
    """Start this interpreter, unbuffered, as a `Subprocess`."""
    return Subprocess(sys.executable, "-u", *arguments, **options)


def run_python(*arguments, timeout=TIMEOUT_SECONDS, **options):
    """Run this interpreter to completion and return its `ProcessResult`."""
    with start_python(*arguments, **options) as process:
        return process.wait_for_exit(timeout)
