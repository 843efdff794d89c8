import contextlib
import math
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import trio_otp as otp
from tests.helpers.actors import BackgroundCall, Counter, capture_result
from trio_otp._process import deadlock

A, B, C = (Counter.ref(name) for name in "abc")


def open_servers(**options):
    return otp.open_supervisor([otp.child(Counter, name=name) for name in "abc"], **options)


def make_capturing_call(function, *args):
    return lambda: capture_result(function(*args))


async def test_call_cycle_raises_deadlock_immediately_with_path():
    async with open_servers():
        call_a = make_capturing_call(A.call, Counter.increment)
        error = await A.call(
            Counter.run_function,
            B.call,
            Counter.run_function,
            C.call,
            Counter.run_function,
            call_a,
        )
        assert isinstance(error, otp.Deadlock)
        assert "root/c -> root/a -> root/b -> root/c" in str(error)
        assert isinstance(await A.call(Counter.run_function, call_a), otp.Deadlock)
        assert await A.call(Counter.get_value) == 0
    assert trio.current_time() == 0


async def test_simultaneous_mutual_calls_fail_exactly_one():
    async def call_after_delay(other):
        await trio.sleep(1)
        return await capture_result(other.call(Counter.get_value))

    async with open_servers(), trio.open_nursery() as nursery:
        calls = [
            BackgroundCall(nursery, x.call, Counter.run_function, call_after_delay, y)
            for x, y in [(A, B), (B, A)]
        ]
    assert {type(call.result) for call in calls} == {int, otp.Deadlock}


async def test_send_wait_to_own_full_mailbox_raises_deadlock():
    async with otp.open_mailbox(mailbox_size=1) as me:
        await otp.send_wait(me, 1)
        with pytest.raises(otp.Deadlock):
            await otp.send_wait(me, 2)


async def test_call_after_early_reply_deferral_or_timeout_is_not_deadlock():
    results = []

    class EarlyReplyServer(Counter):
        @otp.handler
        async def reply_then_call(self):
            otp.current_caller().reply(None)
            results.append(await A.call(Counter.get_value))

        @otp.handler
        def defer(self):
            self.start_soon(self.reply_later, otp.current_caller())
            return otp.NoReply(then=otp.Continue(None))

        async def reply_later(self, caller):
            await trio.sleep(1)
            caller.reply(await Counter.ref("c").call(Counter.get_value))

        async def handle_continue(self, value):
            results.append(await A.call(Counter.get_value))

        @otp.handler
        async def call_after_timeout(self):
            await trio.sleep(2)
            results.append(await A.call(Counter.get_value))

    async with open_servers() as supervisor:
        server = await supervisor.start_child(EarlyReplyServer)
        await A.call(Counter.run_function, server.call, EarlyReplyServer.reply_then_call)
        await wait_all_tasks_blocked()
        await A.call(Counter.run_function, server.call, EarlyReplyServer.defer)
        await wait_all_tasks_blocked()
        await A.call(
            Counter.run_function,
            make_capturing_call(
                partial(server.call, timeout=1), EarlyReplyServer.call_after_timeout
            ),
        )
        await trio.sleep(2)
    assert results == [0, 0, 0]


async def test_helper_calling_own_server_is_not_deadlock():
    class HelperServer(Counter):
        def init(self):
            self.start_soon(Counter.ref(otp.self_pid()).call, Counter.increment)

    async with otp.open_server(HelperServer) as ref:
        await wait_all_tasks_blocked()
        assert await ref.call(Counter.get_value) == 1


class InitActionServer(Counter):
    def __init__(self, action):
        super().__init__()
        self.action = action

    async def init(self):
        self.value = await capture_result(self.action())


@pytest.mark.parametrize("at_boot", [True, False])
async def test_init_calling_waiting_supervisor_raises_deadlock(at_boot):
    spec = otp.child(
        InitActionServer, lambda: otp.Supervisor.ref("top").start_child(Counter), name="a"
    )
    async with otp.open_supervisor([spec] if at_boot else [], name="top") as supervisor:
        if not at_boot:
            await supervisor.start_child(spec)
        for _ in range(2):
            assert isinstance(await A.call(Counter.get_value), otp.Deadlock)
            otp.send_exit(A, otp.KILL)
        assert supervisor.count_children().specs == 1


async def test_handle_continue_calling_supervisor_is_not_deadlock():
    class ContinueServer(Counter):
        def init(self):
            return otp.Continue(None)

        async def handle_continue(self, value):
            await otp.Supervisor.ref("top").start_child(otp.child(Counter, name="b"))

    async with otp.open_supervisor([ContinueServer, otp.child(Counter, name="a")], name="top"):
        await wait_all_tasks_blocked()
        assert await B.call(Counter.get_value) == 0


