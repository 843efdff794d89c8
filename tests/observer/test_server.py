"""The observer's server side, tested through real sockets."""

import contextlib
import gc
import json
import os
import socket
import stat
import tempfile
import weakref

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from trio_otp.observer import ObserverError, open_observer
from trio_otp.observer._client import fetch_details, fetch_report
from trio_otp.observer._protocol import PROTOCOL_VERSION
from trio_otp.observer._sockets import find_socket

TREE_REQUEST = b'{"version": %d}\n' % PROTOCOL_VERSION


class SecretServer(otp.GenServer):
    def __init__(self):
        self.password = "hunter" + "2"

    @otp.handler
    def ping(self):
        return "pong"

    @otp.handler
    async def block_forever(self, secret):
        await trio.sleep_forever()

    @otp.handler
    def crash(self):
        raise ValueError("boom")


async def request_report(path):
    return await trio.to_thread.run_sync(fetch_report, path)


async def request_details(path, name):
    return await trio.to_thread.run_sync(fetch_details, path, otp.whereis(name)._number)


async def read_last_message(stream):
    received = b"".join([chunk async for chunk in stream])
    return json.loads(received.splitlines()[-1])


@contextlib.asynccontextmanager
async def open_observed_tree(socket_path, *children, **options):
    async with (
        open_observer(socket_path, **options),
        otp.open_supervisor(children, max_restarts=1000) as supervisor,
    ):
        yield supervisor
        await supervisor.stop()


async def test_report_equals_the_snapshot(socket_path, mock_clock):
    async with open_observed_tree(
        socket_path, otp.child(SecretServer, name="secrets"), otp.supervisor([SecretServer])
    ):
        report = await request_report(socket_path)
        assert report.tree.to_dict() == otp.snapshot().to_dict()
    assert report.os_pid == os.getpid()


async def test_recent_crashes_are_bounded_and_hold_no_state(socket_path, caplog):
    caplog.set_level("CRITICAL", "trio_otp")  # A captured record would hold the state.
    states = []

    class TrackedServer(SecretServer):
        @otp.handler
        def crash(self):
            states.append(weakref.ref(self))
            super().crash()

    async with open_observed_tree(socket_path, otp.child(TrackedServer, name="secrets")):
        server = SecretServer.ref("secrets")
        for _ in range(60):
            with contextlib.suppress(otp.ProcessExited):
                await server.call(SecretServer.crash)
        report = await request_report(socket_path)
        assert (report.crash_count, len(report.crashes)) == (60, 50)
        crash = report.crashes[-1]
        assert (crash.path, crash.reason) == ("root/secrets", "ValueError: boom")
        assert crash.origin.startswith("test_server.py:")
        gc.collect()
        assert states[-2]() is None


async def test_details_show_the_stack_and_no_values(socket_path):
    async with open_observed_tree(socket_path, otp.child(SecretServer, name="secrets")):
        assert (await request_details(socket_path, "secrets"))["stack"] == ["waiting for a message"]
        SecretServer.ref("secrets").cast(SecretServer.block_forever, "swordfish")
        await wait_all_tasks_blocked()
        details = await request_details(socket_path, "secrets")
        assert await trio.to_thread.run_sync(fetch_details, socket_path, 999) is None
    assert "handling block_forever" in details["about"]
    assert details["stack"][0].startswith("SecretServer.block_forever ")
    assert details["state"] == ["password: str"]
    assert "swordfish" not in str(details)
    assert "hunter2" not in str(details)


async def test_function_stack_includes_only_its_own_tasks(socket_path):
    async def run_helper():
        await trio.sleep_forever()

    async def run_other_process():
        await trio.sleep_forever()

    async def run_parent(task_status):
        async with otp.open_supervisor([run_other_process]), trio.open_nursery() as nursery:
            nursery.start_soon(run_helper)
            task_status.started()

    async with open_observed_tree(socket_path, otp.child(run_parent, name="owner")):
        stack = "\n".join((await request_details(socket_path, "owner"))["stack"])
    assert "<locals>.run_helper" in stack
    assert "<locals>.run_other_process" not in stack


async def test_show_state_shows_fields_or_format_status(socket_path):
    class CustomStatusServer(SecretServer):
        def format_status(self, reason):
            return "locked\x1b[2J"

    children = otp.child(SecretServer, name="secrets"), otp.child(CustomStatusServer, name="custom")
    async with open_observed_tree(socket_path, *children, show_state=True):
        SecretServer.ref("secrets").cast(
            SecretServer.block_forever, None
        )  # A busy server is shown too.
        assert (await request_details(socket_path, "secrets"))["state"] == ["password = 'hunter2'"]
        assert (await request_details(socket_path, "custom"))["state"] == [r"'locked\x1b[2J'"]
        assert otp.snapshot()["root/custom"].handled == 0


async def test_error_in_details_fails_only_that_request(socket_path, caplog):
    class RaisingGetattrServer(SecretServer):
        __slots__ = ("unset",)

        def __getattr__(self, name):
            raise RuntimeError("raising")

    async with open_observed_tree(socket_path, otp.child(RaisingGetattrServer, name="raising")):
        with pytest.raises(ObserverError, match="it raised RuntimeError"):
            await request_details(socket_path, "raising")
        assert (await request_report(socket_path)).tree.healthy
    assert "the observer raised" in caplog.text


