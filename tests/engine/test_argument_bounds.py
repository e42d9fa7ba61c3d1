"""Large ordinary statements are decided. Hard ones, and calls too costly to check, are refused."""

import pytest

import capneg
from capneg import engine
from capneg_schemas.calls import check_call
from capneg_schemas.documents import Descriptor, convert
from tests.support.documents import decide

pytestmark = pytest.mark.environment

ANY = {"*": "any"}


def numbered(form, count, start=0):
    return [form.replace("#", str(number)) for number in range(start, start + count)]


def decided(asked, offered, tools=("t",), **more):
    offer = {"tools": list(tools), "arguments": {"*": offered}, "scope": {"read": "/**"}}
    want = {"tools": "*", "scope": {"read": "/p/**/*.py"}}
    decision = decide({"want": want, "arguments": {"*": asked}} | more, offer)
    if decision.agreed:
        rules = engine.Rules(None, engine.Party("planner", {}), engine.Party("coder", {}))
        offer = convert({"agent": "coder"} | offer, Descriptor, "descriptor")
        assert engine.excess(decision.agreed, 60, offer, rules, 0) is None
    return decision


@pytest.mark.parametrize(
    ("key", "entry", "value"),
    [
        ("url", "https://h#.example/**", "https://h#.example/a"),
        ("url", "https://*.h#.example/api/**", "https://a.h#.example/api/a"),
        ("url", "https://a.example/org/repo#/**", "https://a.example/org/repo#/a"),
        ("email", "user#@a.example", "user#@a.example"),
        ("email", "*@h#.example", "a@h#.example"),
        ("command", "make target# *", "make target# -j"),
        ("one_of", "v#", "v#"),
    ],
)
def test_two_lists_of_a_thousand_are_intersected(key, entry, value):
    decision = decided(*({"x": {key: numbered(entry, 1000, start)}} for start in (0, 500)))
    values = numbered(value, 1500)
    assert [each for each in values if decision.allows(tool="t", arguments={"x": each})] == values[
        500:1000
    ]
    assert decision.allows(tool="t", arguments={"x": values[500:1000]})


def test_hundreds_of_tools_under_one_pattern_are_granted():
    rules = {"repo": {"one_of": numbered("repo#", 50), "optional": True}} | ANY
    decision = decided(rules, rules | {"x": {"max": 3}}, numbered("tool_#", 300))
    assert (decision.outcome, len(decision.agreed.arguments)) == ("partial", 300)


def test_a_thousand_tools_may_each_have_a_statement():
    tools = numbered("tool_#", 1000)
    offer = {"tools": tools, "arguments": {tool: {"x": {"max": 1}} for tool in tools}}
    assert len(decide({"want": {"tools": "*"}}, offer).agreed.arguments) == 1000


def names(form):
    return {name: {"max": 1} for name in numbered(form, 15_000)} | ANY


HARD = {
    "long stars": lambda: [{"x": {"like": [star * 500]}} for star in ("*a", "*b")],
    "interleavings": lambda: [{"x": {"like": [star * 15 + "*"]}} for star in ("*a", "*b")],
    "wildcards": lambda: [{"x": {"like": numbered(f, 20_000)}} for f in ("*a#*", "*b#*")],
    "paths": lambda: [{"x": {"url": numbered(f"https://a/*{c}#*", 5000)}} for c in "ab"],
    "all_of": lambda: [{"x": {"all_of": [{"like": [p]} for p in numbered("*#*", 10_000)]}}, ANY],
    "names": lambda: [names("a#"), names("b#")],
    "size": lambda: [{"x": {"one_of": numbered("v#", 10_000)}}, ANY, numbered("t#", 5000)],
}


@pytest.mark.parametrize("name", HARD)
def test_a_hard_intersection_is_too_complex(name):
    assert [finding.code for finding in decided(*HARD[name]()).findings] == ["too_complex"]


def nested(depth, width):
    """Each level repeats the one below, as YAML aliases do."""
    statement = {"x": "any"}
    for _ in range(depth):
        statement = dict.fromkeys(numbered("k#", width), {"fields": statement})  # noqa: RUF024
    return statement


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (lambda: nested(9, 1), "more than 8 levels deep"),
        (lambda: nested(5000, 1), "nested too deeply"),
        (lambda: nested(8, 9), "grows past 1024 KiB"),
        (lambda: {"x": {"url": numbered("https://a/#" + "{a,b}" * 8, 5000)}}, "braces expanded"),
    ],
)
def test_a_statement_that_stands_for_too_much_is_an_error(statement, cause):
    with pytest.raises(capneg.InvalidInput, match=cause):
        decided(statement(), ANY)


def test_replicas_with_more_budgets_than_a_descriptor_may_have_share_no_offer():
    def replica(spans):
        budgets = [{"calls": 1, "per": span} for span in spans]
        return convert({"agent": "coder", "budgets": budgets}, Descriptor, "descriptor")

    assert len(engine.pool([replica(range(1, 33)), replica([1])]).budgets) == 32
    assert engine.pool([replica(range(1, 33)), replica([33])]) is None


COSTLY = {
    "like": lambda: ({"like": [*numbered("*b#*", 20_000), "*a*"]}, ["a"] * 100_000),
    "email": lambda: ({"email": ["*@a.example"]}, ["a@a.example"] * 10**6),
    "url": lambda: ({"url": ["https://a/" + "*a" * 480 + "*"]}, ["https://a/" + "a" * 60_000] * 60),
    "command": lambda: ({"command": ["a *"]}, ["a " * 32_000] * 60),
    "path": lambda: ({"path": "read"}, ["/p/" + "a/" * 10**6 + "a.py"] * 3),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_call_that_is_too_costly_to_check_is_denied(name):
    rule, values = COSTLY[name]()
    agreed = decided({"x": rule}, ANY).agreed
    assert check_call(agreed, "t", {"x": values[0]}) is None
    with pytest.raises(capneg.Denied, match="too many or too long to check"):
        check_call(agreed, "t", {"x": values})


def test_the_rules_for_confirmation_share_the_bound_and_past_it_a_person_is_asked():
    rules = [{"tool": "t", "unless": {"x": {"max": most}}} for most in range(1, 1000)]
    agreed = decided(ANY, ANY, confirm=rules).agreed
    assert check_call(agreed, "t", {"x": [1] * 100}) is None
    assert check_call(agreed, "t", {"x": [1] * 100_000}).needs_confirmation


def test_large_ordinary_calls_pass():
    rules = {"text": {"like": ["*end"]}, "rows": {"fields": {"a": {"max": 1}} | ANY}}
    call = {"text": "a" * 4_000_000 + "end", "rows": [{"a": 1, "b": 2, "c": 3}] * 50_000}
    assert decided(rules, ANY).allows(tool="t", arguments=call)
