import pytest

from tests.deployment.servers import Site


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as running:
        yield running
