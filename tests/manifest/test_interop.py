"""The real package reads what we write, and we read what it writes."""

import dataclasses
import inspect
import json
import random

import agent_capability_negotiation as theirs
import pytest
from agent_capability_negotiation.cli import main as their_main

import capneg
import capneg.manifest as ours
from tests.manifest.support import KEY, NOW, advertised, bound, made

TEXT = 'ab "\\/<\b\f\n\r\t\0\x1f\x7f\u2028é中🤖e\u0301'
GLOB = [*"/*?{}[]!(),-._ab", "**", "..", "/p/", "{a,b}", "[a-z]"]


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, repr(each.default)) for each in found]


def test_every_public_name_is_here_in_the_same_shape():
    assert set(theirs.__all__) <= set(ours.__all__)
    for name in theirs.__all__:
        mine, original = getattr(ours, name), getattr(theirs, name)
        if inspect.isclass(original) and issubclass(original, Exception):
            assert issubclass(mine, capneg.Error)
            assert {c.__name__ for c in original.__mro__} <= {c.__name__ for c in mine.__mro__}
        elif inspect.isfunction(original) or dataclasses.is_dataclass(original):
            assert parameters(mine)[: len(parameters(original))] == parameters(original), name
            assert {n for n in vars(original) if n[0] != "_"} <= set(dir(mine)), name
        elif not inspect.isclass(original):
            assert mine == original
    assert list(map(repr, ours.NegotiationState)) == list(map(repr, theirs.NegotiationState))
    assert str(ours.NegotiationState.BOUND) == str(theirs.NegotiationState.BOUND)


def test_random_manifests_and_tokens_are_the_same_bytes():
    chance = random.Random(1)

    def word(pieces):
        return "".join(chance.choices(pieces, k=chance.randint(1, 6)))

    def words(pieces):
        return [word(pieces) for _ in range(chance.randint(0, 3))]

    for _ in range(200):
        key = word(TEXT)
        options = {
            "agent": word(TEXT),
            "tools": [word("abZ_") + chance.choice(["", ":git", ":3.1-x"]) for _ in range(3)],
            "version": word(TEXT),
            "model": word(TEXT),
            "skills": words(TEXT),
            "scope": {mode: words(GLOB) for mode in ("read", "write", "forbid")},
            "context_window_tokens": chance.choice([0, 8192, 2**53 + 1]),
            "ttl_seconds": chance.choice([1, 3600, 10**12]),
            "secret_key": key,
        }
        mine, original = made(ours, **options), made(theirs, **options)
        assert json.dumps(mine.to_dict()) == json.dumps(original.to_dict())
        token = ours.tokenize_manifest(mine, key)
        assert token == theirs.tokenize_manifest(original, key)
        assert ours.untokenize_manifest(token, key) == mine
        assert theirs.untokenize_manifest(token, key) == original


@pytest.mark.parametrize(
    "data",
    [
        {},
        {"agent_id": 7, "version": 1.5, "unknown": 1},
        {"scope": {"read": ["/a\n"], "x-exec": ["/b"]}, "tools": ["x\n", "x", "x"]},
        {"model": None, "skills": {}, "context_window_tokens": False, "signature": 0},
        {"issued_at": True, "expires_at": ""},
        {"tools": []},
        {"scope": None},
        {"scope": {"read": None}},
        {"skills": "ab"},
        {"ttl_seconds": 0},
        {"ttl_seconds": True},
        {"ttl_seconds": 1.0},
        {"issued_at": -1},
        {"context_window_tokens": True},
        {"schema_version": None},
        {"schema_version": "2.0.0"},
    ],
    ids=str,
)
def test_odd_manifests_are_read_or_refused_alike(data):
    def reading(api):
        try:
            return api.canonical_json(api.manifest_from_dict({"tools": ["x"]} | data).to_dict())
        except api.ManifestError as error:
            return type(error).__name__

    assert reading(ours) == reading(theirs)


