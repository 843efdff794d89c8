"""A keyed supervisor starts one server per key on demand, and passivates idle ones."""

import functools
import itertools
import math
import random

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import (
    BackgroundCall,
    Counter,
    capture_result,
    make_recording_spec,
)
from tests.helpers.scheduling import run_seeded


class Room(Counter):
    """Appends `(key, what happened)` to `log`."""

    def __init__(self, log, key=None):
        super().__init__()
        self.log, self.key = log, key
        log.append((key, "start"))

    @otp.handler
    def post(self, message):
        self.log.append((self.key, message))

    @otp.handler(concurrent=True)
    async def sleep_concurrently(self, seconds):
        await trio.sleep(seconds)

    @otp.handler
    def defer_reply(self):
        self.log.append(otp.current_caller())
        return otp.NoReply()

    def handle_info(self, message):
        self.post(message)


class SavingRoom(Room):
    async def terminate(self, reason):
        await trio.sleep(2)
        self.post(reason)


rooms = otp.DynamicSupervisor.ref("rooms")
TEA = otp.Keyed("rooms", "tea")
tea, chess = Room.ref(TEA), Room.ref(otp.Keyed("rooms", "chess"))


def make_rooms_spec(cls, log, **options):
    return otp.keyed_supervisor(functools.partial(cls, log), name="rooms", **options)


def open_rooms(cls, log, **options):
    return otp.open_supervisor([make_rooms_spec(cls, log, **options)])


def get_messages(log):
    return [message for _, message in log]


# Starting


class DerivedSpecCounter(Counter):
    @classmethod
    def child_spec(cls, key):
        return otp.child(cls, key, mailbox_size=len(key))


@pytest.mark.parametrize(
    "target",
    [Counter, functools.partial(Counter), otp.child(Counter, shutdown=1), DerivedSpecCounter],
    ids=["class", "partial", "spec", "child_spec"],
)
async def test_key_is_last_argument_and_child_id(target):
    async with otp.open_supervisor([otp.keyed_supervisor(target, name="rooms")]):
        assert await Counter.ref(TEA).call(Counter.get_value) == "tea"
        assert [child.id for child in rooms.which_children()] == ["tea"]
        assert tea.pid.path == "root/rooms/tea"


async def test_distinct_keys_of_any_hashable_type_get_distinct_servers():
    keys = [None, 0, "", "0", (1, "a"), frozenset(), b"0", len]
    async with otp.open_supervisor([otp.keyed_supervisor(Counter, name="rooms")]):
        for key in keys * 2:
            assert await Counter.ref(otp.Keyed("rooms", key)).call(Counter.get_value) == key
        assert rooms.count_children().active == len(keys)


@pytest.mark.parametrize("method", ["call", "cast", "cast_wait", "send", "send_wait", "send_after"])
async def test_any_message_starts_server(method):
    async with open_rooms(Room, log := []):
        if "send" in method:
            result = getattr(otp, method)(TEA, "hello", *[1] * (method == "send_after"))
        else:
            result = getattr(tea, method)(Room.post, "hello")
        if method == "call" or method.endswith("wait"):
            await result
        await trio.sleep(2)
    assert log == [("tea", "start"), ("tea", "hello")]


async def test_queries_and_signals_do_not_start_server():
    async with open_rooms(Room, log := []), otp.open_mailbox():
        assert (otp.whereis(TEA), tea.pid) == (None, None)
        otp.send_exit(TEA, otp.KILL)
        otp.monitor(TEA)
        assert (await otp.receive(otp.Down)).reason is otp.NOPROC
        for function in (otp.link, otp.snapshot):
            with pytest.raises(otp.NoProcess):
                function(TEA)
        for function in (otp.stop, otp.sys.get_state):
            with pytest.raises(otp.NoProcess):
                await function(TEA)
    assert log == []


async def test_concurrent_first_messages_start_one_server_and_slow_start_blocks_no_other_key():
    class SlowRoom(Room):
        async def init(self):
            await trio.sleep(3 if self.key == "tea" else 0)

    async with open_rooms(SlowRoom, log := []), trio.open_nursery() as nursery:
        calls = [BackgroundCall(nursery, tea.call, Counter.increment) for _ in range(5)]
        await chess.call(Counter.increment)
        assert trio.current_time() == 0
    assert sorted(call.result for call in calls) == [1, 2, 3, 4, 5]
    assert sorted(log) == [("chess", "start"), ("tea", "start")]


async def test_constructors_that_send_to_other_keys_do_not_recurse():
    class ChainLink(otp.GenServer):
        def __init__(self, index):
            if index < 2000:
                otp.send(otp.Keyed("rooms", index + 1), None)

        def handle_info(self, message):
            pass

    async with otp.open_supervisor([otp.keyed_supervisor(ChainLink, name="rooms")]):
        otp.send(otp.Keyed("rooms", 1), None)
        await wait_all_tasks_blocked()
        assert rooms.count_children().active == 2000


