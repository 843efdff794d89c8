"""Faulty user code is reported, and never breaks a supervisor."""

import asyncio
import logging
import sys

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
from tests.helpers.faults import UnprintableError, UnprintableValue
from tests.helpers.waiting import TIMEOUT_SECONDS


@pytest.mark.parametrize(
    "error",
    [UnprintableError(), otp.Exit(UnprintableValue()), otp.Exit(10**9999)],
    ids=["error", "reason", "huge int"],
)
async def test_raising_repr_does_not_break_reports(error, caplog, capsys):
    spec = otp.child(Counter, UnprintableValue(), id=UnprintableValue(), debug=["trace"])
    async with otp.open_supervisor() as supervisor:
        ref = await supervisor.start_child(spec)
        exited = await capture_result(ref.call(Counter.run_function, raise_error, error))
        assert type(exited) is otp.ProcessExited
        assert "root/" in str(exited)
        assert isinstance(await ref.call(Counter.get_value), UnprintableValue)
    assert "crashed" in caplog.text


async def test_raising_or_hanging_format_status_does_not_block_crash_report(caplog):
    class BrokenStatusServer(Counter):
        async def format_status(self, reason):
            await (wait_forever() if self.value else raise_error())

    async with otp.open_supervisor() as supervisor:
        ref = await supervisor.start_child(BrokenStatusServer)
        assert "format_status raised" in (await otp.sys.get_status(ref)).state
        for _ in range(2):
            exited = await capture_result(ref.call(Counter.increment, "oops", timeout=9))
            assert isinstance(exited.reason, TypeError)
            await ref.call(Counter.increment)
    assert caplog.text.count("crashed: TypeError") == 2


async def test_raising_hook_is_logged_and_other_hooks_run(caplog, events):
    with otp.events.subscribe(lambda event: 1 / 0):
        async with otp.open_supervisor([otp.child(Counter, name="c")]):
            otp.send_exit("c", otp.KILL)
            assert await Counter.ref("c").call(Counter.get_value) == 0
    assert "<lambda>" in caplog.text
    assert "ZeroDivisionError" in caplog.text
    assert len(events) == 7


async def test_hook_that_sends_and_kills_does_not_break_supervisor():
    def send_from_hook(event):
        if event.pid is not None and len(received_events) < 50:
            received_events.append(event)
            otp.send(event.pid, "hello")
            if event.path == "root/c":
                otp.send_exit(event.pid, otp.KILL)

    received_events = []
    async with otp.open_supervisor([otp.child(Counter, name="c")], max_restarts=99):
        with otp.events.subscribe(send_from_hook):
            otp.send_exit("c", otp.KILL)
            await wait_all_tasks_blocked()
        assert await Counter.ref("c").call(Counter.get_value) == 0


@pytest.mark.parametrize("method", ["register_name", "unregister_name", "whereis_name"])
async def test_raising_registry_does_not_break_supervisor(method, caplog, monkeypatch):
    def raise_once(*args):
        monkeypatch.undo()
        raise OSError("registry down")

    registry = otp.Registry()
    async with otp.open_dynamic_supervisor() as supervisor:
        spec = otp.child(Counter, name=otp.Via(registry, "c"))
        ref = await supervisor.start_child(spec)
        monkeypatch.setattr(registry, method, raise_once)
        await capture_result(ref.call(Counter.crash))
        assert await ref.call(Counter.get_value) == 0
        assert "registry down" in caplog.text

        monkeypatch.setattr(registry, "whereis_name", raise_once)
        with pytest.raises(OSError, match="registry down"):
            await supervisor.get_or_start(spec)
        monkeypatch.setattr(registry, "whereis_name", raise_once)
        otp.send_after(spec.name, "hello", 1)
        await trio.sleep(2)
        assert await supervisor.get_or_start(spec) == ref


async def test_child_that_catches_cancelled_still_exits():
    async def catch_cancelled():
        try:
            await wait_forever()
        except trio.Cancelled:
            return "swallowed"

    async with otp.open_supervisor(
        [otp.child(catch_cancelled, name="f"), otp.child(Counter, name="s")]
    ):
        server = Counter.ref("s")
        server.cast(Counter.run_function, catch_cancelled)
        server.cast(Counter.increment)
        await wait_all_tasks_blocked()
        for name in "fs":
            pid = otp.whereis(name)
            otp.send_exit(pid, "oops")
            assert await pid.wait() == "oops"
        assert await server.call(Counter.get_value) == 0


