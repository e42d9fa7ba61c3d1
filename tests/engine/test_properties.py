"""The engine against a brute-force model, on seeded negotiations."""

import collections
import functools
import random

import pytest

import capneg
from tests.model import choice
from tests.model import decision as model
from tests.model.generate import NAMES, PATHS, SEGMENTS, scenario
from tests.model.generate_constraints import hidden_conflict_scenario, tangled_scenario
from tests.model.generate_names import FEATURES, TOOLS, named_scenario
from tests.model.names import covers, seconds
from tests.model.paths import Universe
from tests.model.policy import Rules
from tests.support.cases import every_case
from tests.support.sweep import needs_usual_seeds, seeds

pytestmark = pytest.mark.sampled

SEEDS = {
    "general": seeds(260, full=600, few=60),
    "tangled": seeds(50, full=100, few=8),
    "hidden": seeds(40, full=150, few=8),
}
# Few scenarios are won by their last fallback, and the first seeds have too few of them.
RARE_SEEDS = {"general": [525]}
GENERATORS = {"general": scenario, "tangled": tangled_scenario, "hidden": hidden_conflict_scenario}
every_generator = pytest.mark.parametrize("generator", GENERATORS)

SHALLOW_PATHS = Universe.of_segments(SEGMENTS, depth=3).paths
WORKED_PATHS = Universe.of_segments(["p", "q", "project", "src", "home", "a", "b", "a.py"], depth=4)

Run = collections.namedtuple("Run", "seed inputs decision result expected")


def run(seed, inputs):
    decision = capneg.decide(*inputs)
    return Run(seed, inputs, decision, decision.to_dict(), model.decide(*inputs, PATHS))


@functools.cache
def runs(generator):
    drawn = sorted({*range(SEEDS[generator]), *RARE_SEEDS.get(generator, [])})
    return [run(seed, GENERATORS[generator](seed)) for seed in drawn]


def granted_runs(generator):
    return [each for each in runs(generator) if each.result["agreed"]]


@every_case
def test_model_gives_the_worked_decision(case):
    expect = case["expect"]
    decision = model.decide(case["request"], case["provider"], case["policy"], WORKED_PATHS)
    assert (decision.outcome, decision.tier) == (expect["outcome"], expect.get("tier"))
    for key, value in expect.get("agreed", {}).items():
        assert decision.agreed[key] == value
    assert all(decision.allows(**call) for call in expect.get("allows", []))
    assert not any(decision.allows(**call) for call in expect.get("denies", []))


@needs_usual_seeds
def test_scenarios_have_every_outcome_in_number():
    expected = [each.expected for each in runs("general")]
    outcomes = collections.Counter(each.outcome for each in expected)
    for outcome in ("agreed", "partial", "rejected"):
        assert outcomes[outcome] > 0.2 * len(expected), outcomes
    tiers = collections.Counter(each.tier for each in expected)
    assert all(tiers[number] >= 3 for number in range(4)), tiers


@needs_usual_seeds
def test_scenarios_agree_on_every_kind_of_thing():
    agreements = [each.expected.agreed for each in runs("general") if each.expected.agreed]
    for key in ("protocol", "options", "features", "limits", "tools", "skills"):
        assert sum(bool(agreed[key]) for agreed in agreements) > 0.3 * len(agreements), key
    for access in model.ACCESSES:
        scopes = [PATHS.granted(agreed["scope"][access]) for agreed in agreements]
        assert sum(map(bool, scopes)) > 0.2 * len(agreements), access


def greedy_choice_gets_stuck(request, descriptor, policy):
    """Take each variable's best value that breaks no constraint yet, and never go back."""
    rules = Rules(request, descriptor, policy)
    constraints = choice.all_constraints(request, descriptor, rules)
    assignment = {}

    def is_settled(constraint):
        terms = constraint.get("needs") or constraint["conflict"]
        names = [term.split("=")[0] for term in [*terms, constraint.get("if", terms[0])]]
        return all(n.startswith("protocol:") or tuple(n.split(":")) in assignment for n in names)

    for variable, values in choice.domains(request, descriptor, rules).items():
        for value in values:
            assignment[variable] = value
            if all(choice.constraint_holds(c, assignment) for c in constraints if is_settled(c)):
                break
        else:
            return True
    return False


@needs_usual_seeds
def test_tangled_scenarios_need_backtracking_and_some_have_no_solution():
    solved = [each for each in runs("tangled") if each.expected.agreed]
    assert 0.5 < len(solved) / SEEDS["tangled"] < 0.9
    assert sum(greedy_choice_gets_stuck(*each.inputs) for each in solved) > 0.4 * len(solved)


@every_generator
def test_engine_decides_as_the_model_does(generator):
    for seed, _, _, result, expected in runs(generator):
        assert (result["outcome"], result["tier"]) == (expected.outcome, expected.tier), seed
        if expected.agreed is None:
            assert result["agreed"] is None, seed
            continue
        for key in expected.agreed.keys() - {"scope"}:
            assert result["agreed"][key] == expected.agreed[key], (seed, key)
        for access, scope in expected.agreed["scope"].items():
            difference = PATHS.granted(result["agreed"]["scope"][access]) ^ PATHS.granted(scope)
            assert PATHS.example(difference) is None, (seed, access)


def test_names_with_a_colon_are_granted_and_held_as_the_model_says():
    calls = [{"tool": name} for name in [*TOOLS, "fs:x"]] + [{"feature": f} for f in FEATURES]
    for seed in range(seeds(150, full=3000, few=30)):
        inputs = named_scenario(seed)
        decision, expected = capneg.decide(*inputs), model.decide(*inputs, WORKED_PATHS)
        assert decision.outcome == expected.outcome, seed
        for call in calls:
            assert decision.allows(**call) == expected.allows(**call), (seed, call)


