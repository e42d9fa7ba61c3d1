"""docs/documents.md names all that a document can say, and its examples mean what it claims."""

import json
import re

import pytest

import capneg
from tests.support.manual import blocks_of
from tests.support.processes import ROOT

PAGE = "docs/documents.md"


def keys_in(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
    if isinstance(schema, dict | list):
        for part in schema.values() if isinstance(schema, dict) else schema:
            yield from keys_in(part)


@pytest.fixture
def saved(tmp_path):
    for block in blocks_of(PAGE):
        if block.file:
            (tmp_path / block.file).write_text(block.text)
    return {file.stem: capneg.load(file) for file in tmp_path.glob("*.yaml")}


@pytest.mark.parametrize("kind", ["descriptor", "request", "policy"])
def test_no_key_of_the_schema_is_missing(kind):
    prose = re.sub(r"(?s)```.*?```", "", (ROOT / PAGE).read_text())
    named = set(re.findall(r'`"?([\w*]+)"?(?:: \w+)?`', prose))
    keys = set(keys_in(json.loads((ROOT / f"schemas/json/{kind}.schema.json").read_text())))
    assert len(keys) > 40
    assert keys - named == set()


def test_the_three_documents_agree_in_part(saved):
    decision = capneg.decide(saved["request"], saved["descriptor"], saved["policy"])
    assert (decision.outcome, decision.tier) == ("partial", 0)
    assert decision.allows(write="/project/src/a.py")
    assert not decision.allows(write="/project/a.py")
    assert not decision.allows(read="/project/SECRETS/key")
    (denied,) = (each for each in decision.to_dict()["findings"] if each["item"] == "tool:bash:rm")
    assert (denied["code"], denied["rule"]) == ("policy_denied", "everyone")
    assert [(each["rule"], each["action"], each["value"]) for each in denied["changes"]] == [
        ("everyone", "remove", "bash:rm"),
        ("planners", "add", "bash:rm"),
    ]


def test_payments_need_a_probe_of_all_but_the_prober(saved):
    policy = {"rules": [*saved["probing"]["rules"], {"name": "all", "allow": {"tools": ["*"]}}]}

    def outcome(requester, **options):
        request = {"agent": requester, "require": {"tools": ["pay"]}}
        return capneg.decide(
            request, {"agent": "pay-1", "tools": ["pay"]}, policy, **options
        ).outcome

    assert (outcome("clerk"), outcome("clerk", verified=True)) == ("rejected", "agreed")
    assert outcome("prober") == "agreed"
