"""Credentials, TLS, node names and leaving."""

import signal
import ssl
import sys
from functools import partial

import pytest
import trio

import trio_otp as otp
from tests.helpers.subprocesses import PROJECT_ROOT, run_python
from tests.helpers.waiting import wait_until
from trio_otp import cluster

from .harness import (
    SHORT_LEASE,
    Broker,
    NodeProcess,
    find_free_port,
    find_server_program,
    get_details,
    join_with_peer,
)
from .servers import LEADER, Worker


async def try_join(url, name="a", **options):
    async with cluster.open_node(name, url, **options):
        return cluster.this_node() == name


def test_invalid_names_and_options_raise():
    for name, options in [
        ("", {}),
        ("a\n", {}),
        ("a", {"cluster": "x}y"}),
        ("a", {"lease": 0}),
        ("a", {"lease": float("nan")}),
        ("a", {"backlog": 1}),
    ]:
        with pytest.raises(ValueError, match="must be"):
            cluster.node(name, "host:1", **options)
    with pytest.raises(TypeError, match="no option 'leese'"):
        cluster.node("a", "host:1", leese=1)
    with pytest.raises(ValueError, match="needs a global name"):
        cluster.singleton(Worker)
    assert "hunter2" not in repr(cluster.node("a", "redis://:hunter2@host").args)


async def test_node_functions_require_node():
    with pytest.raises(RuntimeError, match="open_node"):
        await cluster.wait_for_nodes()


async def test_virtual_clock_is_refused(autojump_clock, tmp_path):
    with pytest.raises(RuntimeError, match="virtual clock"):
        await try_join(f"unix://{tmp_path}/none")


