"""Names and refs across restarts, with and without backoff."""

import math

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import (
    BackgroundCall,
    Counter,
    FlakyServer,
    capture_result,
    get_statuses,
    make_recording_spec,
    raise_error,
)

FIXED_BACKOFF = otp.Backoff(initial=1, maximum=8, jitter=0)
STRATEGIES = ["one_for_one", "rest_for_one", "one_for_all"]


def make_outage_predicate(start, end):
    return lambda: start <= trio.current_time() < end


@pytest.mark.parametrize("name", ["c", otp.Via(otp.Registry(), "c")])
async def test_call_by_name_immediately_after_crash_reaches_new_instance(name):
    async with otp.open_supervisor([otp.child(Counter, name=name)], max_restarts=99):
        counter = Counter.ref(name)
        for _ in range(20):
            await counter.call(Counter.increment)
            with pytest.raises(otp.ProcessExited) as raised:
                await counter.call(Counter.increment, "oops")
            assert isinstance(raised.value.reason, TypeError)
            assert await counter.call(Counter.get_value) == 0
            otp.send_exit(name, otp.KILL)
            assert await counter.call(Counter.get_value) == 0


async def test_messages_sent_during_restart_are_queued_in_order_and_not_replayed(events):
    received = []

    async def record(value):
        received.append(value)

    children = [make_recording_spec([], "a"), make_recording_spec([], "b", stop_seconds=2)]
    async with otp.open_supervisor(children, strategy="one_for_all"):
        a = Counter.ref("a")
        a.cast(Counter.crash)
        a.cast(Counter.run_function, record, "accepted by the old instance")
        await trio.sleep(1)
        assert (otp.whereis("a"), a.pid) == (None, None)
        with pytest.raises(otp.AlreadyStarted, match="restart"):
            await otp.start(Counter, name="a")
        a.cast(Counter.run_function, record, 1)
        await a.cast_wait(Counter.run_function, record, 2)
        await a.call(Counter.run_function, record, 3)
    assert received == [1, 2, 3]
    assert events.get_drops() == [("exited", 1)]


async def test_failed_restart_keeps_queued_messages_except_self_sent():
    class SelfCastingServer(FlakyServer):
        async def init(self):
            Counter.ref(otp.self_pid()).cast(Counter.increment, 100)
            await super().init()

    async with otp.open_supervisor(
        [otp.child(SelfCastingServer, make_outage_predicate(2, 3), None, 1, name="c")]
    ):
        counter = Counter.ref("c")
        otp.send_exit("c", otp.KILL)
        counter.cast(Counter.increment)
        await trio.sleep(0.5)
        assert await counter.call(Counter.increment) == 2
        assert await counter.call(Counter.get_value) == 102
        assert trio.current_time() == 3


async def test_queued_messages_fail_when_child_is_not_restarted(events):
    inner = otp.supervisor([otp.child(Counter, name="c")], max_restarts=0, restart="temporary")
    async with otp.open_supervisor([inner]):
        otp.send_exit("c", otp.KILL)
        otp.cast("c", "lost")
        with pytest.raises(otp.NoProcess, match="restart"):
            await otp.call("c", "hello")
    assert (events.get_drops(), trio.current_time()) == ([("no_process", 1)], 0)


async def test_stop_during_restart_stops_new_instance():
    async with otp.open_supervisor(
        [make_recording_spec([], "a", start_seconds=1), otp.child(raise_error, None, 99, name="f")],
        max_restarts=4,
    ):
        for name in "af":
            otp.send_exit(name, otp.KILL)
            await otp.stop(name, otp.Shutdown("x"))
            await wait_all_tasks_blocked()
    assert trio.current_time() == 3


async def test_backoff_delay_grows_to_maximum_and_resets_after_uptime():
    attempt_times = []
    backoff = otp.Backoff(initial=1, maximum=8, jitter=0, reset_after=60)
    spec = otp.child(
        FlakyServer, make_outage_predicate(0, 20), attempt_times, name="db", backoff=backoff
    )
    async with otp.open_supervisor([spec], max_restarts=0):
        for uptime in (59, 60):
            await trio.sleep(uptime)
            otp.send_exit("db", otp.KILL)
            await Counter.ref("db").call(Counter.get_value, wait_for_restart=True, timeout=99)
    assert attempt_times == [0, 1, 3, 7, 15, 23, 23 + 59 + 8, 90 + 60 + 1]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("outage", [(0, 3600), (10, 3610)], ids=["at boot", "later"])
