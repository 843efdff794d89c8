"""One fault at a time, and its exact consequences."""

import signal
import time

import pytest
import trio

import trio_otp as otp
from tests.helpers.waiting import TIMEOUT_SECONDS, wait_until
from trio_otp import cluster

from .harness import (
    SHORT_LEASE,
    Broker,
    NodeProcess,
    get_details,
    join_with_peer,
)
from .servers import LEADER, Worker, make_leader_spec

REMOTE_WORKER = otp.Remote("worker", "b")
worker = Worker.ref(REMOTE_WORKER)


async def test_killed_node_fails_calls_links_and_monitors_after_last_message(broker):
    with NodeProcess("b", broker.url, lease=SHORT_LEASE) as b:
        async with join_with_peer(broker), trio.open_nursery() as nursery:
            pid = await cluster.resolve(REMOTE_WORKER)
            monitor = otp.monitor(pid)
            otp.link(pid)
            cluster.monitor_nodes()
            assert await otp.receive() == cluster.NodeUp("b")

            @nursery.start_soon
            async def call_without_timeout():
                with pytest.raises(otp.ProcessExited) as raised:
                    await worker.call(Worker.defer, timeout=float("inf"))
                assert (raised.value.reason, raised.value.begun) == (otp.NOCONNECTION, True)

            while not await worker.call(Worker.get_waiting_flags):
                pass
            await worker.call(Worker.send_numbers, otp.self_pid(), 1000, False)
            b.kill()
            assert [await otp.receive() for _ in range(1003)] == [
                *range(1000),
                otp.Down(monitor, pid, otp.NOCONNECTION),
                otp.Exited(pid, otp.NOCONNECTION),
                cluster.NodeDown("b"),
            ]
            assert (cluster.nodes(), pid.alive) == ([], False)
            with NodeProcess("b", broker.url):
                assert await otp.receive() == cluster.NodeUp("b")
                assert await cluster.resolve(REMOTE_WORKER) != pid
                with pytest.raises(otp.ProcessExited):
                    await otp.call(pid, "the old pid refers to no new process")


async def test_disconnect_ends_incarnation_and_node_rejoins(broker):
    with NodeProcess("b", broker.url):
        async with join_with_peer(broker) as events:
            owner = (await otp.start(Worker, name=LEADER)).pid
            token, old = cluster.fencing_token(LEADER), broker.get_incarnation("a")
            cluster.monitor_nodes()
            broker.disconnect_clients()
            assert await owner.wait() is otp.NOCONNECTION
            assert await otp.receive(cluster.NodeDown) == cluster.NodeDown("b")
            assert "is disconnected" in get_details(events, "disconnected")[0]
            await wait_until(lambda: cluster.nodes() and broker.get_incarnation("a") != old)
            await otp.start(Worker, name=LEADER)
            assert cluster.fencing_token(LEADER) > token


@pytest.mark.parametrize("last_command", ["evalsha", "xread"])
async def test_idle_node_detects_loss_of_either_connection(broker, last_command):
    async with cluster.open_node("a", broker.url):
        old = broker.get_incarnation("a")

        def find_clients():
            lines = broker.execute("CLIENT", "LIST").decode().splitlines()
            return [line for line in lines if f" cmd={last_command} " in line]

        await wait_until(find_clients)
        [client] = find_clients()
        assert broker.execute("CLIENT", "KILL", "ID", client.split()[0].removeprefix("id=")) == 1
        await wait_until(lambda: broker.get_incarnation("a") != old)


async def test_singleton_moves_when_node_leaves_or_crashes(broker):
    async def wait_for_leader(node):
        await wait_until(lambda: (pid := otp.whereis(LEADER)) and pid.path.endswith(node))
        return await Worker.ref(LEADER).call(Worker.get_token)

    with NodeProcess("b", broker.url, lease=SHORT_LEASE, leader=True) as b:
        async with join_with_peer(broker) as events:
            first = await wait_for_leader("@b")
            with NodeProcess("c", broker.url, lease=SHORT_LEASE, leader=True) as c:
                await cluster.wait_for_nodes("c")
                b.send_signal(signal.SIGTERM)
                second = await wait_for_leader("@c")
                async with otp.open_supervisor([make_leader_spec()], max_restarts=0):
                    c.kill()
                    third = await wait_for_leader(")")
                    # Losing the name is not a restart, or it would exceed max_restarts.
                    pid = otp.whereis(LEADER)
                    broker.disconnect_clients()
                    assert await pid.wait() is otp.NOCONNECTION
                    fourth = await wait_for_leader(")")
            assert [node for node, _ in (first, second, third, fourth)] == ["b", "c", "a", "a"]
            assert first[1] < second[1] < third[1] < fourth[1]
            assert not [event for event in events if getattr(event, "crashed", False)]


