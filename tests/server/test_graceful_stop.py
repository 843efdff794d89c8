"""A server handles the messages that it has accepted before it stops, or reports them dropped."""

import collections
import contextlib
import logging

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import (
    BackgroundCall,
    Counter,
    RecordingServer,
    make_recording_spec,
    raise_error,
    wait_forever,
)


class Writer(Counter):
    """Takes one second per row. It has no `terminate`, `lifespan` or concurrent handler."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    @otp.handler
    async def write_row(self, row):
        await trio.sleep(1)
        self.rows.append(row)
        return row


def cast_rows(row_count):
    for row in range(row_count):
        Writer.ref("writer").cast(Writer.write_row, row)


def count_dropped_types(events):
    """Return the sum of `message_types` over all drop events, and check it against `count`."""
    totals = collections.Counter()
    for event in events.get_by_type(otp.events.MessagesDropped):
        assert sum(event.message_types.values()) == event.count
        totals.update(event.message_types)
    return dict(totals)


def get_drop_exit_reasons(events):
    return {event.exit_reason for event in events.get_by_type(otp.events.MessagesDropped)}


@contextlib.asynccontextmanager
async def open_unsupervised(spec):
    async with otp.open_mailbox():
        await otp.start(spec)
        yield


@pytest.mark.parametrize(
    "open_block",
    [
        pytest.param(lambda spec: otp.open_supervisor([spec]), id="static"),
        pytest.param(lambda spec: otp.open_dynamic_supervisor([spec]), id="dynamic"),
        pytest.param(lambda spec: otp.open_supervisor([otp.supervisor([spec])]), id="nested"),
        pytest.param(otp.open_server, id="open_server"),
        pytest.param(open_unsupervised, id="unsupervised"),
    ],
)
async def test_block_exit_handles_accepted_casts_by_default(open_block, events):
    rows = []
    async with open_block(otp.child(Writer, rows, name="writer")):
        cast_rows(4)
    assert (rows, events.get_drops(), trio.current_time()) == ([0, 1, 2, 3], [], 4)


@pytest.mark.parametrize("cause", ["terminate_child", "group_restart", "cancellation"])
async def test_supervisor_initiated_stop_handles_accepted_casts_by_default(cause, events):
    rows = []
    children = [otp.child(Counter, name="sibling"), otp.child(Writer, rows, name="writer")]
    with trio.CancelScope() as scope:
        async with otp.open_supervisor(children, strategy="one_for_all") as supervisor:
            cast_rows(4)
            await trio.sleep(0.5)
            match cause:
                case "terminate_child":
                    await supervisor.terminate_child("writer")
                case "group_restart":
                    otp.send_exit("sibling", otp.KILL)
                case "cancellation":
                    scope.cancel()
            await trio.sleep(10)
    assert (rows, events.get_drops()) == ([0, 1, 2, 3], [])


async def test_linked_parent_crash_handles_accepted_casts_by_default():
    rows = []

    async def run_parent():
        await otp.start_link(Writer, rows, name="writer")
        cast_rows(3)
        await raise_error()

    async with otp.open_mailbox():
        otp.spawn(run_parent)
        await trio.sleep(10)
        assert (rows, otp.whereis("writer")) == ([0, 1, 2], None)


async def test_stop_replies_to_accepted_calls_by_default():
    async with trio.open_nursery() as nursery, otp.open_server(Writer, []) as writer:
        calls = [BackgroundCall(nursery, writer.call, Writer.write_row, row) for row in range(3)]
        await wait_all_tasks_blocked()
    assert [call.result for call in calls] == [0, 1, 2]


async def test_stop_at_shutdown_timeout_reports_interrupted_and_queued_casts(events, caplog):
    rows = []
    async with otp.open_server(Writer, rows, name="writer", shutdown=3.5):
        cast_rows(10)
    assert (rows, trio.current_time()) == ([0, 1, 2], 3.5)
    assert count_dropped_types(events) == {"write_row": 7}
    assert get_drop_exit_reasons(events) == {otp.KILLED}
    drop_messages = [
        record.message for record in caplog.records if record.otp_event == "MessagesDropped"
    ]
    assert drop_messages
    assert all("write_row" in message and "KILLED" in message for message in drop_messages)


class KeywordWriter(Writer, graceful=False):
    pass


class AttributeWriter(Writer):
    graceful = False


@pytest.mark.parametrize(
    ("server_class", "options", "expected_reason"),
    [
        (Writer, {"graceful": False}, otp.SHUTDOWN),
        (KeywordWriter, {}, otp.SHUTDOWN),
        (AttributeWriter, {}, otp.SHUTDOWN),
        (Writer, {"shutdown": "brutal_kill"}, otp.KILLED),
    ],
)
async def test_non_graceful_stop_is_immediate_and_reports_drops(
    server_class, options, expected_reason, events
):
    rows = []
    async with otp.open_supervisor([otp.child(server_class, rows, name="writer", **options)]):
        cast_rows(3)
        await trio.sleep(0.5)
    assert (rows, trio.current_time()) == ([], 0.5)
    assert count_dropped_types(events) == {"write_row": 3}
    assert get_drop_exit_reasons(events) == {expected_reason}


async def test_stop_of_suspended_server_handles_or_reports_every_cast(events):
    rows = []
    async with otp.open_server(Writer, rows, name="writer") as writer:
        await otp.sys.suspend(writer)
        cast_rows(3)
    assert len(rows) + count_dropped_types(events).get("write_row", 0) == 3


async def test_stop_cancels_init_immediately_when_there_is_no_cleanup(events):
    class HangingServer(otp.GenServer):
        async def init(self):
            await wait_forever()

    with trio.move_on_after(1):
        async with otp.open_supervisor([HangingServer]):
            pytest.fail("the body ran")
    assert (trio.current_time(), events.get_by_type(otp.events.ShutdownTimedOut)) == (1, [])


async def test_stop_lets_init_finish_when_there_is_a_terminate():
    log = []
    with trio.move_on_after(1):
        async with otp.open_supervisor([make_recording_spec(log, "a", start_seconds=3)]):
            pytest.fail("the body ran")
    assert (log, trio.current_time()) == (["+a", "-a"], 3)


@pytest.mark.parametrize("has_terminate", [False, True])
@pytest.mark.parametrize("step_seconds", [0, 0.001, 1])
async def test_endless_continue_chain_cannot_delay_stop(step_seconds, has_terminate, events):
    # The chain ends here, so that a regression fails instead of spinning on the virtual clock.
    remaining_steps = iter(range(200_000))
    terminate_reasons = []

    class PollingServer(Counter):
        def init(self):
            return otp.Continue(None)

        async def handle_continue(self, value):
            if step_seconds:
                await trio.sleep(step_seconds)
            return otp.Continue(next(remaining_steps))

    class TerminatingPollingServer(PollingServer):
        def terminate(self, reason):
            terminate_reasons.append(reason)

    async with otp.open_server(TerminatingPollingServer if has_terminate else PollingServer) as ref:
        pid = ref.pid
    assert await pid.wait() is otp.SHUTDOWN
    assert terminate_reasons == [otp.SHUTDOWN] * has_terminate
    assert events.get_by_type(otp.events.ShutdownTimedOut) == []


async def test_stop_runs_the_continuation_of_each_accepted_message():
    rows = []

    class DeferringWriter(Writer):
        @otp.handler
        def write_row(self, row):
            return otp.Continue(row)

        async def handle_continue(self, row):
            await trio.sleep(1)
            self.rows.append(row)

    async with otp.open_server(DeferringWriter, rows, name="writer"):
        cast_rows(3)
    assert rows == [0, 1, 2]


async def test_endless_self_casts_cannot_delay_stop():
    class PollingServer(Counter):
        @otp.handler
        async def poll_source(self):
            await trio.sleep(1)
            PollingServer.ref(otp.self_pid()).cast(PollingServer.poll_source)

    async with otp.open_server(PollingServer) as ref:
        pid = ref.pid
        ref.cast(PollingServer.poll_source)
    assert (await pid.wait(), trio.current_time()) == (otp.SHUTDOWN, 1)


class InterruptibleServer(Counter):
    @otp.handler(concurrent=True)
    async def sleep_concurrently(self, seconds):
        await trio.sleep(seconds)

    @otp.handler
    def start_failing_helper(self, error):
        self.start_soon(raise_error, error, 1)

    async def handle_cast(self, request):
        await trio.sleep(9)

    handle_info = handle_cast


@pytest.mark.parametrize("reason", [otp.KILL, "oops"])
@pytest.mark.parametrize(
    ("send_message", "expected_type"),
    [
        (lambda ref: ref.cast(Counter.sleep, 9), "sleep"),
        (lambda ref: ref.cast(InterruptibleServer.sleep_concurrently, 9), "sleep_concurrently"),
        (lambda ref: otp.cast(ref, 1.5), "float"),
        (lambda ref: otp.send(ref, b""), "bytes"),
    ],
    ids=["handler", "concurrent_handler", "handle_cast", "handle_info"],
)
async def test_message_interrupted_by_signal_is_reported_dropped(
    send_message, expected_type, reason, events
):
    async with otp.open_mailbox():
        ref = await otp.start(InterruptibleServer)
        send_message(ref)
        await trio.sleep(1)
        otp.send_exit(ref, reason)
    assert events.get_drops() == [("exited", 1)]
    assert count_dropped_types(events) == {expected_type: 1}
    assert get_drop_exit_reasons(events) == {otp.KILLED if reason is otp.KILL else reason}


async def test_message_interrupted_by_helper_error_is_reported_dropped(events):
    error = KeyError()
    async with otp.open_mailbox():
        ref = await otp.start(InterruptibleServer)
        ref.cast(InterruptibleServer.start_failing_helper, error)
        ref.cast(Counter.sleep, 9)
        await trio.sleep(2)
    assert (count_dropped_types(events), get_drop_exit_reasons(events)) == ({"sleep": 1}, {error})


async def test_interrupted_call_fails_and_is_not_reported_dropped(events):
    async with otp.open_mailbox(), trio.open_nursery() as nursery:
        ref = await otp.start(Counter)
        call = BackgroundCall(nursery, ref.call, Counter.sleep, 3)
        await trio.sleep(1)
        otp.send_exit(ref, otp.KILL)
    assert (call.result.begun, events.get_drops()) == (True, [])


async def test_completed_cast_is_not_reported_dropped_by_later_kill(events):
    async with otp.open_mailbox():
        ref = await otp.start(RecordingServer, [], "a", 0, 9)
        ref.cast(Counter.stop_self)
        await trio.sleep(1)
        otp.send_exit(ref, otp.KILL)
    assert events.get_drops() == []


async def test_drop_report_counts_each_message_type_and_omits_values(events, caplog):
    async with otp.open_mailbox():
        ref = await otp.start(Counter)
        await otp.sys.suspend(ref)
        # Enough messages to be packed into batches.
        for _ in range(1000):
            ref.cast(Counter.increment, "secret")
        ref.cast(Counter.get_value)
        otp.cast(ref, "secret")
        otp.send(ref, "secret")
        otp.send(ref, 1)
        otp.send_exit(ref, "oops")
    assert count_dropped_types(events) == {"increment": 1000, "get_value": 1, "str": 2, "int": 1}
    assert all(word in caplog.text for word in ("increment", "get_value", "oops"))
    assert "secret" not in caplog.text


@pytest.mark.parametrize("cause", ["no_process", "mailbox_full", "backoff"])
async def test_drop_report_names_handler_for_other_causes(cause, events):
    spec = otp.child(
        Counter, name="c", mailbox_size=1, on_full="drop_oldest", backoff=otp.Backoff(9)
    )
    async with otp.open_supervisor([spec]) as supervisor:
        if cause == "no_process":
            await supervisor.terminate_child("c")
        elif cause == "backoff":
            otp.send_exit("c", otp.KILL)
            await wait_all_tasks_blocked()
        else:
            Counter.ref("c").cast(Counter.increment)
        Counter.ref("c").cast(Counter.increment)
    assert (events.get_drops(), count_dropped_types(events)) == ([(cause, 1)], {"increment": 1})


class HangingTerminateServer(InterruptibleServer):
    @otp.handler(concurrent=True)
    async def crash_concurrently(self):
        raise RuntimeError("boom")

    @otp.handler
    def crash_in_helper(self):
        self.start_soon(raise_error)

    async def terminate(self, reason):
        if isinstance(reason, Exception):
            await wait_forever()


@pytest.mark.parametrize(("shutdown", "expected_seconds"), [(2, 2), (8, 8), ("brutal_kill", 5)])
@pytest.mark.parametrize("handler_name", ["crash", "crash_concurrently", "crash_in_helper"])
async def test_terminate_after_crash_is_bounded_by_shutdown(
    handler_name, shutdown, expected_seconds, caplog
):
    spec = otp.child(HangingTerminateServer, name="c", shutdown=shutdown, restart="transient")
    async with otp.open_supervisor([spec]):
        ref, old_pid = HangingTerminateServer.ref("c"), otp.whereis("c")
        ref.cast(getattr(HangingTerminateServer, handler_name))
        await trio.sleep(1)
        assert (otp.snapshot()["root/c"].status, otp.snapshot().healthy) == ("stopping", False)
        await old_pid.wait()
        assert trio.current_time() == expected_seconds
        assert await ref.call(Counter.get_value) == 0
        assert otp.snapshot().healthy
    errors = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert any("RuntimeError: boom" in message for message in errors)


async def test_terminate_after_crash_is_bounded_without_supervisor():
    async with otp.open_mailbox():
        ref = await otp.start(HangingTerminateServer, shutdown=2)
        with pytest.raises(otp.ProcessExited):
            await ref.call(Counter.crash)
        assert trio.current_time() == 2


async def test_terminate_after_crash_is_unbounded_when_graceful_is_false():
    log = []
    spec = make_recording_spec(log, "a", stop_seconds=99, shutdown=2, graceful=False)
    async with otp.open_supervisor([spec]):
        pid = otp.whereis("a")
        Counter.ref("a").cast(Counter.crash)
        assert (type(await pid.wait()), trio.current_time()) == (RuntimeError, 99)
        assert log[:2] == ["+a", "-a"]


async def test_abnormal_stop_reason_is_logged_when_terminate_times_out(caplog):
    spec = make_recording_spec([], "a", stop_seconds=99, shutdown=2, restart="temporary")
    async with otp.open_supervisor([spec]):
        pid = otp.whereis("a")
        Counter.ref("a").cast(Counter.stop_self, "disk_full")
        await pid.wait()
    assert trio.current_time() == 2
    assert "disk_full" in caplog.text


async def test_crash_is_logged_when_terminate_raises(caplog):
    class FailingTerminateServer(Counter):
        def terminate(self, reason):
            raise OSError("flush failed")

    async with otp.open_mailbox():
        ref = await otp.start(FailingTerminateServer)
        ref.cast(Counter.crash)
        await wait_all_tasks_blocked()
    assert "OSError: flush failed" in caplog.text
    assert "RuntimeError: boom" in caplog.text


class ChainServer(Counter):
    """Runs a chain of `Continue` steps, and appends each step's number to the list `value`."""

    @otp.handler
    async def start_chain(self, length, step_seconds):
        self.length, self.step_seconds = length, step_seconds
        await trio.sleep(1)  # The stop request arrives meanwhile.
        return otp.Continue(1)

    async def handle_continue(self, number):
        await trio.sleep(self.step_seconds)
        self.value.append(number)
        return otp.Continue(number + 1) if number < self.length else None


@pytest.mark.parametrize(
    ("length", "step_seconds", "completed_count"),
    [(100, 0, 100), (101, 0, 100), (4, 0.125, 4), (5, 0.125, 4), (2, 1, 1)],
)
async def test_stop_cuts_each_continue_chain_at_100_steps_or_half_a_second(
    length, step_seconds, completed_count, events
):
    async with otp.open_server(ChainServer, steps := []) as ref:
        for _ in range(2):
            ref.cast(ChainServer.start_chain, length, step_seconds)
    assert steps == [*range(1, completed_count + 1)] * 2
    assert events.get_drops() == ([] if completed_count == length else [("exited", 2)])


async def test_continue_chain_has_no_limit_without_stop():
    async with otp.open_server(ChainServer, steps := []) as ref:
        ref.cast(ChainServer.start_chain, 300, 0.01)
        await ref.call(Counter.get_value)
        assert len(steps) == 300
