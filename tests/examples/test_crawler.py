"""Runs the crawler as a user would, against its own server."""

import re

from ..helpers.subprocesses import PROJECT_ROOT, run_python


def test_crawl_finishes_despite_failing_page_and_endless_parse():
    page = (PROJECT_ROOT / "docs/pools.md").read_text(encoding="utf-8")
    expected = re.search(r"examples.crawler\n```\n\n```text\n(.*?)```", page, re.DOTALL)[1]
    result = run_python("-m", "examples.crawler", cwd=PROJECT_ROOT, timeout=120)
    assert (result.returncode, result.stdout_lines) == (0, expected.splitlines()), result.stderr
    # One crash for each attempt at /unclosed, with the stack of the loop.
    assert len(re.findall(r"crawler/parsers/\d crashed: HandlerTimeout", result.stderr)) == 2
    assert "in find_links" in result.stderr
