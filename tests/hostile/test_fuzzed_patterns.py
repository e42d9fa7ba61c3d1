"""Any text is a pattern with one meaning, or is refused by name."""

import fnmatch
import random
import re

import pytest

import capneg
from tests.support.documents import decide
from tests.support.sweep import seeds

PIECES = [
    *"aab/***?[]{},!^-.\\ A",
    *("**", "/**", "/", "..", "[a-b]", "[!a]", "{a,b}", "{,", "é", "e\u0301", "ß", "\0", "[:a:]"),
]
CHARACTERS = "aaabbA-,!^.\\é[]{}*?"


def text(chance, pieces, most):
    return "".join(chance.choices(pieces, k=chance.randint(1, most)))


def reading(pattern, forbid=()):
    """Whether a path is granted to one who asks for the pattern."""
    request = {"want": {"scope": {"read": [pattern]}}, "forbid": list(forbid)}
    decision = decide(request, {"scope": {"read": "/**"}})
    return lambda path: decision.allows(read=path)


def likely_paths(pattern, chance):
    def filled(found):
        inner = found[0][1:-1]
        choices = inner.split(",") if found[0][0] == "{" else ["", "a", "b", "a/b", inner[:1]]
        return chance.choice(choices)

    near = [re.sub(r"\*+|\?|\[.+?]|\{[^{}]*}", filled, pattern) for _ in range(6)]
    return [*near, *("/" + text(chance, "ab/", 4) for _ in range(4))]


@pytest.mark.sampled
def test_a_pattern_is_refused_by_name_or_means_the_same_in_every_place():
    count, refused, granted = seeds(300, full=30_000, few=100), 0, 0
    for seed in range(count):
        chance = random.Random(seed)
        pattern = "/" + text(chance, PIECES, 7)
        try:
            asked = reading(pattern)
        except capneg.InvalidInput as error:
            place = error.source, error.field
            assert place == ("request", "want.scope.read[0]"), pattern
            refused += 1
            continue
        offered = decide({"want": {"scope": {"read": "/**"}}}, {"scope": {"read": [pattern]}})
        respelled, forbidden = reading("/./" + pattern), reading("/**", forbid=[pattern])
        for path in likely_paths(pattern, chance):
            assert asked(path) == offered.allows(read=path) == respelled(path), (pattern, path)
            assert asked(path) == asked(f"/x/..//{path}/."), (pattern, path)
            if asked(path):
                granted += 1
                # A class stands for one character, so it misses the "SS" of a "ß".
                upper = "".join(each if each == "ß" else each.upper() for each in path)
                assert not any(map(forbidden, (path, path + "/x", upper))), (pattern, path)
    assert count / 10 < refused < count * 0.8 < granted


@pytest.mark.sampled
def test_a_name_with_its_signs_in_brackets_matches_itself_alone():
    for seed in range(seeds(300, full=10_000, few=100)):
        chance = random.Random(seed)
        name = "x" + text(chance, CHARACTERS.replace(",", ""), 6)
        allows = reading("/" + re.sub(r"[*?\[{]", r"[\g<0>]", name))
        at = chance.randrange(len(name))
        others = {name[:at] + each + name[at + 1 :] for each in ["", *CHARACTERS]} - {name}
        assert allows(f"/{name}"), name
        assert not any(allows(f"/{other}") for other in others), name


@pytest.mark.sampled
def test_one_segment_matches_as_in_fnmatch():
    pieces = [*"ab-!]*?", "[ab]", "[!a]", "[a-]", "[]a]", "[!]]", "[-b]", "[a-b]", "[[]", "[!!]"]
    for seed in range(seeds(300, full=10_000, few=100)):
        chance = random.Random(seed)
        pattern = text(chance, pieces, 3)
        allows = reading(f"/{pattern}")
        for name in (text(chance, "aab-!][", 3) for _ in range(30)):
            assert allows(f"/{name}") == fnmatch.fnmatchcase(name, pattern), (pattern, name)


def test_a_path_that_would_make_a_regex_backtrack_is_checked():
    allows = reading("/**" + "a**" * 30 + "b", forbid=["/" + "*a" * 30 + "c"])
    assert [allows("/" + "a" * 200 + end) for end in "abc"] == [False, True, False]
