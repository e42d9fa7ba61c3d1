"""Whoever is not enrolled gets nothing, and an agent gets nothing that is another's."""

import asyncio
import base64
import json
from urllib.parse import urlsplit

import nkeys
import pytest
from msgspec.structs import replace

from capneg_ops.admin.nats_auth import agent_permissions, new_seed, new_user
from capneg_schemas.records import Enrolment
from capneg_workers import AGENTS
from tests.support.documents import needing, offering
from tests.support.waiting import PATIENCE, eventually, until
from tests.support.wire import decode, publication, wire_agent


def login(jwt, seed, nonce):
    signature = nkeys.from_seed(bytearray(seed.encode())).sign(nonce.encode())
    options = {"jwt": jwt, "sig": base64.b64encode(signature).decode(), "verbose": False}
    return b"CONNECT %s\r\n" % json.dumps(options).encode()


def with_every_right(jwt):
    header, body, signature = jwt.split(".")
    claims = json.loads(decode(body))
    claims["nats"] |= {"pub": {"allow": [">"]}, "sub": {"allow": [">"]}}
    body = base64.urlsafe_b64encode(json.dumps(claims).encode()).rstrip(b"=").decode()
    return f"{header}.{body}.{signature}"


async def test_nats_lets_nobody_in_without_credentials_of_this_deployment(stack, wire, coder):
    own = json.loads(stack.creds(wire.name).read_text())["bus"]
    homemade = new_user(new_seed("account"), wire.name, agent_permissions(wire.name), "", None)
    address = urlsplit(own["url"])

    async def answer_to(opening):
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        nonce = json.loads((await reader.readline()).removeprefix(b"INFO"))["nonce"]
        frame = wire.frame(wire.negotiation(coder.name, needing(wire)))
        writer.write(opening(nonce) + publication(wire.subject().encode(), frame) + b"PING\r\n")
        line = await asyncio.wait_for(reader.readline(), PATIENCE)
        writer.close()
        return line.strip()

    for opening in (
        lambda _: b"",
        lambda _: b"CONNECT {}\r\n",
        lambda nonce: login(homemade.jwt, homemade.seed, nonce),
        lambda nonce: login(with_every_right(own["jwt"]), own["seed"], nonce),
        lambda _: login(own["jwt"], own["seed"], "that of an earlier connection"),
    ):
        assert await answer_to(opening) == b"-ERR 'Authorization Violation'"
    assert await answer_to(lambda nonce: login(own["jwt"], own["seed"], nonce)) == b"PONG"
    assert len(await until(lambda: stack.records(wire.name))) == 1


async def test_a_removed_agent_that_nats_still_admits_is_refused_everything(stack, coder):
    """A trap of NATS: a user stays valid after its agent is removed. capneg checks the enrolment
    too."""
    (name,) = await stack.enrol("planner")
    async with stack.store() as store:  # As a removal leaves it while no controller runs.
        await store.edit(AGENTS, name, Enrolment, lambda held: replace(held, removed_at=1))
    refused = ("capneg_bad_messages_total", "unauthenticated")
    before = stack.metrics()[refused]
    async with wire_agent(stack.creds(name)) as removed:
        messages = removed.one_of_each_kind(coder.name)
        for message in messages:
            reply = await removed.send(message)
            assert (reply["code"], reply["message"]) == (
                "unauthenticated",
                f"{name} is not enrolled",
            )
    assert stack.metrics()[refused] >= before + len(messages)
    assert await stack.records(name) == []


@pytest.mark.parametrize("queue", ["", "capneg-workers", "replicas"])
async def test_no_wildcard_or_queue_group_lets_an_agent_listen_in(wire, planner, coder, queue):
    refused = [
        *("capneg.v1.to.*.>", "capneg.*.to.*.inbox.>", "capneg.v1.from.*.*", "*.*.*.*.*"),
        *(f"capneg.v1.*.{wire.name}.>", f"capneg.v1.to.{coder.name}.revocations"),
        *("capneg-store.inbox.>", "$JS.EVENT.>", "$KV.>", "$SYS.>", "_INBOX.>"),
    ]
    allowed = [f"capneg.*.to.{wire.name}.>", "capneg.*.all.>"]
    taps = [await wire.connection.subscribe(subject, queue) for subject in allowed + refused]
    await eventually(lambda: len(wire.errors) == len(refused))
    assert all("permissions violation" in error for error in wire.errors)
    await coder.advertise(offering(coder, "read_file"), approve=lambda _: True)
    await planner.revoke((await planner.negotiate(coder.name, needing(planner))).id)
    await wire.connection.flush(PATIENCE)
    assert [tap.subject for tap in taps if tap.pending_msgs] == []


async def test_no_question_tells_an_agent_of_anothers_grant(wire, planner, coder):
    since = wire.message("follow")["sent"]
    live, revoked = [await planner.negotiate(coder.name, needing(planner)) for _ in range(2)]
    await planner.revoke(revoked.id)
    for fields in ({"since": since}, {"after": "1.0.0.0.0"}, {"only": "live"}):
        assert (await wire.send(wire.message("follow", **fields)))["events"] == []
    assert (await wire.send(wire.message("confirm", after=0, complete=False)))["revoked"] == []

    async def told_of(grant_id):
        request = needing(wire)
        messages = [
            wire.message("load", grant_id=grant_id),
            wire.negotiation(coder.name, request, parent=grant_id, delegate=wire.name),
            wire.negotiation(coder.name, request, exchanges=grant_id),
        ]
        replies = [await wire.send(message) for message in messages]
        return [(each["code"], each["message"].replace(grant_id, "ID")) for each in replies]

    assert await told_of(live.id) == await told_of(revoked.id) == await told_of("0" * 32)
