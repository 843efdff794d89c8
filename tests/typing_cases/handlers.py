"""Input for mypy and pyright, never run. Each must reject exactly the `# rejected` lines.

mypy does not check the remaining parameters of a `partial` that is passed as a callable, so it
accepts the `# rejected by pyright` lines.
"""

from collections.abc import Iterable
from functools import partial
from signal import SIGINT, SIGTERM
from typing import assert_type

import outcome
import trio

import trio_otp as otp


class Counter(otp.GenServer):
    def __init__(self, value: int) -> None:
        self.value = value

    @otp.handler
    def get_value(self) -> int:
        return self.value

    @otp.handler
    async def increment(self, amount: int, times: int = 1) -> int:
        return amount * times

    @otp.handler(raises=KeyError)
    def get_name(self) -> otp.Reply[str]:
        return otp.Reply("counter", then=otp.HIBERNATE)

    @otp.handler(concurrent=True)
    async def defer_reply(self) -> otp.Reply[bytes]:
        return otp.NoReply()

    @otp.handler
    def stop_self(self) -> otp.Stop:
        return otp.Stop()


class Doubler(Counter, restart="transient", shutdown=10):
    @otp.handler
    def double(self) -> float:
        return 2.0


class Stack(otp.GenServer):
    def __init__(self, items: Iterable[str]) -> None:
        self.items = list(items)

    def init(self) -> otp.Continue:
        return otp.Continue("load")

    async def handle_call(self, request: object, caller: otp.Caller) -> otp.Reply[str]:
        return otp.Reply(self.items.pop())

    async def handle_cast(self, request: object) -> None:
        pass

    def handle_info(self, message: object) -> otp.Step:
        return otp.Timeout(1)

    @otp.handler
    def get_size(self) -> int:
        return len(self.items)


class Store(otp.GenServer, context="sender"):
    @otp.handler
    def put(self, key: str, value: int, *, ttl: float = 0) -> bool:
        return True

    @otp.handler
    async def get(self, key: str, *, default: int) -> int:
        return default

    @otp.handler
    def pop(self) -> str | otp.Stop:
        return otp.Stop()

    @otp.handler
    async def pop_async(self, *, wait: bool = False) -> str | otp.Stop:
        return otp.Stop()

    @otp.handler
    def peek(self) -> str | otp.Continue | None:
        return None

    @otp.handler
    def reply_or_stop(self) -> otp.Reply[str] | otp.Stop:
        return otp.Stop()

    @otp.handler
    def reply_now_or_later(self) -> str | otp.Reply[str]:
        return otp.NoReply()

    @otp.handler
    async def get_keys(self) -> list[str] | otp.Reply[list[str]] | otp.Timeout:
        return []

    @otp.handler
    def get_any_type(self) -> int | str:
        return 0


class App(otp.Supervisor, strategy="rest_for_one"):
    def children(self) -> list[otp.ChildLike]:
        return [(Counter, 0), otp.child(Stack, ["a"]), otp.DynamicSupervisor, trio.sleep_forever]


async def poll(url: str) -> None:
    pass


async def echo(stream: trio.SocketStream) -> None:
    pass


async def listen(port: int, *, task_status: trio.TaskStatus[int]) -> None:
    pass


async def connect(port: int, task_status: trio.TaskStatus[None]) -> None:
    pass


