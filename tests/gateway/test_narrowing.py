"""Narrowed schemas, judged by jsonschema; and statements that do not fit a tool's schema."""

import contextlib
import copy
import random

import pytest
from jsonschema import Draft7Validator, Draft202012Validator
from msgspec.structs import replace

from capneg import Denied, InvalidInput
from capneg._gateway.mcp.local import empty_agreement
from capneg._gateway.permit import Reliance
from capneg._paths import Argument
from capneg._tools import misfits, narrowed_tool, refuse_misfits
from capneg_schemas.calls import check_call
from capneg_schemas.decision import AgreedBudget
from capneg_schemas.documents import Policy, Request, convert

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
NAMES = "abc"
SCALARS = ["x", "y", "long", "", 0, 1, 5, 5.0, 2.5, 200, -1, True, False, None]


def request(**terms):
    return convert({"agent": "a"} | terms, Request, "request")


def agreement(**terms):
    stated = request(**terms)
    return replace(
        empty_agreement("2025-11-25"),
        tools=("t",),
        arguments=stated.arguments,
        budgets=tuple(AgreedBudget(b.tool, b.calls, b.sum, b.max, b.per) for b in stated.budgets),
        confirm=stated.confirm,
    )


def having(**properties):
    return {"type": "object", "properties": properties}


def shown(schema, statement, **terms):
    agreed = agreement(arguments={"t": statement}, **terms)
    return narrowed_tool({"name": "t", "inputSchema": schema}, agreed)


def bare(node):
    if isinstance(node, dict):
        return {key: bare(each) for key, each in node.items() if key != "description"}
    return list(map(bare, node)) if isinstance(node, list) else node


def test_a_schema_shows_what_is_granted():
    schema = having(
        amount={"type": "number", "maximum": 50, "default": 500},
        currency={"enum": ["USD", "EUR", "GBP"], "enumNames": ["$", "€", "£"]},
        tags={"type": "array", "items": TEXT},
        note={"anyOf": [TEXT, NUMBER, {"type": "null"}], "default": None},
        filter={"$ref": "#/$defs/Filter"},
        secret=TEXT,
    ) | {"$defs": {"Filter": having(repo=TEXT, state=TEXT)}}
    statement = {
        "amount": {"max": 100},
        "currency": {"one_of": ["USD", "YEN"]},
        "tags": {"one_of": ["a", "b"]},
        "note": {"max_length": 9, "optional": True},
        "filter": {"fields": {"repo": {"one_of": ["api"]}}, "optional": True},
    }
    tool = shown(
        schema,
        statement,
        budgets=[{"tool": "t", "sum": "amount", "max": 500, "per": "1d"}],
        confirm=[{"tool": "t", "unless": {"amount": {"max": 5}}}],
    )
    closed = {"additionalProperties": False}
    assert bare(tool["inputSchema"]) == schema | closed | having(
        amount={"type": "number", "minimum": 0, "maximum": 50},
        currency={"enum": ["USD"]},
        tags={"type": "array", "minItems": 1, "items": TEXT | {"enum": ["a", "b"]}},
        note={"anyOf": [TEXT | {"maxLength": 9}, {"type": "null"}], "default": None},
        filter=having(repo=TEXT | {"enum": ["api"]}) | closed | {"required": ["repo"]},
    ) | {"required": ["amount", "currency", "tags"]}
    amount = tool["inputSchema"]["properties"]["amount"]
    assert amount["description"] == "Must be a number from 0 to 100."
    assert tool["description"] == (
        "Budget: at most 500 in total of amount for t in any 1d. "
        "A person must confirm each call, unless it has amount: a number from 0 to 5."
    )


def test_a_reference_to_a_property_keeps_its_meaning():
    schema = having(to=TEXT, cc={"$ref": "#/properties/to"})
    narrowed = Draft7Validator(shown(schema, {"cc": "any"})["inputSchema"])
    calls = {"cc": "x"}, {"cc": 1}, {"to": "x"}
    assert list(map(narrowed.is_valid, calls)) == [True, False, False]


