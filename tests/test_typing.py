import json
import sys
from pathlib import Path

import pytest

from tests.helpers.subprocesses import PROJECT_ROOT, run_python
from tests.helpers.waiting import TIMEOUT_SECONDS

CASES_FILES = sorted((PROJECT_ROOT / "tests" / "typing_cases").glob("*.py"))


def run_checker(*command):
    # A type checker with a cold cache can exceed the default timeout.
    return run_python(
        "-m", *command, *CASES_FILES, cwd=PROJECT_ROOT, timeout=10 * TIMEOUT_SECONDS
    ).stdout_lines


def get_mypy_errors():
    report = map(json.loads, run_checker("mypy", "--strict", "--output=json"))
    return {
        (Path(error["file"]).name, error["line"]): error["message"]
        for error in report
        if error["severity"] == "error"
    }


def get_pyright_errors():
    report = json.loads(
        "".join(run_checker("pyright", "--outputjson", "--pythonpath", sys.executable))
    )
    return {
        (Path(error["file"]).name, error["range"]["start"]["line"] + 1): error["message"]
        for error in report["generalDiagnostics"]
    }


@pytest.mark.parametrize(
    ("checker", "get_errors"), [("mypy", get_mypy_errors), ("pyright", get_pyright_errors)]
)
def test_type_checker_rejects_exactly_the_marked_lines(checker, get_errors):
    markers = ("# rejected", f"# rejected by {checker}")
    expected_lines = {
        (path.name, number)
        for path in CASES_FILES
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if line.endswith(markers)
    }
    errors = get_errors()
    assert errors.keys() == expected_lines, {
        n: errors.get(n) for n in errors.keys() ^ expected_lines
    }
