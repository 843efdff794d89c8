import contextlib
import math
import weakref

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import (
    BackgroundCall,
    Counter,
    RecordingServer,
    capture_result,
    raise_error,
    wait_forever,
)


async def test_handler_supports_defaults_and_overrides():
    class DoublingServer(Counter):
        def get_value(self):
            return 2 * self.value

    async with otp.open_server(DoublingServer, 1) as ref:
        assert await ref.call(Counter.increment) == 2
        assert await ref.call(Counter.get_value) == await ref.call(DoublingServer.get_value) == 4


async def test_handler_can_reply_with_action_or_defer_reply():
    class Gate(otp.GenServer):
        @otp.handler
        def enter(self):
            self.caller = otp.current_caller()
            return otp.NoReply()

        @otp.handler
        def open(self):
            return otp.Reply("opening", then=otp.Continue("welcome"))

        def handle_continue(self, greeting):
            self.caller.reply(greeting)

    async with otp.open_server(Gate) as gate, trio.open_nursery() as nursery:
        deferred_call = BackgroundCall(nursery, gate.call, Gate.enter)
        await wait_all_tasks_blocked()
        assert await gate.call(Gate.open) == "opening"
        await wait_all_tasks_blocked()
        gate.cast(Gate.enter)
        gate.cast(Gate.open)
        assert not (await otp.sys.get_state(gate)).caller.waiting
    assert deferred_call.result == "welcome"


async def test_process_exited_reports_whether_call_had_begun():
    class DeferringServer(Counter):
        @otp.handler
        def defer_reply(self):
            return otp.NoReply()

    async with otp.open_mailbox(), trio.open_nursery() as nursery:
        ref = await otp.start(DeferringServer)
        calls = []
        for request in ([DeferringServer.defer_reply], [Counter.sleep, 3], [Counter.get_value]):
            calls.append(BackgroundCall(nursery, ref.call, *request))
            await wait_all_tasks_blocked()
        otp.send_exit(ref, "oops")
    assert [(c.result.reason, c.result.begun, c.end_time) for c in calls] == [
        ("oops", True, 0),
        ("oops", True, 0),
        ("oops", False, 0),
    ]


async def test_abandoned_call_still_runs_and_reply_is_dropped(events):
    waiting = []

    class SlowServer(Counter):
        @otp.handler
        async def work(self):
            await trio.sleep(2)
            waiting.append(otp.current_caller().waiting)

    async with otp.open_server(SlowServer) as ref:
        with pytest.raises(trio.TooSlowError, match="SlowServer"):
            await ref.call(SlowServer.work, timeout=1)
        with trio.move_on_after(0.5):
            await ref.call(SlowServer.work)
        with trio.CancelScope() as cancelled_scope:
            cancelled_scope.cancel()
            await ref.call(SlowServer.work)
        await ref.call(SlowServer.work, timeout=math.inf)
    assert waiting == [False, False, True]
    assert events.get_drops() == [("late_reply", 1)] * 2


async def test_callbacks_run_in_server_task_without_ki_protection():
    async def get_task_and_protection():
        return trio.lowlevel.current_task(), trio.lowlevel.currently_ki_protected()

    protection_flags = []

    class ProtectionRecorder(Counter):
        def __init__(self):
            self.record_protection()

        def record_protection(self, *args):
            protection_flags.append(trio.lowlevel.currently_ki_protected())

        init = terminate = record_protection

        @contextlib.asynccontextmanager
        async def lifespan(self):
            self.record_protection()
            self.start_soon(record_task_protection)
            yield

    async def record_task_protection():
        protection_flags.append((await get_task_and_protection())[1])

    async with otp.open_supervisor([otp.child(ProtectionRecorder, name="w")]) as supervisor:
        supervisor.start_soon(record_task_protection)
        server_task, protected = await ProtectionRecorder.ref("w").call(
            Counter.run_function, get_task_and_protection
        )
    assert server_task is not trio.lowlevel.current_task()
    assert [protected, *protection_flags] == [False] * 7


async def test_handler_raises_option_forwards_exception_to_caller(events):
    class Table(Counter):
        @otp.handler(raises=LookupError)
        def get_item(self, key):
            return {"a": 1}[key]

    async with otp.open_server(Table) as table:
        with pytest.raises(KeyError):
            await table.call(Table.get_item, "b")
        table.cast(Table.get_item, "b")
        assert await table.call(Table.get_item, "a") == 1
        assert events.get_drops() == [("unhandled", 1)]
    with pytest.raises(otp.ProcessExited, match="unhashable"):
        async with otp.open_server(Table) as table:
            await table.call(Table.get_item, [])


