"""A manifest's patterns never grant more, or forbid less, than their signer could have meant."""

import itertools
import random

import agent_capability_negotiation as theirs
import pytest

import capneg
import capneg.manifest as ours
from capneg.manifest import describe_manifest, is_manifest
from capneg_schemas.scopes import parse
from tests.manifest.support import KEY, NOW, made, resigned

NAMES = ["a", "b", "!", "ab"]
PATHS = ["/" + "/".join(parts) for n in (1, 2, 3) for parts in itertools.product(NAMES, repeat=n)]
PIECES = [*"///ab*?[]{},!", "**", "..", "{a,b}", "{a}", "{*,}", "[!a]", "[ab]", "[.-0]", "[/]"]


def described(manifest, key=KEY):
    warnings = []
    return describe_manifest(
        manifest.to_dict(), "m", secret_key=key, warn=warnings.append
    ), warnings


@pytest.mark.parametrize(
    ("patterns", "covered", "not_covered"),
    [
        (["/p/**"], ["/p", "/p/a/../b"], ["/p/../etc", "/p-evil/x", "p/a", "", None]),
        (["/p/**", "!/p/secret/**"], ["/p/a"], ["/p/secret/a", "/p/SECRET/a", "/etc"]),
        (["!/p/secret", "/p/**"], ["/p/a"], ["/p/secret/a", "/etc"]),
        (["/p/**", "!*.pem"], ["/p/a"], ["/p/deep/a.pem"]),
        (["!/p/secret/**"], [], ["/etc", "/p/a"]),
        (["/p/"], ["/p/", "/p"], ["/p/a"]),
        (["/"], ["/"], ["/etc"]),
        (["/p/{a,}"], ["/p/a"], ["/p/b"]),
        (["/p/*{*,a}"], ["/p/b"], ["/p/b/c"]),
        (["**/*.py"], ["/p/a.py"], ["/p/a.md"]),
        (["/p/[!a]", "rel/*", "/p/../q", "/p/[x", "/p/{y}"], [], ["/p/a", "/p/b", "/q", "/p/y"]),
        (["/p/[^a]"], ["/p/b"], ["/p/a"]),
    ],
    ids=str,
)
def test_what_a_list_covers(patterns, covered, not_covered):
    assert [path for path in covered + not_covered if ours.scope_covers(patterns, path)] == covered


@pytest.mark.parametrize(
    ("pattern", "forbidden", "spared"),
    [
        ("/p/s", ["/p/s/a", "/p/S"], "/p/t"),
        (".env", ["/.env", "/p/a/.env"], "/p/env"),
        ("*/keys", ["/keys", "/p/keys/a"], "/p/a"),
        ("/p/../etc/**", ["/etc/passwd"], "/p/a"),
        ("/p/[!a]", ["/p/a", "/p/b"], "/p/ab"),
        ("/p/*.{pem}", ["/p/a.pem", "/p/a.{pem}"], "/p/a.py"),
        ("/p/s[ab", ["/p/sa", "/p/s[ab"], "/p/a"),
        ("/p/s\n", ["/p/s"], "/p/a"),
    ],
)
def test_a_forbid_holds_everywhere_that_it_is_read(pattern, forbidden, spared):
    manifest = made(scope={"read": ["/**"], "forbid": [pattern]})
    descriptor, warnings = described(manifest)
    decision = capneg.decide(
        {"agent": "a", "want": {"scope": {"read": ["/**"]}}}, descriptor, now=NOW
    )
    for path in [*forbidden, spared]:
        assert ours.scope_forbids([pattern], path) == (path != spared)
        assert manifest.scope_covers_read(path) == decision.allows(read=path) == (path == spared)
    assert bool(warnings) == (pattern != "/p/s")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_random_patterns_are_read_on_the_safe_side():
    chance = random.Random(2)
    for _ in range(250):
        pattern = chance.choice(["/", "/", ""]) + "".join(
            chance.choices(PIECES, k=chance.randint(1, 4))
        )
        if pattern.startswith("!"):
            continue
        descriptor, _ = described(made(scope={"read": [pattern], "forbid": [pattern]}))
        assert all(parse(text) for texts in descriptor["scope"].values() for text in texts)
        for path in chance.sample(PATHS, 25):
            if theirs.scope_covers([pattern], path):
                assert ours.scope_forbids([pattern], path), (pattern, path)
            elif "**" not in pattern and "//" not in pattern and "," not in pattern:
                assert not ours.scope_covers([pattern], path) or pattern[-1] == "/", (pattern, path)


def test_a_negation_subtracts_from_its_own_access_only():
    manifest = made(scope={"read": ["/p/**"], "write": ["/p/**", "!/p/lock"]})
    assert manifest.scope_covers_read("/p/lock")
    assert not manifest.scope_covers_write("/p/lock")
    assert described(manifest)[0]["scope"]["forbid_write"] == ["/p/lock"]


def test_a_negation_in_forbid_spares_nothing():
    descriptor, warnings = described(made(scope={"forbid": ["/p/**", "!/p/a"]}))
    assert descriptor["scope"] == {"forbid": ["/p/**"]}
    assert "'!/p/a' is ignored" in warnings[0]
    for scope in ({"forbid": ["!/p/a"]}, {"read": ["/**", "!!/p"]}):
        with pytest.raises(capneg.InvalidInput) as caught:
            described(made(scope=scope))
        assert caught.value.code == "unreadable_scope"


def test_a_descriptor_says_no_more_than_its_manifest():
    assert described(made(model="m", context_window_tokens=9, skills=["go"])) == (
        {
            "agent": "coder",
            "version": "1.0.0",
            "ttl": 3600,
            "expires_at": NOW + 3600,
            "model": "m",
            "tools": ["read_file", "bash"],
            "skills": ["go"],
            "scope": made().scope,
            "limits": {"context_window_tokens": 9},
        },
        [],
    )
    odd = {"skills": ["*", "", "a\0", "go"], "context_window_tokens": 2**60, "ttl_seconds": 10**13}
    descriptor, warnings = described(made(agent="Le Café", **odd), key=None)
    assert (descriptor["agent"], descriptor["skills"]) == ("le-cafe", ["go"])
    assert capneg.decide({"agent": "a"}, descriptor).outcome == "agreed"
    assert len(warnings) == 8
    assert "signature was not checked" in warnings[-1]


@pytest.mark.parametrize(
    ("changes", "key", "code"),
    [
        ({"expires_at": NOW}, None, "expired"),
        ({"issued_at": NOW + 61}, None, "not_yet_valid"),
        ({}, "another", "bad_signature"),
        ({}, "", "no_key"),
        ({"agent_id": None}, KEY, "invalid_manifest"),
    ],
)
def test_an_untrustworthy_manifest_is_no_descriptor(changes, key, code):
    with pytest.raises(capneg.InvalidInput) as caught:
        described(resigned(made(), **changes), key)
    assert (caught.value.code, caught.value.source) == (code, "m")


def test_manifests_are_told_from_their_neighbours():
    assert is_manifest({"agent_id": "a", "tools": ["x"]})
    assert is_manifest({"agent_id": "a"})
    assert is_manifest(made().to_dict() | {"name": "extra", "tools": None})
    assert not is_manifest({"agent_id": "a", "name": "card", "capabilities": [], "tools": ["x"]})
    assert not is_manifest({"agent": "a", "tools": ["x"], "ttl_seconds": 5})
    assert not is_manifest({"tools": [{"name": "x"}]})
    assert not is_manifest([])
