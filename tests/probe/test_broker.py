"""Who may say what of a provider, and what the broker makes of it."""

import asyncio
import contextlib
import json

import pytest

import capneg
from capneg._client import ask_broker, report_miss
from capneg_schemas import wire
from capneg_schemas.records import ProbeRecord
from capneg_workers import MAX_STALE_SECONDS, Loss, Registry, begin_epoch
from capneg_workers.store.layout import PROBES
from tests.gateway.fronts import written
from tests.probe.support import POLICY, needing, ranking, record
from tests.recovery.test_baseline import outage
from tests.support.guards import denial, verdict
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.environment


@pytest.fixture
async def shop(join, tool):
    agent = await join("shop")
    await agent.advertise({"agent": agent.name, "tools": [tool], "tool_digests": {tool: "v1"}})
    return agent


async def granted(agent, provider, request):
    """A worker may go by the earlier result for a moment."""

    async def attempt():
        try:
            return await agent.negotiate(provider.name, request)
        except capneg.Rejected:
            return None

    return await until(attempt)


async def revocation(events):
    async with asyncio.timeout(PATIENCE):
        async for event in events:
            if event.type == "revoked":
                return event
    return None


async def test_nobody_vouches_for_itself_and_no_ordinary_agent_for_another(join, prober, shop):
    planner = await join("planner")
    await prober.advertise({"agent": prober.name, "tools": ["a"]})
    for sender, provider in (shop, shop), (planner, shop), (prober, prober):
        with pytest.raises(capneg.Denied, match="may_probe"):
            await record(sender, provider.name, {})
        with pytest.raises(capneg.Denied, match="may_probe"):
            await ask_broker(sender, wire.Inspect, wire.Inspected, provider=provider.name)
    with pytest.raises(capneg.InvalidInput, match="30 days"):
        await record(prober, shop.name, {}, seconds=31 * 86400)


@pytest.mark.parametrize("ending", ["failure", "definition", "suspension"])
async def test_a_grant_lasts_only_while_its_result_does(stack, join, prober, shop, tool, ending):
    careful, planner = await join("careful"), await join("planner")
    with pytest.raises(capneg.Rejected, match="no probe has verified") as refusal:
        await careful.negotiate(shop.name, needing(careful, tool))
    assert refusal.value.code == "unverified"
    seen = await record(prober, shop.name, {tool: "v1"}, seconds=200)
    events = careful.events()
    listening = asyncio.create_task(revocation(events))
    grant = await granted(careful, shop, needing(careful, tool))
    assert grant.expires_at == seen.expires_at
    ordinary = await planner.negotiate(shop.name, needing(planner, tool))
    if ending == "failure":
        await record(prober, shop.name, {})
    elif ending == "definition":
        await shop.advertise({"agent": shop.name, "tools": [tool]})
    else:
        await asyncio.to_thread(stack.command, "revoke", "--agent", prober.name)
    event = await listening
    assert (event.grant_id, event.reason) == (
        grant.id,
        f"{shop.name} is not verified for all of it",
    )
    await events.aclose()

    async def is_refused():
        return not await careful.find(needing(careful, tool))

    await until(is_refused)
    (await shop.guard()).check(ordinary.token, caller=planner.name, tool=tool)
    for each in await stack.records(careful.name):
        await asyncio.to_thread(stack.command, "replay", each.id)


async def test_a_delegate_inherits_the_requirement(stack, join, prober, shop, tool):
    lead, helper = await join("planner"), await join("planner")
    places = [{"url": "http://seen.invalid"}, {"url": "http://new.invalid"}]
    await shop.advertise({"agent": shop.name, "tools": [tool], "endpoints": places})
    await record(prober, shop.name, {tool: ""}, endpoints=("http://seen.invalid",))
    grant = await granted(lead, shop, needing(lead, tool, require_verified=True))

    async def delegated():
        with contextlib.suppress(capneg.Rejected):
            return await lead.delegate(grant, helper.name, needing(lead, tool))

    child = await until(delegated)
    assert child.decision.agreed.endpoints == ("http://seen.invalid",)
    await asyncio.to_thread(stack.command, "replay", child.id)


async def test_a_policy_that_would_require_it_can_be_tried_first(stack, join, shop, tool, tmp_path):
    planner = await join("planner")
    grant = await planner.negotiate(shop.name, needing(planner, tool))
    strict = {"name": "strict", "match": {"requester": planner.name}, "require_verified": True}
    path = written(tmp_path, {"rules": [*POLICY["rules"], strict]})
    shown = await asyncio.to_thread(stack.command, "policy", "test", path, "--json", code=1)
    assert grant.id in shown.stdout
    assert "today's probes" in shown.stdout


