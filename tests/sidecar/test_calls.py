"""Calling over HTTP what a Python agent serves."""

import asyncio
import itertools

import pytest

from tests.support.waiting import PATIENCE, take


@pytest.fixture
async def shop(join):
    agent = await join("coder")
    agent.started, agent.cancelled = asyncio.Event(), asyncio.Event()

    async def refund(order: str, amount: float) -> dict:
        """Pay back."""
        return {"order": order, "amount": amount}

    async def broken() -> None:
        raise RuntimeError

    async def hang() -> None:
        agent.started.set()
        try:
            await asyncio.Event().wait()
        finally:
            agent.cancelled.set()

    async def count(up_to: int = 10**9):
        try:
            for number in itertools.islice(itertools.count(), up_to):
                yield number or None
                await asyncio.sleep(0.01)
        finally:
            agent.cancelled.set()

    rules = {"refund": {"order": "any", "amount": {"max": 100}}}
    await agent.serve([refund, broken, hang, count], descriptor={"arguments": rules})
    return agent


async def test_each_outcome_of_a_call_has_its_status(sidecar, shop):
    planner = await sidecar("planner")
    grant = (await planner.grant(shop.name, "refund", "broken"))["id"]
    tools = (await planner.post("tools", grant=grant))["tools"]
    assert [(tool["name"], tool["description"]) for tool in tools] == [
        ("refund", "Pay back."),
        ("broken", ""),
    ]
    arguments = {"order": "A-1", "amount": 2.5}
    answer = await planner.post("call", grant=grant, tool="refund", arguments=arguments)
    assert answer == {"result": arguments}
    for route in ("call", "stream"):
        for status, tool, given in [
            (400, "refund", arguments | {"order": 1}),
            (403, "refund", arguments | {"amount": 101}),
            (403, "count", {}),
            (502, "broken", {}),
        ]:
            await planner.post(route, status, grant=grant, tool=tool, arguments=given)

    request = {"require": {"tools": ["hang", "count"]}}
    lease = (await planner.post("lease", provider=shop.name, request=request))["id"]
    late = await planner.post("call", 503, grant=lease, tool="hang", timeout=0.05)
    assert late["code"] == "timeout"
    async with planner.stream("stream", grant=lease, tool="count", arguments={"up_to": 2}) as items:
        assert [each async for each in items] == [{"item": None}, {"item": 1}, {"done": True}]


async def test_a_delegate_streams_until_the_parent_is_revoked(sidecar, shop):
    lead, tester = await sidecar("planner-lead"), await sidecar("tester")
    parent = (await lead.grant(shop.name, "refund", "count"))["id"]
    request = {"require": {"tools": ["count"]}}
    child = await lead.post("delegate", grant=parent, agent=tester.name, request=request)
    assert (await lead.post("accept", 403, token=child["token"]))["code"] == "wrong_holder"
    assert (await tester.post("accept", token=child["token"]))["id"] == child["id"]
    async with tester.stream("stream", grant=child["id"], tool="count") as items:
        await take(items, 2)
        await lead.post("revoke", grant=parent)
        *_, last = [each async for each in items]
    assert last["error"]["code"] == "revoked"
    assert (await lead.post("call", 403, grant=parent, tool="count"))["code"] == "revoked"


async def test_a_client_that_hangs_up_cancels_its_call(sidecar, shop):
    planner = await sidecar("planner")
    grant = (await planner.grant(shop.name, "hang", "count"))["id"]
    async with asyncio.timeout(PATIENCE):
        for route in ("call", "stream"):
            calling = asyncio.create_task(planner.post(route, grant=grant, tool="hang"))
            await shop.started.wait()
            calling.cancel()
            await shop.cancelled.wait()
            shop.started.clear()
            shop.cancelled.clear()
        async with planner.stream("stream", grant=grant, tool="count") as items:
            await take(items, 1)
        await shop.cancelled.wait()
