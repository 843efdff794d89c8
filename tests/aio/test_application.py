"""`aio.run`, `trio-otp run --asyncio` and `aio.lifespan`."""

import asyncio
import signal

import pytest

import trio_otp as otp
from trio_otp import aio

from ..helpers.actors import Counter, make_recording_spec, raise_error, wait_forever
from ..helpers.subprocesses import run_python, start_python
from .servers import COUNTER, counter

APPLICATION = """
import asyncio
import trio_otp as otp
from trio_otp import aio

class Server(otp.GenServer):
    async def init(self):
        print(await aio.run_asyncio(asyncio.sleep, 0.001, "started"))

    async def terminate(self, reason):
        print(await aio.run_asyncio(asyncio.sleep, 0.001, "stopped"))

tree = [Server]
"""
COMMANDS = {
    "command": ["-m", "trio_otp", "run", "--asyncio", "app:tree"],
    "uvloop": [
        "-c",
        "import app, uvloop; app.aio.run(app.tree, loop_factory=uvloop.new_event_loop)",
    ],
}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_signal_stops_the_program_in_order(command, signal_number, tmp_path):
    (tmp_path / "app.py").write_text(APPLICATION)
    with start_python(*command, cwd=tmp_path) as process:
        process.wait_for_line("started")
        process.send_signal(signal_number)
        assert process.wait_for_exit() == (0, ["stopped"], "")


def test_command_without_the_option_names_it(tmp_path):
    (tmp_path / "app.py").write_text(APPLICATION)
    result = run_python("-m", "trio_otp", "run", "app:tree", cwd=tmp_path)
    assert result.returncode == 1
    assert "--asyncio" in result.stderr


def test_run_exits_with_status_1_at_the_restart_limit(loop_factory, caplog):
    with pytest.raises(SystemExit) as raised:
        aio.run([raise_error], loop_factory=loop_factory, signals=())
    assert raised.value.code == 1
    assert "the application failed" in caplog.text


def test_trio_programs_do_not_import_asyncio():
    program = "import sys, trio_otp, trio_otp._cli; print('asyncio' in sys.modules)"
    assert run_python("-c", program).stdout_lines == ["False"]


async def test_lifespan_restarts_and_does_not_wait_for_tasks():
    log = []
    lifespan = aio.lifespan((make_recording_spec(log, label) for label in "ab"), name="root")
    for _ in range(2):
        async with lifespan(None):
            otp.Supervisor.ref("root").start_soon(wait_forever)
    assert log == ["+a", "+b", "-b", "-a"] * 2


async def test_lifespan_sends_no_signal_that_would_kill_the_program():
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with pytest.raises(otp.MaxRestartsExceeded):
        async with aio.lifespan([COUNTER], max_restarts=0, name="root")(None):
            counter.cast(Counter.crash)
            await otp.Supervisor.ref("root").wait()
            with pytest.raises(otp.NoProcess):
                await counter.call(Counter.get_value)


async def test_lifespan_stops_the_server_without_an_error_when_the_root_is_stopped():
    loop, received = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, received.set)
    try:
        async with aio.lifespan([COUNTER], name="root")(None):
            await otp.stop("root")
            await received.wait()
    finally:
        loop.remove_signal_handler(signal.SIGTERM)


@pytest.mark.parametrize("tree", [None, "app:tree"])
def test_lifespan_rejects_an_invalid_tree_before_the_application_starts(tree):
    with pytest.raises(TypeError, match=f"got {tree!r}"):
        aio.lifespan(tree)
