import json
import logging
import re

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import (
    Counter,
    capture_result,
    make_recording_spec,
    raise_error,
    wait_forever,
)
from tests.helpers.subprocesses import run_python


async def test_crash_report_has_path_reason_and_decision_but_no_values(caplog):
    inner = otp.supervisor([otp.child(Counter, "state-secret", name="c")], id="inner")
    async with otp.open_supervisor([inner]), otp.open_mailbox(name="client"):
        await capture_result(Counter.ref("c").call(Counter.increment, b"message-secret"))
    crash, decision = caplog.records
    assert (crash.levelname, crash.exc_info[0]) == ("ERROR", TypeError)
    assert crash.message.splitlines()[1:] == [
        "  last message: increment(bytes) from client",
        "  state: Counter(value: str)",
    ]
    assert crash.message.startswith("root/inner/c crashed: TypeError")
    assert re.search(r"root/inner\b(?!/).*restart", decision.message)
    assert crash.exc_text.splitlines()[1].endswith("in increment")
    assert "self.value += amount" in caplog.text
    assert "secret" not in caplog.text


async def test_normal_exits_log_nothing(caplog):
    async def exit_with_reason(reason):
        raise otp.Exit(reason)

    async with otp.open_supervisor([make_recording_spec([], "a"), wait_forever]) as supervisor:
        for reason in (otp.NORMAL, otp.SHUTDOWN, otp.Shutdown("x")):
            supervisor.start_soon(exit_with_reason, reason)
        await otp.stop("a")
    assert caplog.records == []


def test_crash_report_reaches_stderr_without_logging_configuration():
    program = """
import trio, trio_otp as otp
async def broken(): raise KeyError("boom")
async def main():
    async with otp.open_supervisor() as sup: sup.temporary.start_soon(broken)
trio.run(main)
import logging; assert not logging.root.handlers
"""
    result = run_python("-c", program)
    assert result.returncode == 0
    assert "root/broken#1 crashed: KeyError: 'boom'" in result.stderr
    assert "Traceback" in result.stderr
    assert re.search(r"root/broken#1.*not.* restart", result.stderr)


async def test_events_are_published_in_causal_order(events):
    with pytest.raises(otp.MaxRestartsExceeded):
        async with otp.open_supervisor([(raise_error, None, 1)], max_restarts=1):
            await wait_forever()
    child_path = "root/raise_error"
    assert [(type(event).__name__, event.path) for event in events] == [
        ("ProcessStarted", child_path),
        ("ProcessStarted", "root"),
        ("ProcessEnded", child_path),
        ("SupervisorDecided", child_path),
        ("ProcessStarted", child_path),
        ("ProcessEnded", child_path),
        ("SupervisorDecided", child_path),
        ("ProcessEnded", "root"),
    ]
    assert all(event.path in str(event) for event in events)
    assert all("RuntimeError: boom" in str(events[index]) for index in (2, 3, 5, 6))
    assert (events[3].action, events[6].action) == ("restart", "give_up")
    assert (events[2].crashed, events[5].crashed, events[7].reason) == (True, True, otp.SHUTDOWN)
    first, second = (event.pid for event in events.get_by_type(otp.events.SupervisorDecided))
    assert (first, second) == (events[0].pid, events[4].pid)


async def test_rate_limit_applies_to_log_but_not_to_hooks(caplog, events):
    async with otp.open_mailbox():
        for _ in range(1000):
            otp.cast("noisy", None)
        otp.cast("quiet", None)
        assert len(caplog.records) == 11
        for number in range(1000):
            otp.cast(f"unregistered {number}", None)
        assert len(caplog.records) == 100
        await trio.sleep(11)
        assert "1,901 MessagesDropped" in caplog.messages[-1]
        for _ in range(12):
            otp.cast("noisy", None)
    assert len(caplog.records) == 112
    assert events.get_by_type(otp.events.MessagesDropped)[-1].total == 2013


async def test_debug_level_logs_starts_and_exits(caplog):
    caplog.set_level(logging.DEBUG, "trio_otp")
    async with otp.open_server(Counter):
        await wait_all_tasks_blocked()
    assert [(record.otp_path, record.otp_event) for record in caplog.records] == [
        ("Counter", "ProcessStarted"),
        ("Counter", "ProcessEnded"),
    ]
    assert "SHUTDOWN" in caplog.messages[1]


async def test_shutdown_timeout_logs_warning(caplog):
    async with otp.open_supervisor([make_recording_spec([], "slow", stop_seconds=9)]):
        pass
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert re.search("root/slow.*shutdown", record.message)
    assert "in terminate" in record.message


async def test_crash_report_names_handle_continue(caplog):
    class ContinueServer(otp.GenServer):
        def init(self):
            return otp.Continue(1.5)

    async with otp.open_supervisor([otp.child(ContinueServer, restart="temporary")]):
        await wait_all_tasks_blocked()
    assert "last message: handle_continue(float)" in caplog.text


async def test_log_records_carry_path_pid_and_event_name(caplog, events):
    caplog.set_level(logging.DEBUG, "trio_otp")
    async with otp.open_supervisor([make_recording_spec([], "a", stop_seconds=1, shutdown=2)]):
        await capture_result(Counter.ref("a").call(Counter.crash))
        await wait_all_tasks_blocked()
        otp.cast("unregistered", None)
    assert [(record.otp_path, record.otp_event) for record in caplog.records] == [
        (event.path, type(event).__name__) for event in events
    ]
    # Each pid has its own value, which `json` can serialize.
    pairs = {
        (event.pid, json.dumps(record.otp_pid))
        for event, record in zip(events, caplog.records, strict=True)
    }
    assert len(pairs) == len({pid for pid, _ in pairs}) == len({text for _, text in pairs}) == 4
    assert (None, "null") in pairs


async def test_hook_error_and_rate_limit_records_carry_the_same_attributes(caplog):
    async with otp.open_mailbox():
        with otp.events.subscribe(lambda event: 1 / 0):
            for _ in range(11):
                otp.cast("unregistered", None)
        await trio.sleep(11)
    assert len(caplog.records) == 21
    for record in caplog.records:
        assert {"otp_path", "otp_pid", "otp_event"} <= vars(record).keys()