async def test_backoff_keeps_tree_running_through_long_outage(strategy, outage, events):
    log = []
    database = otp.child(
        FlakyServer, make_outage_predicate(*outage), name="db", backoff=otp.Backoff()
    )
    inner = otp.supervisor(
        [make_recording_spec(log, "config"), database, make_recording_spec(log, "web")],
        strategy=strategy,
    )
    async with otp.open_supervisor([inner], max_restarts=0):
        if outage[0]:
            await trio.sleep(outage[0])
            Counter.ref("db").cast(Counter.crash)
            await wait_all_tasks_blocked()
        else:
            assert log == ["+config", "+web"]
        for name in ("db", "web", "config"):
            await Counter.ref(name).call(Counter.get_value, wait_for_restart=True, timeout=math.inf)
        assert outage[1] <= trio.current_time() <= outage[1] + 30
    assert {event.action for event in events.get_by_type(otp.events.SupervisorDecided)} == {
        "restart"
    }
    assert log.count("+web") == (2 if outage[0] and strategy != "one_for_one" else 1)


async def test_backoff_queues_only_messages_that_wait_for_restart(events):
    children = [
        otp.child(Counter, name="db", backoff=FIXED_BACKOFF),
        otp.child(Counter, name="web"),
    ]
    async with (
        otp.open_supervisor(children, strategy="rest_for_one") as supervisor,
        trio.open_nursery() as nursery,
    ):
        otp.send_exit("db", otp.KILL)
        early_call = BackgroundCall(nursery, Counter.ref("db").call, Counter.get_value)
        await wait_all_tasks_blocked()
        assert get_statuses(supervisor) == {"db": "restarting", "web": "waiting"}
        for name in ("db", "web"):
            with pytest.raises(otp.NoProcess, match=r"restart|backoff"):
                await Counter.ref(name).call(Counter.get_value)
        await Counter.ref("web").cast_wait(Counter.increment)
        with pytest.raises(otp.NoProcess):
            await otp.stop("db")
        otp.cast("db", "hello")
        assert await Counter.ref("web").call(Counter.get_value, wait_for_restart=True) == 1
        assert trio.current_time() == 1
    assert (type(early_call.result), early_call.end_time) == (otp.NoProcess, 0)
    assert events.get_drops() == [("backoff", 1)]


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_supervisor_handles_requests_during_initial_backoff(strategy):
    log = []
    database = otp.child(FlakyServer, lambda: True, name="db", backoff=FIXED_BACKOFF)

    async def manage_supervisor():
        await trio.sleep(20)
        supervisor = otp.Supervisor.ref("top")
        assert get_statuses(supervisor) == {"a": "running", "db": "restarting", "z": "waiting"}
        otp.send_exit("a", otp.KILL)
        await trio.sleep(20)
        assert log == ["+a", "+a"]
        await supervisor.terminate_child("db")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(manage_supervisor)
        children = [make_recording_spec(log, "a"), database, make_recording_spec(log, "z")]
        async with otp.open_supervisor(children, name="top", strategy=strategy) as supervisor:
            assert get_statuses(supervisor) == {"a": "running", "db": "stopped", "z": "running"}
    assert trio.current_time() == 40


async def test_cast_wait_loses_nothing_during_backoff(events):
    spec = otp.child(
        FlakyServer,
        make_outage_predicate(1, 30),
        None,
        0.5,
        name="db",
        backoff=FIXED_BACKOFF,
        mailbox_size=3,
    )
    async with otp.open_supervisor([spec]):
        await trio.sleep(1)
        otp.send_exit("db", otp.KILL)
        for _ in range(10):
            await Counter.ref("db").cast_wait(Counter.increment)
        assert await Counter.ref("db").call(Counter.get_value) == 10
    assert events.get_drops() == []


