"""`find` ranks the providers that the requester may use, and shows no others."""

import secrets

import pytest

from tests.support.documents import offering
from tests.support.waiting import until


@pytest.fixture
def tool():
    return f"read_{secrets.token_hex(4)}"


async def names_found(agent, request, **options):
    return [
        match.provider for match in await agent.find({"agent": agent.name} | request, **options)
    ]


async def test_the_best_come_first_and_only_the_candidates_are_decided(stack, join, planner, tool):
    offers = [[f"{tool}_old"], [tool], [tool, "a"], [tool, "a", "b"], [tool, "a", "b"], ["a", "b"]]
    providers = [await join("coder") for _ in offers]
    for provider, tools in zip(providers, offers, strict=True):
        # The short ttl makes for quick heartbeats, which rebuild the index.
        await provider.advertise(offering(provider, *tools, ttl=4))
    fallback, bare, half, *whole, _ = (provider.name for provider in providers)
    request = {"require": {"tools": tool}, "want": {"tools": ["a", "b"]}}
    request["fallback"] = [{"require": {"tools": f"{tool}_old"}, "want": {}}]
    before = stack.metrics()
    assert await names_found(planner, request) == [*sorted(whole), half, bare, fallback]
    assert (stack.metrics() - before)["capneg_cache_lookups_total", "miss"] == 5
    assert await names_found(planner, request, limit=1) == sorted(whole)[:1]
    assert await stack.records(planner.name) == []

    await providers[3].close()
    await providers[4].advertise(offering(providers[4], "a", "b"))
    stack.redis().flushall()

    async def is_rebuilt():
        return await names_found(planner, request) == [half, bare, fallback]

    await until(is_rebuilt)


async def test_what_policy_withholds_is_not_found(join, coder, tool):
    guest, vault = await join("guest"), await join("vault")
    for provider in (coder, vault):
        await provider.advertise(offering(provider, tool, f"secret_{tool}"))
    (match,) = await guest.find(
        {"agent": guest.name, "require": {"tools": tool}, "want": {"tools": "*"}}
    )
    assert (match.provider, match.decision.agreed.tools) == (coder.name, (tool,))
    assert "secret" not in str(match.decision)
    assert await names_found(guest, {"require": {"tools": f"secret_{tool}"}}) == []
    everyone = await names_found(guest, {}, limit=100)
    assert coder.name in everyone
    assert vault.name not in everyone
