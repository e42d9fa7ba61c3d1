import pytest

from tests.formats.release import HERE, Release


@pytest.fixture(scope="module", params=sorted((HERE / "releases").iterdir()), ids=lambda p: p.name)
def release(request):
    return Release(request.param)
