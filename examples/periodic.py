"""A server that works on a timer, and ends the program after its third round."""

import trio

import trio_otp as otp


class Periodic(otp.GenServer, restart="transient", significant=True):
    def __init__(self, seconds: float, round_count: int) -> None:
        self.seconds = seconds
        self.round_count = round_count
        self.completed_rounds = 0

    def init(self) -> None:
        # The interval ends with this instance, so a restart does not add a second one.
        otp.send_interval(otp.self_pid(), "work", self.seconds)

    def handle_info(self, message: object) -> otp.Step:
        self.completed_rounds += 1
        print("round", self.completed_rounds)
        return otp.Stop() if self.completed_rounds == self.round_count else None


async def main() -> None:
    children = [otp.child(Periodic, 0.1, 3)]
    async with otp.open_supervisor(children, auto_shutdown="any_significant") as sup:
        await sup.wait()
    print("finished")


if __name__ == "__main__":
    trio.run(main)