async def test_url_spellings_connect(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s")
    with Broker(directory, "--unixsocket", directory / "s") as broker:
        address = broker.address
        for url in (
            address,
            f"redis://{address}/",
            f"valkey://{address}",
            f"unix://{directory}/s",
            f"{directory}/s",
        ):
            assert await try_join(url)
        for url in (f"redis://{address}/3", f"unix://{directory}/s?db=3"):
            async with cluster.open_node("a", url):
                assert list(broker.get_info("keyspace")) == ["db3"]
        with pytest.raises(cluster.JoinFailed, match="out of range"):
            await try_join(f"{address}/999")


async def test_absent_or_frozen_broker_fails_join(broker, caplog):
    with pytest.raises(cluster.JoinFailed, match=r"127\.0\.0\.1.*ConnectionRefusedError"):
        await try_join(f"127.0.0.1:{find_free_port()}")
    assert not caplog.records
    broker.process.send_signal(signal.SIGSTOP)
    with pytest.raises(cluster.JoinFailed, match=r"did not respond within connect_timeout=0\.2 s"):
        await try_join(broker.url, connect_timeout=0.2)


@pytest.mark.parametrize(
    ("reply", "pattern"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak"),
        (b"* OK IMAP ready\r\n", "does not speak"),
        (b"+OK POP3 ready\r\n", "does not speak"),
        (b"-ERR unknown command 'HELLO', with args: 'hunter2'\r\n", "lacks a command"),
        (b"%7\r\n$6\r\nser", "connection was closed"),
    ],
)
async def test_other_protocol_fails_join(nursery, reply, pattern):
    async def serve(stream):
        await stream.receive_some()
        await stream.send_all(reply)

    [listener] = await nursery.start(partial(trio.serve_tcp, serve, 0, host="127.0.0.1"))
    with pytest.raises(cluster.JoinFailed, match=pattern) as raised:
        await try_join(f":hunter2@127.0.0.1:{listener.socket.getsockname()[1]}")
    assert "hunter2" not in str(raised.value)


async def test_invalid_socket_path_fails_join():
    for url in ("/no/such/socket", "/" + "long" * 100, "unix:///a%00b"):
        with pytest.raises(cluster.JoinFailed):
            await try_join(url)


async def test_passwords_and_acl_users(broker, caplog):
    caplog.set_level("DEBUG")
    commands = (
        "+select +info +script|load +evalsha +xread +time +exists +del +pexpireat +xadd +xtrim "
        "+xdel +hget +hmget +hgetall +hkeys +hexists +hset +hdel +hincrby +zadd +zrem +zscore "
        "+zrange +zrangebyscore"
    )
    broker.execute("ACL", "SETUSER", "app", "on", ">p@ss/hunter2", "~trio_otp:*", *commands.split())
    broker.execute("ACL", "SETUSER", "weak", "on", ">hunter2", "~other:*", "+@all")
    broker.execute("CONFIG", "SET", "requirepass", "hunter2")
    address = f"{broker.address}?{broker.first_run}"
    assert await try_join(f"redis://:hunter2@{address}")
    assert commands in (PROJECT_ROOT / "docs/cluster.md").read_text()
    url = f"redis://app:p%40ss%2Fhunter2@{address}"
    with NodeProcess("b", url, leader=True, backlog=1024):
        async with cluster.open_node("a", url):
            await wait_until(lambda: otp.whereis(LEADER))
            for _ in range(3):  # Each fills the inbox, which must then be trimmed.
                assert await otp.call(LEADER, "x" * 2000) == ("b", "x" * 2000)
            with pytest.raises(cluster.JoinFailed, match="in use"):
                await trio.to_thread.run_sync(trio.run, try_join, url, "b")
    for credentials, pattern in [
        ("", "requires a password"),
        (":hunter22@", "refused the user name or the password"),
        ("weak:hunter2@", "ACL forbids"),
    ]:
        with pytest.raises(cluster.JoinFailed, match=pattern) as raised:
            await try_join(f"redis://{credentials}{address}")
        assert "hunter2" not in str(raised.value)
    assert "hunter2" not in caplog.text


async def test_tls_verifies_authority_and_host_name(tls_broker):
    url, port = tls_broker.tls_url, tls_broker.tls_port
    assert await try_join(f"{url}&ssl_cert_reqs=required&ssl_check_hostname=true")
    with NodeProcess("b", url, leader=True):
        async with cluster.open_node("a", url):
            await wait_until(lambda: otp.whereis(LEADER))
            large = "x" * (7 << 20)  # More than a socket accepts at once.
            assert await otp.call(LEADER, large, timeout=30) == ("b", large)
    context = ssl.create_default_context(cafile=tls_broker.ca_path)
    assert await try_join(f"valkeys://localhost:{port}", ssl_context=context)
    with pytest.raises(cluster.JoinFailed, match="mismatch"):
        await try_join(url.replace("localhost", "127.0.0.1"))
    with pytest.raises(cluster.JoinFailed, match="certificate verify failed"):
        await try_join(f"rediss://localhost:{port}")


@pytest.mark.parametrize("protocol", [2, 3])
async def test_redis_py_options_take_effect(broker, protocol):
    options = f"protocol={protocol}&client_name=app&socket_timeout=2&socket_keepalive=True"
    url = f"{broker.url}&{options}&health_check_interval=30&socket_connect_timeout=4"
    events = []
    with NodeProcess("b", url, leader=True), otp.events.subscribe(events.append):
        async with cluster.open_node("a", url, lease=60):
            await wait_until(lambda: otp.whereis(LEADER))
            assert await otp.call(LEADER, 1) == ("b", 1)
            clients = broker.execute("CLIENT", "LIST").decode().splitlines()
            assert sum(" name=app " in c and f" resp={protocol}" in c for c in clients) == 4
            broker.process.send_signal(signal.SIGSTOP)
            [detail, *_] = await wait_until(lambda: get_details(events, "disconnected"))
            assert "socket_timeout=2 s" in detail


def test_import_loads_no_test_framework():
    code = "import sys, trio_otp.cluster; print('pytest' in sys.modules)"
    assert run_python("-c", code).stdout_lines == ["False"]


async def test_node_name_is_refused_in_use_and_awaited_after_crash(broker):
    with NodeProcess("b", broker.url, lease=SHORT_LEASE) as b:
        async with join_with_peer(broker):
            with pytest.raises(RuntimeError, match="the node a already"):
                await try_join(broker.url, "c")
        with pytest.raises(cluster.JoinFailed, match="'b' is in use"):
            await try_join(broker.url, "b")
        assert await try_join(broker.url, "b", cluster="another")
        b.kill()
        assert await try_join(broker.url, "b")


async def test_other_wire_version_fails_join(broker):
    with NodeProcess("b", broker.url):
        await wait_until(lambda: broker.execute("DBSIZE"))
        broker.execute("HSET", "trio_otp:{default}:cluster", "version", 1)
        with pytest.raises(cluster.JoinFailed, match="wire version"):
            await try_join(broker.url)


async def test_leave_flushes_outbox_and_stops_owners(shared_broker):
    reasons = []

    class Owner(otp.GenServer):
        def terminate(self, reason):
            reasons.append((reason, cluster.fencing_token(LEADER) > 0))

    async with cluster.open_node("a", shared_broker.url):
        await cluster.wait_for_nodes("b")
        await otp.start(Owner, name=LEADER)
        for number in range(10_000):
            otp.cast(otp.Remote("worker", "b"), number)
    assert reasons == [(otp.SHUTDOWN, True)]
    async with join_with_peer(shared_broker):
        received = await Worker.ref(otp.Remote("worker", "b")).call(Worker.pop_received)
        assert received == list(range(10_000))


async def test_no_keys_remain_after_leave_or_crash(broker):
    async with cluster.open_node("a", broker.url):
        await otp.start(Worker, name=LEADER)
    assert broker.execute("KEYS", "*") == []
    with NodeProcess("b", broker.url, lease=1, leader=True):
        await wait_until(lambda: broker.execute("HLEN", "trio_otp:{default}:names") == 2)
        assert all(key.startswith(b"trio_otp:{default}:") for key in broker.execute("KEYS", "*"))
    await wait_until(lambda: broker.execute("KEYS", "*") == [])


async def test_open_broker(monkeypatch, tmp_path):
    find_server_program()
    async with cluster.open_broker() as url:
        assert await try_join(url)
    with pytest.raises(cluster.JoinFailed, match="ConnectionRefusedError"):
        await try_join(url)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="apt install"):
        async with cluster.open_broker():
            pass


