"""A call's shape holds nothing secret, the call passes it, and a suggestion passes the calls."""

import json
import random
from decimal import Decimal

import pytest

import capneg
from capneg._client import CallShape, join
from capneg._client.call_log import CheckedCall, _record_of
from capneg_ops.policy.suggest.statements import FEWEST_CALLS, shape_in
from capneg_schemas.arguments import is_within
from tests.policy.recording import Recording
from tests.support.sweep import seeds

SECRET = "Zq7xK2mPw9Lr4Tv8"
OFFER = {"agent": "shop", "tools": ["refund", "fetch", "bash"]}
REQUEST = {"agent": "clerk", "want": {"tools": ["*"]}}
OPEN = {"name": "open", "allow": {"tools": ["*"]}}


def shape(arguments, statement=None, schema=None):
    stated = {"arguments": {"bash": statement | {"*": "any"}}} if statement else {}
    agreed = capneg.decide(REQUEST | stated, OFFER).agreed
    return json.loads(str(CallShape(agreed, "bash", arguments, schema)))


def text(most, **keys):
    return {"max_length": most, **keys}


@pytest.mark.parametrize(
    ("value", "rule"),
    [
        (False, {"one_of": [False]}),
        (42.5, {"min": 10, "max": 100}),
        (-7, {"min": -10, "max": -1}),
        (float("nan"), "any"),
        (10**400, "any"),
        (None, "absent"),
        (SECRET, text(16)),
        ({SECRET: SECRET}, {"fields": {"*": "any"}}),
        (f"HTTPS://Docs.example/{SECRET}?k={SECRET}", text(64, url=["https://docs.example/"])),
        ("http://[::1]:81/a", text(64, url=["http://[::1]:81/"])),
        (f"https://me:{SECRET}@docs.example/", text(64)),
        (f"https://a.{SECRET}.hooks.example/", text(64, url=["https://*.hooks.example/"])),
        (f"https://{SECRET}.example/", text(64)),
        (f"https://{SECRET}/", text(64)),
        ("abc://hunter2", text(16)),
        ([f"{SECRET}@b.example", "x@a.example"], text(64, email=["*@a.example", "*@b.example"])),
        ("p@ssword", text(16)),
        (f"a@{SECRET}.example", text(64)),
        (["a", 1], "any"),
        ([1] * 65, "any"),
    ],
)
def test_a_value_leaves_only_its_class(value, rule):
    assert shape({"address": value}) == {"address": rule}


@pytest.mark.parametrize(
    ("kind", "value", "entry", "names", "format_"),
    [
        ("email", "Hunter2@Wolf.xyz", "*@wolf.xyz", "to replyTo cc_emails", "email"),
        ("url", "https://wolf.xyz/a", "https://wolf.xyz/", "url base_url imageUrls", "uri"),
    ],
)
def test_a_host_is_kept_only_where_one_is_meant(kind, value, entry, names, format_):
    def kept(name, *known):
        return shape({name: value}, *known)[name].get(kind)

    other = "url" if kind == "email" else "to"
    assert not any(map(kept, ("text", "email_body", "link_text", "photo", "curl", other)))
    assert [kept(name) for name in names.split()] == [[entry]] * 3
    assert kept("text", {"text": {kind: [entry]}}) == [entry]
    stated = {"format": format_}
    for member in (stated, {"anyOf": [{"type": "null"}, {"items": stated}]}):
        assert kept("text", None, {"properties": {"text": member}}) == [entry]
    assert not kept("text", None, {"properties": {"text": {"format": "password"}}})


