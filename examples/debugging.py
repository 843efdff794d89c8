"""A debugging session on a running server: statistics, a trace, its state and its status."""

import trio

import trio_otp as otp


class Stack(otp.GenServer):
    def __init__(self) -> None:
        self.items: list[int] = []

    @otp.handler
    def push(self, item: int) -> None:
        self.items.append(item)

    @otp.handler
    def pop(self) -> int:
        return self.items.pop()


async def main() -> None:
    async with otp.open_mailbox(name="shell"):
        stack = await otp.start_link(Stack)
        await otp.sys.statistics(stack)
        await otp.sys.trace(stack)

        stack.cast(Stack.push, 1)
        print("state:", (await otp.sys.get_state(stack)).items)
        popped = await stack.call(Stack.pop)

        statistics = await otp.sys.get_statistics(stack)
        assert statistics is not None
        print("popped:", popped)
        print("messages in:", statistics.messages_in, "out:", statistics.messages_out)

        await otp.sys.no_debug(stack)  # A trace that is left on slows the server down.
        await otp.sys.suspend(stack)
        stack.cast(Stack.push, 2)
        status = await otp.sys.get_status(stack)
        print(status.status, "under", status.parent, "with", status.state)
        await otp.sys.resume(stack)
        status = await otp.sys.get_status(stack)
        print(status.status, "under", status.parent, "with", status.state)


if __name__ == "__main__":
    trio.run(main)
