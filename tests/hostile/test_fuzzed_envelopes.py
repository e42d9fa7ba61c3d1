"""No damaged frame is believed, either way, and no signed one meets a fault in the worker."""

import asyncio
import json
import random
from collections import Counter

import pytest

import capneg
from capneg_schemas.signing import from_base64, to_base64
from tests.support.damage import altered, damaged
from tests.support.documents import needing
from tests.support.relay import relay_to
from tests.support.sweep import seeds

OPTIONAL = {
    "negotiate": ["within", "parent", "delegate", "renews", "exchanges", "skill"],
    "advertise": ["answers", "approves"],
    "follow": ["after", "only"],
}


def fits(value, sound):
    """Whether it is of the same JSON type, and within what any field of that type takes."""
    if type(sound) is int:
        return type(value) is int and 0 <= value < 2**53
    return type(value) is type(sound)


@pytest.mark.sampled
async def test_no_damaged_frame_is_accepted(stack, wire, coder):
    """A trap of parsing: sorted JSON is not RFC 8785. capneg signs exact bytes, and uses RFC 8785
    for A2A cards."""
    messages = wire.one_of_each_kind(coder.name)
    for seed in range(seeds(400, full=20_000, few=120)):
        message = wire.again(messages[seed % len(messages)])
        frame = damaged(wire.frame(message), random.Random(seed))
        assert (await wire.send_frame(frame, message["type"]))["code"] == "unauthenticated", frame
    assert await stack.records(wire.name) == []


@pytest.mark.sampled
async def test_a_signed_message_with_any_odd_field_gets_a_clear_answer(wire, coder):
    answers = Counter()
    for seed in range(seeds(700, full=20_000, few=200)):
        chance = random.Random(seed)
        # A sound `give_up` has no reply.
        sound = chance.choice(
            [m for m in wire.one_of_each_kind(coder.name) if m["type"] != "give_up"]
        )
        kind, fields = sound["type"], list(sound)
        key = chance.choice(fields + 2 * (fields[7:] + OPTIONAL.get(kind, [])))
        message = altered(sound, chance, [key])
        reply = await wire.send_frame(wire.frame(message), kind)
        answers[reply.get("error")] += 1
        if reply.get("error") == "unavailable":
            assert reply["code"] in ("provider_absent", "handshake_timeout"), (message, reply)
        elif reply.get("error"):
            assert 0 < len(reply["message"]) < 500, (message, reply)
        is_left_out = key not in message or (key, message[key]) == ("item", None)
        if key in sound and not (is_left_out or fits(message[key], sound[key])):
            assert reply.get("error") == "invalid" or kind == "answer", (message, reply)
        if reply.get("token"):
            assert set(reply["decision"]["agreed"]["tools"]) <= {"read_file"}, message
    assert answers["invalid"] > answers[None] > answers.total() / 50


async def test_the_client_believes_no_reply_that_is_damaged_or_answers_another(stack, coder):
    (name,) = await stack.enrol("planner")
    chance, replies = random.Random(0), []

    def tampered(frame):
        replies.append(frame)
        return replies[0] if len(replies) % 10 == 2 else damaged(frame, chance)

    async def tamper(from_server, to_client):
        while line := await from_server.readline():
            if line.startswith(b"MSG "):
                *words, size = line.split()
                frame = (await from_server.readexactly(int(size) + 2))[:-2]
                frame = tampered(frame) if b".inbox." in words[1] else frame
                line = b"%s %d\r\n%s\r\n" % (b" ".join(words), len(frame), frame)
            to_client.write(line)

    async with (
        relay_to(stack.info["nats_url"], tamper) as url,
        stack.connect(name, url=url, timeout=0.3) as planner,
    ):
        codes = Counter()
        while len(replies) < seeds(150, full=5000):
            calls = (planner.negotiate(coder.name, needing(planner)) for _ in range(15))
            for outcome in await asyncio.gather(*calls, return_exceptions=True):
                assert isinstance(outcome, capneg.Unavailable), outcome
                codes[outcome.code] += 1
    assert codes.keys() <= {"bad_reply", "timeout"}
    assert any(json.loads(each.partition(b"\n")[2]).get("token") for each in replies)


def test_bytes_have_one_spelling_in_base64():
    """A trap of parsing: Base64 and Ed25519 signatures can have several spellings. capneg accepts
    one."""
    for seed in range(seeds(2000, full=200_000)):
        chance = random.Random(seed)
        data = chance.randbytes(chance.randint(1, 66))
        assert from_base64(to_base64(data)) == data
        text = damaged(to_base64(data).encode(), chance).decode("latin-1")
        try:
            assert from_base64(text) != data, text
        except ValueError:
            continue
