import asyncio
import contextlib
import secrets
import threading

import pytest

import capneg
from capneg import engine
from capneg._readers.credentials import read_credentials
from capneg_schemas.credentials import WorkerCredentials
from capneg_schemas.documents import Capabilities, Descriptor, Request
from capneg_workers import costs
from capneg_workers.cache import DecisionCache
from capneg_workers.decider import Decider, Question
from capneg_workers.keyring import Keyring
from capneg_workers.redis_link import open_redis, protect
from capneg_workers.tracing import Tracing
from capneg_workers.trips import Trips

RULES = engine.Rules(None, engine.Party("planner", {}), engine.Party("coder", {}))
TOOLS = tuple(f"t{n}" for n in range(500))
OFFER = Descriptor("coder", tools=TOOLS)
CHEAP = Question(Request("planner"), OFFER, RULES, 0)
COSTLY = Question(Request("planner", want=Capabilities(tools=TOOLS)), OFFER, RULES, 0)


@pytest.fixture
async def deciders(stack):
    """Those of two workers."""
    credentials = read_credentials(stack.folder / "worker.creds", WorkerCredentials)
    async with contextlib.AsyncExitStack() as links:
        made = []
        for _ in range(2):
            redis = await links.enter_async_context(open_redis(credentials.redis_url))
            trips = Trips(redis, protect(redis), Tracing(None))
            cache = DecisionCache(trips, Keyring(credentials, lambda: credentials))
            made.append(Decider(cache, costs.Costs()))
        yield made


async def test_workers_share_one_costly_run_and_it_holds_up_no_cheap_one(deciders, monkeypatch):
    release, runs, judge = threading.Event(), [], engine.judge

    def held_judge(*inputs):
        runs.append(inputs)
        assert release.wait(30)
        return judge(*inputs)

    monkeypatch.setattr(engine, "judge", held_judge)
    key = secrets.token_hex()
    attempts = asyncio.gather(*(each.decide(key, "planner", COSTLY) for each in deciders * 3))
    cheap = await asyncio.create_task(deciders[0].decide(secrets.token_hex(), "planner", CHEAP))
    assert (cheap.decision.outcome, attempts.done()) == ("agreed", False)
    release.set()
    assert await attempts == [judge(*COSTLY)] * 6
    assert len(runs) == 1


async def test_equal_cheap_misses_are_decided_once(deciders, monkeypatch):
    runs, judge = [], engine.judge_within
    monkeypatch.setattr(engine, "judge_within", lambda *inputs: runs.append(1) or judge(*inputs))
    key = secrets.token_hex()
    await asyncio.gather(*(deciders[0].decide(key, "planner", CHEAP) for _ in range(5)))
    assert len(runs) == 1


def test_an_agent_that_has_had_its_time_is_refused_and_others_are_not(monkeypatch):
    clock, meter = [0.0], costs.Costs()
    monkeypatch.setattr(costs.time, "thread_time", lambda: clock[0])

    def taking(seconds):
        def work():
            clock[0] += seconds
            return "done"

        return work

    assert [meter.here("plain", taking(0.004)) for _ in range(5000)] == ["done"] * 5000
    assert [meter.here("costly", taking(9)) for _ in range(2)] == ["done"] * 2
    with pytest.raises(capneg.Unavailable) as refusal:
        meter.here("costly", taking(0))
    assert refusal.value.code == "rate_limited"
    assert 0 < refusal.value.retry_after <= 32
    assert meter.here("plain", taking(1)) == "done"
