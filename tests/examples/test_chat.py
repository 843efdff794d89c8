"""The chat, through real websockets: as a program, and in this process to crash its parts."""

import contextlib
import json
import socket
from signal import SIGINT, SIGTERM

import httpx
import pytest
import trio
from trio_websocket import ConnectionClosed, ConnectionRejected, wrap_client_stream

import trio_otp as otp
from examples.chat import web
from examples.chat.rooms import Room
from trio_otp import testing

from ..helpers.subprocesses import PROJECT_ROOT, run_python
from ..helpers.waiting import TIMEOUT_SECONDS, wait_until
from .services import open_service, read_documented_command, wait_for_exit_status

CHAT_ARGUMENTS = read_documented_command("examples.chat")
needs_stall_timeout = pytest.mark.skipif(
    not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has TCP_USER_TIMEOUT"
)


class Client:
    def __init__(self, websocket):
        self.websocket = websocket
        self.send_message = websocket.send_message

    async def receive_event(self):
        with trio.fail_after(TIMEOUT_SECONDS):
            return json.loads(await self.websocket.get_message())

    async def wait_for_close_code(self):
        """Discard events until the server closes the connection."""
        with pytest.raises(ConnectionClosed) as closed:
            while True:
                await self.receive_event()
        return closed.value.reason.code


@pytest.fixture
async def connect(nursery):
    streams = []

    async def connect(port, topic, nick):
        streams.append(stream := await trio.open_tcp_stream("127.0.0.1", port))
        # Small buffers, so that a client that does not read soon stalls its connection.
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        path = f"/rooms/{topic}?nick={nick}"
        websocket = await wrap_client_stream(
            nursery, stream, "127.0.0.1", path, message_queue_size=1
        )
        return Client(websocket)

    yield connect
    for stream in streams:
        stream.socket.close()


@pytest.fixture
def connect_clients(connect):
    async def connect_clients(port, topic, *nicks):
        """Connect clients one by one, and check that every client receives each `joined` event."""
        clients = []
        for nick in nicks:
            clients.append(await connect(port, topic, nick))
            joined = {"event": "joined", "nick": nick, "members": list(nicks[: len(clients)])}
            for client in clients:
                assert await client.receive_event() == joined
        return clients

    return connect_clients


@pytest.fixture
async def port(supervisor):
    with web.open_listener(0, stall_timeout=10) as listener:
        await supervisor.start_child(web.build_tree(listener))
        yield listener.getsockname()[1]


def make_said_event(nick, text):
    return {"event": "said", "nick": nick, "text": text}


async def get_health(port):
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:
        response = await http.get(f"http://127.0.0.1:{port}/health", timeout=TIMEOUT_SECONDS)
    return response.status_code, response.json()


async def wait_for_room_count(port, count):
    async def has_room_count():
        return await get_health(port) == (200, {"healthy": True, "rooms": count})

    await wait_until(has_room_count)


async def send_until_client_leaves(sender, receiver):
    """Check that two clients receive every message until a third leaves; return its nick."""
    left_nicks = []
    for number in range(5000):
        text = f"{number:04000}"
        await sender.send_message(text)
        for client in (sender, receiver):
            if (event := await client.receive_event())["event"] == "left":
                left_nicks.append(event["nick"])
                event = await client.receive_event()
            assert event == make_said_event("ada", text)
        if len(left_nicks) == 2:
            return left_nicks[0]
    pytest.fail("no client was disconnected")


@pytest.mark.parametrize("signal", [SIGTERM, SIGINT], ids=lambda signal: signal.name)
async def test_service_broadcasts_and_stops_gracefully(connect_clients, signal):
    async with open_service(*CHAT_ARGUMENTS) as (chat, port):
        assert await get_health(port) == (200, {"healthy": True, "rooms": 0})
        ada, bob, cy = await connect_clients(port, "tea", "ada", "bob", "cy")
        [dee] = await connect_clients(port, "chess", "dee")
        assert await get_health(port) == (200, {"healthy": True, "rooms": 2})

        await ada.send_message('"thé"\n<b>')
        for client in (ada, bob, cy):
            assert await client.receive_event() == make_said_event("ada", '"thé"\n<b>')
        await dee.send_message("e4")
        assert await dee.receive_event() == make_said_event("dee", "e4")

        await cy.websocket.aclose()
        assert await ada.receive_event() == {"event": "left", "nick": "cy"}
        await dee.websocket.aclose()
        await wait_for_room_count(port, 1)

        chat.send_signal(signal)
        assert [await ada.wait_for_close_code(), await bob.wait_for_close_code()] == [1001, 1001]
        assert await wait_for_exit_status(chat) == 0
    assert len(chat.stderr.splitlines()) == 1, "nothing is logged but the address"


async def test_slow_client_is_disconnected_without_loss_for_others(connect_clients, port):
    ada, bob, slow = await connect_clients(port, "tea", "ada", "bob", "slow")
    assert await send_until_client_leaves(ada, bob) == "slow"
    assert await slow.wait_for_close_code() == 1008


@needs_stall_timeout
async def test_stalled_client_does_not_block_stop(connect_clients):
    async with open_service(*CHAT_ARGUMENTS, "--stall-timeout", "2") as (chat, port):
        ada, bob, _ = await connect_clients(port, "tea", "ada", "bob", "stalled")
        assert await send_until_client_leaves(ada, bob) == "stalled"
        chat.send_signal(SIGTERM)
        assert [await ada.wait_for_close_code(), await bob.wait_for_close_code()] == [1001, 1001]
        assert await wait_for_exit_status(chat) == 0
    assert "Traceback" not in chat.stderr


