"""A start that takes more than five seconds is reported with its stack."""

import contextlib
import logging

import pytest
import trio

import trio_otp as otp
from tests.helpers.actors import Counter, make_recording_spec, wait_forever


async def connect_to_database(seconds):
    await trio.sleep(seconds)


class SlowInitServer(Counter):
    async def init(self):
        await connect_to_database(self.value)


class SlowLifespanServer(Counter):
    @contextlib.asynccontextmanager
    async def lifespan(self):
        await connect_to_database(self.value)
        yield


async def start_slowly(seconds, task_status):
    await connect_to_database(seconds)
    task_status.started()
    await wait_forever()


def get_slow_starts(events, path):
    return [event for event in events.get_by_type(otp.events.SlowStart) if event.path == path]


@pytest.mark.parametrize("target", [SlowInitServer, SlowLifespanServer, start_slowly])
async def test_slow_start_is_reported_after_five_seconds_and_continues(target, events, caplog):
    async with otp.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        nursery.start_soon(supervisor.start_child, otp.child(target, 60, name="db"))
        await trio.sleep(4.9)
        assert get_slow_starts(events, "root/db") == []
        await trio.sleep(0.2)
        (event,) = get_slow_starts(events, "root/db")
        await trio.sleep(60)
        assert otp.snapshot()["root/db"].status == "running"
        assert (event.pid, event.level) == (otp.whereis("db"), logging.WARNING)
    assert get_slow_starts(events, "root/db") == [event]
    # The stack of an async generator is opaque, so a lifespan's own frames may be missing.
    assert ("lifespan" if target is SlowLifespanServer else "connect_to_database") in event.stack
    assert event.stack in caplog.text


async def test_slow_start_is_reported_for_unsupervised_server(events):
    async with otp.open_mailbox():
        pid = (await otp.start(SlowInitServer, 6)).pid
    assert [event.pid for event in events.get_by_type(otp.events.SlowStart)] == [pid]


async def test_hung_restart_is_reported(events):
    start_durations = [float("inf"), 0]

    class Database(otp.GenServer):
        async def init(self):
            await connect_to_database(start_durations.pop())

    async with otp.open_supervisor([otp.child(Database, name="db")]):
        otp.send_exit("db", otp.KILL)
        await trio.sleep(6)
        (event,) = get_slow_starts(events, "root/db")
    assert "connect_to_database" in event.stack


async def test_fast_start_is_not_reported(events):
    async with otp.open_supervisor([make_recording_spec([], "a", start_seconds=4.9), wait_forever]):
        await trio.sleep(60)
    assert events.get_by_type(otp.events.SlowStart) == []


@pytest.mark.parametrize(("start_timeout", "expected_count"), [(2, 0), (20, 1)])
async def test_slow_start_report_does_not_change_start_timeout(
    start_timeout, expected_count, events
):
    with pytest.raises(otp.StartFailed) as raised:
        async with otp.open_server(SlowInitServer, 60, name="db", start_timeout=start_timeout):
            pytest.fail("the body ran")
    assert isinstance(raised.value.reason, trio.TooSlowError)
    assert trio.current_time() == start_timeout
    await trio.sleep(60)
    assert len(get_slow_starts(events, "db")) == expected_count
