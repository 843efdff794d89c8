"""To its callers and its supervisor, an isolated child is an ordinary one."""

import importlib
import logging
import os
import sys
import threading
from functools import partial

import numpy
import pytest
import trio

import trio_otp as otp
from tests.cluster.harness import Broker, NodeProcess
from tests.cluster.servers import Worker as RemoteWorker
from tests.helpers.waiting import wait_until
from trio_otp import cluster, testing
from trio_otp.isolation import _proxy, isolated
from trio_otp.observer import open_observer
from trio_otp.observer._client import fetch_details

from .harness import call_worker, open_worker, worker
from .servers import (
    OutOfStock,
    Terminating,
    Worker,
    add_lock,
    double_numbers,
    notify,
    raise_error,
    raise_out_of_stock,
    raise_with_lock,
    segfault,
    spin,
    write_logs,
)


class FailsToLoad:
    def __reduce__(self):
        return raise_error, ()


async def test_values_identities_and_errors_are_copied():
    async with otp.open_mailbox() as pid, open_worker():
        for value in (None, True, 2**70, -0.5, "é\ud800", b"x", (1, [2]), {1}, otp.NORMAL, worker):
            echoed = await call_worker(Worker.echo, value)
            assert (echoed, type(echoed)) == (value, type(value))
        assert await call_worker(Worker.echo, pid) is pid
        assert await call_worker(Worker.run, otp.self_pid) is worker.pid
        assert (await call_worker(Worker.run, otp.current_caller)).pid is pid
        with pytest.raises(OutOfStock, match="no tea") as caught:
            await call_worker(Worker.attempt, raise_out_of_stock)
        assert caught.value.count == 3 and "raise_out_of_stock" in str(caught.value.__cause__)
        with pytest.raises(KeyError, match=r"_thread\.lock"):
            await call_worker(Worker.attempt, raise_with_lock)


async def test_value_that_cannot_be_pickled_fails_only_its_message(events):
    async with open_worker():
        pid, lock = worker.pid, threading.Lock()
        with pytest.raises(TypeError, match=r"cannot pickle a list.*_thread\.lock"):
            await call_worker(Worker.echo, [lock])
        with pytest.raises(TypeError, match="cannot pickle a lock"):
            worker.cast(Worker.append, lock)
        with pytest.raises(TypeError, match="cannot pickle a lock"):
            await call_worker(Worker.run, threading.Lock)
        with pytest.raises(TypeError, match="cannot unpickle a value: ValueError: bad input"):
            await call_worker(Worker.echo, FailsToLoad())
        with pytest.raises(TypeError, match="cannot unpickle a value"):
            await call_worker(Worker.run, FailsToLoad)
        worker.cast(Worker.append, FailsToLoad())
        assert await call_worker(Worker.get_items) == [] and worker.pid is pid
        assert otp.snapshot()["root/worker"].mailbox == 0
    assert events.get_drops() == [("unhandled", 1)]


async def test_invalid_spec_names_cause():
    class Local(otp.GenServer):
        pass

    with pytest.raises(TypeError, match=r"cannot isolate Local.*top level of a module"):
        isolated(Local)
    with pytest.raises(otp.StartFailed, match=r"cannot pickle.*_thread\.lock"):
        async with otp.open_server(isolated(otp.child(Worker, threading.Lock()))):
            pass


async def test_module_that_child_cannot_import_names_cause(import_source, tmp_path):
    module = import_source("import trio_otp\nclass Gone(trio_otp.GenServer): pass")
    (tmp_path / "live.py").unlink()
    with pytest.raises(otp.StartFailed, match="No module named 'live'"):
        async with otp.open_server(isolated(module.Gone)):
            pass


async def test_autojumping_clock_is_refused(autojump_clock):
    with pytest.raises(otp.StartFailed, match="requires a real clock"):
        async with otp.open_server(isolated(Worker)):
            pass


async def test_100_megabyte_array_crosses_both_ways():
    array = numpy.arange(12_500_000, dtype=float)
    async with open_worker():
        echoed = await call_worker(Worker.echo, array)
    assert numpy.array_equal(echoed, array) and echoed.flags.writeable


