"""`trio_otp._remote` on a second transport and codec: a socket pair, with pickle."""

import contextlib
import fractions
import io
import pickle
import socket

import pytest
import trio

import trio_otp as otp
from tests.cluster.harness import Broker, NodeProcess
from tests.helpers.subprocesses import run_python
from trio_otp import cluster
from trio_otp._process.runtime import current_runtime
from trio_otp._remote.dispatcher import Dispatcher
from trio_otp._remote.identities import Identities
from trio_otp._remote.outbox import Outbox
from trio_otp._remote.peer import Peer
from trio_otp._remote.protocol import decode_batch


class PickleCodec:
    def __init__(self, identities):
        self.identities = identities

    def pack(self, value):
        pickler = pickle.Pickler(buffer := io.BytesIO())
        pickler.persistent_id = self.encode_identity
        pickler.dump(value)
        return buffer.getvalue()

    def encode_identity(self, value):
        return self.identities.encode_pid(value) if isinstance(value, otp.Pid) else None

    def unpack(self, item):
        unpickler = pickle.Unpickler(io.BytesIO(item))
        unpickler.persistent_load = lambda parts: self.identities.decode_pid(*parts)
        return unpickler.load()

    pack_lenient = pack_or_repr = pack
    unpack_or_error = unpack

    def pack_all(self, values):
        return [self.pack(value) for value in values]

    def unpack_all(self, items):
        return tuple(map(self.unpack, items))


@contextlib.asynccontextmanager
async def open_transport(connection, name, peer_name):
    """Yield the pid that stands for the peer's server, which is registered as `server`."""
    stream = trio.SocketStream(trio.socket.from_stdlib_socket(connection))
    identities, data_ready = Identities(current_runtime(), name, name), trio.lowlevel.ParkingLot()
    outbox = Outbox(1 << 20, 1 << 20, data_ready.unpark_all)
    peer = Peer(peer_name, peer_name, identities, PickleCodec(identities), outbox)
    dispatcher = Dispatcher(peer, identities, pytest.fail)

    async def write_batches():
        while True:
            if outbox.is_empty:
                await data_ready.park()
            outbox.finish_batch()
            await stream.send_all(len(outbox.batches[0]).to_bytes(4) + outbox.batches[0])
            peer.on_batch_written()

    async def read_batches():
        buffer = b""
        try:
            async for data in stream:
                buffer += data
                while len(buffer) >= (end := 4 + int.from_bytes(buffer[:4])):
                    await dispatcher.dispatch_batch(decode_batch(buffer[4:end]))
                    buffer = buffer[end:]
        finally:
            dispatcher.close()

    async with stream, trio.open_nursery() as nursery:
        nursery.start_soon(write_batches)
        nursery.start_soon(read_batches)
        yield identities.get_remote_pid(peer, "server")
        nursery.cancel_scope.cancel()


class Server(otp.GenServer):
    @otp.handler
    def double(self, value):
        return value * 2

    @otp.handler
    async def call_pid(self, pid, request):
        return await otp.call(pid, request), pid


async def run_child(connection):
    async with (
        otp.open_server(Server, name="server", trap_exit=True),
        open_transport(connection, "child", "parent") as parent_server,
    ):
        assert await parent_server.wait() is otp.NORMAL


@contextlib.asynccontextmanager
async def open_child():
    parent_end, child_end = socket.socketpair()
    async with otp.open_mailbox(trap_exit=True), trio.open_nursery() as nursery:
        await otp.start(Server, name="server")
        nursery.start_soon(trio.to_thread.run_sync, trio.run, run_child, child_end)
        async with open_transport(parent_end, "parent", "child") as pid:
            await Server.ref(pid).call(Server.double, 1)
            monitor = otp.monitor(pid)
            otp.link(pid)
            yield Server.ref(pid)
            await otp.stop("server")  # The child's monitor fires, and it closes its socket.
            down = await otp.receive(otp.Down, timeout=30)
            assert (down.monitor, down.reason) == (monitor, otp.NOCONNECTION)
            assert (await otp.receive(otp.Exited, timeout=0)).reason is otp.NOCONNECTION


async def test_calls_links_and_monitors_work_without_cluster():
    async with open_child() as child:
        assert await child.call(Server.double, fractions.Fraction(1, 4)) == fractions.Fraction(1, 2)
        assert cluster.this_node() == "nonode@nohost"


async def test_pid_of_cluster_node_is_proxied_to_other_transport(tmp_path):
    with Broker(tmp_path) as broker, NodeProcess("b", broker.url):
        async with cluster.open_node("a", broker.url), open_child() as child:
            await cluster.wait_for_nodes("b")
            pid = await cluster.resolve(otp.Remote("worker", "b"))
            assert await child.call(Server.call_pid, pid, 1) == (("b", 1), pid)


def test_import_loads_no_broker_client():
    code = "import sys, trio_otp._remote.dispatcher; print({'hiredis'} & sys.modules.keys())"
    assert run_python("-c", code).stdout_lines == ["set()"]
