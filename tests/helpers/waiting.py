"""Polling on the real clock, for conditions that have no notification."""

import inspect
import time

import trio

# The upper bound on any real-time wait. Only a failing test reaches it.
TIMEOUT_SECONDS = 30
_POLL_INTERVAL_SECONDS = 0.005


async def wait_until(condition):
    """Poll `condition`, a sync or async function, and return its first true result."""
    with trio.fail_after(TIMEOUT_SECONDS):
        while True:
            result = condition()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
            await trio.sleep(_POLL_INTERVAL_SECONDS)


def wait_until_sync(condition, description="the condition"):
    """The blocking form of `wait_until`, for code outside `trio.run`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {TIMEOUT_SECONDS} s waiting for {description}")
        time.sleep(_POLL_INTERVAL_SECONDS)
    return result