async def test_unknown_handler_fails_only_the_caller(events):
    class OtherServer(otp.GenServer):
        @otp.handler
        def get_other_value(self):
            pass

    async with otp.open_server(Counter, name="c") as counter:
        with pytest.raises(TypeError, match="get_other_value"):
            await OtherServer.ref("c").call(OtherServer.get_other_value)
        OtherServer.ref("c").cast(OtherServer.get_other_value)
        otp.send("c", "unexpected")
        assert await counter.call(Counter.get_value) == 0
    assert events.get_drops() == [("unhandled", 1)] * 2


async def test_invalid_action_crashes_server_and_fails_caller():
    class BadReturnServer(otp.GenServer):
        @otp.handler
        def return_invalid_action(self):
            return otp.Reply(1, then="soon")

    with pytest.raises(otp.ProcessExited, match=r"BadReturn.*return_invalid_action.*str"):
        async with otp.open_server(BadReturnServer) as ref:
            await ref.call(BadReturnServer.return_invalid_action)


class Fetcher(Counter):
    @otp.handler(concurrent=True, raises=KeyError)
    async def fetch_page(self, seconds, result="page"):
        await trio.sleep(seconds)
        assert otp.current_caller().pid is None
        await Counter.ref(otp.self_pid()).call(Counter.increment)
        if isinstance(result, Exception):
            raise result
        return result


async def test_concurrent_handlers_overlap_and_graceful_stop_waits_for_them():
    async with trio.open_nursery() as nursery, otp.open_server(Fetcher, graceful=True) as ref:
        calls = [BackgroundCall(nursery, ref.call, Fetcher.fetch_page, 3) for _ in range(5)]
        missing = BackgroundCall(nursery, ref.call, Fetcher.fetch_page, 1, KeyError())
        await trio.sleep(2)
        assert await ref.call(Counter.get_value) == 1
    assert [(call.result, call.end_time) for call in calls] == [("page", 3)] * 5
    assert isinstance(missing.result, KeyError)


async def test_concurrent_handler_error_crashes_server():
    async with otp.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        ref = await supervisor.start_child(Fetcher)
        unrelated_call = BackgroundCall(nursery, ref.call, Fetcher.fetch_page, 4)
        crashed = await capture_result(ref.call(Fetcher.fetch_page, 1, ValueError()))
    assert type(crashed.reason) is ValueError
    assert (unrelated_call.result.reason, unrelated_call.end_time) == (crashed.reason, 1)


async def test_concurrent_handler_can_stop_server():
    async with otp.open_server(Fetcher) as ref:
        pid = ref.pid
        assert await ref.call(Fetcher.fetch_page, 1, otp.HIBERNATE) is None
        assert await ref.call(Fetcher.fetch_page, 1, otp.Reply("bye", then=otp.Stop())) == "bye"
        assert not pid.alive


async def test_concurrent_handlers_are_limited_by_mailbox_size():
    async with otp.open_server(Fetcher, mailbox_size=2) as ref, trio.open_nursery() as nursery:
        calls = [BackgroundCall(nursery, ref.call, Fetcher.fetch_page, 1) for _ in range(4)]
    assert sorted(call.end_time for call in calls) == [1, 1, 2, 2]


class LifespanServer(Counter):
    def __init__(self, log, background=wait_forever):
        super().__init__()
        self.log, self.background = log, background

    @contextlib.asynccontextmanager
    async def lifespan(self):
        self.log.append("enter")
        try:
            async with trio.open_nursery() as self.nursery:
                self.nursery.start_soon(self.background)
                yield
        finally:
            self.log.append("exit")

    def init(self):
        self.log.append("init")

    def terminate(self, reason):
        self.log.append(reason)

    @otp.handler
    def start_helper(self, function):
        self.start_soon(function)


async def test_lifespan_encloses_init_terminate_and_helpers():
    log = []

    async def run_helper():
        try:
            await wait_forever()
        finally:
            with otp.cleanup_scope():
                await trio.sleep(1)
            log.append("helper ended")

    async with otp.open_server(LifespanServer, log, trio.lowlevel.checkpoint) as ref:
        await ref.call(LifespanServer.start_helper, run_helper)
    assert log == ["enter", "init", otp.SHUTDOWN, "helper ended", "exit"]


async def test_lifespan_task_delays_stop_only_until_shutdown_timeout():
    async with otp.open_server(LifespanServer, [], shutdown=3) as ref:
        await otp.stop(ref, otp.Shutdown("done"))
    assert trio.current_time() == 3


