"""A hibernating server is reachable from other nodes, and keeps its links and monitors to them."""

import trio_otp as otp
from tests.helpers.waiting import wait_until

from .harness import join_with_peer
from .servers import Worker

remote_worker = Worker.ref(otp.Remote("worker", "b"))


async def wait_for_hibernation(ref):
    await wait_until(lambda: ref.pid._endpoint.is_hibernating)


async def test_remote_messages_and_exit_signal_wake_hibernating_server(shared_broker):
    async with join_with_peer(shared_broker):
        local = await otp.start(Worker, hibernate_after=0, trap_exit=True, name=otp.Global("idle"))
        peer = await remote_worker.call(Worker.start, {"hibernate_after": 0})
        peer_pid = peer.pid
        await wait_for_hibernation(local)
        assert await peer.call(Worker.relay, Worker.ref(otp.Global("idle")), "hello") == "hello"
        await peer.call(Worker.link_to, local.pid)
        await wait_for_hibernation(local)
        await peer.call(Worker.send_numbers, local.pid, 3, True)
        state = local.pid._endpoint.state
        await wait_until(lambda: len(state.received) == 4)
        assert state.received == [0, 1, 2, otp.Exited(peer_pid, otp.Shutdown("done"))]


async def test_stop_of_hibernating_server_reaches_remote_link(shared_broker):
    async with join_with_peer(shared_broker), otp.open_supervisor() as supervisor:
        local = await supervisor.start_child(Worker)
        peer = await remote_worker.call(Worker.start, {})
        await peer.call(Worker.link_to, local.pid)
        otp.monitor(peer)
        await wait_for_hibernation(local)
        await supervisor.terminate_child(local)
        assert (await otp.receive(otp.Down)).reason is otp.SHUTDOWN
