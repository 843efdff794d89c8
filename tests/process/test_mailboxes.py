import gc
import math

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import BackgroundCall, Counter, wait_forever


class Sink(Counter):
    def __init__(self, received, seconds=1):
        super().__init__()
        self.received, self.seconds = received, seconds

    async def handle_cast(self, message):
        await trio.sleep(self.seconds)
        self.received.append(message)

    handle_info = handle_cast


async def test_full_mailbox_rejects_sync_sends_and_blocks_async_sends():
    received = []
    async with otp.open_server(Sink, received, mailbox_size=2) as sink:
        otp.cast(sink, 0)
        await wait_all_tasks_blocked()
        otp.cast(sink, 1)
        otp.send(sink, 2)
        for send_function in (otp.cast, otp.send):
            with pytest.raises(otp.MailboxFull, match=r"Sink.*2"):
                send_function(sink, "refused")
        with trio.move_on_after(0.3):
            await otp.cast_wait(sink, "cancelled")
        with pytest.raises(otp.CallTimeout):
            await sink.call(Counter.increment, timeout=0.3)
        await otp.send_wait(sink, 3)
        assert trio.current_time() == 1
        assert await sink.call(Counter.get_value) == 0
    assert received == [0, 1, 2, 3]


async def test_cast_wait_with_fast_producers_loses_nothing_and_respects_bound():
    received, sent = [], []

    async def produce(label):
        for number in range(300):
            await otp.cast_wait(sink, (label, number))
            sent.append(None)
            assert len(sent) - len(received) <= 11

    async with otp.open_server(Sink, received, mailbox_size=10) as sink:
        async with trio.open_nursery() as nursery:
            for label in "abc":
                nursery.start_soon(produce, label)
        await sink.call(Counter.get_value, timeout=math.inf)
    for label in "abc":
        assert [number for producer, number in received if producer == label] == list(range(300))


async def test_full_mailbox_accepts_exits_downs_timers_and_system_messages():
    async with otp.open_mailbox(mailbox_size=1, trap_exit=True) as own_pid:
        otp.send(own_pid, "fills it")
        pid = otp.spawn_link(trio.sleep, 1)
        monitor = otp.monitor(pid)
        otp.send_after(own_pid, "timer", 2)
        await trio.sleep(3)
        assert [await otp.receive() for _ in range(4)] == [
            "fills it",
            otp.Down(monitor, pid, otp.NORMAL),
            otp.Exited(pid, otp.NORMAL),
            "timer",
        ]
        server = await otp.start(Counter, mailbox_size=1)
        await otp.sys.suspend(server)
        server.cast(Counter.increment)
        await otp.sys.resume(server)
        assert await server.call(Counter.get_value) == 1


async def test_drop_oldest_keeps_notifications(events):
    async with otp.open_mailbox(mailbox_size=3, on_full="drop_oldest") as own_pid:
        otp.send_after(own_pid, "timer", 0)
        await trio.sleep(1)
        for number in range(5):
            await otp.send_wait(own_pid, number)
        assert [await otp.receive() for _ in range(3)] == ["timer", 3, 4]
        for _ in range(3):
            otp.send_after(own_pid, "timer", 0)
        await trio.sleep(1)
        otp.send(own_pid, "rejected")
        drops = events.get_by_type(otp.events.MessagesDropped)
    assert [(drop.cause, drop.total) for drop in drops] == [
        ("mailbox_full", n) for n in (1, 2, 3, 4)
    ]


async def test_drop_oldest_fails_dropped_call():
    async with (
        otp.open_server(Counter, mailbox_size=1, on_full="drop_oldest") as ref,
        trio.open_nursery() as nursery,
    ):
        await otp.sys.suspend(ref)
        call = BackgroundCall(nursery, ref.call, Counter.get_value)
        await wait_all_tasks_blocked()
        ref.cast(Counter.increment)
    assert isinstance(call.result, otp.MailboxFull)


async def test_on_full_kill_kills_receiver_not_sender(events, caplog):
    async with otp.open_mailbox():
        slow_receiver = otp.spawn(wait_forever, mailbox_size=2, on_full="kill")
        for number in range(3):
            otp.send(slow_receiver, number)
        assert isinstance(await slow_receiver.wait(), otp.MailboxFull)
    assert sum(count for _, count in events.get_drops()) == 3
    assert {record.levelname for record in caplog.records} == {"WARNING"}


