"""Three node processes on a private broker: a `multi_call`, then a takeover.

    python examples/cluster/three_nodes.py

It needs the extra `cluster`, and `valkey-server` or `redis-server` on PATH.
"""

import os
import sys

import trio

import trio_otp as otp
from trio_otp import cluster

STACKS = {"foo": ["hello"], "bar": ["world"], "baz": ["again"]}
LEADER = otp.Global("leader")
LEASE = 2  # Short, so that the takeover is quick.


class Stack(otp.GenServer):
    def __init__(self, items: list[str]) -> None:
        self.items = list(items)

    def handle_call(self, request: object, caller: otp.Caller) -> otp.Reply[str]:
        return otp.Reply(self.items.pop())

    def handle_cast(self, request: object) -> None:
        match request:
            case ("push", str(item)):
                self.items.append(item)


class Leader(otp.GenServer):
    @otp.handler
    def get_node_and_token(self) -> tuple[str, int]:
        return cluster.this_node(), cluster.fencing_token(LEADER)


async def run_node_tree(name: str, url: str) -> None:
    children = [
        otp.child(Stack, STACKS[name], name="stack"),
        cluster.node(name, url, lease=LEASE),
        cluster.singleton(otp.child(Leader, name=LEADER)),
    ]
    async with otp.open_supervisor(children) as sup:
        await sup.wait()


async def find_leader() -> tuple[str, int]:
    while True:
        try:
            return await Leader.ref(LEADER).call(Leader.get_node_and_token)
        except (otp.NoProcess, otp.ProcessExited):
            await trio.sleep(0.05)  # No node has the name at this moment.


async def run_demo(processes: dict[str, trio.Process]) -> None:
    await cluster.wait_for_nodes(*STACKS)
    print("nodes:", cluster.nodes())
    print("pop:", await cluster.multi_call("stack", "pop", nodes=STACKS))

    leader, token = await find_leader()
    print(f"{leader} leads, with fencing token {token}; killing its process")
    processes[leader].kill()
    await processes[leader].wait()
    next_leader, next_token = await find_leader()
    print(f"{next_leader} has taken over, with a token that is {next_token - token} higher")

    cluster.abcast("stack", ("push", "still here"), nodes=cluster.nodes())
    print("pop:", await cluster.multi_call("stack", "pop", nodes=STACKS))


async def main() -> None:
    async with cluster.open_broker() as url, otp.open_dynamic_supervisor() as sup:
        # The URL holds a password, which a command line would show to every user.
        environment = {**os.environ, "BROKER_URL": url}

        async def run_node(name: str, task_status: trio.TaskStatus[trio.Process]) -> None:
            command = [sys.executable, __file__, name]
            await trio.run_process(command, env=environment, check=False, task_status=task_status)

        processes = {name: await sup.start(run_node, name) for name in STACKS}
        async with cluster.open_node("shell", url, lease=LEASE):
            await run_demo(processes)
        await sup.stop()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        trio.run(run_node_tree, sys.argv[1], os.environ["BROKER_URL"])
    else:
        trio.run(main)
