"""One decision leaves nothing behind that could change another."""

import gc

import capneg
from capneg.engine import ExchangeContext, Party, Rules, _rules, judge
from capneg_schemas.documents import Descriptor, Policy, Request, convert

PAIR = Party("planner", {}), Party("coder", {})


def granted(rules, now=0, **offered):
    request = convert({"agent": "planner", "want": {"tools": ["a"]}}, Request, "request")
    offer = convert({"agent": "coder", "tools": ["a"]} | offered, Descriptor, "descriptor")
    return judge(request, offer, rules, now).decision.agreed.tools


def test_a_tool_that_was_granted_is_not_after_a_change_of_circumstances():
    rule = {"name": "r", "allow": {"tools": "a"}, "approve_changes": "*", "skill_tools": {"s": {}}}
    policy = convert({"rules": [rule]}, Policy, "policy")
    rules, ending = Rules(policy, *PAIR), {"deprecated": [{"tool": "a", "sunset": 2 * 10**9}]}
    assert granted(rules) == granted(rules, **ending) == ("a",)
    assert granted(rules, 2 * 10**9, **ending) == ()
    assert granted(rules.withholding(frozenset({"a"}))) == ()
    assert granted(Rules(policy, *PAIR, exchange_context=ExchangeContext("s"))) == ()


def test_pairs_share_their_rules_work_only_if_the_same_rules_match():
    deny = {"name": "deny", "match": {"requester": "b*"}, "deny": {"tools": "a"}}
    policy = convert({"rules": [{"name": "all", "allow": {"tools": "*"}}, deny]}, Policy, "policy")
    a1, a2, b = (Rules(policy, Party(name, {}), PAIR[1]) for name in ("a1", "a2", "b"))
    assert a1.pool is a2.pool
    assert (granted(a1), granted(b), granted(a2)) == (("a",), (), ("a",))


def test_rules_that_cannot_come_again_leave_nothing_behind():
    deny = {"name": "deny", "match": {"requester": "b"}, "deny": {"tools": "b"}}
    allow = {"name": "all", "allow": {"tools": "*"}, "skill_tools": {"s": {"tools": "*"}}}
    stated = {"rules": [allow, deny]}
    policy, wish = convert(stated, Policy, "policy"), {"agent": "a", "want": {"tools": "a"}}
    gc.collect()
    before = set(_rules._IN_USE)
    assert capneg.decide(wish, {"agent": "coder", "tools": "a"}, stated).allows(tool="a")
    assert granted(
        Rules(policy, *PAIR, exchange_context=ExchangeContext("s", (Party("b", {}),)))
    ) == ("a",)
    gc.collect()
    assert set(_rules._IN_USE) == before
    exchange_context = ExchangeContext("s", (Party("c", {}),))
    assert (
        Rules(policy, *PAIR, exchange_context=exchange_context).pool
        is Rules(policy, *PAIR, exchange_context=exchange_context).pool
    )


def test_a_caller_that_changes_its_decision_changes_no_later_one():
    both = {"options": {"mode": ["safe"]}}
    request = convert({"agent": "planner"} | both, Request, "request")
    offer, rules = convert({"agent": "coder"} | both, Descriptor, "descriptor"), Rules(None, *PAIR)
    judge(request, offer, rules, 0).decision.agreed.options["mode"] = "unsafe"
    assert judge(request, offer, rules, 0).decision.agreed.options == {"mode": "safe"}


def test_a_part_is_not_taken_for_another_kind_tier_or_requirement():
    stated = {"agent": "coder", "tools": "a", "skills": "a", "features": "a"}
    offer, rules = convert(stated, Descriptor, "descriptor"), Rules(None, *PAIR)

    def met(**asked):
        request = convert({"agent": "planner"} | asked, Request, "request")
        findings = judge(request, offer, rules, 0).decision.findings
        return [(each.item, each.tier) for each in findings if each.code == "met"]

    assert met(want={"tools": "a"}) == [("tool:a", 0)]
    assert met(want={"skills": "a"}) == [("skill:a", 0)]
    assert met(require={"features": "a"}) == [("feature:a", 0)]
    later = {"require": {}, "want": {"tools": "a"}}
    assert met(require={"tools": "b"}, fallback=[later]) == [("tool:a", 1)]
