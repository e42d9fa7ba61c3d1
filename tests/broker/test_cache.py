"""Redis speeds decisions up, and is believed in nothing."""

import asyncio
import contextlib
import json
import re

import pytest

import capneg
from capneg_workers.constants import MAX_STALE_SECONDS
from tests.support.documents import decision_of, needing, offering
from tests.support.wire import now, wire_agent


def entries(stack, requester):
    return stack.redis().keys(f"capneg:v1:decision:{requester.name}:*")


async def test_a_cached_decision_still_gives_a_new_grant(planner, coder):
    first = await planner.negotiate(coder.name, needing(planner))
    second = await planner.negotiate(coder.name, needing(planner))
    assert (first.cached, second.cached) == (False, True)
    assert first.decision == second.decision
    assert first.id != second.id
    assert first.token != second.token


async def test_a_refusal_is_cached_and_not_retried(stack, planner, coder):
    for _ in range(2):
        with pytest.raises(capneg.Rejected):
            await planner.negotiate(coder.name, needing(planner, "fly"))
    assert [record.cached for record in await stack.records(planner.name)] == [False, True]


async def test_a_changed_descriptor_counts_at_once_under_the_same_version(planner, coder):
    await planner.negotiate(coder.name, needing(planner))
    await coder.advertise(offering(coder, "bash"))
    for _ in range(6):
        with pytest.raises(capneg.Rejected):
            await planner.negotiate(coder.name, needing(planner))


async def test_neither_a_cached_decision_nor_a_grant_outlives_a_sunset(planner, coder):
    sunset = now() // 1000 + 4
    await coder.advertise(offering(coder, "old", deprecated=[{"tool": "old", "sunset": sunset}]))
    grants = []
    while now() < sunset * 1000:
        with contextlib.suppress(capneg.Rejected):
            grants.append(await planner.negotiate(coder.name, needing(planner, "old")))
        await asyncio.sleep(0.1)
    assert {grant.expires_at for grant in grants} == {sunset}
    assert grants[-1].cached
    assert grants[-1].decision.findings[-1].code == "deprecated"
    with pytest.raises(capneg.Rejected, match="retired it"):
        await planner.negotiate(coder.name, needing(planner, "old"))


async def test_everything_in_redis_expires(stack, planner, coder):
    await planner.negotiate(coder.name, needing(planner))
    redis = stack.redis()
    (decision,) = entries(stack, planner)
    assert 0 < redis.ttl(decision) <= 300
    assert -1 not in map(redis.ttl, redis.keys())


async def test_an_edited_cache_entry_is_ignored(stack, planner, coder):
    await planner.negotiate(coder.name, needing(planner))
    (key,) = entries(stack, planner)
    stack.redis().set(key, stack.redis().get(key).replace(b'["read_file"]', b'["bash"]'))
    grant = await planner.negotiate(coder.name, needing(planner))
    assert (grant.cached, grant.decision.agreed.tools) == (False, ("read_file",))


async def test_a_cache_entry_moved_to_another_key_is_ignored(stack, planner, coder):
    await planner.negotiate(coder.name, needing(planner))
    (granted,) = entries(stack, planner)
    await decision_of(planner.negotiate(coder.name, needing(planner, "bash:rm")))
    (refused,) = set(entries(stack, planner)) - {granted}
    stack.redis().set(refused, stack.redis().get(granted))
    with pytest.raises(capneg.Rejected):
        await planner.negotiate(coder.name, needing(planner, "bash:rm"))


@pytest.mark.parametrize("planted", ["an old one", "another agent's", "a changed one", "junk"])
async def test_a_proof_out_of_its_place_keeps_no_provider_alive(stack, wire, planted):
    name, other = await stack.enrol("coder", "coder")
    redis, key = stack.redis(), "capneg:v1:presence:{}".format
    async with wire_agent(stack.creds(name)) as coder, wire_agent(stack.creds(other)) as neighbour:
        for each in coder, neighbour:
            offer = {"generation": 1, "descriptor": offering(each, "a")}
            digest = (await each.send(each.message("advertise", **offer)))["digest"]
            if each is coder:
                assert (await wire.send(wire.negotiation(name, needing(wire, "a"))))["token"]
                # As if it had been sent long ago, and were repeated now.
                times = {"sent": now() - 30_000, "deadline": now()}
                await each.send(each.message("heartbeat", generation=1, digest=digest, **times))
    old = redis.hget(key(name), "proof")
    proof = {
        "an old one": old,
        "another agent's": redis.hget(key(other), "proof"),
        "a changed one": re.sub(rb" \d{13} ", b" %d " % now(), old),
        "junk": b"\xff",
    }[planted]
    redis.hset(key(name), mapping={"proof": proof, "proof:": proof, "heard:": now()})
    reply = await wire.send(wire.negotiation(name, needing(wire, "a")))
    assert reply["code"] == "provider_absent"


async def test_a_replaced_descriptor_cannot_be_put_back(stack, planner, coder):
    key, redis = f"capneg:v1:presence:{coder.name}", stack.redis()
    earlier = redis.hgetall(key)
    await coder.advertise(offering(coder, "read_file"))
    await asyncio.sleep(MAX_STALE_SECONDS)
    redis.hset(key, mapping=earlier)
    with pytest.raises(capneg.Rejected, match="does not offer"):
        await planner.negotiate(coder.name, needing(planner, "bash:git"))


async def test_the_spelling_of_a_request_does_not_matter(wire, coder):
    request = needing(wire) | {"limits": {"a": 1, "b": 2}}
    respelled = json.loads(json.dumps(request, sort_keys=True))
    respelled |= {"ttl": "15m", "want": {}, "limits": {"b": "2", "a": 1}, "x-note": "same"}
    replies = [await wire.send(wire.negotiation(coder.name, r)) for r in (request, respelled)]
    assert [reply["cached"] for reply in replies] == [False, True]
