"""Where a rule says so, a tool whose definition nobody approved is withheld."""

import pytest

from capneg import engine
from capneg_schemas.documents import Descriptor, Policy, Request, convert

PAIR = engine.Party("planner", {}), engine.Party("coder", {})


def offer_of(tools, digests):
    return convert({"agent": "coder", "tools": tools, "tool_digests": digests}, Descriptor, "")


def rules_of(unapproved, patterns="*", **more):
    rule = {"name": "careful", "allow": {"tools": "*"}, "approve_changes": patterns} | more
    policy = convert({"rules": [rule]}, Policy, "")
    return engine.Rules(policy, *PAIR, unapproved=frozenset(unapproved))


def verdict_on(rules, **asked):
    request = convert({"agent": "planner"} | asked, Request, "")
    return engine.judge(request, offer_of(["read", "write", "bash"], {}), rules, 0)


@pytest.mark.parametrize(
    ("tools", "digests", "approved", "waiting"),
    [
        (["a"], {"a": "1"}, {"a": "1", "gone": "1"}, {}),
        (["a"], {"a": "2"}, {"a": "1"}, {"a": "2"}),
        (["a", "b"], {"a": "1", "b": "1"}, {"a": "1"}, {"b": "1"}),
        (["a"], {}, {"a": "1"}, {"a": ""}),
        (["a"], {}, {}, {"a": ""}),
        (["a"], {}, {"a": ""}, {}),
        (["a"], {"a": "1"}, {"a": ""}, {"a": "1"}),
        (["a"], {"a": "1", "not_offered": "1"}, {"a": "1"}, {}),
        (["a:x"], {"a": "1"}, {"a": "1"}, {}),
        (["a:x"], {"a": "2"}, {"a": "1"}, {"a": "2"}),
        (["a:x"], {"a:x": "1"}, {"a": "1", "a:x": "1"}, {}),
        (["a"], {"a": "1"}, {"a": "1", "a:x": "1"}, {}),
        (["a:x"], {}, {"a": "1", "a:x": ""}, {"a": ""}),
        (["a"], {}, {"a": "", "a:x": "1"}, {"a:x": ""}),
        (["a", "a:x"], {"a": "1"}, {"a": "1", "a:x": "1"}, {"a:x": ""}),
        (["a", "a:x"], {"a": "1", "a:x": "2"}, {"a": "1", "a:x": "1"}, {"a:x": "2"}),
    ],
)
def test_what_waits_and_that_approving_it_settles_it(tools, digests, approved, waiting):
    offer = offer_of(tools, digests)
    assert engine.awaiting(offer, approved) == waiting
    assert engine.unapproved(offer, approved) == waiting.keys()
    assert not engine.unapproved(offer, approved | waiting)


@pytest.mark.parametrize(
    ("unapproved", "patterns", "tool", "granted"),
    [
        ("write", "*", "write", False),
        ("write", "*", "read", True),
        ("write", "re*", "write", True),
        ("write", [], "write", True),
        ("bash", "*", "bash:git", False),
        ("bash:git", "*", "bash", False),
        ("bash:git", "*", "bash:ls", True),
        ("bash", "bash:git", "bash", False),
        ("bash", "bash:git", "bash:ls", True),
    ],
)
def test_only_what_the_rule_names_is_withheld(unapproved, patterns, tool, granted):
    verdict = verdict_on(rules_of([unapproved], patterns), require={"tools": tool})
    assert verdict.decision.allows(tool=tool) == granted


def test_a_wildcard_says_what_it_left_out_and_how_to_approve_it():
    verdict = verdict_on(rules_of(["write", "bash"], deny={"tools": "bash"}), want={"tools": "*"})
    assert (verdict.decision.outcome, verdict.decision.agreed.tools) == ("partial", ("read",))
    (told,) = (finding for finding in verdict.disclosed if finding.severity != "ok")
    assert (told.code, told.item, told.rule) == ("needs_approval", "tool:write", None)
    assert told.fix.endswith("capneg approve coder write")


def test_a_live_grant_is_too_broad_once_its_tool_needs_approval():
    agreed = verdict_on(rules_of([]), require={"tools": "write"}).decision.agreed
    offer = offer_of(["read", "write"], {})
    assert engine.excess(agreed, 9, offer, rules_of(["read"]), 0) is None
    assert engine.excess(agreed, 9, offer, rules_of(["write"]), 0) == (
        "provider",
        "the approval of tool:write",
    )