@pytest.mark.parametrize("method_name", ["start", "start_child", "get_or_start"])
async def test_init_calling_its_starter_raises_deadlock(method_name):
    async with open_servers(), otp.open_dynamic_supervisor() as pool:
        start = otp.start if method_name == "start" else getattr(pool, method_name)
        ref = await A.call(
            Counter.run_function,
            start,
            otp.child(InitActionServer, lambda: A.call(Counter.get_value), id=1),
        )
        assert isinstance(await ref.call(Counter.get_value), otp.Deadlock)
    assert trio.current_time() == 0


async def test_call_waiting_for_restart_that_waits_for_caller_raises_deadlock():
    results = []

    async def call_a_later():
        await trio.sleep(1)
        results.append(await capture_result(A.call(Counter.increment)))

    class SlowTerminateServer(Counter):
        async def terminate(self, reason):
            await trio.sleep(2)

    children = [
        otp.child(Counter, name="a"),
        otp.child(Counter, name="b", graceful=True),
        SlowTerminateServer,
    ]
    async with otp.open_supervisor(children, strategy="one_for_all"):
        B.cast(Counter.run_function, call_a_later)
        otp.send_exit(A, otp.KILL)
        assert await A.call(Counter.get_value) == 0
        assert trio.current_time() == 2
    assert [type(result) for result in results] == [otp.Deadlock]


async def test_init_calling_later_sibling_during_restart_raises_deadlock():
    children = [
        otp.child(InitActionServer, lambda: B.call(Counter.get_value), name="a"),
        otp.child(Counter, name="b"),
    ]
    async with otp.open_supervisor(children, strategy="rest_for_one"):
        assert isinstance(await A.call(Counter.get_value), otp.NoProcess)
        otp.send_exit(A, otp.KILL)
        assert isinstance(await A.call(Counter.get_value), otp.Deadlock)
    assert trio.current_time() == 0


@pytest.mark.parametrize("open_block", [otp.open_supervisor, otp.open_dynamic_supervisor])
@pytest.mark.parametrize("whole_tree", [True, False])
async def test_graceful_child_requesting_own_stop_is_not_deadlock(open_block, whole_tree, caplog):
    async with open_block() as supervisor:
        ref = await supervisor.start_child(otp.child(Counter, graceful=True))
        pid = ref.pid
        request_stop = supervisor.stop if whole_tree else partial(supervisor.terminate_child, ref)
        assert await ref.call(Counter.run_function, request_stop) is None
        assert await pid.wait() is otp.SHUTDOWN
    assert (trio.current_time(), caplog.records) == (0, [])


async def test_send_wait_to_mailbox_read_by_subtask_is_not_deadlock():
    async def send_numbers(pid):
        for number in range(5):
            await otp.send_wait(pid, number)

    async def receive_five():
        return [await otp.receive() for _ in range(5)]

    async with (
        open_servers(),
        otp.open_mailbox(mailbox_size=1) as me,
        trio.open_nursery() as nursery,
    ):
        reader = BackgroundCall(nursery, receive_five)
        await A.call(Counter.run_function, send_numbers, me)
    assert reader.result == [0, 1, 2, 3, 4]


async def test_server_stopping_its_caller_is_not_deadlock():
    async def request_own_stop():
        await A.call(Counter.run_function, otp.stop, otp.self_pid(), otp.SHUTDOWN)

    async with open_servers():
        server = A.pid
        assert await otp.spawn(request_own_stop).wait() is otp.SHUTDOWN
        assert (await A.call(Counter.get_value), A.pid) == (0, server)


async def test_self_call_from_mailbox_block_in_handler_raises_deadlock():
    async def call_from_mailbox_block():
        async with otp.open_mailbox():
            return await capture_result(A.call(Counter.get_value))

    async with open_servers():
        assert isinstance(await A.call(Counter.run_function, call_from_mailbox_block), otp.Deadlock)


