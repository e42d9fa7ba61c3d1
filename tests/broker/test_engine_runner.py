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
from capneg_workers.services import documents
from capneg_workers.services.decisions import EngineInput, EngineRunner
from capneg_workers.services.documents import CpuQuota
from capneg_workers.store.cache import DecisionCache
from capneg_workers.store.keys import Keyring
from capneg_workers.store.redis import RedisStore, open_redis
from capneg_workers.telemetry.tracing import Tracing

RULES = engine.Rules(None, engine.Party("planner", {}), engine.Party("coder", {}))
TOOLS = tuple(f"t{n}" for n in range(500))
OFFER = Descriptor("coder", tools=TOOLS)
CHEAP = EngineInput(Request("planner"), OFFER, RULES, 0)
COSTLY = EngineInput(Request("planner", want=Capabilities(tools=TOOLS)), OFFER, RULES, 0)


@pytest.fixture
async def runners(stack):
    """Those of two workers."""
    credentials = read_credentials(stack.folder / "worker.creds", WorkerCredentials)
    async with contextlib.AsyncExitStack() as links:
        made = []
        for _ in range(2):
            redis = await links.enter_async_context(open_redis(credentials.redis_url))
            cache = DecisionCache(
                RedisStore(redis, Tracing(None)), Keyring(credentials, lambda: credentials)
            )
            made.append(EngineRunner(cache, CpuQuota(), Tracing(None)))
        yield made


async def test_workers_share_one_costly_run_and_it_holds_up_no_cheap_one(runners, monkeypatch):
    release, runs, judge = threading.Event(), [], engine.judge

    def held_judge(*inputs):
        runs.append(inputs)
        assert release.wait(30)
        return judge(*inputs)

    monkeypatch.setattr(engine, "judge", held_judge)
    key = secrets.token_hex()
    attempts = asyncio.gather(*(each.verdict(key, "planner", COSTLY) for each in runners * 3))
    cheap, _ = await asyncio.create_task(runners[0].verdict(secrets.token_hex(), "planner", CHEAP))
    assert (cheap.decision.outcome, attempts.done()) == ("agreed", False)
    release.set()
    assert await attempts == [(judge(*COSTLY), False)] * 6
    assert len(runs) == 1


async def test_equal_cheap_misses_are_decided_once(runners, monkeypatch):
    runs, judge = [], engine.judge_within
    monkeypatch.setattr(engine, "judge_within", lambda *inputs: runs.append(1) or judge(*inputs))
    key = secrets.token_hex()
    await asyncio.gather(*(runners[0].verdict(key, "planner", CHEAP) for _ in range(5)))
    assert len(runs) == 1


def test_an_agent_that_has_had_its_time_is_refused_and_others_are_not(monkeypatch):
    clock, quota = [0.0], CpuQuota()
    monkeypatch.setattr(documents.time, "thread_time", lambda: clock[0])

    def taking(seconds):
        def work():
            clock[0] += seconds
            return "done"

        return work

    assert [quota.run("plain", taking(0.004)) for _ in range(5000)] == ["done"] * 5000
    assert [quota.run("costly", taking(9)) for _ in range(2)] == ["done"] * 2
    with pytest.raises(capneg.Unavailable) as refusal:
        quota.run("costly", taking(0))
    assert refusal.value.code == "rate_limited"
    assert 0 < refusal.value.retry_after <= 32
    assert quota.run("plain", taking(1)) == "done"