async def test_lifespan_nursery_does_not_wrap_exit_reason(events):
    log = []
    with pytest.raises(otp.ProcessExited) as raised:
        async with otp.open_server(LifespanServer, log) as ref:
            await ref.call(Counter.crash)
    assert type(raised.value.reason) is RuntimeError
    assert log == ["enter", "init", raised.value.reason, "exit"]
    assert (trio.current_time(), events.get_by_type(otp.events.CleanupFailed)) == (0, [])


async def test_lifespan_task_error_crashes_server():
    with pytest.raises(otp.ProcessExited) as raised:
        async with otp.open_server(LifespanServer, [], lambda: raise_error(KeyError(), 1)) as ref:
            await ref.call(Counter.sleep, 3)
    assert type(raised.value.reason) is KeyError


@pytest.mark.parametrize("suppresses_error", [True, False])
async def test_lifespan_exit_cannot_hide_crash_or_own_error(suppresses_error):
    class FlushingServer(Counter):
        @contextlib.asynccontextmanager
        async def lifespan(self):
            with contextlib.suppress(RuntimeError):
                yield
            if not suppresses_error:
                raise OSError("disk full")

    with pytest.raises(otp.ProcessExited, match="boom" if suppresses_error else "disk full"):
        async with otp.open_server(FlushingServer) as ref:
            if suppresses_error:
                await ref.call(Counter.crash)


async def test_start_timeout_covers_lifespan_entry():
    class ConnectingServer(otp.GenServer):
        @contextlib.asynccontextmanager
        async def lifespan(self):
            async with trio.open_nursery():
                await wait_forever()
                yield

    with pytest.raises(otp.StartFailed, match="start_timeout=2") as raised:
        async with otp.open_server(ConnectingServer, start_timeout=2):
            pass
    assert isinstance(raised.value.reason, trio.TooSlowError)
    async with otp.open_server(
        LifespanServer, [], trio.lowlevel.checkpoint, start_timeout=2
    ) as ref:
        assert await ref.call(Counter.sleep, 4) == "slept"


async def test_helper_error_cancels_callback_and_runs_terminate():
    log, error = [], KeyError()
    with pytest.raises(otp.ProcessExited):
        async with otp.open_server(LifespanServer, log) as ref:
            ref.cast(LifespanServer.start_helper, lambda: raise_error(error, 1))
            await ref.call(Counter.sleep, 4)
    assert (log, trio.current_time()) == (["enter", "init", error, "exit"], 1)


async def test_helper_error_during_cancellation_is_reported(events):
    async def run_helper():
        try:
            await wait_forever()
        finally:
            raise KeyError("late")

    async with otp.open_server(LifespanServer, [], trio.lowlevel.checkpoint) as ref:
        await ref.call(LifespanServer.start_helper, run_helper)
    assert [type(event.error) for event in events.get_by_type(otp.events.CleanupFailed)] == [
        KeyError
    ]


async def test_failed_init_cancels_helpers():
    alive_flags = []

    class FailingInitServer(otp.GenServer):
        async def init(self):
            self.start_soon(self.read)
            await raise_error(delay=1)

        async def read(self):
            try:
                await wait_forever()
            finally:
                alive_flags.append(otp.self_pid().alive)

    with pytest.raises(otp.StartFailed, match=r"FailingInitServer.*RuntimeError: boom"):
        async with otp.open_server(FailingInitServer):
            pass
    assert alive_flags == [True]


@pytest.mark.parametrize(("graceful", "expected"), [(None, ["+a", "-a"]), (False, ["+a"])])
async def test_terminate_runs_on_stop_unless_graceful_is_false(graceful, expected):
    log = []
    async with otp.open_server(RecordingServer, log, "a", graceful=graceful):
        pass
    assert log == expected


async def test_graceful_server_runs_terminate_when_linked_parent_crashes():
    log = []

    async def run_parent():
        await otp.start_link(RecordingServer, log, "a")
        await raise_error()

    async with otp.open_mailbox():
        otp.spawn(run_parent)
        await wait_all_tasks_blocked()
        assert log == ["+a", "-a"]


async def test_start_when_cancelled_stops_server():
    async with otp.open_mailbox():
        with trio.move_on_after(1):
            await otp.start(RecordingServer, [], "a", 100, name="slow", graceful=False)
        await wait_all_tasks_blocked()
        assert otp.whereis("slow") is None


