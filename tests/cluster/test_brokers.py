"""Brokers as they are operated: eviction, script flushes, BUSY, OOM, size limits and failover."""

import contextlib
import time

import pytest
import trio

import trio_otp as otp
from tests.helpers.waiting import TIMEOUT_SECONDS, wait_until
from trio_otp import cluster

from .harness import (
    KEY_PREFIX,
    SHARED_KEYS,
    SHORT_LEASE,
    Broker,
    NodeProcess,
    ReplicatedBroker,
    find_free_port,
    get_details,
    join_with_peer,
)
from .servers import LEADER, Worker

REMOTE_WORKER = otp.Remote("worker", "b")


@pytest.mark.parametrize("key", [*SHARED_KEYS, "inbox"])
async def test_loss_of_any_key_causes_node_down_and_keeps_one_owner(broker, key):
    with NodeProcess("b", broker.url, lease=SHORT_LEASE, leader=True) as b:
        async with join_with_peer(broker, lease=SHORT_LEASE):
            await wait_until(lambda: otp.whereis(LEADER))
            _, token = await Worker.ref(LEADER).call(Worker.get_token)
            old_incarnation = broker.get_incarnation("b")
            expires_at = broker.execute("ZSCORE", f"{KEY_PREFIX}leases", old_incarnation)
            b.pause()  # It keeps the name until its lease expires.
            broker.execute("DEL", broker.get_inbox_key("b") if key == "inbox" else KEY_PREFIX + key)

            async def try_register():
                with contextlib.suppress(otp.AlreadyStarted):
                    return await otp.start(Worker, name=LEADER)

            async with trio.open_nursery() as nursery:

                @nursery.start_soon
                async def call_old_owner():
                    with pytest.raises(otp.ProcessExited, match="NOCONNECTION"):
                        await otp.call(REMOTE_WORKER, 1, timeout=TIMEOUT_SECONDS)

                await wait_until(try_register)
                assert time.time() >= int(expires_at) / 1000
            assert cluster.fencing_token(LEADER) > token
            b.resume()
            await cluster.wait_for_nodes("b")
            assert broker.get_incarnation("b") != old_incarnation
            assert await otp.call(REMOTE_WORKER, 1) == ("b", 1)


