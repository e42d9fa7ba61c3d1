"""Each shortcut against the general algorithm that it stands in for."""

import collections
import itertools
import random

from capneg_schemas.documents import NameSet, matches
from capneg_schemas.errors import InvalidInput
from capneg_schemas.scopes import Algebra, Budget, algebra, patterns, shortcuts
from tests.support.sweep import seeds

WORDS = ["a", "a", "a", "b", "ab", "A", "x", ".a", "a}", "a b"]
ODDITIES = ["*", "**", "a*", "*b", "**a", "?", ".*", "[ab]", "{a,b}", "{a/,}", ".", "", "e\u0301"]


def pattern(dice):
    segments = dice.choices(WORDS + ODDITIES * (dice.random() < 0.5), k=dice.randint(0, 3))
    return "".join(f"/{each}" for each in segments) + dice.choice(["", "/", "/**", "/**"]) or "/"


def question(dice):
    def some(*counts):
        return tuple(pattern(dice) for _ in range(dice.choice(counts)))

    inside = [some(0, 1, 1, 1, 1, 1, 1, 1, 2, 3) for _ in range(dice.choice([1, 1, 1, 2, 3]))]
    return inside, some(0, 1, 2), some(0, 0, 1, 2)


class NoShortcuts:
    covers_one_of = shortest_beyond = leaves_a_path = staticmethod(lambda _: False)


def answers(inside, outside, forbidden):
    """Return the path, whether there is one, and the steps that each took."""
    finder, teller = Algebra(Budget()), Algebra(Budget())
    path = finder.find_path(*inside, outside=outside, forbidden=forbidden)
    exists = teller.has_path(*inside, outside=outside, forbidden=forbidden)
    return path, exists, Budget().left - finder.budget.left, Budget().left - teller.budget.left


def searched(monkeypatch, questions):
    with monkeypatch.context() as patch:
        patch.setattr(algebra, "Avoided", lambda *_: NoShortcuts)
        patch.setattr(algebra, "are_apart", lambda _: False)
        return [answers(*each) for each in questions]


def test_a_shortcut_gives_the_answer_of_the_search_for_no_more_steps(monkeypatch):
    questions = [question(random.Random(seed)) for seed in range(seeds(500, full=20_000))]
    spared = collections.Counter()
    for each, (path, _, steps, _) in zip(questions, searched(monkeypatch, questions), strict=True):
        found, exists, *charged = answers(*each)
        assert (found, exists) == (path, path is not None), each
        assert max(charged) <= steps, each
        spared.update((call, exists) for call in (0, 1) if charged[call] < steps)
    assert len(spared) == 4
    assert min(spared.values()) > len(questions) / 20, spared


def test_past_the_bounds_of_the_shortcuts_the_answers_are_the_same(monkeypatch):
    deep = ["/a" * depth + end for depth in (32, 33) for end in ("", "/**")]
    questions = [
        asked
        for one, other in itertools.product(deep, [*deep[::2], "/a" * 33 + "/b/"])
        for asked in (([(one,)], (), (other,)), ([(one,), (other,)], (), ()))
    ]
    questions += [([("/" + "a" * n,)], (), ("/" + "a" * 256,)) for n in (255, 256)]
    names = tuple(f"/?/n{number}x" for number in range(130))
    questions += [([("/p/n129x",)], (), names), ([names[:33]], ("/?/n?x",), ())]
    expected = [found[:2] for found in searched(monkeypatch, questions)]
    assert [answers(*each)[:2] for each in questions] == expected


def test_the_steps_do_not_depend_on_what_is_kept():
    for seed in range(60):
        asked = question(random.Random(seed))
        shortcuts._member.cache_clear()
        assert answers(*asked) == answers(*asked)


def spellings(alphabet, longest):
    for length in range(longest + 1):
        yield from map("".join, itertools.product(alphabet, repeat=length))


def complaint(function, *arguments):
    try:
        function(*arguments)
    except (ValueError, InvalidInput) as error:
        return str(error)
    return None


def test_a_pattern_passes_its_check_exactly_if_it_parses():
    texts = [
        *spellings("/.a*[{", 4),
        *(f"/{{{each}}}" for each in spellings("/.a,{} ", 4)),
        *(f"/{chr(code)}" for code in range(200)),
    ]
    for text in texts:
        assert complaint(patterns.check_pattern, text) == complaint(patterns.parse, text)


def test_the_forbids_near_a_plain_pattern_are_those_near_another_spelling_of_it():
    for seed in range(500):
        dice = random.Random(seed)
        start = dice.choice(["", "/" + "p" * 60])
        granted, forbids = ([start + pattern(dice) for _ in range(2)] for _ in range(2))
        near = shortcuts.forbids_near(tuple(granted), tuple(forbids))
        # A doubled slash means the same, and leaves a pattern without a stem.
        doubled = (tuple(f"/{each}" for each in side) for side in (granted, forbids))
        assert near == tuple(each[1:] for each in shortcuts.forbids_near(*doubled))


def test_names_match_as_a_plain_recursion_says():
    def fits(wildcard, text):
        if wildcard[:1] == "*":
            return any(fits(wildcard[1:], text[skip:]) for skip in range(len(text) + 1))
        return wildcard[:1] == text[:1] and (not text or fits(wildcard[1:], text[1:]))

    for wildcard in spellings("ab*", 4):
        names = NameSet([wildcard])
        for text in spellings("ab", 4):
            assert matches(wildcard, text) == names.covers(text) == fits(wildcard, text)


def test_a_list_is_read_once_in_a_decision(monkeypatch):
    read, avoided = [], algebra.Avoided
    monkeypatch.setattr(algebra, "Avoided", lambda *lists: read.append(lists) or avoided(*lists))
    find = Algebra(Budget()).find_path
    assert [find((f"/{name}",), outside=("/a/",)) for name in "abc"] == [None, "/b", "/c"]
    assert len(read) == 1
