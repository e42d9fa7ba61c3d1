import pytest

from tests.gateway.scripted_mcp import Script


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)
