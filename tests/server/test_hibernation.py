"""A hibernating server has no task, and is otherwise the same as an idle one."""

import contextlib
import contextvars
import gc
import math
import weakref

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import BackgroundCall, Counter, capture_result, wait_forever

request_id = contextvars.ContextVar("request_id", default=None)


def count_tasks():
    return trio.lowlevel.current_statistics().tasks_living


async def is_hibernating(address):
    await wait_all_tasks_blocked()
    return not otp.whereis(address)._endpoint.get_tasks()


class Device(Counter):
    def __init__(self, log=None):
        super().__init__()
        self.log = [] if log is None else log

    @otp.handler
    def run(self, function, *args):
        return function(self, *args)

    def handle_info(self, message):
        self.log.append((trio.current_time(), message))


class InitDevice(Device):
    def init(self):
        pass


class TerminatingDevice(Device):
    def terminate(self, reason):
        self.log.append(reason)


class LifespanDevice(Device):
    @contextlib.asynccontextmanager
    async def lifespan(self):
        yield


def return_hibernate(server):
    return otp.HIBERNATE


# When a server hibernates


@pytest.mark.parametrize("cls", [Device, InitDevice, TerminatingDevice])
async def test_hibernate_step_ends_task_until_next_message(cls):
    async with otp.open_server(cls) as ref:
        await ref.call(Counter.increment)
        awake_count = count_tasks()
        await ref.call(Device.run, return_hibernate)
        await wait_all_tasks_blocked()
        assert count_tasks() == awake_count - 1
        assert await ref.call(Counter.increment) == 2
        await trio.sleep(3600)
        assert count_tasks() == awake_count


async def test_hibernate_after_counts_from_last_message():
    async with otp.open_server(InitDevice, hibernate_after=10) as ref:
        for _ in range(2):
            await trio.sleep(9)
            assert not await is_hibernating(ref)
            await ref.call(Counter.increment)
        await trio.sleep(10.1)
        assert await is_hibernating(ref)


async def test_init_can_return_hibernate():
    class HibernatingInit(Device):
        def init(self):
            return otp.HIBERNATE

    async with otp.open_server(HibernatingInit) as ref:
        assert await is_hibernating(ref)


async def test_server_with_lifespan_keeps_task():
    async with otp.open_server(LifespanDevice, hibernate_after=0) as ref:
        await ref.call(Device.run, return_hibernate)
        assert not await is_hibernating(ref)
        assert await ref.call(Counter.increment) == 1


@pytest.mark.parametrize("cls", [Device, TerminatingDevice])
@pytest.mark.parametrize(("step", "hibernate_after"), [(otp.HIBERNATE, math.inf), (None, 1)])
async def test_server_with_helper_hibernates_when_helper_ends(cls, step, hibernate_after):
    async with otp.open_server(cls, hibernate_after=hibernate_after) as ref:
        await ref.call(Device.run, lambda server: server.start_soon(trio.sleep, 5) or step)
        await trio.sleep(4)
        assert not await is_hibernating(ref)
        await trio.sleep(2)
        assert await is_hibernating(ref)


async def test_server_with_open_nursery_keeps_task():
    class NurseryDevice(Device):
        async def init(self):
            self.stack = contextlib.AsyncExitStack()
            await self.stack.enter_async_context(trio.open_nursery())

        @otp.handler
        async def close_nursery(self):
            await self.stack.aclose()

    async with otp.open_server(NurseryDevice, hibernate_after=0) as ref:
        assert not await is_hibernating(ref)
        await ref.call(NurseryDevice.close_nursery)
        assert await is_hibernating(ref)


@pytest.mark.parametrize("hibernate_after", [math.inf, 0])
async def test_server_hibernates_again_after_system_message(hibernate_after):
    async with otp.open_server(Device, hibernate_after=hibernate_after) as ref:
        await otp.sys.get_state(ref)
        assert await is_hibernating(ref)
        await ref.call(Device.run, return_hibernate)
        for send_request in (otp.sys.get_status, otp.sys.suspend, otp.sys.resume):
            await wait_all_tasks_blocked()
            await send_request(ref)
        assert await is_hibernating(ref)