async def watch(
    path: str, interval: float = 1, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    pass


async def check_result_types(store: otp.Ref[Store]) -> None:
    assert_type(await store.call(Store.pop), str)
    assert_type(await store.call(Store.pop_async), str)
    assert_type(await store.call(Store.peek), str | None)
    assert_type(await store.call(Store.reply_or_stop), str)
    assert_type(await store.call(Store.reply_now_or_later), str)
    assert_type(await store.call(Store.get_keys), list[str])
    assert_type(await store.call(Store.get_any_type), int | str)


async def check_partial(store: otp.Ref[Store]) -> None:
    assert_type(await store.call(partial(Store.put, ttl=5), "key", 1), bool)
    assert_type(await store.call(partial(Store.put, value=1), "key", timeout=1), bool)
    assert_type(await store.call(partial(Store.get, default=0), "key"), int)
    assert_type(await store.call(partial(Store.pop_async, wait=True)), str)
    store.cast(partial(Store.put, ttl=5), "key", 1)
    await store.cast_wait(partial(Store.put, ttl=5), "key", 1)
    await store.call(partial(Store.put, ttl="long"), "key", 1)  # rejected
    await store.call(partial(Store.put, tll=5), "key", 1)  # rejected
    store.cast(partial(Store.put, ttl="long"), "key", 1)  # rejected
    await store.call(Store.get, "key")  # rejected
    await store.call(partial(Store.put, ttl=5), 1, "key")  # rejected by pyright
    await store.call(partial(Counter.increment, times=2), 1)  # rejected by pyright


def check_function_children() -> None:
    otp.child(poll, "feed", restart="transient")
    otp.child(partial(poll, url="feed"))
    otp.child((poll, "feed"))
    otp.child(listen, 80)
    otp.child(connect, 80)
    otp.child(watch, "path")
    otp.child(watch, "path", 5)
    otp.child(trio.serve_tcp, echo, 8000)
    otp.child(lambda: poll("feed"))
    otp.child(poll, 1)  # rejected
    otp.child(poll)  # rejected
    otp.child(poll, "feed", "extra")  # rejected
    otp.child(listen, "80")  # rejected
    otp.child(connect, "80")  # rejected
    otp.child(watch, 1)  # rejected
    otp.child(Store, context="caller")  # rejected


async def check_accepted_usage(counter: otp.Ref[Counter], doubler: otp.Ref[Doubler]) -> None:
    assert_type(await counter.call(Counter.get_value), int)
    assert_type(await counter.call(Counter.increment, 3), int)
    assert_type(await counter.call(Counter.increment, 3, 2, timeout=1), int)
    assert_type(await counter.call(Counter.get_name), str)
    assert_type(await counter.call(Counter.defer_reply), bytes)
    assert_type(await counter.call(Counter.stop_self), None)
    assert_type(await doubler.call(Counter.get_value), int)
    assert_type(await doubler.call(Doubler.double), float)
    assert_type(await otp.sys.get_state(counter), Counter)
    assert_type(await otp.receive(otp.Down), otp.Down)
    assert_type(Counter.ref("counter"), otp.Ref[Counter])
    assert_type(await otp.start(Counter, 0, name="counter"), otp.Ref[Counter])
    counter.cast(Counter.increment, 3)
    await counter.cast_wait(Counter.increment, 3)
    counter = doubler
    async with otp.open_server(Counter, 0) as ref:
        assert_type(ref, otp.Ref[Counter])
    async with otp.open_supervisor([App, otp.child(poll, "feed")], max_restarts=10) as supervisor:
        assert_type(await supervisor.start_child(otp.child(Counter, 0)), otp.Ref[Counter])
        supervisor.start_soon(poll, "feed")
        await supervisor.start(
            partial(trio.serve_tcp, echo, 8000, handler_nursery=supervisor.temporary)
        )
        await supervisor.wait(signals=[SIGINT, SIGTERM])


async def check_rejected_usage(counter: otp.Ref[Counter], supervisor: otp.SupervisorRef) -> None:
    await counter.call(Counter.increment, "oops")  # rejected
    await counter.call(Counter.increment)  # rejected
    await counter.call(Counter.get_value, 1)  # rejected
    await counter.call(Stack.get_size)  # rejected
    await counter.call(Doubler.double)  # rejected
    counter.cast(Counter.increment, "oops")  # rejected
    counter.cast(Counter.increment)  # rejected
    counter.cast(Stack.get_size)  # rejected
    otp.child(Counter, "zero")  # rejected
    otp.child(Counter, 0, restart="always")  # rejected
    otp.open_supervisor(strategy="any")  # rejected
    supervisor.start_soon(poll, 1)  # rejected


async def measure_length(text: str) -> int:
    return len(text)


async def use_pools_and_tasks(sup: otp.SupervisorRef) -> None:
    workers = await sup.start_child(otp.pool(otp.child(Counter, 0), size=2))
    assert_type(await workers.call(Counter.get_value), int)
    assert_type(otp.pool(partial(Counter, 0), size=2), otp.ChildSpec[Counter])
    otp.pool(measure_length, size=2)  # rejected
    assert_type(await sup.start_task(measure_length, "text", timeout=1).get_result(), int)
    sup.start_task(measure_length, 1)  # rejected
    async with sup.map_tasks(measure_length, ["text"], concurrency=2) as results:
        async for text, result in results:
            assert_type(text, str)
            assert_type(result, outcome.Value[int] | outcome.Error)
    sup.map_tasks(measure_length, [1], concurrency=2)  # rejected
