"""Under `serve`, work outlives the renewals of its grant, and nothing else."""

import asyncio
import json
from unittest import mock

import httpx
import pytest

from capneg._client import next_grant, renew_soon, renew_with
from capneg._gateway import gate
from capneg._gateway.permit import Reliance
from capneg._gateway.renewals import Renewals
from capneg_schemas.decision import AgreedScope, Agreement, PathSet
from capneg_schemas.wire import Event
from tests.gateway.callers import Caller, asking, request
from tests.gateway.fronts import denial, served, stateless
from tests.gateway.scripted_mcp import STATELESS, tool
from tests.support.waiting import eventually, until


@pytest.fixture
async def provider(stack, script):
    script.set(speaks=[STATELESS])
    async with served(stack, "--refresh", "0.2", "--", *script.command) as (name, _):
        yield name


@pytest.fixture
async def http():
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        yield client


async def hanging(http, grant, script):
    """A call that has reached the server, and is never answered."""
    before = len(script.called())
    call = Caller(http, grant).ask("tools/call", name="hang", **stateless())
    task = asyncio.create_task(call)
    await eventually(lambda: len(script.called()) > before)
    return task


async def renewed(lease):
    earlier = lease.grant
    renew_soon(lease)
    return await next_grant(lease, earlier)


async def has_expired(http, grant):
    async def is_refused():
        response = await Caller(http, grant).post(request("server/discover", **stateless()))
        return response.status_code == 401

    await until(is_refused)


async def test_a_lease_keeps_its_server_and_its_tasks_from_other_grants(
    script, provider, planner, http
):
    async def look_up(grant):
        return denial(await Caller(http, grant).ask("tasks/get", taskId="t", **stateless()))

    extension = "io.modelcontextprotocol/tasks"
    script.set(capabilities={"tools": {}, "extensions": {extension: {}}})
    wanted = asking(planner, STATELESS) | {"require": {"features": [f"extension:{extension}"]}}

    async def is_offered():
        return any(match.provider == provider for match in await planner.find(wanted))

    await until(is_offered)
    async with planner.lease(provider, wanted) as lease:
        started = {"result": {"resultType": "task", "taskId": "t"}}
        await Caller(http, lease.grant).ask(
            "tools/call", name="read", arguments=started, **stateless()
        )
        await renewed(lease)
        assert await look_up(await renewed(lease)) is None
        assert await look_up(await planner.negotiate(provider, wanted)) == "unknown_task"


@pytest.mark.environment
async def test_a_call_outlives_its_grant_until_a_later_one_is_revoked(
    script, provider, planner, http
):
    async with planner.lease(provider, asking(planner, STATELESS) | {"ttl": 3}) as lease:
        first = lease.grant
        call = await hanging(http, first, script)
        await has_expired(http, first)
        assert not call.done()
        await planner.revoke(lease.grant, "enough")
        reply = await call
    assert denial(reply) == "revoked"
    assert "may have taken effect" in json.dumps(reply)
    await eventually(lambda: script.received("notifications/cancelled"))


async def test_an_order_for_any_grant_of_a_lease_ends_its_calls_with_no_help_from_the_holder(
    stack, script, provider, planner, http
):
    for named in (0, 1):
        async with planner.lease(provider, asking(planner, STATELESS)) as lease:
            call = await hanging(http, first := lease.grant, script)
            grants = first, await renewed(lease)
        await asyncio.to_thread(stack.command, "revoke", grants[named].id, "--reason", "enough")
        assert denial(await call) == "revoked"


@pytest.mark.environment
async def test_a_call_ends_with_its_grant_unless_a_renewal_covers_it(
    script, provider, planner, join, http
):
    brief, other = {"ttl": 3}, await join("planner")
    async with (
        planner.lease(provider, asking(planner, STATELESS) | brief) as lease,
        other.lease(provider, asking(other, STATELESS)) as others,
    ):
        renew_with(lease, asking(planner, STATELESS, ["read"]) | brief)
        call = await hanging(http, first := lease.grant, script)
        # Neither another holder that claims to renew it, nor an unrelated grant, keeps it going.
        await others._negotiate(first.id)
        await planner.negotiate(provider, asking(planner, STATELESS))
        assert denial(await call) == "expired"


@pytest.mark.environment
async def test_when_a_tool_is_taken_away_only_its_own_calls_end(script, provider, planner, http):
    with mock.patch.object(gate, "_RENEWAL_SECONDS", 60):
        async with planner.lease(provider, asking(planner, STATELESS)) as lease:
            call = await hanging(http, first := lease.grant, script)
            script.set(pages=[[tool("hang"), tool("emit")]])
            assert (await next_grant(lease, first)).decision.agreed.tools == ("emit", "hang")
            await has_expired(http, first)
            assert not call.done()
            script.set(pages=[[tool("emit")]])
            assert denial(await call) == "revoked"


def test_a_lease_that_runs_for_ever_keeps_only_its_latest_grants():
    def event(number):
        renews = str(number - 1) if number else None
        facts = {"time": 0, "requester": "a", "provider": "b", "expires_at": 2**40}
        return Event(type="renewed", grant_id=str(number), renews=renews, **facts)

    renewals = Renewals(mock.Mock(**{"_channel.clock.earliest.return_value": 0}))
    first = renewals.note("a", "0", 2**40, 0)
    for number in range(100):
        renewals._hear(str(number), event(number))
    assert list(first.overlapping) == [str(number) for number in range(68, 100)]


def terms(within=(("/a/**",),), forbid=("/a/x",), tools=("read",), skills=("s",)):
    scope = AgreedScope(PathSet(within, forbid), PathSet())
    return Agreement(None, {}, (), {}, tools, skills, 60, scope)


@pytest.mark.parametrize(
    ("later", "goes_on"),
    [
        (terms(), True),
        (terms(within=(("/a/**", "/b/**"),), forbid=(), tools=("read", "more")), True),
        (terms(within=(("/a/b/**",),)), False),
        (terms(within=(("/a/**",), ("/a/b/**",))), False),
        (terms(within=()), False),
        (terms(forbid=("/a/x", "/a/y")), False),
        (terms(tools=("other",)), False),
        (terms(skills=()), False),
    ],
)
def test_work_goes_on_only_under_terms_that_take_nothing_from_it(later, goes_on):
    assert Reliance(terms(), frozenset({("tool", "read")})).is_met_by(later) is goes_on
