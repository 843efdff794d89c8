"""The chat's processes. They are independent of websockets."""

import trio

import trio_otp as otp

Event = dict[str, object]


class Room(otp.GenServer, restart="transient", idle_timeout=60):
    """Broadcasts events to all members in the same order. Stops when it has no members."""

    def __init__(self, topic: str) -> None:
        self.members: dict[otp.Pid | None, str] = {}

    @otp.handler
    def join(self, member: otp.Pid, nick: str) -> otp.Pid:
        otp.monitor(member)
        self.members[member] = nick
        self.broadcast({"event": "joined", "nick": nick, "members": list(self.members.values())})
        return otp.self_pid()

    @otp.handler
    def send_message(self, nick: str, text: str) -> None:
        self.broadcast({"event": "said", "nick": nick, "text": text})

    def handle_info(self, message: object) -> otp.Step:
        if isinstance(message, otp.Down):
            self.broadcast({"event": "left", "nick": self.members.pop(message.pid)})
        # TIMEOUT also arrives here, which stops a restarted room that no member rejoins.
        return None if self.members else otp.Stop()

    def broadcast(self, event: Event) -> None:
        for member in self.members:
            if member and member.alive:
                Member.ref(member).cast(Member.handle_event, event)  # Never blocks.


class Member(otp.GenServer, mailbox_size=256, on_full="kill", graceful=False):
    """One connection. It is killed if its client reads too slowly or writes too fast.

    It is not graceful, because its client has stopped reading by the time it is stopped.
    """

    def __init__(self, topic: str, nick: str, client: trio.abc.SendChannel[Event]) -> None:
        self.topic, self.nick, self.client = topic, nick, client

    async def init(self) -> None:
        await self.join()

    async def join(self) -> None:
        room = Room.ref(otp.Keyed("rooms", self.topic))
        pid = await room.call(Room.join, otp.self_pid(), self.nick)  # Starts the room if necessary.
        # Address this instance from now on: a restarted room has an empty member list.
        self.room = Room.ref(pid)
        otp.monitor(pid)

    @otp.handler
    async def send_message(self, text: str) -> None:
        try:
            await self.room.call(Room.send_message, self.nick, text)
        except (otp.NoProcess, otp.ProcessExited):
            # Not retried, because this text may have caused the crash.
            await self.handle_event({"event": "undelivered", "text": text})

    @otp.handler
    async def handle_event(self, event: Event) -> None:
        await self.client.send(event)

    async def handle_info(self, message: object) -> None:
        if isinstance(message, otp.Down):
            await self.join()