# Starting in hibernation


async def test_start_restart_and_stop_without_init_spawn_no_task():
    class SpawnCounter(trio.abc.Instrument):
        spawn_count = 0

        def task_spawned(self, task):
            self.spawn_count += 1

    async with otp.open_supervisor() as supervisor:
        trio.lowlevel.add_instrument(instrument := SpawnCounter())
        ref = await supervisor.start_child(Device)
        await supervisor.terminate_child(ref)
        await supervisor.restart_child(ref)
        assert instrument.spawn_count == 0
        with pytest.raises(otp.ProcessExited):
            await ref.call(Counter.crash)
        assert await is_hibernating(ref)
        assert instrument.spawn_count == 1


async def test_constructor_runs_in_context_of_server():
    class ContextDevice(Device):
        def __init__(self):
            self.value = (otp.self_pid(), request_id.get())
            request_id.set("server")

    async with otp.open_supervisor() as supervisor, otp.open_mailbox() as own_pid:
        request_id.set("caller")
        ref = await supervisor.start_child(ContextDevice)
        assert (otp.self_pid(), request_id.get()) == (own_pid, "caller")
        assert await ref.call(Counter.get_value) == (ref.pid, None)
        assert await ref.call(Device.run, lambda server: request_id.get()) == "server"


@pytest.mark.parametrize(
    ("action", "expected_time"),
    [
        (lambda server: otp.send(otp.self_pid(), "hello"), 0),
        (lambda server: otp.send_after(otp.self_pid(), "hello", 2), 2),
        (lambda server: server.start_soon(otp.send_wait, otp.self_pid(), "hello"), 0),
    ],
    ids=["send", "send_after", "start_soon"],
)
async def test_constructor_can_give_server_work(action, expected_time):
    class BusyDevice(Device):
        def __init__(self, log):
            super().__init__(log)
            action(self)

    async with otp.open_server(BusyDevice, log := []):
        await trio.sleep(3)
        assert log == [(expected_time, "hello")]


async def test_failing_constructor_fails_start():
    class BrokenDevice(Device):
        def __init__(self):
            raise ConnectionError

    async with otp.open_dynamic_supervisor() as supervisor:
        with pytest.raises(otp.StartFailed) as caught:
            await supervisor.start_child(otp.child(BrokenDevice, name="device"))
        assert isinstance(caught.value.reason, ConnectionError)
        assert (otp.whereis("device"), supervisor.which_children()) == (None, [])


@pytest.mark.parametrize("open_block", [otp.open_supervisor, otp.open_dynamic_supervisor])
async def test_retries_of_failing_constructor_neither_recurse_nor_starve(open_block):
    failure_count = 2000  # above the recursion limit
    attempt_steps, current_step = [], 0

    class FlakyDevice(Device):
        def __init__(self):
            super().__init__()
            attempt_steps.append(current_step)
            if 1 < len(attempt_steps) <= 1 + failure_count:
                raise ConnectionError

    async with open_block(max_restarts=10**6) as supervisor:
        ref = await supervisor.start_child(FlakyDevice)
        otp.send_exit(ref, otp.KILL)
        while len(attempt_steps) < failure_count + 2:
            current_step += 1
            await trio.lowlevel.checkpoint()
        assert await ref.call(Counter.increment) == 1
    assert len(set(attempt_steps)) > failure_count / 2


# What a hibernating server keeps. Each test also runs on a server that stays awake.


@pytest.fixture(params=["awake", "hibernating"])
def options(request):
    return {"hibernate_after": 0 if request.param == "hibernating" else math.inf}


async def start_idle_server(supervisor, options, cls=Device, log=None, **other_options):
    spec = otp.child(cls, log, **{"name": "device", **options, **other_options})
    ref = await supervisor.start_child(spec)
    await ref.call(Counter.increment)
    assert await is_hibernating(ref) == (options["hibernate_after"] == 0)
    return ref


