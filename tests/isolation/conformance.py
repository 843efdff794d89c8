"""Plays a conformance scenario with each server that the parent starts in its own OS process.

Every OS process runs on a `MockClock`. The parent moves them together, and only when all are idle
with no message in flight. So a result does not depend on how long anything takes.

A server reports to the parent's runner through events, which keep their order with its exit.
"""

import contextlib
import logging
import sys
from dataclasses import dataclass
from functools import partial
from math import inf

import trio
import trio.testing

import trio_otp as otp
from tests.conformance import scripted
from tests.conformance.player import NO_TIMEOUT, ScenarioRunner
from trio_otp._process.runtime import current_runtime
from trio_otp.isolation import _child, _framing, _launch, _proxy, isolated

_MIN_JUMP_SECONDS = 1e-6  # Rounding must not leave a clock just short of a deadline.


@dataclass(frozen=True)
class Recorded(otp.events.Event):
    fields: tuple
    level = logging.DEBUG


def get_seconds_to_next_deadline():
    return trio.lowlevel.current_statistics().seconds_to_next_deadline


def add_amount(amount, server):
    server.count += 1
    server.count += amount - 1


class _Runner(ScenarioRunner):
    def make_spec(self, node):
        spec = super().make_spec(node)
        if "kind" in node:
            return spec
        return spec._replace(target=BareServer if node.get("bare") else ScriptedServer)

    async def run_system_action(self, address, action):
        if action[0] != "replace_state":
            return await super().run_system_action(address, action)
        try:
            change = partial(add_amount, action[1])
            return ["ok", (await otp.sys.replace_state(address, change, **NO_TIMEOUT)).count]
        except TypeError:
            return ["error", "callback_failed"]


# In the parent


class _ScenarioProcess(_proxy.IsolatedProcess):
    """A proxy that the runner can find, and whose child can query the runner."""

    __slots__ = ()

    def start_main(self):
        super().start_main()
        runner, instance = scripted.current_runner.get(), self._instance
        runner.proxies.append(self)
        instance.on_runner_query = partial(runner.answer_query, instance)
        dispatch_batch = instance.dispatcher.dispatch_batch

        async def count_and_dispatch(messages):
            runner.received_count += len(messages)
            await dispatch_batch(messages)

        instance.dispatcher.dispatch_batch = count_and_dispatch


class ParentRunner(_Runner):
    def __init__(self, scenario):
        super().__init__(scenario)
        self.clock = trio.testing.MockClock()
        self.proxies = []
        self.received_count = 0

    def make_spec(self, node):
        spec = super().make_spec(node)
        return spec if "kind" in node else isolated(spec)._replace(process_class=_ScenarioProcess)

    def on_event(self, event):
        match event:
            case Recorded(pid, _, ("caller", tag, caller)):
                self.callers[tag] = caller
            case Recorded(pid, _, fields):
                self.record_event(pid, *fields)
            case _:
                super().on_event(event)

    def answer_query(self, instance, packed_registration):
        codec = instance.connection.codec
        if registration := codec.unpack(packed_registration):
            answer = self.register_process(*registration)
        else:
            answer = self.newest_pids, self.callers
        instance.os_process.answer_query(_framing.make_frame(codec.dump(answer)))

    async def wait_for_step(self, seconds):
        end_time = self.clock.current_time() + seconds
        while True:
            delay = await self._wait_until_idle()
            remaining_seconds = end_time - self.clock.current_time()
            if remaining_seconds <= 0:
                return
            jump_seconds = max(0, min(delay, remaining_seconds)) + _MIN_JUMP_SECONDS
            for instance in self._get_instances():
                instance.connection.send_control("jump_clock", jump_seconds)
            self.clock.jump(jump_seconds)

    async def _wait_until_idle(self):
        """Return the seconds until the earliest deadline in any OS process."""
        while True:
            await trio.testing.wait_all_tasks_blocked()
            earlier_count = self.received_count
            delays = await self._wait_for_children()
            # Nothing but the replies has arrived, so nothing has been sent in response either.
            if None not in delays and self.received_count - earlier_count == len(delays):
                return min([get_seconds_to_next_deadline(), *delays])

    def _get_instances(self):
        return [proxy._instance for proxy in self.proxies if proxy._instance is not None]

    async def _wait_for_children(self):
        """Return the seconds until each one's next deadline, or `None` if it has exited."""
        results = []

        async def call_child(instance):
            result = None
            with contextlib.suppress(otp.ProcessExited, otp.NoProcess):
                result = await instance.call_control("wait_until_idle", timeout=inf)
            results.append(result)

        async with trio.open_nursery() as nursery:
            for instance in self._get_instances():
                nursery.start_soon(call_child, instance)
        return results


# In a child


def _jump_clock(host, seconds):
    trio.lowlevel.current_clock().jump(seconds)


def _wait_until_idle(host, caller):
    async def reply_when_idle():
        await trio.testing.wait_all_tasks_blocked()
        caller.reply(get_seconds_to_next_deadline())

    host._nursery.start_soon(reply_when_idle)


if isinstance(sys.modules["__main__"], _launch.LazyMainModule):  # This is an isolated child.
    trio.run = partial(trio.run, clock=trio.testing.MockClock())
    _child._Host.jump_clock = _jump_clock
    _child._Host.wait_until_idle = _wait_until_idle


class _ChildRunner(_Runner):
    def query_parent(self, registration=None):
        """It blocks, because a checkpoint would change when a signal takes effect."""
        names = current_runtime().names
        connection = names._connection
        connection.send_control("on_runner_query", connection.codec.pack(registration))
        return connection.codec.unpack(_framing.receive_frame(names._replies))

    def register_process(self, pid, node):
        return self.query_parent((pid, node))

    def record_event(self, pid, *fields):
        current_runtime().reporter.publish(Recorded(pid, pid.path, fields))

    def make_start_result(self, ref, label, result_if_ignored):
        return result_if_ignored if ref.pid is None else ["ok", ref.pid]

    async def run_action(self, action):
        self.newest_pids, callers = self.query_parent()
        self.callers = callers | self.callers
        return await super().run_action(action)


class _InChild:
    def __init__(self, node):
        scripted.current_runner.set(_ChildRunner({}))
        super().__init__(node)


class BareServer(_InChild, scripted.BareServer):
    pass


class ScriptedServer(_InChild, scripted.ScriptedServer):
    async def handle_call(self, script, caller):
        self.record_event("caller", script.get("tag"), caller)
        return await super().handle_call(script, caller)
