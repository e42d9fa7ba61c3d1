"""Negotiations that share a signature are still checked, limited and recorded one by one."""

import asyncio

import pytest

import capneg
from tests.support.documents import decision_of, needing, offering
from tests.support.wire import now, wire_agent


async def answers(agent, members):
    """As a client does, it sends those again that were too slow for the bundle's reply."""
    replies = (await agent.send(agent.message("bundle", messages=members)))["replies"]
    return [
        reply or await agent.send(member) for member, reply in zip(members, replies, strict=True)
    ]


def outcomes(replies):
    return [each.get("code") or each["decision"]["outcome"] for each in replies]


async def test_each_member_gets_its_own_answer_in_its_place(stack, wire, planner, coder):
    def asking(*tools, **changes):
        return wire.negotiation(coder.name, needing(wire, *tools)) | changes

    stale = {"sent": now() - 16_000, "deadline": now() - 11_000}
    members = [
        asking(),
        asking("fly"),
        asking(agent=planner.name, request=needing(planner)),
        asking(broker="capneg:another"),
        asking(**stale),
        asking(type="query"),
        wire.message("revoke", grant_id="0" * 32, reason=""),
        wire.message("bundle", messages=[asking()]),
        17,
        asking("bash:git"),
    ]
    reply = await answers(wire, members)
    assert outcomes(reply) == [
        *("agreed", "rejected", "wrong_agent", "malformed", "clock_skew"),
        *["malformed"] * 4,
        "agreed",
    ]
    assert reply[-1]["decision"]["agreed"]["tools"] == ["bash:git"]
    ids = [each["id"] for each in reply if "id" in each]
    assert sorted(ids) == sorted(record.id for record in await stack.records(wire.name))
    assert await stack.records(planner.name) == []
    alone = await wire.send(wire.again(members[0]))
    assert alone["token"] == reply[0]["token"]


@pytest.mark.parametrize(
    ("count", "padding", "code"), [(0, 0, "malformed"), (17, 0, "malformed"), (2, 40, "too_large")]
)
async def test_a_bundle_out_of_bounds_is_refused_whole(stack, wire, coder, count, padding, code):
    request = needing(wire) | {"x-padding": "x" * 1024 * padding}
    members = [wire.negotiation(coder.name, request) for _ in range(count)]
    assert (await wire.send(wire.message("bundle", messages=members)))["code"] == code
    assert await stack.records(wire.name) == []


async def test_each_member_spends_an_allowance(stack, coder):
    (name,) = await stack.enrol("rationed")
    async with wire_agent(stack.creds(name)) as slow:
        members = [slow.negotiation(coder.name, needing(slow)) for _ in range(5)]
        reply = await answers(slow, members)
    assert sorted(outcomes(reply)) == ["agreed"] * 3 + ["rate_limited"] * 2


async def test_the_client_bundles_and_each_caller_gets_its_own_grant(stack, planner, join):
    coder, tools = await join("coder"), [f"tool_{number}" for number in range(40)]
    await coder.advertise(offering(coder, *tools[::2]))
    async with wire_agent(stack.creds(planner.name)) as same:
        replies = await same.connection.subscribe(f"capneg.v1.to.{planner.name}.inbox.>")
        await same.send(same.message("list_keys"))
        calls = (decision_of(planner.negotiate(coder.name, needing(planner, t))) for t in tools)
        decisions = await asyncio.gather(*calls)
        while b'"bundled"' not in (await replies.next_msg(30)).data:
            pass
    for number, (tool, decision) in enumerate(zip(tools, decisions, strict=True)):
        assert decision.findings[0].item == f"tool:{tool}"
        assert decision.allows(tool=tool) == (number % 2 == 0)
    assert len(await stack.records(planner.name)) == len(tools)


async def test_a_cancelled_call_takes_no_other_with_it(planner, coder):
    calls = [asyncio.create_task(planner.negotiate(coder.name, needing(planner))) for _ in range(5)]
    await asyncio.sleep(0)
    calls.pop(1).cancel()
    await asyncio.sleep(0)
    calls.pop(1).cancel()
    assert len({grant.id for grant in await asyncio.gather(*calls)}) == 3


async def test_the_members_of_a_refused_bundle_are_sent_alone(planner, coder, monkeypatch):
    refused = []

    async def refuse(messages, timeout):
        refused.append(messages)
        raise capneg.InvalidInput("is too large", code="too_large")

    monkeypatch.setattr(planner._channel._bundler, "_ask", refuse)
    calls = (planner.negotiate(coder.name, needing(planner)) for _ in range(3))
    assert len({grant.id for grant in await asyncio.gather(*calls)}) == 3
    assert len(refused) == 1
