"""`handler_timeout` crashes a server that is stuck in one callback."""

import math

import pytest
import trio

import trio_otp as otp
from tests.helpers.actors import Counter, RecordingServer, capture_result, wait_forever


async def query_database():
    await wait_forever()


class StuckServer(Counter):
    @otp.handler(raises=Exception)
    async def run_query(self):
        await query_database()

    @otp.handler
    def continue_with_query(self):
        return otp.Continue(None)

    async def handle_call(self, request, caller):
        await query_database()

    async def handle_cast(self, request):
        await query_database()

    handle_info = handle_continue = handle_cast


@pytest.mark.parametrize(
    "send_message",
    [
        pytest.param(lambda ref: ref.cast(StuckServer.run_query), id="handler"),
        pytest.param(lambda ref: ref.cast(StuckServer.continue_with_query), id="handle_continue"),
        pytest.param(lambda ref: otp.spawn(capture_result, otp.call(ref, 1)), id="handle_call"),
        pytest.param(lambda ref: otp.cast(ref, 1), id="handle_cast"),
        pytest.param(lambda ref: otp.send(ref, 1), id="handle_info"),
    ],
)
async def test_stuck_callback_crashes_server_with_stack_in_report(send_message, events, caplog):
    spec = otp.child(StuckServer, handler_timeout=3, restart="transient")
    async with otp.open_supervisor() as supervisor:
        ref = await supervisor.start_child(spec)
        pid = ref.pid
        await trio.sleep(10)
        send_message(ref)
        reason = await pid.wait()
        assert (type(reason), trio.current_time()) == (otp.HandlerTimeout, 13)
        assert await ref.call(Counter.get_value) == 0
    ended = events.get_by_type(otp.events.ProcessEnded)
    assert [event.pid for event in ended if event.crashed] == [pid]
    assert "handler_timeout=3" in str(reason)
    assert "in query_database" in caplog.text


async def test_handler_timeout_as_class_keyword_fails_caller_despite_raises_option():
    class LimitedServer(StuckServer, handler_timeout=3):
        pass

    async with otp.open_mailbox():
        ref = await otp.start(LimitedServer)
        with pytest.raises(otp.ProcessExited) as raised:
            await ref.call(StuckServer.run_query)
    assert (type(raised.value.reason), raised.value.begun) == (otp.HandlerTimeout, True)
    assert trio.current_time() == 3


async def test_handler_timeout_runs_terminate_like_any_crash():
    log = []
    async with otp.open_mailbox():
        ref = await otp.start(RecordingServer, log, "a", 0, 1, handler_timeout=3)
        pid = ref.pid
        ref.cast(Counter.sleep, 99)
        assert type(await pid.wait()) is otp.HandlerTimeout
        assert (log, trio.current_time()) == (["+a", "-a"], 4)


async def test_handler_timeout_applies_to_each_callback_and_not_to_idle_time():
    async with otp.open_server(Counter, handler_timeout=3) as ref:
        for _ in range(10):
            ref.cast(Counter.sleep, 2.9)
        await trio.sleep(100)
        await otp.sys.suspend(ref)
        await trio.sleep(100)
        await otp.sys.resume(ref)
        assert await ref.call(Counter.sleep, 2.9) == "slept"


async def test_handler_timeout_is_measured_from_start_of_stuck_callback():
    async with otp.open_mailbox():
        ref = await otp.start(Counter, handler_timeout=3)
        pid = ref.pid
        for seconds in (2, 2, 99):
            ref.cast(Counter.sleep, seconds)
        assert (type(await pid.wait()), trio.current_time()) == (otp.HandlerTimeout, 7)


@pytest.mark.parametrize("options", [{}, {"handler_timeout": math.inf}], ids=str)
async def test_handler_timeout_is_infinite_by_default(options):
    async with otp.open_server(Counter, **options) as ref:
        assert await ref.call(Counter.sleep, 86_400, timeout=math.inf) == "slept"


@pytest.mark.parametrize("value", [-1, math.nan, "soon"])
def test_handler_timeout_rejects_invalid_value(value):
    with pytest.raises((TypeError, ValueError), match=f"handler_timeout.*{value}"):
        otp.child(Counter, handler_timeout=value)
