"""Step 7: tests in which no restart can hide a crash. Run this step with pytest."""

import pytest
import station
import trio
from trio.testing import MockClock

import trio_otp as otp
from trio_otp import testing

pytestmark = pytest.mark.trio


async def test_reading_updates_mean(supervisor: otp.SupervisorRef) -> None:
    await supervisor.start_child(station.tree)
    await station.record_reading("kitchen", "20")
    assert await station.record_reading("kitchen", "22") == 21


async def test_invalid_line_crashes_only_its_room(supervisor: otp.SupervisorRef) -> None:
    await supervisor.start_child(station.tree)
    await station.record_reading("kitchen", "20")
    async with testing.expect_crash(ValueError, path="cellar"):
        await station.record_reading("cellar", "#?!")
    assert await station.record_reading("kitchen", "22") == 21


async def test_killed_room_restarts_empty(supervisor: otp.SupervisorRef) -> None:
    await supervisor.start_child(station.tree)
    await station.record_reading("kitchen", "20")
    await testing.kill("kitchen")
    assert await station.record_reading("kitchen", "22") == 22


async def test_calls_succeed_under_random_kills(
    supervisor: otp.SupervisorRef, autojump_clock: MockClock
) -> None:
    tree = await supervisor.start_child(station.tree)
    async with testing.chaos(tree, seed=1, interval=30):
        for _ in range(60):
            assert await station.record_reading("kitchen", "20") == 20
            await trio.sleep(60)
