"""Real brokers and real nodes, which a test can kill, pause and restart."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading

import trio
import trustme

import trio_otp as otp
from tests.helpers.requirements import skip_unless_required
from tests.helpers.subprocesses import PROJECT_ROOT, Subprocess
from tests.helpers.waiting import TIMEOUT_SECONDS, wait_until, wait_until_sync
from trio_otp import cluster

KEY_PREFIX = "trio_otp:{default}:"
SHARED_KEYS = ("cluster", "leases", "nodes", "capacity", "names")
# Keeps the broker busy until `SCRIPT KILL`.
BUSY_SCRIPT = "while true do end"
# For tests that wait for a lease to expire. A live node survives a stall of 0.6 times its lease.
SHORT_LEASE = 2.5
# Below the ephemeral range, so that the kernel assigns none of them to another socket before a
# server has bound it, or while that server is down. Concurrent test runs start far apart.
_PORTS = range(20_000, 32_768)
_port_indexes = itertools.count(os.getpid() * 997)


def find_server_program():
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if program is None:
        message = (
            "needs valkey-server or redis-server on PATH: `apt install redis-server`, "
            "`brew install valkey` or `conda install -c conda-forge valkey-server`"
        )
        skip_unless_required("TRIO_OTP_REQUIRE_BROKER", message)
    return program


def find_free_port():
    """Return a port that is unused, and that this process has not been given recently."""
    for index in itertools.islice(_port_indexes, len(_PORTS)):
        port = _PORTS[index % len(_PORTS)]
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"cannot bind any port in {_PORTS}")


class Broker:
    """A server on its own loopback port, and a client that shares no code with the nodes."""

    def __init__(self, directory, *arguments, command=None):
        self.port = find_free_port()
        self._command = [
            *(command or [find_server_program(), "--save", ""]),
            *("--bind", "127.0.0.1", "--port", self.port, "--dir", directory, *arguments),
        ]
        self.start()
        self.address = f"127.0.0.1:{self.port}"
        self.first_run = f"first_run={self.get_info('server')['run_id']}"
        self.url = f"redis://{self.address}?{self.first_run}"

    def start(self):
        self.process = subprocess.Popen(list(map(str, self._command)), stdout=subprocess.DEVNULL)
        wait_until_sync(self._responds_to_ping, "the broker")

    def _responds_to_ping(self):
        assert self.process.poll() is None, "the broker exited"
        with contextlib.suppress(OSError, RuntimeError):
            return self.execute("PING")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    def _send_command(self, *words):
        words = [word if isinstance(word, bytes) else str(word).encode() for word in words]
        request = b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words)
        connection = socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)
        connection.sendall(request)
        return connection

    def execute(self, *words):
        with self._send_command(*words) as connection, connection.makefile("rb") as replies:
            return _read_reply(replies)

    def get_info(self, section):
        lines = self.execute("INFO", section).decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def get_incarnation(self, node):
        members = self.execute("HGETALL", f"{KEY_PREFIX}nodes")
        return node.encode() in members and members[members.index(node.encode()) - 1].decode()

    def get_inbox_key(self, node):
        return f"{KEY_PREFIX}inbox:{self.get_incarnation(node)}"

    def disconnect_clients(self):
        self.execute("CLIENT", "KILL", "TYPE", "normal")

    @contextlib.contextmanager
    def reply_busy(self):
        """Make the server reply BUSY to every command for the length of the block."""
        self.execute("CONFIG", "SET", "busy-reply-threshold", 10)
        with self._send_command("EVAL", BUSY_SCRIPT, 0):
            wait_until_sync(lambda: not self._responds_to_ping(), "a BUSY reply")
            yield
            self.execute("SCRIPT", "KILL")
            wait_until_sync(self._responds_to_ping, "the end of the script")
        self.execute("CONFIG", "SET", "busy-reply-threshold", 5000)


class TlsBroker(Broker):
    """It also listens with TLS, with a certificate for localhost."""

    def __init__(self, directory):
        authority, pem = trustme.CA(), directory / "server.pem"
        self.ca_path, self.tls_port = directory / "ca.pem", find_free_port()
        authority.cert_pem.write_to_path(self.ca_path)
        authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
        files = ("--tls-cert-file", pem, "--tls-key-file", pem)
        super().__init__(directory, "--tls-port", self.tls_port, "--tls-auth-clients", "no", *files)
        self.tls_url = (
            f"rediss://localhost:{self.tls_port}?ssl_ca_certs={self.ca_path}&{self.first_run}"
        )


class ReplicatedBroker(contextlib.ExitStack):
    """A primary, a replica, and a sentinel that monitors them as `main`."""

    def __init__(self, directory):
        super().__init__()
        self._directory = directory

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            servers = []
            for name in ("primary", "replica"):
                (self._directory / name).mkdir()
                options = ("--repl-diskless-sync-delay", 0)
                servers.append(stack.enter_context(Broker(self._directory / name, *options)))
            self.primary, self.replica = servers
            self.replica.execute("REPLICAOF", "127.0.0.1", self.primary.port)
            wait_until_sync(self._is_synchronized, "the replica")
            config = self._directory / "sentinel.conf"
            config.write_text(
                f"sentinel monitor main 127.0.0.1 {self.primary.port} 1\n"
                "sentinel down-after-milliseconds main 60000\n"
                "sentinel failover-timeout main 3000\n"
            )
            command = [shutil.which("valkey-sentinel"), config]
            if find_server_program().endswith("redis-server") or command[0] is None:
                command = [find_server_program(), config, "--sentinel"]
            self.sentinel = stack.enter_context(Broker(self._directory, command=command))
            wait_until_sync(self._is_replica_known, "the sentinel to find the replica")
            self.url = f"redis+sentinel://{self.sentinel.address}/main?{self.primary.first_run}"
            self.push(stack.pop_all())
        return self

    def _is_synchronized(self):
        return self.replica.get_info("replication").get("master_link_status") == "up"

    def _is_replica_known(self):
        replicas = self.sentinel.execute("SENTINEL", "REPLICAS", "main")
        return any(b"ok" in fields and b"slave" in fields for fields in replicas)

    def fail_over(self, kill_primary):
        """Have the sentinel promote the replica."""
        wait_until_sync(self._is_replica_known, "the sentinel to find the replica")
        # The timeout is long at all other times, so that no other fault causes a failover.
        set_timeout = ("SENTINEL", "SET", "main", "down-after-milliseconds")
        if kill_primary:
            self.sentinel.execute(*set_timeout, 1000)
            self.primary.kill()
        else:
            wait_until_sync(self._request_failover, "the sentinel to accept a failover")
        expected = [b"127.0.0.1", b"%d" % self.replica.port]
        command = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")
        wait_until_sync(lambda: self.sentinel.execute(*command) == expected, "the failover")
        self.sentinel.execute(*set_timeout, 60_000)
        self.primary, self.replica = self.replica, self.primary

    def _request_failover(self):
        with contextlib.suppress(RuntimeError):
            return self.sentinel.execute("SENTINEL", "FAILOVER", "main")

    def restore_replica(self):
        if self.replica.process.poll() is not None:
            self.replica.start()
        self.replica.execute("REPLICAOF", "127.0.0.1", self.primary.port)
        wait_until_sync(self._is_synchronized, "the replica")


def _read_reply(replies):
    line = replies.readline()
    kind, rest = line[:1], line[1:-2]
    if kind == b"+":
        return rest
    if kind == b":":
        return int(rest)
    if kind == b"$":
        return None if rest == b"-1" else replies.read(int(rest) + 2)[:-2]
    if kind == b"*":
        return [_read_reply(replies) for _ in range(int(rest))]
    raise RuntimeError(line)


class NodeProcess(Subprocess):
    """`python -m tests.cluster.<module> name url options`."""

    def __init__(self, name, url, module="servers", stdout=subprocess.PIPE, stdin=None, **options):
        command = [sys.executable, "-m", f"tests.cluster.{module}", name, url, json.dumps(options)]
        super().__init__(*command, cwd=PROJECT_ROOT, stdin=stdin, stdout=stdout)

    def pause(self):
        self.send_signal(signal.SIGSTOP)

    def resume(self):
        self.send_signal(signal.SIGCONT)


class NodeThread:
    """A tree that runs in its own thread and `trio.run`, so that a test can share its objects."""

    def __init__(self, children):
        self.events = []
        self._children = children
        self._started, self._stop_requested = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=trio.run, args=(self._run_tree,), daemon=True)

    async def _run_tree(self):
        with otp.events.subscribe(self.events.append):
            async with otp.open_supervisor(self._children):
                self._started.set()
                await trio.to_thread.run_sync(self._stop_requested.wait, abandon_on_cancel=True)

    def request_stop(self):
        self._stop_requested.set()

    async def stop(self):
        self.request_stop()
        with trio.CancelScope(shield=True):
            await wait_until(lambda: not self._thread.is_alive())

    async def __aenter__(self):
        self._thread.start()
        await wait_until(self._started.is_set)
        return self

    async def __aexit__(self, *error):
        await self.stop()


@contextlib.asynccontextmanager
async def join_with_peer(broker, **options):
    """Be the node `a` and a process that traps exits, once `b` is up. Yields the list of events."""
    events = []
    with trio.fail_after(2 * TIMEOUT_SECONDS), otp.events.subscribe(events.append):
        async with cluster.open_node("a", broker.url, **options), otp.open_mailbox(trap_exit=True):
            await cluster.wait_for_nodes("b")
            yield events


def get_details(events, kind):
    return [e.detail for e in events if isinstance(e, cluster.ClusterEvent) and e.kind == kind]


def count_dropped(events):
    return sum(e.count for e in events if isinstance(e, otp.events.MessagesDropped))
