"""`otp.run_program`, with real OS processes."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest
import trio

import trio_otp as otp

from ..helpers.waiting import wait_until_sync
from .scripts import run_application, start_application

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux-specific behaviour")

# Arguments: the reaction to SIGTERM, then optionally the source of a worker to start.
SCRIPT = """
import os, signal, subprocess, sys, time
mode, worker_source = sys.argv[1], sys.argv[2:]
def handle_sigterm(*_):
    os.write(1, b"term ")
    if mode == "kill_worker":
        time.sleep(0.2)  # A worker that has wrongly received SIGTERM reports it meanwhile.
        worker.kill()
    if mode.endswith("_worker"):
        worker.wait()
    if mode != "ignore":
        os._exit(0)
signal.signal(signal.SIGTERM, handle_sigterm)
if worker_source:
    worker_mode = "exit" if mode.endswith("_worker") else mode
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Until `worker` is assigned.
    worker = subprocess.Popen([sys.executable, "-c", *worker_source, worker_mode])
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
if not worker_source:
    os.write(1, b"ready ")
for _ in range(1200):
    time.sleep(0.05)  # A signal that arrives just before a sleep is handled only after it.
"""


async def run_and_stop(*arguments, shutdown=30, **options):
    """Return the exit status and the group's output. The pipe closes when all have exited."""
    read_descriptor, write_descriptor = os.pipe()
    async with trio.lowlevel.FdStream(read_descriptor) as stream:
        async with otp.open_supervisor() as supervisor:
            command = [sys.executable, "-c", SCRIPT, *arguments]
            program = partial(otp.run_program, command, stdout=write_descriptor, **options)
            process = await supervisor.start(program, shutdown=shutdown)
            assert isinstance(process, trio.Process)
            os.close(write_descriptor)
            output = b""
            while b"ready" not in output:
                output += await stream.receive_some()
            await supervisor.stop()
            status = process.returncode
        return status, (output + b"".join([chunk async for chunk in stream])).decode().split()


async def test_program_that_exits_on_sigterm_is_not_killed():
    assert await run_and_stop("exit") == (0, ["ready", "term"])


async def test_whole_group_gets_sigterm_then_sigkill():
    result = await run_and_stop("ignore", SCRIPT, shutdown=2)
    assert result == (-signal.SIGKILL, ["ready", "term", "term"])


async def test_brutal_kill_sends_no_sigterm():
    assert await run_and_stop("exit", shutdown="brutal_kill") == (-signal.SIGKILL, ["ready"])


@pytest.mark.parametrize(
    ("target", "mode", "sigterm_count"),
    [("leader", "kill_worker", 1), ("group", "wait_for_worker", 2)],
)
async def test_sigterm_target_selects_the_recipients(target, mode, sigterm_count):
    result = await run_and_stop(mode, SCRIPT, sigterm_target=target)
    assert result == (0, ["ready"] + ["term"] * sigterm_count)


async def test_workers_get_sigterm_after_the_leader_has_exited():
    result = await run_and_stop("exit", SCRIPT, sigterm_target="leader")
    assert result == (0, ["ready", "term", "term"])


async def test_nonzero_status_is_a_crash_and_is_reaped_before_the_restart(tmp_path):
    pid_file = tmp_path / "pids"
    script = 'for p in $(cat "$0"); do kill -0 $p && exit 9; done; echo $$ >> "$0"; exit 3'
    pid_file.touch()
    program = partial(otp.run_program, ["sh", "-c", script, pid_file], stderr=subprocess.DEVNULL)
    with pytest.raises(otp.MaxRestartsExceeded) as raised:
        async with otp.open_supervisor([program], max_restarts=2, max_seconds=60) as supervisor:
            await supervisor.wait()
    assert (raised.value.reason.returncode, len(pid_file.read_text().split())) == (3, 3)


async def test_zero_status_is_a_normal_exit_and_missing_program_fails_to_start():
    async with otp.open_supervisor(max_restarts=0) as supervisor:
        await supervisor.start(partial(otp.run_program, ["true"], stdout=subprocess.PIPE))
        with pytest.raises(otp.StartFailed, match=r"root/no-such-program#2 .*FileNotFoundError"):
            await supervisor.start(otp.run_program, ["no-such-program"])


def test_invalid_arguments_raise_when_the_spec_is_built():
    for command in ("ls -l", b"ls", []):
        with pytest.raises(TypeError, match="as a list"):
            otp.child(otp.run_program, command)
    with pytest.raises(ValueError, match="sigterm_target must be 'group' or 'leader', not 'all'"):
        otp.child(partial(otp.run_program, sigterm_target="all"), ["true"])


async def test_preexec_fn_option_still_runs():
    with pytest.raises(subprocess.CalledProcessError, match="status 5"):
        await otp.run_program(["true"], preexec_fn=lambda: os._exit(5))


