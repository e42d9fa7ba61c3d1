"""Workers, Redis and NATS fail under load."""

import pytest

from tests.faults.catalogue import FAULTS, faults_on
from tests.faults.pairs import PAIRS
from tests.faults.rig import PLAIN as LAYOUT
from tests.faults.trial import run_trial

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("name", faults_on(LAYOUT))
async def test_every_promise_holds(rig, name):
    assert (await run_trial(rig, FAULTS[name], seed=name)).violations == []


async def test_every_promise_holds_with_two_faults_at_once(rig):
    pair = PAIRS["redis-killed+nats-killed"]
    assert (await run_trial(rig, pair, seed=pair.name)).violations == []
