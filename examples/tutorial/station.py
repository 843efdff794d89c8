"""A weather station with a server per room. Steps 6 and 7 import it."""

import trio_otp as otp


class Room(otp.GenServer):
    def __init__(self) -> None:
        self.values: list[float] = []

    @otp.handler
    def add_reading(self, line: str) -> float:
        self.values.append(float(line))
        return sum(self.values) / len(self.values)


tree = otp.supervisor([otp.dynamic_supervisor(name="rooms")], id="station")
rooms = otp.DynamicSupervisor.ref("rooms")


async def record_reading(room: str, line: str) -> float:
    """Record a reading, and return the room's mean."""
    server = await rooms.get_or_start(otp.child(Room, name=room))
    return await server.call(Room.add_reading, line)
