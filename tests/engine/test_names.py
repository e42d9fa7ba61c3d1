"""Any ordinary name of a tool can be granted, and so can a single prompt or resource."""

import pytest

from capneg import engine
from capneg_schemas.documents import Descriptor, Policy, Request, convert
from tests.support.documents import decide

PAIR = engine.Party("planner", {}), engine.Party("coder", {})
ODD = [
    "srv:tool",
    "a:b:c",
    "a::b",
    "Notes: find",
    "a b",
    "a/b.c",
    "[a], {b}",
    "café:menü",
    "n" * 300,
]
GROUPS = {"features": ["prompts", "resources", "input"]}


def pinned(*tools):
    return {"tools": list(tools), "tool_digests": dict.fromkeys(tools, "1")}


def descriptor(offer):
    return convert({"agent": "coder"} | offer, Descriptor, "")


def excess(agreed, offer, **rule):
    allow = {"tools": "*", "features": "*"}
    policy = convert({"rules": [{"name": "r", "allow": allow} | rule]}, Policy, "")
    return engine.excess(agreed, 9, descriptor(offer), engine.Rules(policy, *PAIR), 0)


def delegated(agreed, offer, **want):
    offer = descriptor(offer)
    within = engine.meet(offer, engine.as_offer(agreed, offer, 9))
    request = convert({"agent": "planner", "want": want}, Request, "")
    return engine.judge(request, within, engine.Rules(None, *PAIR), 0).decision


@pytest.mark.parametrize("name", ODD)
def test_a_name_is_granted_and_denied_by_itself_and_by_patterns(name):
    offer, everything = pinned(name, name.upper(), "other"), {"want": {"tools": "*"}}
    for pattern in (name, f"{name[:-1]}*", f"*{name[1:]}"):
        only = {"tools": [pattern]}
        for request, rule in (
            (everything, {"allow": only}),
            ({"want": only}, {"allow": {"tools": "*"}}),
        ):
            agreed = decide(request, offer, rule).agreed
            assert (agreed.tools, agreed.tool_digests) == ((name,), {name: "1"})
        denied = decide(everything, offer, {"allow": {"tools": "*"}, "deny": only})
        # `*:b` is about a qualified form of every plain name.
        plain = set() if pattern.startswith("*:") else {"other"}
        assert set(denied.agreed.tools) == {name.upper(), *plain}
    overlay = descriptor(offer | {"tools": [name]})
    assert engine.meet(descriptor(offer), overlay).tools == (name,)


@pytest.mark.parametrize(("one", "other"), [("a", "a:b"), ("a:b", "a"), ("a:b", "a:b:c")])
def test_a_grant_of_one_tool_in_its_own_right_holds_no_other(one, other):
    offer, both = pinned(one, other), {"want": {"tools": [one, other]}}
    for decision in (
        decide({"want": {"tools": [one]}}, offer),
        decide(both, offer, {"allow": {"tools": [one]}}),
        delegated(decide({"want": {"tools": [one]}}, offer).agreed, offer, tools=[one, other]),
    ):
        assert (decision.allows(tool=one), decision.allows(tool=other)) == (True, False)
        assert list(decision.agreed.tool_digests) == [one]


@pytest.mark.parametrize(
    ("denied", "left"), [("a:b", ("a:b:c", "z")), ("*:b", ("a:b:c",)), ("a", ("z",))]
)
def test_a_digest_does_not_take_a_tool_out_of_a_deny(denied, left):
    offer, every = pinned("a", "a:b", "a:b:c", "z"), {"want": {"tools": "*"}}
    for decision in (
        decide(every, offer, {"allow": {"tools": "*"}, "deny": {"tools": [denied]}}),
        decide(every, offer | {"deprecated": [{"tool": denied, "sunset": "2001-01-01"}]}),
    ):
        assert decision.agreed.tools == left
        assert excess(decision.agreed, offer, deny={"tools": [denied]}) is None


