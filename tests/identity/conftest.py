import pytest

from tests.support.issuer import running_issuer


@pytest.fixture
def issuer():
    with running_issuer() as running:
        yield running
