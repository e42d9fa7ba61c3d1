"""Allowances that two workers share. Most never refill within a test, so counts are exact."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.resources import Resource

import capneg
from capneg._client.retry import RetryBudget, with_retries
from capneg_schemas.documents import Policy, convert
from capneg_schemas.encoding import canonical
from capneg_workers.services.rate_limits import RateLimiter
from capneg_workers.store.redis import RedisStore, open_redis
from capneg_workers.store.registry import Member
from capneg_workers.telemetry.metrics import Metrics
from capneg_workers.telemetry.tracing import Tracing
from tests.support.documents import needing, offering
from tests.support.wire import wire_agent


@pytest.fixture
async def speaker(stack):
    async with contextlib.AsyncExitStack() as agents:

        async def connected(prefix):
            (name,) = await stack.enrol(prefix)
            agent = await agents.enter_async_context(wire_agent(stack.creds(name)))
            offer = offering(agent, "read_file")
            await agent.send(agent.message("advertise", generation=1, descriptor=offer))
            return agent

        yield connected


async def ask(agent, provider, times=1):
    asks = (agent.send(agent.negotiation(provider.name, needing(agent))) for _ in range(times))
    return Counter(r.get("code") or r["decision"]["outcome"] for r in await asyncio.gather(*asks))


async def test_workers_share_the_lowest_limit_and_emptying_redis_resets_it(stack, speaker):
    slow, coder = await speaker("rationed"), await speaker("coder")
    for _ in range(5):
        forged = slow.frame(slow.negotiation(coder.name, needing(slow)), coder.key)
        assert (await slow.send_frame(forged))["code"] == "unauthenticated"
    assert await ask(slow, coder, 20) == {"agreed": 3, "rate_limited": 17}
    found = await slow.send(slow.message("find", request=needing(slow), limit=1))
    assert (found["error"], found["code"]) == ("unavailable", "rate_limited")
    assert 0 < found["retry_after"] <= 1000
    assert "strict" not in found["message"]

    grant, *others = await stack.records(slow.name)
    assert len(others) == 2
    for message, answer in [
        (slow.message("revoke", grant_id=grant.id, reason=""), "done"),
        (slow.message("confirm", after=0, complete=False), "revocation_list"),
        (slow.message("heartbeat", generation=1, digest=""), "standing"),
    ]:
        assert (await slow.send(message))["type"] == answer

    with stack.redis() as redis:
        redis.flushall()
    assert await ask(slow, await speaker("coder"), 4) == {"agreed": 3, "rate_limited": 1}


async def test_a_stranger_neither_spends_nor_sees_a_providers_limits(speaker):
    stranger, first, second = [await speaker(name) for name in ("guest", "planner", "planner")]
    frail, dear = await speaker("frail"), await speaker("dear")
    for provider in (frail, dear):
        assert await ask(stranger, provider, 4) == {"rejected": 4}
    assert await ask(first, dear, 2) == {"agreed": 1, "rate_limited": 1}
    assert await ask(second, dear) == {"agreed": 1}
    assert await ask(first, frail) == {"agreed": 1}
    assert await ask(second, frail, 2) == {"agreed": 1, "rate_limited": 1}
    assert await ask(stranger, frail) == {"rejected": 1}


async def test_the_client_waits_its_turn_unless_that_is_past_its_deadline(stack, join, coder):
    paced, slow = await join("paced"), await join("rationed")
    await asyncio.gather(*(paced.negotiate(coder.name, needing(paced)) for _ in range(3)))
    for _ in range(3):
        await slow.negotiate(coder.name, needing(slow))
    before = stack.metrics()
    with pytest.raises(capneg.Unavailable) as refusal:
        await slow.negotiate(coder.name, needing(slow))
    assert refusal.value.code == "rate_limited"
    assert refusal.value.retry_after > 30
    assert (stack.metrics() - before)["capneg_rate_limited_total", "requester"] == 1


async def test_a_spent_budget_ends_the_retries():
    budget, attempts = RetryBudget(), []

    async def refused(seconds):
        attempts.append(seconds)
        raise capneg.Unavailable("wait", code="rate_limited", retry_after=0.001)

    began = time.monotonic()
    calls = (with_retries(refused, 0.5, budget=budget) for _ in range(300))
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {error.code for error in errors} == {"rate_limited"}
    assert len(attempts) <= 300 + 100 + 20 * (time.monotonic() - began)


async def test_answers_make_turns_for_calls_that_were_refused_before_them():
    budget, refused = RetryBudget(), set()

    async def attempt(call, seconds):
        if call not in refused:
            refused.add(call)
            raise capneg.Unavailable("wait", code="overloaded", retry_after=0.001)
        return call

    # With no answer, 30 s hold only 700 turns.
    calls = (with_retries(partial(attempt, n), 30, budget=budget) for n in range(800))
    assert await asyncio.gather(*calls) == list(range(800))


async def test_a_large_allowance_is_seldom_asked_for_and_still_holds(stack, monkeypatch):
    burst, asked = 50_000, []
    limit = {"per_second": 1e-3, "burst": burst}
    policy = canonical(convert({"rules": [{"name": "a", "rate_limit": limit}]}, Policy, "policy"))
    registry = SimpleNamespace(policy=partial(asyncio.sleep, 0, policy))
    sender, metrics = Member(secrets.token_hex(8), None, {}), Metrics(Resource({}))

    async def spend_all(limiter):
        spent = 0
        with contextlib.suppress(capneg.Unavailable):
            while True:
                await limiter.charge_sender(sender, 0)
                spent += 1
        return spent

    async with open_redis(stack.info["redis_url"]) as client:
        redis = RedisStore(client, Tracing(None))
        run = redis.run
        monkeypatch.setattr(redis, "run", lambda *call: asked.append(call) or run(*call))
        workers = [RateLimiter(redis, registry, metrics) for _ in range(32)]
        assert sum(await asyncio.gather(*map(spend_all, workers))) == burst
    assert len(asked) < burst / 8
