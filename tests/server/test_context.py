"""`context="sender"`: which context variables a handler sees, however its message arrives."""

import contextlib
import logging
import weakref
from contextvars import ContextVar
from functools import partial

import pytest
import structlog
import trio
import trio.testing

import trio_otp as otp

request_id = ContextVar("request_id", default=None)


@contextlib.contextmanager
def set_request_id(value):
    token = request_id.set(value)
    yield
    request_id.reset(token)


class Recorder(otp.GenServer, context="sender"):
    """Appends `(message, request_id)` to `seen`, and then overwrites the variable."""

    def __init__(self, seen, key=None):
        self.seen = seen
        request_id.set("server")

    @otp.handler
    def record(self, message):
        self.seen.append((message, request_id.get()))
        request_id.set("leaked")

    def handle_cast(self, message):
        self.record(message)

    handle_info = handle_continue = handle_cast

    def handle_call(self, message, caller):
        return otp.Reply(self.record(message))

    @otp.handler
    async def record_async(self, message):
        await trio.sleep(1)
        self.record(message)

    @otp.handler(concurrent=True)
    async def record_concurrently(self, message):
        await self.record_async(message)

    @otp.handler(cancel_with_caller=True)
    async def record_unless_late(self, message):
        await self.record_async(message)

    @otp.handler(concurrent=True, cancel_with_caller=True)
    async def record_until_caller_leaves(self, message):
        await self.record_async(message)

    @otp.handler
    def record_awaitable(self, message):
        return _Awaitable(self.record_async(message))

    @otp.handler
    def continue_with(self, message):
        request_id.set(f"{request_id.get()}, continued")
        return otp.Continue(message)

    @otp.handler(concurrent=True)
    async def continue_concurrently(self, message):
        return self.continue_with(message)

    @otp.handler
    async def run(self, function, *args):
        return await function(*args)

    @otp.handler(concurrent=True)
    async def run_concurrently(self, function, *args):
        return await function(*args)

    @otp.handler
    def crash(self):
        raise ValueError("requested")


class _Awaitable:
    def __init__(self, coroutine):
        self._coroutine = coroutine

    def __await__(self):
        return self._coroutine.__await__()


HANDLERS = [
    Recorder.record,
    Recorder.record_async,
    Recorder.record_concurrently,
    Recorder.record_unless_late,
    Recorder.record_until_caller_leaves,
    Recorder.record_awaitable,
]


@pytest.mark.parametrize("method", HANDLERS)
async def test_handler_sees_sender_variables_and_leaks_nothing(method):
    seen = []
    async with otp.open_server(Recorder, seen) as ref:
        with set_request_id("a"):
            await ref.call(method, 1)
            await ref.call(partial(method, message=2))
            assert request_id.get() == "a"
        await ref.call(method, 3)
        with set_request_id("b"):
            ref.cast(method, 4)
        await trio.sleep(2)
        with set_request_id("c"):
            await ref.cast_wait(method, 5)
        await trio.sleep(2)
        assert (await otp.sys.get_status(ref)).context["request_id"] == "server"
    assert seen == [(1, "a"), (2, "a"), (3, None), (4, "b"), (5, "c")]


async def test_callbacks_see_sender_variables():
    seen = []
    async with otp.open_server(Recorder, seen) as ref:
        with set_request_id("a"):
            await otp.call(ref, 1)
            otp.cast(ref, 2)
            await otp.cast_wait(ref, 3)
            otp.send(ref, 4)
            await otp.send_wait(ref, 5)
    assert seen == [(number, "a") for number in range(1, 6)]


async def test_default_context_is_shared_by_all_messages():
    seen = []
    async with otp.open_server(Recorder, seen, context="server") as ref:
        with set_request_id("a"):
            await ref.call(Recorder.record, 1)
            await ref.call(Recorder.record, 2)
    assert seen == [(1, "server"), (2, "leaked")]
    assert otp.child(type("Plain", (otp.GenServer,), {})).context == "server"


