"""Edit a module, reload it and upgrade its running server, while clients keep calling.

The module is written to a temporary directory, so that this program can edit it.
"""

import importlib
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import trio

import trio_otp as otp

CLIENT_COUNT = 20

VERSION_1 = """
import trio_otp as otp

class Tickets(otp.GenServer):
    version = 1

    def __init__(self):
        self.last_number = 0

    @otp.handler
    def issue_ticket(self):
        self.last_number += 1
        return f"old-{self.last_number}"
"""

VERSION_2 = """
import itertools
import trio_otp as otp

class Tickets(otp.GenServer):
    version = 2

    def __init__(self):
        self.numbers = itertools.count(1)

    def code_change(self, old_version, extra):
        self.numbers = itertools.count(self.last_number + 1)
        del self.last_number

    @otp.handler
    def issue_ticket(self):
        return f"new-{next(self.numbers)}"
"""


async def call_until_upgraded(
    module: ModuleType, tickets: list[str], load_reached: trio.Event
) -> None:
    # Both are read once, so the client keeps using the old class.
    server, issue_ticket = module.Tickets.ref("tickets"), module.Tickets.issue_ticket
    ticket = ""
    while not ticket.startswith("new"):
        ticket = await server.call(issue_ticket)
        tickets.append(ticket)
        if len(tickets) >= 1000:
            load_reached.set()


async def main(module: ModuleType, source: trio.Path) -> None:
    tickets: list[str] = []
    load_reached = trio.Event()
    async with otp.open_supervisor([otp.child(module.Tickets, name="tickets")]) as sup:
        pid = otp.whereis("tickets")
        async with trio.open_nursery() as nursery:
            for _ in range(CLIENT_COUNT):
                nursery.start_soon(call_until_upgraded, module, tickets, load_reached)
            await load_reached.wait()
            await source.write_text(VERSION_2)
            importlib.reload(module)
            print("upgraded:", await otp.sys.upgrade(sup, module))

        numbers = sorted(int(ticket.split("-")[1]) for ticket in tickets)
        print("same process:", otp.whereis("tickets") is pid)
        print("no ticket lost or repeated:", numbers == list(range(1, len(tickets) + 1)))
        print("clients that saw the new code:", sum(t.startswith("new") for t in tickets))

        otp.send_exit("tickets", otp.KILL)
        print(
            "after a restart:",
            await module.Tickets.ref("tickets").call(module.Tickets.issue_ticket),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "tickets.py")
        source.write_text(VERSION_1)
        sys.path.insert(0, directory)
        trio.run(main, importlib.import_module("tickets"), trio.Path(source))
