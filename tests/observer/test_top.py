"""`top`, against a real application in another process."""

import asyncio
import contextlib
import os
import pty
import select
import time

import pytest
from textual.events import Key

from trio_otp import ProcessInfo, Snapshot
from trio_otp._process.endpoint import Pid
from trio_otp._process.null_endpoint import NullEndpoint
from trio_otp.observer._client import Report, fetch_report
from trio_otp.observer._table import build_rows, filter_and_sort_rows, find_selected_row
from trio_otp.observer._top import Top

from ..application.scripts import start_application
from ..helpers.subprocesses import PROJECT_ROOT, run_python, start_python
from ..helpers.waiting import TIMEOUT_SECONDS

SOURCE = r"""
from trio_otp.observer import open_observer

class Busy(otp.GenServer, graceful=False):
    def __init__(self):
        self.token = "s3" + "cret"

    async def handle_cast(self, request):
        await trio.sleep_forever()

async def fail():
    raise ValueError("[red]boom[/]")

async def generate_load():
    for _ in range(8):
        otp.cast("busy", None)
    for _ in range(500):
        otp.DynamicSupervisor.ref("pool").temporary.start_soon(trio.sleep_forever)
    await print_ready()

children = [
    otp.child(Busy, name="busy"),
    otp.child(fail, id="[bold]x[/nope]\x1b[2J", restart="temporary"),
    otp.child(Busy, id="[link=a]y[/b]\n"),
    generate_load,
]
otp.run([otp.dynamic_supervisor(name="pool"), *children], within=[open_observer(SOCKET_PATH)])
"""


@contextlib.contextmanager
def start_observed_application(socket_path):
    with start_application(SOURCE.replace("SOCKET_PATH", repr(str(socket_path)))) as application:
        application.wait_for_line("ready")
        yield application


def render_screen(app):
    lines = []
    for widget in app.query("#summary, ProcessList, #process, #crashes"):
        lines += (strip.text for strip in widget.render_lines(widget.size.region))
    return "\n".join(lines)


async def wait_for_text(pilot, text):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while text not in (screen_text := render_screen(pilot.app)):
        assert time.monotonic() < deadline, f"{text!r} did not appear in:\n{screen_text}"
        await pilot.pause()
    return screen_text


def test_top_shows_sorts_filters_and_reconnects(socket_path):
    async def run_session(application):
        async with Top(socket_path, fetch_report(socket_path), 0.05).run_test(
            size=(140, 40)
        ) as pilot:
            screen_text = await wait_for_text(pilot, "one_for_one, 4 children")
            assert "505 processes" in screen_text
            assert r"root/[bold]x[/nope]\x1b[2J" in screen_text
            assert "ValueError: [red]boom[/]" in screen_text

            await pilot.press("end", "up")
            screen_text = await wait_for_text(pilot, r"root/[link=a]y[/b]\n  running")
            assert r"├─ [link=a]y[/b]\n" in screen_text

            await pilot.press("s", "s")
            screen_text = await wait_for_text(pilot, "Busy.handle_cast")
            assert "order: mailbox" in screen_text
            assert screen_text.splitlines()[2].split()[0:5:4] == ["root/busy", "7"]
            assert "token: str" in screen_text
            assert "s3cret" not in screen_text

            await pilot.press("/", "#", "4", "9", "9", "enter")
            screen_text = await wait_for_text(pilot, "root/pool/sleep_forever#499  running")
            assert "root/busy" not in screen_text
            await pilot.press("escape")
            await wait_for_text(pilot, "root/busy")

            # Unlike `press`, this does not wait between keys.
            for key, character in [("slash", "/"), ("x", "x"), ("escape", None), ("s", "s")]:
                pilot.app.post_message(Key(key, character))
            await wait_for_text(pilot, "order: restarts")
            await wait_for_text(pilot, "root  running")  # which the filter "x" would hide

            application.send_signal()
            assert "PROCESS" in await wait_for_text(pilot, "out of date")
            assert application.wait_for_exit()[0] == 0
            with start_observed_application(socket_path) as restarted_application:
                await wait_for_text(pilot, f"pid {restarted_application.pid}")

    with start_observed_application(socket_path) as application:
        asyncio.run(run_session(application))


