"""Agreements are compared by what they permit."""

import itertools
import random

import pytest
from msgspec.structs import replace

from capneg import engine
from capneg_schemas.decision import AgreedProtocol, AgreedScope, Agreement, PathSet

NOTHING = Agreement(None, {}, (), {}, (), (), 900, AgreedScope(PathSet(), PathSet()))


def reading(*within, but=()):
    lists = tuple(tuple(patterns.split()) for patterns in within)
    return replace(NOTHING, scope=AgreedScope(PathSet(lists, tuple(but)), PathSet()))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (reading("/p/{a,b}/**"), reading("/p/a/ /p/b/**")),
        (reading("/p/**", "/**/*.py"), reading("/p/**/*.py")),
        (reading("/p/**"), reading("/p/**", but=["/q"])),
        (reading("/p/**", but=["/p/Secret"]), reading("/p/**", but=["/p/secret/**"])),
        (reading("/p/**", but=["/p/[ab]"]), reading("/p/**", but=["/p/{A,b}"])),
        (reading("/p/**", but=["/p/é"]), reading("/p/**", but=["/p/É"])),
        (reading("/p/**", but=["/p/[!a]"]), reading("/p/**", but=["/p/?"])),
        (reading("/p/a", but=["/p"]), reading()),
    ],
)
def test_another_spelling_is_no_difference(one, other):
    assert not any(engine.difference(one, other))
    assert not any(engine.difference(other, one))


def test_paths_differ_exactly_where_a_guard_would_answer_otherwise():
    rng = random.Random(0)
    segments = ["a", "A", "b", "*", "**", "[ab]", "[!a]", "{a,b}"]
    names = ["a", "A", "b", "B", "x", "xx"]
    paths = ["/" + "/".join(p) for n in range(4) for p in itertools.product(names, repeat=n)]

    def pattern():
        return "/" + "/".join(rng.choices(segments, k=rng.randint(1, 2)))

    def draw():
        lists = [f"{pattern()} {pattern()}" for _ in range(rng.randint(1, 2))]
        return reading(*lists, but=[pattern() for _ in range(rng.randint(0, 1))])

    seen = set()
    for _ in range(30):
        before, after = draw(), draw()
        old, new = ({p for p in paths if p in each.scope.read} for each in (before, after))
        lost, gained, other = engine.difference(before, after)
        assert (bool(lost), bool(gained), other) == (bool(old - new), bool(new - old), ())
        seen.add((bool(lost), bool(gained)))
    assert len(seen) >= 3


def test_every_term_is_compared():
    before = replace(NOTHING, tools=("bash",), limits={"a": 1, "b": 5}, options={"auth": "mtls"})
    after = replace(
        NOTHING,
        protocol=AgreedProtocol("mcp", "1"),
        tools=("bash:git",),
        skills=("sql",),
        limits={"b": 4, "c": 9},
        ttl_seconds=60,
    )
    assert engine.difference(before, after) == (
        ("tool:bash", "limit:b 5 -> 4", "limit:c unlimited -> 9", "ttl_seconds 900 -> 60"),
        ("skill:sql", "limit:a 1 -> unlimited"),
        ("protocol none -> mcp 1", "option:auth mtls -> none"),
    )
