"""The scope algebra against brute force, in the full pattern language."""

import collections
import functools
import random

import pytest

import capneg
from tests.model import decision as model
from tests.model.generate_scopes import patterns, scope_scenario
from tests.model.paths import Universe, matcher
from tests.model.policy import Rules
from tests.model.witnesses import witnesses
from tests.support.sweep import needs_usual_seeds, seeds

pytestmark = pytest.mark.sampled

SEEDS = seeds(45, full=80, few=10)
UNNAMED_LETTER = "z"

# Plain letters, a dot (`.` and `..` are no segments), and one letter in both cases.
every_alphabet = pytest.mark.parametrize("letters", ["ab", "a.", "aA"])

Run = collections.namedtuple("Run", "seed inputs decision scope paths expected")


@functools.cache
def every_path(letters, length):
    return Universe.of_letters(letters + UNNAMED_LETTER, length)


def patterns_in(inputs):
    """Return the patterns that were asked for, offered or allowed, and those forbidden."""
    scope = model.scope_granted("read", *inputs[:2], Rules(*inputs))
    return [pattern for each in scope["within"] for pattern in each], scope["except"]


def run(seed, inputs, letters):
    decision = capneg.decide(*inputs)
    scope = decision.to_dict()["agreed"]["scope"]["read"]
    paths = witnesses(*patterns_in(inputs), letters + UNNAMED_LETTER)
    return Run(seed, inputs, decision, scope, paths, model.decide(*inputs, paths))


@functools.cache
def runs(letters):
    return [run(seed, scope_scenario(seed, patterns(letters)), letters) for seed in range(SEEDS)]


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        ("/", ["/", "/a/b"], []),
        ("/*", ["/a", "/.a"], ["/", "/a/b"]),
        ("/a/", ["/a", "/a/b/c"], ["/ab"]),
        ("/a/***/b", ["/a/b", "/a/x/y/b"], ["/ab", "/a/xb"]),
        ("/a**b", ["/ab", "/a/b", "/ax/yb"], ["/a"]),
        ("/a/**b", ["/a/b", "/a/x/yb"], ["/ab"]),
        ("/a?b", ["/axb"], ["/a/b", "/ab"]),
        ("/a[!x]b", ["/ayb"], ["/axb", "/a/b"]),
        ("/[a-c][[]", ["/b["], ["/d[", "/-["]),
        ("/{a/,b{c,}}", ["/a/x", "/b", "/bc"], ["/b/x"]),
    ],
)
def test_model_matches_as_documented(pattern, matched, unmatched):
    assert [path for path in matched + unmatched if matcher(pattern)(path)] == matched


@every_alphabet
@needs_usual_seeds
def test_scenarios_have_met_and_unmet_patterns_and_several_lists(letters):
    outcomes = collections.Counter(each.expected.outcome for each in runs(letters))
    assert min(outcomes["agreed"], outcomes["partial"]) > 0.15 * SEEDS, outcomes
    sizes = collections.Counter(len(each.scope["within"]) for each in runs(letters))
    assert all(sizes[size] >= 3 for size in range(4)), sizes


@every_alphabet
def test_witnesses_match_in_every_way_that_any_short_path_does(letters):
    for seed, inputs, _, _, paths, _ in runs(letters)[::10]:
        named, forbids = patterns_in(inputs)
        ways = []
        for universe in (paths, every_path(letters, 7)):
            subsets = [universe.matching([pattern]) for pattern in named]
            subsets.append(universe.matching(forbids, beneath=True))
            rows = [f"{subset:0{len(universe.paths)}b}" for subset in subsets]
            ways.append(set(zip(*rows, strict=True)))
        assert ways[0] >= ways[1], seed


@every_alphabet
def test_a_wish_is_met_exactly_when_brute_force_says_so(letters):
    for seed, _, decision, _, _, expected in runs(letters):
        assert decision.outcome == expected.outcome, seed
        warned = {f["item"] for f in decision.to_dict()["findings"] if f["severity"] != "ok"}
        assert warned == {":".join(item) for item in expected.unmet_wishes}, seed


@every_alphabet
def test_a_requirement_is_met_exactly_when_brute_force_says_so(letters):
    for seed, (request, descriptor, policy), _, _, _, expected in runs(letters):
        for pattern in request["want"]["scope"]["read"]:
            strict = request | {"want": {}, "require": {"scope": {"read": [pattern]}}}
            outcome = "rejected" if ("read", pattern) in expected.unmet_wishes else "agreed"
            assert capneg.decide(strict, descriptor, policy).outcome == outcome, (seed, pattern)


@every_alphabet
def test_the_scope_agreed_is_exactly_the_intersection(letters):
    for seed, _, _, scope, paths, expected in runs(letters):
        difference = paths.granted(scope) ^ paths.granted(expected.agreed["scope"]["read"])
        assert paths.example(difference) is None, seed


@every_alphabet
def test_engine_allows_the_paths_that_the_model_does(letters):
    short = every_path(letters, 4).paths
    for seed, _, decision, _, paths, expected in runs(letters):
        for path in short + random.Random(seed).choices(paths.paths, k=30):
            assert decision.allows(read=path) == expected.allows(read=path), (seed, path)


@every_alphabet
def test_no_list_in_within_is_redundant(letters):
    for seed, _, _, scope, paths, _ in runs(letters):
        within = scope["within"]
        for index in range(len(within)):
            without = scope | {"within": within[:index] + within[index + 1 :]}
            assert paths.granted(without) != paths.granted(scope), (seed, scope)
