import pathlib
import sys
import unicodedata

import pytest

import capneg
from capneg_schemas.decision import PathSet
from capneg_schemas.scopes.paths import fold
from tests.support.documents import decide


def reading(*patterns, forbid=()):
    scope = {"read": list(patterns)}
    return decide({"want": {"scope": scope}, "forbid": list(forbid)}, {"scope": {"read": "/**"}})


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        ("/**", ["/", "/a/b", "/..", "/a\nb"], ["", "a", "~/a"]),
        ("/*", ["/a", "/.a", "/a/"], ["/", "/a/b"]),
        ("/p/**/*.py", ["/p/a.py", "/p/x/y/.py"], ["/p.py", "/p/a.py\n", "/pa.py"]),
        ("/p/a**z", ["/p/az", "/p/a/x/z"], ["/p/a"]),
        ("/p//./q", ["/p/q"], ["/p/q/r"]),
        ("/{a,b{c,d}}/x", ["/a/x", "/bd/x"], ["/b/x"]),
        ("/{{name}}", ["/{{name}}"], ["/name"]),
        ("/[[]id]/[{]", ["/[id]/{"], ["/i/{"]),
        ("/[]a-]", ["/]", "/a", "/-"], ["/b"]),
        ("/a[+-9]b", ["/a.b"], ["/a/b"]),
        ("/[^a]", ["/b"], ["/a"]),
        ("/cafe\u0301", ["/caf\u00e9", "/cafe\u0301"], ["/CAF\u00c9"]),
        ("/a\\b", ["/a\\b"], ["/ab"]),
    ],
)
def test_the_pattern_language(pattern, inside, outside):
    decision = reading(pattern)
    assert [path for path in inside + outside if decision.allows(read=path)] == inside


@pytest.mark.parametrize(
    ("forbid", "path"),
    [
        ("/P/Secrets", "/p/secrets/k"),
        ("/p/.ssh", "/p/.\u00dfh/id"),
        ("/p/.s?h", "/p/.\u017f\u017fH"),
        ("/p/stra\u00dfe", "/p/STRASSE"),
        ("/p/caf\u00e9", "/p/CAFE\u0301"),
        ("/p/[A-Z]ey", "/p/kEY"),
        ("/p/[a-z]ey", "/p/\u212aey"),
        ("/p/[!a]x", "/p/AX"),
        ("/p/.s?h", "/p/.\u00dfh"),
        ("/p/con?ig", "/p/con\ufb01g"),
        ("/p/\u0390", "/p/\u0399\u0308\u0301"),
        ("/p/\u0399\u0308\u0301", "/p/\u0390"),
        ("/p/?x", "/p/\u00dfX"),
        ("/p/[\u00df]", "/p/ss"),
        ("/p/.[\u00d0-\u00ff]h", "/p/.S\u017fh/id"),
        ("/p/.?h", "/p/.ssh"),
        ("/p/.[!a]h", "/p/.ssh"),
        ("/p/o?ce", "/p/oF\ufb01ce"),
        ("/p/s[\ufb06]", "/p/\u00dft"),
        ("/p/*[\u00df][\u00df]x", "/p/sssssx"),
        ("/p/\u00df\u0301", "/p/s\u015b"),
        ("/p/\u00df\u030c*", "/p/\u00df\u030c\u0307"),
        ("/p/\u1fb3\u0323", "/p/\u03b1\u0323\u03b9"),
    ],
)
def test_a_forbid_holds_in_any_letter_case(forbid, path):
    decision = reading("/p/**", forbid=[forbid])
    assert not decision.allows(read=path)
    assert decision.allows(read="/p/other")


def test_a_class_forbids_every_spelling_of_each_character_that_it_has():
    def spellings(char):
        cases = char, char.casefold(), unicodedata.normalize("NFD", char).casefold()
        return {unicodedata.normalize(form, each) for each in cases for form in ("NFC", "NFD")}

    characters = map(chr, range(0x80, sys.maxunicode + 1))
    changing = [c for c in characters if c.casefold() != c or unicodedata.normalize("NFC", c) != c]
    assert max(len(fold(char)) for char in changing) == 3
    for char in changing:
        for forbid in (f"/-[{char}]-", "/-[z\x80-\U0010ffff]-", "/-?-"):
            granted = PathSet((("/**",),), (forbid,))
            assert not [each for each in spellings(char) if f"/-{each}-" in granted], forbid


@pytest.mark.parametrize(
    ("forbid", "path"),
    [
        ("/p/[\u00df]", "/p/s"),
        ("/p/[\u00df]", "/p/sss"),
        ("/p/[\u00df]", "/p/s/s"),
        ("/p/[a-z]", "/p/ss"),
        ("/p/?", "/p/sa"),
        ("/p/[!sS]*", "/p/src"),
        ("/p/[!sS]*", "/p/static"),
        ("/p/cafe*", "/p/caf\u00e9"),
    ],
)
def test_folding_forbids_no_other_name(forbid, path):
    assert reading("/p/**", forbid=[forbid]).allows(read=path)


def test_a_negated_class_spares_a_letter_only_in_all_its_cases():
    assert not reading("/p/**", forbid=["/p/[!a]*"]).allows(read="/p/ab")
    assert reading("/p/**", forbid=["/p/[!aA]*"]).allows(read="/p/ab")


def test_a_grant_shows_only_the_forbids_that_could_touch_it():
    near = ["/**/.env", "/PUBLIC/a", "/publi?/d", "/publ\u0131c/b", "/{hr,public/c}"]
    decision = reading("/public/**", forbid=[*near, "/hr/plans", "/private/*"])
    assert list(decision.agreed.scope.read.except_) == near


def test_patterns_that_blow_up_other_methods_are_decided():
    forbid = [f"/**/*word{n}x*" for n in range(30)] + ["/**/*a" + "?" * 30]
    request = {"require": {"scope": {"read": ["/p/**", "/p/" + "*b" * 30]}}}
    decision = decide(request, {"scope": {"read": ["/p", "/p/*", "/p/*/*/**"], "forbid": forbid}})
    assert decision.outcome == "agreed"
    assert decision.allows(read="/p/" + "word1" * 20_000)
    assert not decision.allows(read="/p/" + "b" * 100_000 + "word29x/a")


def test_a_narrowed_wish_names_nothing_that_it_does_not_grant():
    offer = {"scope": {"read": ["/public/**", "/customers/acme/**"]}}
    allow = {"allow": {"scope": {"read": ["/public/**", "/elsewhere/**"]}}}
    agreed = decide({"want": {"scope": {"read": "/**"}}}, offer, allow).to_dict()["agreed"]
    assert agreed["scope"] == {
        "read": {"within": [["/public/**"]], "except": []},
        "write": {"within": [], "except": []},
    }


def test_allows_needs_something_to_check_and_all_of_it_to_hold():
    decision = reading("/p/**")
    assert decision.allows(read=pathlib.PurePosixPath("/p/a"))
    assert not decision.allows(read="/p/a", tool="bash")
    for arguments in ({}, {"tool": None}, {"read": b"/p/a"}, {"tool": ["bash"]}):
        with pytest.raises(capneg.InvalidInput):
            decision.allows(**arguments)


def test_a_long_name_is_granted_only_if_it_needs_no_normalising():
    scope = {"scope": {"read": "/p/**"}}
    allows = decide({"require": scope}, scope).allows
    assert allows(read="/p/" + "e\u0301" * 512)
    assert allows(read="/p/" + "\u00e9" * 5000)
    assert not allows(read="/p/" + "e\u0301" * 513)
