"""An application that crashes and restarts without end, and prints each start and stop."""

import logging
import os
import re
import signal
import sys

import trio

import trio_otp as otp


def write_line(line):
    os.write(1, f"{line}\n".encode())  # KeyboardInterrupt can split a `print`.


class Worker(otp.GenServer):
    def __init__(self, label):
        self.label = label

    async def init(self):
        await trio.sleep(0.002)
        write_line("+" + self.label)

    @otp.handler
    def work(self, number):
        sum(range(300))
        return 1 / (number % 100)

    async def terminate(self, reason):
        await trio.sleep(0.002)
        write_line("-" + self.label)


async def call_worker():
    for number in range(1, 10**9):
        try:
            await Worker.ref("b").call(Worker.work, number)
        except (otp.ProcessExited, otp.NoProcess):
            continue


async def print_booting():
    write_line("booting")


async def main(signals):
    async with otp.open_supervisor(tree, **restart_policy) as supervisor:
        await supervisor.wait(signals)


tree = [
    otp.child(print_booting, restart="temporary"),
    *(otp.child(Worker, label, name=label) for label in "abc"),
    otp.supervisor([call_worker], restart="transient"),
]
restart_policy = {"strategy": "rest_for_one", "max_restarts": 10**9}

if __name__ == "__main__":
    # The crashes are intended, and one can drop the last call of a client that has exited.
    # Their records reach the rate limit if the signal is late.
    expected_messages = re.compile(
        "ZeroDivision|dropped 1 message.* for root/b"
        r"|rate limit: [\d,]+ ProcessEnded(, [\d,]+ SupervisorDecided)?$"
    )
    logging.getLogger("trio_otp").addFilter(
        lambda record: not expected_messages.search(record.getMessage())
    )
    match sys.argv[1]:
        case "run":
            otp.run(otp.supervisor(tree, **restart_policy))
        case "wait":
            trio.run(main, [signal.SIGINT, signal.SIGTERM])
        case "plain":
            trio.run(main, [])
