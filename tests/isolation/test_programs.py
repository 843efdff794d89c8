"""Whole programs: their main modules, their hosts, and the signals that end them."""

import os
import signal
import textwrap

import pytest

from tests.helpers.subprocesses import run_python, start_python
from tests.helpers.waiting import wait_until_sync

from .inspection import is_running

DEFINITIONS = """
import asyncio, dataclasses, logging, os, subprocess, trio
import trio_otp as otp
from trio_otp.isolation import isolated

logging.getLogger("trio_otp").setLevel("ERROR")  # A slow start is a warning on stderr.

@dataclasses.dataclass
class Point:
    x: int

class Server(otp.GenServer):
    def __init__(self, label="only"):
        self.label = label

    @otp.handler
    def move(self, point):
        return Point(point.x + 1)

    @otp.handler
    def get_os_pid(self):
        return os.getpid()

    @otp.handler
    def start_subprocess_and_spin(self):
        print("pids", os.getpid(), subprocess.Popen(["sleep", "3600"]).pid)
        while True:
            pass

    def terminate(self, reason):
        print(self.label, reason)

async def main():
    async with otp.open_server(isolated(Server)) as server:
        print(await server.call(Server.move, Point(1)) == Point(2))
"""


def write_program(path, main_code, is_guarded=True):
    code = textwrap.dedent(main_code)
    guarded = 'if __name__ == "__main__":\n' + textwrap.indent(code, "    ")
    path.parent.mkdir(exist_ok=True)
    path.write_text(DEFINITIONS + (guarded if is_guarded else code))


@pytest.mark.parametrize(
    ("file_name", "arguments"),
    [("app.py", ["app.py"]), ("app.py", ["-m", "app"]), ("app/__main__.py", ["-m", "app"])],
)
def test_classes_in_main_module_work(file_name, arguments, tmp_path):
    write_program(tmp_path / file_name, "trio.run(main)")
    result = run_python("-W", "error", "-X", "dev", *arguments, cwd=tmp_path)
    assert result == (0, ["True", "only SHUTDOWN"], "")


@pytest.mark.parametrize(
    "main_code",
    [
        """
        from trio_otp import aio
        async def use_tree():
            async with aio.open_supervisor([isolated(otp.child(Server, name="s"))]):
                print(await Server.ref("s").call(Server.move, Point(1)) == Point(2))
        asyncio.run(use_tree())
        """,
        """
        from trio_otp import blocking
        with blocking.open_supervisor([isolated(otp.child(Server, name="s"))]) as portal:
            print(portal.call(Server.ref("s"), Server.move, Point(1)) == Point(2))
        """,
    ],
    ids=["guest", "thread"],
)
def test_works_on_asyncio_and_on_another_thread(main_code, tmp_path):
    write_program(tmp_path / "app.py", main_code)
    assert run_python("app.py", cwd=tmp_path) == (0, ["True", "only SHUTDOWN"], "")


def test_missing_guard_names_cause(tmp_path):
    write_program(tmp_path / "app.py", "trio.run(main)", is_guarded=False)
    result = run_python("app.py", cwd=tmp_path)
    assert result.returncode == 1
    assert 'under `if __name__ == "__main__":`' in result.stderr.splitlines()[-1]


def test_class_under_guard_names_cause(tmp_path):
    code = "class Hidden(Server): pass\nServer = Hidden\ntrio.run(main)"
    write_program(tmp_path / "app.py", code)
    message = run_python("app.py", cwd=tmp_path).stderr.splitlines()[-1]
    assert "'Hidden'" in message
    assert 'out of `if __name__ == "__main__":`' in message


def test_main_module_without_file_names_cause():
    result = run_python("-c", DEFINITIONS + "trio.run(main)")
    assert "the main module has no file" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_every_process_stops_tree_in_order(signal_number, tmp_path):
    code = """
    async def report_pids():
        print("pids", *[await Server.ref(n).call(Server.get_os_pid) for n in ("first", "third")])
        await trio.sleep_forever()
    first, second, third = (otp.child(Server, n, name=n) for n in ("first", "second", "third"))
    otp.run(otp.supervisor([isolated(first), second, isolated(third), report_pids]))
    """
    write_program(tmp_path / "app.py", code)
    with start_python("app.py", cwd=tmp_path, start_new_session=True) as program:
        pids = [*map(int, program.wait_for_match(r"pids (\d+) (\d+)").groups())]
        for group in (program.pid, *pids):  # A terminal signals the first; systemd, all of them.
            os.killpg(group, signal_number)
        result = program.wait_for_exit()
    assert result.stdout_lines == ["third SHUTDOWN", "second SHUTDOWN", "first SHUTDOWN"]
    assert "Traceback" not in result.stderr and not any(map(is_running, pids))


def test_sigkill_of_parent_ends_blocked_child_and_its_subprocess(tmp_path):
    code = """
    async def block():
        async with otp.open_server(isolated(Server)) as server:
            await server.call(Server.start_subprocess_and_spin, timeout=3600)
    trio.run(block)
    """
    write_program(tmp_path / "app.py", code)
    with start_python("app.py", cwd=tmp_path) as program:
        pids = [*map(int, program.wait_for_match(r"pids (\d+) (\d+)").groups())]
        program.kill()
        wait_until_sync(lambda: not any(map(is_running, pids)), "the children to exit")
