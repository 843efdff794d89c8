import pytest

from tests.helpers.structured_logs import log_lines

from .telemetry import Telemetry

__all__ = ["log_lines"]


@pytest.fixture
def telemetry():
    """A `Telemetry` whose instrumentation was turned on before the test's `trio.run`."""
    telemetry = Telemetry()
    with telemetry.instrument():
        yield telemetry
