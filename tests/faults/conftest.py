import pytest_asyncio

from tests.faults.rig import running_rig


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(request, tmp_path_factory):
    """Of the module's `LAYOUT`. Its proxies run in the module's event loop."""
    async with running_rig(tmp_path_factory.mktemp("rig"), request.module.LAYOUT) as running:
        yield running