async def test_pid_name_instance_and_order_are_kept(options):
    async with otp.open_supervisor() as supervisor:
        ref = await start_idle_server(supervisor, options, log=(log := []))
        pid = ref.pid
        for first in range(0, 1800, 600):
            for number in range(first, first + 600):
                otp.send("device", number)
            await wait_all_tasks_blocked()
        assert [message for _, message in log] == list(range(1800))
        assert otp.whereis("device") is pid
        assert await ref.call(Device.run, lambda server: otp.self_pid()) is pid


async def test_context_variables_and_tokens_are_kept(options):
    def set_variable(server):
        server.token = request_id.set("first")

    def reset_variable(server):
        value = request_id.get()
        request_id.reset(server.token)
        del server.token
        return value

    async with otp.open_supervisor() as supervisor:
        ref = await start_idle_server(supervisor, options)
        results = []
        for function in (set_variable, reset_variable, lambda server: request_id.get()) * 2:
            results.append(await ref.call(Device.run, function))
            await wait_all_tasks_blocked()
        assert results == [None, "first", None] * 2


async def test_timers_and_timeout_step_are_kept(options):
    def start_timers(server):
        otp.send_after(otp.self_pid(), "once", 3)
        otp.send_interval(otp.self_pid(), "tick", 4)
        return otp.Timeout(1)

    async with otp.open_supervisor() as supervisor:
        ref = await start_idle_server(supervisor, options, log=(log := []))
        await ref.call(Device.run, start_timers)
        await trio.sleep(9)
        assert log == [(1, otp.TIMEOUT), (3, "once"), (4, "tick"), (8, "tick")]


@pytest.mark.parametrize("trap_exit", [False, True])
async def test_links_and_monitors_are_kept(options, trap_exit):
    async with otp.open_supervisor() as supervisor:
        ref = await start_idle_server(supervisor, options, log=(log := []), trap_exit=trap_exit)
        pid, monitored, linked = ref.pid, otp.spawn(wait_forever), otp.spawn(wait_forever)
        monitor = await ref.call(Device.run, lambda server: otp.monitor(monitored))
        await ref.call(Device.run, lambda server: otp.link(linked))
        for other in (monitored, linked):
            await trio.sleep(1)
            otp.send_exit(other, "oops")
        await wait_all_tasks_blocked()
        expected = [(1, otp.Down(monitor, monitored, "oops")), (2, otp.Exited(linked, "oops"))]
        assert log == expected[: 1 + trap_exit]
        assert pid.alive == trap_exit


@pytest.mark.parametrize("cls", [Device, TerminatingDevice])
@pytest.mark.parametrize(
    ("method", "reason", "runs_terminate"),
    [
        ("kill", otp.KILLED, False),
        ("signal", "oops", False),
        ("stop", otp.NORMAL, True),
        ("terminate_child", otp.SHUTDOWN, True),
        ("brutal_kill", otp.KILLED, False),
        ("not_graceful", otp.SHUTDOWN, False),
        ("stop_supervisor", otp.SHUTDOWN, True),
        ("kill_supervisor", otp.KILLED, False),
    ],
)
async def test_exit_has_same_effects(options, cls, method, reason, runs_terminate, events):
    stop_options = {"brutal_kill": {"shutdown": "brutal_kill"}, "not_graceful": {"graceful": False}}
    async with otp.open_mailbox(trap_exit=True):
        supervisor = otp.Supervisor.ref(await otp.start(otp.supervisor()))
        ref = await start_idle_server(
            supervisor, options, cls, log := [], restart="temporary", **stop_options.get(method, {})
        )
        pid, monitor = ref.pid, otp.monitor(ref)
        otp.link(ref)
        async with trio.open_nursery() as nursery:
            deferred = BackgroundCall(nursery, ref.call, Device.run, lambda server: otp.NoReply())
            await wait_all_tasks_blocked()
            match method:
                case "kill" | "signal":
                    otp.send_exit(ref, otp.KILL if method == "kill" else reason)
                case "stop" | "stop_supervisor":
                    await otp.stop(ref if method == "stop" else supervisor)
                case "kill_supervisor":
                    otp.send_exit(supervisor, otp.KILL)
                case _:
                    await supervisor.terminate_child(ref)
        assert await otp.receive(otp.Down) == otp.Down(monitor, pid, reason)
        assert await otp.receive(otp.Exited) == otp.Exited(pid, reason)
        assert (deferred.result.reason, deferred.result.begun) == (reason, True)
        assert otp.whereis("device") is None
    assert log == [reason] * (runs_terminate and cls is TerminatingDevice)
    ended = [event for event in events.get_by_type(otp.events.ProcessEnded) if event.pid is pid]
    assert [(event.reason, event.crashed) for event in ended] == [(reason, False)]
    assert trio.current_time() == 0


