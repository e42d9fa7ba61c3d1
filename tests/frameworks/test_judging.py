"""The adapters give the verdicts that a served function gets."""

import math

import agents
import pytest
from langchain_core.tools import StructuredTool

from tests.calls.test_judging import (  # noqa: F401
    cases,
    no_file_cases,
    places,
    scope_of,
    search,
    statement,
    typed,
    typed_cases,
    work,
)
from tests.frameworks.drivers import DRIVERS
from tests.frameworks.test_adapters import outcomes

pytestmark = pytest.mark.environment


@pytest.mark.parametrize("name", ["langchain", "pydantic-ai", "openai-agents"])
async def test_the_table(name, provider, places):  # noqa: F811
    tools = [work, search, typed]
    if name == "openai-agents":
        tools = [agents.function_tool(each, strict_mode=False) for each in tools]

    async def check(tool, calls, whom, **options):
        run = await DRIVERS[name].run(tools, [(tool, each) for each, _ in calls], whom, **options)
        assert outcomes(run) == [expected for _, expected in calls]

    scope = scope_of(places[0])
    for tool, rules, calls in cases(*places):
        await check(tool, calls, await provider.caller(tool, scope=scope, **statement(tool, rules)))
    whom = await provider.caller("typed", scope={"read": scope["read"]})
    await check("typed", typed_cases(places[0]), whom)
    whom = await provider.caller("work", scope=scope)
    await check("work", no_file_cases(places[1]), whom, paths={"*": {}})


async def test_a_functions_default_counts_beside_a_stated_schema(provider):
    def refund(order, amount=500):
        return "ran"

    schema = {"type": "object", "properties": {"order": {}, "amount": {"type": "number"}}}
    tool = StructuredTool(name="refund", description="Refund.", args_schema=schema, func=refund)
    rules = {"order": "any", "amount": {"max": 50, "optional": True}}
    whom = await provider.caller("refund", arguments={"refund": rules})
    calls = [
        ("refund", {"order": "A"} | each) for each in ({}, {"amount": math.nan}, {"amount": 5})
    ]
    run = await DRIVERS["langchain"].run([tool], calls, whom)
    assert outcomes(run) == ["not_granted", "not_granted", "ran"]
