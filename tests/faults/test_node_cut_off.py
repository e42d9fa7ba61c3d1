"""A partition between the nodes of a NATS cluster."""

import pytest

from tests.faults.catalogue import FAULTS, faults_on
from tests.faults.divergence import assert_sound_unless_nats_diverged
from tests.faults.rig import RELAYED as LAYOUT
from tests.faults.trial import run_trial

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.environment]


@pytest.mark.parametrize("name", faults_on(LAYOUT))
async def test_every_promise_holds(rig, name):
    found = (await run_trial(rig, FAULTS[name], seed=name)).violations
    assert_sound_unless_nats_diverged(rig, found)