async def test_stop_does_not_wait_for_backoff_of_first_start():
    log = []
    with trio.move_on_after(20):
        always_failing = otp.child(FlakyServer, lambda: True, backoff=FIXED_BACKOFF)
        async with otp.open_supervisor(
            [make_recording_spec(log, "a"), always_failing, make_recording_spec(log, "z")]
        ):
            pytest.fail("the body ran")
    assert (log, trio.current_time()) == (["+a", "-a"], 20)


async def test_backoff_over_max_attempts_raises():
    limited_backoff = otp.Backoff(initial=1, jitter=0, max_attempts=2)
    with pytest.raises(otp.StartFailed, match="ConnectionError: down"):
        async with otp.open_supervisor(
            [otp.child(FlakyServer, lambda: True, backoff=limited_backoff)]
        ):
            pass
    assert trio.current_time() == 3
    with pytest.raises(otp.MaxRestartsExceeded, match="max_attempts=2"):
        async with otp.open_supervisor() as supervisor:
            supervisor.start_soon(raise_error, backoff=limited_backoff)


@pytest.mark.parametrize("open_block", [otp.open_supervisor, otp.open_dynamic_supervisor])
async def test_start_child_waits_through_backoff_retries(open_block):
    limited_backoff = otp.Backoff(initial=1, jitter=0, max_attempts=2)
    async with open_block() as supervisor, trio.open_nursery() as nursery:
        ref = await supervisor.start_child(
            otp.child(FlakyServer, make_outage_predicate(0, 5), id="a", backoff=FIXED_BACKOFF)
        )
        assert (await ref.call(Counter.get_value), trio.current_time()) == (0, 7)

        named_spec = otp.child(Counter, name="duplicate", backoff=FIXED_BACKOFF)
        await supervisor.start_child(named_spec)
        with pytest.raises(otp.AlreadyStarted):
            await supervisor.start_child(otp.child(named_spec, id="another"))

        always_failing = otp.child(FlakyServer, lambda: True, id="b", backoff=FIXED_BACKOFF)
        pending_start = BackgroundCall(nursery, supervisor.start_child, always_failing)
        await trio.sleep(2)
        await supervisor.terminate_child("b")

        # A failed first start raises in the requester and does not stop the supervisor.
        failure = await capture_result(
            supervisor.start_child(otp.child(always_failing, id="c", backoff=limited_backoff))
        )
        assert type(failure.reason) is ConnectionError
        assert await ref.call(Counter.get_value) == 0
    assert isinstance(pending_start.result, otp.StartFailed)


async def test_siblings_start_after_earlier_child_exceeds_max_attempts():
    limited_backoff = otp.Backoff(initial=1, jitter=0, max_attempts=2)
    async with otp.open_supervisor(
        [make_recording_spec([], "a")], strategy="rest_for_one"
    ) as supervisor:
        async with trio.open_nursery() as nursery:
            BackgroundCall(
                nursery,
                supervisor.start_child,
                otp.child(FlakyServer, lambda: True, backoff=limited_backoff),
            )
            await wait_all_tasks_blocked()
            await supervisor.start_child(make_recording_spec([], "z"))
            otp.send_exit("a", otp.KILL)
        await wait_all_tasks_blocked()
        assert get_statuses(supervisor) == {"a": "running", "z": "running"}


@pytest.mark.parametrize(("stop_seconds", "restart_time"), [(0, 0), (2, 2), (99, 5)])
@pytest.mark.parametrize("trap_exit", [True, False])
async def test_restart_waits_for_linked_children_of_previous_instance(
    stop_seconds, restart_time, trap_exit
):
    class Parent(Counter):
        async def init(self):
            await otp.start_link(
                make_recording_spec([], "helper", stop_seconds=stop_seconds), trap_exit=trap_exit
            )

    async with otp.open_supervisor([otp.child(Parent, name="p")], max_restarts=1):
        await capture_result(Counter.ref("p").call(Counter.crash))
        assert await Counter.ref("p").call(Counter.get_value, timeout=9) == 0
        assert trio.current_time() == restart_time


