"""A worker whose clock is wrong leaves the work to the others. Some worker always serves."""

import asyncio
import math
import os
import sys
import time
from unittest import mock
from urllib.error import HTTPError

import pytest

import capneg
from capneg_workers import Ledger
from tests.deployment.servers import HOST, agree
from tests.faults.clocks import MINUTE, Clock
from tests.formats import test_released_client
from tests.recovery.deployment import Deployment
from tests.support.documents import needing, offering
from tests.support.guards import denial, verdict
from tests.support.processes import cli
from tests.support.stack import http_get
from tests.support.waiting import eventually
from tests.support.wire import wire_agent

pytestmark = pytest.mark.environment
released_client = test_released_client.released_client
WAYS = pytest.mark.parametrize("seconds", [MINUTE, -MINUTE])


def logs_from_now(deployment, port, words):
    before = deployment.log(port).count(words)
    return lambda: deployment.log(port).count(words) > before


@WAYS
async def test_one_wrong_worker_fails_no_call_and_states_no_wrong_time(deployment, seconds, caplog):
    wrong = deployment.workers[0]
    has_noticed = logs_from_now(deployment, wrong, "leaves the work to others")
    is_back = logs_from_now(deployment, wrong, "agrees with NATS's again")
    async with deployment.site.pair() as (planner, coder):
        with deployment.clocks_wrong_by(seconds, wrong):
            await eventually(has_noticed)
            with pytest.raises(HTTPError, match="503") as unready:
                http_get(f"http://{HOST}:{wrong}/readyz")
            with unready.value as response:
                assert b'"clock":"wrong"' in response.read()
            guard = await coder.guard()
            for _ in range(12):
                grant = await planner.negotiate(coder.name, needing(planner) | {"ttl": 50})
                assert abs(grant.expires_at - 50 - time.time()) < 30
                assert verdict(guard, grant) == "allowed"
                await planner.revoke(grant)
                await denial(guard, grant)
            for _ in range(8):
                grant = await agree(planner, coder)
                await coder.advertise(offering(coder, "search"))
                await denial(guard, grant)
                await coder.advertise(offering(coder, "read_file"))
            async with deployment.stack.store() as store:
                revoked = await Ledger(store).revoked(planner.name)
            times = [each.time / 1000 for each in revoked.values()]
            assert len(times) >= 20
            assert time.time() - 55 < min(times) <= max(times) <= time.time()
        await eventually(is_back)
    assert "clock" not in caplog.text


async def test_the_released_client_gets_past_a_wrong_worker(deployment, released_client):
    creds = map(deployment.stack.creds, await deployment.stack.enrol("coder", "planner"))
    script = "-P", test_released_client.__file__, *creds
    env = {"PYTHONPATH": os.pathsep.join(map(str, released_client))}
    is_back = logs_from_now(deployment, deployment.workers[0], "agrees with NATS's again")
    with deployment.clocks_wrong_by(MINUTE, deployment.workers[0]):
        await asyncio.to_thread(cli, *script, program=sys.executable, env=env)
    await eventually(is_back)


@WAYS
async def test_an_agent_that_shares_the_wrong_clock_is_not_served(deployment, seconds):
    wrong, clock = deployment.workers[0], Clock()
    has_noticed = logs_from_now(deployment, wrong, "leaves the work to others")
    (name,) = await deployment.stack.enrol("coder")
    async with wire_agent(deployment.stack.creds(name)) as agent:
        with deployment.clocks_wrong_by(seconds, wrong), clock.wrong_by(seconds), clock.applied():
            await eventually(has_noticed)
            replies = [
                await agent.send(agent.message("confirm", after=0, complete=False))
                for _ in range(40)
            ]
    assert {(each.get("error"), each.get("code")) for each in replies} == {
        ("unavailable", "worker_clock"),
        ("invalid", "clock_skew"),
    }


@WAYS
async def test_all_workers_serve_when_only_nats_differs(deployment, seconds):
    clock = Clock()
    notes = [logs_from_now(deployment, each, "one of the two") for each in deployment.workers]
    with (
        deployment.clocks_wrong_by(seconds, *deployment.workers),
        clock.wrong_by(seconds),
        clock.applied(),
    ):
        await eventually(lambda: all(has_noticed() for has_noticed in notes))
        async with deployment.site.pair() as (planner, coder):
            await agree(planner, coder)
            async with wire_agent(deployment.stack.creds(planner.name)) as agent:
                replies = [await agent.send(agent.message("list_keys")) for _ in range(20)]
    assert {each["type"] for each in replies} == {"key_set"}


async def test_a_lone_worker_takes_the_blame_only_if_the_agent_agrees_with_nats(site):
    deployment, clock = Deployment(site), Clock()
    worker = deployment.add_worker()
    async with site.pair() as (planner, coder):
        with deployment.clocks_wrong_by(MINUTE, worker):
            await eventually(lambda: "60 s ahead of NATS's" in deployment.log(worker))
            with pytest.raises(capneg.Unavailable, match="worker's clock is 60 s ahead") as refusal:
                await planner.negotiate(coder.name, needing(planner), timeout=3)
            assert refusal.value.code == "worker_clock"
            with (
                clock.wrong_by(-MINUTE),
                clock.applied(),
                pytest.raises(capneg.InvalidInput) as own,
            ):
                await agree(planner, coder)
            assert own.value.code == "clock_skew"
        await agree(planner, coder)


async def test_a_sweep_by_a_clock_that_is_days_ahead_misses_no_grant(site):
    clock, deployment = Clock(), Deployment(site)
    deployment.add_worker()
    async with deployment.site.pair() as (planner, coder), deployment.stack.store() as store:
        grant = await planner.negotiate(coder.name, needing(planner) | {"ttl": 50})
        ledger, at = Ledger(store), time.time()
        with clock.wrong_by(200 * 86400), clock.applied():
            assert [each async for each in ledger.live_grants(planner.name)] == []
            swept = [each.id async for _, each in ledger.live_grants(planner.name, at=at)]
    assert swept == [grant.id]


async def test_a_search_of_earlier_days_does_not_lengthen_the_next_sweep(site):
    async def entries_read(at):
        with mock.patch.object(ledger.decoder, "read", wraps=ledger.decoder.read) as read:
            _ = [each async for each in ledger.live_grants(planner.name, at=at)]
        return read.call_count

    clock, deployment = Clock(), Deployment(site)
    deployment.add_worker()
    async with deployment.site.pair() as (planner, coder), deployment.stack.store() as store:
        await planner.negotiate(coder.name, needing(planner) | {"ttl": 50})
        ledger, granted = Ledger(store), time.time()
        with clock.wrong_by(86400), clock.applied():
            assert [await entries_read(at) for at in (math.inf, granted, math.inf)] == [0, 1, 0]
