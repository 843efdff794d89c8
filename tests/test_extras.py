"""Importing a module without its extra raises an error that names the extra."""

import pytest

from .helpers.subprocesses import run_python


@pytest.mark.parametrize(
    ("extra", "dependency"),
    [("cluster", "hiredis"), ("isolation", "msgspec"), ("otel", "opentelemetry")],
)
def test_import_without_dependency_names_extra(extra, dependency):
    program = f"import sys; sys.modules[{dependency!r}] = None; import trio_otp.{extra}"
    result = run_python("-c", program)
    assert result.returncode == 1
    assert f"pip install 'trio-otp[{extra}]'" in result.stderr