async def test_foreign_cancelled_and_unclosed_scope_are_reported(caplog):
    with trio.move_on_after(0):
        try:
            await wait_forever()
        except trio.Cancelled as error:
            foreign_cancelled = error
            raise

    async def leave_scope_open():
        trio.CancelScope().__enter__()

    async with otp.open_mailbox():
        assert "Cancelled" in str(await otp.spawn(raise_error, foreign_cancelled).wait())
        await otp.spawn(leave_scope_open).wait()
    assert "Cancel scope stack corrupted" in caplog.text


async def test_crash_report_of_large_state_is_truncated(caplog):
    class LargeStateServer(Counter):
        def init(self):
            vars(self).update({f"field{n}": "x" * 1000 for n in range(10_000)})

    async with otp.open_supervisor([otp.child(LargeStateServer, name="h", debug=["log"])]):
        await Counter.ref("h").call(Counter.get_value)
        await capture_result(
            Counter.ref("h").call(Counter.run_function, raise_error, otp.Exit("y" * 10**6))
        )
    assert max(map(len, caplog.messages)) < 3000


async def test_long_link_chain_exits_without_recursion():
    async def spawn_chain(remaining):
        if remaining:
            otp.spawn_link(spawn_chain, remaining - 1)
            await wait_forever()
        raise otp.Exit(otp.Shutdown("end of the chain"))

    async with otp.open_mailbox():
        first = otp.spawn(spawn_chain, 5 * sys.getrecursionlimit())
        assert await first.wait() == otp.Shutdown("end of the chain")


@pytest.mark.parametrize("stop_cause", ["stop", "kill", "failed boot", "interrupt"])
@pytest.mark.parametrize("depth", [200, 1100])
async def test_deep_tree_stops_without_recursion(stop_cause, depth):
    leaf = otp.child(Counter, name="leaf")
    tree = otp.child(lambda task_status: raise_error()) if stop_cause == "failed boot" else leaf
    for _ in range(depth):
        tree = otp.supervisor([tree], id="s")

    async def run_tree():
        async with otp.open_supervisor([tree]) as supervisor:
            assert otp.whereis("leaf").path.count("/") == depth + 1
            if stop_cause == "kill":
                otp.send_exit(supervisor, otp.KILL)
            elif stop_cause == "interrupt":
                await Counter.ref("leaf").call(Counter.run_function, raise_error, SystemExit())

    if stop_cause == "stop":
        await run_tree()
    else:
        errors = {"kill": otp.ProcessExited, "failed boot": otp.StartFailed}
        with pytest.raises(errors.get(stop_cause, SystemExit)) as raised:
            await run_tree()
        assert stop_cause != "failed boot" or "RuntimeError: boom" in str(raised.value)
    assert otp.whereis("leaf") is None


async def test_log_escapes_control_characters(caplog):
    name = "evil\nERROR forged\x1b[2J\u202e%s"
    async with otp.open_supervisor([otp.child(Counter, name=name)]):
        error = await capture_result(
            Counter.ref(name).call(Counter.run_function, raise_error, KeyError(name))
        )
        await capture_result(
            Counter.ref(name).call(Counter.run_function, raise_error, OSError(name))
        )
        text = "\n".join(
            [*caplog.messages, *(r.exc_text or "" for r in caplog.records), str(error)]
        )
    assert r"root/evil\nERROR forged\x1b[2J\u202e%s crashed" in text
    assert not any(forged in text for forged in ("\nERROR", "\x1b", "\u202e"))


async def test_raising_repr_does_not_break_drop_signal_or_cleanup_reports(caplog, events):
    async def fail_in_cleanup():
        try:
            await wait_forever()
        finally:
            raise UnprintableError

    caplog.set_level(logging.DEBUG, "trio_otp")
    name = otp.Via(otp.Registry(), UnprintableValue())
    async with otp.open_supervisor([otp.child(Counter, name=name), fail_in_cleanup]):
        pid, reason = otp.whereis(name), UnprintableValue()
        otp.cast(pid, UnprintableValue())
        otp.send_exit(pid, reason)
        assert await pid.wait() is reason
        assert await Counter.ref(name).call(Counter.get_value) == 0
        otp.cast(otp.Via(otp.Registry(), UnprintableValue()), UnprintableValue())
    assert events.get_drops() == [("exited", 1), ("no_process", 1)]
    assert len(events.get_by_type(otp.events.CleanupFailed)) == 1
    assert len(caplog.records) == len(events)


