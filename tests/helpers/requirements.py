"""Tests that need a server program, which CI installs and a user's machine may lack."""

import os

import pytest


def skip_unless_required(environment_variable, message):
    """Skip the test, or fail it if `environment_variable` is 1."""
    if os.environ.get(environment_variable) == "1":
        pytest.fail(message, pytrace=False)
    pytest.skip(message)
