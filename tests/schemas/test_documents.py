"""What is wrong with a document is said with its place; nothing is silently misread."""

import datetime
import random

import pytest

import capneg
from capneg._readers import read_document
from capneg_schemas.documents import Descriptor, Policy, Request, convert
from capneg_schemas.encoding import canonical
from tests.model.generate import scenario
from tests.support.documents import decide
from tests.support.sweep import seeds


def protocol(**fields):
    return {"protocols": [{"name": "mcp"} | fields]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wnat": {}}, "unknown key 'wnat'; did you mean 'want'?"),
        ({"zzz": {}}, "unknown key 'zzz'; the nearest is"),
        ({"want": {"limits": {}}}, "want: unknown key 'limits'"),
        ({"fallback": [{"ttl": 5}]}, "fallback[0]: unknown key 'ttl'"),
        ({"fallback": [{}] * 17}, "fallback has more than 16 tiers"),
        ({"agent": "Planner"}, "agent: 'Planner' is not an agent's name"),
        ({"agent": "a\n"}, "agent: 'a\\n' has an invisible character"),
        ({"ttl": "soon"}, "ttl: 'soon' is not a duration"),
        ({"ttl": 0}, "ttl: '0' is not a whole number of seconds"),
        ({"ttl": True}, "ttl: expected a duration"),
        ({"ttl": 10**5000}, "ttl: must lie between"),
        ({"strategy": "best"}, "strategy: 'best' is not one of requester, provider, balanced"),
        ({"limits": {"page": -1}}, "limits.page: must lie between"),
        ({"limits": {"page": float("nan")}}, "limits.page: must lie between"),
        ({"limits": {"page": "lots"}}, "limits.page: expected a number, got 'lots'"),
        ({"options": {"auth": []}}, "options.auth: lists nothing"),
        ({"options": ["auth"]}, "options: expected a mapping, got a list"),
        ({"require": {"tools": ["read_*"]}}, "require.tools[0]: 'read_*' has a '*'"),
        ({"want": {"tools": [":git"]}}, "want.tools[0]: ':git' is neither"),
        ({"want": {"tools": ["bash:"]}}, "want.tools[0]: 'bash:' is neither"),
        ({"want": {"tools": [{"bash": "git"}]}}, "want.tools[0]: expected text, got a mapping"),
        ({"want": {"skills": ["\ud800"]}}, "want.skills[0]: '\\ud800' has an invisible character"),
        (protocol(versions=["1"], min="1"), "protocols[0]: give either versions or min and max"),
        (protocol(min="2", max="1"), "protocols[0]: min 2 is above max 1"),
        (protocol(versions=[]), "protocols[0].versions: lists nothing"),
        (protocol(min="latest"), "protocols[0].min: 'latest' is not a version"),
        ({"protocols": [{}]}, "protocols[0].name: is missing"),
        ({"constraints": [{"if": "streaming"}]}, "constraints[0].if: 'streaming' is not feature:"),
        ({"constraints": [{"needs": ["option:a!=b"]}]}, "constraints[0].needs[0]: "),
        ({"constraints": [{"conflict": ["option:a = b"]}]}, "constraints[0].conflict[0]: "),
        ({"forbid": ["secrets"]}, "forbid[0]: bad pattern 'secrets': it must be absolute"),
        ({"forbid": ["{/a,b}"]}, "forbid[0]: bad pattern '{/a,b}': it must be absolute"),
        ({"forbid": ["/a/../b"]}, "forbid[0]: bad pattern '/a/../b': '..' never matches"),
        ({"forbid": ["/a[b"]}, "forbid[0]: bad pattern '/a[b': a '[' is not closed"),
        ({"forbid": ["/{a,b"]}, "forbid[0]: bad pattern '/{a,b': a '{' is not closed"),
        ({"forbid": ["/[z-a]"]}, "forbid[0]: bad pattern '/[z-a]': the range z-a runs backwards"),
        ({"forbid": ["/{1..3}"]}, "forbid[0]: bad pattern '/{1..3}': there are no"),
        ({"forbid": ["/[[:alpha:]]"]}, "forbid[0]: bad pattern '/[[:alpha:]]': there are no"),
        ({"forbid": ["/" + "{a,b}" * 40]}, "forbid[0]: its braces expand to more than 1024"),
        ({"forbid": ["/" + "{a,b}" * 10 + "c" * 600] * 2}, "forbid[1]: the document grows past"),
    ],
)
def test_a_bad_request(change, message):
    with pytest.raises(capneg.InvalidInput) as error:
        decide(change)
    assert str(error.value).startswith(f"request: {message}")
    assert (error.value.code, error.value.source) == ("invalid_input", "request")


