"""The disk fills under a real `capneg up`."""

import pytest

from tests.faults.catalogue import FAULTS, faults_on
from tests.faults.trial import run_trial
from tests.faults.up_rig import SMALL_DISK as LAYOUT

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.environment]


@pytest.mark.parametrize("name", faults_on(LAYOUT))
async def test_every_promise_holds(rig, name):
    assert (await run_trial(rig, FAULTS[name], seed=name)).violations == []
