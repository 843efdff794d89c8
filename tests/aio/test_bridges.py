"""`run_asyncio` and `run_trio`."""

import asyncio
import contextvars

import pytest
import trio
import trio.lowlevel

import trio_otp as otp
from trio_otp import aio

from ..helpers.actors import Counter, capture_result, raise_error
from .servers import COUNTER, counter


def run_asyncio_in_handler(function, *args):
    return counter.call(Counter.run_function, aio.run_asyncio, function, *args)


async def test_results_errors_and_context_cross_in_both_directions():
    variable = contextvars.ContextVar("variable")
    error = KeyError("key")

    async def get_variable():
        await asyncio.sleep(0)
        return variable.get()

    async def fail():
        raise error

    variable.set("outer")
    assert await aio.run_trio(aio.run_asyncio, get_variable) == "outer"
    assert await capture_result(aio.run_trio(raise_error, error)) is error
    assert await capture_result(aio.run_trio(aio.run_asyncio, fail)) is error


async def test_eager_task_factory_does_not_run_asyncio_code_in_a_trio_task():
    async def is_in_trio_task():
        return trio.lowlevel.in_trio_task()

    # Python 3.11 has only the default factory.
    asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", None))
    async with aio.open_supervisor([COUNTER]):
        assert await run_asyncio_in_handler(is_in_trio_task) is False


async def test_function_may_return_a_future():
    assert await aio.run_trio(aio.run_asyncio, asyncio.gather, asyncio.sleep(0, "a")) == ["a"]


async def test_trio_timeout_cancels_asyncio_and_waits_for_its_cleanup():
    log, scope = [], trio.CancelScope()

    async def sleep_in_asyncio():
        try:
            scope.relative_deadline = 0.01  # Set here, so that it cannot expire before the start.
            await asyncio.sleep(3600)
        finally:
            await asyncio.sleep(0.01)
            log.append("cleanup")

    async def time_out():
        with scope:
            await aio.run_asyncio(sleep_in_asyncio)
        log.append(scope.cancelled_caught)

    await aio.run_trio(time_out)
    assert log == ["cleanup", True]


async def test_asyncio_timeout_cancels_trio_and_waits_for_its_cleanup():
    log, loop = [], asyncio.get_running_loop()

    async def sleep_in_trio():
        try:
            timeout.reschedule(loop.time() + 0.01)  # It cannot expire before the start.
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.01)
            log.append("cleanup")

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            await aio.run_trio(sleep_in_trio)
    assert log == ["cleanup"]


async def test_cancelled_scope_does_not_start_the_asyncio_function():
    calls = []

    async def run_cancelled():
        with trio.CancelScope() as scope:
            scope.cancel()
            await aio.run_asyncio(calls.append, "called")
        return scope.cancelled_caught

    assert await aio.run_trio(run_cancelled)
    assert calls == []


async def test_cancellation_by_other_asyncio_code_is_an_error_in_trio():
    async def cancel_self():
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    with pytest.raises(RuntimeError, match="cancel_self was cancelled, but its caller was not"):
        await aio.run_trio(aio.run_asyncio, cancel_self)


@pytest.mark.parametrize("shutdown", [0.01, "brutal_kill"])
async def test_kill_cancels_asyncio_cleanup_that_hangs(shutdown):
    has_begun = asyncio.Event()

    async def hang_in_cleanup():
        try:
            has_begun.set()
            await asyncio.sleep(3600)
        finally:
            await asyncio.sleep(3600)

    spec = otp.child(aio.run_asyncio, hang_in_cleanup, name="child", shutdown=shutdown)
    async with aio.open_supervisor([spec]):
        await has_begun.wait()
        pid = otp.whereis("child")
    assert not pid.alive


async def test_asyncio_task_has_the_identity_of_the_handler():
    async def get_pid():
        return otp.self_pid()

    async with aio.open_supervisor([COUNTER]):
        assert await run_asyncio_in_handler(get_pid) is counter.pid


async def test_call_back_to_the_awaiting_server_is_a_deadlock():
    other = Counter.ref("other")

    async def call_directly():
        return await capture_result(counter.call(Counter.get_value))

    async def call_through_other_server():
        return await other.call(Counter.run_function, call_directly)

    async with aio.open_supervisor([COUNTER, otp.child(Counter, name="other")]):
        assert isinstance(await run_asyncio_in_handler(call_directly), otp.Deadlock)
        error = await run_asyncio_in_handler(call_through_other_server)
        assert "root/other -> root/counter -> root/other" in str(error)
        assert await run_asyncio_in_handler(other.call, Counter.increment, 1) == 1


async def test_background_task_of_a_handler_can_call_its_server():
    async def start_background_call():
        task = asyncio.create_task(counter.call(Counter.increment, 1))
        await asyncio.sleep(0)  # The task sends its request while the handler is waiting.
        return [task]

    async with aio.open_supervisor([COUNTER]):
        [task] = await run_asyncio_in_handler(start_background_call)
        assert await task == 1


async def enter_asyncio_timeout():
    async with asyncio.timeout(1):
        await asyncio.sleep(0)


@pytest.mark.parametrize("function", [lambda: asyncio.sleep(0.001), enter_asyncio_timeout])
async def test_asyncio_code_in_a_handler_gets_an_error_that_names_run_asyncio(function):
    async with aio.open_supervisor([COUNTER]):
        with pytest.raises(otp.ProcessExited) as exited:
            await counter.call(Counter.run_function, function)
    assert "aio.run_asyncio(function" in str(exited.value.reason)
    assert "run_asyncio" in str(exited.value)


async def test_wrong_arguments_and_wrong_side_are_explained():
    with pytest.raises(TypeError, match=r"write run_trio\(function, \*args\)"):
        await aio.run_trio(raise_error())
    with pytest.raises(TypeError, match=r"write run_asyncio\(function, \*args\)"):
        await aio.run_trio(aio.run_asyncio, asyncio.sleep(0))
    with pytest.raises(TypeError, match="requires an async function, but int returned"):
        await aio.run_trio(aio.run_asyncio, int)
    with pytest.raises(RuntimeError, match="await the function directly"):
        await aio.run_asyncio(asyncio.sleep, 0)
    with pytest.raises(RuntimeError, match="await the function directly"):
        await aio.run_trio(aio.run_trio, trio.sleep, 0)


def test_run_asyncio_under_trio_run_says_how_to_host_the_tree():
    with pytest.raises(RuntimeError, match=r"aio\.run, .*--asyncio"):
        trio.run(aio.run_asyncio, asyncio.sleep, 0)


async def test_result_and_exit_reason_are_available_after_the_last_block():
    async with aio.open_supervisor([COUNTER]) as sup:
        task = sup.start_task(aio.run_asyncio, asyncio.sleep, 0, "value")
        pid = counter.pid
    assert await task.get_result() == "value"
    assert await pid.wait() is otp.SHUTDOWN


async def test_asyncio_awaitable_in_run_trio_or_a_task_gets_an_error_that_names_run_asyncio():
    async def await_asyncio():
        await asyncio.sleep(0.001)

    with pytest.raises(TypeError, match="run_asyncio"):
        await aio.run_trio(await_asyncio)
    async with aio.open_supervisor() as sup:
        with pytest.raises(TypeError, match="run_asyncio"):
            await sup.start_task(await_asyncio).get_result()


async def test_trio_function_in_run_asyncio_gets_an_error_that_names_run_trio():
    with pytest.raises(RuntimeError, match="trio code cannot run in an asyncio task"):
        await aio.run_trio(aio.run_asyncio, trio.sleep, 1)
