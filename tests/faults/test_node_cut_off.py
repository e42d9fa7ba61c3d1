"""A partition between the nodes of a NATS cluster."""

import pytest

from tests.deployment.servers import KNOWS_SYNC_INTERVAL
from tests.faults.blocks import diverged
from tests.faults.catalogue import FAULTS, faults_on
from tests.faults.rig import RELAYED as LAYOUT
from tests.faults.trial import run_trial

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.environment]


@pytest.mark.parametrize("name", faults_on(LAYOUT))
async def test_every_promise_holds(rig, name):
    found = (await run_trial(rig, FAULTS[name], seed=name)).violations
    assert [line for line in found if line.startswith("partition:")] == []
    if found and not KNOWS_SYNC_INTERVAL and (streams := diverged(rig.folder)):
        pytest.xfail(f"NATS 2.9 has let the replicas of {streams} diverge: {found}")
    assert found == []