@contextlib.contextmanager
def start_top_in_terminal(socket_path):
    """Yield `top` and its terminal. It is not the controlling terminal, so it sends no SIGHUP."""
    master_descriptor, slave_descriptor = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave_descriptor)
    with (
        open(master_descriptor, "r+b", buffering=0) as terminal,
        open(slave_descriptor, "rb", buffering=0),
        start_observed_application(socket_path),
        start_python("-m", "trio_otp", "top", socket_path, env=environment, **streams) as top,
    ):
        yield top, terminal


def read_until(terminal, expected):
    output, deadline = b"", time.monotonic() + TIMEOUT_SECONDS
    while expected not in output:
        timeout = max(0, deadline - time.monotonic())
        assert select.select([terminal], [], [], timeout)[0], f"{expected} did not appear"
        output += terminal.read(65536)


@pytest.mark.parametrize("key", [b"q", b"\x03"], ids=["q", "ctrl-c"])
def test_top_handles_keys_and_quits_in_a_terminal(socket_path, key):
    steps = [
        (b"", b"one_for_one"),
        # The filter key and a path in one write, as with a paste.
        (b"/" + b"root/busy", b"Busy.handle_cast"),
        (b"\r", b"Quit"),
        # Open and close the filter, then quit, which leaves the alternate screen.
        (b"/\r" + key, b"\x1b[?1049l"),
    ]
    with start_top_in_terminal(socket_path) as (top, terminal):
        for keys, expected in steps:
            terminal.write(keys)
            read_until(terminal, expected)
        assert top.wait_for_exit().returncode == 0


def test_top_exits_when_its_terminal_closes_without_sighup(socket_path):
    with start_top_in_terminal(socket_path) as (top, terminal):
        read_until(terminal, b"PROCESS")
        terminal.close()
        assert top.wait_for_exit().returncode == 1


def make_report(clock, *processes, os_pid=1):
    default_info = ProcessInfo("", "", 0, None, "worker", "running", 0, 1, 0, 0, None, True)
    infos = [
        default_info._replace(
            path=path, pid=Pid(NullEndpoint("", ""), pid), handled=handled, restarts=restarts
        )
        for path, pid, handled, restarts in processes
    ]
    return Report(Snapshot(tuple(infos)), os_pid, clock, [], 0)


def test_rates_are_computed_per_instance():
    first = make_report(10, ("a", 1, 100, 0), ("b", 2, 900, 0))
    second = make_report(12, ("a", 1, 110, 0), ("b", 3, 40, 1))
    rows = build_rows(second, first)
    assert [row.rate for row in rows] == [5, 20]
    assert [row.info.path for row in filter_and_sort_rows(rows, "rate", "")] == ["b", "a"]
    assert [row.rate for row in build_rows(first, None)] == [None, None]
    assert build_rows(make_report(14, ("a", 1, 0, 0), os_pid=2), second)[0].rate is None


def test_selection_moves_to_restarted_process():
    _, selected = build_rows(make_report(0, ("w", 1, 0, 0), ("w", 2, 0, 0)), None)
    assert find_selected_row(selected, build_rows(make_report(1, ("w", 2, 0, 0)), None)) == 0
    assert (
        find_selected_row(
            selected, build_rows(make_report(1, ("w", 1, 0, 0), ("w", 3, 0, 1)), None)
        )
        == 1
    )
    assert find_selected_row(selected, build_rows(make_report(1, ("other", 4, 0, 0)), None)) is None


def test_benchmark_runs():
    status, lines, log = run_python("-m", "tests.benchmarks.observer", 10, 0, cwd=PROJECT_ROOT)
    assert (status, len(lines)) == (0, 6), log
