"""Nodes that start, leave and are replaced while the cluster is in use."""

import collections
import contextlib
import json
import subprocess
import textwrap
import threading
import time

import pytest
import trio

import trio_otp as otp
from tests.helpers.subprocesses import start_python
from tests.helpers.waiting import wait_until
from trio_otp import cluster

from .harness import SHORT_LEASE, NodeProcess, NodeThread, count_dropped
from .servers import LEADER

RECEIVER = otp.Remote("receiver", "b")


def test_rolling_deploy_accounts_for_every_message(broker):
    report = collections.defaultdict(list)

    def start_node(name, release):
        node = NodeProcess(name, broker.url, "shop_node", stdin=subprocess.PIPE, release=release)
        return stack.enter_context(node)

    def wait_for_load(node):
        for _ in range(3):
            node.wait_for_line("loaded")

    def stop_node(node):
        assert node.popen.poll() is None, "a node has stopped without a request"
        node.popen.stdin.close()
        result = node.wait_for_exit()
        assert result.returncode == 0, result.stderr
        for key, values in json.loads(result.stdout_lines[-1]).items():
            report[key] += values

    with contextlib.ExitStack() as stack:
        nodes = {"a": start_node("a", 1)}
        wait_for_load(nodes["a"])  # It has the singleton, so the first replacement moves that.
        nodes |= {name: start_node(name, 1) for name in "bc"}
        for name in "bc":
            wait_for_load(nodes[name])
        for name in "abc":
            stop_node(nodes[name])
            nodes[name] = start_node(name, 2)
            wait_for_load(nodes[name])
        for node in nodes.values():
            stop_node(node)

    handled, casts = set(report["handled"]), set(report["casts"])
    assert (report["problems"], len(handled)) == ([], len(report["handled"]))
    assert len(casts - handled) == sum(report["dropped_counts"]) > 0
    assert handled - casts == set(report["completed_calls"])
    failures = {tuple(failure[1:]) for failure in report["failed_calls"]}
    assert (False, "TypeError", False) in failures
    assert not [begun for _, _, begun in failures if begun]
    assert {name for is_singleton, name, _ in failures if is_singleton} <= {"TypeError"}
    print(f"{len(casts):,} casts, {len(casts - handled):,} dropped, {len(handled - casts):,} calls")


class Receiver(otp.GenServer, graceful=True):
    def __init__(self, received):
        self.received = received

    def handle_cast(self, request):
        self.received.append(request)


@pytest.mark.parametrize("leaving", ["receiver", "both"])
@pytest.mark.parametrize("attempt", range(3))
async def test_orderly_leave_handles_or_reports_every_cast(broker, leaving, attempt):
    received, events, sent_count = [], [], 0
    children = [otp.child(Receiver, received, name="receiver"), cluster.node("b", broker.url)]
    with otp.events.subscribe(events.append):
        async with NodeThread(children) as b, cluster.open_node("a", broker.url):
            with contextlib.suppress(otp.NoProcess):
                while leaving == "receiver" or sent_count < 5000 + 20 * attempt:
                    await otp.cast_wait(RECEIVER, sent_count)
                    sent_count += 1
                    if sent_count == 5000:
                        b.request_stop()
    assert received == list(range(len(received)))
    assert len(received) + count_dropped(events + b.events) == sent_count


async def test_delivered_large_cast_is_not_reported_dropped(broker):
    received, events = [], []
    children = [otp.child(Receiver, received, name="receiver"), cluster.node("b", broker.url)]
    with otp.events.subscribe(events.append):
        async with NodeThread(children) as b, cluster.open_node("a", broker.url):
            otp.cast(RECEIVER, bytes(100_000))
            await wait_until(lambda: received)
            await b.stop()
            await wait_until(lambda: not cluster.nodes())
    assert (len(received), count_dropped(events)) == (1, 0)


async def test_unsent_call_to_leaving_node_has_not_begun(broker):
    async with (
        NodeThread([cluster.node("b", broker.url)]) as b,
        cluster.open_node("a", broker.url),
    ):
        b.request_stop()
        while broker.get_incarnation("b"):  # The event loop is blocked, so this node sees nothing.
            pass
        with pytest.raises(otp.ProcessExited, match="NOCONNECTION") as raised:
            await otp.call(RECEIVER, 1)
        assert not raised.value.begun


SLOW_APPLICATION = """
    import sys, trio, trio_otp as otp

    class Database(otp.GenServer):
        async def init(self):
            await trio.to_thread.run_sync(sys.stdin.readline)

    class Api(otp.GenServer):
        count = 0

        def handle_cast(self, number):
            assert number == self.count
            self.count += 1

        def handle_call(self, request, caller):
            return otp.Reply(self.count)

    tree = [otp.child(Database, name="database"), otp.child(Api, name="api")]
"""


