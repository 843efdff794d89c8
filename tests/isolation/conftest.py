import os
import signal
import threading

import pytest

from .inspection import get_child_pids

HANG_SECONDS = 900


@pytest.fixture(autouse=True)
def assert_no_os_process_is_left():
    """It also ends a test that waits for a child forever, since a `MockClock` has no timeouts."""
    earlier_pids, killed_pids = get_child_pids(), []

    def kill_children():
        killed_pids.extend(get_child_pids() - earlier_pids)
        for pid in killed_pids:
            os.kill(pid, signal.SIGKILL)

    timer = threading.Timer(HANG_SECONDS, kill_children)
    timer.start()
    yield
    timer.cancel()
    timer.join()
    assert killed_pids == [] and get_child_pids() <= earlier_pids
