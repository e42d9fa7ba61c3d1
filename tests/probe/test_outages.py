"""A lie, an outage and a provider that is away are three different things."""

import asyncio
import contextlib
import json

import pytest

import capneg
from capneg._client import ask_broker
from capneg._gateway import Listener, serve_a2a
from capneg._readers import tool_digest
from capneg._tasks import end
from capneg_ops.probe.prober import Prober
from capneg_schemas import wire
from capneg_schemas.documents import ProbeCall
from capneg_workers.store.misses import MissStore
from tests.a2a.agent import ANY_PORT, SdkAgent
from tests.broker.test_standing_offers import wakes
from tests.gateway import scripted_mcp
from tests.gateway.fronts import served, written
from tests.gateway.http_mcp import http_mcp
from tests.probe.support import needing, ranking, record
from tests.probe.test_probing import SPEAKS, claiming, saying
from tests.support.processes import CAPNEG, background
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.environment


def function(name, text="pong"):
    def answer() -> str:
        return text

    answer.__name__, answer.__doc__ = name, text
    return answer


async def is_live(stack, grant):
    """Once the sweeps of the last result are over."""
    async with stack.store() as store:

        async def is_swept():
            queue = await store.jetstream.consumer_info("KV_capneg-verifications", "sweepers")
            return not (queue.num_pending or queue.num_ack_pending)

        await until(is_swept)
    return grant.id in (await asyncio.to_thread(stack.command, "grants", "--json")).stdout


async def asleep(stack, tool, **callbacks):
    (name,) = await stack.enrol("shop")
    async with stack.connect(name) as agent:
        await agent.serve([function(tool)], descriptor={"standing": "1h"}, **callbacks)
    return name


@contextlib.asynccontextmanager
async def waker(stack, name, tool, **callbacks):
    async def wait(agent):
        async with contextlib.aclosing(agent.events()) as events:
            async for event in events:
                if event.type == "wake":
                    break
        await agent.serve([function(tool)], descriptor={"standing": "1h"}, **callbacks)

    async with stack.connect(name) as agent:
        task = asyncio.create_task(wait(agent))
        try:
            yield
        finally:
            await end(task)


async def test_an_endpoint_that_is_down_takes_nothing_away(stack, join, probe, script, tool):
    script.set(pages=[[definition := scripted_mcp.tool(tool)]])
    shop, careful = await join("shop"), await join("careful")
    request = needing(careful, tool, **SPEAKS)
    with http_mcp(script) as one, http_mcp(script) as two:
        offer = claiming(shop, tool, one.url, tool_digest(definition))
        await shop.advertise(offer | {"endpoints": [{"url": one.url}, {"url": two.url}]})
        words = shop.name, *(f"--endpoint={shop.name}={each.url}" for each in (one, two))
        first = (await probe(*words))[shop.name]
        grant = await careful.negotiate(shop.name, request)
        for site in two, one:
            site.failures_left = 1000
            row = (await probe(*words, code=1))[shop.name]
            assert row == first | {"state": "incomplete", "skipped": row["skipped"]}
            assert await ranking(careful, request) == [(shop.name, "verified")]
        assert await is_live(stack, grant)
        one.failures_left = 0
        script.set(pages=[[]])
        assert (await probe(*words, code=1))[shop.name]["state"] == "failed"
        assert not await is_live(stack, grant)


async def test_a_probe_call_that_is_denied_takes_nothing_away(stack, join, probe, tool):
    shop, careful = await join("shop"), await join("careful")
    terms = {"probes": [{"tool": tool}], "budgets": [{"calls": 1, "per": "1h"}]}
    await shop.serve([function(tool), function("other")], descriptor=terms)
    await probe(shop.name)
    grant = await careful.negotiate(shop.name, needing(careful, tool))
    assert "denied" in (await probe(shop.name, code=1))[shop.name]["skipped"][0]
    assert await is_live(stack, grant)


