"""A bad message gets a refusal or is dropped and counted. The worker goes on serving."""

import asyncio
import itertools
import json
from typing import get_args

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from capneg_schemas.wire import AnyMessage, kind_of
from tests.support.documents import needing, offering
from tests.support.waiting import eventually
from tests.support.wire import now, publication, wire_agent, write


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


async def test_no_kind_of_message_passes_forged_stale_or_under_another_name(stack, wire, coder):
    """A trap of NATS: a subscriber does not learn who published. capneg checks a signature on every
    message, and on every reply."""
    (name,) = await stack.enrol("planner")
    async with wire_agent(stack.creds(name)) as other:
        captured = [other.frame(each) for each in other.one_of_each_kind(coder.name)]
    messages, before = wire.one_of_each_kind(coder.name), stack.metrics()
    assert {each["type"] for each in messages} == set(map(kind_of, get_args(AnyMessage)))
    for message, of_another in zip(messages, captured, strict=True):
        stale = {"sent": now() - 16_000, "deadline": now() - 11_000}
        for frame, code in [
            (wire.frame(message, Ed25519PrivateKey.generate()), "unauthenticated"),
            (wire.frame(message, purpose="reply"), "unauthenticated"),
            (of_another, "unauthenticated"),
            (wire.frame(message | {"agent": name}), "wrong_agent"),
            (wire.frame(message | {"broker": "capneg:another"}), "malformed"),
            (wire.frame(message | stale), "clock_skew"),
        ]:
            assert (await wire.send_frame(frame, message["type"]))["code"] == code, message
    counted = stack.metrics() - before
    each_kind = {"unauthenticated": 3, "wrong_agent": 1, "malformed": 1, "clock_skew": 1}
    for code, count in each_kind.items():
        assert counted["capneg_bad_messages_total", code] >= count * len(messages)
    assert await stack.records(wire.name) == await stack.records(name) == []


async def test_a_field_that_stands_twice_is_checked_as_it_is_used(wire, planner, coder):
    """A trap of parsing: in msgspec, the last of two equal keys wins. capneg checks a message as it
    is used, and refuses such a document."""
    body = json.dumps(wire.negotiation(coder.name, needing(planner))).encode()
    for twice in (
        b'{"agent": "%s", %s' % (planner.name.encode(), body[1:]),
        b'%s, "agent": "%s"}' % (body[:-1], planner.name.encode()),
    ):
        assert (await wire.send_frame(wire.frame(twice)))["code"] == "wrong_agent"


async def test_no_id_may_end_in_a_line_feed(wire):
    """A trap of parsing: `$` in a pattern lets a last line feed pass. capneg refuses it."""
    for message in (
        wire.message("load", grant_id="0" * 31 + "\n"),
        wire.message("load", grant_id="0" * 32 + "\n"),
        wire.message("advertise", generation=1, descriptor={"agent": wire.name}, replica="a\n"),
    ):
        assert (await wire.send(message)).get("code") == "malformed", message


@pytest.mark.parametrize(
    ("forbid", "cause"),
    [
        (["/" + "{a,b}" * 11], "expand to more than"),
        (["/" + "{a,b}" * 10 + "x" * 900] * 2, "grows past"),
        (["/" + "*a" * 600], "is longer than"),
        (json.loads("[" * 200 + "]" * 200), "expected text"),
        ([10**400], "must lie between"),
    ],
    ids=["braces", "expansion", "length", "depth", "number"],
)
async def test_a_document_that_is_built_to_grow_is_refused_wherever_it_is_sent(
    wire, coder, forbid, cause
):
    request = needing(wire) | {"forbid": forbid}
    descriptor = {"agent": wire.name, "scope": {"forbid": forbid}}
    for message in (
        wire.negotiation(coder.name, request),
        wire.message("find", request=request, limit=1),
        wire.message("advertise", generation=1, descriptor=descriptor),
    ):
        reply = await wire.send(message)
        assert "forbid[" in reply["field"]
        assert cause in reply["message"]