@linux_only
async def test_no_file_descriptor_is_leaked():
    descriptors = set(os.listdir("/proc/self/fd"))
    await otp.run_program(["true"], stdout=subprocess.PIPE)
    with pytest.raises(FileNotFoundError):
        await otp.run_program(["no-such-program"])
    # A thread of an earlier test may have closed a descriptor meanwhile.
    assert set(os.listdir("/proc/self/fd")) <= descriptors


async def test_platform_without_process_groups_starts_nothing(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "killpg")  # as on Windows
    with pytest.raises(NotImplementedError, match="requires POSIX process groups"):
        await otp.run_program(["touch", tmp_path / "started"])
    assert not (tmp_path / "started").exists()


# The shell and its background job inherit stdout, so `wait_for_exit` fails if either survives.
SHELL_WITH_BACKGROUND_JOB = """
program = otp.child(otp.run_program, ["sh", "-c", "sleep 50 & echo ready; wait"], shutdown=60)
"""


@linux_only
@pytest.mark.parametrize(
    ("source", "signal_number", "expected_status"),
    [
        ("otp.run(program)", signal.SIGKILL, -signal.SIGKILL),
        ("signal.signal(signal.SIGHUP, signal.SIG_DFL); otp.run(program)", signal.SIGHUP, 0),
        (
            """
async def block_event_loop():
    print("blocked")
    time.sleep(1000)
otp.run([program, block_event_loop], shutdown=0.1)""",
            signal.SIGTERM,
            1,
        ),
    ],
    ids=["SIGKILL", "SIGHUP", "watchdog"],
)
def test_process_group_does_not_outlive_the_application(source, signal_number, expected_status):
    with start_application(SHELL_WITH_BACKGROUND_JOB + source) as application:
        expected_lines = {"ready", "blocked"} if "blocked" in source else {"ready"}
        wait_until_sync(lambda: set(application.stdout.split()) == expected_lines)
        application.send_signal(signal_number)
        assert application.wait_for_exit().returncode == expected_status


@linux_only
def test_forked_child_neither_kills_the_program_nor_keeps_it_alive():
    source = """
        async def run_and_fork():
            async with otp.open_supervisor() as supervisor:
                process = await supervisor.start(otp.run_program, ["sleep", "50"])
                if (pid := os.fork()) == 0:
                    os._exit(0)
                os.waitpid(pid, 0)
                await supervisor.start(otp.run_program, ["true"])
                if os.fork() == 0:
                    os.close(1), os.close(2)
                    os.read(0, 1)  # It outlives the application, until the test closes stdin.
                    os._exit(0)
                await trio.sleep(0.1)
                print(process.poll())
                os.kill(os.getpid(), signal.SIGKILL)

        trio.run(run_and_fork)
    """
    assert run_application(source, stdin=subprocess.PIPE)[:2] == (-signal.SIGKILL, ["None"])


@linux_only
def test_program_survives_the_exit_of_the_thread_that_spawned_it():
    result = run_application("""
        import threading

        async def main():
            async with otp.open_supervisor() as supervisor:
                process = await supervisor.start(otp.run_program, ["sleep", "50"])
                while threading.active_count() > 1:  # trio's idle worker exits after 10 seconds.
                    await trio.sleep(0.1)
                await trio.sleep(0.1)
                print(process.poll())
                await supervisor.stop()

        trio.run(main)
    """)
    assert result == (0, ["None"], "")


# A subreaper adopts orphaned descendants, as PID 1 of a container does.
BECOME_SUBREAPER = """
import ctypes
PR_SET_CHILD_SUBREAPER = 36
assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
"""


@linux_only
@pytest.mark.parametrize("shutdown", [60, "brutal_kill"])
def test_init_process_reaps_the_group_without_waiting_for_zombies(shutdown):
    source = f"""
otp.run(otp.child(program, shutdown={shutdown!r}), shutdown=60)
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no children")
"""
    with start_application(BECOME_SUBREAPER + SHELL_WITH_BACKGROUND_JOB + source) as application:
        application.wait_for_line("ready")
        application.send_signal()
        assert application.wait_for_exit() == (0, ["no children"], "")


@linux_only
def test_stop_does_not_wait_for_zombies_that_the_init_process_never_reaps():
    source = """
if (pid := os.fork()) == 0:
    print(os.getpid())
    otp.run(program, shutdown=60)
else:
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
    with start_application(BECOME_SUBREAPER + SHELL_WITH_BACKGROUND_JOB + source) as init_process:
        application_pid = int(init_process.wait_for_match(r"^\d+$")[0])
        init_process.wait_for_line("ready")
        os.kill(application_pid, signal.SIGTERM)
        assert init_process.wait_for_exit() == (0, [], "")
