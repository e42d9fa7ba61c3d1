"""Arguments, budgets and confirmation against a brute-force model, on seeded negotiations.

For a longer run, set CALL_SEEDS.
"""

import collections
import copy
import functools
import itertools
import os

import msgspec
import pytest

from capneg import engine
from capneg_schemas.calls import check_call
from capneg_schemas.decision import Agreement, holds
from capneg_schemas.documents import Descriptor, Policy, Request, convert
from capneg_schemas.encoding import encode, plain
from capneg_schemas.errors import Denied
from tests.model import arguments as model
from tests.model.changes import with_changes
from tests.model.decision import tiers
from tests.model.generate_calls import CALLED, ENTRIES, KINDS, OFFERED, PATTERNS, VALUES, Dice
from tests.model.names import covers
from tests.model.policy import Rules
from tests.support.documents import decide
from tests.support.sweep import FEW_SEEDS, needs_usual_seeds, seeds

pytestmark = pytest.mark.sampled

SEEDS = range(int(os.environ.get("CALL_SEEDS", seeds(180, full=1000, few=4))))
NOW = 1_800_000_000

Scene = collections.namedtuple("Scene", "seed dice inputs verdict")


def rules_of(policy, requester, provider, **more):
    parties = engine.Party(requester, {}), engine.Party(provider, {})
    return engine.Rules(convert(policy, Policy, "policy"), *parties, **more)


def offer_of(descriptor):
    return convert(descriptor, Descriptor, "descriptor")


def judged(request, descriptor, policy, offer=None, **more):
    rules = rules_of(policy, request["agent"], descriptor["agent"], **more)
    offer = offer or offer_of(descriptor)
    return engine.judge(convert(request, Request, "request"), offer, rules, NOW)


@functools.cache
def scene(seed):
    dice = Dice(seed)
    skills = dice.some(["review"], 0, 1)
    inputs = dice.request("planner", skills), dice.descriptor("coder"), dice.policy()
    return Scene(seed, dice, inputs, judged(*inputs))


def scenes(*, exact=False, granted=False):
    found = (each for each in map(scene, SEEDS) if not (exact and each.dice.kind == "mixed"))
    return [each for each in found if each.verdict.decision.agreed or not granted]


def documents(request, descriptor, policy):
    return [request, descriptor, *Rules(request, descriptor, policy).matching]


def called(tools):
    return [tool for tool in CALLED if {tool, tool.partition(":")[0]} & set(tools)]


def expected(calls, request, descriptor, policy):
    """The outcome, the tier, the tools, and for each tool who cuts down what the request states."""
    rules = Rules(request, descriptor, policy)
    others = {"provider": [descriptor], "policy": rules.matching}

    def passing(tool, stating):
        return calls.passing(model.statements_on(tool, stating))

    for number, tier in enumerate(tiers(request)):
        required = tier["require"]["tools"]
        allowed = {
            wish: [
                tool
                for tool in (OFFERED if "*" in wish else [wish])
                if covers("tools", wish, tool) and rules.permits("tools", tool)
            ]
            for wish in required + tier["want"]["tools"]
        }
        asked = set().union(*allowed.values())
        tools = {tool for tool in asked if passing(tool, documents(request, descriptor, policy))}
        if not tools >= set(required):
            continue
        cuts = {
            (tool, who)
            for tool in called(tools)
            for who, stating in others.items()
            if model.statements_on(tool, [request])
            and passing(tool, [request]) & ~passing(tool, stating)
        }
        unmet = any(tools.isdisjoint(names) for names in allowed.values())
        unmet |= any(model.statements_on(tool, [request]) for tool in asked - tools)
        return "partial" if number or unmet or cuts else "agreed", number, sorted(tools), cuts
    return "rejected", None, None, set()


