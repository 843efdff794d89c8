"""The other operations, each at several sizes, to expose costs that grow with size."""

import contextlib
import logging
import os
from functools import partial

import trio

import trio_otp as otp

from .adapters import with_trio_otp
from .measurement import Stopwatch, check_result
from .workloads import Workload

SIZES = (100, 10_000, 100_000)
CASES = {}


class Server(otp.GenServer):
    total = 0

    @otp.handler
    async def add(self, amount):
        self.total += amount
        return self.total

    @otp.handler
    def add_sync(self, amount):
        self.total += amount
        return self.total

    async def handle_call(self, amount, caller):
        self.total += amount
        return otp.Reply(self.total)

    async def handle_cast(self, amount):
        self.total += amount


def register_case(row, title):
    """Register `function(size, stopwatch)`. It returns the operation count, or None for `size`."""

    def register(function):
        CASES[row] = Workload(title, function)
        return function

    return register


async def wait_until(condition):
    while not condition():
        await trio.lowlevel.checkpoint()


def bind_typed_call(ref):
    return partial(ref.call, Server.add)


def register_call_case(row, title, name, bind_call):
    @register_case(row, title)
    async def make_calls(size, stopwatch):
        async with otp.open_server(Server, name=name) as ref:
            call = bind_call(ref)
            with stopwatch:
                for _ in range(size):
                    total = await call(1)
        check_result(total, size)


VIA = otp.Via(otp.Registry(), "s")
register_call_case("call-ref", "call, ref from `open_server`", "s", bind_typed_call)
register_call_case(
    "call-def", "call, `def` handler", "s", lambda ref: partial(ref.call, Server.add_sync)
)
register_call_case("call-name", "call, by name", "s", lambda _: bind_typed_call(Server.ref("s")))
register_call_case("call-via", "call, by `Via`", VIA, lambda _: bind_typed_call(Server.ref(VIA)))
register_call_case(
    "call-raw-pid", "`otp.call`, by pid", "s", lambda ref: partial(otp.call, ref.pid)
)
register_call_case("call-raw-name", "`otp.call`, by name", "s", lambda _: partial(otp.call, "s"))
register_call_case("call-raw-via", "`otp.call`, by `Via`", VIA, lambda _: partial(otp.call, VIA))


class KeyedServer(Server):
    def __init__(self, key):
        self.key = key


@register_case("call-keyed", "call, by `Keyed`")
async def call_keyed_server(size, stopwatch):
    async with otp.open_supervisor([otp.keyed_supervisor(KeyedServer, name="servers")]):
        call = bind_typed_call(KeyedServer.ref(otp.Keyed("servers", "key")))
        await call(0)
        with stopwatch:
            for _ in range(size):
                total = await call(1)
    check_result(total, size)


@register_case("call-keyed-many", "call, by a new `Keyed` ref, to each of N running servers")
async def call_many_keyed_servers(size, stopwatch):
    async def call_all_servers(expected):
        for key in range(size):
            ref = KeyedServer.ref(otp.Keyed("servers", key))
            check_result(await ref.call(Server.add, 1), expected)

    async with otp.open_supervisor([otp.keyed_supervisor(KeyedServer, name="servers")]):
        await call_all_servers(1)
        with stopwatch:
            await call_all_servers(2)


@contextlib.contextmanager
def enable_logging():
    """Format and write records as a service would. The worker process disables logging."""
    with open(os.devnull, "w") as stream:
        logging.basicConfig(stream=stream, level=logging.INFO, force=True)
        logging.disable(logging.NOTSET)
        try:
            yield
        finally:
            logging.disable()


@register_case("restart-logged", "crash, restart and call, with logging at INFO")
async def restart_with_logging(size, stopwatch):
    with enable_logging():
        async with with_trio_otp.open_counter() as counter:
            with stopwatch:
                for _ in range(size):
                    check_result(await counter.crash_and_call(), 0)


