"""While one agent sends all that it can of each kind, another's work and records are untouched."""

import asyncio
import contextlib
import json
import secrets
from collections import Counter

import pytest

import capneg
from capneg_workers import read_reports
from capneg_workers.services import quotas
from capneg_workers.store.grants import Ledger, notices_of
from capneg_workers.store.layout import CALL_SUBJECT, CALLS, NOTICES_OF_A_PAIR
from tests.support.disk import MIB, without_archiver
from tests.support.documents import needing, offering
from tests.support.stack import EVERYTHING, running_stack
from tests.support.waiting import eventually, until
from tests.support.wire import now, wire_agent

pytestmark = pytest.mark.environment

POLICY = {
    "rules": [
        {"name": "open", "match": {"requester": ["planner*", "greedy*"]}, "allow": EVERYTHING},
        {"name": "greedy", "match": {"requester": "greedy*"}, "storage_quota": "1MiB"},
        {"name": "small", "match": {"provider": "small*"}, "storage_quota": "1MiB"},
    ]
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("greed"), POLICY) as stack, without_archiver(stack):
        yield stack


@contextlib.asynccontextmanager
async def new_wire(stack, prefix):
    (name,) = await stack.enrol(prefix)
    async with wire_agent(stack.creds(name)) as agent:
        yield agent


