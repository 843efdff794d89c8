"""A woken server enters its cancel scope late, and is shielded and cancelled all the same."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import wait_forever


class Recorder(otp.GenServer):
    def __init__(self, log):
        self.log = log

    @otp.handler
    def run(self, function):
        return function(self)

    @otp.handler
    def record(self, value):
        self.log.append(value)

    @otp.handler
    async def record_after_sleep(self, value):
        await trio.sleep(1)
        self.log.append(value)


class SlowFormatter(Recorder):
    async def format_status(self, reason):
        await trio.sleep(1)
        self.log.append(reason)


async def cancel_then_cast(cls, send_messages, **options):
    """Return the log of a server that gets messages while its block's body is cancelled."""
    log = []
    with trio.CancelScope() as outer_scope:
        async with otp.open_server(cls, log, **options) as ref:
            await ref.call(Recorder.run, id)
            outer_scope.cancel()
            with trio.CancelScope(shield=True):
                await wait_all_tasks_blocked()
                assert ref.pid is not None
                send_messages(ref)
                await trio.sleep(10)
    return log


@pytest.mark.parametrize("options", [{}, {"idle_timeout": 1000}], ids=["fast", "slow"])
@pytest.mark.parametrize("method", [Recorder.record, Recorder.record_after_sleep])
async def test_outer_cancellation_does_not_reach_handler(method, options):
    assert await cancel_then_cast(Recorder, lambda ref: ref.cast(method, 1), **options) == [1]


async def test_outer_cancellation_does_not_reach_end_of_time_slice():
    def send_backlog(ref):
        for number in range(1000):
            ref.cast(Recorder.record, number)

    assert await cancel_then_cast(Recorder, send_backlog) == list(range(1000))


async def test_outer_cancellation_does_not_reach_format_status_for_debugger():
    log = await cancel_then_cast(
        SlowFormatter, lambda ref: ref.cast(Recorder.record, 1), debug=["log"]
    )
    assert log == ["normal", 1, "normal"]


async def test_outer_cancellation_does_not_reach_format_status_after_crash():
    log = []
    with trio.CancelScope() as outer_scope:
        async with otp.open_mailbox():
            ref = await otp.start(SlowFormatter, log)
            outer_scope.cancel()
            with trio.CancelScope(shield=True):
                ref.cast(Recorder.run, None)
                assert isinstance(await ref.pid.wait(), TypeError)
    assert log == ["terminate"]


async def test_kill_before_first_await_cancels_it():
    def kill_self_and_sleep(server):
        otp.send_exit(otp.self_pid(), otp.KILL)
        return wait_forever()

    async with otp.open_mailbox():
        ref = await otp.start(Recorder, [])
        start_time = trio.current_time()
        with pytest.raises(otp.ProcessExited, match="KILLED"):
            await ref.call(Recorder.run, kill_self_and_sleep)
        assert trio.current_time() == start_time


async def test_kill_ends_idle_server_that_has_helper():
    async with otp.open_mailbox():
        ref = await otp.start(Recorder, [])
        await ref.call(Recorder.run, lambda server: server.start_soon(trio.sleep_forever))
        otp.send_exit(pid := ref.pid, otp.KILL)
        await wait_all_tasks_blocked()
        assert not pid.alive