def test_only_the_grant_and_the_schema_put_words_into_a_shape():
    statement = {"mode": {"one_of": ["a", "b"]}, "line": {"command": ["git *", "git log *"]}}
    assert shape({"mode": "a", "line": f"git log {SECRET}"}, statement) == {
        "line": text(64, command=["git log *"]),
        "mode": text(16, one_of=["a"]),
    }
    schema = {"properties": {"Unit_2": {"enum": ["kg"]}, "tags": {"items": {"enum": ["new"]}}}}
    assert shape({"Unit_2": "kg", "tags": ["new", SECRET], "opensesame": 1}, schema=schema) == {
        "*": "any",
        "Unit_2": text(16, one_of=["kg"]),
        "tags": text(16),
    }
    assert shape({"password": "my@secret.word", "api_key": 1234}) == {
        "api_key": "any",
        "password": "any",
    }


def test_a_shape_has_room_for_what_a_gateway_checks_besides():
    schema = {"properties": {"limit": {"default": 50}, "body": {}}}
    assert shape({"body": ' {"a": 1}'}, schema=schema) == {
        "body": "any",
        "limit": {"min": 10, "max": 100, "optional": True},
    }


@pytest.mark.parametrize("name", [SECRET, "x-my-header", "a b", "\x1b[2J", "x" * 40, "*", "", 5])
def test_a_name_that_may_be_data_is_not_recorded(name):
    assert shape({name: 1}) == {"*": "any"}


def test_a_shape_is_of_the_call_as_it_was_and_keeps_nothing_large():
    agreed = capneg.decide(REQUEST, OFFER).agreed
    flat, nested, large = {"n": 5}, {"n": [5]}, {"n": "a" * 5000}
    shapes = [CallShape(agreed, "bash", each) for each in (flat, nested, large)]
    flat["n"] = nested["n"][0] = 500
    assert [json.loads(str(each))["n"].get("max") for each in shapes] == [10, 10, None]
    assert shapes[2]._call is None
    many = {f"{a}{b}_url": "https://a.example/" for a in "abcdef" for b in "abcde"}
    assert shape(many) == {"*": "any"}


def test_a_shape_displaces_no_item_and_a_denial_has_none():
    made = ("arguments", CallShape(capneg.decide(REQUEST, OFFER).agreed, "bash", {}))

    def recorded(count, denial=None, observed=False):
        items = [made, *(("read", f"/{n}") for n in range(count))]
        return _record_of(CheckedCall(0, "id", "clerk", items, denial, observed)).items

    assert recorded(1) == recorded(1, "not_granted", True) == ("read:/0", "arguments:{}")
    assert recorded(1, "not_granted") == ("read:/0",)
    assert [recorded(15)[-1], recorded(17)[-1]] == ["read:/14", "read:/15"]


def test_a_record_that_lost_a_path_is_known_as_cut():
    limits = [(f"limit:l{n}", "not-checked") for n in range(16)]
    items = [*limits, *(("read", f"/{n // 2}") for n in range(34))]
    recorded = _record_of(CheckedCall(0, "id", "clerk", items, None, False)).items
    assert recorded == tuple(f"read:/{n}" for n in range(16))


@pytest.mark.parametrize("seed", range(seeds(40, full=2000)))
def test_every_call_passes_its_shape_and_the_join(seed):
    rng = random.Random(seed)
    values = [
        *(
            None,
            [],
            True,
            False,
            0,
            1,
            -1,
            0.5,
            10,
            100.1,
            Decimal("7.5"),
            float("inf"),
            {},
            "",
            "é",
        ),
        *("https://a.example", "http://a.example:443/x/../y", "wss://b.example/?q", "a@b.example"),
        *("a" * 70, [1, 50], ["a@c.example"], [[1]], [None], {"a": 1}, b"x"),
    ]
    pool = rng.sample(values, 3)
    names = ["url", "URL", "uRl", "to", "X_1"]
    calls = [{n: rng.choice(pool) for n in rng.sample(names, rng.randint(0, 4))} for _ in range(4)]
    joined = None
    for count, call in enumerate(calls, 1):
        joined = shape(call) if joined is None else join(joined, shape(call))
        statement = shape_in([f"arguments:{json.dumps(joined)}"]).statement
        assert all(is_within(statement, each, lambda *_: False) for each in calls[:count])


