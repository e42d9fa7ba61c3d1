"""The broker on three NATS nodes and three Redis nodes."""

import pytest

from tests.deployment.servers import agree
from tests.faults.catalogue import FAULTS, faults_on
from tests.faults.divergence import assert_sound_unless_nats_diverged
from tests.faults.rig import CLUSTERS as LAYOUT
from tests.faults.trial import run_trial
from tests.support.documents import needing

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("name", faults_on(LAYOUT))
async def test_every_promise_holds(rig, name):
    found = (await run_trial(rig, FAULTS[name], seed=name)).violations
    assert_sound_unless_nats_diverged(rig, found)


async def test_all_that_uses_redis_works_on_a_cluster(rig):
    """A trap of Redis or redis-py: in a cluster, a script's keys must share a slot. capneg gives a
    script one key there."""
    async with rig.site.pair() as (planner, coder):
        await planner.revoke((await agree(planner, coder)).id)
        found = await planner.find(needing(planner, "read_file", "search"))
        assert coder.name in [each.provider for each in found]
        proposal = await planner.query(coder.name, needing(planner))
        assert (await proposal.bind()).decision.outcome == "agreed"
    kinds = {key.split(b":")[2].decode() for node in rig.redis_nodes for key in node.keys("*")}
    assert kinds >= {"allowance", "decision", "grant", "handshake", "offering", "presence"}
    assert not any("errorstat_CROSSSLOT" in node.info("errorstats") for node in rig.redis_nodes)
