import ast

import pytest

from .mutate import TARGETS, list_mutations, render_mutant


def test_targets_name_only_existing_functions():
    assert {file_name for file_name, *_ in list_mutations(TARGETS)} == TARGETS.keys()


def test_list_mutations_with_unknown_name_raises():
    with pytest.raises(LookupError, match="missing_function"):
        list_mutations({"_supervisor/policy.py": "missing_function"})
    with pytest.raises(FileNotFoundError):
        list_mutations({"missing_file.py": None})
    with pytest.raises(LookupError, match="py:99999"):
        list_mutations({"_supervisor/policy.py": None}, ["policy.py:99999"])


def test_render_mutant_changes_source_and_restores_tree():
    for _, tree, node, _, attributes in list_mutations({"_supervisor/policy.py": None}):
        original_source = ast.unparse(tree)
        assert render_mutant(tree, node, attributes) != original_source
        assert ast.unparse(tree) == original_source