async def test_open_server_cancels_body_on_crash_but_not_on_stop():
    async with otp.open_server(Counter) as ref:
        await ref.call(Counter.stop_self)
        await trio.sleep(1)
    with pytest.raises(otp.ProcessExited, match="boom"):
        async with otp.open_server(Counter) as ref:
            ref.cast(Counter.crash)
            await wait_forever()
    assert trio.current_time() == 1


async def test_idle_server_keeps_no_reference_to_last_message():
    class Payload:
        pass

    async def echo(payload):
        return payload

    async with otp.open_server(Counter) as ref:
        payload_ref = weakref.ref(await ref.call(Counter.run_function, echo, Payload()))
        await wait_all_tasks_blocked()
        assert payload_ref() is None


async def test_server_with_long_backlog_yields_to_other_tasks():
    handled = []

    async def record():
        handled.append(None)

    async with otp.open_server(Counter) as busy_server, otp.open_server(Counter) as other:
        for _ in range(5000):
            busy_server.cast(Counter.run_function, record)
        await other.call(Counter.get_value)
        assert 0 < len(handled) < 1000


async def test_endless_continue_chain_yields_and_can_be_stopped():
    class ContinueLoopServer(otp.GenServer):
        def init(self):
            return otp.Continue(None)

        def handle_continue(self, value):
            return otp.Continue(None)

    async with otp.open_server(ContinueLoopServer) as ref:
        pid = ref.pid
    assert await pid.wait() is otp.SHUTDOWN


async def test_graceful_stop_handles_requests_waiting_for_concurrency_slot():
    completed = []

    class BusyServer(otp.GenServer, mailbox_size=2, graceful=True):
        @otp.handler(concurrent=True)
        async def work(self, number):
            await trio.sleep(1)
            completed.append(number)

    async with otp.open_server(BusyServer) as ref:
        for number in range(6):
            await ref.cast_wait(BusyServer.work, number)
    assert (sorted(completed), trio.current_time()) == ([0, 1, 2, 3, 4, 5], 3)


class Session(Counter):
    def init(self):
        return otp.Timeout(60)

    def handle_info(self, message):
        return otp.Stop(otp.Shutdown(message))

    @otp.handler(raises=Exception)
    def raise_exception(self, error):
        raise error


async def test_forwarded_exception_keeps_idle_timeout():
    async with otp.open_server(Session) as ref:
        await trio.sleep(10)
        await capture_result(ref.call(Session.raise_exception, KeyError()))
        assert (await ref.pid.wait(), trio.current_time()) == (otp.Shutdown(otp.TIMEOUT), 70)
    async with otp.open_server(Session) as ref:
        await ref.call(Counter.get_value)
        await capture_result(ref.call(Session.raise_exception, KeyError()))
        await trio.sleep(999)
        assert ref.pid is not None


async def test_exit_in_handler_stops_server_and_is_not_forwarded():
    async with otp.open_server(Session) as ref:
        assert (
            await capture_result(ref.call(Session.raise_exception, otp.Exit()))
        ).reason is otp.NORMAL


async def test_concurrent_handler_crash_report_names_its_own_message(caplog):
    async with otp.open_supervisor() as supervisor:
        ref = await supervisor.start_child(Fetcher)
        ref.cast(Fetcher.fetch_page, 1, ValueError())
        await trio.sleep(2)
    assert "last message: fetch_page(int, ValueError)" in caplog.text


async def test_concurrent_handler_can_call_back_through_another_server_during_stop():
    completed = []

    class FrontendServer(Counter):
        @otp.handler(concurrent=True, raises=KeyError)
        async def work(self):
            await trio.sleep(1)
            completed.append(
                await backend.call(Counter.run_function, frontend.call, Counter.increment)
            )
            async with trio.open_nursery():
                raise KeyError

    async with otp.open_server(Counter) as backend, trio.open_nursery() as nursery:
        async with otp.open_server(FrontendServer) as frontend:
            call = BackgroundCall(nursery, frontend.call, FrontendServer.work)
            await wait_all_tasks_blocked()
    assert (completed, type(call.result), trio.current_time()) == ([1], KeyError, 1)


async def test_stopping_server_starts_no_new_concurrent_handler():
    async with trio.open_nursery() as nursery, otp.open_server(Fetcher) as ref:
        first = BackgroundCall(nursery, ref.call, Fetcher.fetch_page, 2)
        await wait_all_tasks_blocked()
        nursery.start_soon(otp.stop, ref)
        await wait_all_tasks_blocked()
        late_result = await capture_result(ref.call(Fetcher.fetch_page, 2))
    assert (first.result, late_result.begun, trio.current_time()) == ("page", False, 2)
