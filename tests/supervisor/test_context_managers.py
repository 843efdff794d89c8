"""`open_supervisor` as a nursery."""

import contextlib
import socket
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import (
    Counter,
    get_statuses,
    make_recording_spec,
    raise_error,
    wait_forever,
)


async def test_open_supervisor_on_exit_waits_for_tasks_then_stops_children():
    log = []

    async def run_job():
        await trio.sleep(1)
        log.append("try")
        if log.count("try") < 3:
            raise RuntimeError
        supervisor.start_soon(trio.sleep, 10)

    async with otp.open_supervisor(
        [make_recording_spec(log, "a"), make_recording_spec(log, "b")]
    ) as supervisor:
        supervisor.start_soon(run_job)
    assert (log, trio.current_time()) == (["+a", "+b", "try", "try", "try", "-b", "-a"], 13)


async def test_start_soon_finished_tasks_are_removed():
    async with otp.open_supervisor() as supervisor:
        for _ in range(3):
            supervisor.start_soon(trio.sleep, 1)
            supervisor.temporary.start_soon(raise_error, None, 1)
        assert supervisor.count_children().active == 6
        await trio.sleep(2)
        assert supervisor.which_children() == []


async def test_start_returns_started_value_and_start_soon_does_not_wait():
    async def run_service(seconds, task_status):
        await trio.sleep(seconds)
        task_status.started("port")

    async with otp.open_supervisor() as supervisor:
        supervisor.start_soon(run_service, 5)
        assert (await supervisor.start(run_service, 1), trio.current_time()) == ("port", 1)
    assert trio.current_time() == 5


async def test_group_restart_does_not_rerun_finished_task():
    runs = []

    async def run_once():
        await trio.sleep(1)
        runs.append(None)

    children = [make_recording_spec([], "a"), make_recording_spec([], "b", stop_seconds=3)]
    async with otp.open_supervisor(children, strategy="one_for_all") as supervisor:
        supervisor.start_soon(run_once)
        await trio.sleep(2)
        otp.send_exit("a", otp.KILL)
        await trio.sleep(10)
    assert len(runs) == 1


async def test_supervisor_stop_cancels_tasks_but_not_body():
    async with otp.open_supervisor() as supervisor:
        supervisor.start_soon(wait_forever)
        await supervisor.stop()
        assert await supervisor.wait() is otp.NORMAL
        with pytest.raises(otp.NoProcess):
            supervisor.start_soon(wait_forever)


@pytest.mark.parametrize("exit_reason", [otp.SHUTDOWN, otp.KILL])
async def test_start_soon_at_any_lifecycle_step_runs_or_raises(exit_reason):
    accepted, ran = [], []

    async def record_run():
        ran.append(None)

    async def add_tasks():
        for _ in range(40):
            with contextlib.suppress(otp.NoProcess):
                otp.Supervisor.ref("in").start_soon(record_run)
                accepted.append(None)
            await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery, otp.open_supervisor() as supervisor:
        nursery.start_soon(add_tasks)
        await supervisor.start_child(otp.supervisor([Counter], name="in", restart="temporary"))
        if exit_reason is otp.KILL:
            otp.send_exit("in", otp.KILL)
    assert 0 < len(ran) == len(accepted) < 40


async def test_open_supervisor_body_exception_propagates_unwrapped():
    log = []
    with pytest.raises(KeyError) as raised:
        async with otp.open_supervisor(
            [make_recording_spec(log, "a"), make_recording_spec(log, "b")]
        ) as supervisor:
            supervisor.start_soon(wait_forever)
            raise KeyError
    assert (log, raised.value.__context__) == (["+a", "+b", "-b", "-a"], None)


async def test_open_supervisor_over_restart_limit_cancels_body_and_raises_from_last_crash():
    errors = []

    async def always_failing():
        errors.append(RuntimeError(len(errors)))
        await raise_error(errors[-1], delay=1)

    with pytest.raises(otp.MaxRestartsExceeded, match="max_restarts=3") as raised:
        async with otp.open_supervisor([otp.child(Counter, name="c"), always_failing]):
            while True:
                await Counter.ref("c").call(Counter.sleep, 0.3)
    assert raised.value.__cause__ is raised.value.reason is errors[3]
    assert raised.value.__context__ is None


