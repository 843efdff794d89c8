"""The `trio-otp` command, in a subprocess whenever it imports or runs an application."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
import trio

import trio_otp as otp
from trio_otp import cluster
from trio_otp._cli import main

from ..application.scripts import PRELUDE
from ..helpers.subprocesses import Subprocess, start_python
from ..helpers.waiting import TIMEOUT_SECONDS

SCRIPT_PATH = Path(sysconfig.get_path("scripts"), "trio-otp")
APPLICATION_SOURCE = f"""{PRELUDE}
tree = [make_spec("a"), print_ready]
slow = [make_spec("a", stop_seconds=math.inf), print_ready]
number = 42

class Trees:
    main = tree

def build_tree():
    return tree

def build_with_error():
    return {{}}["DATABASE_URL"]

async def crash():
    raise ValueError("boom")

async def suspend_server():
    await otp.sys.suspend("a")
    await print_ready()

unhealthy = [make_spec("a", name="a"), suspend_server]
"""


@pytest.fixture
def project_directory(monkeypatch):
    # Not tmp_path, whose names can be too long for a Unix socket.
    with tempfile.TemporaryDirectory() as name, monkeypatch.context() as patch:
        files = {
            "app.py": APPLICATION_SOURCE,
            "shop/__init__.py": "",
            "shop/children.py": APPLICATION_SOURCE,
            "shop/main.py": "from .children import tree",
            "scripts/sibling.py": APPLICATION_SOURCE,
            "scripts/queue.py": "from sibling import tree",
            "import_error.py": "import missing_dependency",
            "syntax_error.py": "def (",
        }
        for file, source in files.items():
            Path(name, file).parent.mkdir(exist_ok=True)
            Path(name, file).write_text(source)
        patch.chdir(name)
        patch.setenv("TMPDIR", name)
        yield Path(name)


def start_command(line):
    return start_python(SCRIPT_PATH, *line.split())


def run_command(line):
    with start_command(line) as application:
        return application.wait_for_exit()


@pytest.mark.parametrize(
    "target",
    [
        "app:tree",
        "shop.main:tree",
        "app:Trees.main",
        "app.py:build_tree",
        "shop/main.py:tree",
        "scripts/queue.py:tree",
    ],
)
def test_run_accepts_each_form_of_target(project_directory, target):
    with start_command(f"run {target}") as application:
        application.wait_for_line("ready")
        application.send_signal()
        assert application.wait_for_exit() == (0, ["stopping a", "stopped a"], "")


def test_run_applies_shutdown_and_log_level(project_directory):
    with start_python(
        "-m", "trio_otp", *["run", "app:slow", "--shutdown", "0.1", "--log-level", "info"]
    ) as application:
        application.wait_for_line("ready")
        application.send_signal(signal.SIGINT)
        status, _, log = application.wait_for_exit()
    assert status == 1
    assert "INFO trio_otp: stopping on signal 2" in log
    assert "did not stop within shutdown=0.1 s" in log


def test_run_exits_with_1_after_max_restarts(project_directory):
    status, _, log = run_command("run app:crash")
    assert status == 1
    assert log.splitlines()[-1].startswith("the application failed: root ")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("app", "as in package.module:tree"),
        ("missing.app:tree", "there is no module named 'missing'"),
        ("missing.py:tree", "there is no Python file missing.py"),
        (".app:tree", "is relative"),
        ("app:Trees.absent", "app.Trees has no attribute 'absent'"),
        ("app:number", "but got 42"),
        ("app:build_with_error", "KeyError: 'DATABASE_URL' ("),
        ("app:PrintingServer", "label"),
        ("import_error:tree", "No module named 'missing_dependency' ("),
        ("syntax_error:tree", "(syntax_error.py, line 1)"),
    ],
)
def test_invalid_target_prints_one_line(project_directory, target, cause):
    status, _, log = run_command(f"run {target}")
    (line,) = log.splitlines()
    assert status == 2
    assert line.startswith(f"trio-otp: cannot run {target}: ")
    assert cause in line


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("", 2, "required: COMMAND"),
        ("run", 2, "requires a target"),
        ("run app:tree --node a", 2, "must be given together"),
        ("run app:tree --node a --cluster ftp://x", 2, "URL must start with redis://"),
        ("run app:tree --show-state", 2, "requires --observe"),
        ("run app:tree --shutdown nan", 2, "not a number of seconds"),
        ("top --interval 0", 2, "not a number of seconds"),
        ("tree missing.sock", 1, "cannot connect to the observer at missing.sock"),
        ("top missing.sock", 1, "cannot connect to the observer at missing.sock"),
    ],
)
def test_invalid_arguments_are_reported(project_directory, capsys, line, status, cause):
    with pytest.raises(SystemExit) as raised:
        main(line.split())
    assert raised.value.code == status
    assert cause in capsys.readouterr().err


def test_tree_finds_the_default_socket(project_directory):
    with start_command("run --observe app:tree") as application:
        application.wait_for_line("ready")
        status, lines, _ = run_command("tree --check")
        assert status == 0
        assert [line[:8] for line in lines] == ["PROCESS ", "root    ", "├─ a    ", "└─ print"]
        assert "requires a terminal" in run_command("top")[2]
        application.send_signal()
        assert application.wait_for_exit()[0] == 0
    assert not list(project_directory.glob("**/*.sock"))


def test_tree_formats(project_directory, capsys):
    with start_command("run app:unhealthy --observe app.sock --show-state") as application:
        application.wait_for_line("ready")
        main(["tree", "app.sock", "--format", "mermaid"])
        assert '(["a (suspended)"])' in capsys.readouterr().out
        with pytest.raises(SystemExit, match="1"):
            main(["tree", "app.sock", "--format", "json", "--check"])
        assert json.loads(capsys.readouterr().out)["healthy"] is False

        status, _, log = run_command("run app:tree --observe app.sock")
        assert status == 1
        assert log.endswith("another process is listening on it\n")

        # A closed pipe, and an encoding without box-drawing characters.
        read_descriptor, write_descriptor = os.pipe()
        os.close(read_descriptor)
        with open(write_descriptor, "wb") as closed_pipe:
            result = subprocess.run(
                [sys.executable, SCRIPT_PATH, "tree", "app.sock"],
                stdout=closed_pipe,
                stderr=subprocess.PIPE,
                env={**os.environ, "PYTHONIOENCODING": "ascii"},
            )
        assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("redirection", "expected_status", "expected_log"),
    [
        (">/dev/full", 1, "trio-otp: cannot write to standard output: No space left on device\n"),
        (">&-", 0, ""),
    ],
)
def test_tree_handles_unwritable_stdout(
    project_directory, redirection, expected_status, expected_log
):
    with start_command("run app:tree --observe") as application:
        application.wait_for_line("ready")
        with Subprocess(
            "sh", "-c", f'"$0" -m trio_otp tree {redirection}', sys.executable
        ) as shell:
            assert shell.wait_for_exit() == (expected_status, [], expected_log)


NODE_SOURCE = f"""{PRELUDE}
class Echo(otp.GenServer):
    def handle_call(self, request, caller):
        return otp.Reply(request)

    def terminate(self, reason):
        otp.send(otp.Remote("shell", "b"), "goodbye")

