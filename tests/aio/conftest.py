"""Runs each async test of this directory in an asyncio task, once on asyncio and once on uvloop."""

import asyncio
import inspect

import pytest
import uvloop
from trio.lowlevel import in_trio_run

from ..helpers.waiting import TIMEOUT_SECONDS


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def loop_factory(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector, name, obj):
    if name.startswith("test_") and inspect.iscoroutinefunction(obj):
        setattr(collector.obj, name, sync_test := make_sync_test(obj))
        return collector.ihook.pytest_pycollect_makeitem(
            collector=collector, name=name, obj=sync_test
        )
    return None


def make_sync_test(test):
    def run_test(loop_factory, **arguments):
        callback_errors = []
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.get_loop().set_exception_handler(lambda _, error: callback_errors.append(error))
            runner.run(asyncio.wait_for(test(**arguments), TIMEOUT_SECONDS))
            assert not in_trio_run()
            assert not asyncio.all_tasks(runner.get_loop())
        assert callback_errors == []

    names = ["loop_factory", *inspect.signature(test).parameters]
    run_test.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    )
    run_test.pytestmark = getattr(test, "pytestmark", [])
    return run_test