@pytest.mark.parametrize(
    ("options", "message", "accepted_count"),
    [({"mailbox_size": 10}, 0, 10), ({}, bytes(16 << 20), 4)],
    ids=["count", "bytes"],
)
async def test_slow_receiver_gives_backpressure(options, message, accepted_count):
    sent = []

    async def send_all():
        for _ in range(accepted_count + 3):
            await worker.cast_wait(Worker.run, bool, message)
            sent.append(None)

    async with open_worker(**options), trio.open_nursery() as nursery:
        await otp.sys.suspend(worker)
        nursery.start_soon(send_all)
        await wait_until(lambda: len(sent) >= accepted_count)
        await otp.sys.get_status(worker, timeout=60)
        assert len(sent) == accepted_count
        if options:
            with pytest.raises(otp.MailboxFull):
                worker.cast(Worker.append, 0)
        await otp.sys.resume(worker)
        await wait_until(lambda: len(sent) == accepted_count + 3)


async def test_drop_oldest_keeps_newest_messages(events):
    async with open_worker(mailbox_size=3, on_full="drop_oldest"):
        for number in range(100):
            worker.cast(Worker.append, number)
        await wait_until(lambda: not otp.snapshot()["root/worker"].mailbox)
        items = await call_worker(Worker.get_items)
    assert items[-3:] == [97, 98, 99] and items == sorted(items)
    assert len(items) + sum(count for _, count in events.get_drops()) == 100


async def test_graceful_stop_handles_mailbox_and_runs_terminate():
    async with otp.open_mailbox() as pid:
        spec = isolated(otp.child(Terminating, partial(otp.send, pid), name="worker", shutdown=60))
        async with otp.open_supervisor([spec]):
            await otp.stop(worker, reason := otp.Shutdown(object))
            assert await otp.receive(timeout=0) == reason
            first_pid = worker.pid
            assert await call_worker(Worker.stop, otp.NORMAL) == "stopping"
            assert not first_pid.alive and await otp.receive(timeout=0) is otp.NORMAL
            for number in range(1000):
                worker.cast(Worker.run, otp.send, pid, number)
        received = [await otp.receive(timeout=0) for _ in range(1001)]
        assert received == [*range(1000), otp.SHUTDOWN]


async def test_child_uses_names_of_parent():
    async with otp.open_mailbox(name="test"), open_worker():
        assert await call_worker(Worker.run_async, otp.call, "sibling", 1) == 1
        assert await call_worker(Worker.run, otp.whereis, "sibling") is otp.whereis("sibling")
        assert await call_worker(Worker.run, otp.whereis, "absent") is None
        with pytest.raises(otp.NoProcess):
            await call_worker(Worker.attempt, otp.send, "absent", 1)
        with pytest.raises(otp.Deadlock):
            await call_worker(Worker.attempt, otp.call, "worker", 1)
        with pytest.raises(otp.AlreadyStarted):
            await call_worker(Worker.attempt, partial(otp.start, Worker, name="sibling"))
        await call_worker(Worker.run, otp.send, "test", "hello")
        assert await otp.receive(timeout=0) == "hello"


async def test_links_work_in_both_directions():
    async with otp.open_mailbox(trap_exit=True) as pid, open_worker():
        await call_worker(Worker.run, otp.link, pid)
        first_pid = worker.pid
        worker.cast(Worker.run, segfault)
        exited = await otp.receive(otp.Exited, timeout=60)
        assert exited.pid is first_pid and "SIGSEGV" in str(exited.reason)

        await call_worker(Worker.run, otp.link, "sibling")
        otp.link(second_pid := worker.pid)
        otp.send_exit("sibling", "failure")
        assert await otp.receive(otp.Exited, timeout=60) == otp.Exited(second_pid, "failure")


async def test_function_receives_and_returns():
    async with otp.open_mailbox() as pid, otp.open_supervisor() as supervisor:
        spec = isolated(otp.child(double_numbers, name="double", restart="transient"))
        ref = await supervisor.start_child(spec)
        with pytest.raises(TypeError, match="is not a server"):
            await otp.call(ref, 1)
        otp.send(ref, (pid, 21))
        assert await otp.receive(timeout=60) == 42
        otp.send(child_pid := ref.pid, ())
        assert await child_pid.wait() is otp.NORMAL


