"""A rolling deploy or a canary takes no tool away, and no unapproved definition is granted."""

import asyncio
import contextlib
import json

import pytest

import capneg
from capneg_schemas.decision import digests_in
from tests.support.documents import needing, offering
from tests.support.guards import denial, verdict
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.environment


@pytest.fixture
async def start(stack):
    """Starts a replica that defines `read_file` so, at an endpoint named after its digest."""
    async with contextlib.AsyncExitStack() as replicas:

        async def started(name, digest, **callbacks):
            replica = await replicas.enter_async_context(stack.connect(name, timeout=30))
            own = {"tool_digests": {"read_file": digest}, "endpoints": [{"url": digest}]}
            await replica.advertise(
                offering(replica, "read_file", version=digest, **own), **callbacks
            )
            return replica

        yield started


async def operate(stack, *words):
    done = await asyncio.to_thread(stack.cli, *words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


async def waiting(stack, name):
    return [each["digest"] for each in await operate(stack, "approvals", name)]


def terms(grant):
    agreed = grant.decision.agreed
    return digests_in(agreed.tool_digests["read_file"]), set(agreed.endpoints)


async def test_a_lease_has_a_grant_throughout_a_rolling_deploy(stack, planner, start):
    (name,) = await stack.enrol("deployed")
    old = await start(name, "v1")
    async with planner.lease(name, needing(planner)) as lease:
        first, new = lease.grant, await start(name, "v2")
        await eventually(lambda: terms(lease.grant) == ({"v1", "v2"}, {"v1", "v2"}))
        during, guard = lease.grant, await new.guard()
        assert verdict(await old.guard(), first) == verdict(guard, during) == "allowed"
        await old.close()
        await eventually(lambda: terms(lease.grant) == ({"v2"}, {"v2"}))
        await denial(guard, first)
        assert verdict(guard, during) == "allowed"


async def test_a_canary_waits_for_approval_which_cuts_off_no_old_replica(stack, planner, start):
    (name,) = await stack.enrol("vetted")
    old, canary = await start(name, "v1"), await start(name, "v2")
    stray, guard = await start(name, "v3"), await canary.guard()
    before = await planner.negotiate(name, needing(planner))
    assert terms(before) == ({"v1"}, {"v1"})
    assert [f.code for f in before.decision.findings] == ["met", "needs_approval"]
    assert verdict(guard, before) == "tool_changed"
    async with planner.lease(name, needing(planner)) as lease:
        assert await waiting(stack, name) == ["v2", "v3"]
        await operate(stack, "approve", name, "read_file", "--digest=v2")
        assert await waiting(stack, name) == ["v3"]
        await eventually(lambda: terms(lease.grant) == ({"v1", "v2"}, {"v1", "v2"}))
        during = lease.grant
        await start(name, "v1")
        await stray.close()
        assert verdict(await old.guard(), before) == verdict(guard, during) == "allowed"
        assert await waiting(stack, name) == []


async def test_going_back_to_a_definition_that_has_left_needs_approval(stack, planner, start):
    (name,) = await stack.enrol("vetted")
    old, new = await start(name, "v1"), await start(name, "v2")
    await operate(stack, "approve", name, "--all")
    guard, during = await new.guard(), await planner.negotiate(name, needing(planner))
    await old.close()
    assert await waiting(stack, name) == []
    assert verdict(guard, during) == "allowed"
    await start(name, "v1")
    assert await waiting(stack, name) == ["v1"]
    await denial(guard, during)

    async def pins_only_the_new():
        return terms(await planner.negotiate(name, needing(planner))) == ({"v2"}, {"v2"})

    await until(pins_only_the_new)


async def test_a_canary_that_answers_for_all_replicas_costs_no_tool(stack, planner, start):
    (name,) = await stack.enrol("vetted")
    answer = {}
    await start(name, "v1")
    await start(name, "v2", on_query=lambda _: answer)
    assert terms(await planner.negotiate(name, needing(planner))) == ({"v1"}, {"v1"})
    answer["endpoints"] = []
    assert terms(await planner.negotiate(name, needing(planner))) == ({"v1"}, set())
    answer["tool_digests"] = {"read_file": "v2"}
    with pytest.raises(capneg.Rejected, match="approve"):
        await planner.negotiate(name, needing(planner))


async def test_names_with_a_colon_are_found_granted_and_checked(planner, join):
    provider, tools = await join("colons"), ["db", "db:drop"]
    own = {"tool_digests": dict.fromkeys(tools, "1"), "features": ["prompts"]}
    await provider.advertise(offering(provider, *tools, **own))
    request = {"agent": planner.name, "require": {"tools": ["db"], "features": ["prompts:a"]}}
    assert provider.name in [match.provider for match in await planner.find(request)]
    grant, guard = await planner.negotiate(provider.name, request), await provider.guard()
    assert verdict(guard, grant, tool="db", feature="prompts:a") == "allowed"
    assert verdict(guard, grant, tool="db:drop") == "not_granted"
    assert verdict(guard, grant, feature="prompts:b") == "not_granted"
