"""The worked decisions, which must come out the same offline and through the broker."""

import json
from pathlib import Path

import pytest

CASES = json.loads((Path(__file__).parents[1] / "data" / "decisions.json").read_text())

every_case = pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])


def assert_as_expected(decision, expect):
    result = decision.to_dict()
    assert result["outcome"] == expect["outcome"]
    assert result["tier"] == expect.get("tier")
    if expect["outcome"] == "rejected":
        assert result["agreed"] is None
        assert any(finding["severity"] == "error" for finding in result["findings"])
    for key, value in expect.get("agreed", {}).items():
        assert result["agreed"][key] == value
    for call in expect.get("allows", []):
        assert decision.allows(**call), call
    for call in expect.get("denies", []):
        assert not decision.allows(**call), call
