"""Elixir's recordings, played against isolated servers.

Each server costs the start of an interpreter, so by default only the directed `GenServer` scenarios
are played. `TRIO_OTP_ISOLATED_SCENARIOS` is a regular expression for the ids, and the long run is
`gen_server|process`.
"""

import os
import re

import pytest
import trio

from tests.conformance import test_conformance as local
from tests.conformance.player import describe_mismatch

from .conformance import ParentRunner

ID_PATTERN = os.environ.get("TRIO_OTP_ISOLATED_SCENARIOS", "gen_server/(?!random)")
SCENARIOS = local.load_scenarios(local.BUNDLED_DIRECTORY)

STARTED_PROCESS = "a process that an isolated server has started ends with it"
STARTED_TIMER = "a timer that an isolated server has started ends with it"
CANCELLED_TIMER = "a timer cannot be cancelled from another OS process"
# Scenario id: (the first step that differs from Elixir, the reason).
KNOWN_DIFFERENCES = local.KNOWN_DIFFERENCES | {
    "gen_server/call_deadlock": (None, "a call cycle across OS processes times out, as in Elixir"),
    "process/link_to_dead": (2, "a link to an exited process in another OS process is a signal"),
    "process/parent_kill": (2, STARTED_PROCESS),
    "process/parent_normal": (2, STARTED_PROCESS),
    "process/parent_unlinked": (2, STARTED_PROCESS),
    "process/random_1_3": (10, CANCELLED_TIMER),
    "process/random_1_8": (7, STARTED_TIMER),
    "process/random_1_9": (13, STARTED_TIMER),
    "process/random_1_13": (7, CANCELLED_TIMER),
    "process/random_1_19": (9, STARTED_PROCESS),
    "process/random_1_35": (7, STARTED_PROCESS),
    "process/random_1_40": (7, STARTED_TIMER),
    "process/random_1_46": (7, STARTED_PROCESS),
    "process/start_has_no_parent": (2, STARTED_PROCESS),
    "process/timer_lifetime": (3, CANCELLED_TIMER),
    "process/timers": (2, CANCELLED_TIMER),
}
# It may also match: an exit signal that passes along two links races with the stop of the rest.
RACING_SCENARIO_ID = "process/random_1_35"


def find_first_mismatch(scenario):
    runner = ParentRunner(scenario)
    trio.run(runner.run, clock=runner.clock)
    for step, records in enumerate(zip(runner.records, scenario["expect"], strict=True)):
        if description := describe_mismatch(*records):
            return step, description
    return None, None


@pytest.mark.parametrize(
    "scenario",
    [scenario for scenario in SCENARIOS if re.match(ID_PATTERN, scenario["id"])],
    ids=lambda scenario: scenario["id"],
)
def test_scenario_matches_elixir_except_for_known_difference(scenario):
    expected_step, _ = KNOWN_DIFFERENCES.get(scenario["id"], (None, None))
    step, description = find_first_mismatch(scenario)
    expected_steps = (
        {expected_step, None} if scenario["id"] == RACING_SCENARIO_ID else {expected_step}
    )
    assert step in expected_steps, description or "it matches Elixir"


def test_known_differences_name_only_bundled_scenarios():
    assert KNOWN_DIFFERENCES.keys() <= {scenario["id"] for scenario in SCENARIOS}
