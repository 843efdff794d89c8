"""Step 5: children stop in reverse order, so each can use earlier ones until it exits."""

import trio

import trio_otp as otp


class Logbook(otp.GenServer):
    def __init__(self) -> None:
        self.lines: list[str] = []

    @otp.handler
    def write_line(self, line: str) -> None:
        self.lines.append(line)

    def terminate(self, reason: object) -> None:
        print("saved", self.lines)


logbook = Logbook.ref("logbook")


async def run_thermometer() -> None:
    await otp.stop_requested()
    await logbook.call(Logbook.write_line, "last reading")


async def run_heater() -> None:
    try:
        await trio.sleep_forever()
    finally:
        with otp.cleanup_scope():
            await logbook.call(Logbook.write_line, "heater off")


async def main() -> None:
    children: list[otp.ChildLike] = [
        otp.child(Logbook, name="logbook"),
        run_thermometer,
        run_heater,
    ]
    async with otp.open_supervisor(children):
        # A service would have `await sup.wait(signals=[SIGINT, SIGTERM])` here.
        await logbook.call(Logbook.write_line, "running")
    print("stopped")


if __name__ == "__main__":
    trio.run(main)
