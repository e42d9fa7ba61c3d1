"""A path's check gives what the plain automata and the brute-force model give."""

import functools
import gc
import itertools
import random
import tracemalloc
import unicodedata
from unittest import mock

import pytest

from capneg_schemas.decision import PathSet
from capneg_schemas.scopes import escape, parse, paths
from capneg_schemas.scopes.automaton import Automaton
from tests.model.generate_scopes import patterns
from tests.model.paths import scope_allows
from tests.support.sweep import seeds

TREES = ["/**", "/a/**", "/ab/**", "/a/b/**", "/A/**", "/a.b/**", "/.a/**", "/a/*/**", "/**/.a"]
ODD = ["/a/./**", "/a//**", "/a/***", "/e\u0301/**", "/\u00df/**", "/a\n/**", "/a/**\n", "/**/ss"]
SEGMENTS = ["a", "a", "b", "ab", "ba", "A", "aB", "a.b", ".a", "...", ".", "..", "", "\0"]
FOREIGN = ["\u00e9", "e\u0301", "E\u0301", "\u00df", "SS", "\u017fs", "a\n", "\ud800"]


def cases(seed, trees, segments):
    rng = random.Random(seed)

    def some(least):
        pool = rng.choice([trees, trees, patterns("ab")]) + rng.sample(patterns("ab"), 3)
        return tuple(rng.sample(pool, rng.randint(least, 3)))

    for _ in range(seeds(120, full=1000)):
        granted = PathSet(tuple(some(1) for _ in range(rng.randint(1, 2))), some(0)[:2])
        texts = ["/" + "/".join(rng.choices(segments, k=rng.randint(0, 4))) for _ in range(30)]
        yield from ((granted, text) for text in texts)


@functools.cache
def automaton_of(listed):
    return Automaton(chain for pattern in listed for chain in parse(pattern))


def plainly(granted, text):
    """One step of the automata for each character."""
    if "\0" in text:
        return False
    # With this ending, it takes no short cut.
    path = paths.normalise(text + "/.")

    trees = paths._MATCHERS[paths._CaselessTrees, granted.except_]
    recased = [unicodedata.normalize("NFC", each) for each in (path.casefold(), path.upper())]
    for each in {path, *recased}:
        states, _ = functools.reduce(trees._step, each, (trees._automaton.start, ()))
        if states & trees._automaton.accepting:
            return False
    automata = map(automaton_of, granted.within)
    return all(functools.reduce(a.step, path, a.start) & a.accepting for a in automata)


def as_modelled(granted, text):
    return scope_allows({"within": granted.within, "except": granted.except_}, text)


@pytest.mark.parametrize(
    ("judge", "trees", "segments"),
    [(as_modelled, TREES, SEGMENTS), (plainly, TREES + ODD, SEGMENTS + FOREIGN)],
)
def test_a_path_is_granted_just_when_it_should_be(judge, trees, segments):
    verdicts = []
    for granted, text in cases(0, trees, segments):
        verdicts.append(text in granted)
        assert verdicts[-1] == judge(granted, text), (granted, text)
    assert 300 < sum(verdicts) < len(verdicts) - 300


def test_a_pattern_with_endless_sets_of_states_takes_one_step_a_character():
    text = "/" + "".join(random.Random(0).choices("ab", k=3000)) + "a" * 31
    with mock.patch.object(Automaton, "step", autospec=True, side_effect=Automaton.step) as step:
        assert paths.is_matched(("/**a" + "?" * 30,), text)
    assert step.call_count <= len(text)


def test_verdicts_stay_right_while_remembered_moves_are_forgotten():
    rng, pattern = random.Random(0), "/**a" + "?" * 12
    with mock.patch.object(
        paths._LazyDfa, "_forget", autospec=True, side_effect=paths._LazyDfa._forget
    ) as forget:
        for _ in range(200):
            text = "/" + "".join(rng.choices("ab", k=40))
            assert paths.is_matched((pattern,), text) == (text[-13] == "a")
            assert paths.is_forbidden((pattern,), text.upper()) == (text[-13] == "a")
    assert forget.call_count > 10


@pytest.mark.parametrize("kind", [paths._Exact, paths._CaselessTrees])
@pytest.mark.parametrize("ending", ["a" * 900, "?" * 900, "[a-c]"])
def test_a_matcher_never_takes_more_memory_than_the_cache_counts(kind, ending):
    patterns = tuple(f"/**/w{number}{ending}" for number in range(3))
    text = "/w0" + "a" * 900 + "".join(map(chr, range(0x4E00, 0x4F2C)))
    kind(patterns).matches(text)  # Builds the Unicode tables, which all matchers share.
    tracemalloc.start()
    try:
        matcher = kind(patterns)
        matcher.matches(text)
        gc.collect()
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert taken <= matcher.weight


def test_many_small_matchers_are_kept():
    paths._MATCHERS.clear()
    for number in range(20_000):
        paths.is_matched((f"/work/job-{number}/**", "/work/a/**", "/work/b/**"), "/a")
    assert len(paths._MATCHERS) == 20_000
    paths._MATCHERS.clear()


@pytest.mark.sampled
def test_an_escaped_path_matches_itself_and_takes_further_segments():
    for letters in itertools.product("a*?[]{,} ", repeat=seeds(4, full=4, few=3)):
        path = "/" + "".join(letters)
        assert paths.is_matched((escape(path),), path)
        assert paths.is_matched((escape(path) + "/x,y}/{b,c}",), path + "/x,y}/b")
        assert not paths.is_matched((escape(path),), "/bbbb")
    assert escape("/[id]/{name}*") == "/[[]id]/[{]name}[*]"
