"""Every recording of real Elixir must match, under each of several scheduler orders."""

import json
import os
from pathlib import Path

import pytest

from tests.helpers.scheduling import run_seeded

from .player import ScenarioRunner, describe_mismatch

BUNDLED_DIRECTORY = Path(__file__).parent / "scenarios"
SCENARIO_DIRECTORY = Path(os.environ.get("TRIO_OTP_SCENARIOS", BUNDLED_DIRECTORY))
SCHEDULER_SEEDS = range(4)

QUEUED_WHICH_CHILDREN = "which_children returns immediately; Elixir's waits in the mailbox"
# Scenario id: (the first step that differs from Elixir, the reason).
KNOWN_DIFFERENCES = {
    "gen_server/call_deadlock": (1, "a call cycle raises Deadlock instead of timing out"),
    "gen_server/init_refuses_linked_plain": (4, "a failed start_link raises and sends no signal"),
    "process/quirk_own_parent": (1, "an unlinked server is not its own parent"),
    "supervisor/random_1_87": (10, "a dynamic supervisor handles requests concurrently"),
    "supervisor/restarting_status": (2, QUEUED_WHICH_CHILDREN),
    "supervisor/strategy_required": (0, "strategy has a default"),
}


def load_scenarios(directory):
    scenarios = [
        json.loads(line)
        for file in sorted(directory.glob("*.jsonl"))
        for line in file.read_text().splitlines()
        if line.strip()
    ]
    assert scenarios, f"no scenarios in {directory}/*.jsonl"
    return scenarios


def find_first_mismatch(scenario, seed, **runner_options):
    """Return the index and description of the first step that differs, or `(None, None)`."""
    runner = ScenarioRunner(scenario, **runner_options)
    run_seeded(runner.run, seed)
    for step, records in enumerate(zip(runner.records, scenario["expect"], strict=True)):
        if description := describe_mismatch(*records):
            return step, description
    return None, None


@pytest.mark.parametrize(
    "server_options", [{}, {"hibernate_after": 0}], ids=["awake", "hibernating"]
)
@pytest.mark.parametrize(
    "scenario", load_scenarios(SCENARIO_DIRECTORY), ids=lambda scenario: scenario["id"]
)
def test_scenario_matches_elixir_except_for_known_difference(scenario, server_options):
    expected_step, reason = KNOWN_DIFFERENCES.get(scenario["id"], (None, None))
    for seed in SCHEDULER_SEEDS:
        step, description = find_first_mismatch(scenario, seed, server_options=server_options)
        assert step == expected_step, f"seed {seed}: {description or 'matches Elixir'}"
        if reason == QUEUED_WHICH_CHILDREN:
            # With the query queued, the remaining steps can be compared too.
            assert find_first_mismatch(
                scenario, seed, queue_which_children=True, server_options=server_options
            ) == (None, None)


def test_known_differences_name_only_bundled_scenarios():
    scenario_ids = {scenario["id"] for scenario in load_scenarios(BUNDLED_DIRECTORY)}
    assert KNOWN_DIFFERENCES.keys() <= scenario_ids
