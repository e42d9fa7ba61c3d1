"""Who may revoke, what it ends, and what a hold keeps from starting."""

import asyncio
from unittest import mock

import pytest

import capneg
from capneg_ops.admin.control import controlling
from capneg_workers.handlers import grants as grant_handlers
from tests.support.documents import decision_of, needing, offering
from tests.support.guards import denial, verdict
from tests.support.waiting import take


async def grants(planner, coder, count):
    return [await planner.negotiate(coder.name, needing(planner)) for _ in range(count)]


@pytest.mark.parametrize("is_indexed", [True, False], ids=["indexed", "with Redis emptied"])
async def test_either_party_can_revoke_and_nobody_else(stack, join, planner, coder, is_indexed):
    guard, stranger = await coder.guard(), await join("planner")
    first, second, kept = await grants(planner, coder, 3)
    if not is_indexed:
        stack.redis().flushall()
    for grant_id in (kept.id, "0" * 32):
        with pytest.raises(capneg.Denied, match="party to no live grant"):
            await stranger.revoke(grant_id)
    await planner.revoke(first.id, "finished")
    await coder.revoke(second)
    await coder.revoke(first, "a second reason")
    await denial(guard, second)
    for each in (guard, await coder.guard()):
        assert [verdict(each, g) for g in (first, second, kept)] == [
            "revoked",
            "revoked",
            "allowed",
        ]
        with pytest.raises(capneg.Denied, match=r"revoked: finished$"):
            each.check(first.token, caller=planner.name, tool="read_file")


async def test_a_guard_that_misses_the_push_learns_by_asking(planner, coder, monkeypatch):
    monkeypatch.setattr("capneg._client.revocations.RevocationTracker._hear", lambda *_: None)
    guard = await coder.guard(max_silence=2)
    (grant,) = await grants(planner, coder, 1)
    await planner.revoke(grant)
    await denial(guard, grant)


async def test_a_long_list_of_revocations_comes_in_pages(stack, planner, coder):
    issued = await asyncio.gather(
        *(planner.negotiate(coder.name, needing(planner)) for _ in range(25))
    )
    await asyncio.gather(*map(planner.revoke, issued))
    async with controlling(stack.operator) as control:
        keyring = mock.Mock(public=[])
        revalidator = mock.Mock(registry=control.registry)
        handler = grant_handlers.GrantHandler(
            control.ledger, None, revalidator, keyring, None, None
        )
        sender = await control.registry.member(coder.name)
        with mock.patch.object(grant_handlers, "_PAGE", 10):
            pages = [mock.Mock(after=0, more=True, revoked=())]
            while pages[-1].more:
                asking = mock.Mock(agent=coder.name, after=pages[-1].after, complete=False)
                pages.append(await handler._confirm(asking, sender))
    assert [len(page.revoked) for page in pages[1:]] == [10, 10, 5]
    assert {each.grant_id for page in pages for each in page.revoked} == {g.id for g in issued}


async def test_a_suspended_agent_loses_its_grants_until_it_is_lifted(stack, join, planner, coder):
    guard, other = await coder.guard(), await join("planner")
    await planner.advertise(offering(planner, "read_file"))
    (held,), (spared,) = await grants(planner, coder, 1), await grants(other, coder, 1)
    (provided,), events = await grants(other, planner, 1), other.events()
    async with controlling(stack.operator) as control:
        effect = await control.hold(planner.name, None, "under review")
        assert {each.grant_id for each in effect.revoked} >= {held.id, provided.id}
        await denial(guard, held)
        (event,) = await take(events, 1)
        assert (event.grant_id, event.cause, event.reason) == (
            provided.id,
            "operator",
            "under review",
        )
        with pytest.raises(capneg.Rejected, match="it is suspended: under review"):
            await grants(planner, coder, 1)
        refusal = await decision_of(other.negotiate(planner.name, needing(other)))
        assert {finding.code for finding in refusal.findings} == {"not_available"}
        await control.lift(planner.name, None)
    (fresh,) = await grants(planner, coder, 1)
    assert [verdict(guard, g) for g in (held, spared, fresh)] == ["revoked", "allowed", "allowed"]


async def test_a_narrower_offer_revokes_only_the_grants_that_it_no_longer_covers(planner, coder):
    before = {"scope": {"read": "/p/**"}, "tool_digests": {"read_file": "1", "send": "1"}}
    await coder.advertise(offering(coder, "read_file", "send", "old", **before))
    needs = [{"tools": tool} for tool in ("read_file", "send", "old")]
    needs += [{"scope": {"read": path}} for path in ("/p/src/**", "/p/**")]
    issued = [
        await planner.negotiate(coder.name, {"agent": planner.name, "require": n}) for n in needs
    ]
    guard, events = await coder.guard(), planner.events()
    after = {
        "scope": {"read": "/p/**", "forbid": "/p/keys"},
        "tool_digests": {"read_file": "1", "send": "2"},
    }
    await coder.advertise(offering(coder, "read_file", "send", "new", **after))
    heard = await take(events, 4)
    assert sorted(event.type for event in heard) == ["capabilities_changed", *["revoked"] * 3]
    assert {e.grant_id for e in heard if e.cause == "offer"} == {issued[n].id for n in (1, 2, 4)}
    assert verdict(guard, issued[0], tool="new") == "not_granted"
    assert verdict(guard, issued[3], read="/p/src/a") == "allowed"


@pytest.mark.parametrize("require", [{"model": "large-*"}, {"limits": {"context": 100}}])
async def test_a_grant_goes_with_the_model_or_the_floor_that_it_required(planner, coder, require):
    await coder.advertise(offering(coder, "read_file", model="large-1", limits={"context": 200}))
    particular = await planner.negotiate(coder.name, {"agent": planner.name, "require": require})
    (plain,), guard = await grants(planner, coder, 1), await coder.guard()
    await coder.advertise(offering(coder, "read_file", model="tiny"))
    await denial(guard, particular)
    assert verdict(guard, plain) == "allowed"


@pytest.mark.parametrize(("grant", "reason"), [("abc", "x"), (None, "x"), ("0" * 32, "x" * 201)])
async def test_a_malformed_order_is_bad_input(planner, grant, reason):
    with pytest.raises(capneg.InvalidInput):
        await planner.revoke(grant, reason)
