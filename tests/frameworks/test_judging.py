"""The adapters give the verdicts that a served function gets."""

import math

import pytest
from langchain_core.tools import StructuredTool

from tests.calls.test_judging import cases, places, scope_of, search, statement, work  # noqa: F401
from tests.frameworks.drivers import DRIVERS
from tests.frameworks.test_adapters import outcomes

pytestmark = pytest.mark.environment


@pytest.mark.parametrize("name", ["langchain", "pydantic-ai"])
async def test_the_table(name, provider, places):  # noqa: F811
    for tool, rules, calls in cases(*places):
        whom = await provider.caller(tool, scope=scope_of(places[0]), **statement(tool, rules))
        run = await DRIVERS[name].run([work, search], [(tool, each) for each, _ in calls], whom)
        assert outcomes(run) == [expected for _, expected in calls]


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
