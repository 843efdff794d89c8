"""Until a run has joined a cluster it is a lone node."""

import pytest

import trio_otp as otp
from trio_otp import cluster

from .harness import count_dropped, find_free_port
from .servers import LEADER, Worker, make_leader_spec


async def test_global_name_is_local_and_follows_restarts():
    ref = Worker.ref(LEADER)
    assert otp.whereis(LEADER) is None
    async with otp.open_supervisor([otp.child(Worker, name=LEADER)]):
        with pytest.raises(otp.AlreadyStarted):
            await otp.start(Worker, name=LEADER)
        with pytest.raises(otp.ProcessExited):
            await ref.call(Worker.crash)
        assert await ref.call(Worker.echo, 1) == 1
    with pytest.raises(otp.NoProcess):
        await ref.call(Worker.echo, 1)
    async with otp.open_mailbox(name=LEADER) as pid:
        assert otp.whereis(LEADER) is pid


async def test_multi_call_and_abcast_reach_local_server():
    name = "nonode@nohost"
    async with otp.open_server(Worker, name="worker") as worker:
        assert (cluster.this_node(), cluster.nodes()) == (name, [])
        assert await cluster.multi_call("worker", 1) == ({name: (name, 1)}, [])
        assert await cluster.multi_call("worker", 1, nodes=["absent"]) == ({}, ["absent"])
        cluster.abcast("worker", print)
        assert await worker.call(Worker.pop_received) == [print]


async def test_absent_node_is_down():
    address, events = otp.Remote("worker", "absent"), []
    with otp.events.subscribe(events.append):
        async with otp.open_mailbox():
            otp.cast(address, 1)
            assert count_dropped(events) == 1
            with pytest.raises(otp.ProcessExited, match="NOCONNECTION") as raised:
                await otp.call(address, 1)
            assert not raised.value.begun
            with pytest.raises(otp.NoProcess):
                await otp.cast_wait(address, 1)
            otp.monitor(address)
            assert (await otp.receive(otp.Down)).reason is otp.NOCONNECTION


async def test_singleton_requires_node():
    with pytest.raises(otp.StartFailed, match="needs a cluster"):
        async with otp.open_supervisor([make_leader_spec()]):
            pass


async def test_join_fails_while_global_name_is_held(broker):
    async with otp.open_server(Worker, name=LEADER) as worker:
        with pytest.raises(cluster.JoinFailed, match=r"leader.*start the node first"):
            async with cluster.open_node("a", broker.url):
                pass
        assert otp.whereis(LEADER) is worker.pid
    async with cluster.open_node("a", broker.url):
        await otp.start(Worker, name=LEADER)


async def test_run_is_lone_after_failed_join_but_not_after_leaving(broker):
    with pytest.raises(cluster.JoinFailed):
        async with cluster.open_node("a", f"127.0.0.1:{find_free_port()}"):
            pass
    async with otp.open_server(Worker, name=LEADER):
        pass
    async with cluster.open_node("a", broker.url):
        pass
    with pytest.raises(otp.StartFailed, match="has left its cluster"):
        async with otp.open_server(Worker, name=LEADER):
            pass
