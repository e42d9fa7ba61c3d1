"""One decision leaves nothing behind that could change another."""

import gc
import random
import weakref

from capneg.engine import ExchangeContext, Party, Rules, _judge, _parts, expand, judge, judge_within
from capneg_schemas.documents import Descriptor, Policy, Request, convert
from capneg_schemas.memo import Memo
from capneg_schemas.scopes import Budget
from tests.model.generate import scenario
from tests.support.sweep import seeds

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


def test_what_is_worked_out_from_a_policy_goes_with_it():
    deny = {"name": "deny", "match": {"requester": "b"}, "deny": {"tools": "b"}}
    allow = {"name": "all", "allow": {"tools": "*"}, "skill_tools": {"s": {"tools": "*"}}}
    policy = convert({"rules": [allow, deny]}, Policy, "policy")
    exchange_context = ExchangeContext("s", (Party("b", {}),))
    rules = Rules(policy, *PAIR, exchange_context=exchange_context)
    assert granted(rules) == granted(rules) == ("a",)
    assert rules.pool is Rules(policy, *PAIR, exchange_context=exchange_context).pool
    pool = weakref.ref(rules.pool)
    del rules, policy
    gc.collect()
    assert pool() is None


def test_an_agent_whose_labels_change_is_matched_again():
    rule = {"name": "r", "match": {"requester_labels": {"team": "a"}}, "allow": {}}
    policy = convert({"rules": [rule]}, Policy, "policy")
    admitted = [Rules(policy, Party("x", {"team": team}), PAIR[1]).admit_pair for team in "aba"]
    assert admitted == [True, False, True]


def test_remembered_parts_change_neither_a_verdict_nor_its_steps(monkeypatch):
    budgets = []
    monkeypatch.setattr(_judge, "Budget", lambda *a: budgets.append(Budget(*a)) or budgets[-1])

    def outcome(steps, *inputs):
        budgets.clear()
        verdict = judge_within(steps, *inputs, 0)
        return verdict, verdict and [each.left for each in budgets[:3]]

    for seed in range(seeds(15, full=300, few=5)):
        request, offer, policy = scenario(seed)
        offer, policy = convert(offer, Descriptor, ""), policy and convert(policy, Policy, "")
        other, dice = scenario(seed + 1)[0] | {"agent": "planner-2"}, random.Random(seed)
        for key in ["agent", *dice.sample(sorted(other), min(3, len(other)))]:
            for stated in (request, request | {key: other[key]}):
                asking = expand(convert(stated, Request, ""), policy, "")
                inputs = asking, offer, Rules(policy, Party(asking.agent, {}), PAIR[1])
                steps = dice.choice([800, 3000, 500_000])
                if inputs[2].admit_pair:
                    with monkeypatch.context() as forgetful:
                        forgetful.setattr(_parts, "_PARTS", Memo(0))
                        fresh = outcome(steps, *inputs)
                    assert [outcome(steps, *inputs) for _ in range(2)] == [fresh, fresh]


def test_a_memo_stays_within_its_bytes():
    memo = Memo(100_000)
    for key in range(1000):
        assert memo.keep(key, "value", 1000) == memo[key]
        assert len(memo) <= 100
    memo.keep("huge", "value", 50_000)
    assert "huge" not in memo


def test_a_caller_that_changes_its_decision_changes_no_later_one():
    both = {"options": {"mode": ["safe"]}}
    request = convert({"agent": "planner"} | both, Request, "request")
    offer, rules = convert({"agent": "coder"} | both, Descriptor, "descriptor"), Rules(None, *PAIR)
    for _ in range(3):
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
