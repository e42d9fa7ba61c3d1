import pytest

from tests.deployment.servers import Site
from tests.recovery.deployment import Deployment


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as running:
        yield running


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Two workers, whose clocks are right between tests."""
    with Site(tmp_path_factory.mktemp("site")) as site:
        running = Deployment(site)
        running.add_worker()
        running.add_worker()
        yield running
        assert not any("Traceback" in running.log(port) for port in running.workers)