async def test_notification_runs_in_copy_of_server_context():
    seen = []
    async with otp.open_server(Recorder, seen) as ref:
        with set_request_id("a"):
            otp.send_after(ref, 1, 1)
            otp.send_after(ref, 2, 2)
        await trio.sleep(3)
    assert seen == [(1, "server"), (2, "server")]


@pytest.mark.parametrize("method", [Recorder.continue_with, Recorder.continue_concurrently])
async def test_continue_runs_in_context_of_its_handler(method):
    seen = []
    async with otp.open_server(Recorder, seen) as ref:
        with set_request_id("a"):
            await ref.call(method, 1)
        await trio.sleep(1)
        await ref.call(Recorder.record, 2)
    assert seen == [(1, "a, continued"), (2, None)]


async def test_packed_backlog_keeps_each_context():
    seen = []
    async with otp.open_server(Recorder, seen) as ref:
        for number in range(2000):
            with set_request_id(number):
                ref.cast(Recorder.record, number)
    assert seen == [(number, number) for number in range(2000)]


@pytest.mark.parametrize("send", [otp.Ref.call, otp.Ref.cast_wait])
async def test_blocked_sender_keeps_its_context(send):
    async def send_number(number):
        request_id.set(number)
        await send(ref, Recorder.record, number)

    seen = []
    async with otp.open_server(Recorder, seen, mailbox_size=1) as ref:
        ref.cast(Recorder.run, trio.sleep, 1)
        async with trio.open_nursery() as nursery:
            for number in range(5):
                await trio.testing.wait_all_tasks_blocked()
                nursery.start_soon(send_number, number)
    assert seen == [(number, number) for number in range(5)]


async def test_mailbox_limits_still_apply():
    seen = []
    async with otp.open_server(Recorder, seen, mailbox_size=1) as ref:
        ref.cast(Recorder.record, 1)
        with pytest.raises(otp.MailboxFull):
            ref.cast(Recorder.record, 2)
    async with otp.open_server(Recorder, seen, mailbox_size=1, on_full="drop_oldest") as ref:
        for number in (3, 4):
            with set_request_id(number):
                ref.cast(Recorder.record, number)
    assert seen == [(1, None), (4, 4)]


async def test_keep_mailbox_keeps_contexts():
    seen = []
    spec = otp.child(Recorder, seen, name="r", keep_mailbox=True, backoff=otp.Backoff(1))
    async with otp.open_supervisor([spec]):
        ref = Recorder.ref("r")
        ref.cast(Recorder.crash)
        for number in range(600):
            with set_request_id(number):
                ref.cast(Recorder.record, number)
        await trio.sleep(10)
        assert await ref.call(Recorder.run, _get_self_pid) == ref.pid
    assert seen == [(number, number) for number in range(600)]


async def test_message_that_waits_for_restart_keeps_its_context():
    seen = []
    async with otp.open_supervisor([otp.child(Recorder, seen, name="r", backoff=otp.Backoff(1))]):
        ref = Recorder.ref("r")
        ref.cast(Recorder.crash)
        await trio.testing.wait_all_tasks_blocked()
        assert ref.pid is None
        with set_request_id("a"):
            await ref.cast_wait(Recorder.record, 1)
        with set_request_id("b"):
            pid = await ref.call(Recorder.run, _get_self_pid, wait_for_restart=True)
            await ref.call(Recorder.record, 2)
        assert pid == ref.pid
    assert seen == [(1, "a"), (2, "b")]


async def test_keyed_server_gets_context_of_each_message():
    async def start_slowly(task_status):
        await trio.sleep(1)
        task_status.started()
        await trio.sleep_forever()

    seen = []
    ref = Recorder.ref(otp.Keyed("keyed", 1))
    keyed = otp.keyed_supervisor(partial(Recorder, seen), name="keyed", passivate_after=5)
    children = [otp.child(start_slowly, name="slow"), keyed]
    async with otp.open_supervisor(children, strategy="rest_for_one"):
        for number in range(2):
            with set_request_id(number):
                await ref.call(Recorder.record, number)
            await trio.sleep(10)
            assert ref.pid is None
        # A keyed supervisor that is waiting for its restart forwards the message later.
        otp.send_exit("slow", otp.KILL)
        await trio.sleep(0.5)
        assert otp.whereis("keyed") is None
        with set_request_id("early"):
            await ref.call(Recorder.record, 2)
    assert seen == [(0, 0), (1, 1), (2, "early")]