async def test_requests_wait_for_name_while_application_starts(broker, tmp_path):
    (tmp_path / "service.py").write_text(textwrap.dedent(SLOW_APPLICATION))
    command = ["-m", "trio_otp", "run", "service:tree", "--node", "b", "--cluster", broker.url]
    api, sent_count = otp.Remote("api", "b"), 0
    with start_python(*command, cwd=tmp_path, stdin=subprocess.PIPE) as program:
        async with cluster.open_node("a", broker.url), trio.open_nursery() as nursery:
            await cluster.wait_for_nodes("b")

            @nursery.start_soon
            async def call_absent_name():
                with pytest.raises(otp.NoProcess):
                    await otp.call(otp.Remote("absent", "b"), 1, timeout=30)
                assert program.popen.stdin.closed

            with pytest.raises(otp.MailboxFull):  # The waiting messages are bounded.
                while True:
                    otp.cast(api, sent_count)
                    sent_count += 1
                    await trio.lowlevel.checkpoint()
            program.popen.stdin.close()
            assert await otp.call(api, "count", timeout=30) == sent_count


class Leader(otp.GenServer):
    def __init__(self, history, terminate_seconds):
        self.history, self.terminate_seconds = history, terminate_seconds

    def init(self):
        self.history.append(("started", cluster.this_node()))

    @otp.handler
    def record_node(self, index):
        self.history.append(index)
        return cluster.this_node()

    @otp.handler(raises=otp.NoProcess)
    async def call_absent_server(self):
        self.history.append("called")
        await otp.call("absent", 1)

    async def terminate(self, reason):
        await trio.sleep(self.terminate_seconds)
        self.history.append(("stopped", cluster.this_node()))


def make_leader_node(name, broker, history, *other_children, terminate_seconds=0):
    singleton = cluster.singleton(otp.child(Leader, history, terminate_seconds, name=LEADER))
    return NodeThread([cluster.node(name, broker.url), singleton, *other_children])


async def test_call_with_wait_for_restart_waits_through_handover(broker):
    history, nodes = [], []

    async def block_event_loop():
        while True:  # A loaded standby needs longer than one round trip to claim the name.
            time.sleep(0.03)  # noqa: ASYNC251
            await trio.lowlevel.checkpoint()

    async with (
        make_leader_node("a", broker, history, terminate_seconds=0.3) as old_node,
        make_leader_node("b", broker, history, block_event_loop),
        cluster.open_node("client", broker.url),
    ):
        leader = Leader.ref(LEADER)
        with pytest.raises(otp.NoProcess, match="absent"):
            await leader.call(Leader.call_absent_server, wait_for_restart=True)
        old_node.request_stop()
        while "b" not in nodes:
            nodes.append(await leader.call(Leader.record_node, len(nodes), wait_for_restart=True))
    assert [entry for entry in history if type(entry) is not tuple] == [
        "called",
        *range(len(nodes)),
    ]


async def test_handover_with_no_standby_ends_after_two_leases(broker):
    history, leader = [], Leader.ref(LEADER)
    async with (
        cluster.open_node("client", broker.url, lease=SHORT_LEASE),
        trio.open_nursery() as nursery,
    ):
        async with make_leader_node("a", broker, history):
            await wait_until(lambda: otp.whereis(LEADER))
        await wait_until(lambda: not cluster.nodes())
        with pytest.raises(otp.NoProcess):
            await leader.call(Leader.record_node, "does not wait")
        with pytest.raises(otp.NoProcess):
            otp.send(LEADER, "does not wait")
        with pytest.raises(otp.CallTimeout):
            await leader.call(Leader.record_node, "times out", timeout=0, wait_for_restart=True)
        nursery.start_soon(leader.cast_wait, Leader.record_node, "waits")
        async with make_leader_node("b", broker, history):
            await wait_until(lambda: "waits" in history)
        await wait_until(lambda: not cluster.nodes())
        with pytest.raises(otp.NoProcess, match=r"Global\(key='leader'\)"):
            await leader.call(Leader.record_node, "expires", timeout=30, wait_for_restart=True)
    assert [entry for entry in history if type(entry) is str] == ["waits"]


async def test_stopping_tree_claims_no_singleton(broker):
    history, is_draining, may_stop = [], threading.Event(), threading.Event()

    async def drain_requests():
        await otp.stop_requested()
        is_draining.set()
        await wait_until(may_stop.is_set)

    drainer = otp.child(drain_requests, shutdown=30)
    async with (
        make_leader_node("a", broker, history) as old_node,
        make_leader_node("b", broker, history, drainer) as draining_node,
    ):
        draining_node.request_stop()
        await wait_until(is_draining.is_set)
        await old_node.stop()
        await wait_until(lambda: any("a leave" in str(event) for event in draining_node.events))
        async with make_leader_node("c", broker, history):
            may_stop.set()
    assert history == [("started", "a"), ("stopped", "a"), ("started", "c"), ("stopped", "c")]
