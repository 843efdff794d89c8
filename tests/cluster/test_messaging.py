"""Every way to address a process, across two operating-system processes."""

import collections
import dataclasses
import datetime
import decimal
import math
import uuid

import pytest
import trio

import trio_otp as otp
from tests.helpers.waiting import wait_until
from trio_otp import cluster

from .harness import (
    get_details,
    join_with_peer,
)
from .servers import Color, Note, Order, OutOfStock, Pair, Worker

REMOTE_WORKER = otp.Remote("worker", "b")
worker = Worker.ref(REMOTE_WORKER)


async def start_remote_worker(**options):
    return await worker.call(Worker.start, options)


async def test_call_cast_and_send_preserve_order(shared_broker):
    async with join_with_peer(shared_broker):
        assert (cluster.this_node(), cluster.nodes()) == ("a", ["b"])
        assert await otp.call(REMOTE_WORKER, "hello") == ("b", "hello")
        ref = await start_remote_worker()
        for number in range(20_000):
            (otp.cast if number % 2 else otp.send)(ref, number)
        await otp.cast_wait(ref, "last")
        assert await ref.call(Worker.pop_received) == [*range(20_000), "last"]


async def test_values_round_trip_with_same_types(shared_broker):
    values = [
        *(None, True, -(2**63), 2**64, -(10**40), 1.5, math.inf, "é", b"\0", bytearray(b"x"), 1j),
        *((), (1, [2, (3,)]), {1, 2}, frozenset({(1, 2)}), {(1, 2): {"a": None}}, ["t", 1]),
        *(datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2020, 1, 2)),
        *(datetime.time(1, 2), datetime.timedelta(1, 2, 3), decimal.Decimal("1.10"), uuid.uuid4()),
        *(
            collections.deque([1], 5),
            otp.NORMAL,
            otp.Shutdown((1,)),
            REMOTE_WORKER,
            otp.Global((1, "a")),
        ),
        *(
            Order(Color.RED, [Pair(1, {2})]),
            Note("hello"),
            b"x" * 5_000_000,
            [[[1] * 300] * 3] * 2,
        ),
    ]
    async with join_with_peer(shared_broker):
        for value in values:
            copy = await worker.call(Worker.echo, value)
            assert (copy, type(copy)) == (value, type(value))


async def test_unserializable_value_raises_in_sender(shared_broker):
    @dataclasses.dataclass
    class UnregisteredType:
        pass

    cycle, oversized_payload = [], ["x"]
    cycle.append(cycle)
    for _ in range(50):
        oversized_payload = [oversized_payload, oversized_payload]
    async with join_with_peer(shared_broker):
        for value, error, pattern in [
            (print, TypeError, "is not serializable"),
            (
                [UnregisteredType()],
                TypeError,
                "UnregisteredType is not serializable.*register_type",
            ),
            (Worker.ref(otp.Via(otp.Registry(), 1)), TypeError, "send its pid"),
            (cycle, ValueError, "contains itself"),
            (b"x" * 9_000_000, ValueError, "8 MiB"),
            (["x" * 1_000_000] * 100_000, ValueError, "8 MiB"),
            (oversized_payload, ValueError, "8 MiB"),
            ("\ud800", ValueError, "surrogate"),
        ]:
            with pytest.raises(error, match=pattern):
                otp.cast(REMOTE_WORKER, value)
            with pytest.raises(error, match=pattern):
                await otp.call(REMOTE_WORKER, value)
        with pytest.raises(TypeError, match="lock is not serializable"):
            await worker.call(Worker.get_lock)
        assert await worker.call(Worker.echo, 1) == 1


async def test_class_unknown_to_receiver_fails_call(shared_broker):
    @cluster.register_type
    @dataclasses.dataclass
    class OnlyHere:
        pass

    async with join_with_peer(shared_broker):
        with pytest.raises(TypeError, match="OnlyHere is not registered on the receiving node"):
            await worker.call(Worker.echo, OnlyHere())
    with pytest.raises(TypeError, match="takes a dataclass"):
        cluster.register_type(object)


async def test_arguments_that_do_not_fit_handler_leave_server_running(shared_broker):
    async with join_with_peer(shared_broker):
        ref = await start_remote_worker()
        for args in ((), (1, 2, 3)):
            with pytest.raises(
                TypeError, match=rf"Worker.add\(self, left, right=1\).*{len(args)} a"
            ):
                await ref.call(Worker.add, *args)
            ref.cast(Worker.add, *args)
        assert (await ref.call(Worker.add, 1), await ref.call(Worker.add, 1, 2)) == (2, 3)


