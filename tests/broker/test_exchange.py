"""A serving agent's tool grant lies within its skill's map, and ends with its caller's grant."""

import asyncio

import pytest

import capneg
from capneg_ops.admin.control import controlling
from capneg_schemas.documents import Policy, convert
from capneg_schemas.encoding import canonical
from capneg_schemas.records import Holds
from capneg_workers.services.revalidation import CurrentTerms, Revalidator
from capneg_workers.store.offers import Approvals, Offers
from capneg_workers.store.probes import Probes
from tests.support.documents import decision_of, needing, offering
from tests.support.guards import denial, verdict
from tests.support.waiting import take

ANY_TOOL = {"want": {"tools": ["*"]}}
GATEWAY = {
    "protocols": [{"name": "mcp", "versions": ["2025-06-18", "2025-11-25"]}],
    "options": {"transport": ["streamable-http", "none"]},
    "scope": {"read": "/**", "write": "/**"},
}


@pytest.fixture
async def tools(coder):
    await coder.advertise(offering(coder, "read_file", "write_file", "deploy", **GATEWAY))
    return coder


@pytest.fixture
async def reviewer(join):
    agent = await join("reviewer")
    await agent.advertise(offering(agent, skills=["review", "ship", "chat"]))
    return agent


async def task(caller, reviewer, *skills, **more):
    request = {"agent": caller.name, "require": {"skills": skills or ["review"]}} | more
    return await caller.negotiate(reviewer.name, request)


async def code_of(call):
    with pytest.raises(capneg.Error) as refusal:
        await call
    return refusal.value.code


async def test_asking_for_everything_gets_the_skills_map(stack, planner, reviewer, tools):
    guard, parent = await tools.guard(), await task(planner, reviewer, ttl=100)
    greedy = {"want": {"tools": "*", "scope": {"read": "/**", "write": "/**"}}}
    grant = await reviewer.exchange(parent.token, tools.name, greedy)
    agreed = grant.decision.agreed
    assert (agreed.tools, agreed.protocol.version) == (("read_file",), "2025-11-25")
    assert agreed.options == {"transport": "streamable-http"}
    assert (grant.holder, grant.expires_at) == (reviewer.name, parent.expires_at)
    assert verdict(guard, grant, tool="read_file", read="/project/a") == "allowed"
    assert verdict(guard, grant, read="/etc/a") == "not_granted"
    assert verdict(guard, grant, write="/project/a") == "not_granted"
    assert verdict(guard, grant, caller=planner.name, tool="read_file") == "wrong_holder"
    assert verdict(guard, parent) == "wrong_provider"
    plain = reviewer.negotiate(tools.name, needing(reviewer) | {"protocols": [{"name": "mcp"}]})
    assert await code_of(plain) == "not_available"
    shorter = await task(planner, reviewer, ttl=50)
    again = await reviewer.exchange(shorter, tools.name, greedy)
    assert (again.cached, again.expires_at) == (True, shorter.expires_at)
    async with controlling(stack.operator) as control:
        record = await control.ledger.find_grant(grant.id, (reviewer.name, tools.name))
    assert (record.skill, record.ancestors[-1].grant_id) == ("review", parent.id)


async def test_what_any_caller_forbids_stays_out_of_the_tool_grant(stack, join, reviewer, tools):
    lead, tester, guard = await join("planner-lead"), await join("tester"), await tools.guard()
    root = await task(lead, reviewer, forbid="/project/.env")
    part = {"require": {"skills": "review"}, "forbid": "/project/keys"}
    wish = {"want": {"tools": "*", "scope": {"read": "/**"}}, "forbid": "/project/own"}
    for caller, readable in [
        (await task(lead, reviewer), ["a", "keys/k", ".env"]),
        (root, ["a", "keys/k"]),
        (await lead.delegate(root, tester.name, part), ["a"]),
    ]:
        grant = await reviewer.exchange(caller, tools.name, wish)
        names = ["a", "keys/k", ".env", "own"]
        passed = [n for n in names if verdict(guard, grant, read=f"/project/{n}") == "allowed"]
        assert passed == readable
        stack.command("replay", grant.id)


async def test_a_refusal_by_a_callers_forbid_names_the_callers(stack, planner, reviewer, tools):
    wish = {"require": {"scope": {"read": "/project/.env"}}}
    for theirs, own, ending in [
        ({"forbid": "/project/.env"}, {}, "counting those inherited from its callers"),
        ({}, {"forbid": "/project/.env"}, "the request's own forbid covers it"),
    ]:
        parent = await task(planner, reviewer, **theirs)
        with pytest.raises(capneg.Rejected) as refusal:
            await reviewer.exchange(parent, tools.name, wish | own)
        (finding,) = (each for each in refusal.value.decision.findings if each.code == "forbidden")
        assert finding.message.endswith(ending)
        stack.command("replay", refusal.value.id)


async def test_forbids_that_together_pass_a_documents_size_are_refused(
    stack, planner, reviewer, tools
):
    theirs, own = ([f"/{side}/{n}/{'x' * 890}" for n in range(700)] for side in "ab")
    parent = await task(planner, reviewer, forbid=theirs)
    with pytest.raises(capneg.InvalidInput, match="with the forbids of its callers") as refusal:
        await reviewer.exchange(parent, tools.name, ANY_TOOL | {"forbid": own})
    assert (refusal.value.code, refusal.value.field) == ("too_large", "forbid")
    assert await stack.records(reviewer.name) == []


