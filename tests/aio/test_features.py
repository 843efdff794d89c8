"""The observer, isolated children, pools, tasks and a cluster node in a hosted tree."""

import asyncio
import os
import tempfile
from pathlib import Path

import pytest
import trio

import trio_otp as otp
from trio_otp import aio, cluster
from trio_otp.isolation import isolated
from trio_otp.observer import open_observer

from ..cluster.harness import Broker
from ..helpers.actors import Counter, raise_error
from ..helpers.subprocesses import PROJECT_ROOT, run_python, start_python
from .servers import COUNTER, PidServer, counter

OTHER_NODE = """
import sys
import trio_otp as otp
from trio_otp import aio, cluster
from tests.aio.servers import PidServer

aio.run([otp.child(PidServer, name="pids")], within=[cluster.open_node("b", sys.argv[1])])
"""


async def test_observer_shows_a_hosted_tree():
    with tempfile.TemporaryDirectory() as directory:  # `tmp_path` is too long for a Unix socket.
        path = Path(directory, "observer")
        async with aio.open_supervisor([COUNTER], within=[open_observer(path)]):
            result = await asyncio.to_thread(run_python, "-m", "trio_otp", "tree", path)
    assert result.returncode == 0, result.stderr
    assert any("counter" in line for line in result.stdout_lines)


async def test_isolated_child_is_called_calls_back_and_restarts():
    ref = PidServer.ref("pids")
    async with aio.open_supervisor([COUNTER, isolated(otp.child(PidServer, name="pids"))]):
        os_pid = await ref.call(PidServer.get_os_pid)
        assert os_pid != os.getpid()
        assert await ref.call(PidServer.increment_parent_counter) == 1
        pid = ref.pid
        otp.send_exit(pid, otp.KILL)
        assert await pid.wait() is otp.KILLED
        next_os_pid = await ref.call(PidServer.get_os_pid, timeout=20)
        assert next_os_pid != os_pid
    with pytest.raises(ProcessLookupError):
        os.kill(next_os_pid, 0)


async def test_two_hosted_nodes_form_a_cluster(tmp_path):
    with (
        Broker(tmp_path) as broker,
        start_python("-c", OTHER_NODE, broker.url, cwd=PROJECT_ROOT) as other_node,
    ):
        async with aio.open_supervisor([COUNTER], within=[cluster.open_node("a", broker.url)]):
            await cluster.wait_for_nodes("b")
            address = otp.Remote("pids", "b")
            assert await PidServer.ref(address).call(PidServer.get_os_pid) == other_node.pid
            pid = await cluster.resolve(address)
            with pytest.raises(RuntimeError, match="the thread that runs the tree"):
                await asyncio.to_thread(otp.send, pid, "message")
            assert (await cluster.multi_call("missing", "request")).bad_nodes == ["a", "b"]
            exit_reason = asyncio.create_task(pid.wait())
            other_node.send_signal()
            await exit_reason
        assert other_node.wait_for_exit().returncode == 0


async def test_pool_and_tasks():
    async with aio.open_supervisor([otp.pool(Counter, size=2, name="counter")]) as supervisor:
        assert await counter.call(Counter.sleep, 0) == "slept"
        assert await supervisor.start_task(aio.run_asyncio, asyncio.sleep, 0, 5).get_result() == 5
        with pytest.raises(KeyError):
            await supervisor.start_task(raise_error, KeyError()).get_result()


async def test_map_tasks_yields_results_and_stops_the_rest_at_the_exit():
    async def generate_items():
        yield 0

    async with aio.open_supervisor() as supervisor:
        async with supervisor.map_tasks(trio.sleep, [0.001, 0], concurrency=1) as results:
            assert [item async for item, _ in results] == [0.001, 0]
        async with supervisor.map_tasks(trio.sleep, [3600, 0], concurrency=2) as results:
            item, result = await anext(results)
        assert (item, result.unwrap()) == (0, None)
        assert supervisor.count_children().active == 0
        with pytest.raises(RuntimeError, match=r"async iterable .*aio\.run_trio"):
            async with supervisor.map_tasks(trio.sleep, generate_items(), concurrency=1):
                pass
