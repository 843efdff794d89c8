"""Cancellation and Ctrl-C, injected at each step of the fixed scenario."""

import gc
import logging
import signal
import sys
from collections import Counter

import pytest
import trio

from tests.helpers.costs import PACKAGE_DIRECTORY
from tests.helpers.scheduling import run_seeded

from . import fixed_scenario
from .model import TreeModel


@pytest.fixture(autouse=True)
def disable_logging(caplog):
    caplog.set_level(logging.CRITICAL, "trio_otp")


def raise_sigint():
    signal.raise_signal(signal.SIGINT)


class InterruptedModel(TreeModel):
    """Calls `interrupt` before each of the given scheduler steps."""

    def __init__(self, steps=(), interrupt=None):
        super().__init__(fixed_scenario.create_tree(), fixed_scenario.OPERATIONS)
        self.steps, self.interrupt, self.step = steps, interrupt, 0

    def before_task_step(self, task):
        self.step += 1
        if self.step in self.steps:
            self.interrupt(self)

    def run_scenario(self):
        """Return the types of the leaf exceptions that `trio.run` raises."""
        leaves = []
        try:
            run_seeded(self.run, 0, instruments=[self])
        except BaseException as error:
            leaves = [error]
        for leaf in leaves:
            leaves += getattr(leaf, "exceptions", ())
        assert self.violations == []
        return {type(leaf) for leaf in leaves if not isinstance(leaf, BaseExceptionGroup)}


def get_step_range():
    baseline = InterruptedModel()
    assert baseline.run_scenario() == set()
    assert baseline.start_counts["db"] == 4
    assert baseline.start_counts["key"] == 3
    return range(1, baseline.step + 1)


def test_cancellation_at_every_step_preserves_invariants():
    for step in get_step_range():
        assert InterruptedModel([step], TreeModel.cancel).run_scenario() == set(), step


@pytest.mark.parametrize("second_signal_offset", [None, 1, 7])
def test_sigint_at_every_step_raises_keyboard_interrupt(second_signal_offset):
    for step in get_step_range():
        steps = [step] if second_signal_offset is None else [step, step + second_signal_offset]
        assert InterruptedModel(steps, lambda model: raise_sigint()).run_scenario() == {
            KeyboardInterrupt
        }, step


# SIGINT can arrive between the creation of a coroutine and its await, as in any program.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_sigint_on_every_unprotected_line_raises_keyboard_interrupt():
    """Between steps, SIGINT is delivered to the main task. On these lines it raises directly."""

    def run_traced(target):
        visits = Counter()

        def trace(frame, event, arg):
            code = frame.f_code
            if not (
                code is target[0][0] if target else code.co_filename.startswith(PACKAGE_DIRECTORY)
            ):
                return None
            if event == "line" and not trio.lowlevel.currently_ki_protected():
                line = (code, frame.f_lineno)
                visits[line] += 1
                if (line, visits[line]) == target:
                    raise_sigint()
            return trace

        model, previous = InterruptedModel(), sys.gettrace()
        sys.settrace(trace)
        try:
            return model.run_scenario(), visits
        finally:
            sys.settrace(previous)

    get_step_range()  # fills the caches, so that every run executes the same lines
    _, visits = run_traced(None)
    assert len(visits) > 100
    for line, count in visits.items():
        for visit in {1, (count + 1) // 2}:
            assert run_traced((line, visit))[0] == {KeyboardInterrupt}, (line, visit)
    gc.collect()