@pytest.mark.parametrize("child_count", [32, 33, 500])
@pytest.mark.parametrize("pool_calls_first", [False, True])
async def test_cycle_through_wait_for_many_children_raises_deadlock(child_count, pool_calls_first):
    """The cycle is root -> pool -> one of its children -> a -> root."""
    results = []

    class Member(Counter):
        async def terminate(self, reason):
            if self.value == 0:
                await trio.sleep(0 if pool_calls_first else 1)
                results.append(await capture_result(A.call(Counter.increment, timeout=math.inf)))
            await trio.sleep(3)

    async def wait_for_root(supervisor):
        await trio.sleep(0.5)
        results.append(await capture_result(supervisor.start_child(Counter)))

    members = [otp.child(Member, index, shutdown=math.inf) for index in range(child_count)]
    children = [otp.child(Counter, name="a"), otp.dynamic_supervisor(members, name="pool")]
    async with otp.open_supervisor(children) as supervisor:
        A.cast(Counter.run_function, wait_for_root, supervisor)
        await supervisor.terminate_child("pool")
    assert [isinstance(result, otp.Deadlock) for result in results].count(True) == 1
    assert trio.current_time() < 4.1


# Tasks with results


@pytest.mark.parametrize("task_count", [1, 2, 5])
@pytest.mark.parametrize("has_nursery", [False, True])
async def test_cycle_of_get_result_raises_deadlock_in_one_task(task_count, has_nursery):
    errors = []

    async def wait_for_next_task(index):
        async with trio.open_nursery() if has_nursery else contextlib.nullcontext():
            try:
                await tasks[(index + 1) % task_count].get_result()
            except otp.Deadlock as error:
                errors.append(error)

    async with otp.open_supervisor() as sup:
        tasks = [sup.start_task(wait_for_next_task, index) for index in range(task_count)]
    (error,) = errors
    assert str(error).count("->") == task_count
    assert trio.current_time() == 0


@pytest.mark.parametrize(
    ("call_delay", "wait_delay", "expected_types"),
    [(1, 2, (otp.Deadlock, int)), (2, 1, (otp.Deadlock, otp.Deadlock))],
)
async def test_server_that_waits_for_task_that_calls_it(call_delay, wait_delay, expected_types):
    async def call_server():
        await trio.sleep(call_delay)
        return await capture_result(A.call(Counter.get_value))

    async def wait_for_task():
        await trio.sleep(wait_delay)
        return await capture_result(task.get_result())

    async with open_servers() as sup:
        task = sup.start_task(call_server)
        results = await A.call(Counter.run_function, wait_for_task), await task.get_result()
    assert tuple(map(type, results)) == expected_types
    assert trio.current_time() == 2


async def test_cancelled_get_result_leaves_no_edge_or_listener():
    async def call_server():
        await trio.sleep(2)
        return await A.call(Counter.increment)

    async def poll_task():
        with trio.move_on_after(1):
            await task.get_result()
        assert list(task.pid._endpoint.relations.exit_listeners) == [task]
        await trio.sleep(2)

    async with open_servers() as sup:
        task = sup.start_task(call_server)
        await A.call(Counter.run_function, poll_task)
        assert await task.get_result() == 1


async def test_get_result_in_child_task_does_not_block_its_process():
    async def wait_in_child_task():
        async with trio.open_nursery() as nursery:
            call = BackgroundCall(nursery, task.get_result)
            await trio.sleep(1)
            nursery.cancel_scope.cancel()
        return call.result

    async with otp.open_supervisor() as sup:
        task = sup.start_task(wait_in_child_task)
        assert await task.get_result() == "pending"


async def call_server_after(seconds):
    await trio.sleep(seconds)
    return await A.call(Counter.get_value, timeout=math.inf)


@pytest.mark.parametrize("consumer_delay", [0, 2])
async def test_map_tasks_whose_tasks_all_call_the_consumer(consumer_delay):
    async def collect_results():
        async with sup.map_tasks(call_server_after, [1] * 5, concurrency=3) as results:
            await trio.sleep(consumer_delay)
            return [type(result.error) async for _, result in results]

    async with open_servers() as sup:
        assert await A.call(Counter.run_function, collect_results) == [otp.Deadlock] * 5


@pytest.mark.parametrize("is_async", [False, True])
async def test_map_tasks_is_not_deadlock_while_another_result_can_arrive(is_async):
    async def call_or_sleep(item):
        return await call_server_after(0) if item == "call" else await trio.sleep(1)

    async def generate_items():
        yield "call"
        await trio.sleep(1)
        yield "sleep"

    async def get_first_item():
        items = generate_items() if is_async else ["call", "sleep"]
        async with sup.map_tasks(call_or_sleep, items, concurrency=2) as results:
            item, _ = await anext(results)
        return item

    async with open_servers() as sup:
        assert await A.call(Counter.run_function, get_first_item) == "sleep"


