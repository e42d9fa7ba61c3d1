"""What is agreed about calls comes through the broker's cache, token and audit unchanged."""

import functools
import json

import jwt
import pytest

import capneg
from tests.support.documents import needing, offering

pytestmark = pytest.mark.environment

as_json = functools.partial(json.dumps, sort_keys=True)


async def test_truth_values_and_numbers_stay_apart(stack, coder, planner):
    offered = {"x": {"one_of": [1, True, "1", 0, False, 0.1, 1e-7, 2**53 - 1]}, "y": {"min": -0.5}}
    offer = offering(coder, "read_file", arguments={"*": offered})
    await coder.advertise(offer)
    # Each request differs from the last only in what Python takes for equal, or is the same.
    for choices in ([1, 0], [True, False], [True, False], ["1", 0.1, 1e-7, 2**53 - 1]):
        rule = {"x": {"one_of": choices}}
        request = needing(planner) | {
            "arguments": {"read_file": rule | {"*": "any"}},
            "budgets": [{"sum": "y", "max": 0.3}],
            "confirm": [{"tool": "*", "unless": rule}],
        }
        grant = await planner.negotiate(coder.name, request)
        shown = stack.command("audit", "show", grant.id, "--json").stdout
        claims = jwt.decode(grant.token, options={"verify_signature": False})
        expected = capneg.decide(request, offer).to_dict()["agreed"]
        assert repr(expected["arguments"]["read_file"]["x"]["one_of"]) == repr(choices)
        for agreed in (
            grant.decision.to_dict()["agreed"],
            claims["agreed"],
            json.loads(shown)["decision"]["agreed"],
        ):
            for key in ("arguments", "budgets", "confirm"):
                assert as_json(agreed[key]) == as_json(expected[key])