@pytest.mark.parametrize("failure", ["raise", "ignore", "stop_before_first_message"])
async def test_failed_start_fails_waiting_messages_and_next_message_retries(failure, events):
    class FlakyRoom(Room):
        async def init(self):
            await trio.sleep(1)
            if len(self.log) > 1:
                return None
            if failure == "raise":
                raise ConnectionError
            return otp.IGNORE if failure == "ignore" else otp.Continue(None)

        def handle_continue(self, value):
            return otp.Stop()

    async with open_rooms(FlakyRoom, log := []):
        tea.cast(Room.post, "lost")
        exited = await capture_result(tea.call(Room.post, "failed"))
        assert (type(exited), exited.begun) == (otp.ProcessExited, False)
        assert isinstance(exited.reason, ConnectionError) == (failure == "raise")
        assert (rooms.which_children(), events.get_drops()) == ([], [("exited", 1)])
        await tea.call(Room.post, "handled")
    assert get_messages(log) == ["start", "start", "handled"]


async def test_max_children_rejects_only_new_keys(events):
    async with open_rooms(Room, [], max_children=1, passivate_after=5):
        await tea.call(Counter.increment)
        for send in (chess.call, chess.cast_wait):
            with pytest.raises(otp.ChildError, match="max_children=1"):
                await send(Counter.increment)
        chess.cast(Counter.increment)
        assert events.get_drops() == [("no_process", 1)]
        assert await tea.call(Counter.increment) == 2
        await trio.sleep(6)
        assert await chess.call(Counter.increment) == 1


async def test_address_requires_running_keyed_supervisor():
    async with otp.open_supervisor([otp.dynamic_supervisor(name="plain")]):
        with pytest.raises(otp.NoProcess, match="rooms/tea"):
            await tea.call(Counter.increment)
        with pytest.raises(TypeError, match="keyed supervisor"):
            otp.send(otp.Keyed("plain", "tea"), "hello")


@pytest.mark.real_clock
async def test_first_message_from_another_thread_raises_and_changes_nothing():
    async with open_rooms(Room, []):
        ref = Room.ref(otp.Keyed(rooms.pid, "tea"))
        with pytest.raises(RuntimeError, match="from_thread"):
            await trio.to_thread.run_sync(ref.cast, Counter.increment)
        assert await ref.call(Counter.increment) == 1


@pytest.mark.parametrize(
    ("build", "error_type"),
    [
        (lambda: otp.keyed_supervisor(trio.sleep), TypeError),
        (lambda: otp.keyed_supervisor(functools.partial(Counter, 1)), TypeError),
        (lambda: otp.keyed_supervisor(otp.child(Counter, name="counter")), ValueError),
        (lambda: otp.keyed_supervisor(Counter, passivate_after=-1), ValueError),
        (lambda: otp.keyed_supervisor(Counter, idle_timeout=0), ValueError),
        (lambda: otp.Keyed("rooms", []), TypeError),
    ],
)
def test_invalid_argument_is_rejected_immediately(build, error_type):
    with pytest.raises(error_type):
        build()


def test_constructor_without_key_parameter_error_mentions_key():
    with pytest.raises(TypeError, match="passes the key as the last positional argument"):
        otp.keyed_supervisor(otp.GenServer)


async def test_call_without_key_error_mentions_keyed_address():
    async with open_rooms(Room, []):
        with pytest.raises(TypeError, match=r"no handler 'post'.*otp\.Keyed\(name, key\)"):
            await Room.ref("rooms").call(Room.post, "hello")


# Passivation


@pytest.mark.parametrize("hibernate_after", [0, 4, math.inf])
async def test_passivation_counts_from_last_message_and_runs_terminate(hibernate_after, caplog):
    async with open_rooms(
        SavingRoom, log := [], passivate_after=10, hibernate_after=hibernate_after
    ):
        await tea.call(Counter.increment)
        await trio.sleep(9)
        await tea.call(Counter.sleep, 3)
        assert await tea.pid.wait() is otp.SHUTDOWN
        assert (trio.current_time(), rooms.which_children()) == (9 + 3 + 10 + 2, [])
        assert get_messages(log) == ["start", otp.SHUTDOWN]
        assert await tea.call(Counter.increment) == 1
    assert caplog.records == []


async def test_idle_timeout_does_not_postpone_passivation():
    async with open_rooms(Room, log := [], passivate_after=10, idle_timeout=4):
        await tea.call(Counter.increment)
        await tea.pid.wait()
    assert (trio.current_time(), get_messages(log)) == (10, ["start", otp.TIMEOUT, otp.TIMEOUT])


