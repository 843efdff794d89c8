"""The pytest plugin. It has one fixture and no hooks, so it does nothing until a test uses it."""

from __future__ import annotations

from collections.abc import AsyncIterator

import pytest

from .._supervisor.context_managers import open_supervisor
from .._supervisor.refs import SupervisorRef
from ._crashes import fail_on_crash
from ._idle import wait_until_idle

# High enough for any test's kills, and low enough to end a crash loop that the test allows.
_MAX_RESTARTS = 1000


# A plain fixture, so that pytest-trio need not be installed. It runs those of a trio test.
@pytest.fixture
async def supervisor() -> AsyncIterator[SupervisorRef]:
    """An empty one-for-one supervisor, whose children are stopped after the test, pass or fail.

    The test runs under `fail_on_crash`.
    """
    __tracebackhide__ = True
    with fail_on_crash():
        async with open_supervisor(max_restarts=_MAX_RESTARTS) as root:
            yield root
            await wait_until_idle()  # The test's last cast may be the one that crashes a server.
            if root.pid is not None:
                await root.stop()  # Exiting the block would wait for tasks that never end.