@pytest.mark.parametrize(
    ("request_bytes", "expected_error"),
    [
        (b"GET / HTTP/1.1\n", "malformed"),
        (b"\xff\xfe\n", "malformed"),
        (b"[" * 1024, "malformed"),
        (b'{"version": %d, "pid": "root"}\n' % PROTOCOL_VERSION, "malformed"),
        (b'{"version": 99}\n', "versions differ"),
    ],
    ids=["text", "binary", "too long", "bad pid", "version"],
)
async def test_malformed_request_is_rejected(socket_path, request_bytes, expected_error):
    async with open_observed_tree(socket_path), await trio.open_unix_socket(socket_path) as stream:
        await stream.send_all(request_bytes)
        assert expected_error in (await read_last_message(stream))["error"]


async def test_stalled_or_disconnected_client_does_not_affect_the_application(
    socket_path, mock_clock, caplog
):
    async with open_observed_tree(
        socket_path, otp.child(SecretServer, name="secrets")
    ) as supervisor:
        for _ in range(3000):  # Far more than a socket's buffer holds.
            supervisor.temporary.start_soon(trio.sleep_forever, name="x" * 200)
        disconnected, stalled = [await trio.open_unix_socket(socket_path) for _ in range(2)]
        async with stalled:
            for stream in (disconnected, stalled):
                await stream.send_all(TREE_REQUEST)
                await stream.receive_some(1)
                await wait_all_tasks_blocked()
                mock_clock.jump(20)
            await disconnected.aclose()
            assert await SecretServer.ref("secrets").call(SecretServer.ping) == "pong"
            await wait_all_tasks_blocked()
            mock_clock.jump(60)
            await wait_all_tasks_blocked()
            assert b'"end"' not in b"".join([chunk async for chunk in stalled])
        assert len((await request_report(socket_path)).tree) == 3002
    assert not caplog.records


async def test_idle_clients_are_limited_and_time_out(socket_path, mock_clock):
    async with open_observed_tree(socket_path), contextlib.AsyncExitStack() as stack:
        for _ in range(16):
            await stack.enter_async_context(await trio.open_unix_socket(socket_path))
        with pytest.raises(ObserverError, match="limit of 16 concurrent requests"):
            await request_report(socket_path)
        mock_clock.jump(5)
        await wait_all_tasks_blocked()
        assert (await request_report(socket_path)).tree.healthy


async def test_application_runs_while_a_large_tree_is_read(socket_path):
    async with open_observed_tree(socket_path) as supervisor:
        pool = await supervisor.start_child(otp.dynamic_supervisor(name="pool"))
        for _ in range(5000):
            otp.DynamicSupervisor.ref("pool").temporary.start_soon(trio.sleep_forever)
        async with await trio.open_unix_socket(socket_path) as stream:
            await stream.send_all(TREE_REQUEST)
            received = await stream.receive_some()
            await supervisor.terminate_child(pool)
            received += b"".join([chunk async for chunk in stream])
    *batches, end = map(json.loads, received.splitlines())
    assert "end" in end
    assert 0 < sum(len(batch["rows"]) for batch in batches) < 5000


async def test_rate_limiter_delays_the_next_request(socket_path, mock_clock):
    async with open_observed_tree(socket_path):
        await request_report(socket_path)
        async with await trio.open_unix_socket(socket_path) as stream:
            await stream.send_all(TREE_REQUEST)
            await wait_all_tasks_blocked()
            assert not stream.socket.is_readable()
            mock_clock.jump(5)
            assert "end" in await read_last_message(stream)


async def test_socket_is_private_and_removed_on_exit(socket_path):
    umask = os.umask(0)
    try:
        async with open_observer(socket_path) as path:
            assert path == socket_path
            assert stat.S_IMODE(socket_path.stat().st_mode) == 0o600
    finally:
        os.umask(umask)
    assert not socket_path.exists()


async def test_body_error_propagates_unwrapped(socket_path):
    with pytest.raises(KeyError) as raised:
        async with open_observer(socket_path):
            raise KeyError("from the body")
    assert raised.value.__context__ is None
    assert not socket_path.exists()


async def test_only_a_stale_socket_is_replaced(socket_path):
    async def assert_rejected(path, cause):
        with pytest.raises(ObserverError, match=cause):
            async with open_observer(path):
                pass

    socket_path.write_text("existing data")
    await assert_rejected(socket_path, "is not a socket")
    assert socket_path.read_text() == "existing data"
    socket_path.unlink()
    await assert_rejected(socket_path / "missing" / "app.sock", "No such file")
    await assert_rejected(socket_path.with_name("x" * 200), "too long")
    with socket.socket(socket.AF_UNIX) as stale_socket:
        stale_socket.bind(str(socket_path))
    async with open_observer(socket_path):
        await assert_rejected(socket_path, "another process is listening")
        assert (await request_report(socket_path)).os_pid == os.getpid()


async def test_find_socket_searches_the_default_directory(socket_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(socket_path.parent))
    with pytest.raises(ObserverError, match="no application is listening"):
        find_socket()
    async with open_observer() as path:
        with socket.socket(socket.AF_UNIX) as stale_socket:
            stale_socket.bind(str(path.with_name("1.sock")))
        assert find_socket() == path
        async with open_observer(path.with_name("2.sock")):
            with pytest.raises(ObserverError, match="several applications"):
                find_socket()
    path.parent.chmod(0o755)
    with pytest.raises(ObserverError, match="only this user can open"):
        async with open_observer():
            pass


def test_client_error_names_the_cause(socket_path):
    with pytest.raises(ObserverError, match=r"cannot connect .* No such file"):
        fetch_report(socket_path)
    with socket.socket(socket.AF_UNIX) as unresponsive_socket:
        unresponsive_socket.bind(str(socket_path))
        unresponsive_socket.listen()
        with pytest.raises(ObserverError, match="event loop may be blocked"):
            fetch_report(socket_path, timeout=0.01)
