"""The trees that `otp.run` accepts, and its exit status."""

import concurrent.futures
import contextlib
import functools
import signal
import sys

import pytest
import trio
import trio.testing

import trio_otp as otp

from .scripts import run_application


async def crash():
    raise ValueError("boom")


async def fail_to_start(task_status):
    raise OSError("no database")


@contextlib.asynccontextmanager
async def open_nursery_manager():
    async with trio.open_nursery():
        yield


@pytest.mark.parametrize("within", [list, lambda: [open_nursery_manager()]])
@pytest.mark.parametrize(
    ("child", "error", "cause"),
    [(crash, otp.MaxRestartsExceeded, "boom"), (fail_to_start, otp.StartFailed, "no database")],
)
def test_failed_tree_exits_with_1(child, error, cause, within, caplog):
    with pytest.raises(SystemExit) as raised:
        otp.run(child, within=within())
    assert raised.value.code == 1
    assert isinstance(raised.value.__cause__, error)
    assert caplog.messages[-1].startswith("the application failed: root")
    assert caplog.messages[-1].endswith(cause)


def test_sys_exit_in_a_child_sets_the_status():
    async def call_sys_exit():
        sys.exit(7)

    with pytest.raises(SystemExit) as raised:
        otp.run(call_sys_exit, within=[open_nursery_manager()])
    assert raised.value.code == 7


def test_auto_shutdown_returns_and_restores_signal_handlers():
    handlers = []

    async def record_handler():
        handlers.append(signal.getsignal(signal.SIGTERM))

    original_handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    otp.run(
        otp.child(record_handler, restart="transient", significant=True),
        auto_shutdown="any_significant",
    )
    assert handlers[0] is not original_handlers[0]
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == original_handlers


def test_run_without_signals_works_in_any_thread():
    paths = []
    with concurrent.futures.ThreadPoolExecutor() as executor:
        executor.submit(otp.run, (PathRecorder, paths), signals=()).result()
    assert paths == ["root/PathRecorder"]


class PathRecorder(otp.GenServer):
    def __init__(self, paths):
        self.paths = paths

    def init(self):
        self.paths.append(otp.self_pid().path)
        otp.spawn(otp.stop, otp.snapshot().processes[0].pid)


class AppSupervisor(otp.Supervisor):
    def __init__(self, paths):
        self.paths = paths

    def children(self):
        return [(PathRecorder, self.paths)]


@pytest.mark.parametrize(
    ("make_tree", "path"),
    [
        (lambda paths: [(PathRecorder, paths)], "root/PathRecorder"),
        (lambda paths: (otp.child(PathRecorder, paths),), "root/PathRecorder"),
        (lambda paths: (PathRecorder, paths), "root/PathRecorder"),
        (lambda paths: functools.partial(PathRecorder, paths), "root/PathRecorder"),
        (lambda paths: otp.child(PathRecorder, paths, id="one"), "root/one"),
        (lambda paths: otp.supervisor([(PathRecorder, paths)]), "root/PathRecorder"),
        (lambda paths: otp.supervisor([(PathRecorder, paths)], name="top"), "top/PathRecorder"),
        (lambda paths: (AppSupervisor, paths), "AppSupervisor/PathRecorder"),
        (
            lambda paths: type(
                "Bare", (AppSupervisor,), {"__init__": lambda self: None, "paths": paths}
            ),
            "Bare/PathRecorder",
        ),
        (lambda paths: lambda: [(PathRecorder, paths)], "root/PathRecorder"),
        (lambda paths: lambda: (AppSupervisor, paths), "AppSupervisor/PathRecorder"),
    ],
)
def test_run_accepts_each_form_of_tree(make_tree, path):
    paths = []
    otp.run(make_tree(paths))
    assert paths == [path]


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        (42, {}, "but got 42"),
        ("app:tree", {}, "but got 'app:tree'"),
        (lambda: None, {}, r"<lambda>\(\) returned None"),
        (lambda: crash(), {}, "returned <coroutine"),
        (dict, {}, "subclass of GenServer"),
        ([], {"restart": "transient"}, "no supervisor above it"),
        ([], {"shutdown": None}, "shutdown must be seconds"),
        (otp.supervisor([]), {"strategy": "one_for_all"}, "unknown option 'strategy'"),
    ],
)
def test_invalid_tree_raises_type_error(tree, options, message):
    with pytest.raises(TypeError, match=message):
        otp.run(tree, **options)


class FailingTerminateServer(otp.GenServer):
    def terminate(self, reason):
        raise OSError("flush failed")


class SlowTerminateServer(otp.GenServer, shutdown=0.01):
    async def terminate(self, reason):
        await trio.sleep_forever()


async def fail_in_cleanup(task_status):
    try:
        task_status.started()
        await trio.sleep_forever()
    finally:
        raise OSError("close failed")


async def send_sigterm():
    signal.raise_signal(signal.SIGTERM)
    await trio.sleep_forever()


async def stop_root():
    otp.spawn(otp.stop, otp.snapshot().processes[0].pid)
    await trio.sleep_forever()


async def exit_normally():
    pass


async def exit_with_status_0():
    sys.exit(0)


@pytest.mark.parametrize("trigger", [send_sigterm, stop_root, exit_normally, exit_with_status_0])
@pytest.mark.parametrize("child", [FailingTerminateServer, SlowTerminateServer, fail_in_cleanup])
def test_crash_or_timeout_during_stop_exits_with_1(child, trigger, caplog):
    trigger_spec = otp.child(trigger, restart="transient", significant=True)
    with pytest.raises(SystemExit) as raised:
        otp.run([child, trigger_spec], auto_shutdown="any_significant")
    assert raised.value.code == 1
    assert caplog.messages[-1].startswith("the application stopped with 1 crash(es) or shutdown")
    assert caplog.messages[-1].endswith(f"the first in root/{child.__name__}")


def test_failures_before_the_stop_and_brutal_kill_exit_with_0(caplog):
    async def stop_after_failures():
        await trio.testing.wait_all_tasks_blocked()
        await send_sigterm()

    significant = otp.child(exit_normally, restart="transient", significant=True)
    branch = otp.supervisor(
        [FailingTerminateServer, significant], auto_shutdown="any_significant", restart="temporary"
    )
    killed = otp.child(SlowTerminateServer, shutdown="brutal_kill")
    otp.run([otp.child(crash, restart="temporary"), branch, killed, stop_after_failures])
    assert "boom" in caplog.text
    assert "flush failed" in caplog.text


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_annotations_of_a_tree_factory_are_not_evaluated():
    result = run_application("""
        def build_tree(label: Undefined = "a") -> Undefined:
            print("built")
            signal.raise_signal(signal.SIGTERM)
            return [make_spec(label)]

        otp.run(build_tree)
    """)
    assert result == (0, ["built"], "")
