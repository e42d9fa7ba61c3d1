"""A release's store and credentials serve budgets."""

import asyncio

import pytest

from tests.formats.test_store import output, upgraded  # noqa: F401


@pytest.mark.environment
async def test_old_credentials_spend_and_show_a_budget(release, upgraded):  # noqa: F811
    budgets = [{"calls": 3}, {"calls": 2, "per": "1h"}]
    request = {"agent": "planner", "require": {"tools": ["read_file"]}, "budgets": budgets}
    async with upgraded.connect("coder") as coder, upgraded.connect("planner") as planner:
        await coder.advertise({"agent": "coder"} | release.expected["offers"]["coder"], timeout=30)
        grant = await planner.negotiate("coder", request, timeout=30)
        await (await coder.guard()).authorize(grant.token, caller="planner", tool="read_file")
    shown = await asyncio.to_thread(output, upgraded, "budgets")
    assert sorted(each["left"] for each in shown) == ["1", "2"]