async def test_blocked_cast_wait_moves_to_restarted_process_or_raises():
    received = []
    async with otp.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        sink = await supervisor.start_child(otp.child(Sink, received, mailbox_size=1))
        await otp.sys.suspend(sink)
        otp.cast(sink, "dropped at exit")
        by_ref = BackgroundCall(nursery, otp.cast_wait, sink, "transferred")
        by_pid = BackgroundCall(nursery, otp.cast_wait, sink.pid, "not transferred")
        call = BackgroundCall(nursery, sink.call, Counter.get_value)
        await wait_all_tasks_blocked()
        otp.send_exit(sink, otp.KILL)
        await trio.sleep(2)
    assert (received, by_ref.result, type(by_pid.result)) == (["transferred"], None, otp.NoProcess)
    assert call.result.begun is False


async def test_backlog_growth_is_reported_once_per_factor_of_ten(events):
    async with otp.open_server(Counter) as ref:
        for total in (100_001, 9_000, 10_001):
            for _ in range(total):
                ref.cast(Counter.increment)
            await ref.call(Counter.get_value)
    assert [event.depth for event in events.get_by_type(otp.events.BacklogGrew)] == [
        10_000,
        100_000,
        10_000,
    ]


async def test_hibernate_preserves_queued_messages_and_monitors():
    class HibernatingServer(Counter):
        @otp.handler
        def hibernate(self):
            return otp.HIBERNATE

    async with otp.open_mailbox():
        ref = await otp.start(HibernatingServer)
        otp.monitor(ref)
        for _ in range(2):
            for method in (
                Counter.increment,
                HibernatingServer.hibernate,
                Counter.increment,
                HibernatingServer.hibernate,
            ):
                ref.cast(method)
            await wait_all_tasks_blocked()
        assert await ref.call(Counter.get_value) == 4
        await otp.stop(ref)
        assert (await otp.receive(otp.Down)).reason is otp.NORMAL


async def test_hibernate_releases_memory_channel():
    class HibernatingServer(Counter):
        def handle_info(self, message):
            return message

    def count_channels():
        return sum(type(found) is trio.MemoryReceiveChannel for found in gc.get_objects())

    async with otp.open_server(HibernatingServer) as ref:
        gc.collect()
        before = count_channels()
        for last_action, expected_count in ((None, 1), (otp.HIBERNATE, 0)):
            for step in (*[None] * 300, last_action):  # More than one batch.
                otp.send(ref, step)
            await wait_all_tasks_blocked()
            assert count_channels() - before == expected_count


class Recorder(Counter):
    def __init__(self, received):
        self.received = received

    @otp.handler
    def record(self, *values):
        self.received.append(values)
        return values


@pytest.mark.parametrize("lengths", [[0], [1], [3], [2, 0, 1], [1] * 300 + [1000]], ids=len)
async def test_long_backlog_preserves_order_arguments_and_callers(lengths):
    received, sent, calls = [], [], {}
    async with otp.open_server(Recorder, received) as ref, trio.open_nursery() as nursery:

        async def call(values):
            calls[values] = await ref.call(Recorder.record, *values)

        ref.cast(Counter.sleep, 1)
        for number in range(2000):
            sent.append(tuple(range(number, number + lengths[number % len(lengths)])))
            if number % 500 == 7:
                nursery.start_soon(call, sent[-1])
                await wait_all_tasks_blocked()
            else:
                ref.cast(Recorder.record, *sent[-1])
        await ref.call(Recorder.record, "last")
    assert received == [*sent, ("last",)]
    assert calls == {values: values for values in sent[7::500]}


async def test_long_backlog_adds_few_gc_tracked_objects():
    async with otp.open_server(Counter) as ref:
        gc.collect()
        gc.disable()  # It stops tracking a tuple of numbers once it has visited it.
        try:
            before = len(gc.get_objects())
            for _ in range(50_000):
                ref.cast(Counter.increment, 1)
            assert len(gc.get_objects()) - before < 5_000
        finally:
            gc.enable()
        assert await ref.call(Counter.get_value) == 50_000


async def test_long_backlog_of_cast_wait_survives_backoff():
    attempts = []

    class FlakyServer(Counter):
        async def init(self):
            attempts.append(None)
            if len(attempts) == 2:
                await trio.sleep(1)
                raise OSError

    async with otp.open_supervisor() as supervisor:
        ref = await supervisor.start_child(otp.child(FlakyServer, backoff=otp.Backoff(1, jitter=0)))
        otp.send_exit(ref, otp.KILL)
        for _ in range(1000):
            await ref.cast_wait(Counter.increment)
        assert await ref.call(Counter.get_value, timeout=60, wait_for_restart=True) == 1000
    assert len(attempts) == 3
