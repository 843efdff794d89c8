"""The FastAPI example, under uvicorn and under `TestClient`, against a real PostgreSQL."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.testclient import TestClient

import trio_otp as otp
from examples.notes import web

from ..helpers.subprocesses import PROJECT_ROOT, start_python
from ..helpers.waiting import TIMEOUT_SECONDS, wait_until_sync
from .postgres import Postgres
from .services import read_documented_command


@pytest.fixture(scope="module")
def shared_postgres():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture
def postgres(shared_postgres, monkeypatch):
    shared_postgres.start()
    monkeypatch.setenv("DATABASE_URL", shared_postgres.url)
    return shared_postgres


def start_uvicorn(*arguments, **variables):
    command = read_documented_command("uvicorn")
    return start_python(*command, *arguments, cwd=PROJECT_ROOT, env=os.environ | variables)


@contextlib.contextmanager
def open_service(*arguments, **variables):
    with start_uvicorn(*arguments, **variables) as process:
        url = process.wait_for_match(r"running on (http://\S+)", "stderr")[1]
        with httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
            yield process, client


def add_note(client, text):
    response = client.post("/notes", json={"text": text})
    assert response.status_code == 201, response.text
    return f"/notes/{response.json()['id']}"


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_service_survives_a_database_restart(postgres, loop):
    with open_service("--loop", loop) as (process, client), ThreadPoolExecutor() as executor:
        path = add_note(client, "before")
        postgres.stop()
        assert client.get(path).status_code == 503
        wait_until_sync(lambda: client.get("/health").status_code == 503)
        waiting_response = executor.submit(client.get, path)
        postgres.start()
        assert waiting_response.result().json() == {"text": "before"}
        assert client.get(add_note(client, "after")).json() == {"text": "after"}
        assert client.get("/health").status_code == 200
        assert process.popen.poll() is None


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_sigterm_finishes_the_request_in_flight(postgres, loop):
    with (
        open_service("--loop", loop) as (process, client),
        postgres.open_session() as session,
        ThreadPoolExecutor() as executor,
    ):
        print("BEGIN; LOCK TABLE notes;", file=session.popen.stdin)
        session.wait_for_line("LOCK TABLE")
        path = executor.submit(add_note, client, "in flight")
        postgres.wait_for_blocked_query()
        process.send_signal(signal.SIGTERM)
        process.wait_for_match("Waiting for connections to close", "stderr")
        print("COMMIT;", file=session.popen.stdin)
        note_id = path.result().rpartition("/")[2]
        result = process.wait_for_exit()
        print(f"SELECT text FROM notes WHERE id = {note_id};", file=session.popen.stdin)
        session.wait_for_line("in flight")
    assert result.returncode == -signal.SIGTERM  # uvicorn raises the signal again after its stop.
    assert "Application shutdown complete" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_service_exits_with_status_1_when_the_tree_fails(postgres, loop):
    with open_service("--loop", loop, DATABASE_MAX_ATTEMPTS="2") as (process, client):
        postgres.stop()
        assert client.get("/notes/1").status_code == 503
        result = process.wait_for_exit()
    assert result.returncode == 1
    assert "the application failed" in result.stderr
    assert "CancelledError" not in result.stderr


def test_service_fails_to_start_without_a_database(postgres):
    postgres.stop()
    with start_uvicorn(DATABASE_MAX_ATTEMPTS="1") as process:
        result = process.wait_for_exit()
    assert result.returncode > 0
    assert "ConnectionRefusedError" in result.stderr


def test_invalid_values_do_not_crash_the_server_under_test_client(postgres):
    for _ in range(2):  # The application can start again.
        with TestClient(web.app) as client:
            pid = client.portal.call(otp.whereis, "database")
            assert client.get(add_note(client, "é'; --")).json() == {"text": "é'; --"}
            assert client.get("/notes/0").status_code == 404
            assert client.get(f"/notes/{2**70}").status_code == 422
            assert client.post("/notes", json={"text": "\0"}).status_code == 422
            assert pid.alive
        assert not pid.alive


def test_test_client_raises_the_failure_of_the_tree_at_its_exit(postgres, monkeypatch):
    monkeypatch.setenv("DATABASE_MAX_ATTEMPTS", "1")
    with pytest.raises(otp.MaxRestartsExceeded), TestClient(web.app) as client:
        postgres.stop()
        assert client.get("/notes/1").status_code == 503
        assert client.get("/notes/1").status_code == 503  # It waits for the last attempt.