@pytest.mark.timeout(10)  # A regression spins without advancing the virtual clock.
@pytest.mark.parametrize("passivate_after", [0, 2])
@pytest.mark.parametrize("work", ["concurrent", "deferred"])
async def test_request_in_progress_postpones_passivation(work, passivate_after):
    async with open_rooms(Room, log := [], passivate_after=passivate_after):
        async with trio.open_nursery() as nursery:
            request = (Room.sleep_concurrently, 30) if work == "concurrent" else (Room.defer_reply,)
            call = BackgroundCall(nursery, tea.call, *request, timeout=99)
            await trio.sleep(30)
            if work == "deferred":
                log[-1].reply(None)
        assert call.result is None
        await trio.sleep(3)
        assert tea.pid is None


@pytest.mark.parametrize("cause", ["passivation", "own_stop", "stop", "terminate_child"])
async def test_messages_that_race_stop_go_to_next_instance_in_order(cause, events):
    async with open_rooms(SavingRoom, log := [], passivate_after=10):
        await tea.call(Counter.increment)
        async with trio.open_nursery() as nursery:
            match cause:
                case "passivation":
                    await trio.sleep(10)
                case "own_stop":
                    tea.cast(Counter.stop_self, otp.SHUTDOWN)
                case "stop":
                    nursery.start_soon(otp.stop, TEA, otp.SHUTDOWN)
                case "terminate_child":
                    nursery.start_soon(rooms.terminate_child, "tea")
            await trio.sleep(1)
            for number in range(600):
                tea.cast(Room.post, number)
            assert await tea.call(Counter.increment) == 1
        assert get_messages(log) == ["start", otp.SHUTDOWN, "start", *range(600)]
    assert events.get_drops() == []


async def test_timer_message_that_races_passivation_goes_to_next_instance():
    async with open_rooms(SavingRoom, log := [], passivate_after=10):
        await tea.call(Counter.increment)
        otp.send_after(TEA, "timer to key", 11)
        otp.send_after(tea.pid, "timer to pid", 11)
        await trio.sleep(13)
        assert get_messages(log) == ["start", otp.SHUTDOWN, "start", "timer to key"]


async def test_call_does_not_overtake_cast_while_stop_waits_for_concurrent_handler():
    async with open_rooms(Room, log := []):
        tea.cast(Room.sleep_concurrently, 2)
        tea.cast(Counter.stop_self)
        tea.cast(Room.post, "cast")
        await tea.call(Room.post, "call")
    assert get_messages(log) == ["start", "start", "cast", "call"]


@pytest.mark.parametrize("seed", range(40))
def test_random_races_with_stops_lose_and_reorder_nothing(seed):
    rng = random.Random(seed)
    sent, handled, live_keys, overlaps = [], [], set(), []

    async def pause():
        if rng.random() < 0.5:
            await trio.sleep(rng.choice([0.25, 0.5, 1]))
        for _ in range(rng.randrange(3)):
            await trio.lowlevel.checkpoint()

    class Account(otp.GenServer, mailbox_size=rng.choice([1, 3, 1000])):
        def __init__(self, key):
            self.key = key

        @otp.handler
        def record(self, sender, number):
            handled.append((self.key, sender, number))
            return rng.choice([None, None, otp.Stop(), otp.HIBERNATE])

    class PersistentAccount(Account):
        async def init(self):
            overlaps.extend(live_keys & {self.key})
            live_keys.add(self.key)
            await pause()

        async def terminate(self, reason):
            await pause()
            live_keys.remove(self.key)

    async def send_messages(sender):
        for number in range(40):
            ref = Account.ref(otp.Keyed("accounts", key := rng.randrange(2)))
            sent.append((key, sender, number))
            if rng.random() < 0.5:
                await ref.call(Account.record, sender, number, timeout=math.inf)
            else:
                await ref.cast_wait(Account.record, sender, number)
            await pause()

    async def run_senders():
        spec = otp.keyed_supervisor(
            rng.choice([Account, PersistentAccount]),
            name="accounts",
            passivate_after=rng.choice([0, 0.25, 0.5]),
            hibernate_after=rng.choice([0, 0.25, math.inf]),
        )
        async with otp.open_supervisor([spec]):
            async with trio.open_nursery() as nursery:
                for sender in range(3):
                    nursery.start_soon(send_messages, sender)
            await trio.sleep(999)
            assert otp.DynamicSupervisor.ref("accounts").which_children() == []

    run_seeded(run_senders, seed)
    assert sorted(handled, key=lambda message: message[:2]) == sorted(sent)
    assert overlaps == []


# Crashes


