import contextlib

import pytest

from tests.sidecar.support import sidecar_of


@pytest.fixture
async def sidecar(join):
    """Starts a sidecar, in this process, for a new agent whose name starts so."""
    async with contextlib.AsyncExitStack() as running:

        async def start(prefix):
            return await running.enter_async_context(sidecar_of(await join(prefix)))

        yield start