async def test_exceptions_are_serialized(shared_broker):
    async with join_with_peer(shared_broker):
        with pytest.raises(OutOfStock, match="no tea") as raised:
            await worker.call(Worker.raise_error, "stock")
        assert raised.value.count == 3
        with pytest.raises(FileNotFoundError) as raised:
            await worker.call(Worker.raise_error, "file")
        assert raised.value.filename == "/no/such/file"
        with pytest.raises(KeyError, match="gone"):
            await worker.call(Worker.raise_error, "subclass")
        ref = await start_remote_worker()
        pid = ref.pid
        with pytest.raises(otp.ProcessExited, match="UnregisteredError: on purpose") as raised:
            await ref.call(Worker.crash)
        exited = raised.value
        assert (exited.pid, exited.begun, exited.reason.type_name) == (
            pid,
            True,
            "UnregisteredError",
        )


async def test_absent_servers_and_nodes(shared_broker):
    absent = otp.Remote("worker", "absent")
    async with join_with_peer(shared_broker) as events:
        with pytest.raises(otp.NoProcess, match="nobody"):
            await otp.call(otp.Remote("nobody", "b"), 1)
        with pytest.raises(otp.ProcessExited, match="worker@absent") as raised:
            await otp.call(absent, 1)
        assert (raised.value.reason, raised.value.begun) == (otp.NOCONNECTION, False)
        with pytest.raises(otp.NoProcess):
            await otp.cast_wait(absent, 1)
        otp.cast(absent, 1)
        assert events[-1].cause == "no_process"
        assert otp.whereis(absent) is None
        assert await cluster.resolve(otp.Remote("nobody", "b")) is None
        for address, reason in [(absent, otp.NOCONNECTION), (otp.Remote("x", "b"), otp.NOPROC)]:
            otp.monitor(address)
            assert (await otp.receive(otp.Down)).reason is reason


async def test_pids_preserve_identity(shared_broker):
    async with join_with_peer(shared_broker):
        me = otp.self_pid()
        assert await worker.call(Worker.echo, me) is me
        assert await worker.call(Worker.get_caller_pid) is me
        pid = await cluster.resolve(REMOTE_WORKER)
        assert await worker.call(Worker.echo, pid) is pid
        assert (pid.path, pid.alive, otp.whereis(pid)) == ("top/worker@b", True, pid)
        assert await otp.call(otp.whereis(REMOTE_WORKER), 1) == ("b", 1)
        dead = otp.spawn(trio.sleep, 0)
        await dead.wait()
        assert await worker.call(Worker.echo, dead) is dead


async def test_refs_are_serialized_and_follow_restarts(shared_broker):
    async with (
        join_with_peer(shared_broker),
        otp.open_supervisor([otp.child(Worker, name="w")]) as sup,
    ):
        for local in (Worker.ref("w"), await otp.start(Worker), await sup.start_child(Worker)):
            assert await worker.call(Worker.relay, local, 7) == 7
            assert await worker.call(Worker.echo, local) == local
        remote = await worker.call(Worker.start_child)
        first = await cluster.resolve(remote)
        with pytest.raises(otp.ProcessExited):
            await remote.call(Worker.crash)
        assert await remote.call(Worker.echo, 1) == 1
        assert await cluster.resolve(remote) not in (first, None)


async def test_callers_are_forwarded_in_both_directions(shared_broker):
    async def send_reply():
        otp.reply(await otp.receive(otp.Caller), "from a")

    class Forwarder(otp.GenServer):
        def handle_call(self, request, caller):
            otp.send(request, caller)
            return otp.NoReply()

    async with join_with_peer(shared_broker):
        assert await worker.call(Worker.forward_caller, otp.spawn(send_reply)) == "from a"
        forwarder, remote = await otp.start(Forwarder), await start_remote_worker()
        async with trio.open_nursery() as nursery:

            @nursery.start_soon
            async def call_forwarder():
                assert await otp.call(forwarder, remote) == "came back"

            while not (received := await remote.call(Worker.pop_received)):
                pass
            received[0].reply("came back")


async def test_unserializable_reply_fails_forwarded_caller(shared_broker):
    async def send_reply():
        otp.reply(await otp.receive(otp.Caller), object())

    async with join_with_peer(shared_broker):
        replier = otp.spawn(send_reply)
        with pytest.raises(TypeError, match="object is not serializable"):
            await worker.call(Worker.forward_caller, replier)
        assert await replier.wait() is otp.NORMAL


async def test_unserializable_reason_still_ends_process(shared_broker):
    reason = otp.Shutdown(object())
    async with join_with_peer(shared_broker):
        signalled, stopped = await start_remote_worker(), await start_remote_worker()
        monitors = {otp.monitor(signalled), otp.monitor(stopped)}
        otp.send_exit(signalled, reason)
        await otp.stop(stopped, reason)
        downs = [await otp.receive(otp.Down) for _ in monitors]
        assert {down.reason for down in downs} == {otp.Shutdown(repr(reason.detail))}


