"""The example and the manual's page, run as their readers would run them."""

import re

import pytest

from tests.helpers.subprocesses import PROJECT_ROOT, run_python
from tests.helpers.waiting import TIMEOUT_SECONDS

from .harness import (
    find_server_program,
)

PAGE = (PROJECT_ROOT / "docs/cluster.md").read_text()
PROGRAMS = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL)


def get_output(*arguments):
    find_server_program()
    result = run_python("-W", "error", *arguments, cwd=PROJECT_ROOT, timeout=2 * TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr
    return result.stdout_lines


def test_three_nodes_example():
    lines = get_output("examples/cluster/three_nodes.py")
    assert "replies={'foo': 'hello', 'bar': 'world', 'baz': 'again'}, bad_nodes=[]" in lines[1]
    killed, next_leader = lines[2].split()[0], lines[3].split()[0]
    assert killed != next_leader
    assert re.search(r"that is \d+ higher", lines[3])
    assert lines[4].count("still here") == 2
    assert f"bad_nodes=['{killed}']" in lines[4]


def test_every_code_block_has_expected_output():
    assert len(PROGRAMS) == PAGE.count("```python") > 0


@pytest.mark.parametrize(("program", "output"), PROGRAMS, ids=range(len(PROGRAMS)))
def test_code_block_prints_expected_output(program, output):
    assert get_output("-c", program) == output.splitlines()
