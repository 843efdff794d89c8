"""One node of the rolling-deploy test, in release 1 or 2.

Release 2 adds a field to `Order` and a parameter to `Shop.add_item`. Every message has a unique
id. At exit the node prints what it sent, handled and saw dropped, as JSON.
"""

import collections
import dataclasses
import itertools
import json
import logging
import os
import sys

import trio

import trio_otp as otp
from trio_otp import cluster

NODES = ("a", "b", "c")
LEDGER = otp.Global("ledger")
NAME, URL, OPTIONS = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
RELEASE = OPTIONS["release"]
report = collections.defaultdict(list)
message_ids = (f"{os.getpid()}-{number}" for number in itertools.count())


@dataclasses.dataclass
class Order:
    id: str
    if RELEASE == 2:
        note: str = ""


class Shop(otp.GenServer):
    @otp.handler
    def place_order(self, order: Order) -> Order:
        report["handled"].append(order.id)
        return order

    if RELEASE == 1:

        @otp.handler
        def add_item(self, id: str) -> None:
            report["handled"].append(id)

    else:

        @otp.handler
        def add_item(self, id: str, quantity: int = 1) -> None:
            report["handled"].append(id)


async def send_requests(address):
    shop, is_singleton = Shop.ref(address), address == LEDGER
    new_arguments = () if RELEASE == 1 else (2,)

    async def call(handler, id, *args):
        try:
            await shop.call(handler, *args, timeout=30, wait_for_restart=is_singleton)
        except (TypeError, otp.NoProcess, otp.ProcessExited) as error:
            begun = getattr(error, "begun", False)
            report["failed_calls"].append([id, is_singleton, type(error).__name__, begun])
        else:
            report["completed_calls"].append(id)

    for round_number in itertools.count():
        ids = list(itertools.islice(message_ids, 22))
        for id in ids[3:]:
            shop.cast(Shop.place_order, Order(id))
        shop.cast(Shop.add_item, ids[2], *new_arguments)
        report["casts"] += ids[2:]
        await call(Shop.place_order, ids[0], Order(ids[0]))
        await call(Shop.add_item, ids[1], ids[1], *new_arguments)
        if round_number == 20:
            print("loaded", flush=True)
        with otp.move_on_at_stop() as scope:
            await trio.sleep(0.002)
        if scope.cancelled_caught:
            return


def record_event(event):
    if isinstance(event, otp.events.MessagesDropped):
        report["dropped_counts"].append(event.count)
    elif getattr(event, "crashed", False) or getattr(event, "kind", "") == "disconnected":
        report["problems"].append(str(event))


async def run_node():
    addresses = [LEDGER, *(otp.Remote("shop", node) for node in NODES if node != NAME)]
    senders = [otp.child(send_requests, a, id=a, graceful=True, shutdown=30) for a in addresses]
    children = [
        otp.child(Shop, name="shop", graceful=True),
        cluster.node(NAME, URL),
        cluster.singleton(otp.child(Shop, id="ledger", name=LEDGER, graceful=True)),
        *senders,
    ]
    with otp.events.subscribe(record_event):
        async with otp.open_supervisor(children, max_restarts=0):
            await trio.to_thread.run_sync(sys.stdin.read)


if __name__ == "__main__":
    logging.disable()
    trio.run(run_node)
    print(json.dumps(report))
