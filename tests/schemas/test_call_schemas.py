"""The JSON Schemas and the reader agree on `arguments`, `budgets` and `confirm`."""

import pytest
import yaml

import capneg
from capneg_schemas.documents import Descriptor, Policy, Request, convert
from tests.schemas.test_generated import errors

KINDS = {"request": Request, "descriptor": Descriptor, "policy": Policy}

ARGUMENTS = """
arguments:
  send_email:
    to: {email: ["*@acme.example", billing@partner.example]}
    cc: {email: ["*@acme.example"], optional: true}
    subject: any
    body: {max_length: 2000}
  fetch: {url: {url: ["https://docs.python.org/**", "https://*.acme.example/api/**"]}, "*": any}
  refund: {amount: {max: 100}, currency: {one_of: [USD, EUR]}, order: {like: ["A-*"]}}
  bash: {command: {command: ["npm test", "pytest *"]}, "*": any}
  read_note: {file: {path: read}}
  search: {filter: {fields: {repo: {one_of: [api]}}}}
"""


def verdicts(name, keys):
    """Whether the schema accepts them, and whether the reader does."""
    document = {"rules": [{"name": "r"} | keys]} if name == "policy" else {"agent": "a"} | keys
    fits = not errors(f"json/{name}.schema.json", document)
    try:
        return fits, bool(convert(document, KINDS[name], name))
    except capneg.InvalidInput:
        return fits, False


@pytest.mark.parametrize("name", KINDS)
def test_the_examples_fit(name):
    keys = yaml.safe_load(ARGUMENTS) | {
        "budgets": [{"tool": "refund", "sum": "amount", "max": 500, "per": "1d"}],
        "confirm": [{"tool": "delete_db"}, {"tool": "refund", "unless": {"amount": {"max": 50}}}],
    }
    assert verdicts(name, keys) == (True, True)
    assert verdicts(name, {"budgets": [{"calls": 3}]}) == (name == "request",) * 2


@pytest.mark.parametrize(
    "keys",
    [
        *(
            {"arguments": {"t": {"x": rule}}}
            for rule in (
                *({}, "all", ["a"], {"regex": "a"}, {"optional": True}, {"one_of": []}),
                *({"one_of": [None]}, {"max": None}, {"max": "much"}, {"path": "run"}),
            )
        ),
        {"arguments": {"t": "any"}},
        {"budgets": [{"sum": "amount", "per": 1}]},
        {"budgets": [{"calls": 1, "sum": "amount", "max": 1, "per": 1}]},
        {"confirm": ["t"]},
        {"confirm": [{"unless": {"x": {"max": 1}}}]},
    ],
)
def test_a_mistake_does_not_fit(keys):
    assert verdicts("request", keys) == (False, False)
