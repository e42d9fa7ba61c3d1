"""Workers, Redis and NATS fail under load."""

from functools import partial

import pytest

from capneg_workers import REVOCATIONS, SEGMENTS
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


async def test_the_gap_covers_the_older_records_of_segments_that_the_catalog_lost(rig):
    fault = FAULTS["tails-copy"]
    fault = fault._replace(inject=partial(fault.inject, chosen=[REVOCATIONS, SEGMENTS]))
    assert (await run_trial(rig, fault, seed=fault.name)).violations == []