async def test_cleanup_that_calls_server_that_is_leaving_map_tasks():
    results = []

    async def call_in_cleanup(delay):
        try:
            await trio.sleep_forever()
        finally:
            with otp.cleanup_scope():
                results.append(await capture_result(call_server_after(delay)))

    async def leave_block():
        async with sup.map_tasks(call_in_cleanup, [0, 1], concurrency=2):
            await trio.sleep(1)

    async with open_servers() as sup:
        await A.call(Counter.run_function, leave_block)
    assert list(map(type, results)) == [otp.Deadlock] * 2
    assert trio.current_time() == 2


async def test_deeply_nested_map_tasks_does_not_exhaust_the_stack():
    async def recurse(depth):
        if not depth:
            return await trio.sleep(2)
        async with sup.map_tasks(recurse, [depth - 1], concurrency=1) as results:
            _, result = await anext(results)
            return result.unwrap()

    async with open_servers() as sup:
        task = sup.start_task(recurse, 600)
        await trio.sleep(1)
        assert await A.call(Counter.run_function, task.get_result) is None


async def poll_task_result(sup):
    task = sup.start_task(call_server_after, 0.5)
    with trio.move_on_after(1):
        await task.get_result()
    return task.get_result


async def poll_map_result(results):
    with trio.move_on_after(1):
        await anext(results)


async def test_get_result_with_deadline_is_not_deadlock():
    async with open_servers() as sup:
        get_result = await A.call(Counter.run_function, poll_task_result, sup)
        assert await get_result() == 0
    assert trio.current_time() == 1


async def test_wait_for_map_result_with_deadline_is_not_deadlock():
    async with (
        open_servers() as sup,
        sup.map_tasks(call_server_after, [0.5], concurrency=1) as results,
    ):
        await A.call(Counter.run_function, poll_map_result, results)
        _, result = await anext(results)
        assert result.unwrap() == 0
    assert trio.current_time() == 1


async def test_task_stopping_process_that_waits_in_move_on_at_stop_is_not_deadlock():
    async def stop_waiter():
        await trio.sleep(1)
        await otp.stop(waiter)
        return waiter.alive

    async def wait_until_stop():
        with otp.move_on_at_stop():
            await task.get_result()

    async with otp.open_supervisor() as sup:
        task = sup.start_task(stop_waiter)
        waiter = (await sup.start_child(otp.child(wait_until_stop, restart="temporary"))).pid
        assert await task.get_result() is False


async def send_two_numbers(pid):
    await otp.send_wait(pid, 1)
    await otp.send_wait(pid, 2)


async def test_reader_started_after_sender_blocked_is_not_deadlock():
    async def receive_after_delay():
        await trio.sleep(1)
        await otp.receive()

    async def wait_for_sender():
        async with otp.open_mailbox(mailbox_size=1) as me:
            task = sup.start_task(send_two_numbers, me)
            await wait_all_tasks_blocked()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(receive_after_delay)
                await task.get_result()
            return await otp.receive()

    async with otp.open_supervisor() as sup:
        assert await sup.start_task(wait_for_sender).get_result() == 2


async def test_nursery_closed_after_sender_blocked_raises_deadlock():
    async def wait_for_sender():
        async with otp.open_mailbox(mailbox_size=1) as me:
            async with trio.open_nursery():
                task = sup.start_task(send_two_numbers, me)
                await wait_all_tasks_blocked()
            error = await capture_result(task.get_result())
            return type(error), await otp.receive(), await otp.receive()

    # In a task, because the body of a test has a deadline.
    async with otp.open_supervisor() as sup:
        assert await sup.start_task(wait_for_sender).get_result() == (otp.Deadlock, 1, 2)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("is_cycle", [False, True])
async def test_search_cost_is_linear_as_map_tasks_block_in_turn(direction, is_cycle, monkeypatch):
    task_count, visit_count = 300, 0
    is_blocked = deadlock._is_blocked

    def count_visit(*args):
        nonlocal visit_count
        visit_count += 1
        return is_blocked(*args)

    async def call_unless_last(delay):
        await (call_server_after if is_cycle or delay < task_count else trio.sleep)(delay)

    async def get_first_result():
        delays = range(1, task_count + 1)[::direction]
        async with sup.map_tasks(call_unless_last, delays, concurrency=task_count) as results:
            return await anext(results)

    monkeypatch.setattr(deadlock, "_is_blocked", count_visit)
    async with open_servers() as sup:
        delay, result = await A.call(Counter.run_function, get_first_result, timeout=math.inf)
    assert delay == task_count
    assert isinstance(getattr(result, "error", None), otp.Deadlock) == is_cycle
    assert visit_count < 10 * task_count