@pytest.mark.parametrize(
    "member",
    [
        {"$ref": "#/properties/a"},
        {"$ref": "other.json"},
        {"$ref": 1},
        {"$anchor": "a"},
        {"type": 1},
    ],
)
def test_a_rule_is_said_in_words_where_the_schema_is_too_odd(member):
    tool = shown(having(a=member), {"a": {"max": 3}})
    assert bare(tool["inputSchema"]["properties"]) == {"a": member}
    assert "from 0 to 3" in tool["inputSchema"]["properties"]["a"]["description"]


def some_schema(dice, depth=0):
    kinds = ["plain"] * 4 + ["enum", "ref"] + ["array", "object", "combined"] * 2 * (depth < 2)
    match dice.choice(kinds):
        case "plain":
            types = ["string", "number", "integer", "boolean", ["string", "null", "array"]]
            bounds = [{"minimum": 1}, {"maximum": 3}, {"maxLength": 1}, {"const": "x"}, *[{}] * 8]
            return dice.choice([{}, *({"type": each} for each in types)]) | dice.choice(bounds)
        case "enum":
            return {"enum": dice.sample(["x", "y", 1, 5, True, None, [], ["x"]], 4)}
        case "ref":
            places = ["#/$defs/D", "#/$defs/O", "#", *["#/properties/a"] * (depth < 0)]
            return {"$ref": dice.choice(places)} | dice.choice([{}, {}, {"maxLength": 1}])
        case "array":
            return {"type": "array", "items": some_schema(dice, depth + 1)}
        case "object":
            return some_object(dice, depth + 1)
    parts = [some_schema(dice, depth + 1) for _ in range(dice.randint(1, 2))]
    return {dice.choice(["anyOf", "anyOf", "allOf", "oneOf"]): parts}


def some_object(dice, depth):
    names = [name for name in NAMES if dice.random() < 0.85]
    more = [
        {"additionalProperties": False},
        {"additionalProperties": TEXT},
        {"patternProperties": {"[bc]": {}}, "additionalProperties": False},
        {"required": names[:1]},
        *[{}] * 4,
    ]
    return having(**{name: some_schema(dice, depth) for name in names}) | dice.choice(more)


def some_statement(dice, depth=0):
    def rule():
        rules = [
            {"one_of": dice.sample(SCALARS[:-1], 4)},
            {"max": 5},
            {"min": 1},
            {"max_length": 1},
        ]
        rules += [{"like": ["x*"]}, {"all_of": [{"max": 5}, {"one_of": [1, 200]}]}]
        rules += [{"fields": some_statement(dice, depth + 1)}] * 2 if depth < 1 else []
        return dice.choice(rules) | {"optional": dice.random() < 0.7}

    named = {n: dice.choice(["any", "absent", rule(), rule(), rule(), rule()]) for n in NAMES}
    return dict(dice.sample(sorted(named.items()), dice.randint(1, 3))) | dice.choice(
        [{}, {"*": "any"}]
    )


def some_value(dice, depth=0):
    match dice.choice(["scalar"] * 4 + ["list", "object"] * (depth < 2)):
        case "list":
            return [some_value(dice, depth + 1) for _ in range(dice.randint(0, 2))]
        case "object":
            return some_call(dice, depth + 1)
    return dice.choice(SCALARS)


def some_call(dice, depth=0):
    return {name: some_value(dice, depth) for name in NAMES if dice.random() < 0.4}


