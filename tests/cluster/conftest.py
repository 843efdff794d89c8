import pytest

from .harness import Broker, NodeProcess, TlsBroker


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as broker:
        yield broker


@pytest.fixture
def tls_broker(tmp_path):
    with TlsBroker(tmp_path) as broker:
        yield broker


@pytest.fixture(scope="module")
def shared_broker(tmp_path_factory):
    """A broker with the node `b` on it, for tests that break neither."""
    with Broker(tmp_path_factory.mktemp("broker")) as broker, NodeProcess("b", broker.url):
        yield broker
