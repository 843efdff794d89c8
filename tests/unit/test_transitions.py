"""The state machines of a process and of a supervisor's child."""

import itertools
import types
import typing

import pytest

import trio_otp as otp
from tests.helpers.actors import Counter
from trio_otp._process import states
from trio_otp._process.process import Process
from trio_otp._process.states import Status, StopPhase
from trio_otp._supervisor import child as child_module
from trio_otp._supervisor.child import Child

PROCESS_TABLE, CHILD_TABLE = states.STATUS_TRANSITIONS, child_module.STATUS_TRANSITIONS
PUBLIC_STATUSES = set(typing.get_args(child_module.ChildStatus))


def find_reachable(table, first):
    """Return the statuses that one or more transitions lead to from `first`."""
    reached = list(table[first])
    for status in reached:
        reached += set(table[status]).difference(reached)
    return set(reached)


def find_accepted_transitions(owner_class, statuses):
    accepted = set()
    for source, target in itertools.product(statuses, repeat=2):
        owner = types.SimpleNamespace(status=source)
        try:
            owner_class.transition(owner, target)
        except AssertionError:
            assert owner.status == source
        else:
            assert owner.status == target
            accepted.add((source, target))
    return accepted


def test_process_only_moves_forward_except_into_backoff():
    assert find_accepted_transitions(Process, Status) == {
        (Status.PENDING, Status.BACKOFF),
        (Status.BACKOFF, Status.PENDING),
        (Status.PENDING, Status.STARTING),
        (Status.STARTING, Status.RUNNING),
        *((status, Status.EXITED) for status in Status if status is not Status.EXITED),
    }
    assert PROCESS_TABLE.keys() == set(Status)


def test_stop_phase_never_moves_backward():
    for current, requested in itertools.product(StopPhase, repeat=2):
        process = types.SimpleNamespace(stop_phase=current)
        Process.advance_stop_phase(process, requested)
        assert process.stop_phase is max(current, requested)


def test_child_accepts_only_listed_transitions_and_repeats():
    assert find_accepted_transitions(Child, CHILD_TABLE) == {
        (source, target) for source, targets in CHILD_TABLE.items() for target in (source, *targets)
    }


@pytest.mark.parametrize("status", CHILD_TABLE)
def test_child_can_stop_at_once_and_reach_every_status(status):
    assert "stopped" in (status, *CHILD_TABLE[status])
    assert find_reachable(CHILD_TABLE, status) == CHILD_TABLE.keys()


def test_child_runs_only_after_starting_and_never_starts_with_live_instance():
    def find_sources(target):
        return {source for source, targets in CHILD_TABLE.items() if target in targets}

    assert find_sources("running") == {"starting"}
    assert not find_sources("starting") & {"running", "stopping", "stopping_for_restart"}


def test_every_internal_status_has_public_status():
    child, public_statuses = Child(None, otp.child(Counter), "declared"), set()
    for status in CHILD_TABLE:
        child.status = status
        public_statuses.add(child.public_status)
    assert public_statuses == PUBLIC_STATUSES
