"""With `keep_mailbox=True`, the messages that had not begun go to the next instance."""

import math

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import BackgroundCall, Counter, capture_result, wait_forever


class Parser(Counter, keep_mailbox=True, name="parser"):
    """Appends each message to the list `value`, and crashes on `"poison"`."""

    @otp.handler
    def parse(self, line):
        self.value.append(line)
        if line == "poison":
            raise ValueError(line)
        return otp.self_pid()

    def handle_info(self, message):
        self.parse(message)


parser = Parser.ref("parser")


@pytest.mark.parametrize("open_block", [otp.open_supervisor, otp.open_dynamic_supervisor])
@pytest.mark.parametrize("message_count", [1, 1000])
async def test_crash_keeps_order_and_does_not_replay(open_block, message_count, events):
    lines = ["poison", *range(message_count)] * 3
    async with open_block([(Parser, log := [])]):
        for line in lines:
            parser.cast(Parser.parse, line)
        await parser.call(Parser.parse, "last")
    assert (log, events.get_drops()) == ([*lines, "last"], [])


async def test_running_call_fails_and_queued_call_is_answered_by_next_instance():
    async with otp.open_supervisor([(Parser, [])]), trio.open_nursery() as nursery:
        old_pid = parser.pid
        parser.cast(Counter.sleep, 1)
        crashing = BackgroundCall(nursery, parser.call, Parser.parse, "poison")
        await wait_all_tasks_blocked()
        assert await parser.call(Parser.parse, "queued") not in (old_pid, None)
    assert crashing.result.begun


async def test_kill_drops_only_running_message_and_later_messages_come_last(events):
    async with otp.open_supervisor([(Parser, log := [])]):
        parser.cast(Counter.sleep, 9)
        await wait_all_tasks_blocked()
        parser.cast(Parser.parse, "before")
        otp.send_exit(parser, otp.KILL)
        parser.cast(Parser.parse, "after")
        await parser.call(Counter.get_value)
    assert (log, events.get_drops()) == (["before", "after"], [("exited", 1)])


async def test_messages_wait_through_backoff_and_failed_starts():
    class SlowParser(Parser):
        def init(self):
            if 0 < trio.current_time() < 2:
                raise ConnectionError

    spec = otp.child(SlowParser, log := [], backoff=otp.Backoff(1, jitter=0))
    async with otp.open_supervisor([spec]):
        for line in ("poison", *range(600)):
            parser.cast(Parser.parse, line)
        await parser.call(Parser.parse, "last")
        assert trio.current_time() == 3
    assert log == ["poison", *range(600), "last"]


async def test_blocked_senders_keep_their_order():
    async with otp.open_supervisor([otp.child(Parser, log := [], mailbox_size=2)]):
        parser.cast(Counter.sleep, 1)
        await wait_all_tasks_blocked()
        async with trio.open_nursery() as nursery:
            for index, line in enumerate(["poison", *range(6)]):
                nursery.start_soon(
                    parser.call if index % 2 else parser.cast_wait, Parser.parse, line
                )
                await wait_all_tasks_blocked()
    assert log == ["poison", *range(6)]


@pytest.mark.parametrize(("restart", "max_restarts"), [("temporary", 3), ("permanent", 0)])
async def test_messages_are_reported_when_no_restart_follows(restart, max_restarts, events):
    async with otp.open_dynamic_supervisor(max_restarts=max_restarts) as supervisor:
        await supervisor.start_child(otp.child(Parser, log := [], restart=restart))
        for line in ("poison", 1, 2):
            parser.cast(Parser.parse, line)
        result = await capture_result(parser.call(Parser.parse, 3))
    assert isinstance(result, otp.NoProcess) or not result.begun
    assert (log, sum(count for _, count in events.get_drops())) == (["poison"], 2)


async def test_group_restart_keeps_mailbox_of_sibling():
    children = [otp.child(Counter, name="first"), otp.child(Parser, log := [], graceful=False)]
    async with otp.open_supervisor(children, strategy="one_for_all"):
        parser.cast(Counter.sleep, 9)
        parser.cast(Parser.parse, "queued")
        await wait_all_tasks_blocked()
        otp.send_exit("first", otp.KILL)
        await wait_all_tasks_blocked()
        assert log == ["queued"]


async def test_only_notifications_independent_of_instance_are_kept():
    async def monitor_and_link(other):
        otp.monitor(other)
        otp.link(other)

    async with otp.open_supervisor([otp.child(Parser, log := [], trap_exit=True)]):
        await parser.call(Counter.run_function, monitor_and_link, other := otp.spawn(wait_forever))
        parser.cast(Counter.sleep, 2)
        parser.cast(Parser.parse, "poison")
        otp.send_exit(other, otp.KILL)
        otp.send_after(parser.pid, "timer to pid", 1)
        otp.send_after("parser", "timer to name", 1)
        await trio.sleep(3)
    assert log == ["poison", "timer to name"]


async def test_kept_call_that_blocks_supervisor_raises_deadlock():
    class Client(Counter):
        async def init(self):
            parser.cast(Counter.sleep, 1)
            parser.cast(Parser.parse, "poison")
            # The parser's restart waits for the supervisor, which waits for this `init`.
            self.value = await capture_result(parser.call(Parser.parse, 1, timeout=math.inf))

    async with otp.open_supervisor([(Parser, log := []), otp.child(Client, name="client")]):
        assert isinstance(await Client.ref("client").call(Counter.get_value), otp.Deadlock)
    assert log == ["poison"]
