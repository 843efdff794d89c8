"""Test helpers: crash detection, fault injection, and assertions on messages and events.

Everything here works in any `trio.run`. Only the `supervisor` fixture requires pytest.
"""

from ._assertions import EventLog, assert_receive, record_events, refute_receive
from ._crashes import UnexpectedCrash, allow_crashes, expect_crash, fail_on_crash
from ._faults import chaos, kill

__all__ = [
    "EventLog",
    "UnexpectedCrash",
    "allow_crashes",
    "assert_receive",
    "chaos",
    "expect_crash",
    "fail_on_crash",
    "kill",
    "record_events",
    "refute_receive",
]
