import random

import pytest

import trio_otp as otp
from tests.helpers.actors import Counter
from trio_otp._process.endpoint import Pid
from trio_otp._process.null_endpoint import NullEndpoint
from trio_otp._supervisor.child import Child
from trio_otp._supervisor.child_table import ChildTable


def add_child(table, spec, role="added"):
    table.add(child := Child(None, spec, role))
    return child


@pytest.mark.parametrize("indexes_default_ids", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_order_index_and_counts_match_list(seed, indexes_default_ids):
    rng, expected = random.Random(seed), []
    table = ChildTable(indexes_default_ids=indexes_default_ids)
    for _ in range(400):
        child_type = rng.choice(["worker", "supervisor"])
        if not expected or rng.random() < 0.4:
            spec = otp.child(Counter, id=rng.choice([Counter, "a", "b"]), type=child_type)
            expected.append(add_child(table, spec, rng.choice(["added", "task", "unordered_task"])))
        elif rng.random() < 0.3:
            child = rng.choice(expected)
            table.set_spec(child, otp.child(child.spec, type=child_type))
        else:
            table.remove(child := expected.pop(rng.randrange(len(expected))))
            assert child not in table
        assert (list(table), len(table)) == (expected, len(expected))
        # Among the children that share an id, the oldest is found.
        assert table.by_id == {
            child.spec.id: child
            for child in reversed(expected)
            if indexes_default_ids or child.spec.id is not Counter
        }
        assert table.supervisor_count == sum(child.spec.type == "supervisor" for child in expected)
        assert table.task_count == sum(child.role != "added" for child in expected)
    for child in expected:
        table.remove(child)
    assert (table.by_id, table._duplicate_ids) == ({}, {})


def test_move_to_front_keeps_order_of_other_children():
    table = ChildTable(indexes_default_ids=True)
    children = {id: add_child(table, otp.child(Counter, id=id)) for id in "abcd"}
    table.move_to_front([children["d"], children["b"]])
    assert [child.spec.id for child in table] == list("dbac")


def test_set_spec_counts_significant_child_unless_it_is_stopped():
    table = ChildTable(indexes_default_ids=True)
    child = add_child(table, ordinary := otp.child(Counter, restart="transient"))
    significant = otp.child(ordinary, significant=True)
    table.set_spec(child, significant)
    assert table.significant_children == {child}
    table.set_spec(child, ordinary)
    assert table.significant_children == set()
    child.transition("stopped")
    table.set_spec(child, significant)
    assert table.significant_children == set()


def test_only_latest_previous_pid_finds_child():
    table = ChildTable(indexes_default_ids=True)
    child = add_child(table, otp.child(Counter))
    pids = [Pid(NullEndpoint("", "exited"), number) for number in (1, 2)]
    for current_pid in (*pids, None):
        table.set_previous_pid(child, current_pid)
        assert [table.find_by_address(pid) for pid in pids] == [
            child if pid is current_pid else None for pid in pids
        ]


def test_ref_finds_child_only_while_it_is_in_table():
    table = ChildTable(indexes_default_ids=True)
    ref = otp.Ref(child := add_child(table, otp.child(Counter)), Counter)
    assert table.find_by_address(ref) is child
    assert ChildTable(indexes_default_ids=True).find_by_address(ref) is None
    table.remove(child)
    assert table.find_by_address(ref) is None