@pytest.mark.parametrize(
    "seeds", [range(15), pytest.param(range(1500), marks=pytest.mark.environment)]
)
def test_a_narrowed_schema_takes_all_that_passes_and_nothing_new(seeds):
    passed = narrowed_out = 0
    for seed in seeds:
        dice = random.Random(seed)
        schema = some_object(dice, 0) | {"$defs": {"D": TEXT, "O": some_object(dice, 2)}}
        if "a" in schema["properties"] and seed % 3 == 0:
            schema["properties"]["b"] = {"$ref": "#/properties/a"}
        agreed, before = agreement(arguments={"t": some_statement(dice)}), copy.deepcopy(schema)
        narrowed = narrowed_tool({"name": "t", "inputSchema": schema}, agreed)["inputSchema"]
        assert schema == before
        draft = (Draft202012Validator, Draft7Validator)[seed % 2]
        draft.check_schema(narrowed)
        for call in (some_call(dice) for _ in range(60)):
            was_valid, is_valid = draft(schema).is_valid(call), draft(narrowed).is_valid(call)
            try:
                check_call(agreed, "t", call)
            except Denied:
                assert was_valid or not is_valid, (seed, call)
                narrowed_out += was_valid and not is_valid
            else:
                assert is_valid == was_valid, (seed, call)
                passed += is_valid
    assert min(passed, narrowed_out) > len(seeds)


SCHEMAS = {
    "issue": having(repo=TEXT, filter=having(state=TEXT)),
    "search": having(query=TEXT),
    "extra": having(amount=NUMBER) | {"additionalProperties": True},
    "a:b": having(),
}
REPO, FREE = {"one_of": ["x"]}, {"*": "any"}


@pytest.mark.parametrize(
    ("terms", "tools", "is_error", "words"),
    [
        ({"arguments": {"issue": {"rpeo": "any"}}}, ["issue"], True, "nearest is 'repo'"),
        ({"arguments": {"search": {"repo": "absent"} | FREE}}, ["search"], True, "are: query"),
        (
            {"arguments": {"issue": {"filter": {"fields": {"stat": REPO}}}}},
            ["issue"],
            True,
            "'filter.stat'; the nearest is 'filter.state'",
        ),
        ({"arguments": {"*s*": {"rep": REPO}}}, ["issue", "search"], True, "nearest is 'repo'"),
        ({"arguments": {"*": {"repo": REPO} | FREE}}, ["search", "extra", "a:b"], False, "'repo'"),
        ({"arguments": {"extra": {"amont": {"max": 1}}}}, ["extra"], True, "nearest is 'amount'"),
        ({"budgets": [{"tool": "search", "sum": "n", "max": 1}]}, ["search"], True, "'n'"),
        ({"confirm": [{"tool": "issue", "unless": {"Repo": REPO}}]}, ["issue"], True, "'repo'"),
        ({"confirm": [{"tool": "search:web"}]}, ["search"], True, "qualifier"),
    ],
)
def test_a_rule_on_an_argument_that_a_tool_lacks_is_found(terms, tools, is_error, words):
    (misfit,) = misfits(request(**terms), SCHEMAS)
    assert (misfit.tools, misfit.is_error) == (tools, is_error)
    assert words in misfit.problem


@pytest.mark.parametrize(
    "terms",
    [
        {"arguments": {"*": {"repo": REPO | {"optional": True}} | FREE}},
        {"arguments": {"extra": {"header": REPO}, "late": {"x": REPO}}},
        {"confirm": [{"tool": "a:b"}, {"tool": "other:*"}]},
    ],
)
def test_an_honest_rule_fits(terms):
    assert not list(misfits(request(**terms), SCHEMAS))


DEPLOY = having(
    service=TEXT | {"description": "What to deploy"},
    env={"enum": ["prod", "test"], "default": "prod"},
    force={"type": "boolean", "default": True},
    dry_run={"type": "boolean", "default": False},
    file=TEXT,
) | {"required": ["service"]}