@register_case("call-no-debug", "call, after `no_debug`")
async def call_after_no_debug(size, stopwatch):
    async with otp.open_server(Server, debug=["log", "statistics"]) as ref:
        await otp.sys.no_debug(ref)
        with stopwatch:
            for _ in range(size):
                total = await ref.call(Server.add, 1)
    check_result(total, size)


@register_case("call-concurrent", "call, all callers concurrent")
async def call_concurrently(size, stopwatch):
    async with otp.open_server(Server) as ref:
        with stopwatch:
            async with trio.open_nursery() as nursery:
                for _ in range(size):
                    nursery.start_soon(partial(ref.call, Server.add, 1, timeout=60))
        check_result(await ref.call(Server.add, 0), size)


@register_case("cast-raw", "`otp.cast`, by name")
async def cast_by_name(size, stopwatch):
    async with otp.open_server(Server, name="s"):
        with stopwatch:
            for _ in range(size):
                otp.cast("s", 1)
            check_result(await otp.call("s", 0), size)


@register_case("cast-wait", "`cast_wait`, `mailbox_size=10`")
async def cast_with_backpressure(size, stopwatch):
    async with otp.open_server(Server, mailbox_size=10) as ref:
        with stopwatch:
            for _ in range(size):
                await ref.cast_wait(Server.add, 1)
            check_result(await ref.call(Server.add, 0), size)


@register_case("send", "`send`, then `receive`")
async def send_and_receive(size, stopwatch):
    async with otp.open_mailbox() as own_pid:
        with stopwatch:
            for number in range(size):
                otp.send(own_pid, number)
            check_result([await otp.receive() for _ in range(size)], list(range(size)))


@register_case("receive-selective", "selective `receive`, per skipped message")
async def receive_selectively(size, stopwatch):
    async def send_messages():
        for number in range(size):
            await otp.send_wait(own_pid, number)
        otp.send(own_pid, "expected")

    async with otp.open_mailbox() as own_pid:
        with stopwatch:
            otp.spawn(send_messages)
            check_result(await otp.receive(str), "expected")


@register_case("monitor", "`monitor`, `Down`, `demonitor(flush=True)`")
async def monitor_process(size, stopwatch):
    async with otp.open_mailbox():
        pid = otp.spawn(trio.sleep_forever)
        with stopwatch:
            monitors = [otp.monitor(pid) for _ in range(size)]
            await otp.stop(pid)
            for _ in range(size):
                otp.demonitor((await otp.receive(otp.Down)).monitor, flush=True)
        check_result(len(monitors), size)


@register_case("link-chain", "`spawn_link` and exit, in a chain of links")
async def propagate_exit_through_links(size, stopwatch):
    async def spawn_next(remaining):
        if remaining:
            otp.spawn_link(spawn_next, remaining - 1)
            await trio.sleep_forever()
        raise otp.Exit(otp.SHUTDOWN)

    async with otp.open_mailbox():
        with stopwatch:
            check_result(await otp.spawn(spawn_next, size).wait(), otp.SHUTDOWN)