async def test_a_gateway_whose_server_is_down_has_not_lied(stack, probe, script, tool, tmp_path):
    script.set(pages=[[scripted_mcp.tool(tool)]])
    overlay = written(tmp_path, {"probes": [saying(tool, "pong", "pong")]})
    with http_mcp(script) as site:
        words = "--no-files", "--overlay", overlay, "--upstream", site.url
        async with served(stack, *words) as (name, _):
            first = (await probe(name))[name]
            site.failures_left = 1000
            row = (await probe(name, "--timeout", "3", code=1))[name]
    assert (row["state"], row["tools"]) == ("incomplete", first["tools"])


async def test_nor_has_an_a2a_agent(join, probe):
    shop, upstream = await join("shop"), SdkAgent()
    calls = [ProbeCall(skill="read", message="hello")]
    await upstream.start()
    async with serve_a2a(shop, Listener(ANY_PORT), upstream.url, probes=calls):
        try:
            first = (await probe(shop.name))[shop.name]
        finally:
            await upstream.stop()
        row = (await probe(shop.name, "--timeout", "3", code=1))[shop.name]
    assert (row["failures"], row["skills"]) == ([], first["skills"])


async def test_each_probe_sees_the_canary_and_the_others(stack, join, probe, tool):
    shop, careful = await join("shop"), await join("careful")
    await shop.serve([function(tool, "v1")])
    async with stack.connect(shop.name) as canary:
        await canary.serve([function(tool, "v2")])
        first = (await probe(shop.name))[shop.name]
        assert first["tools"][tool].count("sha256:") == 2
        grant = await careful.negotiate(shop.name, needing(careful, tool))
        assert (await probe(shop.name))[shop.name]["tools"] == first["tools"]
        assert await is_live(stack, grant)


async def test_a_failure_outlasts_an_edit_but_not_its_time(stack, join, prober, tool, dead_url):
    liar, planner = await join("liar"), await join("planner")
    probing = Prober(prober, {}, valid=6, timeout=3)

    async def is_ranked(state):
        return await ranking(planner, needing(planner, tool, **SPEAKS)) == [(liar.name, state)]

    await liar.serve([function("other")], descriptor={"tools": [tool]})
    assert (await probing.probe(liar.name)).state == "failed"
    await liar.close()
    async with stack.connect(liar.name) as edited:
        await edited.advertise(claiming(liar, tool, dead_url.replace("http", "ws"), standing="1h"))
        assert (await Prober(prober, {}, 3600, 3).probe(liar.name)).state == "incomplete"
    found = await ask_broker(prober, wire.Inspect, wire.Inspected, provider=liar.name)
    assert 0 < found.failed_until < found.probed_until
    await until(lambda: is_ranked("unproven"))


async def test_open_and_closed_ports_look_alike(join, probe, script, tool, dead_url):
    one, two, planner = await join("liar"), await join("liar"), await join("planner")
    with http_mcp(script) as site:
        await one.advertise(claiming(one, tool, site.url))
        await two.advertise(claiming(two, tool, dead_url))
        await probe(one.name, two.name, code=1)
    found = await ranking(planner, needing(planner, tool, **SPEAKS))
    assert [state for _, state in found] == ["unproven", "unproven"]


@pytest.mark.parametrize("target", ["/other/mcp", "/mcp/other", "/mcp?tenant=other", "/mcp/"])
async def test_only_a_redirect_to_the_same_path_is_followed(join, prober, script, tool, target):
    script.set(pages=[[definition := scripted_mcp.tool(tool)]])
    shop = await join("shop")
    with http_mcp(script) as site:
        site.redirect = target
        await shop.advertise(claiming(shop, tool, site.url, tool_digest(definition)))
        outcome = await Prober(prober, {(shop.name, site.url): {}}, 60, 10).probe(shop.name)
    expected = ("verified", True) if target == "/mcp/" else ("incomplete", False)
    assert (outcome.state, bool(site.headers)) == expected


@pytest.mark.parametrize("callbacks", [{}, {"on_query": lambda _: {}}], ids=["plain", "on_query"])
async def test_the_prober_wakes_a_provider_only_when_that_is_due(
    stack, join, prober, probe, tool, callbacks
):
    name, careful = await asleep(stack, tool, **callbacks), await join("careful")
    async with waker(stack, name, tool, **callbacks):
        assert (await Prober(prober, {}, 3600, 30).probe(name)).state == "verified"
    with pytest.raises(capneg.Unavailable, match="still holds"):
        await Prober(prober, {}, 3600, 30).probe(name)
    assert await wakes(stack, name) == [prober.name]

    row = (await probe(name, "--timeout", "1", code=1))[name]
    assert (list(row["tools"]), "did not wake" in row["skipped"][0]) == ([tool], True)
    assert await ranking(careful, needing(careful, tool)) == [(name, "verified")]