async def test_run_command_joins_and_leaves_on_sigint(broker):
    command = [sys.executable, "-c", "from trio_otp._cli import main; main()", "run"]
    command += ["tests.cluster.servers:tree", "--node", "b", "--cluster", broker.url]
    async with trio.open_nursery() as nursery:
        program = await nursery.start(
            partial(trio.run_process, command, cwd=PROJECT_ROOT, check=False)
        )
        async with join_with_peer(broker) as events:
            await wait_until(lambda: otp.whereis(LEADER))
            assert await otp.call(LEADER, 1) == ("b", 1)
            program.send_signal(signal.SIGINT)
            assert await wait_until(lambda: get_details(events, "node_down")) == ["sees b leave"]


INTERRUPTED = """
import signal, sys, trio, trio_otp as otp
from trio_otp import cluster

class Owner(otp.GenServer):
    def terminate(self, reason):
        print(reason)

def raise_sigint_in_parser(frame, event, argument):
    if frame.f_code.co_name == "_parse_reply":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)

async def main():
    children = [cluster.node("a", sys.argv[1]), otp.child(Owner, name=otp.Global("owner"))]
    async with otp.open_supervisor(children) as sup:
        sys.setprofile(raise_sigint_in_parser)
        await sup.wait()

try:
    trio.run(main)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_sigint_in_reply_parser_stops_tree_in_order(broker):
    assert run_python("-c", INTERRUPTED, broker.url).stdout_lines == ["SHUTDOWN", "interrupted"]
    assert broker.execute("KEYS", "*") == []


async def test_node_with_backoff_waits_for_broker(broker):
    broker.kill()
    spec = otp.child(cluster.node("a", broker.url), backoff=otp.Backoff(0.01, 0.1))
    retries = []

    def start_broker(event):
        if isinstance(event, otp.events.SupervisorDecided) and not retries:
            retries.append(event.reason)
            broker.start()

    with otp.events.subscribe(start_broker):
        async with otp.open_supervisor([spec]):
            assert broker.get_incarnation("a")
    assert isinstance(retries[0], cluster.JoinFailed)