async def test_eviction_of_every_key_delays_grants_to_new_node(broker):
    broker.execute("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
    with NodeProcess("b", broker.url, lease=SHORT_LEASE, leader=True) as b:
        await wait_until(lambda: broker.execute("HLEN", f"{KEY_PREFIX}names") == 2)
        b.pause()
        loss_time = time.monotonic()
        broker.execute("CONFIG", "SET", "maxmemory", 1)
        await wait_until(lambda: broker.execute("DBSIZE") == 0)
        broker.execute("CONFIG", "SET", "maxmemory", 0)
        async with cluster.open_node("a", broker.url, lease=SHORT_LEASE):
            await otp.start(Worker, name=LEADER)
            assert time.monotonic() - loss_time > SHORT_LEASE


@pytest.mark.parametrize(
    ("policy", "max_memory", "warning_count"),
    [("volatile-lru", "100mb", 1), ("volatile-lru", 0, 0), ("noeviction", "100mb", 0)],
)
async def test_join_warns_if_policy_can_evict(broker, caplog, policy, max_memory, warning_count):
    broker.execute("CONFIG", "SET", "maxmemory-policy", policy, "maxmemory", max_memory)
    async with cluster.open_node("a", broker.url):
        assert caplog.text.count("maxmemory-policy volatile-lru") == warning_count


@pytest.mark.parametrize("fault", ["script flush", "busy"])
async def test_owner_and_calls_survive_transient_error(broker, fault):
    with NodeProcess("b", broker.url):
        async with join_with_peer(broker) as events, trio.open_nursery() as nursery:
            owner = (await otp.start(Worker, name=LEADER)).pid
            if fault == "busy":
                with broker.reply_busy():
                    otp.cast(REMOTE_WORKER, "once")
                    nursery.start_soon(otp.call, REMOTE_WORKER, 1)
                    await trio.sleep(1.2)  # The fault lasts longer than a heartbeat interval.
            else:
                broker.execute("SCRIPT", "FLUSH")
                otp.cast(REMOTE_WORKER, "once")
            await otp.start(Worker, name=otp.Global("other"))
            assert await Worker.ref(REMOTE_WORKER).call(Worker.pop_received) == ["once"]
            assert owner.alive
            assert not get_details(events, "disconnected") + get_details(events, "node_down")


async def test_out_of_memory_is_backpressure(tmp_path):
    payload = bytes(1 << 20)
    with (
        Broker(tmp_path, "--maxmemory", "30mb", "--maxmemory-policy", "noeviction") as broker,
        NodeProcess("b", broker.url, lease=60) as b,
    ):
        async with join_with_peer(broker, lease=5) as events:
            owner = (await otp.start(Worker, name=LEADER)).pid
            b.pause()
            for index in range(45):
                await otp.cast_wait(REMOTE_WORKER, index)
                await Worker.ref(REMOTE_WORKER).cast_wait(Worker.echo, payload)
            await wait_until(lambda: "errorstat_OOM" in broker.get_info("errorstats"))
            get_expiry = ("ZSCORE", f"{KEY_PREFIX}leases", broker.get_incarnation("a"))
            expiry = broker.execute(*get_expiry)
            await wait_until(lambda: broker.execute(*get_expiry) != expiry)
            b.resume()
            received = await Worker.ref(REMOTE_WORKER).call(Worker.pop_received, timeout=30)
            assert (received, owner.alive) == (list(range(45)), True)
            assert not get_details(events, "disconnected")


@pytest.mark.parametrize(
    "setting",
    [("proto-max-bulk-len", "1mb"), ("client-query-buffer-limit", "1mb"), ("maxmemory", "4mb")],
    ids=lambda setting: setting[0],
)
async def test_message_above_server_limit_raises_in_sender(broker, setting):
    broker.execute("CONFIG", "SET", *setting)
    with NodeProcess("b", broker.url):
        async with join_with_peer(broker) as events:
            with pytest.raises(ValueError, match=r"exceeds the limit of 0\.875 MiB"):
                otp.cast(REMOTE_WORKER, bytes(1 << 20))
            for _ in range(4):
                Worker.ref(REMOTE_WORKER).cast(Worker.echo, bytes(300_000))
            assert await otp.call(REMOTE_WORKER, 1) == ("b", 1)
            assert not get_details(events, "disconnected")


async def test_read_only_replica_disconnects_until_promoted(broker, tmp_path):
    events = []
    (tmp_path / "other").mkdir()
    with Broker(tmp_path / "other") as other, otp.events.subscribe(events.append):
        async with cluster.open_node("a", broker.url, lease=SHORT_LEASE):
            broker.execute("REPLICAOF", "127.0.0.1", other.port)
            await wait_until(lambda: "read-only" in str(get_details(events, "disconnected")))
            broker.execute("REPLICAOF", "NO", "ONE")
            await cluster.wait_for_nodes()
            assert broker.get_incarnation("a")


@pytest.mark.parametrize("kill_primary", [True, False], ids=["crash", "manual"])
async def test_nodes_follow_sentinel_failover(tmp_path, kill_primary):
    with ReplicatedBroker(tmp_path) as servers:
        # The first sentinel in the list is down.
        servers.url = servers.url.replace("//", f"//127.0.0.1:{find_free_port()},")
        with NodeProcess("b", servers.url, lease=SHORT_LEASE, leader=True):
            async with join_with_peer(servers, lease=SHORT_LEASE):
                old_owner = await wait_until(lambda: otp.whereis(LEADER))
                _, old_token = await Worker.ref(LEADER).call(Worker.get_token)
                old_primary = servers.primary
                await trio.to_thread.run_sync(servers.fail_over, kill_primary)
                assert await old_owner.wait() is otp.NOCONNECTION
                await wait_until(lambda: otp.whereis(LEADER) not in (None, old_owner))
                assert (await Worker.ref(LEADER).call(Worker.get_token))[1] > old_token
                assert servers.primary is not old_primary
                assert servers.primary.get_incarnation("b") == otp.whereis(LEADER).incarnation
                epoch, resume_time = servers.primary.execute(
                    "HMGET", f"{KEY_PREFIX}cluster", "epoch", "grants_resume_at"
                )
                assert int(resume_time) - int(epoch) == SHORT_LEASE * 1000
        with pytest.raises(cluster.JoinFailed, match="does not monitor master_name='other'"):
            async with cluster.open_node("a", servers.url.replace("/main", "/other")):
                pass


async def test_reconnection_does_not_count_against_max_restarts(broker):
    names = [otp.Global(("shard", index)) for index in range(4)]
    children = [otp.child(Worker, name=name, id=name.key) for name in names]
    children[0] = otp.child(children[0], backoff=otp.Backoff(max_attempts=1))
    async with (
        cluster.open_node("a", broker.url),
        otp.open_supervisor(children, max_restarts=0) as supervisor,
    ):
        for _ in range(3):
            old_pids = [otp.whereis(name) for name in names]
            broker.disconnect_clients()
            with trio.fail_after(TIMEOUT_SECONDS):
                assert [await pid.wait() for pid in old_pids] == [otp.NOCONNECTION] * 4
            # A child that is still claiming its name has a pid, and survives a disconnection.
            await wait_until(
                lambda: {child.status for child in supervisor.which_children()} == {"running"}
            )


async def test_crash_of_global_child_counts_against_max_restarts(broker):
    async with cluster.open_node("a", broker.url):
        with pytest.raises(otp.MaxRestartsExceeded):
            async with otp.open_supervisor([otp.child(Worker, name=LEADER)], max_restarts=0) as sup:
                otp.send_exit(LEADER, otp.NOCONNECTION)
                await sup.wait()