def assert_held_to_exactly(agreed, calls, stating, seed):
    """Each call passes, waits for a person and is counted just as the documents say."""
    unmetered = msgspec.structs.replace(agreed, budgets=())
    for tool in called(agreed.tools):
        passing = calls.passing(model.statements_on(tool, stating))
        exempt = calls.passing(model.exemptions_on(tool, stating))
        for place, call in enumerate(calls.calls):
            try:
                dues = check_call(unmetered, tool, call)
                verdict = "confirm" if dues else "pass"
            except Denied:
                verdict = "deny"
            due = (
                "deny" if not passing >> place & 1 else "pass" if exempt >> place & 1 else "confirm"
            )
            assert verdict == due, (seed, tool, call)
        held = {(each.tool, each.sum, each.per, each.most) for each in budgets_due(agreed, tool)}
        assert held == set(model.budgets_on(tool, stating)), (seed, tool)


def budgets_due(agreed, tool):
    dues = check_call(msgspec.structs.replace(agreed, arguments={}), tool, {"amount": 1})
    return dues.budgets if dues else ()


@needs_usual_seeds
def test_the_scenarios_have_every_case_in_number():
    decisions = [each.verdict.decision for each in scenes()]
    seen = collections.Counter(each.outcome for each in decisions)
    seen.update(f"tier {each.tier}" for each in decisions)
    seen.update(finding.code for each in decisions for finding in each.findings)
    cases = ["agreed", "partial", "rejected", "tier 1", "no_arguments_pass", "not_offered"]
    assert all(seen[case] >= 4 for case in [*cases, "policy_denied", "unused"]), seen


def test_a_call_passes_exactly_if_it_passes_each_partys_own_statements():
    for seed, dice, inputs, verdict in scenes(granted=True):
        # As a guard has it, from a token.
        agreed = msgspec.json.decode(encode(verdict.decision.agreed), type=Agreement)
        assert encode(agreed) == encode(verdict.decision.agreed), seed
        assert_held_to_exactly(agreed, dice.calls, documents(*inputs), seed)


@pytest.mark.parametrize("key", ENTRIES)
def test_any_two_entries_are_intersected_exactly(key):
    for pair in itertools.product(ENTRIES[key], repeat=2):
        asked, offered = ({"arguments": {"t": {"x": {key: [entry]}}}} for entry in pair)
        decision = decide(asked | {"want": {"tools": "t"}}, offered | {"tools": "t"})
        for value in VALUES[key]:
            is_due = all(model.TEXT_RULES[key](entry, value) for entry in pair)
            assert decision.allows(tool="t", arguments={"x": value}) == is_due, (pair, value)


def test_the_outcome_the_tools_and_who_cuts_are_as_the_model_says():
    for seed, dice, inputs, verdict in scenes(exact=True):
        decision = verdict.decision
        outcome, tier, tools, cuts = expected(dice.calls, *inputs)
        granted = decision.agreed and list(decision.agreed.tools)
        assert (decision.outcome, decision.tier, granted) == (outcome, tier, tools), seed
        reported = {
            (tool, who)
            for finding in decision.findings
            if finding.tier == tier and finding.code != "unused"
            for tool in called(tools or [])
            if model.is_like(finding.item, f"arguments:{tool}")
            for who in finding.who
        }
        assert {each for each in reported if not each[0].endswith(":git")} <= cuts, seed
        assert {who for _, who in reported} == {who for _, who in cuts}, seed
        assert {each for each in cuts if ":" not in each[0]} <= reported, seed


def test_with_mixed_kinds_no_usable_tool_is_withheld_and_no_cut_is_missed():
    for seed, dice, inputs, verdict in scenes():
        decision = verdict.decision
        outcome, tier, tools, _ = expected(dice.calls, *inputs)
        if tools is not None:
            assert decision.agreed, seed
            assert decision.tier <= tier, seed
            assert decision.tier < tier or set(tools) <= set(decision.agreed.tools), seed
            if decision.outcome == "agreed" and list(decision.agreed.tools) == tools:
                assert outcome == "agreed", seed


def test_a_wildcard_is_said_to_stand_only_for_what_is_granted():
    for seed, _, _, verdict in scenes(granted=True):
        decision = verdict.decision
        for finding in decision.findings:
            if finding.message.startswith("stands for "):
                named = finding.message.removeprefix("stands for ").split(", ")
                assert set(named) <= set(decision.agreed.tools), seed