async def test_subtree_shares_names_events_and_snapshot(events):
    children = [otp.child(Worker, name="worker"), otp.keyed_supervisor(Worker, name="keys")]
    subtree = isolated(otp.supervisor(children, name="subtree", max_restarts=1))
    async with otp.open_supervisor([subtree], max_restarts=5):
        assert [(info.path, info.depth) for info in otp.snapshot()] == [
            ("root", 0),
            ("root/subtree", 1),
            ("root/subtree/worker", 2),
            ("root/subtree/keys", 2),
        ]
        os_pid = await Worker.ref(otp.Keyed("keys", 1)).call(Worker.run, os.getpid, timeout=60)
        ref = await otp.Supervisor.ref("subtree").start_child(otp.child(Worker, id="added"))
        assert await ref.call(Worker.run, os.getpid) == os_pid != os.getpid()
        async with testing.expect_crash(ValueError, path="subtree/worker", timeout=60):
            await call_worker(Worker.run, raise_error)
        assert await call_worker(Worker.run, os.getpid) == os_pid
        await wait_until(lambda: otp.snapshot()["root/subtree/worker"].restarts == 1)

        subtree_pid = otp.whereis("subtree")
        worker.cast(Worker.run, raise_error)
        assert await subtree_pid.wait() is otp.SHUTDOWN
        await wait_until(lambda: otp.whereis("worker") and otp.snapshot().healthy)
        assert await call_worker(Worker.run, os.getpid) != os_pid
    assert otp.whereis("worker") is None
    assert "give_up" in [e.action for e in events.get_by_type(otp.events.SupervisorDecided)]


async def test_keyed_server_is_isolated_and_passivated(events):
    keyed = otp.keyed_supervisor(isolated(Worker), name="keys", passivate_after=0.1)
    async with otp.open_supervisor([keyed]):
        ref = Worker.ref(otp.Keyed("keys", "a"))
        assert (await otp.call(ref, 1, timeout=60)) == 1
        await wait_until(lambda: events.get_by_type(otp.events.ProcessEnded))
        assert events.get_by_type(otp.events.ProcessEnded)[0].reason is otp.SHUTDOWN
        assert await ref.call(Worker.run, os.getpid, timeout=60) != os.getpid()


async def test_isolated_child_has_isolated_child():
    async with otp.open_server(
        isolated(otp.supervisor([isolated(otp.child(Worker, name="worker"))]))
    ):
        assert await call_worker(Worker.run, os.getppid) != os.getpid()
        await wait_until(lambda: len(otp.snapshot()) == 2)


async def test_log_records_reach_parent_even_before_segfault(caplog):
    caplog.set_level(logging.INFO, "application")
    async with open_worker():
        with pytest.raises(otp.ProcessExited):
            await call_worker(Worker.run, write_logs)
    records = [record for record in caplog.records if record.name == "application"]
    assert [record.getMessage() for record in records] == ["from a thread", "last"]
    assert "ValueError: cause" in caplog.text and records[0].process != os.getpid()


async def test_sys_snapshot_and_observer(tmp_path, monkeypatch):
    async with (
        open_observer(tmp_path / "s") as path,
        otp.open_mailbox() as pid,
        open_worker() as supervisor,
    ):
        worker.cast(Worker.append, 1)
        await otp.sys.replace_state(worker, add_lock)
        state = await otp.sys.get_state(worker)
        assert (type(state), state.items) == (Worker, [1]) and "_thread.lock" in state.lock
        assert (await otp.sys.get_status(worker)).parent is supervisor.pid
        await otp.sys.suspend(worker)
        assert otp.snapshot()["mailbox/supervisor/worker"].status == "suspended"
        await otp.sys.resume(worker)
        monkeypatch.setattr(_proxy, "_INSPECT_TIMEOUT", 60)
        details = await trio.to_thread.run_sync(fetch_details, path, worker.pid._number, 60)
        assert "items: list" in details["state"] and "isolated" in details["about"][-1]

        worker.cast(Worker.run, notify, pid, "begun", spin)
        worker.cast(Worker.append, 2)
        await otp.receive(timeout=60)
        info = otp.snapshot()["mailbox/supervisor/worker"]
        assert (info.status, info.mailbox, info.handled) == ("running", 1, 7) and info.busy_seconds
        monkeypatch.setattr(_proxy, "_INSPECT_TIMEOUT", 0.1)
        details = await trio.to_thread.run_sync(fetch_details, path, worker.pid._number, 60)
        assert details["stack"] == ["its OS process does not reply"]
        assert await testing.kill(worker, timeout=60) is worker.pid