@pytest.mark.parametrize("send", [otp.Ref.call, otp.Ref.cast_wait])
@pytest.mark.parametrize("method", [Recorder.record_async, Recorder.record_concurrently])
async def test_pool_gives_each_worker_context_of_its_request(send, method):
    async def send_number(number):
        request_id.set(number)
        await send(Recorder.ref("pool"), partial(method, message=number))

    seen = []
    spec = otp.pool(partial(Recorder, seen), size=2, name="pool", mailbox_size=2)
    async with otp.open_supervisor([spec]), trio.open_nursery() as nursery:
        for number in range(8):
            nursery.start_soon(send_number, number)
    assert sorted(seen) == [(number, number) for number in range(8)]


async def test_task_with_result_has_starter_variables_and_own_identity():
    async def describe_task(number):
        value = request_id.get()
        request_id.set("leaked")
        await trio.sleep(1)
        return value, otp.self_pid() != starter_pid

    async with otp.open_dynamic_supervisor() as supervisor, otp.open_mailbox() as starter_pid:
        with set_request_id("a"):
            assert await supervisor.start_task(describe_task, 0).get_result() == ("a", True)
            async with supervisor.map_tasks(describe_task, range(4), concurrency=2) as results:
                assert [result.unwrap() async for _, result in results] == [("a", True)] * 4
            assert request_id.get() == "a"


async def test_hibernating_server_gets_context_and_keeps_its_own():
    seen = []
    async with otp.open_server(Recorder, seen, hibernate_after=0) as ref:
        for number in range(3):
            await trio.sleep(1)
            assert ref._endpoint.is_hibernating
            with set_request_id(number):
                await ref.call(Recorder.record_async, number)
        assert (await otp.sys.get_status(ref)).context["request_id"] == "server"
    assert seen == [(0, 0), (1, 1), (2, 2)]


async def _get_self_pid():
    await trio.lowlevel.checkpoint()
    return otp.self_pid()


@pytest.mark.parametrize("outer_method", [Recorder.run, Recorder.run_concurrently])
@pytest.mark.parametrize("inner_method", [Recorder.run, Recorder.run_concurrently])
async def test_handler_keeps_identity_of_server(outer_method, inner_method):
    async def describe_process():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(check_caller_in_child_task)
        started = await otp.start(Recorder, [], name="started")
        return otp.self_pid(), otp.current_caller().pid, request_id.get(), started.pid.path

    async def check_caller_in_child_task():
        # Never the call that the sender is handling.
        with contextlib.suppress(RuntimeError):
            assert otp.current_caller().pid == outer.pid

    inner_spec = otp.supervisor([otp.child(Recorder, [], name="inner")], name="nested")
    async with otp.open_supervisor([inner_spec]), otp.open_server(Recorder, []) as outer:
        inner = Recorder.ref("inner")
        with set_request_id("a"):
            result = await outer.call(outer_method, inner.call, inner_method, describe_process)
        assert result == (inner.pid, outer.pid, "a", "root/nested/started")


async def test_call_to_self_is_still_a_deadlock():
    async def call_self():
        with pytest.raises(otp.Deadlock):
            await ref.call(Recorder.record, 1)
        return "detected"

    async with otp.open_server(Recorder, []) as ref:
        assert await ref.call(Recorder.run, call_self) == "detected"


async def test_token_and_cancel_scope_work_across_steps():
    async def use_token():
        with set_request_id("inner"), trio.move_on_after(1):
            await trio.sleep_forever()
        return request_id.get()

    async with otp.open_server(Recorder, []) as ref:
        with set_request_id("a"):
            assert await ref.call(Recorder.run, use_token) == "a"