async def test_name_of_killed_process_is_free_immediately():
    async with otp.open_mailbox():
        for value in range(3):
            ref = await otp.start(Counter, value, name="c")
            assert await ref.call(Counter.get_value) == value
            otp.send_exit(ref, otp.KILL)


@pytest.mark.parametrize("open_block", [otp.open_supervisor, otp.open_dynamic_supervisor])
async def test_terminate_child_by_name_works_during_backoff(open_block):
    async with open_block(
        [otp.child(Counter, id=1, name="c", backoff=FIXED_BACKOFF)]
    ) as supervisor:
        otp.send_exit("c", otp.KILL)
        await wait_all_tasks_blocked()
        await supervisor.terminate_child(Counter.ref("c"))
        await trio.sleep(9)
        assert supervisor.count_children().active == 0


async def test_slow_retry_does_not_delay_sibling_restart():
    database = otp.child(
        FlakyServer, make_outage_predicate(31, 999), None, 30, name="db", backoff=FIXED_BACKOFF
    )
    async with otp.open_supervisor([database, otp.child(Counter, name="c")]) as supervisor:
        otp.send_exit("db", otp.KILL)
        await trio.sleep(2)
        otp.send_exit("c", otp.KILL)
        assert await Counter.ref("c").call(Counter.get_value) == 0
        await supervisor.terminate_child("db")
    assert trio.current_time() == 32


@pytest.mark.parametrize("backoff", [None, FIXED_BACKOFF], ids=["no_backoff", "backoff"])
@pytest.mark.parametrize("elapsed_seconds", [0.5, 3.5, 5.5])
async def test_terminate_child_accepts_last_pid_during_failed_restarts(elapsed_seconds, backoff):
    attempt_times = []
    spec = otp.child(FlakyServer, lambda: len(attempt_times) > 1, attempt_times, 2, backoff=backoff)
    async with otp.open_dynamic_supervisor(max_restarts=100) as supervisor:
        pid = (await supervisor.start_child(spec)).pid
        otp.send_exit(pid, otp.KILL)
        await trio.sleep(elapsed_seconds)
        await supervisor.terminate_child(pid)
        assert supervisor.count_children().specs == 0
        attempt_count = len(attempt_times)
        await trio.sleep(60)
        assert len(attempt_times) == attempt_count


async def test_static_terminate_child_accepts_last_pid_during_backoff():
    spec = otp.child(FlakyServer, make_outage_predicate(1, 99), id="db", backoff=FIXED_BACKOFF)
    async with otp.open_supervisor([spec]) as supervisor:
        pid = supervisor.which_children()[0].pid
        otp.send_exit(pid, otp.KILL)
        await trio.sleep(5)
        await supervisor.terminate_child(pid)
        assert get_statuses(supervisor) == {"db": "stopped"}


@pytest.mark.parametrize("open_block", [otp.open_supervisor, otp.open_dynamic_supervisor])
async def test_terminate_child_rejects_old_pid_after_successful_restart(open_block):
    async with open_block() as supervisor:
        ref = await supervisor.start_child(Counter)
        otp.send_exit(old_pid := ref.pid, otp.KILL)
        await wait_all_tasks_blocked()
        with pytest.raises(otp.ChildError) as raised:
            await supervisor.terminate_child(old_pid)
        assert (raised.value.problem, ref.pid.alive) == ("not_found", True)


@pytest.mark.parametrize("strategy", STRATEGIES)
async def test_restart_count_matches_start_count_under_backoff(strategy):
    log = []
    backoff = otp.Backoff(10, jitter=0)
    children = [make_recording_spec(log, name, backoff=backoff) for name in "abc"]
    async with otp.open_supervisor(children, strategy=strategy) as supervisor:
        for name in "cba":
            otp.send_exit(name, otp.KILL)
            await trio.sleep(1)
        await trio.sleep(100)
        restart_counts = {child.id: child.restarts for child in supervisor.which_children()}
        assert restart_counts == {name: log.count(f"+{name}") - 1 for name in "abc"}
