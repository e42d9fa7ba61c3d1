"""Both parties have their say, and no stray message changes it."""

import asyncio
import itertools
from typing import get_args

import pytest

import capneg
from capneg_schemas.wire import TRANSITIONS, Step
from tests.support.documents import needing, offering
from tests.support.guards import verdict
from tests.support.waiting import eventually
from tests.support.wire import wire_agent


def everything(agent):
    return {"agent": agent.name, "want": {"tools": "*"}}


def test_no_order_of_steps_is_bound_without_each_or_after_a_rejection():
    for steps in itertools.product(get_args(Step), repeat=6):
        phase, taken = None, []
        for step in steps:
            taken += [step] * ((phase, step) in TRANSITIONS)
            phase = TRANSITIONS.get((phase, step), phase)
        assert (phase == "bound") == (taken == ["query", "advertise", "bind", "approve", "issue"])
        assert (phase == "rejected") == ("reject" in taken)


async def test_a_provider_answers_each_requester_within_its_standing_offer(join, planner, coder):
    asked, other, outsider = [], await join("planner"), await join("outsider")

    def on_query(inquiry):
        asked.append((inquiry.requester, inquiry.request["want"], inquiry.decision))
        return (
            {"tools": ["read_file", "never_advertised"]} if inquiry.requester == other.name else {}
        )

    await coder.advertise(offering(coder, "read_file", "write_file"), on_query=on_query)
    with pytest.raises(capneg.Rejected):
        await outsider.negotiate(coder.name, everything(outsider))
    for agent, tools in [(planner, ("read_file", "write_file")), (other, ("read_file",))]:
        assert (await agent.negotiate(coder.name, everything(agent))).decision.agreed.tools == tools
    assert asked == [(agent.name, {"tools": ["*"]}, None) for agent in (planner, other)]


async def test_a_provider_that_approves_is_asked_about_every_kind_of_grant(join, coder):
    lead, tester, asked = await join("planner-lead"), await join("tester"), []

    async def approve(inquiry):
        asked.append((inquiry.requester, inquiry.delegator, inquiry.decision.agreed.tools))
        return True

    await coder.advertise(offering(coder, "read_file", "more"), approve=approve)
    for _ in range(2):
        grant = await lead.negotiate(coder.name, everything(lead))
    proposal = await lead.query(coder.name, needing(lead))
    assert len(asked) == 2
    await proposal.bind()
    await lead.delegate(grant, tester.name, needing(tester))
    assert asked == [
        *[(lead.name, None, ("more", "read_file"))] * 2,
        (lead.name, None, ("read_file",)),
        (tester.name, lead.name, ("read_file",)),
    ]


def refuse(_):
    raise capneg.Denied("not\ntoday")


@pytest.mark.parametrize(
    ("callbacks", "words"),
    [
        ({"on_query": refuse}, "not today"),
        ({"on_query": lambda _: None}, "it could not answer"),
        ({"on_query": lambda _: {"profile": "nothing@1"}}, "it could not answer"),
        ({"approve": refuse}, "not today"),
        ({"approve": lambda _: "yes"}, "not approved"),
        ({"approve": lambda _: 1 / 0}, "it could not answer"),
    ],
)
async def test_anything_but_a_clear_yes_is_a_recorded_refusal(
    stack, planner, coder, callbacks, words
):
    await coder.advertise(offering(coder, "read_file"), **callbacks)
    with pytest.raises(capneg.Rejected, match=f"{coder.name} refused: {words}"):
        await planner.negotiate(coder.name, needing(planner))


