"""The objects that all tasks or all processes share.

The exploration and interruption tests also check the shared defaults, after each of their runs.
"""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import Counter, capture_result
from tests.helpers.shared_defaults import SHARED_DEFAULTS, find_modified_defaults
from trio_otp._process.backlog import EMPTY_BACKLOG
from trio_otp._util.oneshot import WAKE


async def test_wake_resumes_many_tasks_repeatedly():
    """`WAKE` relies on trio calling only `unwrap`, which an `outcome.Value` allows just once."""
    parked_tasks, results = [], []

    async def park_three_times():
        for _ in range(3):
            parked_tasks.append(trio.lowlevel.current_task())
            results.append(
                await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.SUCCEEDED)
            )

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(park_three_times)
        for _ in range(3):
            await wait_all_tasks_blocked()
            while parked_tasks:
                trio.lowlevel.reschedule(parked_tasks.pop(), WAKE)
    assert results == [None] * 12


def test_modified_default_is_detected(monkeypatch):
    monkeypatch.setattr(EMPTY_BACKLOG, "loaded_count", 1)
    assert find_modified_defaults() == ["Backlog.loaded_count"]


@pytest.fixture
def written_fields(monkeypatch):
    """Records each assignment to a shared default, even one that is reverted later."""
    names = []

    def record_write(instance, name, value):
        if any(instance is shared for shared in SHARED_DEFAULTS):
            names.append(name)
        object.__setattr__(instance, name, value)

    for shared in SHARED_DEFAULTS:
        monkeypatch.setattr(type(shared), "__setattr__", record_write)
    return names


class Worker(Counter):
    @otp.handler
    def return_step(self, step):
        return step

    @otp.handler(concurrent=True)
    async def work_concurrently(self):
        await trio.sleep(1)

    @otp.handler(cancel_with_caller=True)
    async def work_unless_late(self):
        await trio.sleep(2)

    def handle_continue(self, value):
        pass


async def send_backlog(ref):
    for _ in range(600):
        ref.cast(Counter.increment)


async def time_out_calls(ref):
    for _ in range(2):
        await capture_result(ref.call(Worker.work_unless_late, timeout=0.5))


OPERATIONS = {
    "backlog": send_backlog,
    "load_shedding": time_out_calls,
    "crash": lambda ref: ref.call(Counter.crash),
    "concurrent": lambda ref: ref.call(Worker.work_concurrently),
    "continue": lambda ref: ref.call(Worker.return_step, otp.Continue(None)),
    "timeout": lambda ref: ref.call(Worker.return_step, otp.Timeout(1)),
    "hibernate": lambda ref: ref.call(Worker.return_step, otp.HIBERNATE),
    "self_call": lambda ref: ref.call(Counter.run_function, ref.call, Counter.increment),
    "unhandled": lambda ref: otp.send_wait(ref, None),
    "terminate_child": lambda ref: otp.Supervisor.ref("top").terminate_child(ref),
    "stop": otp.stop,
    "suspend": otp.sys.suspend,
    "resume": otp.sys.resume,
    "log": otp.sys.log,
    "no_debug": otp.sys.no_debug,
}


@pytest.mark.parametrize(
    "options",
    [{}, {"handler_timeout": 9, "keep_mailbox": True, "backoff": otp.Backoff()}],
    ids=["default", "options"],
)
@pytest.mark.parametrize("operation", OPERATIONS)
async def test_first_operation_on_new_server_writes_no_shared_default(
    operation, options, written_fields
):
    children = [otp.child(Worker, name="worker", **options), Counter]
    async with otp.open_supervisor(children, name="top", strategy="one_for_all"):
        await capture_result(OPERATIONS[operation](Worker.ref("worker")))
        await trio.sleep(9)
    assert (written_fields, find_modified_defaults()) == ([], [])