@pytest.mark.parametrize("function", [raise_error, segfault])
async def test_hidden_crash_fails_test(function):
    with (
        pytest.raises(testing.UnexpectedCrash, match="root/worker crashed"),
        testing.fail_on_crash(),
    ):
        async with open_worker():
            worker.cast(Worker.run, function)
            await trio.sleep(60)


async def test_works_beside_cluster_node(tmp_path):
    with Broker(tmp_path) as broker, NodeProcess("b", broker.url):
        async with cluster.open_node("a", broker.url), open_worker():
            await cluster.wait_for_nodes("b")
            remote = otp.Remote("worker", "b")
            for address in (remote, await cluster.resolve(remote)):
                assert await call_worker(Worker.run_async, otp.call, address, 1) == ("b", 1)
            assert await RemoteWorker.ref(remote).call(RemoteWorker.relay, worker, 2) == 2
            assert (await otp.sys.get_state(worker)).items == []
            assert await testing.kill(worker, timeout=60) is otp.snapshot()["root/worker"].pid
            with testing.allow_crashes() as reasons:
                worker.cast(Worker.run, segfault)
                await wait_until(lambda: reasons)


async def test_start_task_rejects_an_isolated_function():
    async with otp.open_supervisor() as sup:
        with pytest.raises(TypeError, match="result of an isolated function"):
            sup.start_task(isolated(trio.sleep_forever))
        assert sup.which_children() == []


async def test_task_is_an_address_in_an_isolated_child():
    async with otp.open_supervisor([isolated(otp.child(Worker, name="worker"))]) as sup:
        task = sup.start_task(otp.receive)
        await call_worker(Worker.run, otp.send, task, "message")
        assert await task.get_result() == "message"


async def test_subtree_restarts_after_its_module_is_reloaded(tmp_path, monkeypatch):
    source = "from tests.isolation.servers import Worker\nclass Reloaded(Worker): pass\n"
    (tmp_path / "reloaded_server.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("reloaded_server")
    try:
        subtree = otp.supervisor([otp.child(module.Reloaded, name="worker")], name="subtree")
        async with otp.open_supervisor([isolated(subtree)]):
            importlib.reload(module)
            pid = otp.whereis("subtree")
            await otp.stop(pid)
            await wait_until(lambda: otp.whereis("worker"))
            assert await call_worker(Worker.run, abs, -1) == 1
    finally:
        del sys.modules["reloaded_server"]


@pytest.mark.parametrize("is_subtree", [False, True])
async def test_upgrade_reports_isolated_child_and_changes_the_others(is_subtree, import_source):
    source = "from tests.isolation.servers import Worker\nclass Live(Worker): version = {}"
    module = import_source(source.format(1))
    spec = otp.supervisor([module.Live]) if is_subtree else module.Live
    children = [
        isolated(otp.child(spec, id="stale")),
        isolated(Worker),
        otp.child(module.Live, name="local"),
    ]
    async with otp.open_supervisor(children) as supervisor:
        import_source(source.format(20))  # Another length, or the bytecode cache would be valid.
        with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="root/stale is isolated")):
            await otp.sys.upgrade(supervisor, module)
        assert (await otp.sys.get_state("local")).version == 20


async def test_local_operations_on_an_isolated_supervisor_name_the_os_process():
    async with otp.open_supervisor([isolated(otp.dynamic_supervisor(name="subtree"))]):
        with pytest.raises(otp.NoProcess, match="in this OS process"):
            await otp.sys.upgrade("subtree", os)
        with pytest.raises(TypeError, match="in this OS process"):
            otp.DynamicSupervisor.ref("subtree").which_children()
