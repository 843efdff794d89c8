"""Mutation testing of the restart policy, the stop sequence and the server loop.

`python -m tests.tools.mutate` applies one mutation at a time to a copy of the package, runs the
fast tests against it, and prints each mutation that they do not detect. Arguments of the form
`file` or `file:line` select mutations.
"""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers.subprocesses import PROJECT_ROOT

# File in the package: the names of the functions to mutate, or None for all of them.
TARGETS = {
    "_supervisor/policy.py": None,
    "_supervisor/process.py": "on_child_exited handle_exit_without_restart stop_self "
    "_supervise _kill_remaining_children cancel _begin_shutdown "
    "request_child_stop stop_concurrently",
    "_supervisor/restarts.py": None,
    "_supervisor/static.py": "restart_group restarts_without_siblings _stop_in_reverse "
    "_wait_for_child_start",
    "_supervisor/child_waiter.py": "wait mark_done",
    "_process/process.py": "shut_down record_stop_request cancel cancel_main_task kill "
    "start_shutdown_timer _on_timeout",
    "_server/loop.py": "run_loop _handle_result send_reply apply_action _receive_slow_path "
    "_select_next_message _dequeue_priority_message",
}
OPERATOR_REPLACEMENTS = {
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
}
PYTEST_ARGUMENTS = [
    *("-xq", "-m", "not real_clock", "-p", "no:hypothesispytest", "--tb=no"),
    # Many mutants hang, and each of these tests takes well under this timeout.
    *("-o", "faulthandler_timeout=10", "-o", "faulthandler_exit_on_timeout=true"),
    *("tests/process", "tests/server", "tests/supervisor", "tests/conformance"),
]


def generate_mutations(node):
    """Yield each mutation of `node`, as its description and the attributes to set."""
    if isinstance(node, ast.If | ast.IfExp):
        yield f"negate `{ast.unparse(node.test)}`", {"test": ast.UnaryOp(ast.Not(), node.test)}
    if isinstance(node, ast.BoolOp | ast.BinOp) and type(node.op) in OPERATOR_REPLACEMENTS:
        operator = OPERATOR_REPLACEMENTS[type(node.op)]()
        yield f"replace the operator in `{ast.unparse(node)}`", {"op": operator}
    if isinstance(node, ast.Compare) and type(node.ops[0]) in OPERATOR_REPLACEMENTS:
        operators = [OPERATOR_REPLACEMENTS[type(node.ops[0])](), *node.ops[1:]]
        yield f"shift the boundary in `{ast.unparse(node)}`", {"ops": operators}
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    sets_attribute = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute)
    if (isinstance(node, ast.Expr) or sets_attribute) and not is_docstring:
        yield f"delete `{ast.unparse(node)}`", {"__class__": ast.Pass}


def find_functions(tree, function_names, file_name):
    """Return the definitions of `function_names`. Raise `LookupError` if one is missing."""
    functions = [
        node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    if function_names is None:
        return functions
    expected_names = set(function_names.split())
    if missing_names := expected_names - {function.name for function in functions}:
        raise LookupError(f"{file_name} defines no function {', '.join(sorted(missing_names))}")
    return [function for function in functions if function.name in expected_names]


def list_mutations(targets, selectors=()):
    """Return `(file_name, tree, node, description, attributes)` for each selected mutation.

    Raises for a file or function in `targets` that does not exist, and for an unmatched selector.
    """
    mutations, unmatched_selectors = [], set(selectors)
    for file_name, function_names in targets.items():
        tree = ast.parse((PROJECT_ROOT / "trio_otp" / file_name).read_text())
        for function in find_functions(tree, function_names, file_name):
            for node in ast.walk(ast.Module(function.body, [])):
                for description, attributes in generate_mutations(node):
                    location = f"{file_name}:{node.lineno}:"
                    matches = {selector for selector in selectors if f"{selector}:" in location}
                    unmatched_selectors -= matches
                    if matches or not selectors:
                        mutations.append((file_name, tree, node, description, attributes))
    if unmatched_selectors:
        raise LookupError(f"no mutation matches {', '.join(sorted(unmatched_selectors))}")
    return mutations


def render_mutant(tree, node, attributes):
    """Return the source of `tree` with `attributes` set on `node`, which is then restored."""
    original_attributes = {name: getattr(node, name) for name in attributes}
    for name, value in attributes.items():
        setattr(node, name, value)
    source = ast.unparse(tree)
    for name, value in original_attributes.items():
        setattr(node, name, value)
    return source


def run_tests(directory):
    """Return whether the tests pass in `directory`."""
    command = [sys.executable, "-m", "pytest", *PYTEST_ARGUMENTS]
    environment = {**os.environ, "PYTHONPATH": directory}
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
    return result.returncode == 0


def main(selectors):
    mutations = list_mutations(TARGETS, selectors)
    survivor_count = 0
    with tempfile.TemporaryDirectory() as directory:
        for name in ("trio_otp", "tests"):
            shutil.copytree(PROJECT_ROOT / name, Path(directory, name))
        shutil.copy(PROJECT_ROOT / "pyproject.toml", directory)
        if not run_tests(directory):
            sys.exit("the tests fail without any mutation")
        for file_name, tree, node, description, attributes in mutations:
            file = Path(directory, "trio_otp", file_name)
            original_source = file.read_text()
            file.write_text(render_mutant(tree, node, attributes))
            shutil.rmtree(file.with_name("__pycache__"), ignore_errors=True)
            if run_tests(directory):
                survivor_count += 1
                print(f"{file_name}:{node.lineno}: {description}", flush=True)
            file.write_text(original_source)
    print(f"{len(mutations) - survivor_count} of {len(mutations)} mutants were detected")


if __name__ == "__main__":
    main(sys.argv[1:])
