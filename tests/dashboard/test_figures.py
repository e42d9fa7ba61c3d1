"""The overview in Chromium, after what an operator would try on a real stack."""

import asyncio
import contextlib
import os
import re
import signal

import pytest
from playwright.async_api import expect

import capneg
from capneg._tasks import end
from tests.deployment.servers import Site
from tests.faults.clocks import MINUTE
from tests.recovery.deployment import Deployment
from tests.support.disk import MIB, report_disk
from tests.support.documents import decision_of, needing, offering
from tests.support.processes import CAPNEG, background, frozen
from tests.support.stack import EVERYTHING, OPEN_POLICY, running_stack
from tests.support.waiting import eventually, until
from tests.support.wire import now, wire_agent

pytestmark = pytest.mark.environment


@contextlib.asynccontextmanager
async def pair(stack):
    names = await stack.enrol("planner", "coder")
    async with stack.connect(names[0], timeout=30) as planner, stack.connect(names[1]) as coder:
        await coder.advertise(offering(coder, "read_file"))
        yield planner, coder


@contextlib.asynccontextmanager
async def own_dashboard(page, stack, folder):
    log = folder / "dashboard.log"
    with background([CAPNEG, "dashboard", "--dir", stack.folder], log):
        await eventually(lambda: log.read_text().endswith("\n"))
        await page.goto(log.read_text().strip())
        yield


async def negotiate(planner, coder, times, tool="read_file", **more):
    request = needing(planner, tool) | more
    for done in range(0, times, 30):
        batch = range(min(30, times - done))
        await asyncio.gather(*(decision_of(planner.negotiate(coder.name, request)) for _ in batch))


def light(page, tone):
    return page.locator(f"#health .light.{tone}")


async def test_a_restart_keeps_the_day_and_shows_the_outage(page, tmp_path):
    with running_stack(tmp_path) as stack:
        async with pair(stack) as agents:
            await negotiate(*agents, 900)
            await negotiate(*agents, 10, "missing")
    await asyncio.sleep(4)  # The outage.
    with running_stack(tmp_path) as stack:
        await page.goto(stack.info["dashboard_url"] + "#range=24h")
        await expect(page.locator("#success")).to_contain_text("900 of 910 granted")
        await expect(page.locator("#latency .figure")).to_have_text(re.compile(r"[\d.]+ m?s"))
        await expect(page.locator("#outages li")).to_have_text([re.compile("no worker reported")])
        await expect(page.locator("#throughput .outage")).to_have_count(1)
        await expect(light(page, "good")).to_have_text("2 workers up")
        dated = re.compile(r"^\d{4}-\d\d-\d\d \d\d:\d\d")
        await expect(page.locator("#throughput .axis")).to_have_text(dated)


async def test_a_dashboard_started_after_an_incident_shows_it(page, tmp_path):
    with running_stack(tmp_path) as stack:
        async with pair(stack) as agents:
            await negotiate(*agents, 20)
            with frozen(stack.info["pids"]["redis"]):
                with pytest.raises(capneg.Unavailable):
                    await agents[0].negotiate(agents[1].name, needing(agents[0]), timeout=15)
                assert stack.metrics()["capneg_breaker_state", "redis"]
        async with own_dashboard(page, stack, tmp_path):
            await expect(page.locator("#success")).to_contain_text("20 of 21 granted")
            await expect(page.locator("#outages")).to_contain_text("Redis is unavailable")
            await expect(page.locator("#refusals")).to_contain_text("redis_unavailable")


async def test_a_killed_worker_takes_no_negotiation_with_it_and_is_replaced(page, tmp_path):
    with running_stack(tmp_path) as stack:
        await page.goto(stack.info["dashboard_url"])
        await expect(light(page, "good")).to_have_text("2 workers up")
        async with pair(stack) as (planner, coder):
            await negotiate(planner, coder, 93)
            await negotiate(planner, coder, 7, want={"tools": ["missing"]})
            os.kill(stack.info["pids"]["workers"][0], signal.SIGKILL)
        assert len(await stack.records(planner.name)) == 100
        await expect(page.locator("#workers .badge")).to_have_text(["up", "up", "replaced"])
        await expect(light(page, "good")).to_have_text("2 workers up")
        await expect(page.locator("#success .key")).to_have_text(
            ["100 of 100 granted", "7 partial"]
        )
        await expect(page.locator("#throughput")).to_contain_text("100 in all")
        await expect(page.locator("#cache")).to_contain_text("100 decisions")
        await expect(page.locator("#outages")).to_be_hidden()


async def test_a_frozen_redis_is_named_with_no_traffic(page, tmp_path):
    with running_stack(tmp_path) as stack:
        await page.goto(stack.info["dashboard_url"])
        await expect(light(page, "good")).to_have_text("2 workers up")
        with frozen(stack.info["pids"]["redis"]):
            await expect(light(page, "bad")).to_contain_text("Failing: Redis is unavailable")
        await expect(light(page, "good")).to_have_text("2 workers up")


