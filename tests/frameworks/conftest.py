import os

import pytest

from tests.frameworks.support import OFFLINE, Provider

os.environ.update(OFFLINE)


@pytest.fixture
async def provider(coder, planner):
    return Provider(coder, planner, await coder.guard())
