"""A MAC stands in for the signature on most messages and their replies, and for nothing else."""

import asyncio
import json
import time

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from nats.aio.msg import Msg

import capneg
from capneg._readers import read_credentials
from capneg_schemas.credentials import WorkerCredentials
from capneg_schemas.records import BrokerKey, BrokerKeys
from capneg_schemas.signing import PrivateKey, PublicKey, has_mac, to_base64
from capneg_schemas.wire import SIGNED_KINDS, EventPage, Follow, KeySet, ListKeys
from capneg_workers.store.keys import Keyring
from capneg_workers.store.registry import Member
from tests.support.documents import needing
from tests.support.wire import mac_keys, now, wire_agent, with_mac

LOW_ORDER = [
    "00" * 32,
    "01" + "00" * 31,
    "ec" + "ff" * 30 + "7f",
    "c7176a703d4dd84fba3c0b760d10670f2a2053fa2c39ccc64ec7fd7792ac037a",
]


def keys_of(agent):
    return mac_keys(agent.key, agent.broker["keys"][-1])


async def ask(agent, message):
    """The reply, which must have the MAC for replies."""
    for_messages, for_replies = keys_of(agent)
    frame = with_mac(for_messages, message)
    reply = (await agent.connection.request(agent.subject(message["type"]), frame, 20)).data
    body = reply.partition(b"\n")[2]
    assert reply == with_mac(for_replies, body)
    return json.loads(body)


async def test_a_mac_gets_a_mac_and_the_grant_that_a_signature_gets(wire, coder):
    message = wire.negotiation(coder.name, needing(wire))
    reply = await ask(wire, message)
    assert (reply["nonce"], reply["kid"]) == (message["nonce"], "")
    assert reply["token"] == (await wire.send(wire.again(message)))["token"]


async def test_each_kind_takes_a_mac_unless_it_must_be_signed(wire, coder):
    assert {"report", "record_probe", "list_keys", "confirm", "authorize"} <= SIGNED_KINDS
    for message in wire.one_of_each_kind(coder.name):
        if (kind := message["type"]) in SIGNED_KINDS:
            reply = await wire.send_frame(with_mac(keys_of(wire)[0], message), kind)
            assert (reply["code"], "needs a signature" in reply["message"]) == (
                "unauthenticated",
                True,
            )
        elif kind != "give_up":
            assert (await ask(wire, message)).get("code") != "unauthenticated"


async def test_a_wrong_mac_gets_a_signed_refusal(stack, wire, coder):
    message, (own, for_replies) = wire.negotiation(coder.name, needing(wire)), keys_of(wire)
    stranger = mac_keys(Ed25519PrivateKey.generate(), wire.broker["keys"][0])[0]
    other_broker = mac_keys(wire.key, PrivateKey.generate().public.text)[0]
    frames = [with_mac(secret, message) for secret in (for_replies, stranger, other_broker)]
    for frame in (*frames, with_mac(own, message) + b" ", with_mac(own, message)[1:]):
        reply = await wire.send_frame(frame)
        assert (reply["code"], reply["nonce"]) == ("unauthenticated", message["nonce"])
    assert await stack.records(wire.name) == []


async def test_a_good_mac_excuses_nothing_else(wire, coder):
    message = wire.negotiation(coder.name, needing(wire))
    changes = {
        "wrong_agent": {"agent": coder.name},
        "malformed": {"broker": "capneg:another"},
        "clock_skew": {"sent": now() - 16_000, "deadline": now() - 11_000},
    }
    for code, change in changes.items():
        assert (await ask(wire, message | change))["code"] == code


async def test_copies_get_one_grant(stack, wire, coder):
    message = wire.negotiation(coder.name, needing(wire))
    replies = await asyncio.gather(*(ask(wire, message) for _ in range(5)))
    assert len({reply["token"] for reply in replies}) == len(await stack.records(wire.name)) == 1


async def test_a_bundle_gets_the_refusal_that_makes_its_sender_send_the_parts(wire, coder):
    parts = [wire.negotiation(coder.name, needing(wire))]
    reply = await wire.send(wire.message("bundle", messages=parts))
    assert (reply["error"], reply["code"]) == ("invalid", "malformed")