tree = [otp.child(Echo, name="echo"), print_ready]
"""


async def test_node_stays_in_cluster_until_tree_has_stopped(project_directory):
    await trio.Path("node.py").write_text(NODE_SOURCE)
    with trio.fail_after(TIMEOUT_SECONDS):
        async with (
            cluster.open_broker() as url,
            cluster.open_node("b", url),
            otp.open_mailbox(name="shell"),
        ):
            with start_command(f"run node:tree --node a --cluster {url}") as application:
                await trio.to_thread.run_sync(application.wait_for_line, "ready")
                await cluster.wait_for_nodes("a")
                assert await otp.call(otp.Remote("echo", "a"), "hello") == "hello"
                application.send_signal()
                assert await otp.receive() == "goodbye"
                assert await trio.to_thread.run_sync(application.wait_for_exit) == (0, [], "")


def test_unreachable_broker_is_reported(project_directory):
    status, lines, log = run_command(
        f"run app:tree --node a --cluster unix://{project_directory}/none.sock"
    )
    assert (status, lines) == (1, [])
    assert log.splitlines()[-1].startswith("the application failed: ")
    assert "none.sock" in log.splitlines()[-1]


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["rich", "textual", "hiredis", "msgspec"]))
from trio_otp._cli import main
main()
"""


@pytest.mark.parametrize(
    ("line", "extra"),
    [("top", "observer"), ("run app:tree --node a --cluster unix://none.sock", "cluster")],
)
def test_missing_extra_is_reported(project_directory, line, extra):
    with start_python("-c", WITHOUT_EXTRAS, *line.split()) as application:
        status, _, log = application.wait_for_exit()
    assert status == 2
    assert len(log.splitlines()) == 1
    assert f"pip install 'trio-otp[{extra}]'" in log


def test_observe_and_tree_require_no_extra(project_directory):
    with start_python("-c", WITHOUT_EXTRAS, "run", "app:tree", "--observe") as application:
        application.wait_for_line("ready")
        with start_python("-c", WITHOUT_EXTRAS, "tree") as viewer:
            status, lines, _ = viewer.wait_for_exit()
    assert (status, len(lines)) == (0, 4)