async def test_singleton_crash_counts_against_its_supervisor(broker):
    class FailingServer(otp.GenServer):
        def init(self):
            raise ValueError("no start")

    class IgnoringServer(otp.GenServer):
        def init(self):
            return otp.IGNORE

    async with cluster.open_node("a", broker.url):
        with pytest.raises(otp.MaxRestartsExceeded, match="on purpose"):
            async with otp.open_supervisor([make_leader_spec()], max_restarts=1):
                while True:
                    await wait_until(lambda: otp.whereis(LEADER))
                    with pytest.raises(otp.ProcessExited):
                        await Worker.ref(LEADER).call(Worker.crash)
        with pytest.raises(otp.StartFailed, match="no start"):
            async with otp.open_supervisor(
                [cluster.singleton(otp.child(FailingServer, name=LEADER))]
            ):
                pass
        ignoring_singleton = cluster.singleton(otp.child(IgnoringServer, name=LEADER))
        async with otp.open_supervisor([ignoring_singleton]) as sup:
            assert sup.count_children().active == 0


async def test_owner_paused_past_lease_handles_no_more_messages(broker, tmp_path):
    output_path = tmp_path / "acts"
    with NodeProcess("b", broker.url, lease=SHORT_LEASE, leader=True) as b:
        async with join_with_peer(broker):
            await wait_until(lambda: otp.whereis(LEADER))
            cluster.monitor_nodes()
            await otp.receive(cluster.NodeUp)
            Worker.ref(LEADER).cast(Worker.write_around_pause, str(output_path))
            await otp.receive(cluster.NodeDown)
            await otp.start(Worker, name=LEADER)
            b.resume()
            await otp.receive(cluster.NodeUp)
            assert output_path.read_text() == "acted\n"


@pytest.mark.parametrize("loss", ["flush", "restart", "restart from a snapshot"])
async def test_data_loss_delays_grants_for_one_lease(broker, loss):
    with NodeProcess("b", broker.url, lease=SHORT_LEASE, leader=True) as b:
        async with join_with_peer(broker):
            await wait_until(lambda: otp.whereis(LEADER))
            _, token = await Worker.ref(LEADER).call(Worker.get_token)
        b.pause()  # It cannot report that it owned the name.
        if loss == "restart from a snapshot":
            broker.execute("SAVE")
        loss_time = time.monotonic()
        if loss == "flush":
            broker.execute("FLUSHALL")
        else:
            broker.kill()
            broker.start()
        async with cluster.open_node("newcomer", broker.url, lease=SHORT_LEASE):
            await otp.start(Worker, name=LEADER)
            assert time.monotonic() - loss_time > 0.8 * SHORT_LEASE  # when the old owner is fenced
            assert cluster.fencing_token(LEADER) > token


async def test_frozen_broker_fences_owner(broker):
    async with cluster.open_node("a", broker.url, lease=SHORT_LEASE):
        owner = (await otp.start(Worker, name=LEADER)).pid
        broker.process.send_signal(signal.SIGSTOP)
        assert await owner.wait() is otp.NOCONNECTION
        broker.process.send_signal(signal.SIGCONT)
        await cluster.wait_for_nodes()
        assert broker.get_incarnation("a")


async def test_supervised_owner_restarts_after_outage_and_stops_during_one(broker):
    children = [cluster.node("a", broker.url, lease=SHORT_LEASE), otp.supervisor([], name=LEADER)]
    with trio.fail_after(TIMEOUT_SECONDS):
        async with otp.open_supervisor(children):
            for restarts_broker in (True, False):
                pid = otp.whereis(LEADER)
                broker.kill()
                assert await pid.wait() is otp.NOCONNECTION
                if restarts_broker:
                    broker.start()
                    assert (
                        await otp.sys.get_status(LEADER, timeout=TIMEOUT_SECONDS)
                    ).pid is not pid


@pytest.mark.parametrize("strategy", ["one_for_one", "rest_for_one"])
async def test_supervisor_restarts_other_children_during_outage(broker, strategy):
    children = [
        cluster.node("a", broker.url, lease=SHORT_LEASE),
        otp.child(Worker, name="local"),
        otp.child(Worker, name=LEADER),
    ]
    local = Worker.ref("local")
    async with otp.open_supervisor(children, strategy=strategy):
        owner = otp.whereis(LEADER)
        broker.kill()
        await owner.wait()
        with pytest.raises(otp.ProcessExited):
            await local.call(Worker.crash)
        assert await local.call(Worker.echo, "restarted") == "restarted"
        broker.start()
        assert await otp.call(LEADER, "back", timeout=TIMEOUT_SECONDS) == ("a", "back")