@pytest.mark.parametrize(
    ("offer", "field"),
    [(protocol(), "protocols[0]"), ({"tools": ["*"]}, "tools[0]"), ({"scope": ["/a"]}, "scope")],
)
def test_a_bad_descriptor(offer, field):
    with pytest.raises(capneg.InvalidInput) as error:
        decide({}, offer)
    assert (error.value.source, error.value.field) == ("descriptor", field)


@pytest.mark.parametrize(
    ("rule", "field"),
    [
        ({"match": {"requester": None}}, "rules[1].match.requester"),
        ({"match": {"provider": "Coder"}}, "rules[1].match.provider"),
        ({"match": {"provider": "coder?"}}, "rules[1].match.provider"),
        ({"deny": {"tools": ["bash:"]}}, "rules[1].deny.tools[0]"),
        ({"deny": {"tools": ["bash "]}}, "rules[1].deny.tools[0]"),
        ({"deny": {"tools": ["bash\u200b"]}}, "rules[1].deny.tools[0]"),
        ({"deny": {"tools": ["\u201cbash\u201d"]}}, "rules[1].deny.tools[0]"),
        ({"deny": {"tools": "bash,curl"}}, "rules[1].deny.tools"),
        ({"deny": {"scope": "/{a,b}, /c"}}, "rules[1].deny.scope.read"),
        ({"min_versions": {"mcp": "18.06.2025"}}, "rules[1].min_versions.mcp"),
        ({"min_versions": {"mcp": "6-18-2025"}}, "rules[1].min_versions.mcp"),
        ({"deny": {"options": {"*": ["pickle"]}}}, "rules[1].deny.options"),
        ({"deny": {"scope": [".env"]}}, "rules[1].deny.scope.read[0]"),
        ({"min_versions": {"*": "2"}}, "rules[1].min_versions"),
        ({"constraints": [{"conflict": ["option:auth=*"]}]}, "rules[1].constraints[0].conflict[0]"),
        ({"constraints": [{"if": "feature:admin_*"}]}, "rules[1].constraints[0].if"),
        ({"deny": {"scope": ["/p/{secrets, keys}"]}}, "rules[1].deny.scope.read[0]"),
        ({"match": {"requester_labels": None}}, "rules[1].match.requester_labels"),
        ({"name": "r0"}, "rules"),
    ],
)
def test_a_rule_that_would_silently_restrict_less_than_it_seems_to(rule, field):
    with pytest.raises(capneg.InvalidInput) as error:
        decide({}, {}, {"allow": {}}, rule)
    assert (error.value.source, error.value.field) == ("policy", field)


def test_values_may_be_spelled_as_other_loaders_give_them():
    offer = protocol(versions=[datetime.date(2025, 6, 18), 0.3]) | {"ttl": "1.5m", "x-a": object()}
    agreed = decide(protocol() | {"limits": {"cost": "0.5", "n": 2.0}}, offer).agreed
    assert (agreed.protocol.version, agreed.ttl_seconds) == ("2025-06-18", 90)
    assert agreed.limits == {"cost": 0.5, "n": 2}


def test_the_canonical_form_reads_back_as_the_same_document():
    for seed in range(200):
        for data, kind in zip(scenario(seed), (Request, Descriptor, Policy), strict=True):
            first = canonical(convert(data or {}, kind, "document"))
            assert read_document(first.json, kind, "document") == first


@pytest.mark.sampled
def test_no_damage_to_a_document_raises_anything_but_invalid_input():
    """A trap of parsing: constructors check nothing, and NaN is written as `null`. capneg converts
    every document, however it arrives."""
    rubbish = [None, True, -1, 1e300, "", "*", "/", "a:b:c", [], {}, [[]], [None], {1: 2}, b"x"]
    count, refused = seeds(600, full=1500, few=150), 0
    for seed in range(count):
        chance, documents = random.Random(seed), list(scenario(seed))
        parent, key = documents, chance.randrange(3)
        while isinstance(child := parent[key], dict | list) and child and chance.random() < 0.8:
            parent, key = child, chance.choice(list(child) if isinstance(child, dict) else [0])
        parent[key] = chance.choice(rubbish)
        try:
            capneg.decide(*documents)
        except capneg.InvalidInput:
            refused += 1
    assert count / 3 < refused < count


@pytest.mark.parametrize(
    ("denied", "name"), [("caf\u00e9", "cafe\u0301"), ("cafe\u0301", "caf\u00e9")]
)
def test_a_deny_holds_however_its_accents_are_encoded(denied, name):
    rule = {"allow": {"skills": "*"}, "deny": {"skills": denied, "options": {"mode": denied}}}
    both = {"options": {"mode": [name, "plain"]}}
    agreed = decide(both | {"want": {"skills": "*"}}, both | {"skills": name}, rule).agreed
    assert (agreed.skills, agreed.options) == ((), {"mode": "plain"})
