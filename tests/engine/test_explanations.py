"""Each unmet item says who stands in its way, and what would meet it."""

import collections
import functools
import itertools
import json
import random

import msgspec
import pytest

import capneg
from tests.engine.test_budget import pigeonhole
from tests.model import choice
from tests.model import decision as model
from tests.model.changes import with_changes
from tests.model.generate import NAMES, PROTOCOLS, scenario
from tests.model.generate_constraints import tangled_scenario
from tests.model.policy import Rules
from tests.support.documents import decide
from tests.support.sweep import FEW_SEEDS, seeds

pytestmark = pytest.mark.sampled

NOW = 1_800_000_000
REMARKS = ("met", "qualifier_not_offered", "given_up", "deprecated")


def with_sunsets(seed):
    request, descriptor, policy = scenario(seed)
    rng = random.Random(seed)
    items = [{kind[:-1]: name} for kind, names in NAMES.items() for name in names]
    items += [{"protocol": "mcp", "version": version} for (version,) in PROTOCOLS["mcp"]]
    items += [{"protocol": name} for name in PROTOCOLS] * 5
    for owner in [descriptor, *(policy["rules"] if policy else [])]:
        owner["deprecated"] = [item | {"sunset": NOW} for item in rng.sample(items, 3)]
    return request, descriptor, policy


SCENARIOS = {
    "general": (scenario, seeds(120, full=150, few=25)),
    "tangled": (tangled_scenario, seeds(25, full=25, few=4)),
    "sunsets": (with_sunsets, seeds(15, full=30, few=4)),
}


def findings_of(inputs):
    return capneg.decide(*inputs, now=NOW).to_dict()["findings"]


@functools.cache
def unmet(name, most=None):
    """From its first `most` seeds, or from all."""
    generate, count = SCENARIOS[name]
    return [
        (inputs, finding)
        for inputs in map(generate, range(count)[:most])
        for finding in findings_of(inputs)
        if finding["code"] not in REMARKS
    ]


@functools.lru_cache(64)
def objections(documents):
    """Takes JSON, as the findings of one scenario often ask for the same changes."""
    return [f for f in findings_of(json.loads(documents)) if f["code"] not in REMARKS]


def is_met(inputs, finding, changes):
    request, *others = with_changes(inputs, changes)
    alone = model.tiers(request)[finding["tier"]] | {"fallback": []}
    findings = objections(json.dumps([alone, *others]))
    # While the constraints clash, no feature is on.
    blockers = {finding["item"], "constraints" if finding["item"].startswith("feature:") else ""}
    return not any(f["item"] in blockers for f in findings)


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_changes_meet_the_item_and_none_of_them_can_be_left_out(name):
    kinds = collections.Counter()
    for inputs, finding in unmet(name, seeds(80, full=None)):
        if changes := finding.get("changes"):
            kinds[finding["item"].partition(":")[0]] += 1
            assert is_met(inputs, finding, changes), finding
            for index in range(len(changes) if len(changes) > 1 else 0):
                assert not is_met(inputs, finding, changes[:index] + changes[index + 1 :]), finding
    everything = "provider protocol option constraints feature tool skill read write limit model"
    expected = {"general": everything, "tangled": "constraints feature", "sunsets": "protocol tool"}
    assert kinds
    assert FEW_SEEDS or all(kinds[kind] >= 2 for kind in expected[name].split()), kinds


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_unmet_item_says_who_and_has_changes_unless_there_is_nothing_to_go_by(name):
    for _, finding in unmet(name):
        assert finding["who"], finding
        assert bool(finding["rule"]) <= ("policy" in finding["who"]), finding
        excuses = ("no rule with an allow matches", "that matches")
        assert finding.get("changes") or any(each in finding["message"] for each in excuses)


def can_hold(demands, inputs, number):
    tier, descriptor = model.tiers(inputs[0])[number], inputs[1]
    wishes = [f for part in ("require", "want") for f in tier.get(part, {}).get("features", [])]
    free = tier | {"require": {}, "want": {"features": wishes}}
    domains = choice.domains(free, descriptor, Rules(*inputs))
    named = {v: values for v, values in domains.items() if ":".join(v) in str(demands)}
    named.setdefault(choice.PROTOCOL, [None])
    assignments = (dict(zip(named, v, strict=True)) for v in itertools.product(*named.values()))
    return any(all(choice.constraint_holds(d, each) for d in demands) for each in assignments)


def test_each_set_that_is_said_to_clash_does_and_no_smaller_part_of_it_does():
    seen = collections.Counter()
    for inputs, finding in unmet("general") + unmet("tangled"):
        if finding["code"] == "constraint":
            clash, tier = finding["clash"], finding["tier"]
            assert not can_hold(clash, inputs, tier), finding
            for part in itertools.combinations(clash, len(clash) - 1):
                assert can_hold(part, inputs, tier), finding
            stated = choice.all_constraints(*inputs[:2], Rules(*inputs))
            for member in clash:
                terms = {key: member[key] for key in ("if", "needs", "conflict") if key in member}
                assert terms in stated or member["kind"] != "constraint"
            seen.update({member["kind"] for member in clash} | {min(len(clash), 6)})
    assert seen
    assert FEW_SEEDS or all(
        seen[key] >= 2 for key in ("required", "wanted", "chosen", 1, 2, 3, 6)
    ), seen


