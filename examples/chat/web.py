"""The chat's routes, its web server and its tree."""

import os
import re
import socket

import hypercorn.trio
import trio
from quart import abort, websocket
from quart_trio import QuartTrio

import trio_otp as otp

from .rooms import Event, Member, Room

NAME_PATTERN = re.compile(r"[\w-]{1,32}")
MAX_CHARACTERS = 4096

app = QuartTrio(__name__)
rooms = otp.DynamicSupervisor.ref("rooms")


@app.get("/health")
async def get_health() -> tuple[dict[str, object], int]:
    healthy = otp.snapshot().healthy
    return {"healthy": healthy, "rooms": rooms.count_children().active}, 200 if healthy else 503


@app.websocket("/rooms/<topic>")
async def connect(topic: str) -> None:
    nick = websocket.args.get("nick", "")
    if not (NAME_PATTERN.fullmatch(topic) and NAME_PATTERN.fullmatch(nick)):
        abort(400, "A room and a nick are 1 to 32 letters, digits, hyphens or underscores.")
    await websocket.accept()
    await websocket.close(*await relay_messages(topic, nick))


async def relay_messages(topic: str, nick: str) -> tuple[int, str]:
    """Relay between the websocket and a member. Returns the code and reason to close with."""
    # Hypercorn shields its writes, so nothing can kill a task that writes to a stalled client.
    # The member therefore writes to this channel, and only the route writes to the socket.
    client, events = trio.open_memory_channel[Event](0)
    try:
        async with (
            otp.open_server(Member, topic, nick, client) as member,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(read_messages, member)
            nursery.start_soon(write_events, events)
            await otp.stop_requested()  # If the client leaves first, Quart cancels this.
            nursery.cancel_scope.cancel()
    except otp.StartFailed:
        return 1013, "the room cannot be opened now"
    except otp.ProcessExited as exited:
        if isinstance(exited.reason, otp.MailboxFull):
            return 1008, "too many messages are waiting"
        return 1011, "internal error"
    return 1001, "the server is stopping"


async def read_messages(member: otp.Ref[Member]) -> None:
    # Never wait for the member: a flood must fill its mailbox, not Quart's unbounded buffer.
    while True:
        if isinstance(text := await websocket.receive(), str):
            member.cast(Member.send_message, text)
        else:
            error: Event = {"event": "error", "text": "send text, not bytes"}
            member.cast(Member.handle_event, error)


async def write_events(events: trio.abc.ReceiveChannel[Event]) -> None:
    while True:
        await websocket.send_json(await events.receive())


def open_listener(port: int, stall_timeout: int) -> socket.socket:
    """Open the port. Each connection inherits the options set here."""
    listener = socket.create_server(("127.0.0.1", port))
    # The kernel would otherwise hold megabytes for a slow client before its mailbox began to fill.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * 1024)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Only the kernel can end a shielded write to a client that has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall_timeout * 1000)
    return listener


async def serve_http(listener: socket.socket, task_status: trio.TaskStatus[list[str]]) -> None:
    config = hypercorn.Config()
    config.bind = [f"fd://{os.dup(listener.fileno())}"]  # A duplicate, so restarts keep the port.
    config.websocket_max_message_size = MAX_CHARACTERS
    await hypercorn.trio.serve(
        app, config, shutdown_trigger=otp.stop_requested, task_status=task_status
    )


def build_tree(listener: socket.socket) -> otp.ChildSpec[otp.Supervisor]:
    children = [
        otp.keyed_supervisor(Room, name="rooms", max_children=1000),
        otp.child(serve_http, listener, id="web", graceful=True, shutdown=20),
    ]
    return otp.supervisor(children, id="chat", strategy="rest_for_one")
