import asyncio
import hashlib
import json
from base64 import b64decode

import jwt

import capneg
from capneg_schemas.signing import PublicKey
from capneg_workers.store.grants import Ledger
from tests.support.documents import decision_of, needing, offering


async def test_the_list_shows_grants_and_refusals(stack, planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner))
    await decision_of(planner.negotiate(coder.name, needing(planner, "bash:rm")))

    records = json.loads(stack.command("audit", "list", "--json").stdout)
    agreed, refused = (record for record in records if record["requester"] == planner.name)
    assert (agreed["format"], agreed["grant_id"], agreed["outcome"]) == (1, grant.id, "agreed")
    assert "grant_id" not in refused
    assert refused["decision"]["findings"][0]["rule"] == "baseline"
    assert grant.token not in json.dumps(records)
    line = f"{grant.id}  agreed    {planner.name} -> {coder.name}"
    assert line in stack.command("audit", "list").stdout
    assert "no decision with the id" in stack.command("audit", "show", "f00", code=2).stderr


async def test_a_record_has_all_that_deciding_again_needs(stack, planner, coder):
    request = {"agent": planner.name, "want": {"tools": ["bash", "read_*"]}}
    grant = await planner.negotiate(coder.name, request)
    record = json.loads(stack.command("audit", "show", grant.id, "--json").stdout)
    assert (
        record["digests"] == jwt.decode(grant.token, options={"verify_signature": False})["digests"]
    )

    inputs = {"request": record["request"]}
    async with stack.store() as store:
        for kind in ("descriptor", "policy"):
            key = record["digests"][kind].replace(":", ".")
            inputs[kind] = json.loads(await store.get("capneg-documents", key))["document"]
    assert capneg.decide(**inputs).to_dict() == record["decision"]
    for kind, document in inputs.items():
        spelled = json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
        assert record["digests"][kind] == f"sha256:{hashlib.sha256(spelled).hexdigest()}"


async def test_records_are_signed_and_a_later_one_names_each_by_digest(stack, planner, coder):
    await asyncio.gather(*(planner.negotiate(coder.name, needing(planner)) for _ in range(40)))
    burst = {record.id for record in await stack.records(planner.name)}
    for _ in range(100):
        await planner.negotiate(coder.name, needing(planner))

    broker = PublicKey(stack.operator.broker.keys[0])
    async with stack.store() as store:
        last = (await store.jetstream.stream_info("capneg-decisions")).state.last_seq
        found = [await store.jetstream.get_msg("capneg-decisions", last - n) for n in range(140)]
    records = {message.seq: json.loads(message.data.split(b"\n")[1]) for message in found}
    named = {(link[0], b64decode(link[1])) for r in records.values() for link in r["after"]}
    assert len(burst) == 40
    for message in found:
        assert broker.has_signed("record", message.data)
        if records[message.seq]["id"] in burst:
            assert (message.seq, hashlib.sha256(message.data).digest()) in named


async def test_a_retry_gets_the_first_grant_even_after_redis_was_emptied(stack, wire, coder):
    message = wire.negotiation(coder.name, {"agent": wire.name, "want": {"tools": "*"}})
    first = await wire.send(message)
    stack.redis().flushall()
    # Decided afresh, the retry would now get more.
    await coder.advertise(offering(coder, "read_file", "bash", "more"))
    for _ in range(6):
        retry = await wire.send(wire.again(message))
        assert (retry["token"], retry["decision"]) == (first["token"], first["decision"])
    assert len(await stack.records(wire.name)) == 1


async def test_a_retry_never_gets_a_grant_that_has_become_too_broad(wire, coder):
    message = wire.negotiation(coder.name, needing(wire))
    assert (await wire.send(message))["token"]
    await coder.advertise(offering(coder, "bash"))
    assert (await wire.send(wire.again(message)))["code"] == "changed"


async def test_attempts_that_race_each_other_share_one_grant(stack, wire, coder):
    message = wire.negotiation(coder.name, needing(wire))
    replies = await asyncio.gather(*(wire.send(wire.again(message)) for _ in range(30)))
    assert len({reply["token"] for reply in replies}) == 1
    assert [record.grant_id for record in await stack.records(wire.name)] == [replies[0]["id"]]


async def test_a_key_used_for_another_request_never_returns_the_first_grant(wire, coder):
    """A trap of JetStream: a message's id removes duplicates whatever their body, and for two
    minutes only. capneg derives the id from the request, and refuses older retries."""
    message = wire.negotiation(coder.name, needing(wire))
    await wire.send(message)
    other = await wire.send(wire.again(message) | {"request": needing(wire, "bash:git")})
    assert other["decision"]["agreed"]["tools"] == ["bash:git"]


async def test_a_reader_finishes_although_a_record_is_added_for_each_that_it_reads(
    stack, planner, coder
):
    for _ in range(30):
        await planner.negotiate(coder.name, needing(planner))
    read = 0
    async with stack.store() as store:
        async for _ in Ledger(store).live_grants(planner.name):
            await planner.negotiate(coder.name, needing(planner))
            read += 1
            assert read < 60
    assert read >= 30
