"""What is kept between decisions changes neither a verdict nor its steps."""

from msgspec.structs import replace

import capneg
from capneg.engine import Errand, Party, Rules, _pool, _reuse, judge
from capneg_schemas.budget import Budget
from capneg_schemas.convert import convert
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.policy import Policy
from tests.model.generate import scenario
from tests.support.sweep import seeds

PAIR = Party("planner", {}), Party("coder", {})
KINDS = Request, Descriptor, Policy


def documents(seed):
    """Without paths, which nothing is reused of."""
    request, offer, policy = scenario(seed)
    for tier in (request, *request.get("fallback", ())):
        for part in ("require", "want"):
            tier.get(part, {}).pop("scope", None)
    stated = zip((request, offer, policy), KINDS, strict=True)
    return [data and convert(data, kind, "document") for data, kind in stated]


def neighbours(document, other):
    """The document with each of its fields in turn taken from the other."""
    for name in document.__struct_fields__:
        if (theirs := getattr(other, name)) != getattr(document, name):
            yield replace(document, **{name: theirs})


def test_a_decision_after_a_similar_one_is_as_it_would_be_alone(monkeypatch):
    spent, spend, hits = [], Budget.spend, 0
    monkeypatch.setattr(Budget, "spend", lambda b, steps: spent.append(steps) or spend(b, steps))

    def outcome(*case):
        spent.clear()
        return judge(*case, 0), sum(spent)

    for seed in range(seeds(12, full=300)):
        (request, offer, policy), others = documents(seed), documents(seed + 1000)
        rules = Rules(policy, *PAIR)
        cases = [(each, offer, rules) for each in neighbours(request, others[0])]
        cases += [(request, each, rules) for each in neighbours(offer, others[1])]
        cases += [(request, offer, Rules(each, *PAIR)) for each in (others[2], None)]
        for case in cases:
            _reuse._PARTS.clear()
            alone, charges = outcome(*case), len(spent)
            _reuse._PARTS.clear()
            outcome(request, offer, rules)
            assert outcome(*case) == alone, seed
            hits += len(spent) < charges
    assert hits > 50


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
    assert granted(Rules(policy, *PAIR, errand=Errand("s"))) == ()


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
    before = set(_pool._POOLS), set(_reuse._PARTS)
    assert capneg.decide(wish, {"agent": "coder", "tools": "a"}, stated).allows(tool="a")
    assert granted(Rules(policy, *PAIR, errand=Errand("s", (Party("b", {}),)))) == ("a",)
    assert (set(_pool._POOLS), set(_reuse._PARTS)) == before
    errand = Errand("s", (Party("c", {}),))
    assert Rules(policy, *PAIR, errand=errand).pool is Rules(policy, *PAIR, errand=errand).pool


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
