"""Code shared by the test packages."""

import pytest

pytest.register_assert_rewrite("tests.helpers.subprocesses")