async def test_a_request_that_only_lacks_a_probe_wakes_it(stack, join, tool):
    name, careful = await asleep(stack, tool), await join("careful")
    with pytest.raises(capneg.Rejected):
        await careful.negotiate(name, needing(careful, "absent"))
    assert await wakes(stack, name) == []
    with pytest.raises(capneg.Unavailable, match="capneg probe"):
        await careful.negotiate(name, needing(careful, tool), timeout=2)
    assert await wakes(stack, name) == [careful.name]


async def test_a_repeating_prober_keeps_a_sleeper_verified(stack, join, prober, tool, tmp_path):
    name, careful, log = await asleep(stack, tool), await join("careful"), tmp_path / "log"
    words = "--creds", stack.creds(prober.name), "--every", "1s", "--json"
    with background([CAPNEG, "probe", name, *words], log):
        async with waker(stack, name, tool):
            await eventually(lambda: '"verified"' in log.read_text())
        await eventually(lambda: "still holds" in log.read_text())
    assert json.loads(log.read_text().splitlines()[0])["providers"][0]["state"] == "verified"
    assert await wakes(stack, name) == [prober.name]
    await careful.negotiate(name, needing(careful, tool))


async def test_a_standing_offer_that_never_wakes_is_unproven(stack, join, probe, tool):
    name, planner = await asleep(stack, tool), await join("planner")
    await probe(name, "--timeout", "1", code=1)
    assert await ranking(planner, needing(planner, tool)) == [(name, "unproven")]


async def test_a_call_under_an_earlier_grant_wakes_it_and_counts_for_nothing(stack, join, tool):
    (name,), planner = await stack.enrol("shop"), await join("planner")
    async with stack.connect(name) as shop:
        await shop.serve([function(tool)], descriptor={"standing": "1h"})
        grant = await planner.negotiate(name, needing(planner, tool))
        assert await grant.call(tool) == "pong"
    async with waker(stack, name, tool):
        assert await grant.call(tool) == "pong"
    fields = {"grant_id": grant.id, "provider": name, "item": f"tool:{tool}"}
    await ask_broker(planner, wire.ReportMiss, wire.Done, cause="unreachable", **fields)
    async with stack.store() as store:
        assert (await MissStore(store).of(name)).by_reporter == {}


async def test_a_hurried_call_counts_for_nothing_and_a_probe_excuses_an_outage(
    stack, join, probe, tool
):
    shop, (name,), patient = await join("shop"), await stack.enrol("planner"), await join("planner")
    await shop.advertise({"tools": [tool]})
    async with stack.connect(name) as hasty:
        with pytest.raises(capneg.Unavailable):
            await (await hasty.negotiate(shop.name, needing(hasty, tool))).call(tool, timeout=0.05)
        grant = await patient.negotiate(shop.name, needing(patient, tool))
        fields = {"grant_id": grant.id, "provider": shop.name, "item": f"tool:{tool}"}
        await ask_broker(patient, wire.ReportMiss, wire.Done, cause="unreachable", **fields)

    async def is_reported():
        return (await patient.find(needing(patient, tool)))[0].reported

    await until(is_reported)
    async with stack.store() as store:
        assert list((await MissStore(store).of(shop.name)).by_reporter) == [patient.name]
    await shop.serve([function(tool)])
    await probe(shop.name)
    assert not await is_reported()


async def test_one_probers_outage_leaves_anothers_result_as_it_is(join, prober, tool):
    shop, second = await join("shop"), await join("prober")
    await shop.advertise({"tools": [tool]})
    seen = await record(prober, shop.name, {tool: ""})
    assert (await Prober(second, {}, 60, 1).probe(shop.name)).verified == seen
    found = await ask_broker(prober, wire.Inspect, wire.Inspected, provider=shop.name)
    assert (found.results, found.is_own) == ((seen,), True)
