"""The job runner, through HTTP: as a program, and in this process to crash its parts."""

import contextlib
import errno
import hashlib
import os
import re
import sqlite3
from signal import SIGKILL, SIGTERM

import httpx
import pytest
import trio

import trio_otp as otp
from examples.jobs.tree import build_tree
from trio_otp import testing

from ..helpers.subprocesses import PROJECT_ROOT, run_python
from ..helpers.waiting import TIMEOUT_SECONDS, wait_until
from .services import open_service, read_documented_command, wait_for_exit_status

BACKLOG = 5


def compute_sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


class Files:
    """Input files that contain their own name. A named pipe blocks its job until `release_pipe`."""

    def __init__(self, directory):
        self.directory = directory
        self.pipes = {}

    def create_file(self, name):
        (self.directory / name).unlink(missing_ok=True)
        (self.directory / name).write_text(name)
        return name

    def create_pipe(self, name):
        os.mkfifo(self.directory / name)
        return name

    async def wait_for_reader(self, name):
        """Wait until a worker blocks on the pipe, then replace its path with a regular file."""

        async def try_open_pipe():
            try:
                return os.open(self.directory / name, os.O_WRONLY | os.O_NONBLOCK)
            except OSError as error:
                assert error.errno == errno.ENXIO

        self.pipes[name] = await wait_until(try_open_pipe)
        self.create_file(name)

    def release_pipe(self, name):
        os.write(self.pipes[name], name.encode())
        os.close(self.pipes.pop(name))


class Api:
    def __init__(self, http, port):
        self.http, self.port = http, port

    async def request(self, method, path, **options):
        return await self.http.request(method, f"http://127.0.0.1:{self.port}{path}", **options)

    async def submit_job(self, file):
        response = await self.request("POST", "/jobs", json={"file": file})
        assert response.status_code == 202
        return response.json()["id"]

    async def wait_for_job(self, id):
        async def get_finished_job():
            job = (await self.request("GET", f"/jobs/{id}")).json()
            return job.get("state") in ("done", "failed") and job

        return await wait_until(get_finished_job)

    async def assert_done(self, *ids):
        for id in ids:
            job = await self.wait_for_job(id)
            assert (job["state"], job["sha256"]) == ("done", compute_sha256(job["file"]))
            assert job["failures"] == 0


@pytest.fixture
def files(tmp_path):
    (tmp_path / "files").mkdir()
    files = Files(tmp_path / "files")
    yield files
    for pipe in files.pipes.values():
        os.close(pipe)


@pytest.fixture
def database(tmp_path):
    return tmp_path / "jobs.db"


@pytest.fixture
def command(files, database):
    return ["-m", "examples.jobs", files.directory, database, "--port", "0", "--workers", "2"]


@pytest.fixture
async def http():
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=TIMEOUT_SECONDS) as http:
        yield http


@pytest.fixture
async def api(supervisor, http, files, database, caplog):
    await supervisor.start_child(
        build_tree(
            files.directory, database, port=0, workers=2, backlog=BACKLOG, drain=TIMEOUT_SECONDS
        )
    )
    [port] = re.findall(r"Running on http://127\.0\.0\.1:(\d+)", caplog.text)
    return Api(http, int(port))


def read_job_states(database):
    with contextlib.closing(sqlite3.connect(database)) as db:
        return dict(db.execute("SELECT file, state FROM jobs"))


def get_pid(path):
    return otp.snapshot()[f"root/jobs/{path}"].pid


async def test_documented_command_computes_checksum(http, database):
    arguments = [
        database if word == "jobs.db" else word for word in read_documented_command("examples.jobs")
    ]
    async with open_service(*arguments) as (runner, port):
        api = Api(http, port)
        job = await api.wait_for_job(await api.submit_job("index.md"))
        assert (
            job["sha256"]
            == hashlib.sha256((PROJECT_ROOT / "docs/index.md").read_bytes()).hexdigest()
        )
        runner.send_signal(SIGTERM)
        assert await wait_for_exit_status(runner) == 0
    assert len(runner.stderr.splitlines()) == 1, "nothing is logged but the address"


async def test_full_backlog_gives_429_until_it_has_capacity(api, files):
    for name in "ab":
        await api.submit_job(files.create_pipe(name))
        await files.wait_for_reader(name)
    ids = [await api.submit_job(files.create_file(f"f{number}")) for number in range(BACKLOG)]
    response = await api.request("POST", "/jobs", json={"file": files.create_file("c")})
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    files.release_pipe("a")
    await api.assert_done(*ids)
    await api.assert_done(await api.submit_job("c"))
    files.release_pipe("b")