async def test_registry_that_always_raises_on_unregister_does_not_block_stop():
    class FailingRegistry(otp.Registry):
        def unregister_name(self, key):
            raise OSError("registry down")

    log = []
    children = [
        make_recording_spec(log, "a"),
        otp.child(Counter, name=otp.Via(FailingRegistry(), "c")),
    ]
    async with otp.open_supervisor(children) as supervisor:
        pid = supervisor.which_children()[1].pid
    assert (await pid.wait(), log, trio.current_time()) == (otp.SHUTDOWN, ["+a", "-a"], 0)


@pytest.mark.real_clock
async def test_asyncio_cancelled_error_from_thread_crashes_only_its_server():
    async def cancel_own_task():
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    async def call_asyncio_library():
        await trio.to_thread.run_sync(lambda: asyncio.run(cancel_own_task()))

    async with otp.open_supervisor([otp.child(Counter, name="c")]):
        with pytest.raises(otp.ProcessExited):
            await Counter.ref("c").call(
                Counter.run_function, call_asyncio_library, timeout=TIMEOUT_SECONDS
            )
        assert await Counter.ref("c").call(Counter.get_value) == 0


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("origin", ["handler", "concurrent_handler", "helper", "function"])
async def test_asyncio_cancelled_error_is_a_crash_of_one_child(origin, is_grouped, events):
    error = asyncio.CancelledError()
    errors = [BaseExceptionGroup("", [error, KeyError()]) if is_grouped else error]

    async def raise_once():
        if errors:
            await raise_error(errors.pop(), 1)
        await wait_forever()

    class Server(Counter):
        @otp.handler(concurrent=True)
        async def run_concurrently(self):
            await raise_once()

        @otp.handler
        def start_helper(self):
            self.start_soon(raise_once)

    child = otp.child(raise_once if origin == "function" else Server, name="c")
    async with otp.open_supervisor([otp.child(Counter, name="sibling"), child]):
        sibling_pid, old_pid = otp.whereis("sibling"), otp.whereis("c")
        match origin:
            case "handler":
                Server.ref("c").cast(Server.run_function, raise_once)
            case "concurrent_handler":
                Server.ref("c").cast(Server.run_concurrently)
            case "helper":
                Server.ref("c").cast(Server.start_helper)
        await trio.sleep(2)
        assert sibling_pid.alive
        assert otp.whereis("c") not in (None, old_pid)
    ended = events.get_by_type(otp.events.ProcessEnded)
    assert [event.pid for event in ended if event.crashed] == [old_pid]


@pytest.mark.parametrize("callback", ["init", "terminate"])
async def test_asyncio_cancelled_error_in_init_or_terminate_does_not_stop_tree(callback, caplog):
    def raise_cancelled_error(self, *args):
        raise asyncio.CancelledError

    server_class = type("Server", (Counter,), {callback: raise_cancelled_error})
    async with otp.open_supervisor([otp.child(Counter, name="sibling")]) as supervisor:
        if callback == "init":
            with pytest.raises(otp.StartFailed):
                await supervisor.start_child(server_class)
        else:
            await supervisor.terminate_child(await supervisor.start_child(server_class))
        assert await Counter.ref("sibling").call(Counter.sleep, 1) == "slept"
    assert "CancelledError" in caplog.text


# trio calls repr on an exception that leaves a nursery, and does not survive a failure there.
@pytest.mark.parametrize(
    "open_block", [otp.open_supervisor, otp.open_mailbox, lambda: otp.open_server(Counter)]
)
async def test_unprintable_error_in_block_body_stops_processes_and_propagates(open_block):
    log = []
    with pytest.raises(UnprintableError):
        async with open_block():
            await otp.start(make_recording_spec(log, "a"))
            raise UnprintableError
    assert log == ["+a", "-a"]


async def test_unprintable_error_in_children_method_fails_supervisor_start():
    class FailingSupervisor(otp.Supervisor):
        def children(self):
            raise UnprintableError

    with pytest.raises(otp.StartFailed) as raised:
        async with otp.open_supervisor([FailingSupervisor]):
            pytest.fail("the body ran")
    assert type(raised.value.reason) is UnprintableError


async def test_start_fails_if_handler_was_deleted_from_class():
    class BrokenServer(otp.GenServer):
        @otp.handler
        def get_value(self):
            return 1

    del BrokenServer.get_value
    async with otp.open_supervisor() as supervisor:
        with pytest.raises(otp.StartFailed, match="AttributeError"):
            await supervisor.start_child(BrokenServer)
        assert supervisor.count_children().specs == 0
