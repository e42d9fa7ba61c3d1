"""A provider that has gone leaves an offer, and a negotiation wakes it."""

import asyncio
import contextlib

import pytest
from msgspec.structs import replace

import capneg
from capneg._tasks import end
from capneg_schemas.records import Epoch, Epochs, Roster
from capneg_workers import CONFIG, ROSTERS, EventFeed, Ledger, Registry
from tests.gateway.callers import asking
from tests.gateway.fronts import served, written
from tests.gateway.http_mcp import http_mcp
from tests.gateway.scripted_mcp import Script
from tests.support.documents import decide, needing, offering
from tests.support.manual import example
from tests.support.stack import running_stack
from tests.support.waiting import take, until
from tests.support.wire import now, wire_agent


async def leave(stack, *tools, name=None, standing="1h", **callbacks):
    """Advertise and go. Returns the provider's name."""
    name = name or (await stack.enrol("coder"))[0]
    async with stack.connect(name) as agent:
        offer = offering(agent, *tools or ["read_file"], standing=standing)
        await agent.advertise(offer, **callbacks)
    return name


async def wakes(stack, name):
    """The requester of each `wake`, as the operator sees them."""
    async with stack.store() as store:
        feed = EventFeed(Ledger(store), Registry(store))
        page = await feed.page(await feed.cursor_at(0), name)
    return [event.requester for event in page.events if event.type == "wake"]


async def age(stack, name, seconds):
    def aged(roster):
        since = roster.standing.since - 1000 * seconds
        return replace(roster, standing=replace(roster.standing, since=since))

    async with stack.store() as store:
        return (await store.edit(ROSTERS, name, Roster, aged))[0].standing


async def becomes_absent(wire, name):
    async def is_absent():
        reply = await wire.send(wire.negotiation(name, needing(wire)))
        return "is not advertising" in reply.get("message", "")

    await until(is_absent)


@pytest.mark.parametrize("standing", ["59s", "31d", True])
def test_its_time_is_bounded(standing):
    with pytest.raises(capneg.InvalidInput, match="standing"):
        decide({}, {"standing": standing})


async def test_grants_wake_it_once_and_refusals_never(stack, planner, join):
    name, stranger = await leave(stack), await join("stranger")
    for refused, tool in (stranger, "read_file"), (planner, "deploy"):
        with pytest.raises(capneg.Rejected):
            await refused.negotiate(name, needing(refused, tool))
    assert await wakes(stack, name) == []
    await asyncio.gather(*(planner.negotiate(name, needing(planner)) for _ in range(12)))
    assert await wakes(stack, name) == [planner.name]
    (row,) = [row for row in stack.command("agents").stdout.splitlines() if f"{name} " in row]
    assert "away, offer stands until" in row


async def test_the_manuals_waker_brings_a_provider_that_must_approve(stack, planner, wire):
    name, asked, names = await leave(stack, approve=lambda _: True), [], {"capneg": capneg}
    exec(example("docs/agents.md", "def waker"), names)
    with pytest.raises(capneg.Rejected):
        await planner.negotiate(name, needing(planner, "deploy"))
    assert await wakes(stack, name) == []

    def approve(inquiry):
        asked.append(inquiry.requester)
        return True

    async with stack.connect(name) as woken:

        async def start():
            await woken.advertise(offering(woken, "read_file"), approve=approve)

        waker = asyncio.create_task(names["waker"](stack.creds(name), start))
        await planner.negotiate(name, needing(planner))
        await end(waker)
    assert asked == [planner.name]
    await becomes_absent(wire, name)  # Its last advertisement left no offer.


async def test_a_call_waits_while_the_woken_provider_starts(stack, planner):
    def greet() -> str:
        return "awake"

    (name,) = await stack.enrol("coder")
    async with stack.connect(name) as first:
        await first.serve([greet], descriptor={"standing": "1h"})
    async with stack.connect(name) as woken, contextlib.aclosing(woken.events()) as events:
        grant = await planner.negotiate(name, needing(planner, "greet"))
        call = asyncio.create_task(grant.call("greet"))
        assert [event.type for event in await take(events, 2)] == ["agreed", "wake"]
        assert not call.done()
        await woken.serve([greet], descriptor={"standing": "1h"})
        assert await call == "awake"


async def test_a_provider_with_a_say_that_stays_away_grants_nothing(stack, wire):
    name = await leave(stack, on_query=lambda _: {})
    reply = await wire.send(wire.negotiation(name, needing(wire)))
    assert reply["code"] == "provider_absent"
    assert await wakes(stack, name) == [wire.name]
    assert await stack.records(wire.name) == []