async def test_crashes_of_one_key_do_not_affect_another(events):
    async with open_rooms(Room, [], max_restarts=2):
        await chess.call(Counter.increment)
        for _ in range(9):
            with pytest.raises(otp.ProcessExited):
                await tea.call(Counter.crash)
            assert otp.snapshot().healthy
            await wait_all_tasks_blocked()
        assert await chess.call(Counter.increment) == 2
        assert await tea.call(Counter.increment) == 1
    assert len(events.get_by_type(otp.events.ChildRemoved)) == 3


@pytest.mark.parametrize(
    ("restart", "keep_mailbox"), list(itertools.product(["permanent", "temporary"], [False, True]))
)
async def test_crash_drops_queued_messages_unless_keep_mailbox(restart, keep_mailbox, events):
    target = otp.child(Room, log := [], restart=restart)
    spec = otp.keyed_supervisor(target, name="rooms", keep_mailbox=keep_mailbox)
    async with otp.open_supervisor([spec]):
        tea.cast(Counter.crash)
        tea.cast(Room.post, "queued")
        await wait_all_tasks_blocked()
        assert (tea.pid is not None) == (keep_mailbox or restart == "permanent")
    assert (("tea", "queued") in log) == keep_mailbox
    assert events.get_drops() == ([] if keep_mailbox else [("exited", 1)])


# The keyed supervisor's own restart, shutdown and upgrade


async def test_messages_wait_for_restart_of_keyed_supervisor():
    children = [make_recording_spec([], "database", 1), make_rooms_spec(Room, log := [])]
    async with otp.open_supervisor(children, strategy="rest_for_one"):
        otp.send_exit("database", otp.KILL)
        await wait_all_tasks_blocked()
        tea.cast(Room.post, 1)
        await tea.cast_wait(Room.post, 2)
        await tea.call(Room.post, 3)
    assert get_messages(log) == ["start", 1, 2, 3]


async def test_only_waiting_messages_survive_backoff_of_keyed_supervisor(events):
    async with open_rooms(Room, log := [], backoff=otp.Backoff(1, jitter=0)):
        otp.send_exit("rooms", otp.KILL)
        await wait_all_tasks_blocked()
        tea.cast(Room.post, "dropped")
        with pytest.raises(otp.NoProcess):
            await tea.call(Room.post, "failed")
        await tea.cast_wait(Room.post, 1)
        await tea.call(Room.post, 2, wait_for_restart=True)
    assert (get_messages(log), events.get_drops()) == (["start", 1, 2], [("backoff", 1)])


async def test_call_from_init_that_delays_keyed_supervisor_raises_deadlock():
    results = []

    class Client(Counter):
        async def init(self):
            results.append(await capture_result(tea.call(Counter.increment, timeout=math.inf)))

    children = [otp.child(Client, name="client"), make_rooms_spec(Room, [])]
    async with otp.open_supervisor(children, strategy="rest_for_one"):
        otp.send_exit("client", otp.KILL)
        await trio.sleep(1)
    assert [type(result) for result in results] == [otp.NoProcess, otp.Deadlock]


async def test_shutdown_handles_message_whose_server_is_still_in_init():
    class SlowRoom(Room):
        async def init(self):
            await trio.sleep(1)

    async with open_rooms(SlowRoom, log := []):
        tea.cast(Room.post, "accepted")
    assert get_messages(log) == ["start", "accepted"]


async def test_shutdown_handles_message_that_raced_passivation(events):
    async with open_rooms(SavingRoom, log := [], passivate_after=10):
        await tea.call(Counter.increment)
        await trio.sleep(11)
        tea.cast(Room.post, "accepted")
    assert get_messages(log) == ["start", otp.SHUTDOWN, "start", "accepted", otp.SHUTDOWN]
    assert events.get_drops() == []


async def test_shutdown_starts_no_new_key():
    class ForwardingRoom(Room):
        async def terminate(self, reason):
            self.post(type(await capture_result(chess.call(Counter.increment))))

    async with open_rooms(ForwardingRoom, log := []):
        await tea.call(Counter.increment)
    assert log == [("tea", "start"), ("tea", otp.NoProcess)]


ROOM_SOURCE = """
import trio_otp as otp

class Room(otp.GenServer, hibernate_after=0):
    def __init__(self, key):
        pass

    def handle_call(self, request, caller):
        return otp.Reply({version})
"""


async def test_upgrade_applies_to_running_and_later_keys_and_keeps_passivation(import_source):
    old_class = import_source(ROOM_SOURCE.format(version=1)).Room
    spec = otp.keyed_supervisor(old_class, name="rooms", passivate_after=10)
    async with otp.open_supervisor([spec]) as supervisor:
        assert await otp.call(tea, None) == 1
        await wait_all_tasks_blocked()
        assert await otp.sys.upgrade(supervisor, import_source(ROOM_SOURCE.format(version=2))) == 1
        assert [await otp.call(ref, None) for ref in (tea, chess)] == [2, 2]
        await trio.sleep(11)
        assert rooms.which_children() == []
