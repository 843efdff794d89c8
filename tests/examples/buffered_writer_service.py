"""A producer, a buffered writer and an unreliable store. Arguments: DIRECTORY WRITER_SHUTDOWN.

The store appends rows to `DIRECTORY/rows`, and is unavailable while `DIRECTORY/outage` exists.
"""

import contextlib
import logging
import math
import sys
from pathlib import Path

import trio_otp as otp

BATCH_SIZE = 50
MAILBOX_SIZE = 200


class Store(otp.GenServer, name="store", backoff=otp.Backoff(initial=0.02, maximum=0.1)):
    def __init__(self, directory):
        self.directory = directory

    def init(self):
        self.check_connection()

    def check_connection(self):
        if (self.directory / "outage").exists():
            print("store unavailable")
            raise ConnectionError("the store is unavailable")

    @otp.handler
    def insert_rows(self, rows):
        self.check_connection()
        with (self.directory / "rows").open("a") as file:
            file.writelines(f"{row}\n" for row in rows)


class Writer(otp.GenServer, name="writer", mailbox_size=MAILBOX_SIZE):
    def __init__(self):
        self.buffer = []

    @contextlib.asynccontextmanager
    async def lifespan(self):
        try:
            yield
        finally:
            # The library counts the messages that it drops, but cannot count rows in this buffer.
            print("unflushed", len(self.buffer))

    @otp.handler
    async def add_row(self, row):
        # Flush first, so that an interrupted message is not also counted in the buffer.
        if len(self.buffer) == BATCH_SIZE:
            await self.flush_buffer()
        self.buffer.append(row)

    async def flush_buffer(self):
        store = Store.ref("store")
        while self.buffer:
            with contextlib.suppress(otp.ProcessExited):
                await store.call(
                    Store.insert_rows, tuple(self.buffer), timeout=math.inf, wait_for_restart=True
                )
                self.buffer.clear()

    async def terminate(self, reason):
        await self.flush_buffer()


async def produce_rows():
    accepted_count = 0
    with otp.move_on_at_stop():
        while True:
            await Writer.ref("writer").cast_wait(Writer.add_row, accepted_count)
            accepted_count += 1
            if accepted_count == 1000:
                print("under load")
    print("accepted", accepted_count)


def print_dropped_rows(event):
    if isinstance(event, otp.events.MessagesDropped) and event.path == "root/writer":
        print("dropped", event.count, *event.message_types)


@contextlib.asynccontextmanager
async def subscribe_to_drops():
    with otp.events.subscribe(print_dropped_rows):
        yield


if __name__ == "__main__":
    directory, writer_shutdown = Path(sys.argv[1]), float(sys.argv[2])
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(otp_event)s %(otp_path)s: %(message)s"))
    logging.getLogger("trio_otp").addHandler(handler)
    children = [(Store, directory), otp.child(Writer, shutdown=writer_shutdown), produce_rows]
    otp.run(children, within=[subscribe_to_drops()])
