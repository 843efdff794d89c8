"""Runs the examples and the tutorial as a user would, and checks what they print."""

import re
import signal
import socket

import pytest

from ..helpers.subprocesses import PROJECT_ROOT, run_python, start_python
from ..helpers.waiting import TIMEOUT_SECONDS

OUTPUTS = {
    "counter.py": """\
ChildCounts(specs=1, active=1, supervisors=0, workers=1)
after an increment: 3
the call failed: TypeError("unsupported operand type(s) for +=: 'int' and 'str'")
after the restart: 0
""",
    "stack.py": "hello\nworld\ncrashed: pop from empty list\nafter the restart: hello\n",
    "periodic.py": "round 1\nround 2\nround 3\nfinished\n",
    "debugging.py": """\
*DBG* <Pid 2 Stack> got cast push(1)
*DBG* <Pid 2 Stack> new state {'items': [1]}
state: [1]
*DBG* <Pid 2 Stack> got call pop() from <Pid 1 shell>
*DBG* <Pid 2 Stack> sent 1 to <Pid 1 shell>, new state {'items': []}
popped: 1
messages in: 2 out: 1
suspended under <Pid 1 shell> with {'items': []}
running under <Pid 1 shell> with {'items': [2]}
""",
    "hot_code.py": """\
upgraded: 1
same process: True
no ticket lost or repeated: True
clients that saw the new code: 20
after a restart: new-1
""",
}
# The tutorial's page shows each step's command, and then its output.
TUTORIAL_OUTPUTS = dict(
    re.findall(
        r"```sh\npython examples/(\S+)\n```\n\n```text\n(.*?)```",
        (PROJECT_ROOT / "docs/tutorial.md").read_text(encoding="utf-8"),
        re.DOTALL,
    )
)
LAST_STEP = "tutorial/07_testing.py"


def run_example(example, *options):
    result = run_python(*options, f"examples/{example}", cwd=PROJECT_ROOT)
    assert result.returncode == 0, (result.stdout_lines, result.stderr)
    return result


@pytest.mark.parametrize("example", [*OUTPUTS, *TUTORIAL_OUTPUTS])
def test_example_prints_expected_output(example):
    assert run_example(example).stdout_lines == (OUTPUTS | TUTORIAL_OUTPUTS)[example].splitlines()


def test_tutorial_page_includes_every_step():
    steps = {f"tutorial/{path.name}" for path in PROJECT_ROOT.glob("examples/tutorial/[0-9]*.py")}
    assert steps == {*TUTORIAL_OUTPUTS, LAST_STEP}


def test_tutorial_tests_pass():
    assert "4 passed" in run_example(LAST_STEP, "-m", "pytest").stdout_lines[-1]


def test_counter_crash_is_logged_without_logging_configuration():
    log = run_example("counter.py").stderr
    assert re.search(r"root/counter.*TypeError", log)
    assert "self.value += amount" in log
    assert "restart" in log


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_echo_isolates_crash_and_stops_gracefully(stop_signal):
    with start_python(PROJECT_ROOT / "examples/echo.py", 0) as service:
        address = "127.0.0.1", int(service.wait_for_match(r"listening on port (\d+)")[1])
        with (
            socket.create_connection(address, TIMEOUT_SECONDS) as healthy_client,
            socket.create_connection(address, TIMEOUT_SECONDS) as crashing_client,
            healthy_client.makefile("rb") as replies,
        ):
            healthy_client.sendall(b"one\n")
            assert replies.readline() == b"one\n"
            crashing_client.sendall(b"crash\n")
            assert crashing_client.recv(100) == b""
            healthy_client.sendall(b"two\n")
            assert replies.readline() == b"two\n"
            service.send_signal(stop_signal)
            assert replies.read() == b"goodbye\n"
        result = service.wait_for_exit()
    assert (result.returncode, result.stdout_lines) == (0, ["stopped"])
    assert result.stderr.count("crashed") == 1
    assert "RuntimeError: the client asked for a crash" in result.stderr