async def test_a_frozen_nats_makes_the_light_red(page, tmp_path):
    with Site(tmp_path) as site:
        (deployment := Deployment(site)).add_worker()
        async with own_dashboard(page, deployment.stack, tmp_path):
            await expect(light(page, "good")).to_have_text("1 worker up")
            with frozen(site.processes[deployment.nats].pid):
                await expect(light(page, "bad")).to_contain_text("JetStream does not answer")
                await expect(light(page, "bad")).to_be_visible()
            await expect(light(page, "good")).to_have_text("1 worker up")


async def test_an_agents_burst_is_a_warning_with_its_name(page, tmp_path):
    with running_stack(tmp_path, OPEN_POLICY, "--workers", "1") as stack:
        await page.goto(stack.info["dashboard_url"])
        async with pair(stack) as (planner, coder):

            async def burst():
                while True:
                    tries = (planner.negotiate(coder.name, needing(planner)) for _ in range(3000))
                    await asyncio.gather(*tries, return_exceptions=True)

            bursting = asyncio.create_task(burst())
            await expect(page.locator("#health")).to_contain_text(f"under load: {planner.name}")
            await end(bursting)
        await expect(page.locator("#refusals")).to_contain_text(planner.name)


async def test_an_agent_at_its_own_limit_is_named_and_the_broker_is_healthy(page, tmp_path):
    slow = {"name": "slow", "allow": EVERYTHING, "rate_limit": {"per_second": 0.001, "burst": 2}}
    with running_stack(tmp_path, {"rules": [slow]}) as stack:
        await page.goto(stack.info["dashboard_url"])
        async with pair(stack) as (planner, coder):
            await negotiate(planner, coder, 2)
            with pytest.raises(capneg.Unavailable, match="rate limit"):
                await planner.negotiate(coder.name, needing(planner), timeout=10)
        healthy = f"2 workers up · Held back by a limit: {planner.name}"
        await expect(page.locator("#health:has(.good)")).to_contain_text(healthy)
        await expect(page.locator("#refusals")).to_contain_text(planner.name)
        await expect(page.locator("#refusals")).to_contain_text("1 negotiation gave up at a limit")
        await expect(page.locator("#success")).to_contain_text("2 of 2 granted")


async def test_refusals_are_not_lost_behind_many_agreements(page, tmp_path):
    with running_stack(tmp_path) as stack:
        async with pair(stack) as agents:
            await negotiate(*agents, 30, "missing")
            await negotiate(*agents, 5400)
        await page.goto(stack.info["dashboard_url"] + "#range=1h")
        await expect(page.locator("#throughput .key")).to_have_text(["5,430 in all", "30 failed"])
        await expect(page.locator("#refusals li")).to_have_text(["not_offered30tool:missing"])
        await expect(page.locator("#counting")).to_be_hidden()


async def test_percentiles_are_within_a_tenth(page, tmp_path):
    with running_stack(tmp_path) as stack:
        (name,), taken = await stack.enrol("bot"), []
        async with pair(stack) as (_, coder), wire_agent(stack.creds(name)) as bot:
            for millis in range(1100, 1200):
                started = now() - millis
                message = bot.negotiation(coder.name, needing(bot), started=started)
                assert (await bot.send(message))["token"]
                taken.append((now() - started) / 1000)
        await page.goto(stack.info["dashboard_url"])
        taken.sort()

        async def is_close():
            shown = re.findall(r"(\d\.?\d?) s", await page.locator("#latency .head").inner_text())
            return [*map(float, shown[:2])] == pytest.approx([taken[49], taken[94]], rel=0.1)

        await until(is_close)


async def test_the_light_knows_of_the_disk_and_the_archiver(page, tmp_path):
    with running_stack(tmp_path, OPEN_POLICY, "--workers", "1", "--no-archiver") as stack:
        await page.goto(stack.info["dashboard_url"])
        for free, more, tone, words in [
            (10 * MIB, {}, "bad", "Failing: the disk is full"),
            (9000 * MIB, {}, "warn", "the disk is over 85% full"),
            (50_000 * MIB, {"error": "no such bucket"}, "warn", "the archiver fails"),
            (60_000 * MIB, {"age": 100}, "warn", "no archiver reports"),
            (70_000 * MIB, {}, "good", "1 worker up"),
        ]:
            await report_disk(stack, free, **more)
            await expect(light(page, tone)).to_contain_text(words)


async def test_the_light_knows_of_a_wrong_clock_and_of_no_worker(page, tmp_path):
    with Site(tmp_path) as site:
        deployment = Deployment(site)
        ports = deployment.add_worker(), deployment.add_worker()
        async with own_dashboard(page, deployment.stack, tmp_path):
            with deployment.clocks_wrong_by(MINUTE, ports[0]):
                await expect(light(page, "warn")).to_contain_text("a worker's clock is wrong")
            for port in ports:
                site.processes[port].kill()
            await expect(light(page, "bad")).to_have_text("No worker is up, 2 silent")
            await expect(page.locator("#outages")).to_contain_text("until now: no worker reported")
