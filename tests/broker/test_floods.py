"""The parts that make a flood cheap to turn away, and keep it from other agents."""

import asyncio
import contextlib
import json
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest

from capneg._client.channel import _is_flood_notice
from capneg_schemas.wire import Failed
from capneg_workers.server.intake import FairQueue
from capneg_workers.services.rate_limits import LocalRateLimiter, Rate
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
        replies = []

        async def note(message):
            replies.append(message.data)

        inbox = noisy.connection.new_inbox()
        await noisy.connection.subscribe(f"{inbox}.*", cb=note)
        sent = 0
        while not any(b'"nonce":""' in each for each in replies):
            assert sent < 50_000
            # Each has its own nonce, as a worker answers only a few copies of one message.
            frames = [
                noisy.frame(noisy.negotiation(coder.name, needing(noisy))) for _ in range(3000)
            ]
            for number, frame in enumerate(frames):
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


async def test_a_provider_that_lets_handshakes_lapse_gets_only_trials(stack):
    names = await stack.enrol("mute", "first", "second", "third", "fourth")
    async with contextlib.AsyncExitStack() as agents:
        mute, first, second, third, fourth = [
            await agents.enter_async_context(wire_agent(stack.creds(name))) for name in names
        ]
        offer = offering(mute, "read_file")
        await mute.send(mute.message("advertise", generation=1, descriptor=offer, approves=True))
        key, redis = f"capneg:v1:unanswered:{{{mute.name}}}", stack.redis()

        async def admitted(agent, within=30_000):
            """How many of three are put to the provider."""
            asking = partial(agent.negotiation, mute.name, needing(agent), within=within)
            replies = await asyncio.gather(*(agent.send(asking()) for _ in range(3)))
            codes = Counter(each["code"] for each in replies)
            assert set(codes) <= {"awaiting_provider", "handshake_timeout"}
            return codes["awaiting_provider"]

        def lapse():
            redis.zadd(key, dict.fromkeys(redis.zrange(key, 0, -1), 1))
            redis.delete(f"{key}:trial")

        assert [await admitted(first) for _ in range(2)] == [3, 3]
        lapse()
        assert await admitted(first) == 1
        assert await admitted(first, within=40_000) == 3
        assert (await admitted(second), await admitted(third)) == (3, 3)
        lapse()
        assert await admitted(fourth) == 1
        await mute.send(mute.message("refuse", id="0" * 32, reason="late"))
        assert await admitted(first) == 3


def test_a_flooder_is_let_through_at_twice_its_rate_and_then_forgotten(monkeypatch):
    clock = [100.0]
    for module in ("capneg_workers.services.rate_limits", "capneg._token_bucket"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: clock[0]))
    limiter = LocalRateLimiter()
    for _ in range(32):
        assert not limiter.wait_for("noisy")
        limiter.note_refusal("noisy", Rate(50, 50), 0.02)
    served = 0
    for _ in range(4000):
        served += not limiter.wait_for("noisy")
        clock[0] += 0.0001
    assert 40 <= served <= 42
    assert not limiter.wait_for("quiet")
    clock[0] += 0.2
    assert not any(limiter.wait_for("noisy") for _ in range(100))


def test_whoever_takes_most_room_gives_way_as_that_changes():
    queue = FairQueue(0)
    for item in "aaaabbc":
        queue.put(item, item, 1)
    for _ in range(3):
        queue.take(lambda agent: agent == "a")
    assert [queue.push_out("c") for _ in range(2)] == ["b", "c"]