async def test_timed_out_caller_is_not_waiting(shared_broker):
    async with join_with_peer(shared_broker):
        ref = await start_remote_worker()
        with pytest.raises(otp.CallTimeout):
            await ref.call(Worker.defer, timeout=0)
        assert await ref.call(Worker.get_waiting_flags) == [False]


@pytest.mark.parametrize("reason", [otp.NORMAL, ValueError("why"), ("any", 1)])
async def test_stop(shared_broker, reason):
    async with join_with_peer(shared_broker):
        ref = await start_remote_worker()
        pid = ref.pid
        otp.monitor(ref)
        await otp.stop(ref, reason)
        down = await otp.receive(otp.Down)
        assert (down.pid, repr(down.reason), pid.alive) == (pid, repr(reason), False)


async def test_down_and_exit_follow_last_message(shared_broker):
    async with join_with_peer(shared_broker):
        ref = await start_remote_worker()
        pid, monitor = ref.pid, otp.monitor(ref)
        otp.demonitor(otp.monitor(ref))
        otp.link(ref)
        ref.cast(Worker.send_numbers, otp.self_pid(), 5000, True)
        assert await pid.wait() == otp.Shutdown("done")
        reason = otp.Shutdown("done")
        expected = [*range(5000), otp.Down(monitor, pid, reason), otp.Exited(pid, reason)]
        assert [await otp.receive() for _ in expected] == expected


async def test_oversized_exit_reason_is_delivered(shared_broker):
    async with join_with_peer(shared_broker):
        for reason in (otp.Shutdown("x" * 1_000_000), KeyError("x" * 1_000_000)):
            ref = await start_remote_worker()
            otp.link(ref)
            ref.cast(Worker.exit, reason)
            assert type((await otp.receive(otp.Exited)).reason) is type(reason)


async def test_link_and_unlink_by_name(shared_broker):
    async with join_with_peer(shared_broker):
        address = otp.Remote("linked", "b")
        otp.link(address)
        assert (await otp.receive(otp.Exited)).reason is otp.NOPROC
        pid = (await start_remote_worker(name="linked")).pid
        otp.link(address)
        Worker.ref(address).cast(Worker.exit, "a lock")
        exited = await otp.receive(otp.Exited)
        assert exited.pid is pid
        assert "lock" in exited.reason
        for confirmed in (False, True):
            await start_remote_worker(name="linked")
            otp.link(address)
            if confirmed:
                await otp.call(address, 1)
            otp.unlink(address)
            await otp.stop(address, "bang")
            await otp.call(REMOTE_WORKER, 1)
            with pytest.raises(trio.TooSlowError):
                await otp.receive(timeout=0)


async def test_local_exit_and_signals_reach_remote_process(shared_broker):
    async with join_with_peer(shared_broker):
        ref, local = await start_remote_worker(), otp.spawn(trio.sleep_forever)
        await ref.call(Worker.link_to, local)
        otp.monitor(ref)
        otp.send_exit(local, "bang")
        assert (await otp.receive(otp.Down)).reason == "bang"
        ref = await start_remote_worker(trap_exit=True)
        otp.send_exit(ref, "hello")
        assert await ref.call(Worker.pop_received) == [otp.Exited(otp.self_pid(), "hello")]
        otp.monitor(ref)
        otp.send_exit(ref, otp.KILL)
        assert (await otp.receive(otp.Down)).reason is otp.KILLED


async def test_timers(shared_broker):
    async with join_with_peer(shared_broker):
        ref, received = await start_remote_worker(), []
        otp.send_after(ref.pid, "once", 0)
        otp.send_interval(ref, "tick", 0.001)
        while received.count("tick") < 3:
            received += await ref.call(Worker.pop_received)
        assert received.count("once") == 1


async def test_sys(shared_broker):
    async with join_with_peer(shared_broker):
        ref = await start_remote_worker()
        await otp.sys.statistics(ref)
        await otp.sys.log(ref)
        await otp.sys.suspend(ref)
        otp.cast(ref, 1)
        status = await otp.sys.get_status(ref)
        assert (status.pid, status.status, status.state["received"]) == (ref.pid, "suspended", [])
        await otp.sys.resume(ref)
        state = await otp.sys.get_state(ref)
        assert state.received == [1]
        assert "lock" in state.lock
        assert (await otp.sys.get_statistics(ref)).messages_in == 1
        assert await otp.sys.get_log(ref)
        children = (await otp.sys.get_status(otp.Remote("top", "b"))).state["children"]
        assert [child.id for child in children][:2] == ["worker", "node"]
        for forbidden in (
            otp.sys.replace_state(ref, id),
            otp.sys.change_code(ref),
            otp.sys.log_to_file(ref, None),
        ):
            with pytest.raises(TypeError, match="only on that process"):
                await forbidden
        with pytest.raises(TypeError, match="does not accept 'terminate_child'"):
            await otp.Supervisor.ref(otp.Remote("top", "b")).terminate_child("worker")


