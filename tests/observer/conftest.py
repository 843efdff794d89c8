import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def socket_path():
    # Not tmp_path, whose names can be too long for a Unix socket.
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory, "app.sock")
