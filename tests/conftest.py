"""Fixtures for every test package, and the virtual clock for the tests of the core."""

import importlib
import inspect
import signal
import sys
import textwrap
from pathlib import Path

import pytest
import trio
import trio.testing

import trio_otp as otp

# Async tests in these directories run on the virtual clock, unless marked `real_clock`.
VIRTUAL_CLOCK_DIRECTORIES = {
    Path(__file__).parent / name for name in ("otel", "process", "server", "supervisor", "unit")
}
HANG_TIMEOUT = 365 * 24 * 3600

# A shell starts a background job with SIGINT ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def run_on_virtual_clock(test, clock, instruments):
    async def run_with_timeout():
        # The clock jumps to this deadline, so a test that would hang fails immediately.
        with trio.fail_after(HANG_TIMEOUT):
            await test()

    virtual_clock = trio.testing.MockClock(autojump_threshold=0)
    trio.run(run_with_timeout, clock=virtual_clock, instruments=instruments)


def pytest_collection_modifyitems(items):
    for item in items:
        if (
            item.path.parent in VIRTUAL_CLOCK_DIRECTORIES
            and inspect.iscoroutinefunction(getattr(item, "obj", None))
            and not item.get_closest_marker("real_clock")
        ):
            item.add_marker(pytest.mark.trio(run=run_on_virtual_clock))


class EventLog(list):
    def get_by_type(self, event_type):
        return [event for event in self if isinstance(event, event_type)]

    def get_drops(self):
        """Return the `(cause, count)` of each `MessagesDropped` event."""
        drops = self.get_by_type(otp.events.MessagesDropped)
        return [(event.cause, event.count) for event in drops]


@pytest.fixture
async def events():
    """Every event published during the test."""
    event_log = EventLog()
    with otp.events.subscribe(event_log.append):
        yield event_log


@pytest.fixture
def import_source(tmp_path, monkeypatch):
    """A function that imports source text as the module `live`, or reloads that module from it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_import(source):
        (tmp_path / "live.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        module = sys.modules.get("live")
        return importlib.reload(module) if module else importlib.import_module("live")

    yield write_and_import
    sys.modules.pop("live", None)
