"""Step 3: a server keeps state, and its name remains valid after a restart."""

import trio

import trio_otp as otp


class Readings(otp.GenServer):
    def __init__(self) -> None:
        self.values: list[float] = []

    @otp.handler
    def add_value(self, value: float) -> None:
        self.values.append(value)

    @otp.handler
    def get_mean(self) -> float:
        return sum(self.values) / len(self.values)


async def main() -> None:
    readings = Readings.ref("readings")
    async with otp.open_supervisor([otp.child(Readings, name="readings")]):
        try:
            await readings.call(Readings.get_mean)
        except otp.ProcessExited as exited:
            print("it crashed:", exited.reason)
        readings.cast(Readings.add_value, 20)
        readings.cast(Readings.add_value, 22)
        print("mean", await readings.call(Readings.get_mean))


if __name__ == "__main__":
    trio.run(main)
