"""Real files, where a copy of them lies beside the checkout."""

import json

import pytest

import capneg
from tests.readers.builders import versions
from tests.support.processes import ROOT

SAMPLES = ROOT.parent / "shared/samples"
STANDARD = {"REST": "HTTP+JSON", "jsonrpc": "JSONRPC", "http+json": "HTTP+JSON"}


def samples(kind):
    index = SAMPLES / kind / "index.json"
    entries = json.loads(index.read_text())["files"] if index.exists() else []
    cases = [pytest.param(index.with_name(e["file"]), e["facts"], id=e["file"]) for e in entries]
    return pytest.mark.parametrize(("path", "facts"), cases)


@samples("a2a")
def test_a_card_gives_its_facts(path, facts):
    if not facts["valid_json"] or facts["capabilities_json_type"] != "object":
        cause = "is not an A2A agent card" if facts["valid_json"] else r"line \d+.*not valid JSON"
        with pytest.raises(capneg.InvalidInput, match=cause):
            capneg.load(path)
        return
    offer = capneg.load(path)
    assert set(facts["skill_ids"]) <= set(offer["skills"])
    assert len(offer["skills"]) == len(facts["skill_ids"]) + facts["skills_without_id"]
    assert facts["protocol_versions"] in ([], versions(offer))
    transports = {STANDARD.get(name, name) for name in facts["transports"]} or {"JSONRPC"}
    assert set(offer["options"]["transport"]) == transports
    needs = [term for entry in offer.get("constraints", []) for term in entry.get("needs", [])]
    assert needs == [f"feature:extension:{uri}" for uri in facts["required_extensions"]]
    assert {f"input:{mode}" for mode in facts["default_input_modes"] or []} <= {*offer["features"]}


@samples("mcp")
def test_a_capture_gives_its_facts(path, facts):
    offer = capneg.load(path)
    assert offer["tools"] == facts["tool_names"]
    assert offer["tool_digests"].keys() == set(facts["tool_names"])
    assert versions(offer) == [facts["protocol_version"] or "2024-11-05"]
    features = sorted(name for name in offer.get("features", []) if "." not in name)
    assert features == facts.get("capabilities", [])
