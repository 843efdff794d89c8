"""A repeated workload does not grow memory, with the cycle collector disabled.

TRIO_OTP_SOAK sets the number of repetitions of each workload.
"""

import contextlib
import gc
import logging
import os
import sys

import pytest
import trio

import trio_otp as otp
from tests.helpers.actors import Counter, RecordingServer, raise_error, wait_forever

REPEAT_COUNT = int(os.environ.get("TRIO_OTP_SOAK", "3000"))
registry = otp.Registry()


class NoReplyServer(Counter):
    @otp.handler
    def skip_reply(self):
        return otp.NoReply()

    @otp.handler
    def hibernate(self):
        return otp.HIBERNATE

    @otp.handler(raises=KeyError)
    def raise_expected_error(self):
        raise KeyError

    @otp.handler(concurrent=True)
    async def work_concurrently(self):
        pass


class TerminatingServer(Counter):
    @contextlib.asynccontextmanager
    async def lifespan(self):
        self.start_soon(wait_forever)
        yield

    def terminate(self, reason):
        pass


async def make_calls(supervisor, pool, ref):
    await ref.call(Counter.increment)
    await ref.call(NoReplyServer.work_concurrently)
    with contextlib.suppress(KeyError):
        await ref.call(NoReplyServer.raise_expected_error)


async def time_out_calls(supervisor, pool, ref):
    with contextlib.suppress(otp.CallTimeout):
        await ref.call(NoReplyServer.skip_reply, timeout=0)
    otp.send_after(ref, "never", 9999).cancel()


async def restart_servers(supervisor, pool, ref):
    for server in (ref, Counter.ref("terminating")):
        with contextlib.suppress(otp.ProcessExited):
            await server.call(Counter.crash)


async def create_monitors(supervisor, pool, ref):
    otp.demonitor(otp.monitor(ref))

    async def monitor_and_link():
        otp.monitor(ref)
        otp.link(ref)
        otp.send_interval(ref, "tick", 9999)

    otp.monitor(otp.spawn(monitor_and_link))
    await otp.receive(otp.Down)


async def start_and_stop_children(supervisor, pool, ref):
    child = await pool.get_or_start(otp.child(Counter, name=otp.Via(registry, object())))
    await pool.terminate_child(child)
    supervisor.temporary.start_soon(raise_error)


async def wake_and_hibernate(supervisor, pool, ref):
    await ref.call(NoReplyServer.hibernate)
    await trio.lowlevel.checkpoint()


async def passivate_keys(supervisor, pool, ref):
    keyed = Counter.ref(otp.Keyed("keys", object()))
    keyed.cast(Counter.crash)
    keyed.cast(Counter.stop_self)
    await keyed.call(Counter.get_value)
    if keyed.pid is not None:
        await keyed.pid.wait()


async def propagate_crash(supervisor, pool, ref):
    await otp.spawn(ref.call, Counter.crash).wait()


async def exceed_restart_limit(supervisor, pool, ref):
    inner = otp.supervisor([otp.child(Counter, name="crashing")], max_restarts=1, max_seconds=9999)
    pid = (await pool.start_child(otp.child(inner, restart="temporary"))).pid
    for _ in range(2):
        with contextlib.suppress(otp.ProcessExited):
            await Counter.ref("crashing").call(Counter.crash)
    await pid.wait()


async def open_blocks(supervisor, pool, ref):
    async with otp.open_mailbox(), otp.open_supervisor([otp.child(RecordingServer, [], "a")]):
        pass


@pytest.fixture(autouse=True)
def disable_gc(monkeypatch):
    # The reports are built and rate-limited as usual, but pytest does not retain them.
    monkeypatch.setattr(logging.getLogger("trio_otp"), "filters", [lambda record: False])
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "workload",
    [
        make_calls,
        time_out_calls,
        restart_servers,
        create_monitors,
        start_and_stop_children,
        wake_and_hibernate,
        passivate_keys,
        propagate_crash,
        exceed_restart_limit,
        open_blocks,
    ],
)
async def test_repeated_workload_does_not_grow_memory(workload):
    async with (
        otp.open_supervisor(
            [
                otp.child(TerminatingServer, name="terminating"),
                otp.keyed_supervisor(
                    Counter, name="keys", passivate_after=0, hibernate_after=0, keep_mailbox=True
                ),
            ],
            max_restarts=10**9,
            max_seconds=0.001,
        ) as supervisor,
        otp.open_dynamic_supervisor() as pool,
        otp.open_mailbox(),
    ):
        ref = await supervisor.start_child(NoReplyServer)

        async def run_and_count_blocks(repeat_count):
            for _ in range(repeat_count):
                await workload(supervisor, pool, ref)
            await trio.testing.wait_all_tasks_blocked()
            return sys.getallocatedblocks()

        before = await run_and_count_blocks(1000)
        growth = await run_and_count_blocks(REPEAT_COUNT) - before
    # A leak of one object in each round would exceed this bound.
    assert growth < 1500