async def test_full_mailbox_blocks_senders_without_loss(shared_broker):
    async with join_with_peer(shared_broker):
        ref, sent = await start_remote_worker(mailbox_size=10), 0
        await otp.sys.suspend(ref)
        with pytest.raises(otp.MailboxFull):
            while True:
                otp.cast(ref, sent)
                sent += 1
                await trio.lowlevel.checkpoint()
        assert await otp.call(REMOTE_WORKER, "other processes are not blocked")
        with pytest.raises(otp.CallTimeout):
            await ref.call(Worker.crash, timeout=0)  # It is never sent.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(otp.cast_wait, ref, sent)
            await otp.sys.resume(ref)
        assert await ref.call(Worker.pop_received) == list(range(sent + 1))


async def test_multi_call_and_abcast(shared_broker):
    class DeferringServer(otp.GenServer):
        async def handle_call(self, request, caller):
            if request == "self":
                return otp.Reply(await cluster.multi_call("slow", 1))
            self.caller = caller
            return otp.NoReply()

        def handle_cast(self, request):
            self.caller.reply("late")

    async with join_with_peer(shared_broker) as events:
        assert await cluster.multi_call("worker", 1) == ({"b": ("b", 1)}, ["a"])
        local = await otp.start(Worker, name="worker")
        assert await cluster.multi_call("worker", 1) == ({"a": ("a", 1), "b": ("b", 1)}, [])
        assert await cluster.multi_call("worker", 1, nodes=["c", "b"]) == ({"b": ("b", 1)}, ["c"])
        with pytest.raises(TypeError, match="is not serializable"):
            cluster.abcast("worker", print)
        with pytest.raises(TypeError, match="list of names"):
            cluster.abcast("worker", 1, nodes="b")
        cluster.abcast("worker", "all")
        cluster.abcast("worker", "one", nodes=["b", "c"])
        assert await local.call(Worker.pop_received) == ["all"]
        assert await worker.call(Worker.pop_received) == ["all", "one"]

        await otp.start(DeferringServer, name="slow")
        assert await otp.call("slow", "self") == ({}, ["a", "b"])
        await otp.sys.suspend(await start_remote_worker(name="slow"))
        assert await cluster.multi_call("slow", 1, timeout=0.05) == ({}, ["a", "b"])
        otp.cast("slow", "answer now")
        await wait_until(lambda: getattr(events[-1], "cause", "") == "late_reply")
        assert not get_details(events, "refused")


async def test_global_name_has_one_owner_until_exit(shared_broker):
    name = otp.Global(("shard", 1))
    async with join_with_peer(shared_broker):
        assert otp.whereis(name) is None
        with pytest.raises(otp.NoProcess):
            await otp.call(name, 1)
        pid = (await start_remote_worker(name=name)).pid
        assert otp.whereis(name) is pid
        assert await otp.call(name, 1) == ("b", 1)
        with pytest.raises(otp.AlreadyStarted) as raised:
            await otp.start(Worker, name=name)
        assert raised.value.pid is pid
        with pytest.raises(otp.NoProcess):
            cluster.fencing_token(name)
        otp.link(name)
        await otp.stop(name)
        assert await otp.receive() == otp.Exited(pid, otp.NORMAL)
        await otp.start(Worker, name=name)
        assert await worker.call(Worker.relay, Worker.ref(name), 5) == 5
        with pytest.raises(TypeError, match="must be a str, int, bytes or tuple"):
            otp.whereis(otp.Global(1.0))
        with pytest.raises(ValueError, match="1024 bytes"):
            otp.whereis(otp.Global("x" * 2000))


async def test_global_name_follows_restart_with_higher_token(shared_broker):
    name = otp.Global("restarts")
    ref = Worker.ref(name)
    async with join_with_peer(shared_broker):
        async with otp.open_supervisor([otp.child(Worker, name=name)]):
            token = cluster.fencing_token(name)
            with pytest.raises(otp.ProcessExited):
                await ref.call(Worker.crash)
            assert await worker.call(Worker.relay, ref, 1) == 1
            assert cluster.fencing_token(name) > token
        await otp.stop(await start_remote_worker(name=name))