@pytest.mark.parametrize("key", LOW_ORDER)
def test_no_key_is_shared_with_one_of_low_order(key):
    weak = PublicKey(to_base64(bytes.fromhex(key)))
    assert [PrivateKey.generate().mac_keys(role, weak) for role in ("agent", "broker")] == [
        None
    ] * 2


@pytest.fixture
def keyring(stack):
    """It holds a second key, which is not yet in use."""
    found = read_credentials(stack.folder / "worker.creds", WorkerCredentials)
    later = PrivateKey.generate()
    keyring = Keyring(found, lambda: found)
    keyring._held[later.public.text] = later
    return keyring, later.public


async def test_a_brokers_key_works_only_while_it_is_in_use(keyring):
    (ring, new), agent = keyring, PrivateKey.generate()
    old, member = ring.identity.public, Member("a", agent.public, {})
    frames = [agent.mac_keys("agent", key).message.frame({}) for key in (old, new)]

    async def accepted(*keys):
        class Store:
            async def load(self, *_):
                return BrokerKeys(tuple(BrokerKey(key.text, 0) for key in keys)), 1

        await ring.refresh(Store())
        return [bool(member.key_that_made(frame, ring)) for frame in frames]

    assert await accepted(old) == [True, False]
    assert await accepted(old, new) == [True, True]
    assert await accepted(new) == [False, True]


def test_an_agents_earlier_key_works_only_until_its_end(keyring):
    ring, old, new = keyring[0], PrivateKey.generate(), PrivateKey.generate()
    frame = old.mac_keys("agent", ring.identity.public).message.frame({})
    in_grace = Member("a", new.public, {}, ((old.public, int(time.time()) + 60),))
    assert in_grace.key_that_made(frame, ring)[0] is old.public
    assert in_grace.key_that_signed(frame) is None
    for earlier in ((), ((old.public, int(time.time())),)):
        assert Member("a", new.public, {}, earlier).key_that_made(frame, ring) is None


async def replies_to(stack, agent, work):
    """The frames that reach the agent's inbox until one has a decision."""
    async with wire_agent(stack.creds(agent.name)) as same:
        inbox = await same.connection.subscribe(f"capneg.v1.to.{agent.name}.inbox.>")
        await same.send(same.message("list_keys"))
        await inbox.next_msg(30)
        await work
        frames = [(await inbox.next_msg(30)).data]
        while b'"decided"' not in frames[-1]:
            frames.append((await inbox.next_msg(30)).data)
        return frames


async def test_the_client_uses_a_mac(stack, planner, coder):
    frames = await replies_to(stack, planner, planner.negotiate(coder.name, needing(planner)))
    assert all(map(has_mac, frames))


async def test_the_client_signs_for_a_worker_that_lacks_the_newest_key(stack, planner, coder):
    planner._channel.broker_keys.append(PrivateKey.generate().public)
    frames = await replies_to(stack, planner, planner.negotiate(coder.name, needing(planner)))
    assert b'"unauthenticated"' in frames[0]
    assert not any(map(has_mac, frames))


async def test_a_client_with_only_a_retired_key_is_served_nothing(stack, planner, coder):
    planner._channel.identity.broker_keys = [PrivateKey.generate().public]
    with pytest.raises(capneg.Unavailable, match="not signed by the broker"):
        await planner.negotiate(coder.name, needing(planner), timeout=1)
    assert planner._channel.identity.is_doubted
    assert await stack.records(planner.name) == []


async def test_the_client_takes_no_mac_for_a_key_set_and_no_reflection(planner, monkeypatch):
    channel = planner._channel
    keys = channel.key.mac_keys("agent", channel.broker_keys[-1])

    async def answer_with(make):
        async def publish(subject, frame, inbox, headers):
            data = make(frame, json.loads(frame.partition(b"\n")[2])["nonce"])
            await channel._take_reply(Msg(channel._bus, inbox, data=data))

        monkeypatch.setattr(channel._bus, "publish", publish)

    await answer_with(lambda _, nonce: keys.reply.frame(KeySet(("forged",), nonce=nonce)))
    with pytest.raises(capneg.Unavailable, match="not signed by the broker"):
        await channel.ask(ListKeys, KeySet, 5)
    await answer_with(lambda frame, _: frame)
    with pytest.raises(capneg.Unavailable, match="not signed by the broker"):
        await channel.ask(Follow, EventPage, 5)
