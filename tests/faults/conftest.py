import pytest
import pytest_asyncio

from tests.faults.rig import CannotRun, running_rig
from tests.faults.trial import QUICK


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(request, tmp_path_factory):
    """Of the module's `LAYOUT`. Its proxies run in the module's event loop."""
    folder = tmp_path_factory.mktemp("rig")
    try:
        async with running_rig(folder, request.module.LAYOUT, QUICK) as running:
            yield running
    except CannotRun as reason:
        pytest.skip(str(reason))
