"""A delegated grant only narrows, and dies with its ancestors."""

import pytest

import capneg
from tests.support.documents import decision_of, needing, offering
from tests.support.guards import denial, verdict
from tests.support.waiting import take

SPOKEN = {"protocols": [{"name": "mcp", "versions": ["1", "2"]}], "options": {"auth": ["mtls"]}}
READING = {"require": {"tools": "read_file"}}


@pytest.fixture
async def lead(join):
    return await join("planner-lead")


@pytest.fixture
async def parent(lead, coder):
    scope = {"read": "/**", "write": "/p/*/**"}
    await coder.advertise(offering(coder, "read_file", "bash", "deploy", scope=scope, **SPOKEN))
    want = {
        "tools": ["read_file", "bash:git", "deploy"],
        "scope": {"read": "/p/**", "write": "/*/src/**"},
    }
    request = {"agent": lead.name, "want": want, "forbid": "/p/secrets", "ttl": 100}
    request |= SPOKEN | {"protocols": [{"name": "mcp", "versions": "1"}], "limits": {"bytes": 5}}
    return await lead.negotiate(coder.name, request)


async def test_a_child_that_asks_for_everything_gets_no_more_than_both_may_have(
    join, lead, coder, parent
):
    tester, guard = await join("tester"), await coder.guard()
    greedy = {"want": {"tools": ["*", "bash"], "scope": {"read": "/**", "write": "/**"}}}
    child = await lead.delegate(parent, tester.name, greedy | {"limits": {"bytes": 99}})
    agreed = child.decision.agreed
    assert (agreed.tools, agreed.limits) == (("bash:git", "read_file"), {"bytes": 5})
    assert (agreed.protocol.version, agreed.options) == ("1", {"auth": "mtls"})
    assert (child.holder, child.expires_at) == (tester.name, parent.expires_at)
    for path in ["/p/a", "/p/src/a", "/p/secrets/k", "/p/SECRETS", "/q/src/a", "/"]:
        for access in ("read", "write"):
            assert verdict(guard, child, **{access: path}) == verdict(
                guard, parent, **{access: path}
            )
    assert verdict(guard, child, write="/p/src/a") == "allowed"
    assert verdict(guard, child, caller=lead.name, tool="read_file") == "wrong_holder"
    call = {"method": "GET", "url": "https://coder.test"}
    proof = tester.proof(child.token, **call)
    assert guard.check(child.token, proof=proof, **call, tool="read_file").holder == tester.name
    with pytest.raises(capneg.InvalidInput, match=f"only {tester.name} can prove"):
        child.proof("GET", "https://coder.test")
    with pytest.raises(capneg.Rejected, match="within the parent grant, does not offer it"):
        await lead.delegate(parent, tester.name, needing(tester, "bash:ls"))


async def test_a_chain_ends_at_the_lowest_depth_and_dies_with_its_root(join, lead, coder, parent):
    first, second, third = [await join("tester") for _ in range(3)]
    guard = await coder.guard()
    child = await lead.delegate(parent, first.name, READING)
    grandchild = await first.delegate(child.token, second.name, READING)
    with pytest.raises(capneg.Rejected, match="depth 3, and policy allows 2"):
        await second.delegate(grandchild, third.name, READING)
    with pytest.raises(capneg.Denied, match="party to no live grant"):
        await second.revoke(parent)
    assert verdict(guard, grandchild) == "allowed"
    events = second.events()
    await lead.revoke(parent)
    await denial(guard, grandchild)
    assert [(e.grant_id, e.cause) for e in await take(events, 1)] == [(grandchild.id, "ancestor")]
    with pytest.raises(capneg.Denied, match="is revoked"):
        await first.delegate(child, third.name, READING)


async def test_the_delegator_can_take_a_child_back_and_keep_the_parent(join, lead, coder, parent):
    guard = await coder.guard()
    child = await lead.delegate(parent, (await join("tester")).name, READING)
    await lead.revoke(child)
    await denial(guard, child)
    assert verdict(guard, parent) == "allowed"


async def test_only_the_holder_delegates_and_only_where_policy_says(
    join, planner, lead, coder, parent
):
    tester, outsider = await join("tester"), await join("outsider")
    for other in (tester, coder):
        with pytest.raises(capneg.Denied) as refusal:
            await other.delegate(parent, tester.name, READING)
        assert refusal.value.code == "not_holder"
    ordinary = await planner.negotiate(coder.name, needing(planner) | SPOKEN)
    with pytest.raises(capneg.Rejected, match="policy allows 0"):
        await planner.delegate(ordinary, tester.name, READING)
    for name in (outsider.name, "tester-nobody"):
        decision = await decision_of(lead.delegate(parent, name, READING))
        assert {finding.code for finding in decision.findings} == {"not_available"}
