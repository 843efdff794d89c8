"""Step 4: the strategy selects the siblings that restart with a child that has exited."""

from typing import Literal

import trio

import trio_otp as otp

NAMES = ["readings", "thermometer", "display"]


class Component(otp.GenServer):
    @otp.handler
    def ping(self) -> None:
        pass


async def kill_thermometer(
    strategy: Literal["one_for_one", "rest_for_one", "one_for_all"],
) -> None:
    children = [otp.child(Component, name=name) for name in NAMES]
    async with otp.open_supervisor(children, strategy=strategy) as sup:
        otp.send_exit("thermometer", otp.KILL)
        await Component.ref("thermometer").call(Component.ping)  # It waits for the new instance.
        print(strategy, "restarts", [info.id for info in sup.which_children() if info.restarts])


async def main() -> None:
    await kill_thermometer("one_for_one")
    await kill_thermometer("rest_for_one")
    await kill_thermometer("one_for_all")


if __name__ == "__main__":
    trio.run(main)