async def test_a_report_needs_a_grant_and_spares_others_view(join, shop, tool):
    other = await join("tools")
    await other.advertise({"agent": other.name, "tools": [tool]})
    rival, second, third, bystander = [await join("planner") for _ in range(4)]
    usual = [shop.name, other.name]

    async def sees(agent, order):
        return [name for name, _ in await ranking(agent, needing(agent, tool))] == order

    grant = await rival.negotiate(shop.name, needing(rival, tool))
    for sender, item in (rival, "tool:another"), (second, f"tool:{tool}"):
        fields = {"grant_id": grant.id, "provider": shop.name, "item": item}
        with pytest.raises(capneg.Denied):
            await ask_broker(sender, wire.ReportMiss, wire.Done, **fields)
    for delegate in [await join("planner") for _ in range(3)]:
        child = await rival.delegate(grant, delegate.name, needing(rival, tool))
        fields = {"grant_id": child.id, "provider": shop.name, "item": f"tool:{tool}"}
        await ask_broker(delegate, wire.ReportMiss, wire.Done, **fields)
    report_miss(grant, f"tool:{tool}")
    await until(lambda: sees(rival, usual[::-1]))
    assert await sees(bystander, usual)
    for agent in second, third:
        report_miss(await agent.negotiate(shop.name, needing(agent, tool)), f"tool:{tool}")
    await until(lambda: sees(bystander, usual[::-1]))


async def test_an_empty_find_says_why_and_hides_what_policy_does(stack, join, tool, tmp_path):
    guest, vault, first, second = [await join(p) for p in ("guest", "vault", "shop", "shop")]
    await vault.advertise({"agent": vault.name, "tools": [tool, "secret"]})
    found = await guest.find(needing(guest, tool))
    assert (found, found.refusals) == ([], [])
    assert "found no provider that is advertising" in found.why

    speaks = {"protocols": [{"name": "mcp", "versions": ["2025-11-25"]}]}
    await first.advertise({"agent": first.name, "tools": ["tool_other"]})
    await second.advertise({"agent": second.name, "tools": [tool, "secret"]} | speaks)
    assert f"with {second.name}, protocol" in (await guest.find(needing(guest, tool))).why
    assert "does not offer it" in (await guest.find(needing(guest, "tool_none"))).why

    async def told(name):
        words = "find", written(tmp_path, needing(guest, name, **speaks)), "--json"
        return (await asyncio.to_thread(stack.command, *words, code=1)).stdout.replace(name, "X")

    assert (words := await told("secret")) == await told("absent")
    assert json.loads(words)["refusals"]
    assert vault.name not in words
    words = "find", written(tmp_path, {"require": {"tools": "tool_none"}}), "--agent", guest.name
    assert "does not offer" in (await asyncio.to_thread(stack.command, *words, code=1)).stdout


async def test_a_result_is_signed_and_does_not_outlive_its_epoch(stack, join, prober, shop, tool):
    planner = await join("planner")
    await record(prober, shop.name, {tool: "v1"})

    async def is_ranked(state):
        return await ranking(planner, needing(planner, tool)) == [(shop.name, state)]

    await until(lambda: is_ranked("verified"))
    async with stack.store() as store:
        stored, _ = await store.load(PROBES, shop.name, ProbeRecord)
        key = (await Registry(store).member(prober.name)).key
        assert key.has_signed("message", stored.frame.encode())
        await begin_epoch(store, Loss("it was restored from a backup", 0), 0)
    await until(lambda: is_ranked("unverified"))
    await record(prober, shop.name, {tool: "v1"})
    await until(lambda: is_ranked("verified"))


@contextlib.asynccontextmanager
async def policy_of(stack, folder, rules):
    """Yields what `policy set` printed."""
    try:
        path = written(folder, {"rules": rules})
        yield (await asyncio.to_thread(stack.command, "policy", "set", path)).stdout
    finally:
        await asyncio.to_thread(stack.command, "policy", "set", written(folder, POLICY))


async def test_a_result_dies_with_the_key_that_signed_it(stack, join, prober, shop, tool):
    careful = await join("careful")
    await record(prober, shop.name, {tool: "v1"}, seconds=29 * 86400)
    listening = asyncio.create_task(revocation(events := careful.events()))
    grant = await granted(careful, shop, needing(careful, tool))
    await asyncio.to_thread(stack.command, "rotate", "agent", prober.name, "--grace", "0")
    assert (await listening).grant_id == grant.id
    await events.aclose()

    async def is_refused():
        return not await careful.find(needing(careful, tool))

    await until(is_refused)


async def test_a_result_is_not_another_providers(stack, join, prober, shop, tool):
    other = await join("shop")
    await record(prober, other.name, {tool: "v1"})
    async with stack.store() as store:
        await store.put(PROBES, shop.name, (await store.load(PROBES, other.name, ProbeRecord))[0])
    found = await ask_broker(prober, wire.Inspect, wire.Inspected, provider=shop.name)
    assert found.results == ()


