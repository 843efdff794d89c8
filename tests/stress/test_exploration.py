"""Random trees, overlapping random operations, faulty user code, and a seeded scheduler.

TRIO_OTP_CASES sets how many cases run, and TRIO_OTP_SEED which ones.
"""

import copy
import dataclasses
import logging
import math
import os

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import trio_otp as otp
from tests.helpers.faults import LOGGING_FAULTS
from tests.helpers.scheduling import run_seeded

from .actors import FUNCTION_KINDS, PARENT_KINDS, SERVER_KINDS, Node
from .model import HOOK_FAULTS, TreeModel

# An int is a number of checkpoints, and a float a number of seconds.
DELAYS = [0, 0, 0, 1, 1, 2, 3, 5, 0.1, 0.3, 1.0, 4.0]
ACTIONS = ["reply", "sleep", "crash", "crash", "stop", "timeout", "hibernate", "defer"]
ACTIONS += ["failing_helper", "relay", "relay", "link"]
# Each rule draws one seed and derives its parameters from it, which is many times faster.
random_generators = st.randoms(use_true_random=True)
has_servers = precondition(lambda self: self.get_labels(SERVER_KINDS))


class Exploration(RuleBasedStateMachine):
    """The rules record a tree and its operations; `teardown` runs them in one `trio.run`."""

    def __init__(self):
        super().__init__()
        self.nodes, self.parents, self.operations = {}, {}, []

    def get_labels(self, kinds):
        return [label for label, node in self.nodes.items() if node.kind in kinds]

    def create_node(self, rng, parent, depth):
        leaf_kinds = [*SERVER_KINDS, *FUNCTION_KINDS, "server", "keyed", "keyed"]
        kind = rng.choice([*leaf_kinds, *(PARENT_KINDS if depth < 2 else ())])
        return self.create_node_of_kind(rng, kind, parent, depth)

    def create_node_of_kind(self, rng, kind, parent, depth):
        node = Node(f"{kind}{len(self.nodes)}", kind)
        self.nodes[node.label], self.parents[node.label] = node, parent
        node.start_seconds, node.stop_seconds = rng.choice([0, 0, 0.5]), rng.choice([0, 0.5, 9])
        node.failed_starts = rng.choice([(), (), (), (), (2,), (2, 3)])
        options = node.options
        options["restart"] = rng.choice(["permanent", "permanent", "transient", "temporary"])
        if options["restart"] != "temporary" and rng.random() < 0.3:
            options["backoff"] = otp.Backoff(0.3, 2, jitter=0, max_attempts=rng.choice([None, 2]))
            node.failed_starts = rng.choice([(), (1,), (1, 2, 3), (2, 3)])
        if rng.random() < 0.6:
            options["shutdown"] = rng.choice(["brutal_kill", 0, 1, 3])
        if kind in SERVER_KINDS:
            options["trap_exit"] = rng.random() < 0.2
            if rng.random() < 0.3:
                options["graceful"] = False
            if rng.random() < 0.2:
                options["handler_timeout"] = 0.65  # less than the "sleep" action takes
            if rng.random() < 0.4:
                options["mailbox_size"] = rng.choice([1, 2])
                options["on_full"] = rng.choice(["raise", "raise", "drop_oldest", "kill"])
            if rng.random() < 0.5:
                options["hibernate_after"] = rng.choice([0, 0, 0.1, 0.3])
            if rng.random() < 0.1:
                options["idle_timeout"] = 4
            options["keep_mailbox"] = rng.random() < 0.4
        if kind == "keyed":
            self.add_keys(rng, node)
        if kind in PARENT_KINDS:
            self.add_children(rng, node, depth + 1)
        return node

    def add_keys(self, rng, node):
        node.policy = {
            "passivate_after": rng.choice([0, 0.1, 0.3, 1, math.inf]),
            "max_restarts": rng.choice([1, 30]),
        }
        first = self.create_node_of_kind(rng, rng.choice(SERVER_KINDS), node.label, 0)
        first.keyed_supervisor = node.label
        second = dataclasses.replace(first, label=f"{first.label} b")
        self.nodes[second.label], self.parents[second.label] = second, node.label
        node.children = [first, second]

    def add_children(self, rng, node, depth):
        strategy = rng.choice(["one_for_one", "one_for_all", "rest_for_one"])
        node.policy = {
            "strategy": strategy,
            "max_restarts": rng.choice([1, 3, 30] if depth else [99]),
        }
        if node.kind == "dynamic":
            del node.policy["strategy"]
            node.policy["restart_limit"] = rng.choice(["per_child", "shared"])
        if node.kind != "dynamic" or rng.random() < 0.5:
            node.children = [
                self.create_node(rng, node.label, depth) for _ in range(rng.randint(1, 3))
            ]

    def add_operation(self, rng, *operation):
        self.operations.append((*operation, rng.choice(DELAYS)))

    @initialize(rng=random_generators, scheduler_seed=st.integers(0, 2**16))
    def create_tree(self, rng, scheduler_seed):
        self.scheduler_seed = scheduler_seed
        candidates = [rng.choice(LOGGING_FAULTS), *HOOK_FAULTS, "repr"]
        self.faults = [fault for fault in candidates if rng.random() < 0.2]
        self.root = self.nodes["root"] = Node("root", "supervisor")
        self.add_children(rng, self.root, 0)
        if rng.random() < 0.8:
            self.add_operation(rng, "wait_for_startup")

    def choose_request(self, rng):
        servers = self.get_labels(SERVER_KINDS)
        return rng.choice(servers), rng.choice(ACTIONS), rng.choice(servers)

    @has_servers
    @rule(rng=random_generators)
    def add_calls(self, rng):
        for _ in range(rng.randint(1, 3)):
            limit_kind = rng.choice(["none", "none", "timeout", "cancel"])
            is_concurrent, wait_for_restart = rng.random() < 0.2, rng.random() < 0.3
            label, action, other_label = self.choose_request(rng)
            # A cycle through a concurrent handler is not a deadlock that can be detected.
            self.add_operation(
                rng,
                "call",
                label,
                action,
                other_label,
                limit_kind,
                is_concurrent and action != "relay",
                wait_for_restart,
            )

    @has_servers
    @rule(rng=random_generators)
    def add_casts(self, rng):
        for _ in range(rng.randint(1, 4)):
            if rng.random() < 0.3:
                self.add_operation(
                    rng, "cast_wait", self.choose_request(rng)[0], rng.choice([0.2, 99])
                )
            else:
                self.add_operation(rng, "cast", *self.choose_request(rng), rng.choice("ab"))

    @rule(rng=random_generators)
    def send_exit(self, rng):
        reason = rng.choice([otp.KILL, otp.KILL, otp.SHUTDOWN, "oops"])
        self.add_operation(rng, "send_exit", rng.choice(list(self.nodes)), reason)

    @rule(rng=random_generators)
    def add_child(self, rng):
        parent = rng.choice(self.get_labels(PARENT_KINDS))
        if rng.random() < 0.2:
            self.add_operation(rng, "start_task", parent, rng.random() < 0.5)
            return
        if rng.random() < 0.2:
            self.add_operation(rng, "start_slow_task", parent, rng.choice([0.2, 99]))
            return
        node = self.create_node(rng, parent, 1)
        for _ in range(rng.choice([1, 1, 2])):
            self.add_operation(rng, "add_child", parent, node, rng.random() < 0.6)

    @rule(rng=random_generators)
    def manage_child(self, rng):
        label = rng.choice(list(self.parents))
        for _ in range(rng.randint(1, 2)):
            operation = rng.choice(["terminate_child", "restart_child", "delete_child"])
            self.add_operation(rng, "manage_child", self.parents[label], operation, label)

    @rule(rng=random_generators)
    def send_system_message(self, rng):
        label = rng.choice(self.get_labels((*SERVER_KINDS, "supervisor", "dynamic", "keyed")))
        requests = ["suspend", "resume", "get_status", "log", "change", "failing_change"]
        self.add_operation(rng, "send_system_message", label, rng.choice(requests))

    @rule(rng=random_generators)
    def stop_process(self, rng):
        if rng.random() < 0.1:
            self.add_operation(rng, "cancel")
        else:
            self.add_operation(rng, "stop_process", rng.choice(list(self.parents)))

    def teardown(self):
        if not self.nodes:
            return
        hypothesis.note(
            f"case = {(self.root, self.operations, self.faults, self.scheduler_seed)!r}"
        )
        model = TreeModel(copy.deepcopy(self.root), self.operations, self.faults)
        run_seeded(model.run, self.scheduler_seed, instruments=[model])
        assert model.violations == []


@pytest.fixture(autouse=True)
def disable_logging(caplog):
    caplog.set_level(logging.CRITICAL, "trio_otp")


def test_random_operations_preserve_invariants():
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("TRIO_OTP_CASES", "400")),
        stateful_step_count=16,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    machine = hypothesis.seed(int(os.environ.get("TRIO_OTP_SEED", "0")))(Exploration)
    run_state_machine_as_test(machine, settings=settings)