@pytest.mark.parametrize(
    "forged",
    ["", "[]", "{", '{"a":{"max":"5"}}', '{"a":{"max":5}}', '{"a":{"url":"x"}}', "[" * 999],
)
def test_a_shape_that_no_guard_writes_counts_as_none(forged):
    assert shape_in([f"arguments:{forged}"]) is None


def suggested(calls, *rules, requests=(REQUEST,), **report):
    recording = Recording({"rules": [OPEN, *rules]})
    record, *_ = [recording.negotiate(request, OFFER) for request in requests]

    def items(tool, arguments):
        made = arguments is not None and CallShape(record.decision.agreed, tool, arguments)
        return [f"tool:{tool}", *([f"arguments:{made}"] if made else [])]

    recording.report(record, *(items(*call) for call in calls), **report)
    policy, (pair,) = recording.suggest(keep_idle=True)
    decision = capneg.decide(REQUEST, OFFER, policy)
    assert all(decision.allows(tool=tool, arguments=arguments) for tool, arguments in calls)
    return policy, {tool: each["no_statement"] for tool, each in pair["arguments"].items()}


REFUNDS = [
    ("refund", {"amount": n + 1, "to": f"u{n}@acme.example", **({"force": False} if n else {})})
    for n in range(FEWEST_CALLS)
]


def test_statements_are_drawn_from_enough_calls_and_what_is_in_force_stays():
    kept = {
        "name": "kept",
        "arguments": {"refund": {"amount": {"max": 50}, "*": "any"}},
        "budgets": [{"tool": "refund", "calls": 30, "per": 60}],
        "confirm": [{"tool": "bash"}],
    }
    anywhere = [("fetch", {"url": f"https://h{n % 8}.example/"}) for n in range(FEWEST_CALLS)]
    policy, why = suggested([*REFUNDS, *anywhere, ("bash:git", {"line": "git log"})], kept)
    assert policy["rules"][1] == kept
    assert policy["rules"][0]["arguments"] == {
        "fetch": {"url": {"max_length": 256}},
        "refund": {
            "amount": {"max": 100},
            "force": {"one_of": [False], "optional": True},
            "to": {"email": ["*@acme.example"]},
        },
    }
    assert why == {"bash": "few_calls", "fetch": None, "refund": None}


def test_no_statement_is_drawn_where_it_could_refuse_honest_work():
    assert suggested([*REFUNDS, ("refund", None)])[1] == {"refund": "not_recorded"}
    assert suggested(REFUNDS, lost=1)[1] == {"refund": "lost_calls"}
    large = {"agent": "clerk", "require": {"tools": ["refund"]}}
    large["arguments"] = {"refund": {"amount": {"min": 900}, "*": "any"}}
    others = [*[("fetch", {"n": 1})] * FEWEST_CALLS, ("bash", {})]
    policy, why = suggested(REFUNDS + others, requests=(REQUEST, large))
    assert why == {"bash": "few_calls", "fetch": None, "refund": "would_fail"}
    assert policy["rules"][0]["allow"] == {"tools": ["bash", "fetch", "refund"]}
    assert policy["rules"][0]["arguments"] == {"fetch": {"n": {"max": 1}}}
    assert capneg.decide(large, OFFER, policy).agreed


def test_the_paths_stay_that_the_hook_holds_a_named_command_to():
    scope = {"scope": {"read": ["/p/**"]}}
    recording = Recording({"rules": [{"name": "open", "allow": {"tools": ["*"]} | scope}]})
    request = {"agent": "clerk", "want": {"tools": ["bash"]} | scope}
    request["arguments"] = {"bash": {"command": {"command": ["cat *"]}}}
    recording.report(recording.negotiate(request, OFFER | scope), ["tool:bash"])
    assert recording.suggest()[1][0]["kept"]["not_recorded"] == ["read:/p/**"]