def test_each_side_continues_the_others_handshake():
    for first, second in ((ours, theirs), (theirs, ours)):
        data = advertised(first).to_dict()
        negotiation = second.Negotiation.from_dict(data)
        assert json.dumps(negotiation.to_dict()) == json.dumps(data)
        second.bind(negotiation, agreed_scope_write=["/p/src/a"], secret_key=KEY)
        back = first.Negotiation.from_dict(negotiation.to_dict())
        assert back.to_dict() == negotiation.to_dict()
        read = ours.Negotiation.from_dict(back.to_dict())
        status = read.status(secret_key=KEY, accept_weak_binding=second is theirs)
        assert status["verdict"] == "valid"
        assert status["authenticated"] == ("whole_binding" if second is ours else "tag_only")
        assert theirs.Negotiation.from_dict(back.to_dict()).status().items() <= status.items()


def test_commands_print_the_same_bytes(run):
    manifest, key = made(agent="é🤖"), ("--secret-key", KEY)
    query = ours.issue_query("planner", "é🤖")
    other = made(agent="é🤖", tools=["bash", "x"], scope={"read": ["/q"]}, secret_key="")
    create = "manifest create --agent-id é --tools a,b:c, --scope-read /a/**,rel/* --forbid /a/b"
    commands = [
        (f"{create} --model m --skills s,t --context-window-tokens 9 --ttl-seconds 5", *key),
        (f"{create} --version-str 2 --scope-write /a/c",),
        ("manifest verify --manifest", manifest, *key),
        ("manifest verify --manifest", manifest, "--secret-key", "wrong"),
        ("manifest verify --manifest", manifest, "--secret-key", ""),
        ("manifest verify --no-require-signature --manifest", other, *key),
        ("manifest verify --no-check-ttl --manifest", made(issued_at=5), *key),
        ("manifest verify --manifest absent.json", *key),
        ("manifest verify --manifest", manifest),
        ("manifest diff --manifest-a", made(secret_key=""), "--manifest-b", made(secret_key="")),
        ("manifest diff --manifest-a", other, "--manifest-b", other.to_dict() | {"tools": ["y"]}),
        ("manifest diff --manifest-a", other, "--manifest-b", other.to_dict() | {"scope": {}}),
        ("manifest tokenize --manifest", manifest, *key),
        ("manifest tokenize --manifest", other, *key),
        ("manifest untokenize --token", ours.tokenize_manifest(manifest, KEY), *key),
        ("manifest untokenize --token abc", *key),
        ("negotiate advertise --negotiation", query, "--manifest", manifest, *key),
        ("negotiate advertise --negotiation", query, "--manifest", other, *key),
        ("negotiate reject --party subagent --reason é --negotiation", query),
        ("negotiate reject --party nobody --reason é --negotiation", query),
        ("negotiate reject --reason late --negotiation", bound()),
        ("negotiate bind --negotiation", query),
    ]
    for command in commands:
        mine, original = run(*command), run(*command, main=their_main)
        assert mine[:2] == original[:2], command
        if original.err.startswith("{"):
            assert mine.err == original.err


def test_a_handshake_by_commands_differs_only_in_its_random_ids(run):
    def steps(**main):
        query = run("negotiate query --parent-id planner --subagent-id coder", **main).data
        offer = run("negotiate advertise --negotiation", query, "--manifest", made(), **main).data
        flags = "--agreed-scope-read /p/a,/p/b --agreed-forbid /p/secrets/**"
        done = run(f"negotiate bind {flags} --binding-ttl-seconds 60 --negotiation", offer, **main)
        assert run("negotiate status --negotiation", done.data, main=their_main).code == 0
        assert run("negotiate status --negotiation", done.data).data["valid_until"] == NOW + 60
        return done.out.replace(query["negotiation_id"], "").replace(done.data["binding_id"], "")

    assert steps() == steps(main=their_main)