@register_case("timer", "timer, set and then fired or cancelled")
async def set_timers(size, stopwatch):
    async with otp.open_mailbox() as own_pid:
        with stopwatch:
            pending_timers = [otp.send_after(own_pid, None, 999) for _ in range(size // 2)]
            for _ in range(size // 2):
                otp.send_after(own_pid, 1, 0)
            check_result(sum([await otp.receive() for _ in range(size // 2)]), size // 2)
            check_result(all(timer.cancel() for timer in pending_timers), True)


@register_case("registry-dispatch", "registry dispatch, per subscriber")
async def dispatch_to_subscribers(size, stopwatch):
    registry, received = otp.Registry("duplicate"), []

    async def run_subscriber():
        registry.register("topic")
        while True:
            received.append(await otp.receive())

    async with otp.open_mailbox():
        for _ in range(size):
            otp.spawn(run_subscriber)
        await wait_until(lambda: registry.count() == size)
        with stopwatch:
            registry.dispatch("topic", lambda pid, value: otp.send(pid, 1))
            await wait_until(lambda: len(received) == size)


@register_case("registry-key", "register, look up and unregister, with N other keys")
async def register_and_unregister_key(size, stopwatch):
    registry = otp.Registry()
    async with otp.open_mailbox() as own_pid:
        for number in range(size):
            registry.register(number)
        with stopwatch:
            for _ in range(10_000):
                registry.register("extra")
                check_result(registry.lookup("extra"), [(own_pid, None)])
                registry.unregister("extra")
    return 10_000


@register_case("dynamic-child", "start and stop a dynamic child, with N siblings")
async def start_and_stop_dynamic_child(size, stopwatch):
    registry = otp.Registry()
    async with otp.open_dynamic_supervisor() as supervisor:
        for number in range(size):
            await supervisor.start_child(otp.child(Server, name=otp.Via(registry, number)))
        with stopwatch:
            for _ in range(3000):
                spec = otp.child(Server, name=otp.Via(registry, "extra"))
                await supervisor.terminate_child(await supervisor.get_or_start(spec))
        check_result(supervisor.count_children().active, size)
    return 3000


@register_case("static-children", "start and stop a list of children in order")
async def start_and_stop_static_children(size, stopwatch):
    with stopwatch:
        async with otp.open_supervisor(
            [otp.child(Server, id=n) for n in range(size)]
        ) as supervisor:
            check_result(supervisor.count_children().active, size)


@register_case("nested-tree", "start and stop a nested tree, 10 children per supervisor")
async def start_and_stop_nested_tree(size, stopwatch):
    def make_tree(leaf_count, id):
        if leaf_count == 1:
            return otp.child(Server, id=id)
        subtree_sizes = [len(range(index, leaf_count, 10)) for index in range(min(10, leaf_count))]
        children = [make_tree(count, index) for index, count in enumerate(subtree_sizes)]
        return otp.supervisor(children, id=id)

    with stopwatch:
        async with otp.open_supervisor([make_tree(size, "top")]) as supervisor:
            check_result(supervisor.count_children().supervisors, 1)


@register_case("one-for-all", "`one_for_all` restart, per child")
async def restart_one_for_all(size, stopwatch):
    children = [otp.child(Server, name=str(number)) for number in range(size)]
    async with otp.open_supervisor(children, strategy="one_for_all"):
        last = otp.whereis(str(size - 1))
        with stopwatch:
            otp.send_exit("0", otp.KILL)
            await last.wait()
            check_result(await otp.call(str(size - 1), 1, timeout=60), 1)


@register_case("temporary-task", "`temporary.start_soon`, to completion")
async def run_temporary_tasks(size, stopwatch):
    completed = []

    async def run_task():
        completed.append(await trio.lowlevel.checkpoint())

    with stopwatch:
        async with otp.open_supervisor() as supervisor:
            for _ in range(size):
                supervisor.temporary.start_soon(run_task)
    check_result(len(completed), size)


@register_case("ring", "one hop in a ring of processes")
async def send_around_ring(size, stopwatch):
    async def forward_messages(next_pid):
        while True:
            otp.send(next_pid, await otp.receive() + 1)

    async with otp.open_mailbox() as pid:
        for _ in range(size):
            pid = otp.spawn(forward_messages, pid)
        otp.send(pid, 0)
        await otp.receive()
        with stopwatch:
            otp.send(pid, 0)
            check_result(await otp.receive(), size)


def run_benchmark(row, size_text):
    """Return CPU microseconds per operation. A small size is repeated, and the best run counts."""
    size, samples = int(size_text), []
    for _ in range(max(1, min(10, 10_000 // size))):
        stopwatch = Stopwatch()
        operation_count = trio.run(CASES[row].function, size, stopwatch) or size
        samples.append(stopwatch.seconds / operation_count * 1e6)
    return min(samples)
