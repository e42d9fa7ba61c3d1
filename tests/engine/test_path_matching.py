"""The short cuts of a path's check give what the plain automata and the brute-force model give."""

import functools
import random
import unicodedata
from unittest import mock

import pytest

from capneg_schemas.decision import PathSet
from capneg_schemas.scopes import paths, trail
from capneg_schemas.scopes.automaton import Automaton
from capneg_schemas.scopes.patterns import parse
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

    for _ in range(seeds(60, full=1000)):
        granted = PathSet(tuple(some(1) for _ in range(rng.randint(1, 2))), some(0)[:2])
        texts = ["/" + "/".join(rng.choices(segments, k=rng.randint(0, 4))) for _ in range(30)]
        # The second time, each move is a remembered one.
        yield from ((granted, text) for text in texts * 2)


@functools.cache
def automaton_of(listed):
    return Automaton(chain for pattern in listed for chain in parse(pattern))


def plainly(granted, text):
    """One step of the automata for each character, with nothing remembered."""
    if "\0" in text:
        return False
    # With this ending, it takes no short cut.
    path = paths.normalise(text + "/.")

    trees = paths._CASELESS[granted.except_]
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
    ("judge", "trees", "segments", "room"),
    [
        (as_modelled, TREES, SEGMENTS, trail._ROOM),
        (plainly, TREES + ODD, SEGMENTS + FOREIGN, trail._ROOM),
        (plainly, TREES + ODD, SEGMENTS + FOREIGN, 30),
    ],
)
def test_a_path_is_granted_just_when_it_should_be(judge, trees, segments, room):
    paths._EXACT.clear()
    paths._CASELESS.clear()
    verdicts = []
    with mock.patch.object(trail, "_ROOM", room):
        for granted, text in cases(room, trees, segments):
            verdicts.append(text in granted)
            assert verdicts[-1] == judge(granted, text), (granted, text)
    assert 300 < sum(verdicts) < len(verdicts) - 300


def test_a_pattern_with_endless_sets_of_states_takes_one_step_a_character_and_bounded_room():
    automaton = automaton_of(("/**a" + "?" * 30,))
    step = mock.Mock(side_effect=automaton.step)
    trails = trail.Trails(automaton.start, step, automaton.size, mock.Mock())
    text = "/" + "".join(random.Random(0).choices("ab", k=3000))
    assert trails.end_of(text) == functools.reduce(automaton.step, text, automaton.start)
    assert step.call_count <= len(text)
    assert len(trails._places) <= trail._ROOM // trail._MOVES_IN_A_PLACE


@pytest.mark.parametrize("kind", [paths._Exact, paths._CaselessTrees])
def test_what_matchers_remember_comes_out_of_one_room(kind):
    matchers, rng, kept = paths._Matchers(kind, 1 << 20), random.Random(0), []
    for number in range(8):
        matcher = matchers[f"/w{number}/**a" + "?" * 10,]
        for _ in range(12):
            assert matcher.matches(f"/w{number}/{''.join(rng.choices('ab', k=60))}{'a' * 11}")
        kept.append(len(matchers))
    assert 1 < max(kept) < 6


def test_many_small_matchers_are_kept():
    matchers = paths._Matchers(paths._Exact)
    for number in range(20_000):
        matchers[f"/work/job-{number}/**", "/work/a/**", "/work/b/**"]
    assert len(matchers) == 20_000
