"""The short cuts give exactly what the long ways give, errors included."""

import itertools
import random
from unittest import mock

import pytest

import capneg.manifest as ours
from capneg.manifest import _grammar, _usual, _values
from capneg.manifest._literal import LiteralOffer
from capneg.manifest._offer import Offer

KEY = "key"
EVERY_CHARACTER = "".join(map(chr, range(0x3000))) + "\uffff\U0001f600"


class Text(str):
    pass


TEXTS = ["", "a", "a\n", "a\nb", "\n", "é", "a b", "a:b:c", "a:", "\ud800", Text("t"), "/{a,b}"]
TEXTS += ["/{a, b}", "!/a", "/[", "1.0.0", "a" * 1025, "a" * 65_537, EVERY_CHARACTER]
OTHERS = [None, True, False, 0, 1, -1, 1.0, 1e16, 2**63, 10**30, b"a", {"a"}, ("a",), [], {}]
VALUES = [*TEXTS, *OTHERS, *([value] for value in TEXTS + OTHERS), ["a"] * 10_001]
GIVEN = {"agent_id": "a", "tools": ["x", "y:z"], "issued_at": 5, "secret_key": KEY}


def outcome(attempt):
    try:
        return repr(attempt())
    except (ours.ManifestError, ours.NegotiationError) as error:
        return type(error), error.code, str(error)


def never(*_):
    return False


def assert_same_both_ways(attempt):
    short = outcome(attempt)
    with (
        mock.patch.object(_usual, "is_usual", never),
        mock.patch.object(_grammar, "all_match", never),
        mock.patch.object(_values, "are_short", never),
    ):
        assert short == outcome(attempt)


def settings(name):
    if name != "scope":
        return VALUES
    whole = {"read": [], "write": [], "forbid": []}
    return [*OTHERS, *(whole | {key: v} for key in ("forbid", "other") for v in VALUES)]


MEMBERS = [*ours.create_manifest(**GIVEN).to_dict()]


@pytest.mark.parametrize("name", sorted(set(MEMBERS) - {"expires_at", "signature"}))
def test_creating(name):
    for value in settings(name):
        assert_same_both_ways(lambda: ours.create_manifest(**GIVEN | {name: value}))  # noqa: B023


@pytest.mark.parametrize("name", MEMBERS)
def test_a_manifest_that_was_changed(name):
    for value, is_signed in itertools.product(settings(name), (False, True)):
        changed = ours.create_manifest(**GIVEN | {"secret_key": KEY * is_signed})
        setattr(changed, name, value)
        for attempt in (
            lambda m=changed: ours.verify_manifest(m, KEY, check_ttl=False),
            lambda m=changed: ours.tokenize_manifest(m, KEY),
            lambda m=changed: ours.diff_report(m, ["x"]),
        ):
            assert_same_both_ways(attempt)


def test_a_new_manifest_shares_no_list_with_its_maker():
    lists = tools, skills, read = ["x"], ["s"], ["/a"]
    made = ours.create_manifest("a", tools, skills=skills, scope={"read": read}, secret_key=KEY)
    assert _usual.is_usual(vars(made), ours.MANIFEST_VERSION)
    for each in lists:
        each.append("more")
    assert ours.verify_manifest(made, KEY) == (True, "valid")


@pytest.mark.parametrize("anywhere", [False, True])
def test_the_texts_of_patterns_settle_only_what_a_search_confirms(anywhere):
    rng, settled = random.Random(1), set()
    names = ["a", "a", "a", "ab", "A", ".a"]
    ends = ["", "/**"]
    wild = ["/*", "/*.py", "/**/a", "*", "?", "/.*", "/..", "/*/..", "/", "/[ab]", "/{a,b}", "/**a"]

    def patterns(most, endings):
        roots = (rng.choices(names, k=rng.randint(1, 3)) for _ in range(rng.randint(0, most)))
        return ["/" + "/".join(root) + rng.choice(endings) for root in roots]

    for _ in range(300):
        scope = {"read": patterns(6, ends), "write": [], "forbid": patterns(2, ends)}
        if anywhere:
            scope["forbid"] += [f"/**/{n}" for n in rng.sample(["ab", ".a", "a.py", "b"], 2)]
        assert LiteralOffer.suits(scope)
        asked = patterns(2, ends * 6 + wild)
        quick, slow = LiteralOffer(scope), Offer(scope)
        gaps, withheld = quick.shortfall("read", asked)
        if "_offer" not in vars(quick):
            settled |= {gap.code for gap in gaps} or {"withheld" if withheld else "met"}
        right_gaps, right_withheld = slow.shortfall("read", asked)
        assert gaps == right_gaps, (scope, asked)
        # Of two examples that are as short, either will do.
        assert len(withheld or "") == len(right_withheld or ""), (scope, asked)
        assert withheld == right_withheld or not anywhere, (scope, asked)
        assert list(quick.unforbidden(asked)) == list(slow.unforbidden(asked)), (scope, asked)
    assert settled == {"met", "withheld", "forbidden", "not_offered"}


@pytest.mark.parametrize("entry", ["/a/*", "!/a", "/a/", "/a/../b", "/a/.", "a", "/a\n", "/**"])
def test_any_other_entry_of_a_manifest_needs_the_search(entry):
    for mode in ("read", "write", "forbid"):
        assert not LiteralOffer.suits({"read": [], "write": [], "forbid": [], mode: ["/b", entry]})