async def test_a_requester_binds_what_it_saw_or_rejects_it(stack, planner, coder):
    taken, declined, overtaken = [
        await planner.query(coder.name, everything(planner)) for _ in range(3)
    ]
    assert await stack.records(planner.name) == []
    grant = await taken.bind()
    assert (grant.id, grant.decision.agreed) == (taken.id, taken.decision.agreed)
    assert (await taken.bind()).token == grant.token
    with pytest.raises(capneg.InvalidInput, match="bound already"):
        await taken.reject()
    await declined.reject("too little")
    await coder.advertise(offering(coder, "read_file", "bash", "more"))
    with pytest.raises(capneg.Rejected, match="refused: too little"):
        await declined.bind()
    with pytest.raises(capneg.Unavailable, match="what is proposed changed"):
        await overtaken.bind()
    assert [record.outcome for record in await stack.records(planner.name)] == [
        "agreed",
        "rejected",
    ]
    assert verdict(await coder.guard(), grant) == "allowed"


@pytest.mark.parametrize("callback", ["on_query", "approve"])
async def test_a_silent_provider_is_named(planner, coder, callback):
    await coder.advertise(offering(coder, "read_file"), **{callback: lambda _: asyncio.Future()})
    with pytest.raises(capneg.Unavailable, match=f"^{coder.name} did not answer") as silence:
        await planner.negotiate(coder.name, needing(planner), timeout=0.7)
    assert silence.value.code == "handshake_timeout"


async def test_a_requester_that_binds_too_late_is_named(wire, coder):
    query = wire.negotiation(coder.name, needing(wire), type="query", within=500)
    proposal = (await wire.send(query))["proposal"]
    await eventually(lambda: wire.again(query)["sent"] > query["started"] + 1000)
    late = await wire.send(wire.again(query) | {"type": "bind", "proposal": proposal})
    assert (late["code"], late["message"]) == (
        "handshake_timeout",
        f"{wire.name} did not answer in time",
    )


async def test_a_message_out_of_order_or_from_another_agent_changes_nothing(stack, wire):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as coder:
        questions = await coder.connection.subscribe(f"capneg.v1.to.{name}.query")
        wide, narrow = offering(coder, "read_file", "more"), offering(coder, "read_file")
        consulted = {"answers": True, "approves": True}
        await coder.send(coder.message("advertise", generation=1, descriptor=wide, **consulted))
        query = wire.negotiation(name, everything(wire), type="query")

        async def requester(kind="query", **fields):
            reply = await wire.send(wire.again(query) | {"type": kind, **fields})
            return reply.get("code") or reply

        async def provider(kind, agent=coder, **fields):
            assert (await agent.send(agent.message(kind, id=id_, **fields)))["type"] == "done"

        assert await requester("bind", proposal="x") == "out_of_order"
        assert await requester() == "awaiting_provider"
        id_ = (await questions.next_msg(10)).data.decode().partition('"id":"')[2][:32]
        await provider("approve", proposal="x")
        await provider("refuse", agent=wire, reason="not mine to refuse")
        assert await requester("bind", proposal="x") == "out_of_order"
        await provider("answer", descriptor=narrow)
        await provider("answer", descriptor=wide)
        proposal = (await requester())["proposal"]
        await provider("approve", proposal=proposal)
        assert await requester("bind", proposal=proposal) == "awaiting_provider"
        await provider("approve", proposal="another")
        await provider("approve", agent=wire, proposal=proposal)
        assert await requester("bind", proposal=proposal) == "awaiting_provider"

        key, redis = f"capneg:v1:handshake:{id_}", stack.redis()
        assert 0 < redis.ttl(key) <= 90
        genuine = redis.get(key)
        redis.set(key, genuine.replace(b"binding", b"approved"), ex=60)
        assert await requester("bind", proposal=proposal) == "out_of_order"
        redis.set(key, genuine, ex=60)

        await provider("approve", proposal=proposal)
        bound = await requester("bind", proposal=proposal)
        await provider("refuse", reason="too late")
        assert (await requester("bind", proposal=proposal))["token"] == bound["token"]
    assert bound["decision"]["agreed"]["tools"] == ["read_file"]
    assert len(await stack.records(wire.name)) == 1
