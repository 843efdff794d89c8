"""A fixture for the tests that check structlog's bound variables."""

import json
import logging

import pytest
import structlog


@pytest.fixture
def log_lines():
    """The JSON lines of structlog's formatter, for every logger."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(json.loads(handler.format(record)))
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[structlog.contextvars.merge_contextvars],
            processor=structlog.processors.JSONRenderer(),
        )
    )
    logging.getLogger().addHandler(handler)
    yield lines
    logging.getLogger().removeHandler(handler)