def test_a_findings_changes_fix_it_and_take_nothing_from_any_tool():
    fixed = collections.Counter()
    for seed, dice, inputs, verdict in scenes():
        for finding in plain(verdict.decision)["findings"]:
            changes = finding.get("changes", [])
            if not any(change["path"][0] == "arguments" for change in changes):
                continue
            changed = with_changes(inputs, changes)
            for before, after in zip(documents(*inputs), documents(*changed), strict=True):
                for pattern, statement in before.get("arguments", {}).items():
                    widened = dice.calls.passing([after["arguments"][pattern]])
                    assert not dice.calls.passing([statement]) & ~widened, (seed, finding)
            alone = tiers(changed[0])[finding["tier"]] | {"fallback": []}
            after = judged(alone, *changed[1:]).decision
            left = [(each.item, each.code) for each in after.findings]
            assert (finding["item"], finding["code"]) not in left, (seed, finding)
            if after.agreed and (tool := finding["item"].partition(":")[2]) in OFFERED:
                assert tool in after.agreed.tools, (seed, finding)
            fixed[finding["code"], bool(finding["tier"])] += 1
    assert FEW_SEEDS or len(fixed) == 6, fixed


def test_the_requester_learns_nothing_of_rules_or_of_a_withheld_tool():
    for seed, _, (request, descriptor, policy), verdict in scenes():
        for finding in verdict.disclosed:
            assert (finding.rule, finding.changes) == (None, ()), seed
            assert "policy" not in finding.who or finding.item.startswith("arguments:"), seed
            assert "rule-" not in f"{finding.message} {finding.fix}", seed
        if policy["rules"][0]["deny"]["tools"]:
            lacking = descriptor | {
                "tools": OFFERED[:-1],
                "arguments": {k: v for k, v in descriptor["arguments"].items() if k != "payroll"},
                **{
                    key: [each for each in descriptor[key] if each.get("tool") != "payroll"]
                    for key in ("budgets", "confirm")
                },
            }
            if "p*" not in str(descriptor):
                seen = judged(request, lacking, policy).for_requester("id")
                assert seen == verdict.for_requester("id"), seed


def test_replicas_and_an_answer_hold_together_and_can_be_read_back():
    for seed in SEEDS[::2]:
        dice = Dice(seed)
        *replicas, answer = descriptors = [dice.descriptor("coder") for _ in range(4)]
        offer = engine.meet(offer_of(answer), engine.pool(list(map(offer_of, replicas))))
        assert encode(offer_of(plain(offer))) == encode(offer), seed
        request = dice.request("planner")
        if agreed := judged(
            request, answer, {"rules": dice.policy()["rules"][:1]}, offer
        ).decision.agreed:
            assert_held_to_exactly(agreed, dice.calls, [request, *descriptors], seed)


def for_exchange(descriptor, agreed):
    """Less what it states about only those of its tools that are not granted."""

    def is_kept(pattern):
        return pattern == "*" or any(model.applies(pattern, t) for t in called(agreed.tools))

    return {
        "arguments": {key: each for key, each in descriptor["arguments"].items() if is_kept(key)},
        "budgets": [each for each in descriptor["budgets"] if is_kept(each.get("tool", "*"))],
        "confirm": [each for each in descriptor["confirm"] if is_kept(each["tool"])],
    }