def test_each_example_is_a_path_that_was_asked_for_and_not_granted():
    examples = [(i, f) for i, f in unmet("general") if f["item"].startswith(("read", "write"))]
    assert len(examples) > (10 if FEW_SEEDS else 100)
    for (request, descriptor, policy), finding in examples:
        if "no rule with an allow" in finding["message"]:
            continue
        access, _, pattern = finding["item"].partition(":")
        call, alone = {access: finding["example"]}, {"want": {"scope": {access: [pattern]}}}
        assert repr(finding["example"]) in finding["message"]
        assert decide(alone, {"scope": {access: "/**"}}).allows(**call)
        narrow = alone | {"agent": "planner", "forbid": request.get("forbid", [])}
        offer = {"agent": "coder", "scope": descriptor.get("scope", {})}
        rules = policy and {"rules": [paths_only(rule) for rule in policy["rules"]]}
        assert not capneg.decide(narrow, offer, rules).allows(**call), finding


def paths_only(rule):
    kept = {key: rule[key] for key in ("name", "match", "allow") if key in rule}
    return kept | {"deny": {"scope": rule.get("deny", {}).get("scope", [])}}


def only_unmet(decision):
    (finding,) = [f for f in decision.findings if f.code not in REMARKS]
    return finding


def test_a_name_that_everyone_stands_against_needs_every_change():
    rules = [{"allow": {"tools": "read_*"}}, {"deny": {"tools": ["ba*", "zsh"]}}]
    finding = only_unmet(decide({"require": {"tools": "bash"}}, {}, *rules))
    assert (finding.who, finding.rule) == (("provider", "policy"), "r1")
    assert finding.fix == (
        "add 'bash' to coder's tools, and remove 'ba*' from deny.tools of rule 'r1', "
        "and add 'bash' to allow.tools of rule 'r0'"
    )


def test_a_clash_leaves_out_the_constraints_that_only_narrowed_the_search():
    options = {"encoding": ["json", "cbor", "xml"]}
    constraints = [
        {"conflict": ["option:encoding=xml"]},
        {"if": "feature:a", "needs": ["option:encoding=json"]},
        {"if": "feature:b", "needs": ["option:encoding=cbor"]},
    ]
    offer = {"options": options, "features": ["a", "b"], "constraints": constraints}
    finding = only_unmet(decide({"options": options, "want": {"features": ["a", "b"]}}, offer))
    assert finding.message == (
        'ruled out because coder says "if feature:a, needs option:encoding=json", '
        'coder says "if feature:b, needs option:encoding=cbor", '
        "planner wants feature:a, planner wants feature:b"
    )
    assert finding.fix == "remove 'a' from the request's want.features"


def test_what_a_provider_insists_on_is_asked_for_rather_than_dropped():
    offer = {"features": ["a", "b"], "constraints": [{"needs": ["feature:a", "feature:b"]}]}
    assert only_unmet(decide({}, offer)).fix == (
        "add 'a' to the request's want.features, and add 'b' to the request's want.features"
    )


def test_a_change_to_a_fallback_names_it():
    request = {"require": {"tools": "fly"}, "fallback": [{"options": {"auth": "mtls"}}]}
    findings = decide(request, {"options": {"auth": "bearer"}}).findings
    fixes = [f.fix for f in findings if f.item == "option:auth"]
    assert fixes == [
        "add 'bearer' to the request's options.auth",
        "add 'bearer' to the request's fallback[0].options.auth",
    ]


def test_a_later_tier_names_all_that_it_gave_up_even_what_tier_0_could_have_had():
    first = {"tools": ["fly", "read", "bash:git"], "scope": {"read": ["/a/**", "/b/**"]}}
    later = {"tools": ["bash"], "scope": {"read": ["/{a,c}/**"]}}
    request = {
        "protocols": [{"name": "mcp", "min": "2"}],
        "options": {"auth": "mtls", "encoding": "json"},
        "require": first | {"limits": {"page": 5, "bytes": 5}, "model": "large"},
        "fallback": [
            {"require": later, "options": {"encoding": "json"}, "protocols": [{"name": "mcp"}]}
        ],
    }
    offer = {
        "protocols": [{"name": "mcp", "versions": "1"}],
        "options": {"auth": ["mtls", "none"], "encoding": "json"},
        "limits": {"page": 9, "bytes": 1},
        "tools": ["read", "bash"],
        "scope": {"read": "/**"},
    }
    assert [f.item for f in decide(request, offer).findings if f.code == "given_up"] == [
        *("protocol", "option:auth", "limit:bytes", "model:large"),
        *("tool:fly", "tool:read", "read:/b/**"),
    ]


def test_a_clash_too_costly_to_narrow_is_still_refused_and_claims_no_minimal_set():
    finding = only_unmet(decide(*pigeonhole(6)))
    assert (finding.code, finding.clash) == ("constraint", ())


def test_an_explained_finding_survives_its_json_and_can_be_hashed():
    decision = capneg.decide(*tangled_scenario(1))
    assert any(finding.changes and finding.clash for finding in decision.findings)
    assert msgspec.json.decode(msgspec.json.encode(decision), type=capneg.Decision) == decision
    assert len(set(decision.findings)) == len(decision.findings)