def names(count, length=1000):
    return [secrets.token_hex(length // 2) for _ in range(count)]


def report(agent, count, **fields):
    call = {"time": now(), "grant_id": "0" * 32, "caller": "planner"} | fields
    calls = [call | {"items": names(1)} for _ in range(count)]
    return agent.message("report", key=secrets.token_hex(8), calls=calls, lost=0)


async def bytes_in_jetstream(stack):
    async with stack.store() as store:
        return sum(each.state.bytes for each in await store.jetstream.streams_info())


def bytes_in_redis(stack, name):
    with stack.redis() as redis:
        keys = redis.scan_iter(f"*{name}*", 10_000)
        # By default Redis extrapolates from five fields, of which the large one may be one.
        return sum(redis.memory_usage(key, samples=0) or 0 for key in keys)


async def tally(stack, name):
    """How many of the agent's calls the audit has, and how many it shows as lost."""
    async with stack.store() as store:
        reports = [each async for each in read_reports(store) if each.agent == name]
    return sum(len(each.calls) for each in reports), sum(each.lost for each in reports)


async def flood(agent, provider, rounds):
    """About 250 KB of each kind in each round. Returns the replies' codes by kind."""

    def asking(part):
        request = needing(agent) | {part: {"tools": ["read_file", *names(250)]}}
        return agent.negotiation(provider, request)

    def advertising(generation):
        descriptor = offering(agent, *names(250))
        return agent.message(
            "advertise", generation=generation, descriptor=descriptor, replica=f"r{generation}"
        )

    kinds = {
        "grants": lambda _: asking("want"),
        "refusals": lambda _: asking("require"),
        "offers": advertising,
        "calls": lambda _: report(agent, 250),
        "anonymous": lambda _: report(agent, 250, grant_id=None, denied="no_grant"),
    }
    seen = {kind: Counter() for kind in kinds}

    async def send(kind):
        for number in range(1, rounds + 1):
            reply = await agent.send(kinds[kind](number))
            if reply.get("code") == "rate_limited":
                assert reply["retry_after"] > 0
            is_past = reply.get("lost") or "past its storage quota" in reply.get("message", "")
            seen[kind]["past the quota" if is_past else reply.get("code", "served")] += 1

    await asyncio.gather(*map(send, kinds))
    return seen


@pytest.mark.parametrize(
    ("prefix", "bound", "limited"),
    [
        ("stranger", 4.5 * MIB, ["offers", "calls", "anonymous"]),
        ("greedy", 5 * 4.25 * MIB, ["grants", "refusals", "offers", "calls", "anonymous"]),
    ],
    ids=["no rule admits it", "with grants"],
)
async def test_a_flood_of_each_kind_touches_nobody_else(
    stack, planner, coder, prefix, bound, limited
):
    guard, grants = await coder.guard(), []

    async def work():
        grants.append(await planner.negotiate(coder.name, needing(planner)))
        guard.check(grants[0].token, caller=planner.name, tool="read_file")

    await work()
    async with new_wire(stack, prefix) as agent:
        await agent.send(agent.negotiation(coder.name, needing(agent)))
        before = await bytes_in_jetstream(stack)
        flooding = asyncio.create_task(flood(agent, coder.name, 30))
        while not (await asyncio.wait([flooding], timeout=0.25))[0]:
            await work()
        seen = flooding.result()
    await work()
    await guard.close()

    assert all(seen[kind]["past the quota"] for kind in limited), seen
    assert await bytes_in_jetstream(stack) - before < bound + 4096 * len(grants)
    assert bytes_in_redis(stack, agent.name) < (2 if prefix == "stranger" else 20) * MIB
    assert sum(await tally(stack, agent.name)) == 2 * 30 * 250

    assert [record.id for record in await stack.records(planner.name)] == [g.id for g in grants]
    assert (await tally(stack, coder.name), guard.lost_calls) == ((len(grants), 0), 0)
    await asyncio.to_thread(stack.command, "replay", grants[0].id)


async def test_an_agent_that_has_used_up_its_refusals_still_gets_a_first_grant(stack, coder):
    async with new_wire(stack, "planner") as agent:

        async def refusal_has(code):
            message = agent.negotiation(coder.name, needing(agent, *names(200)))
            return (await agent.send(message)).get("code") == code

        await until(lambda: refusal_has("rate_limited"))
        assert (await agent.send(agent.negotiation(coder.name, needing(agent))))["token"]
        # It now has a grant, so its refusals have room again.
        await until(lambda: refusal_has(None))


async def test_a_new_provider_pays_once_for_a_large_descriptor_on_many_replicas(stack, planner):
    async with new_wire(stack, "coder") as coder:
        descriptor = offering(coder, "read_file", *names(1000, 108))
        messages = [
            coder.message("advertise", generation=1, descriptor=descriptor, replica=f"r{n}")
            for n in range(30)
        ]
        for some in (messages[:15], messages[15:]):
            replies = await asyncio.gather(*map(coder.send, some))
            assert {reply["type"] for reply in replies} == {"standing"}
        assert bytes_in_redis(stack, coder.name) < MIB / 4
        assert await planner.negotiate(coder.name, needing(planner))
        # As the provider of a grant, it may advertise more than one with none.
        for generation in range(2, 12):
            changed = offering(coder, "read_file", *names(250))
            message = coder.message("advertise", generation=generation, descriptor=changed)
            assert (await coder.send(message))["type"] == "standing"


async def test_new_answers_stop_only_the_requester_that_causes_them(stack, planner, join):
    coder, tools = await join("small"), ["read_file", *names(200)]
    await coder.advertise(offering(coder, "read_file"), on_query=lambda _: {"tools": tools})
    for _ in range(30):
        await planner.negotiate(coder.name, needing(planner))

    async def negotiate_with_new_answers():
        for _ in range(30):
            tools[1:] = names(200)
            await planner.negotiate(coder.name, needing(planner))

    with pytest.raises(capneg.Unavailable, match=f"{coder.name} is past its .* for answers"):
        await negotiate_with_new_answers()
    other = await join("planner")
    tools[1:] = names(200)
    assert await other.negotiate(coder.name, needing(other))
    await coder.advertise(offering(coder, "read_file", "bash"))
    assert await planner.negotiate(coder.name, needing(planner, "bash"))


async def test_a_provider_that_keeps_changing_drops_only_its_own_notices(stack, planner, join):
    quiet, restless = await join("coder"), await join("coder")
    for provider in (quiet, restless):
        await provider.advertise(offering(provider, "read_file"))
        await planner.negotiate(provider.name, needing(planner))
    async with stack.store() as store:
        notices = Ledger(store).notices

        async def change(provider):
            last = await notices.last_sequence()
            await provider.advertise(offering(provider, "read_file", *names(1, 8)))
            await until(lambda: notices.first(1, notices_of(planner.name, provider.name), last))

        for provider in [quiet, *[restless] * (NOTICES_OF_A_PAIR + 3)]:
            await change(provider)
        subjects = [notices_of(planner.name, each.name) for each in (quiet, restless)]
        kept = [len(await notices.first(100, subject, 0)) for subject in subjects]
    assert kept == [1, NOTICES_OF_A_PAIR]


async def test_strangers_at_a_guard_cost_it_no_real_record_and_are_counted(stack, planner, join):
    coder = await join("small")
    await coder.advertise(offering(coder, "read_file"))
    grant, guard = await planner.negotiate(coder.name, needing(planner)), await coder.guard()
    before = stack.metrics()
    for _ in range(100):
        guard.check(grant.token, caller=planner.name, tool="read_file")
        for _ in range(400):
            with contextlib.suppress(capneg.Denied):
                guard.check("no token", caller="anyone", tool="x" * 1000)
    await eventually(lambda: guard.lost_calls > 30_000)
    await coder.advertise(offering(coder, "read_file", "bash"))
    await guard.close()

    stored, lost = await tally(stack, coder.name)
    assert (stored + lost, lost) == (40_100, guard.lost_calls)
    assert sum(call.denied is None for call in await stack.calls(coder.name)) == 100
    assert (stack.metrics() - before)["capneg_guard_calls_total", "lost"] == lost
    shown = (await asyncio.to_thread(stack.command, "audit", "calls", "--json")).stdout
    assert lost == sum(e.get("lost", 0) for e in json.loads(shown) if e["provider"] == coder.name)


async def test_a_mixed_report_keeps_its_real_calls_and_a_retry_counts_nothing_twice(stack):
    async with new_wire(stack, "coder") as coder:
        message = report(coder, 400, grant_id=None, denied="no_grant") | {"lost": 7}
        message["calls"] += report(coder, 3)["calls"]
        replies = [await coder.send(coder.again(message)) for _ in range(6)]
    assert [reply["lost"] for reply in replies] == [400] * 6
    assert await tally(stack, coder.name) == (3, 407)


async def test_a_guard_whose_counts_are_refused_keeps_them_until_there_is_room(
    stack, planner, coder
):
    async with wire_agent(stack.creds(coder.name)) as twin:
        replies = [await twin.send(report(twin, 0)) for _ in range(500)]
    assert replies[-1]["code"] == "rate_limited"
    assert "storage quota for lost calls (128 KiB" in replies[-1]["message"]

    guard, refused = await coder.guard(), ("capneg_over_quota_total", "lost_calls")
    before = stack.metrics()[refused]
    for _ in range(30_000):
        with contextlib.suppress(capneg.Denied):
            guard.check("no token", caller="anyone", tool="x" * 1000)
    assert 0 < guard.lost_calls <= 5000, "some may have been sent meanwhile"
    await eventually(lambda: stack.metrics()[refused] > before)

    grant = await planner.negotiate(coder.name, needing(planner))
    guard.check(grant.token, caller=planner.name, tool="read_file")

    async def is_complete():
        return sum(await tally(stack, coder.name)) == 30_001

    await until(is_complete)
    assert (await tally(stack, coder.name))[1] == guard.lost_calls
    assert stack.metrics()[refused] - before < 20


async def test_the_calls_under_a_grant_that_has_just_expired_are_kept(stack, planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner) | {"ttl": 1})
    await eventually(lambda: now() > grant.expires_at * 1000 + 100)
    async with wire_agent(stack.creds(coder.name)) as twin:
        for _ in range(4):
            assert (await twin.send(report(twin, 500)))["lost"] == 0


async def test_a_report_that_the_stream_cannot_take_costs_no_quota(stack):
    async with new_wire(stack, "coder") as coder, stack.store() as store:
        message, config = report(coder, 100), (await store.jetstream.stream_info(CALLS)).config
        await store.jetstream.update_stream(config.evolve(subjects=[f"{CALL_SUBJECT}.nobody"]))
        try:
            replies = [await coder.send(coder.again(message)) for _ in range(10)]
        finally:
            await store.jetstream.update_stream(config)
        assert {reply["code"] for reply in replies} == {"store_unavailable"}
        assert (await coder.send_until_decided(message))["lost"] == 0


@pytest.mark.parametrize("fault", ["emptied", "refusing"])
async def test_without_redis_each_worker_keeps_the_bound_and_reports_go_on(stack, fault):
    async with new_wire(stack, "coder") as coder:
        with stack.redis() as redis:
            if fault == "refusing":
                redis.execute_command("ACL SETUSER default -eval")
            try:
                for _ in range(40):
                    assert (await coder.send(report(coder, 50)))["type"] == "done"
                    for key in redis.scan_iter(f"capneg:v1:quota:{coder.name}:*", 10_000):
                        redis.delete(key)
            finally:
                redis.execute_command("ACL SETUSER default +eval")
    stored, lost = await tally(stack, coder.name)
    assert stored + lost == 2000
    assert 300 <= stored <= 2 * 384


async def test_a_typical_negotiation_pays_nothing_into_redis(stack, planner, coder):
    for _ in range(20):
        await planner.negotiate(coder.name, needing(planner))
    with stack.redis() as redis:
        assert redis.keys(f"capneg:v1:quota:{planner.name}:*") == []


async def test_a_flooding_holder_loses_only_its_denied_calls(stack, planner, join):
    coder, greedy = await join("small"), await join("planner")
    await coder.advertise(offering(coder, "read_file"))
    guard = await coder.guard()
    grants = [await each.negotiate(coder.name, needing(each)) for each in (planner, greedy)]
    for _ in range(200):
        for grant in grants:
            guard.check(grant.token, caller=grant.holder, tool="read_file")
        for _ in range(60):
            with contextlib.suppress(capneg.Denied):
                guard.check(grants[1].token, caller=greedy.name, tool="x" * 1000)
        await asyncio.sleep(0.01)

    async def is_complete():
        return sum(await tally(stack, coder.name)) == 200 * 62

    await until(is_complete)
    kept = Counter((call.caller, call.denied) for call in await stack.calls(coder.name))
    assert (kept[planner.name, None], kept[greedy.name, None]) == (200, 200)
    assert guard.lost_calls > 8000


async def test_invented_callers_raise_no_allowance_and_add_no_key(stack, planner, join):
    coder = await join("small")
    await coder.advertise(offering(coder, "read_file"))
    await planner.negotiate(coder.name, needing(planner))
    async with wire_agent(stack.creds(coder.name)) as twin:
        for _ in range(20):
            message = report(twin, 400)
            for call in message["calls"]:
                call["caller"] = secrets.token_hex(8)
            await twin.send(message)
    assert 3000 < (await tally(stack, coder.name))[0] < 4600
    with stack.redis() as redis:
        assert len(redis.keys(f"capneg:v1:quota:{coder.name}:*")) <= 5


async def test_a_suspended_agent_has_the_quota_of_one_without_a_grant(stack, planner, coder):
    await planner.negotiate(coder.name, needing(planner))
    async with wire_agent(stack.creds(planner.name)) as twin:

        async def lost():
            return (await twin.send(report(twin, 500)))["lost"]

        assert await lost() == 0
        await asyncio.to_thread(stack.command, "revoke", "--agent", planner.name)
        assert await lost() == 500


@pytest.mark.parametrize("ending", ["revoked", "expired"])
async def test_a_grant_stops_counting_soon_after_its_end(
    stack, planner, coder, ending, monkeypatch
):
    request = needing(planner) | ({"ttl": 1} if ending == "expired" else {})
    grant = await planner.negotiate(coder.name, request)
    if ending == "revoked":
        await planner.revoke(grant.id)
    async with stack.store() as store:
        search = quotas.Quotas(None, None, Ledger(store), None, None)._may_have_grant
        assert await search(planner.name)
        monkeypatch.setattr(quotas, "_GRACE_SECONDS", 0)

        async def is_over():
            return not (await search(planner.name) or await search(coder.name))

        await until(is_over)
