"""Runs the code in the README and the manual, and builds the site.

- A `python` block is a complete program. It must exit with status 0.
- A `text` block directly after it is its standard output.
- A block with `title="name.py"` is written to that file for the later blocks of its page. It is
  not run, unless its name is `test_*.py`: then pytest runs it.
"""

import importlib
import re
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from ..helpers.subprocesses import PROJECT_ROOT, run_python

# The cluster page needs a broker, and has tests of its own.
PAGES = [
    PROJECT_ROOT / "README.md",
    *sorted(set(PROJECT_ROOT.glob("docs/*.md")) - {PROJECT_ROOT / "docs/cluster.md"}),
]
FENCE = re.compile(
    r"^(?P<indent> *)```(?P<language>\w*)(?P<rest>.*)\n(?P<body>(?s:.*?))^(?P=indent)```$",
    re.MULTILINE,
)
PYTEST = ["-m", "pytest", "-q", "-o", "trio_mode=true", "-p", "no:cacheprovider"]


@dataclass(frozen=True)
class Program:
    line: int
    files: dict[str, str]
    arguments: list[str]
    output: str | None


def find_programs(page):
    fences = list(FENCE.finditer(page))
    files = {}
    for fence, next_fence in zip(fences, [*fences[1:], None], strict=False):
        code = textwrap.dedent(fence["body"])
        line = page.count("\n", 0, fence.start()) + 1
        if title := re.search(r'title="([^"]+)"', fence["rest"]):
            files[title[1]] = code
            if Path(title[1]).match("test_*.py"):
                yield Program(line, dict(files), [*PYTEST, title[1]], None)
        elif fence["language"] == "python":
            has_output = (
                next_fence is not None
                and next_fence["language"] == "text"
                and not page[fence.end() : next_fence.start()].strip()
            )
            output = textwrap.dedent(next_fence["body"]) if has_output else None
            yield Program(line, {**files, "program.py": code}, ["program.py"], output)


def run_program(program, directory):
    for name, code in program.files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(code, encoding="utf-8")
    result = run_python(
        "-W",
        "error::RuntimeWarning",
        *program.arguments,
        cwd=directory,
        stdin=subprocess.DEVNULL,
        timeout=120,
    )
    assert result.returncode == 0, (result.stdout_lines, result.stderr)
    if program.output is not None:
        assert result.stdout_lines == program.output.splitlines(), result.stderr


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(program, id=f"{page.name}:{program.line}")
        for page in PAGES
        for program in find_programs(page.read_text(encoding="utf-8"))
    ],
)
def test_code_block_runs_with_documented_output(program, tmp_path):
    run_program(program, tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        "```python\nraise SystemExit(1)\n```\n",
        "```python\nprint(1)\n```\n\n```text\n2\n```\n",
        "- item\n\n    ```python\n    print(1)\n    ```\n    ```text\n    2\n    ```\n",
        '```python title="test_it.py"\ndef test_it():\n    assert False\n```\n',
    ],
    ids=["status", "output", "indented", "pytest"],
)
def test_incorrect_code_block_fails(page, tmp_path):
    [program] = find_programs(page)
    with pytest.raises(AssertionError):
        run_program(program, tmp_path)


def test_site_builds_with_every_public_name_in_reference(tmp_path):
    arguments = ["-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = run_python(*arguments, cwd=PROJECT_ROOT, timeout=300)
    assert result.returncode == 0, result.stderr
    reference = (tmp_path / "reference/index.html").read_text(encoding="utf-8")
    modules = [
        "",
        ".aio",
        ".blocking",
        ".sys",
        ".events",
        ".testing",
        ".observer",
        ".otel",
        ".isolation",
        ".cluster",
    ]
    public = {
        f"trio_otp{module}.{name}"
        for module in modules
        for name in importlib.import_module(f"trio_otp{module}").__all__
    }
    assert public - set(re.findall(r' id="([^"]+)"', reference)) == set()