async def test_handler_timeout_shows_handler_frames():
    async def block_in_user_code():
        await trio.sleep_forever()

    async with otp.open_supervisor([otp.child(Recorder, [], name="r", handler_timeout=1)]):
        with pytest.raises(otp.ProcessExited) as caught:
            await Recorder.ref("r").call(Recorder.run, block_in_user_code)
    assert "block_in_user_code" in caught.value.reason.stack


@pytest.mark.parametrize("method", [*HANDLERS, Recorder.continue_with])
async def test_idle_server_releases_sender_context(method):
    class Value:
        pass

    seen = []
    async with otp.open_server(Recorder, seen) as ref:
        with set_request_id(value := Value()):
            await ref.call(method, 1)
        value_ref = weakref.ref(value)
        await trio.sleep(10)
        del value, seen[:]
        assert value_ref() is None  # Without a collection, so there is no reference cycle.


async def test_exchange_between_concurrent_handlers_keeps_no_old_message():
    class Value:
        pass

    async def send_next(value):
        live_values.add(value)
        live_counts.append(len(live_values))
        await trio.sleep(1)
        if len(live_counts) < 50:
            ref.cast(Recorder.run_concurrently, send_next, Value())

    live_values, live_counts = weakref.WeakSet(), []
    async with otp.open_server(Recorder, []) as ref:
        ref.cast(Recorder.run_concurrently, send_next, Value())
        await trio.sleep(100)
    assert len(live_counts) == 50
    assert max(live_counts) <= 3


async def test_code_change_applies_new_context_option():
    class Old(otp.GenServer):
        @otp.handler
        def get_request_id(self):
            return request_id.get()

    class New(Old, context="sender"):
        pass

    async with otp.open_supervisor([otp.child(Old, name="s")]):
        ref = Old.ref("s")
        for cls, expected in [(Old, None), (New, "a"), (Old, None)]:
            await otp.sys.suspend(ref)
            await otp.sys.change_code(ref, cls)
            await otp.sys.resume(ref)
            with set_request_id("a"):
                assert await ref.call(Old.get_request_id) == expected


def test_invalid_context_option_is_rejected():
    with pytest.raises(ValueError, match=r"context.*'server'.*'sender'"):
        otp.child(Recorder, [], context="caller")
    with pytest.raises(ValueError, match="only a GenServer takes context="):
        otp.child(trio.sleep_forever, context="sender")
    with pytest.raises(TypeError, match="context is a class keyword"):

        class Misspelled(otp.GenServer):
            context = "sender"


class LoggingServer(otp.GenServer, context="sender"):
    @otp.handler
    def crash(self):
        structlog.contextvars.bind_contextvars(step="charge")
        logging.getLogger("app").warning("charging")
        raise ValueError("declined")

    @otp.handler
    async def crash_async(self):
        await trio.sleep(1)
        self.crash()

    @otp.handler(concurrent=True)
    async def crash_concurrently(self):
        await self.crash_async()

    @otp.handler
    async def time_out(self):
        with contextlib.suppress(ValueError):
            self.crash()
        await trio.sleep_forever()

    def handle_info(self, message):
        self.crash()

    async def terminate(self, reason):
        await trio.sleep(1)


@pytest.mark.parametrize("name", ["crash", "crash_async", "crash_concurrently", "time_out"])
async def test_structlog_variables_reach_log_line_and_crash_report(name, log_lines):
    async with otp.open_supervisor([otp.child(LoggingServer, name="s", handler_timeout=2)]):
        with structlog.contextvars.bound_contextvars(request="r1"):
            LoggingServer.ref("s").cast(getattr(LoggingServer, name))
        await trio.sleep(10)
    line, report, *_, decision = log_lines
    assert line == {"event": "charging", "request": "r1", "step": "charge"}
    assert report["event"].startswith("root/s crashed")
    assert (report["request"], report["step"]) == ("r1", "charge")
    assert "request" not in decision


async def test_crash_report_of_notification_has_handler_variables(log_lines):
    async with otp.open_supervisor([otp.child(LoggingServer, name="s")]):
        otp.send_after("s", "tick", 1)
        await trio.sleep(10)
    assert [line.get("step") for line in log_lines] == ["charge", "charge", None]
