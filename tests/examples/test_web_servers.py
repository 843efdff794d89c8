"""The examples for Flask and for hypercorn's trio worker."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from ..helpers.subprocesses import PROJECT_ROOT, start_python
from ..helpers.waiting import TIMEOUT_SECONDS
from .services import read_documented_command


@contextlib.contextmanager
def open_service(module):
    with start_python(*read_documented_command(module), cwd=PROJECT_ROOT) as process:
        url = process.wait_for_match(r"Running on (http://127\.0\.0\.1:\d+)", "stderr")[1]
        with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
            yield process, client


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_flask_threads_share_a_server_that_stops_in_order(signal_number):
    with open_service("examples.flask_app") as (process, client), ThreadPoolExecutor(8) as executor:
        responses = executor.map(client.get, ["/home"] * 40)
        assert sorted(response.json()["visits"] for response in responses) == list(range(1, 41))
        process.send_signal(signal_number)
        result = process.wait_for_exit()
    assert (result.returncode, result.stdout_lines[-1]) == (0, "40 visits")
    assert "Traceback" not in result.stderr


def test_hypercorn_finishes_the_request_in_flight_at_sigterm():
    with (
        open_service("examples.hypercorn_worker") as (process, client),
        ThreadPoolExecutor() as executor,
    ):
        response = executor.submit(client.get, "/divide?dividend=6&divisor=3")
        process.wait_for_line("dividing 6 by 3")
        process.send_signal(signal.SIGTERM)
        assert response.result().json() == 2
        result = process.wait_for_exit()
    assert result.returncode == 0, result.stderr


def test_hypercorn_exits_with_an_error_when_the_tree_fails():
    with open_service("examples.hypercorn_worker") as (process, client):
        for _ in range(2):
            assert client.get("/divide?dividend=1&divisor=0").status_code == 500
        result = process.wait_for_exit()
    assert result.returncode == 1
    assert "the application failed" in result.stderr
