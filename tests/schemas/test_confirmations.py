"""Two calls have one digest only if they are the same, and all of a call can be seen."""

import json
from decimal import Decimal
from functools import reduce

import pytest

import capneg
from capneg_schemas.confirmations import (
    call_digest,
    canonical_arguments,
    read_arguments,
    show_arguments,
    visible,
)

SAME = [
    [5, 5.0, Decimal("5.00")],
    [0, -0.0],
    [0.1, Decimal("0.10")],
    [2**53, float(2**53)],
    [2**53 + 1, Decimal(2**53 + 1)],
    [10**22, 1e22],
    [1e23],
    [int(1e23)],
    [10**400],
    [1],
    [True],
    ["5"],
    [None],
    [[5], (5.0,)],
    [{"a": 1, "b": {"c": 2, "d": 3}}, {"b": {"d": 3, "c": 2.0}, "a": 1}],
    ["\u00e9"],
    ["e\u0301"],
    ["\u202e"],
    ["\\u202e"],
]


def test_only_spelling_makes_no_difference():
    texts = [{canonical_arguments({"x": each}) for each in group} for group in SAME]
    assert [len(each) for each in texts] == [1] * len(SAME)
    assert len(set.union(*texts)) == len(SAME)
    for (text,) in texts:
        assert read_arguments(text) == read_arguments(show_arguments(text)) == text
    assert canonical_arguments(None) == canonical_arguments({})
    assert call_digest(["a"], "b", "c", "{}", "{}") != call_digest(["a"], "bc", "", "{}", "{}")


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (float("nan"), "not finite"),
        (Decimal("sNaN"), "not finite"),
        (Decimal("1e999999999"), "not finite"),
        (Decimal("0.10000000000000000001"), "more digits"),
        (10**5000, "too many digits"),
        (b"x", "type bytes"),
        ({1: "a", "1": "b"}, "key that is not text"),
        ("\ud83d\ude00", "not Unicode"),
        ("é" * 40_000, "64 KiB"),
        (reduce(lambda inner, _: [inner], range(40), 0), "nested"),
        (reduce(lambda inner, _: [inner] * 9, range(20), 0), "64 KiB"),
    ],
    ids=lambda each: each if isinstance(each, str) and each.isascii() else "",
)
def test_what_cannot_be_shown_is_denied(value, why):
    with pytest.raises(capneg.Denied, match=why) as denied:
        canonical_arguments({"x": value})
    assert denied.value.code == "bad_arguments"


def test_nothing_is_hidden_and_any_script_can_be_read():
    for char in "\x00\x1b\x7f\x85\xa0\xad\u200b\u2028\u202e\u2066\u2800\u3164\ufe0f\U000e0041":
        assert visible(char) == json.dumps(char)[1:-1] != char
    assert visible("a" + "\u0301" * 5).endswith("\u0301\\u0301\\u0301")
    padded = canonical_arguments({"x": "a" + " " * 5000 + "b"})
    assert " " * 33 not in show_arguments(padded)
    assert read_arguments(show_arguments(padded)) == padded
    assert visible("größe 日本語 हिन्दी") == "größe 日本語 हिन्दी"
