"""Real signals at random times during startup, normal operation, restart and shutdown.

TRIO_OTP_SIGNALS sets the number of applications that are started and signalled.
"""

import os
import random
import signal
import time
from pathlib import Path

import pytest

from ..helpers.subprocesses import start_python

APPLICATION_PATH = Path(__file__).with_name("signalled_app.py")
ROUND_COUNT = int(os.environ.get("TRIO_OTP_SIGNALS", "24"))


@pytest.mark.parametrize("seed", range(ROUND_COUNT))
def test_signal_at_a_random_time_stops_every_started_server(seed):
    rng = random.Random(seed)
    mode = ["run", "plain", "run", "wait"][seed % 4]
    number = signal.SIGINT if mode == "plain" else rng.choice([signal.SIGINT, signal.SIGTERM])
    is_sent_twice = rng.random() < 0.3
    with start_python(APPLICATION_PATH, mode) as application:
        # `supervisor.wait` handles signals only after startup, which a restart proves complete.
        application.wait_for_line("-b" if mode == "wait" else "booting")
        time.sleep(rng.uniform(0, 0.03))  # The assertions hold for any delay.
        application.send_signal(number)
        if is_sent_twice:
            time.sleep(rng.uniform(0, 0.005))
            application.send_signal(number)
        status, _, log = application.wait_for_exit()

    assert not any(text in log for text in ("Internal", "corrupted", "raised while")), log
    if is_sent_twice and mode != "run":
        return  # The second signal kills the tree, or reaches Python's own handler.
    if mode == "plain":
        assert log.splitlines()[-1:] == ["KeyboardInterrupt"], log
    elif status == 1 and mode == "run":
        # One of the intended crashes occurred during the stop.
        assert log.startswith("the application stopped with 1 crash(es)"), log
    else:
        assert (status, log) == (0, "")
    records = application.stdout.split()[1:]
    unmatched_count = sum(
        abs(records.count("+" + label) - records.count("-" + label)) for label in "abc"
    )
    # An unhandled KeyboardInterrupt can be raised inside one server's `init` or `terminate`.
    assert unmatched_count <= (mode == "plain"), records
    assert records[-1:] in ([], ["-a"]) or mode == "plain", records