@pytest.mark.parametrize(
    "owner", [make_leader_spec(), otp.child(Worker, name=LEADER)], ids=["one", "plain"]
)
async def test_owner_restarts_after_node_restart(broker, owner):
    async with otp.open_supervisor([cluster.node("a", broker.url), owner]) as supervisor:
        token = cluster.fencing_token(LEADER)
        await supervisor.terminate_child("node")
        await supervisor.restart_child("node")
        await wait_until(lambda: otp.whereis(LEADER))
        assert (await Worker.ref(LEADER).call(Worker.get_token))[1] > token


async def test_busy_node_reads_backlog_in_few_turns(tls_broker):
    turns = 0

    async def block_event_loop():
        nonlocal turns
        while True:
            turns += 1
            time.sleep(0.02)  # noqa: ASYNC251
            await trio.lowlevel.checkpoint()

    large = bytes(7 << 20)
    with NodeProcess("b", tls_broker.url):
        async with cluster.open_node("a", tls_broker.tls_url), trio.open_nursery() as nursery:
            await cluster.wait_for_nodes("b")
            nursery.start_soon(block_event_loop)
            assert await worker.call(Worker.echo, large, timeout=60) == large
            nursery.cancel_scope.cancel()
    assert turns < len(large) // 16384 // 2  # One TLS record per turn would be twice this.


async def test_write_size_is_bounded(broker):
    broker.execute("CONFIG", "SET", "slowlog-log-slower-than", "0", "slowlog-max-len", "10000")
    with NodeProcess("b", broker.url):
        async with join_with_peer(broker):
            for _ in range(12):
                otp.cast(REMOTE_WORKER, bytes(600_000))
            await otp.call(REMOTE_WORKER, "done")
    commands = [entry[3] for entry in broker.execute("SLOWLOG", "GET", "-1")]
    frames = [sum(b"more bytes" in word for word in pattern) for pattern in commands]
    assert max(frames) == 1


async def test_leave_times_out_on_frozen_or_absent_broker(broker, tmp_path):
    with trio.fail_after(TIMEOUT_SECONDS):
        async with cluster.open_node("a", broker.url, lease=60, connect_timeout=2):
            broker.process.send_signal(signal.SIGSTOP)
        with Broker(tmp_path) as another:
            async with cluster.open_node("a", another.url, lease=60):
                owner = (await otp.start(Worker, name=LEADER)).pid
                another.kill()
                assert await owner.wait() is otp.NOCONNECTION


async def test_paused_receiver_blocks_senders_within_backlog(broker):
    backlog, payload, sent = 100_000, b"x" * 1000, 0
    with NodeProcess("b", broker.url, lease=60, backlog=backlog) as b:
        async with join_with_peer(broker, backlog=backlog):
            b.pause()
            get_capacity = ("HGET", "trio_otp:{default}:capacity", broker.get_incarnation("b"))
            while int(broker.execute(*get_capacity)) > 0:
                await otp.cast_wait(REMOTE_WORKER, (sent, payload))
                sent += 1
            with pytest.raises(otp.MailboxFull):
                while True:
                    otp.cast(REMOTE_WORKER, (sent, payload))
                    sent += 1
            assert sent * len(payload) < 4 * backlog

            def get_bytes_received():
                return int(broker.get_info("stats")["total_net_input_bytes"])

            def count_scripts():
                return int(broker.get_info("commandstats")["cmdstat_evalsha"].split(",")[0][6:])

            first = count_scripts()
            await wait_until(lambda: count_scripts() > first + 2)
            uploaded, first = get_bytes_received(), count_scripts()
            await wait_until(lambda: count_scripts() > first + 20)
            assert get_bytes_received() - uploaded < 20 * len(
                payload
            )  # A refused frame is not resent.
            b.resume()
            for _ in range(1000):
                await otp.cast_wait(REMOTE_WORKER, (sent, payload))
                sent += 1
            assert [number for number, _ in await worker.call(Worker.pop_received)] == [
                *range(sent)
            ]
            await wait_until(lambda: broker.execute("XLEN", broker.get_inbox_key("b")) == 0)


async def test_lost_last_frame_causes_node_down(broker):
    with NodeProcess("b", broker.url, lease=60) as b:
        async with join_with_peer(broker) as events:
            await otp.call(REMOTE_WORKER, 1)
            b.pause()
            inbox = broker.get_inbox_key("b")

            def find_entries(text):
                return [
                    id
                    for id, (_, data, *_) in broker.execute("XRANGE", inbox, "-", "+")
                    if text in data
                ]

            otp.cast(REMOTE_WORKER, "completes the pending read")
            await wait_until(lambda: find_entries(b"pending read"))
            async with trio.open_nursery() as nursery:

                @nursery.start_soon
                async def call():
                    with pytest.raises(otp.ProcessExited, match="NOCONNECTION"):
                        await otp.call(REMOTE_WORKER, "to be lost", timeout=float("inf"))

                broker.execute(
                    "XDEL", inbox, *await wait_until(lambda: find_entries(b"to be lost"))
                )
                b.resume()
            assert get_details(events, "node_down")
