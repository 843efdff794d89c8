"""A stack, written with Elixir's callbacks: any value is a request."""

from collections.abc import Iterable

import trio

import trio_otp as otp


class Stack(otp.GenServer, restart="transient", shutdown=10):
    def __init__(self, items: Iterable[str]) -> None:
        self.items = list(items)  # A copy, as every restart gets the same argument.

    async def handle_call(self, request: object, caller: otp.Caller) -> otp.Reply[str]:
        return otp.Reply(self.items.pop())

    async def handle_cast(self, request: object) -> None:
        match request:
            case ("push", str(item)):
                self.items.append(item)


async def main() -> None:
    async with otp.open_supervisor([otp.child(Stack, ["hello"], name="stack")]):
        print(await otp.call("stack", "pop"))
        otp.cast("stack", ("push", "world"))
        print(await otp.call("stack", "pop"))
        try:
            await otp.call("stack", "pop")
        except otp.ProcessExited as exited:
            print("crashed:", exited.reason)
        print("after the restart:", await otp.call("stack", "pop"))


if __name__ == "__main__":
    trio.run(main)