def test_a_name_that_becomes_a_tool_or_stops_being_one_ends_the_grants_that_cover_it():
    plain, both = pinned("a"), pinned("a", "a:b")
    for name in ("a", "a:b"):
        agreed = decide({"require": {"tools": [name]}}, plain).agreed
        assert (excess(agreed, plain), bool(excess(agreed, both))) == (None, True)
    assert excess(decide({"require": {"tools": ["a:b"]}}, both).agreed, plain)
    parent = decide({"require": {"tools": "a"}}, both).agreed
    assert excess(parent, plain) is None
    child = delegated(parent, plain, tools=["a", "a:b"])
    assert (child.agreed.tools, child.allows(tool="a:b")) == (("a",), False)


@pytest.mark.parametrize("denied", ["bash:rm", "bash:r*", "bash: rm"])
def test_a_denied_qualifier_holds_beside_a_tool_with_a_colon(denied):
    rule = {"allow": {"tools": "*"}, "deny": {"tools": [denied]}}
    want = {"want": {"tools": ["bash", "bash:rm", "bash:git"]}}
    assert decide(want, pinned("bash", "bash:git"), rule).agreed.tools == ("bash:git",)


@pytest.mark.parametrize(
    ("feature", "allow", "deny", "granted"),
    [
        ("prompts:a:b", "prompts", "prompts:a", True),
        ("prompts:a", "*", "prompts", False),
        ("resources", "*", "*salaries*", False),
        ("resources", "*", "extension:*", True),
        ("resources:https://h:443/secret/a", "*", "resources:https://h/secret/*", False),
        ("resources:file://localhost/secret/a", "*", "resources:file:///secret/*", False),
        ("resources:file:/secret/a", "*", "resources:file:///secret/*", False),
        ("resources:db://h/secret?x", "*", "resources:db://h/secret", False),
        ("prompts", "prompts:*", "other", False),
        ("prompts:*", "*", "other", False),
        ("input:text", "*", "other", False),
        ("resources:repo://{owner}/{/path*}{?a,b}", "resources:repo://*", "other", True),
        ("resources:file:///my%20docs/é.md", "resources:file:///my%20docs/*", "other", True),
        ("resources:file:///docs/../key", "resources:file:///docs/*", "other", False),
        ("resources:file:///docs/%2e%2e/key", "resources:file:///docs/*", "other", False),
        ("resources:FILE:///docs/..//%6bey", "*", "resources:file:///key", False),
        ("resources:file:///Key", "*", "resources:file:///key", True),
        ("resources", "*", "resources.subscribe", True),
    ],
)
def test_which_single_prompts_and_resources_are_granted(feature, allow, deny, granted):
    rule = {"allow": {"features": [allow]}, "deny": {"features": [deny]}}
    decision = decide({"want": {"features": [feature]}}, GROUPS, rule)
    assert decision.agreed.features == (feature,) * granted


def test_one_denied_prompt_keeps_all_of_them_from_being_granted_and_says_so():
    rule = {"allow": {"features": "*"}, "deny": {"features": "prompts:admin"}}
    (finding,) = decide({"require": {"features": "prompts"}}, GROUPS, rule).findings
    assert "denies some of the prompts, so ask for each as prompts:NAME" in finding.message


def test_a_single_prompt_is_delegated_retired_and_revalidated_as_a_part_of_all():
    whole = decide({"require": {"features": "prompts"}}, GROUPS).agreed
    one = delegated(whole, GROUPS, features=["prompts:a", "resources:a"]).agreed
    assert one.features == ("prompts:a",)
    assert delegated(one, GROUPS, features=["prompts", "prompts:b"]).agreed.features == ()
    assert excess(one, GROUPS, deny={"features": "prompts:b"}) is None
    for rule in (
        {"deny": {"features": "prompts:a"}},
        {"deprecated": [{"feature": "prompts", "sunset": "2001-01-01"}]},
        {"constraints": [{"if": "feature:prompts", "needs": "option:auth=mtls"}]},
        {"constraints": [{"conflict": "feature:prompts:a"}]},
    ):
        request, allow = {"require": {"features": "prompts:a"}}, {"allow": {"features": "*"}}
        assert decide(request, GROUPS, allow | rule).outcome == "rejected"
    for agreed in (whole, one):
        assert excess(agreed, GROUPS, deny={"features": "prompts:a"})
        assert excess(agreed, GROUPS, constraints=[{"conflict": "feature:prompts:a"}])
        assert excess(agreed, GROUPS, constraints=[{"conflict": "feature:prompts"}])
        assert excess(agreed, {"features": "prompts:b"})
