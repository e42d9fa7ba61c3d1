"""The parts that make a flood cheap to turn away, and keep it from other agents."""

import asyncio
import json
from collections import Counter
from types import SimpleNamespace

import pytest

from capneg._client.channel import _is_flood_notice
from capneg._tasks import end
from capneg_schemas.replies import Failed
from capneg_workers.fair_queue import FairQueue
from capneg_workers.lane import Lane
from tests.support.documents import needing, offering
from tests.support.stack import EVERYTHING, running_stack
from tests.support.waiting import eventually
from tests.support.wire import now, wire_agent

RULES = [
    {"name": "all", "allow": EVERYTHING},
    {"name": "few", "match": {"requester": "noisy*"}, "rate_limit": {"per_second": 0.001}},
    {
        "name": "ten",
        "match": {"requester": "bulky*"},
        "rate_limit": {"per_second": 1e-9, "burst": 10},
    },
]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("floods"), {"rules": RULES}, "--workers", "1") as up:
        yield up


async def test_each_message_of_a_flood_is_told_to_wait_and_others_are_served(stack, planner, coder):
    (name,) = await stack.enrol("noisy")
    held = await planner.negotiate(coder.name, needing(planner))
    async with wire_agent(stack.creds(name)) as noisy:
        frame, replies = noisy.frame(noisy.negotiation(coder.name, needing(noisy))), []

        async def note(message):
            replies.append(message.data)

        inbox = noisy.connection.new_inbox()
        await noisy.connection.subscribe(f"{inbox}.*", cb=note)
        sent = 0
        while not any(b'"nonce":""' in each for each in replies):
            assert sent < 50_000
            for number in range(3000):
                await noisy.connection.publish(noisy.subject(), frame, reply=f"{inbox}.{number}")
            sent += 3000
            await planner.revoke(held.id)
            await planner.negotiate(coder.name, needing(planner))
            await eventually(lambda: len(replies) == sent)  # noqa: B023 - it is awaited here
    answers = [json.loads(each.partition(b"\n")[2]) for each in replies]
    codes = Counter(each.get("code") for each in answers)
    assert codes.pop(None) == 1
    assert set(codes) <= {"rate_limited", "overloaded"}
    assert all(each["retry_after"] > 0 for each in answers if "code" in each)
    assert len(await stack.records(name)) == 1


@pytest.mark.parametrize(
    ("change", "is_heeded"),
    [
        ({}, True),
        ({"nonce": "that of another message"}, False),
        ({"code": "changed"}, False),
        ({"error": "denied"}, False),
        ({"deadline": -11_000}, False),
    ],
)
def test_the_client_takes_only_a_fresh_order_to_wait_without_its_nonce(change, is_heeded):
    fields = {"error": "unavailable", "code": "overloaded", "message": "", "deadline": 0} | change
    assert (
        _is_flood_notice(Failed(**fields | {"deadline": now() + fields["deadline"]})) == is_heeded
    )


async def test_a_large_request_counts_for_several_and_a_tiny_rate_keeps_its_burst(stack, coder):
    (name,) = await stack.enrol("bulky")
    async with wire_agent(stack.creds(name)) as bulky:

        async def ask(kibibytes):
            request = needing(bulky) | {"x-padding": "x" * 1024 * kibibytes}
            return (await bulky.send(bulky.negotiation(coder.name, request))).get("code")

        codes = [await ask(size) for size in (64, 48, 16, 0, 0)]
    assert codes == [None, None, "rate_limited", None, "rate_limited"]


async def test_a_provider_that_lets_handshakes_lapse_gets_only_trials(stack, wire):
    (name,) = await stack.enrol("mute")
    async with wire_agent(stack.creds(name)) as mute:
        offer = offering(mute, "read_file")
        await mute.send(mute.message("advertise", generation=1, descriptor=offer, approves=True))
        key = f"capneg:v1:unanswered:{{{name}}}"

        async def ask(**fields):
            return await wire.send(wire.negotiation(name, needing(wire), **fields))

        for _ in range(4):
            assert (await ask(within=4000))["code"] == "awaiting_provider"
        assert stack.redis().zcard(key) == 0, "too little time to count"
        for _ in range(4):
            assert (await ask())["code"] == "awaiting_provider"
        # As if their minute were over.
        stack.redis().zadd(key, dict.fromkeys(stack.redis().zrange(key, 0, -1), 1))
        members = [wire.negotiation(name, needing(wire)) for _ in range(3)]
        replies = (await wire.send(wire.message("bundle", messages=members)))["replies"]
        codes = sorted(each["code"] for each in replies)
        assert codes == ["awaiting_provider", "handshake_timeout", "handshake_timeout"]

        await mute.send(mute.message("refuse", id="0" * 32, reason="late"))
        assert {(await ask())["code"] for _ in range(3)} == {"awaiting_provider"}


@pytest.mark.parametrize(("has_company", "in_hand"), [(True, 2), (False, 48)])
async def test_a_flooder_gets_few_slots_while_others_ask(monkeypatch, has_company, in_hand):
    clock, gates = [0.0], []
    monkeypatch.setattr("capneg_workers.lane.time", SimpleNamespace(monotonic=lambda: clock[0]))

    async def serve(arrival, waited):
        if arrival.agent == "flooder":
            gates.append(asyncio.Event())
            await gates[-1].wait()

    lane = Lane(serve, slots=64, capacity=1000, least_size=1)
    for agent in ["flooder"] * 200 + ["other"]:
        assert not lane.add(SimpleNamespace(agent=agent, frame=b"x"))
    await eventually(lambda: len(gates) == 48)
    clock[0] = 0 if has_company else 2
    for gate in gates:
        gate.set()
    await eventually(lambda: len(gates) >= 48 + in_hand)
    assert len(gates) == 48 + in_hand
    await end(*lane.abandon())


def test_whoever_takes_most_room_gives_way_as_that_changes():
    queue = FairQueue(0)
    for item in "aaaabbc":
        queue.put(item, item, 1)
    for _ in range(3):
        queue.take(lambda agent: agent == "a")
    assert [queue.push_out("c") for _ in range(2)] == ["b", "c"]
