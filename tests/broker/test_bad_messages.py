"""A bad message gets a refusal or is dropped and counted. The worker goes on serving."""

import json

import pytest

from tests.support.documents import needing
from tests.support.waiting import eventually
from tests.support.wire import now


@pytest.fixture(autouse=True)
async def workers_survive(stack, planner, coder):
    pids = stack.pids
    yield
    await planner.negotiate(coder.name, needing(planner))
    assert stack.pids == pids


@pytest.mark.parametrize(
    ("change", "code", "named"),
    [
        ({"v": 2}, "unsupported_version", "version 1"),
        ({"broker": "capneg:another"}, "malformed", "broker"),
        ({"restriction": "unknown"}, "malformed", "restriction"),
        ({"key": "short"}, "malformed", "key"),
        ({"started": 10**30}, "malformed", "started"),
        ({"deadline": 2**52}, "malformed", "deadline"),
        ({"provider": "coder.>"}, "invalid_input", "provider"),
        ({"request": []}, "invalid_input", "expected a mapping"),
        ({"request": {"agent": "a", "wnat": {}}}, "invalid_input", "did you mean 'want'"),
        ({"request": {"agent": "a", "forbid": ["x"]}}, "invalid_input", "forbid[0]"),
    ],
)
async def test_a_malformed_message_is_refused_with_the_cause(wire, coder, change, code, named):
    reply = await wire.send(wire.negotiation(coder.name, needing(wire)) | change)
    assert (reply["error"], reply["code"]) == ("invalid", code)
    assert named in f"{reply['source']} {reply['field']} {reply['message']}"


@pytest.mark.parametrize("offset", [-60_000, 60_000])
async def test_a_wrong_clock_is_named(wire, coder, offset):
    then = now() + offset
    times = {"sent": then, "started": then, "deadline": then + 2000}
    reply = await wire.send(wire.negotiation(coder.name, needing(wire), **times))
    assert reply["code"] == "clock_skew"
    assert "clock" in reply["message"]


async def test_a_retry_is_not_heard_once_the_audit_could_have_forgotten_its_id(wire, coder):
    reply = await wire.send(wire.negotiation(coder.name, needing(wire), started=now() - 75_000))
    assert reply["error"] == "invalid"


async def test_rubbish_is_refused(wire, coder):
    sound = json.dumps(wire.negotiation(coder.name, "HERE")).encode()
    bodies = [b"", b"[]", b"\xff\xfe", b'{"v": 1e999}', b'{"nonce": "\xff"}', b"[" * 100_000]
    for request in (b"[" * 100_000 + b"]" * 100_000, b"9" * 10_000, b'{"a":1,"a":2}', b'"\xff"'):
        bodies.append(sound.replace(b'"HERE"', request))
    for frame in [b"", b"\n", b"x" * 3_000_000, *bodies, *map(wire.frame, bodies)]:
        assert (await wire.send_frame(frame))["error"] == "invalid", frame[:200]


async def test_a_message_on_the_subject_of_another_type_is_refused(wire, coder):
    frame = wire.frame(wire.negotiation(coder.name, needing(wire)))
    assert (await wire.send_frame(frame, "heartbeat"))["code"] == "malformed"


async def test_headers_are_neither_echoed_nor_obeyed(stack, wire, coder):
    headers = {"Nats-Msg-Id": "the-same", "Padding": "x" * 50_000}
    for _ in range(2):
        frame = wire.frame(wire.negotiation(coder.name, needing(wire)))
        assert (await wire.send_frame(frame, headers=headers))["token"]
    assert len(await stack.records(wire.name)) == 2


async def test_a_reply_subject_outside_the_senders_inbox_is_not_answered(
    stack, wire, planner, coder
):
    targets = [
        f"capneg.v1.to.{planner.name}.inbox.a.b",
        f"capneg.v1.to.{wire.name}.inbox.>",
        f"capneg.v1.to.{wire.name}.inbox.{'x' * 3900}",
        "capneg-store.v1.decision",
        "$KV.capneg-config.policy",
    ]
    dropped = ("capneg_bad_messages_total", "bad_subject")
    before = stack.metrics()[dropped]
    for target in targets:
        frame = wire.frame(wire.negotiation(coder.name, needing(wire)))
        await wire.connection.publish(wire.subject(), frame, reply=target)
    await eventually(lambda: stack.metrics()[dropped] == before + len(targets))
    assert await stack.records(wire.name) == []


async def test_what_nats_py_cannot_parse_does_not_end_its_reader(stack, wire):
    subject = wire.subject().encode()
    commands = [
        b"PUB " + subject + b"\xff 0\r\n\r\n",
        b"PUB " + subject + b" \xff 0\r\n\r\n",
        b"HPUB " + subject + b" 4 4\r\nNATS\r\n",
        b"HPUB " + subject + b" 16 16\r\nNATS/1.0 \xff\xff\xff\r\n\r\n\r\n",
    ]
    unreadable = ("capneg_bad_messages_total", "unreadable")
    before = stack.metrics()[unreadable]
    wire.connection._transport.write(b"".join(commands * 5))
    await eventually(lambda: stack.metrics()[unreadable] == before + 5 * len(commands))