async def test_only_the_serving_agent_exchanges_and_only_for_a_granted_skill(
    join, planner, reviewer, tools
):
    parent = await task(planner, reviewer, "review", "chat")
    for other in (planner, tools, await join("reviewer")):
        stolen = other.exchange(parent, tools.name, ANY_TOOL, skill="review")
        assert await code_of(stolen) == "wrong_provider"
    with pytest.raises(capneg.InvalidInput, match="has 2 skills: name the one"):
        await reviewer.exchange(parent, tools.name, ANY_TOOL)
    for skill, code in {"ship": "not_granted", "chat": "not_available"}.items():
        assert await code_of(reviewer.exchange(parent, tools.name, ANY_TOOL, skill=skill)) == code
    grant = await reviewer.exchange(parent, tools.name, ANY_TOOL, skill="review")
    assert await code_of(reviewer.delegate(grant, planner.name, ANY_TOOL)) == "not_delegable"
    assert await code_of(planner.revoke(grant)) == "unknown_grant"
    with pytest.raises(capneg.InvalidInput, match="has no skill"):
        await tools.exchange(grant, tools.name, ANY_TOOL)


async def test_what_a_caller_is_denied_stays_denied(join, planner, reviewer, tools):
    for caller, granted in [(planner, ("deploy",)), (await join("tester"), ())]:
        parent = await task(caller, reviewer, "ship")
        decision = await decision_of(reviewer.exchange(parent, tools.name, ANY_TOOL))
        assert decision.agreed.tools == granted


async def test_it_ends_with_any_ancestor_and_no_other_grant(join, reviewer, tools):
    lead, tester, guard = await join("planner-lead"), await join("tester"), await tools.guard()
    root, other = await task(lead, reviewer), await task(lead, reviewer)
    parent = await lead.delegate(root, tester.name, {"require": {"skills": "review"}})
    grant, kept = [await reviewer.exchange(p, tools.name, ANY_TOOL) for p in (parent, other)]
    events = tools.events()
    await lead.revoke(root)
    await denial(guard, grant)
    assert [(e.grant_id, e.cause) for e in await take(events, 1)] == [(grant.id, "ancestor")]
    assert verdict(await tools.guard(), grant) == "revoked"
    assert verdict(guard, kept) == "allowed"
    assert await code_of(reviewer.exchange(parent, tools.name, ANY_TOOL)) == "revoked"


@pytest.mark.parametrize("how", ["operator", "suspension", "offer", "block"])
async def test_it_ends_however_the_callers_grant_does(stack, planner, reviewer, tools, how):
    guard, parent = await tools.guard(), await task(planner, reviewer)
    grant = await reviewer.exchange(parent, tools.name, ANY_TOOL)
    async with controlling(stack.operator) as control:
        if how == "operator":
            effect = await control.revoke(parent.id, "enough")
            assert {each.grant_id for each in effect.revoked} == {parent.id, grant.id}
        elif how == "offer":
            await reviewer.advertise(offering(reviewer, skills=["chat"]))
        else:
            await control.hold(planner.name, tools.name if how == "block" else None, "enough")
    await denial(guard, grant)
    code = await code_of(reviewer.exchange(parent, tools.name, ANY_TOOL))
    assert code == ("not_available" if how == "block" else "revoked")


async def test_no_exchange_outruns_a_revocation(planner, reviewer, tools):
    guard, parent, grants = await tools.guard(), await task(planner, reviewer), []

    async def exchanging():
        while True:
            grants.append(await reviewer.exchange(parent, tools.name, ANY_TOOL))
            under_way.set()

    under_way = asyncio.Event()
    racers = asyncio.gather(*(code_of(exchanging()) for _ in range(8)))
    await under_way.wait()
    await planner.revoke(parent)
    assert set(await racers) == {"revoked"}
    for grant in grants:
        await denial(guard, grant)


async def test_a_new_policy_is_held_against_the_map(stack, planner, reviewer, tools):
    grant = await reviewer.exchange(await task(planner, reviewer), tools.name, ANY_TOOL)
    mapping = {"name": "map", "skill_tools": {"review": {"tools": "read_file"}}}
    denying = {"name": "no", "match": {"requester": planner.name}, "deny": {"tools": "read_*"}}
    cases = [
        ([mapping], None),
        ([mapping, denying], "tool:read_file"),
        ([mapping | {"skill_tools": {"review": {}}, "allow": {"tools": "*"}}], "tool:read_file"),
        ([{"name": "plain", "allow": {"tools": "*"}}], "the pair"),
    ]
    async with controlling(stack.operator) as control:
        store, ledger = control.store, control.ledger
        record = await ledger.find_grant(grant.id, (reviewer.name, tools.name))
        terms = Offers(store), Approvals(store), Probes(store, control.registry)
        reviewing = Revalidator(control.registry, *terms, ledger, None)
        for rules, item in cases:
            policy = canonical(convert({"rules": rules}, Policy, ""))
            violation = await CurrentTerms(reviewing, policy, Holds(), 0).violation_in(record)
            assert (violation and violation.detail) == item


async def test_a_serving_agent_is_not_its_own_caller(join, tools):
    agent, tester = await join("planner-lead"), await join("tester")
    await agent.advertise(offering(agent, skills=["review"]))
    own = await task(agent, agent)
    passed_on = await agent.delegate(own, tester.name, {"require": {"skills": "review"}})
    for parent in (own, passed_on):
        assert await code_of(agent.exchange(parent, tools.name, ANY_TOOL)) == "own_grant"