async def test_open_supervisor_over_restart_limit_during_exit_raises():
    with pytest.raises(otp.MaxRestartsExceeded):
        async with otp.open_supervisor() as supervisor:
            supervisor.start_soon(raise_error)


async def test_auto_shutdown_exits_block_without_error():
    async with otp.open_supervisor([Counter], auto_shutdown="all_significant") as supervisor:
        supervisor.start_soon(trio.sleep, 1, significant=True)
        supervisor.start_soon(trio.sleep, 2, significant=True)
        await wait_forever()
    assert trio.current_time() == 2


async def test_open_supervisor_when_killed_raises_process_exited():
    with pytest.raises(otp.ProcessExited, match=r"root.*KILLED"):
        async with otp.open_supervisor([Counter]) as supervisor:
            otp.send_exit(supervisor, otp.KILL)
            await wait_forever()


@pytest.mark.parametrize("body", [wait_forever, trio.lowlevel.checkpoint])
async def test_outer_cancellation_cancels_body_then_stops_children_in_order(body):
    log = []
    with trio.move_on_after(1) as scope:
        async with otp.open_supervisor(
            [make_recording_spec(log, x, stop_seconds=2) for x in "abc"]
        ) as supervisor:
            supervisor.start_soon(wait_forever)
            try:
                await body()
            finally:
                log.append("body")
    assert scope.cancelled_caught
    assert (log[3:], trio.current_time()) == (["body", "-c", "-b", "-a"], 7)


async def test_outer_cancellation_cancels_starting_child():
    log = []
    slow_supervisor = otp.supervisor(
        [
            make_recording_spec(log, "b"),
            make_recording_spec(log, "c", start_seconds=999, graceful=False),
        ]
    )
    with trio.move_on_after(1):
        async with otp.open_supervisor(
            [make_recording_spec(log, "a"), slow_supervisor, make_recording_spec(log, "d")]
        ):
            pytest.fail("the body ran")
    assert (log, trio.current_time()) == (["+a", "+b", "-b", "-a"], 1)


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all"])
@pytest.mark.parametrize("exit_delay", [1, 3])
async def test_open_supervisor_exit_cancels_hung_restart(strategy, exit_delay):
    starts = []

    async def hang_on_restart(task_status):
        starts.append(None)
        if len(starts) == 1:
            task_status.started()
        await wait_forever()

    children = [
        otp.child(hang_on_restart, name="a"),
        make_recording_spec([], "b", stop_seconds=2),
    ]
    async with otp.open_supervisor(children, strategy=strategy):
        otp.send_exit("a", otp.KILL)
        await trio.sleep(exit_delay)
    assert trio.current_time() < 6


class FatalError(BaseException):
    pass


@pytest.mark.parametrize(
    "error",
    [
        KeyboardInterrupt(),
        SystemExit(3),
        FatalError(),
        BaseExceptionGroup("", [FatalError(), KeyError()]),
    ],
    ids=repr,
)
@pytest.mark.parametrize("origin", ["function", "handler", "helper", "init", "spawned", "block"])
async def test_base_exception_stops_tree_in_order_and_propagates_unchanged(error, origin, events):
    log = []
    raise_after_delay = partial(raise_error, error, 1)

    class Server(Counter):
        async def init(self):
            if origin == "init":
                await raise_after_delay()
            elif origin == "helper":
                self.start_soon(raise_after_delay)
            elif origin == "spawned":
                otp.spawn(raise_after_delay)
            else:
                Counter.ref(otp.self_pid()).cast(Counter.run_function, raise_after_delay)

    async def run_inner_supervisor():
        async with otp.open_supervisor([raise_after_delay]) as inner:
            await inner.wait()

    failing_child = {"function": raise_after_delay, "block": run_inner_supervisor}.get(
        origin, Server
    )
    children = [
        make_recording_spec(log, "a"),
        make_recording_spec(log, "b"),
        otp.supervisor([failing_child]),
    ]
    with pytest.raises(type(error)) as raised:
        async with otp.open_supervisor(children):
            await wait_forever()
    assert raised.value is error
    assert log == ["+a", "+b", "-b", "-a"]
    assert not any(event.crashed for event in events.get_by_type(otp.events.ProcessEnded))
    assert not any(
        event.action == "restart" for event in events.get_by_type(otp.events.SupervisorDecided)
    )