async def test_members_rejoin_restarted_room(connect_clients, port):
    ada, bob = await connect_clients(port, "tea", "ada", "bob")
    [dee] = await connect_clients(port, "chess", "dee")
    for _ in range(3):
        await testing.kill(otp.snapshot()["root/chat/rooms/tea"].pid)
        for client in (ada, bob):
            while sorted((await client.receive_event())["members"]) != ["ada", "bob"]:
                pass
        await ada.send_message("still here")
        assert (
            await ada.receive_event()
            == await bob.receive_event()
            == make_said_event("ada", "still here")
        )
    await dee.send_message("e4")
    assert await dee.receive_event() == make_said_event("dee", "e4")


async def test_message_queued_at_killed_room_is_returned_undelivered(connect_clients, port):
    [ada] = await connect_clients(port, "tea", "ada")
    room = otp.snapshot()["root/chat/rooms/tea"].pid
    await otp.sys.suspend(room)
    assert await get_health(port) == (503, {"healthy": False, "rooms": 1})
    await ada.send_message("anyone?")

    await wait_until(lambda: otp.snapshot()[room.path].mailbox)
    await testing.kill(room)
    assert await ada.receive_event() == {"event": "undelivered", "text": "anyone?"}
    assert await ada.receive_event() == {"event": "joined", "nick": "ada", "members": ["ada"]}
    await wait_for_room_count(port, 1)


async def test_join_queued_behind_last_leave_reaches_next_room(connect, connect_clients, port):
    [ada] = await connect_clients(port, "tea", "ada")
    room = otp.whereis(otp.Keyed("rooms", "tea"))
    await otp.sys.suspend(room)
    await ada.websocket.aclose()
    await wait_until(lambda: otp.snapshot()[room.path].mailbox == 1)
    bob = await connect(port, "tea", "bob")
    await wait_until(lambda: otp.snapshot()[room.path].mailbox == 2)
    await otp.sys.resume(room)
    assert await bob.receive_event() == {"event": "joined", "nick": "bob", "members": ["bob"]}
    assert not room.alive


async def test_killed_member_closes_only_its_connection(connect_clients, port):
    ada, bob = await connect_clients(port, "tea", "ada", "bob")
    first, _ = (info.pid for info in otp.snapshot() if "Member" in info.label)
    otp.send_exit(first, otp.KILL)
    assert await ada.wait_for_close_code() == 1011
    assert await bob.receive_event() == {"event": "left", "nick": "ada"}


async def test_restarted_web_server_keeps_port(connect_clients, port):
    [ada] = await connect_clients(port, "tea", "ada")
    await testing.kill(otp.snapshot()["root/chat/web"].pid)
    assert await ada.wait_for_close_code() in (1006, 1011)
    await wait_for_room_count(port, 0)
    await connect_clients(port, "tea", "ada")


async def test_room_limit_rejects_connection(connect, port):
    for number in range(1000):
        room = Room.ref(otp.Keyed("rooms", str(number)))
        await room.call(Room.send_message, "bob", "first")
        await otp.sys.suspend(room)  # An empty room would otherwise stop.
    ada = await connect(port, "tea", "ada")
    assert await ada.wait_for_close_code() == 1013


async def test_binary_and_oversized_messages_are_rejected(connect_clients, port):
    ada, bob = await connect_clients(port, "tea", "ada", "bob")
    for message in (b"binary", b""):
        await bob.send_message(message)
        assert await bob.receive_event() == {"event": "error", "text": "send text, not bytes"}
    await bob.send_message("x" * 4097)
    assert await bob.wait_for_close_code() == 1009
    assert await ada.receive_event() == {"event": "left", "nick": "bob"}


async def test_flooding_client_is_disconnected(connect_clients, port):
    ada, bob = await connect_clients(port, "tea", "ada", "bob")
    room = otp.snapshot()["root/chat/rooms/tea"].pid
    await otp.sys.suspend(room)  # The member's mailbox then fills on a machine of any speed.
    with contextlib.suppress(ConnectionClosed):
        for _ in range(300):
            await bob.send_message("spam")
    assert await bob.wait_for_close_code() == 1008
    await otp.sys.resume(room)
    assert await ada.receive_event() == make_said_event("bob", "spam")
    assert await ada.receive_event() == {"event": "left", "nick": "bob"}


@pytest.mark.parametrize(("topic", "nick"), [("tea", ""), ("tea", "a%0Ab"), ("t" * 33, "ada")])
async def test_invalid_name_is_rejected(port, topic, nick):
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        with pytest.RaisesGroup(ConnectionRejected) as rejected:
            async with trio.open_nursery() as nursery:
                path = f"/rooms/{topic}?nick={nick}"
                await wrap_client_stream(nursery, stream, "127.0.0.1", path)
    [response] = rejected.value.exceptions
    assert (response.status_code, b"1 to 32 letters" in response.body) == (400, True)


def test_port_in_use_gives_usage_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_python(*CHAT_ARGUMENTS, "--port", listener.getsockname()[1], cwd=PROJECT_ROOT)
    assert result.returncode == 2
    assert "cannot listen on port" in result.stderr