async def test_stop_finishes_running_jobs_and_starts_no_new_job(supervisor, api, files, database):
    for name in "ab":
        await api.submit_job(files.create_pipe(name))
        await files.wait_for_reader(name)
    await api.submit_job(files.create_file("c"))

    async def are_workers_stopping():
        return all(info.status == "stopping" for info in otp.snapshot(get_pid("queue/workers")))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(supervisor.terminate_child, "jobs")
        await wait_until(are_workers_stopping)
        files.release_pipe("a")
        files.release_pipe("b")
    assert read_job_states(database) == {"a": "done", "b": "done", "c": "queued"}


@pytest.mark.parametrize(
    ("signal", "status", "job_state"),
    [(SIGTERM, 1, "queued"), (SIGKILL, -SIGKILL, "running")],
    ids=["SIGTERM", "SIGKILL"],
)
async def test_next_run_finishes_interrupted_jobs(
    http, command, files, database, signal, status, job_state
):
    async with open_service(*command, "--drain", "1") as (runner, port):
        api = Api(http, port)
        ids = [
            await api.submit_job(name)
            for name in (*map(files.create_pipe, "ab"), files.create_file("c"))
        ]
        await files.wait_for_reader("a")
        await files.wait_for_reader("b")
        runner.send_signal(signal)
        assert await wait_for_exit_status(runner) == status  # Waits for the backup program too.
    assert read_job_states(database) == {"a": job_state, "b": job_state, "c": "queued"}
    async with open_service(*command) as (runner, port):
        await Api(http, port).assert_done(*ids)


async def test_failing_job_fails_after_three_crashes_without_affecting_others(api, files):
    with testing.allow_crashes(FileNotFoundError) as crashes:
        bad, good = await api.submit_job("missing"), await api.submit_job(files.create_file("good"))
        job = await api.wait_for_job(bad)
    assert (job["state"], job["failures"], len(crashes)) == ("failed", 3, 3)
    assert "FileNotFoundError" in job["error"]
    await api.assert_done(good, await api.submit_job(files.create_file("later")))


@pytest.mark.parametrize("killed_path", ["queue/workers/0", "queue/workers", "queue/store"])
async def test_kill_loses_no_job(api, files, killed_path):
    ids = [await api.submit_job(files.create_pipe(name)) for name in "ab"]
    await files.wait_for_reader("a")
    await files.wait_for_reader("b")
    # A worker that reports to a killed store crashes.
    with testing.allow_crashes(otp.OtpError):
        otp.send_exit(killed := get_pid(killed_path), otp.KILL)
        assert await killed.wait() is otp.KILLED
        files.release_pipe("a")
        files.release_pipe("b")
        await api.assert_done(*ids)


async def test_chaos_loses_no_accepted_job(api, files):
    ids = []
    workers = get_pid("queue/workers")
    async with testing.chaos(workers, seed=1, interval=0.02) as killed:
        while len(killed) < 6:
            response = await api.request(
                "POST", "/jobs", json={"file": files.create_file(f"f{len(ids)}")}
            )
            if response.status_code != 429:
                ids.append(response.json()["id"])
    await api.assert_done(*ids)


async def test_backup_program_is_restarted(api, files, database):
    copy = trio.Path(f"{database}.backup")
    await wait_until(copy.exists)
    await api.assert_done(await api.submit_job(files.create_file("a")))
    await copy.unlink()
    await testing.kill(get_pid("backup"), timeout=TIMEOUT_SECONDS)
    await wait_until(copy.exists)
    assert read_job_states(copy) == {"a": "done"}


async def test_invalid_requests_are_rejected(api, database):
    names = ["", "../jobs.db", "a/b", "..", "a\n", "'); DROP TABLE jobs; --", "x" * 101, 7]
    for body in [[], {}, *({"file": name} for name in names)]:
        response = await api.request("POST", "/jobs", json=body)
        assert (response.status_code, "plain file name" in response.text) == (400, True)
    assert (await api.request("POST", "/jobs", content="not JSON")).status_code == 400
    assert (await api.request("POST", "/jobs", json={"file": "x" * 2000})).status_code == 413
    for id in (1, 2**63):
        assert (await api.request("GET", f"/jobs/{id}")).status_code == 404
    assert read_job_states(database) == {}


async def test_stopped_store_gives_503(api):
    await otp.Supervisor.ref(otp.snapshot()["root/jobs"].pid).terminate_child("queue")
    assert (await api.request("GET", "/jobs/1")).status_code == 503


def test_missing_directory_gives_usage_error(tmp_path, database):
    result = run_python("-m", "examples.jobs", tmp_path / "missing", database, cwd=PROJECT_ROOT)
    assert result.returncode == 2
    assert "missing is not a directory" in result.stderr