def deploying(**rules):
    return {"arguments": {"deploy": rules | FREE}}


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        (deploying(force="absent"), "is true if it is left out.*`one_of`"),
        ({"confirm": [{"tool": "deploy", "unless": {"force": "absent"}}]}, None),
        ({"arguments": {"deploy": {"env": "any"}}}, "'service' is required"),
        (deploying(service="absent"), "'service' is required"),
        (deploying(service={"max": 3}), "no value that the argument 'service'"),
        (deploying(env={"one_of": ["qa"], "optional": True}), "no value that the argument 'env'"),
        ({"budgets": [{"sum": "service", "max": 1}]}, "no value that the argument 'service'"),
        (deploying(file={"one_of": ["."]}), "no relative entry.*`path: read`"),
        (deploying(file={"like": ["docs/*"]}), "no relative entry"),
        ({"confirm": [{"tool": "Deploy"}]}, "the nearest is 'deploy'"),
        ({"budgets": [{"tool": "deplyo", "calls": 1}]}, "the nearest is 'deploy'"),
        ({"arguments": {"deploys": {}}}, "the nearest is 'deploy'"),
        (deploying(dry_run="absent", file={"like": ["*.md"]}, service={"like": ["a/*"]}), None),
        (
            {"confirm": [{"tool": "redeploy"}, {"tool": "deploy", "unless": {"file": "absent"}}]},
            None,
        ),
    ],
)
def test_a_rule_that_cannot_do_what_it_says_is_an_error(terms, words):
    maps = {"deploy": {"file": Argument(read="path")}}
    with pytest.raises(InvalidInput, match=words) if words else contextlib.nullcontext():
        refuse_misfits(request(**terms), {"deploy": DEPLOY}, "request", maps)


@pytest.mark.parametrize(
    ("pattern", "rules", "withheld"),
    [
        ("*", {"purge": "absent", "repo_path": REPO | {"optional": True}}, []),
        ("*", {"dryRun": "absent"}, ["deploy"]),
        ("*", {"force": "absent"}, ["deploy"]),
        ("search", {"purge": "absent"}, ["search"]),
    ],
)
def test_a_policy_for_many_servers_withholds_only_the_tools_it_misses(pattern, rules, withheld):
    stated = {"name": "fleet", "arguments": {pattern: rules | FREE}}
    (rule,) = convert({"rules": [stated]}, Policy, "policy").rules
    found = misfits(rule, {"deploy": DEPLOY, "search": SCHEMAS["search"]})
    assert [tool for misfit in found for tool in misfit.tools] == withheld


def test_a_description_keeps_the_defaults_of_the_arguments_that_are_dropped():
    tool = shown(DEPLOY, {"service": {"max_length": 9}})
    assert tool["description"] == 'Fixed at the server\'s default: env is "prod"; force is true.'
    service = tool["inputSchema"]["properties"]["service"]
    assert service["description"].startswith("What to deploy. Must be")


@pytest.mark.parametrize(
    ("tight", "loose"),
    [
        ({"arguments": {"t": {"a": {"max": 1}}}}, {"arguments": {"t": {"a": {"max": 2}}}}),
        ({"arguments": {"t": {"a": "any"}}}, {"arguments": {"other": {}}}),
        ({"budgets": [{"calls": 1}]}, {"budgets": [{"calls": 2}]}),
        ({"budgets": [{"calls": 1}]}, {"budgets": [{"tool": "other", "calls": 1}]}),
        ({"confirm": [{"tool": "*"}]}, {"confirm": [{"tool": "t", "unless": {"a": {"max": 1}}}]}),
        ({"confirm": [{"tool": "t", "unless": {"a": {"max": 1}}}]}, {}),
    ],
)
def test_work_goes_on_under_looser_terms_and_not_under_tighter(tight, loose):
    def goes_on(first, later):
        return Reliance(agreement(**first), frozenset({("tool", "t")})).is_met_by(
            agreement(**later)
        )

    assert goes_on(tight, tight)
    assert goes_on(tight, loose)
    assert not goes_on(loose, tight)
