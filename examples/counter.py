"""A counter that crashes, and is restarted with its initial value.

The crash report on standard error is expected.
"""

import trio

import trio_otp as otp


class Counter(otp.GenServer):
    def __init__(self, value: int) -> None:  # Every start and restart builds a new instance.
        self.value = value

    @otp.handler
    def get_value(self) -> int:
        return self.value

    @otp.handler
    def increment(self, amount: int) -> int:
        old_value = self.value
        self.value += amount
        return old_value


async def main() -> None:
    children = [otp.child(Counter, 0, name="counter")]
    async with otp.open_supervisor(children, strategy="one_for_one") as sup:
        print(sup.count_children())
        counter = Counter.ref("counter")
        await counter.call(Counter.increment, 3)
        print("after an increment:", await counter.call(Counter.get_value))
        try:
            # A type checker rejects this call. At run time it crashes the server.
            await counter.call(Counter.increment, "oops")  # type: ignore[arg-type]
        except otp.ProcessExited as exited:
            print("the call failed:", repr(exited.reason))
        # No sleep is needed: a call to a name waits for the new instance.
        print("after the restart:", await counter.call(Counter.get_value))


if __name__ == "__main__":
    trio.run(main)
