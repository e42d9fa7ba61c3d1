"""A message that is sent again while it is fresh does nothing that the first did not do."""

import json

import pytest

from capneg_workers.store.grants import Ledger, revocations_of
from capneg_workers.store.layout import CALL_SUBJECT, CALLS
from capneg_workers.store.streams import StreamReader
from tests.support.documents import needing, offering
from tests.support.waiting import PATIENCE, eventually, until
from tests.support.wire import now, wire_agent


@pytest.fixture
async def provider(stack):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as agent:
        yield agent


def advertisement(provider, generation, *tools, **more):
    descriptor = offering(provider, *tools, **more)
    return provider.message("advertise", generation=generation, descriptor=descriptor)


def about(standing, provider, kind):
    return provider.message(kind, generation=standing["generation"], digest=standing["digest"])


async def on_offer(wire, provider):
    request = {"agent": wire.name, "want": {"tools": "*"}}
    reply = await wire.send(wire.negotiation(provider.name, request, type="query"))
    return reply.get("code") or reply["decision"]["agreed"]["tools"]


@pytest.mark.parametrize("kind", ["negotiate", "bind"])
async def test_a_negotiation_gets_its_first_grant_and_never_a_revoked_one(stack, wire, coder, kind):
    message = wire.negotiation(coder.name, needing(wire))
    query = message | {"type": "query"}
    if kind == "bind":
        message |= {"type": "bind", "proposal": (await wire.send(query))["proposal"]}
    first = await wire.send(message)
    assert (await wire.send(message))["token"] == first["token"] is not None
    await coder.revoke(first["id"])
    await wire.send(query)
    assert (await wire.send(message))["code"] == "changed"
    assert [record.grant_id for record in await stack.records(wire.name)] == [first["id"]]


async def test_a_revocation_and_a_report_are_stored_once(stack, wire, coder):
    grant = await wire.send(wire.negotiation(coder.name, needing(wire)))
    revoke = wire.message("revoke", grant_id=grant["id"], reason="")
    report = wire.message("report", key=grant["id"], calls=[], lost=1)
    for message in [revoke, report] * 3:
        assert (await wire.send(message))["type"] == "done"
    async with stack.store() as store:
        revocations = Ledger(store).revocations.read(revocations_of(wire.name, coder.name))
        reports = StreamReader(store, CALLS).read(f"{CALL_SUBJECT}.{wire.name}")
        assert len([each async for each in revocations]) == 1
        assert len([each async for each in reports]) == 1


async def test_an_old_heartbeat_or_withdrawal_leaves_a_later_offer_alone(wire, provider):
    wide = await provider.send(advertisement(provider, 1, "a", "b"))
    old = [about(wide, provider, kind) for kind in ("heartbeat", "withdraw")]
    for message in old:
        await provider.send(message)
    assert (await provider.send(old[0]))["generation"] == 0
    assert await on_offer(wire, provider) == "provider_absent"
    await provider.send(advertisement(provider, 2, "a"))
    assert [(await provider.send(message))["generation"] for message in old] == [2, 2]
    assert await on_offer(wire, provider) == ["a"]


async def test_an_old_advertisement_does_not_bring_back_what_was_withdrawn(wire, provider):
    old = [advertisement(provider, 1, "a", "b"), advertisement(provider, 2, "a")]
    *_, narrow = [await provider.send(message) for message in old]
    await eventually(lambda: now() > old[-1]["sent"])
    await provider.send(about(narrow, provider, "withdraw"))
    assert [(await provider.send(message))["generation"] for message in old] == [0, 0]
    assert await on_offer(wire, provider) == "provider_absent"
    # A process that starts again may count from 1 again.
    await provider.send(advertisement(provider, 1, "c"))
    assert await on_offer(wire, provider) == ["c"]


async def test_an_old_advertisement_does_not_replace_a_later_one_that_lapsed(wire, provider):
    wide = advertisement(provider, 1, "a", "b") | {"sent": now() - 1}
    await provider.send(wide)
    await provider.send(advertisement(provider, 2, "a", ttl=1))

    async def has_lapsed():
        return await on_offer(wire, provider) == "provider_absent"

    await until(has_lapsed)
    assert (await provider.send(wide))["generation"] == 2
    assert await has_lapsed()


async def test_a_providers_words_count_in_their_own_handshake_alone(wire, provider):
    questions = await provider.connection.subscribe(f"capneg.v1.to.{provider.name}.*")
    await provider.send(advertisement(provider, 1, "a") | {"answers": True, "approves": True})

    async def question(message):
        assert (await wire.send(wire.again(message)))["code"] == "awaiting_provider"
        return json.loads((await questions.next_msg(PATIENCE)).data.partition(b"\n")[2])

    first, second = (wire.negotiation(provider.name, needing(wire, "a")) for _ in range(2))
    id_ = (await question(first))["id"]
    answer = provider.message("answer", id=id_, descriptor=offering(provider, "a"))
    await provider.send(answer)
    approval = provider.message("approve", id=id_, proposal=(await question(first))["proposal"])
    await provider.send(approval)
    assert (await wire.send(wire.again(first)))["token"]

    asked = await question(second)
    await provider.send(answer)
    assert (await question(second))["proposal"] is None
    await provider.send(answer | {"id": asked["id"]})
    assert (await question(second))["proposal"] == approval["proposal"]
    await provider.send(approval)
    assert (await question(second))["id"] == asked["id"]