async def test_message_just_before_stop_is_handled(options):
    async with otp.open_supervisor() as supervisor:
        ref = await start_idle_server(supervisor, options, log=(log := []))
        otp.send(ref, "last")
    assert log == [(0, "last")]


async def test_message_just_before_kill_is_reported_dropped(options, events):
    async with otp.open_supervisor() as supervisor:
        ref = await start_idle_server(supervisor, options, log=(log := []))
        otp.send(ref, "lost")
        otp.send_exit(ref, otp.KILL)
        assert await ref.call(Counter.increment) == 1
    assert (log, events.get_drops()) == ([], [("exited", 1)])


async def test_deferred_reply_is_kept(options):
    def defer_reply(server):
        server.caller = otp.current_caller()
        return otp.NoReply()

    async with otp.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        ref = await start_idle_server(supervisor, options)
        call = BackgroundCall(nursery, ref.call, Device.run, defer_reply)
        await trio.sleep(1)
        ref.cast(Device.run, lambda server: server.caller.reply("done"))
    assert call.result == "done"


async def test_deadlock_and_handler_timeout_are_detected_after_waking(options):
    async with otp.open_supervisor() as supervisor:
        ref = await start_idle_server(supervisor, options, handler_timeout=1)
        self_call = await ref.call(
            Counter.run_function, lambda: capture_result(ref.call(Counter.get_value))
        )
        assert isinstance(self_call, otp.Deadlock)
        await trio.sleep(9)
        exited = await capture_result(ref.call(Counter.sleep, 3))
        assert (type(exited.reason), trio.current_time()) == (otp.HandlerTimeout, 10)


async def test_suspension_and_debug_options_are_kept(options):
    async with otp.open_supervisor() as supervisor:
        ref = await start_idle_server(supervisor, options)
        for send_request in (otp.sys.log, otp.sys.statistics, otp.sys.suspend):
            await send_request(ref)
            await wait_all_tasks_blocked()
        ref.cast(Counter.increment)
        await trio.sleep(1)
        status = await otp.sys.get_status(ref)
        assert (status.status, status.state["value"]) == ("suspended", 1)
        assert (status.debug, status.parent) == (("log", "statistics"), supervisor.pid)
        await otp.sys.resume(ref)
        await wait_all_tasks_blocked()
        assert len(await otp.sys.get_log(ref)) == 2
        await otp.sys.replace_state(ref, lambda server: setattr(server, "value", server.value * 9))
        await wait_all_tasks_blocked()
        assert await ref.call(Counter.get_value) == 18


async def test_snapshot_shows_running_server_and_does_not_wake_it(options):
    async with otp.open_supervisor() as supervisor:
        ref = await start_idle_server(supervisor, options)
        await trio.sleep(7)
        task_count = count_tasks()
        info = otp.snapshot()["root/device"]
        assert (info.pid, info.status, info.uptime, info.healthy) == (ref.pid, "running", 7, True)
        assert (info.mailbox, info.handled, info.busy_seconds) == (0, 1, 0)
        assert supervisor.count_children().active == 1
        assert count_tasks() == task_count