async def test_two_base_exceptions_propagate_as_group():
    with pytest.raises(BaseExceptionGroup) as raised:
        async with otp.open_supervisor([(raise_error, SystemExit(), 1)]):
            try:
                await wait_forever()
            finally:
                raise FatalError
    assert {type(error) for error in raised.value.exceptions} == {SystemExit, FatalError}


async def test_temporary_tasks_stop_concurrently_and_late_tasks_run_cleanup():
    close_times = []

    async def handle_connection():
        try:
            await wait_forever()
        finally:
            with otp.cleanup_scope():
                await trio.sleep(1)
            close_times.append(trio.current_time())

    async def accept_connections():
        for _ in range(3):
            supervisor.temporary.start_soon(handle_connection)
        await trio.sleep(1.5)
        supervisor.temporary.start_soon(handle_connection)
        await wait_forever()

    async with otp.open_supervisor() as supervisor:
        supervisor.start_soon(accept_connections)
        await trio.sleep(1)
        await supervisor.stop()
    assert close_times == [2, 2, 2, 2.5]


async def test_temporary_task_over_max_children_is_cancelled_without_raising(events):
    async with otp.open_dynamic_supervisor(max_children=1) as supervisor:
        supervisor.temporary.start_soon(trio.sleep, 1, name="first")
        supervisor.temporary.start_soon(wait_forever)
        with pytest.raises(otp.ChildError, match="max_children=1"):
            supervisor.start_soon(wait_forever)
        await wait_all_tasks_blocked()
        assert get_statuses(supervisor) == {"first#1": "running"}
    assert events.get_by_type(otp.events.ProcessEnded)[0].reason == otp.Shutdown("max_children")


@pytest.mark.real_clock
async def test_serve_tcp_connection_crash_does_not_affect_other_connections():
    async def echo(stream):
        async for data in stream:
            if data == b"crash":
                raise RuntimeError
            await stream.send_all(data)

    async with otp.open_supervisor(strategy="one_for_all", max_restarts=0) as supervisor:
        serve = partial(
            trio.serve_tcp, echo, 0, host="127.0.0.1", handler_nursery=supervisor.temporary
        )
        (listener,) = await supervisor.start(serve)
        assert listener.socket.family == socket.AF_INET
        connect = partial(trio.testing.open_stream_to_socket_listener, listener)
        async with await connect() as healthy_stream, await connect() as crashing_stream:
            await crashing_stream.send_all(b"crash")
            assert await crashing_stream.receive_some() == b""
            await healthy_stream.send_all(b"hello")
            assert await healthy_stream.receive_some() == b"hello"
            await supervisor.stop()
            assert await healthy_stream.receive_some() == b""


async def test_start_when_cancelled_stops_task_and_can_be_nested():
    async def hang_in_start(task_status):
        await wait_forever()

    async def start_nested(task_status):
        task_status.started(await supervisor.temporary.start(start_inner))

    async def start_inner(task_status):
        task_status.started("inner")

    async with otp.open_supervisor() as supervisor:
        with trio.move_on_after(1):
            await supervisor.start(hang_in_start)
        assert await supervisor.start(start_nested) == "inner"
    assert trio.current_time() == 1


async def test_max_restarts_exceeded_cause_is_innermost_crash():
    inner = otp.supervisor([otp.child(Counter, name="c")], max_restarts=0)
    with pytest.raises(otp.MaxRestartsExceeded, match="RuntimeError") as raised:
        async with otp.open_supervisor([inner], max_restarts=0):
            Counter.ref("c").cast(Counter.crash)
            await wait_forever()
    assert type(raised.value.__cause__) is RuntimeError
    with pytest.raises(otp.MaxRestartsExceeded):
        async with otp.open_supervisor([otp.child(Counter, name="c")], max_restarts=0):
            await Counter.ref("c").call(Counter.crash)