async def test_constraints_that_are_built_to_be_slow_end_in_a_refusal(wire, planner, coder, join):
    options = {f"pigeon{n}": [f"hole{h}" for h in range(10)] for n in range(11)}
    constraints = [
        {"conflict": [f"option:{one}={hole}", f"option:{other}={hole}"]}
        for one, other in itertools.combinations(options, 2)
        for hole in options[one]
    ]
    provider = await join("coder")
    await provider.advertise(offering(provider, options=options, constraints=constraints))
    message = wire.negotiation(provider.name, {"agent": wire.name, "options": options})
    slow, ordinary = await asyncio.gather(
        wire.send(message | {"deadline": message["sent"] + 20_000}),
        planner.negotiate(coder.name, needing(planner)),
    )
    assert [each["code"] for each in slow["decision"]["findings"]] == ["too_complex"]
    assert (slow["token"], ordinary.decision.outcome) == (None, "agreed")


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
    """A trap of parsing: deep nesting raises `RecursionError`, and an integer has no bound. capneg
    refuses both."""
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
    """A trap of NATS: an echoed `Nats-Msg-Id` suppresses a later record. capneg passes no header
    on."""
    headers = {"Nats-Msg-Id": "the-same", "Padding": "x" * 50_000}
    for _ in range(2):
        frame = wire.frame(wire.negotiation(coder.name, needing(wire)))
        assert (await wire.send_frame(frame, headers=headers))["token"]
    assert len(await stack.records(wire.name)) == 2


async def test_a_reply_subject_outside_the_senders_inbox_is_not_answered(
    stack, wire, planner, coder
):
    """A trap of NATS: a sender names any reply subject, JetStream's API included. capneg answers
    only in the sender's inbox, as a user with no right to JetStream."""
    targets = [
        f"capneg.v1.to.{planner.name}.inbox.a.b",
        f"capneg.v1.to.{wire.name}.inbox.>",
        f"capneg.v1.to.{wire.name}.inbox.{'x' * 3900}",
        "capneg-store.v1.decision",
        "$KV.capneg-config.policy",
        "$JS.API.STREAM.DELETE.capneg-decisions",
        f"capneg.v1.to.{wire.name}.revocations",
    ]
    dropped = ("capneg_bad_messages_total", "bad_subject")
    before = stack.metrics()[dropped]
    for target in targets:
        frame = wire.frame(wire.negotiation(coder.name, needing(wire)))
        await wire.connection.publish(wire.subject(), frame, reply=target)
    await eventually(lambda: stack.metrics()[dropped] == before + len(targets))
    assert await stack.records(wire.name) == []


async def test_what_nats_py_cannot_parse_does_not_end_its_reader(stack, wire):
    """A trap of nats-py: a subject that is not UTF-8, or a broken header block, ends the reader,
    and the connection still looks well. capneg counts the message and reads on. Health is a real
    round trip."""
    subject = wire.subject().encode()
    commands = [
        b"PUB " + subject + b" \xff 0\r\n\r\n",
        b"HPUB " + subject + b" 4 4\r\nNATS\r\n",
        b"HPUB " + subject + b" 16 16\r\nNATS/1.0 \xff\xff\xff\r\n\r\n\r\n",
    ]
    unreadable = ("capneg_bad_messages_total", "unreadable")
    before = stack.metrics()[unreadable]
    write(wire.connection, *commands * 5)
    await eventually(lambda: stack.metrics()[unreadable] == before + 5 * len(commands))


async def test_a_subject_that_names_no_kind_is_dropped(stack, wire, coder):
    """NATS itself answers that nobody listens.

    A trap of nats-py: `*` and `>` can be published as they stand. capneg drops such a subject."""
    frame = wire.frame(wire.negotiation(coder.name, needing(wire)))
    inbox = await wire.connection.subscribe(wire.connection.new_inbox())
    for kind in ["*", ">", "Negotiate", "negotiate\v1", "négotiate", "negotiate\udcff"]:
        subject = wire.subject(kind).encode(errors="surrogateescape")
        await wire.connection.flush()
        write(wire.connection, publication(subject, frame, inbox.subject.encode()))
        assert (await inbox.next_msg(30)).headers["Status"] == "503", kind
    assert await stack.records(wire.name) == []


async def test_a_message_as_large_as_nats_carries_is_answered(wire, coder):
    frame = wire.frame(wire.negotiation(coder.name, needing(wire)))
    padding = "x" * (wire.connection.max_payload - len(frame) - len("NATS/1.0..a: ...."))
    assert (await wire.send_frame(frame, headers={"a": padding}))["token"]