async def test_find_marks_it_and_ranks_it_second(stack, planner, join):
    name = await leave(stack, "rare_tool")
    present = await join("coder")
    await present.advertise(offering(present, "rare_tool", standing="1h"))
    expected = [(present.name, False), (name, True)]
    matches = await planner.find(needing(planner, "rare_tool"))
    assert [(each.provider, each.away) for each in matches] == expected
    assert await wakes(stack, name) == []


async def test_a_narrower_return_revokes_what_was_granted_meanwhile(stack, planner):
    name, events = await leave(stack, "read_file", "search"), planner.events()
    grant = await planner.negotiate(name, needing(planner, "search"))
    await leave(stack, "read_file", name=name)
    async with contextlib.aclosing(events):
        revoked = [event for event in await take(events, 3) if event.type == "revoked"]
    assert [(event.grant_id, event.cause) for event in revoked] == [(grant.id, "offer")]


@pytest.mark.environment
async def test_it_survives_an_emptied_redis_and_its_grants_replay(stack, planner):
    name = await leave(stack, "flushed_tool")
    await planner.find(needing(planner, "flushed_tool"))
    stack.redis().flushall()
    assert [m.provider for m in await planner.find(needing(planner, "flushed_tool"))] == [name]
    grant = await planner.negotiate(name, needing(planner, "flushed_tool"))
    stack.command("replay", grant.id)


async def test_it_is_withdrawn_from_any_process(stack, wire):
    name = await leave(stack)
    async with stack.connect(name) as other:
        await other.withdraw()
    await becomes_absent(wire, name)


@pytest.mark.environment
async def test_it_lapses(stack, wire):
    name = await leave(stack)
    await age(stack, name, 3600)
    await becomes_absent(wire, name)


@pytest.mark.environment
async def test_a_suspension_ends_it_for_good(stack, wire):
    name = await leave(stack)
    stack.command("revoke", "--agent", name)
    stack.command("lift", name)
    await becomes_absent(wire, name)


@pytest.mark.environment
async def test_heartbeats_renew_it(stack, coder):
    await coder.advertise(offering(coder, "read_file", ttl=1, standing="1h"))
    aged = await age(stack, coder.name, 400)

    async def is_renewed():
        return (await age(stack, coder.name, 0)).since >= aged.since + 400_000

    await until(is_renewed)


@pytest.mark.environment
async def test_one_from_before_the_store_went_back_only_wakes(tmp_path):
    with running_stack(tmp_path) as own:
        name, (requester,) = await leave(own), await own.enrol("planner")
        async with own.store() as store:
            await store.put(CONFIG, "epochs", Epochs((Epoch(1, now(), 0, "a restore"),)))
        async with wire_agent(own.creds(requester)) as wire:

            async def answers(kind, text):
                reply = await wire.send(wire.negotiation(name, needing(wire)))
                return text in reply.get(kind, "")

            await until(lambda: answers("message", "has yet to wake"))
            await leave(own, name=name)
            await until(lambda: answers("type", "decided"))


async def killed(stack, *tools, ttl=1):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as coder:
        descriptor = offering(coder, *tools, ttl=ttl, standing="1h")
        await coder.send(coder.message("advertise", generation=1, descriptor=descriptor))
    return name


@pytest.mark.environment
async def test_a_provider_that_is_killed_leaves_it_too(stack, planner):
    name = await killed(stack, "read_file")

    async def is_woken():
        await planner.query(name, needing(planner))
        with contextlib.suppress(capneg.Unavailable):
            await planner.negotiate(name, needing(planner))
        return await wakes(stack, name)

    await until(is_woken)


@pytest.mark.environment
async def test_a_dead_replica_does_not_bring_back_what_its_successor_dropped(stack, planner):
    name = await killed(stack, "read_file", "dropped_tool", ttl=2)
    await leave(stack, "read_file", name=name)

    async def is_away():
        matches = await planner.find(needing(planner), limit=100)
        return any(each.provider == name and each.away for each in matches)

    await until(is_away)
    with pytest.raises(capneg.Rejected):
        await planner.negotiate(name, needing(planner, "dropped_tool"))


@pytest.mark.environment
async def test_a_gateway_takes_it_from_its_overlay(stack, planner, tmp_path):
    overlay = written(tmp_path, {"standing": "1h"})
    with http_mcp(Script(tmp_path)) as site:
        async with served(stack, "--upstream", site.url, "--overlay", overlay) as (name, _):
            pass
    await planner.negotiate(name, asking(planner))
    assert await wakes(stack, name) == [planner.name]
