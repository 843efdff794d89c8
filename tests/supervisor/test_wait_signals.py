"""`SupervisorRef.wait(signals=...)`, with real signals raised in this process."""

import signal
import time

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import BackgroundCall, Counter
from trio_otp._signals import DUPLICATE_WINDOW_SECONDS

pytestmark = pytest.mark.real_clock
SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


@pytest.fixture(autouse=True)
def unhandled_signals():
    """The signals that reach the handlers that `wait` replaces and restores."""
    numbers = []
    previous_handlers = {
        number: signal.signal(number, lambda number, frame: numbers.append(number))
        for number in SIGNALS
    }
    yield numbers
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def advance_monotonic_clock(monkeypatch):
    """Stops `time.monotonic`, so that a slow machine cannot end the duplicate window."""
    offsets = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: sum(offsets))
    return offsets.append


async def raise_signal(number):
    await wait_all_tasks_blocked()
    signal.raise_signal(number)
    await wait_all_tasks_blocked()


@pytest.mark.parametrize(
    ("second_signal", "interval", "expected_reason"),
    [
        (signal.SIGUSR1, 0.9 * DUPLICATE_WINDOW_SECONDS, otp.SHUTDOWN),
        (signal.SIGUSR1, 1.1 * DUPLICATE_WINDOW_SECONDS, otp.KILLED),
        (signal.SIGUSR2, 0, otp.KILLED),
    ],
    ids=["duplicate", "late_repeat", "other_signal"],
)
async def test_second_signal_kills_unless_it_is_duplicate(
    second_signal, interval, expected_reason, advance_monotonic_clock
):
    may_exit = trio.Event()

    class SlowServer(Counter):
        async def terminate(self, reason):
            await may_exit.wait()

    async with otp.open_supervisor([SlowServer]) as supervisor, trio.open_nursery() as nursery:
        wait = BackgroundCall(nursery, supervisor.wait, SIGNALS)
        await raise_signal(signal.SIGUSR1)
        advance_monotonic_clock(interval)
        await raise_signal(second_signal)
        may_exit.set()
    assert wait.result is expected_reason


async def test_duplicate_after_fast_stop_does_not_reach_restored_handler(
    unhandled_signals, mock_clock, advance_monotonic_clock
):
    async with otp.open_supervisor([Counter]) as supervisor, trio.open_nursery() as nursery:
        wait = BackgroundCall(nursery, supervisor.wait, SIGNALS)
        await raise_signal(signal.SIGUSR1)
        assert supervisor.pid is None
        await raise_signal(signal.SIGUSR1)
    assert (wait.result, unhandled_signals) == (otp.SHUTDOWN, [])