def test_a_child_is_held_to_all_that_its_ancestors_are():
    reached = collections.Counter()
    for seed in SEEDS[::2]:
        dice = Dice(seed)
        policy, descriptor = dice.policy(most=1), dice.descriptor("coder", most=1)
        stating, holders, first, parent = [], [], None, None
        for depth, name in enumerate(["planner", "tester", "writer", "coder"]):
            request = dice.request(name, ["review"] * (depth < 3))
            request["arguments"] = dict(list(request["arguments"].items())[:1])
            offer, context = offer_of(descriptor), None
            if name == "coder":
                stating = [for_exchange(d, first) if d is descriptor else d for d in stating]
                descriptor = dice.descriptor("tools", most=1)
                offer = offer_of(descriptor)
                context = engine.ExchangeContext(
                    "review", tuple(engine.Party(h, {}) for h in holders)
                )
                stating += (
                    r for h in holders for r in Rules({"agent": h}, descriptor, policy).matching
                )
            elif parent:
                offer = engine.meet(offer, engine.as_offer(parent, offer, NOW + 900))
            terms = {"parent": parent, "exchange_context": context}
            agreed = judged(request, descriptor, policy, offer, **terms).decision.agreed
            if agreed is None:
                break
            first = first or agreed
            stating += documents(request, descriptor, policy)
            assert_held_to_exactly(agreed, dice.calls, stating, seed)
            for tool in called(agreed.tools) if parent else ():
                assert context or holds(parent, "tool", tool), seed
                inherited = {each.for_child() for each in budgets_due(parent, tool)}
                assert inherited <= set(budgets_due(agreed, tool)), seed
            rules = rules_of(policy, name, descriptor["agent"], **terms)
            assert engine.excess(agreed, NOW + 60, offer_of(descriptor), rules, NOW) is None, seed
            parent, holders = agreed, [*holders, name]
            reached[depth] += bool(agreed.tools)
    assert FEW_SEEDS or all(reached[depth] >= 10 for depth in range(4)), reached


def changed(dice, descriptor, policy):
    """With one thing more: a new one, or one that is stated already under another pattern."""
    descriptor, policy = copy.deepcopy((descriptor, policy))
    document = dice.choice([descriptor, policy["rules"][0]])
    key = dice.choice(["arguments", "arguments", "budgets", "confirm"])
    stated = dice.choice([descriptor, *policy["rules"], dice.restrictions()]).get(key)
    pattern = dice.choice(PATTERNS)
    if key == "arguments":
        statement = dice.choice([*(stated or {}).values(), dice.statement()])
        document[key] = document.get(key, {}) | {pattern: statement}
    elif stated:
        edits = [{"tool": pattern}, {"calls": 3} if "calls" in stated[0] else {}]
        document[key] = [*document.get(key, []), stated[0] | dice.choice(edits)]
    return descriptor, policy


def is_too_broad(calls, agreed, before, now):
    for tool in called(agreed.tools):
        passing = calls.passing(model.statements_on(tool, before))
        exempt = passing & calls.passing(model.exemptions_on(tool, before))
        if passing & ~calls.passing(model.statements_on(tool, now)):
            return True
        if exempt & ~calls.passing(model.exemptions_on(tool, now)):
            return True
        if not model.keeps_within(model.budgets_on(tool, before), model.budgets_on(tool, now)):
            return True
    return False


def test_revalidation_ends_exactly_the_grants_that_are_now_too_broad():
    seen = collections.Counter()
    for seed, drawn, inputs, verdict in scenes(granted=True):
        request, *others = inputs
        agreed, calls = verdict.decision.agreed, drawn.calls
        dice = Dice(seed + len(KINDS) * 10**6)
        # An exchange can give any tool, and a `path` is compared without regard to the scope.
        is_inexact = agreed.skills or drawn.kind == "mixed"
        is_inexact = is_inexact or (drawn.kind == "path" and not drawn.has_paths)
        for descriptor, policy in [others, *(changed(dice, *others) for _ in range(8))]:
            rules = rules_of(policy, "planner", "coder")
            ended = engine.excess(agreed, NOW + 60, offer_of(descriptor), rules, NOW)
            now = documents(request, descriptor, policy)[1:]
            is_due = is_too_broad(calls, agreed, documents(*inputs), now)
            may_err = is_inexact and [descriptor, policy] != others
            assert bool(ended) == is_due or (ended and may_err), (seed, ended, now)
            seen[is_due] += 1
    assert FEW_SEEDS or min(seen[True], seen[False]) > 100, seen
