"""Every kind of handler interprets its result in the same way."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import capture_result


class Server(otp.GenServer):
    """Each handler returns the result of the function that it is sent."""

    def __init__(self):
        self.continued_with = []

    @otp.handler
    def run_sync(self, make_result):
        return make_result()

    @otp.handler
    async def run_async(self, make_result):
        return make_result()

    @otp.handler(concurrent=True)
    async def run_concurrently(self, make_result):
        return make_result()

    def handle_call(self, make_result, caller):
        return make_result()

    def handle_continue(self, value):
        self.continued_with.append(value)


def call_server(ref, handler_name, make_result):
    if handler_name == "handle_call":
        return otp.call(ref, make_result)
    return ref.call(getattr(Server, handler_name), make_result)


class Success(otp.Reply):
    pass


class Deferred(otp.NoReply):
    pass


class Resume(otp.Continue):
    pass


class Finish(otp.Stop):
    pass


HANDLER_NAMES = ["run_sync", "run_async", "run_concurrently"]
with_each_call_path = pytest.mark.parametrize("handler_name", [*HANDLER_NAMES, "handle_call"])


@with_each_call_path
async def test_reply_subclass_is_unwrapped_and_its_action_applied(handler_name):
    async with otp.open_server(Server) as ref:
        assert await call_server(ref, handler_name, lambda: Success(1)) == 1
        assert await call_server(ref, handler_name, lambda: Success(2, then=Resume("next"))) == 2
        await wait_all_tasks_blocked()
        assert (await otp.sys.get_state(ref)).continued_with == ["next"]


@with_each_call_path
async def test_no_reply_subclass_defers_reply(handler_name):
    async def reply_later(caller):
        await trio.sleep(1)
        caller.reply("deferred")

    def defer_reply():
        otp.spawn(reply_later, otp.current_caller())
        return Deferred()

    async with otp.open_server(Server) as ref:
        assert await call_server(ref, handler_name, defer_reply) == "deferred"


@pytest.mark.parametrize("handler_name", HANDLER_NAMES)
async def test_action_subclass_is_applied_for_call_and_cast(handler_name):
    async with otp.open_server(Server) as ref:
        pid = ref.pid
        ref.cast(getattr(Server, handler_name), lambda: Success(1, then=Resume("cast")))
        await wait_all_tasks_blocked()
        assert await call_server(ref, handler_name, lambda: Resume("call")) is None
        await wait_all_tasks_blocked()
        assert (await otp.sys.get_state(ref)).continued_with == ["cast", "call"]
        assert await call_server(ref, handler_name, Finish) is None
        assert not pid.alive


class PlainAwaitable:
    """An awaitable that is not a coroutine, such as a decorator might return."""

    was_awaited = False

    def __init__(self, result=None):
        self.result = result

    def __await__(self):
        return self.get_result().__await__()

    async def get_result(self):
        self.was_awaited = True
        await trio.lowlevel.checkpoint()
        return self.result


async def test_sync_callbacks_agree_on_awaiting_a_plain_awaitable():
    async def is_awaited_from(callback_name, trigger):
        awaitable = PlainAwaitable(otp.Reply(1) if callback_name == "handle_call" else None)
        server_class = type("Server", (Server,), {callback_name: lambda self, *args: awaitable})

        async def run_server():
            async with otp.open_server(server_class) as ref:
                await trigger(ref)

        await capture_result(run_server())
        return awaitable.was_awaited

    triggers = {
        "init": otp.sys.get_state,
        "terminate": otp.stop,
        "run_sync": lambda ref: ref.call(Server.run_sync, None),
        "run_concurrently": lambda ref: ref.call(Server.run_concurrently, None),
        "handle_call": lambda ref: otp.call(ref, None),
        "handle_cast": lambda ref: otp.cast_wait(ref, None),
        "handle_info": lambda ref: otp.send_wait(ref, None),
        "handle_continue": lambda ref: ref.call(Server.run_sync, lambda: otp.Continue(None)),
    }
    results = {name: await is_awaited_from(name, trigger) for name, trigger in triggers.items()}
    assert len(set(results.values())) == 1, results


async def test_async_and_concurrent_handlers_agree_on_a_returned_awaitable():
    async with otp.open_server(Server) as ref:
        result_types = {
            type(await call_server(ref, handler_name, lambda: PlainAwaitable("value")))
            for handler_name in ("run_async", "run_concurrently")
        }
    assert len(result_types) == 1