UPGRADE_SOURCE = """
import trio_otp as otp

class Meter(otp.GenServer, {keywords}):
    def __init__(self, log):
        self.log = log

    def handle_info(self, message):
        self.log.append(({version}, message))
"""


async def test_upgrade_applies_new_code_and_options(options, import_source):
    old_class = import_source(UPGRADE_SOURCE.format(version=1, keywords="")).Meter
    async with otp.open_supervisor() as supervisor:
        ref = await supervisor.start_child(otp.child(old_class, log := [], **options))
        otp.send(ref, "before")
        await wait_all_tasks_blocked()
        source = UPGRADE_SOURCE.format(version=2, keywords="idle_timeout=5")
        module = import_source(source + "    def terminate(self, reason): self.log.append(reason)")
        assert await otp.sys.upgrade(supervisor, module) == 1
        await trio.sleep(6)
    assert log == [(1, "before"), (2, otp.TIMEOUT), otp.SHUTDOWN]


@pytest.mark.parametrize("cls", [Device, TerminatingDevice])
async def test_instance_is_freed_at_stop_without_cycle_collector(options, cls):
    gc.disable()
    try:
        async with otp.open_supervisor() as supervisor:
            ref = await start_idle_server(supervisor, options, cls, idle_timeout=99)
            instance_ref = await ref.call(Device.run, weakref.ref)
            await wait_all_tasks_blocked()
            await supervisor.terminate_child(ref)
            assert instance_ref() is None
    finally:
        gc.enable()


@pytest.mark.real_clock
async def test_cast_from_another_thread_raises_and_changes_nothing(options):
    async with otp.open_supervisor() as supervisor:
        ref = await start_idle_server(supervisor, options)
        with pytest.raises(RuntimeError):
            await trio.to_thread.run_sync(ref.cast, Counter.increment)
        assert await ref.call(Counter.increment) == 2


# `idle_timeout`


@pytest.mark.parametrize("cls", [Device, InitDevice, LifespanDevice])
@pytest.mark.parametrize("hibernate_after", [0, 3, 25, math.inf])
async def test_idle_timeout_repeats_and_restarts_at_each_message(cls, hibernate_after):
    spec = otp.child(cls, log := [], idle_timeout=10, hibernate_after=hibernate_after)
    async with otp.open_server(spec) as ref:
        await trio.sleep(35)
        await ref.call(Counter.sleep, 2)
        await trio.sleep(21)
    assert log == [(time, otp.TIMEOUT) for time in (10, 20, 30, 47, 57)]


async def test_timeout_step_overrides_idle_timeout_once(options):
    async with otp.open_server(Device, log := [], idle_timeout=10, **options) as ref:
        await ref.call(Device.run, lambda server: otp.Timeout(25))
        await trio.sleep(36)
    assert log == [(25, otp.TIMEOUT), (35, otp.TIMEOUT)]


async def test_idle_timeout_does_not_postpone_hibernation():
    async with otp.open_server(InitDevice, idle_timeout=2, hibernate_after=5) as ref:
        await trio.sleep(5.5)
        assert await is_hibernating(ref)


async def test_idle_timeout_is_paused_by_suspension(options):
    async with otp.open_server(Device, log := [], idle_timeout=10, **options) as ref:
        await otp.sys.suspend(ref)
        await trio.sleep(25)
        await otp.sys.resume(ref)
        await trio.sleep(11)
    assert log == [(35, otp.TIMEOUT)]


@pytest.mark.parametrize(
    "invalid_options",
    [{"idle_timeout": 0}, {"hibernate_after": -1}, {"hibernate_after": math.nan}],
    ids=str,
)
def test_invalid_idle_option_is_rejected(invalid_options):
    with pytest.raises(ValueError, match=next(iter(invalid_options))):
        otp.child(Device, **invalid_options)
