"""Messages go astray and clocks go wrong under load."""

import pytest

from capneg_ops.admin import policy as policies
from capneg_ops.admin.control import controlling
from capneg_schemas.documents import Policy, convert
from tests.faults import workload
from tests.faults.catalogue import FAULTS, faults_on
from tests.faults.clock_faults import workers_wrong_by
from tests.faults.clocks import MINUTE
from tests.faults.rig import PROXIED as LAYOUT
from tests.faults.trial import run_trial
from tests.support.documents import needing

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("name", faults_on(LAYOUT))
async def test_every_promise_holds(rig, name):
    assert (await run_trial(rig, FAULTS[name], seed=name)).violations == []


async def test_a_worker_whose_clock_is_ahead_still_sweeps_what_only_it_takes_for_expired(rig):
    async with rig.site.pair() as (planner, coder), controlling(rig.stack.operator) as control:
        (tester,) = await rig.stack.enrol("tester")
        brief = await planner.negotiate(coder.name, needing(planner, "search") | {"ttl": MINUTE})
        child = await planner.delegate(brief, tester, {"require": {"tools": ["search"]}})
        long = await planner.negotiate(coder.name, needing(planner) | {"ttl": 2 * MINUTE})
        match = {"requester": planner.name}
        rule = {"name": "less", "match": match, "deny": {"tools": ["search"]}, "max_ttl": MINUTE}
        policy = convert({"rules": [*workload.POLICY["rules"], rule]}, Policy, "policy")
        with workers_wrong_by(MINUTE, rig, rig.workers):
            _, effect = await policies.set_policy(control, policy)
    assert {each.grant_id for each in effect.revoked} == {brief.id, child.id, long.id}
