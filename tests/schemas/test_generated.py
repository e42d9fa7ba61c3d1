"""The published schemas are current, and true of real documents and messages."""

import json
import runpy

import jwt
import pytest
import yaml
from jsonschema import Draft202012Validator
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT202012

from tests.support.cases import every_case
from tests.support.documents import needing, offering
from tests.support.processes import ROOT

FOLDER = ROOT / "schemas"
FILES = {path.relative_to(FOLDER).as_posix(): path.read_text() for path in FOLDER.rglob("*.json")}
REGISTRY = Registry().with_resources(
    (f"file:///{name}", Resource(json.loads(text), DRAFT202012)) for name, text in FILES.items()
)


def errors(reference, value):
    validator = Draft202012Validator({"$ref": f"file:///{reference}"}, registry=REGISTRY)
    return [error.message for error in validator.iter_errors(value)]


def test_the_files_are_current():
    generated = runpy.run_path(str(FOLDER / "generate.py"))["generate"]()
    assert generated == FILES, "run: .venv/bin/python schemas/generate.py"


@every_case
def test_worked_documents_fit(case):
    assert not errors("json/request.schema.json", case["request"])
    assert not errors("json/descriptor.schema.json", case["provider"])
    assert not errors("json/policy.schema.json", case["policy"] or {})


@pytest.mark.parametrize("name", ["request", "descriptor", "policy"])
def test_starter_documents_fit_and_unknown_keys_do_not(name):
    text = (ROOT / "ops" / "capneg_ops" / "starter" / f"{name}.yaml").read_text()
    document = json.loads(json.dumps(yaml.safe_load(text), default=str))
    assert not errors(f"json/{name}.schema.json", document | {"x-note": 1})
    assert errors(f"json/{name}.schema.json", document | {"note": 1})


async def test_real_messages_replies_grants_and_records_fit(stack, wire):
    messages = [
        wire.message("advertise", generation=1, descriptor=offering(wire, "read_file")),
        wire.negotiation(wire.name, needing(wire)),
        wire.negotiation("nobody", needing(wire)),
        wire.negotiation(wire.name, needing(wire), type="query"),
        wire.message("find", request=needing(wire), limit=1),
        wire.message("follow", since=0),
        wire.message("confirm", after=0, complete=False),
        wire.message("list_keys"),
        wire.message("report", key="k" * 16, calls=[], lost=0),
        wire.message("heartbeat", generation=1, digest=""),
        wire.message("withdraw", generation=1, digest=""),
    ]
    replies = [await wire.send(message) for message in messages]
    assert {reply["type"] for reply in replies} == {
        *("standing", "decided", "failed", "proposed", "found"),
        *("event_page", "revocation_list", "key_set", "done"),
    }
    for value in messages + replies:
        name = value["type"].title().replace("_", "")
        assert not errors(f"asyncapi.json#/components/schemas/{name}", value)
    decided = replies[1]
    claims = jwt.decode(decided["token"], options={"verify_signature": False})
    record = json.loads(stack.command("audit", "show", decided["id"], "--json").stdout)
    assert not errors("json/grant.schema.json", claims)
    assert not errors("json/decision.schema.json", decided["decision"])
    assert not errors("json/audit-record.schema.json", record)