async def test_a_delegate_inherits_a_rule_that_came_later(
    stack, join, prober, shop, tool, tmp_path
):
    lead, helper = await join("planner"), await join("planner")
    places = [{"url": "http://seen.invalid"}, {"url": "http://new.invalid"}]
    await shop.advertise({"tools": [tool], "endpoints": places[:1]})
    await record(prober, shop.name, {tool: ""}, endpoints=("http://seen.invalid",))
    grant = await lead.negotiate(shop.name, needing(lead, tool))
    await shop.advertise({"tools": [tool], "endpoints": places})
    wide = await lead.delegate(grant, helper.name, needing(lead, tool))
    assert len(wide.decision.agreed.endpoints) == 2
    listening = asyncio.create_task(revocation(events := helper.events()))
    strict = {"name": "strict", "match": {"requester": lead.name}, "require_verified": True}
    async with policy_of(stack, tmp_path, [*POLICY["rules"], strict]):
        assert (await listening).grant_id == wide.id
        child = await lead.delegate(grant, helper.name, needing(lead, tool))
    await events.aclose()
    assert child.decision.agreed.endpoints == ("http://seen.invalid",)
    await asyncio.to_thread(stack.command, "replay", child.id)


async def test_dropping_the_prober_is_the_policys_doing(stack, join, prober, shop, tool, tmp_path):
    careful = await join("careful")
    await record(prober, shop.name, {tool: "v1"})
    listening = asyncio.create_task(revocation(events := careful.events()))
    await granted(careful, shop, needing(careful, tool))
    rules = [rule for rule in POLICY["rules"] if rule["name"] != "probers"]
    words = "policy", "test", written(tmp_path, {"rules": rules}), "--requester", careful.name
    assert "break" in (await asyncio.to_thread(stack.command, *words, code=1)).stdout
    async with policy_of(stack, tmp_path, rules) as shown:
        assert " 0 grants" not in shown
        assert (await listening).cause == "policy"
    await events.aclose()


async def test_a_baseline_ends_with_the_result(stack, join, prober, shop, tool, tmp_path):
    careful, guard = await join("careful"), await shop.guard(max_silence=0.5)
    rule = {"name": "baseline", "baseline": {"tools": ["*"], "for": "1h"}}
    async with policy_of(stack, tmp_path, [*POLICY["rules"], rule]):
        seen = await record(prober, shop.name, {tool: "v1"}, seconds=6)
        grant = await granted(careful, shop, needing(careful, tool))
        assert (grant.expires_at, grant.decision.agreed.baseline.seconds) == (seen.expires_at, 3600)
        with outage(stack):
            await denial(guard, grant, "unconfirmed", tool="other")
            assert verdict(guard, grant, tool=tool) == "allowed"
            await denial(guard, grant, "expired", tool=tool)


async def test_what_redis_holds_verifies_nothing(stack, join, prober, shop, tool):
    careful, redis = await join("careful"), stack.redis()
    await record(prober, shop.name, {tool: "v1"})
    await granted(careful, shop, needing(careful, tool))
    before = {key: redis.dump(key) for key in redis.scan_iter()}
    await record(prober, shop.name, {})

    async def is_refused():
        return not await careful.find(needing(careful, tool))

    await until(is_refused)
    await asyncio.sleep(MAX_STALE_SECONDS)  # For every worker.
    for key, value in before.items():
        if value:
            redis.restore(key, 60_000, value, replace=True)
    with pytest.raises(capneg.Rejected, match="no probe has verified"):
        await careful.negotiate(shop.name, needing(careful, tool))


async def test_an_empty_find_is_the_same_whatever_is_hidden(stack, join, prober, tool):
    guest, vault, shop = [await join(each) for each in ("guest", "vault", "shop")]
    requests = [
        needing(guest, name, require_verified=flag)
        for name in ("secret", f"{tool}_hidden")
        for flag in (False, True)
    ]
    await shop.advertise({"tools": [tool]})
    await record(prober, shop.name, {tool: ""})
    await granted(guest, shop, needing(guest, tool, require_verified=True))
    await asyncio.sleep(MAX_STALE_SECONDS)  # For every worker.

    async def told():
        answers = [await guest.find(each) for each in requests]
        return [(list(each), each.why, each.refusals) for each in answers]

    before = await told()
    await vault.advertise({"tools": ["secret", f"{tool}_hidden"], "standing": "1h"})
    await shop.advertise({"tools": [tool, "secret"]})
    await record(prober, shop.name, {tool: "", "secret": ""})
    await record(prober, vault.name, {"secret": ""})
    await asyncio.sleep(MAX_STALE_SECONDS)
    assert await told() == before
    assert all(why and not matches for matches, why, _ in before)