def test_engine_allows_the_names_that_the_model_does():
    calls = [
        {kind: name}
        for kind, plural in model.NAMED_KINDS.items()
        for name in [*NAMES[plural], "bash:other", "build:other", "other"]
    ]
    for seed, _, decision, _, expected in runs("general"):
        for call in calls:
            assert decision.allows(**call) == expected.allows(**call), (seed, call)


def test_engine_allows_the_paths_that_the_model_does():
    for seed, _, decision, _, expected in runs("general"):
        for access in model.ACCESSES:
            # With nothing granted, a few paths say as much as all of them.
            granted = expected.agreed and PATHS.granted(expected.agreed["scope"][access])
            deep = random.Random(seed).sample(PATHS.paths, 5)
            for path in deep + (SHALLOW_PATHS if granted and seed % 6 == 0 else ["/", "/p"]):
                call = {access: path}
                assert decision.allows(**call) == expected.allows(**call), (seed, call)


def winning_tier(each):
    request, descriptor, _ = each.inputs
    return model.tiers(request)[each.result["tier"]], descriptor, Rules(*each.inputs)


def test_every_name_granted_was_asked_for_offered_and_allowed():
    for each in granted_runs("general"):
        tier, descriptor, rules = winning_tier(each)
        for kind, plural in model.NAMED_KINDS.items():
            for name in each.result["agreed"][plural]:
                for patterns in (model.asked(tier, kind), descriptor.get(plural, [])):
                    assert any(covers(plural, p, name) for p in patterns), (each.seed, name)
                assert rules.permits(plural, name), (each.seed, name)


def test_every_path_granted_was_asked_for_offered_allowed_and_not_forbidden():
    for each in granted_runs("general"):
        tier, descriptor, rules = winning_tier(each)
        offer = descriptor.get("scope", {})
        for access in model.ACCESSES:
            granted = PATHS.granted(each.result["agreed"]["scope"][access])
            allowed = rules.pooled("allow", "scope", access)
            for patterns in (model.asked(tier, access), offer.get(access, []), allowed):
                assert PATHS.example(granted & ~PATHS.matching(patterns)) is None, each.seed
            forbids = tier.get("forbid", []) + offer.get("forbid", []) + rules.denied_paths(access)
            assert PATHS.example(granted & PATHS.matching(forbids, beneath=True)) is None, each.seed


def test_no_term_agreed_is_one_that_a_party_refuses():
    for each in granted_runs("general"):
        tier, descriptor, rules = winning_tier(each)
        agreed = each.result["agreed"]
        for side in (tier, descriptor):
            for key in {*agreed["options"], *side.get("options", {})}:
                value = agreed["options"].get(key, "none")
                assert value in side.get("options", {}).get(key, ["none"]), each.seed
                assert rules.permits_value(key, value), each.seed
            if protocol := agreed["protocol"]:
                entries = [
                    entry for entry in side["protocols"] if entry["name"] == protocol["name"]
                ]
                entries += [{"min": v} for v in rules.stated("min_versions", protocol["name"])]
                assert all(choice.accepts(e, protocol["version"]) for e in entries), each.seed
        for party in (tier, descriptor, *rules.matching):
            for key, limit in party.get("limits", {}).items():
                assert agreed["limits"][key] <= limit, each.seed
            if lifetime := party.get("ttl") or party.get("max_ttl"):
                assert agreed["ttl_seconds"] <= seconds(lifetime), each.seed


@pytest.mark.parametrize(
    "solvable_scenario",
    [functools.partial(tangled_scenario, solvable=True), hidden_conflict_scenario],
    ids=["tangled", "hidden"],
)
def test_an_agreement_that_is_known_to_exist_is_found(solvable_scenario):
    for seed in range(SEEDS["tangled"]):
        inputs = solvable_scenario(seed)
        agreed = capneg.decide(*inputs).to_dict()["agreed"]
        assert agreed, seed
        assignment = {
            choice.PROTOCOL: (agreed["protocol"]["name"], agreed["protocol"]["version"]),
            **{("option", key): value for key, value in agreed["options"].items()},
            **{("feature", name): True for name in agreed["features"]},
        }
        for constraint in choice.all_constraints(*inputs[:2], Rules(*inputs)):
            assert choice.constraint_holds(constraint, assignment), (seed, constraint)


def with_keys_shuffled(value, rng):
    if isinstance(value, dict):
        keys = rng.sample(list(value), len(value))
        return {key: with_keys_shuffled(value[key], rng) for key in keys}
    if isinstance(value, list | tuple):
        return [with_keys_shuffled(item, rng) for item in value]
    return value


@every_generator
def test_order_of_keys_changes_nothing(generator):
    for each in runs(generator):
        inputs = with_keys_shuffled(each.inputs, random.Random(each.seed))
        assert capneg.decide(*inputs).to_dict() == each.result, each.seed


@every_generator
def test_findings_cover_every_item_of_the_winning_tier(generator):
    for each in granted_runs(generator):
        tier, _, _ = winning_tier(each)
        findings = each.result["findings"]
        asked = {":".join(item) for item in model.items(tier)}
        assert asked <= {finding.get("item") for finding in findings}, each.seed
        unmet = {":".join(item) for item in each.expected.unmet_wishes}
        assert unmet <= {f.get("item") for f in findings if f["severity"] != "ok"}, each.seed


@every_generator
def test_every_rejection_has_an_error(generator):
    for each in runs(generator):
        if each.result["outcome"] == "rejected":
            assert any(f["severity"] == "error" for f in each.result["findings"]), each.seed
