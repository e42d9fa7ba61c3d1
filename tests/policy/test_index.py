"""`policy check` on large policies, and the index that makes it so."""

import random

import pytest

from capneg.engine import Party
from capneg_ops.policy import check as lint
from capneg_ops.policy.check.context import shared
from capneg_ops.policy.check.index import AgentPattern, SideIndex
from capneg_schemas.documents import Policy, convert
from capneg_schemas.scopes import Budget

MATCHES = {
    "names": lambda n: {"requester": f"a{n}", "provider": f"p{n % 50}"},
    "beginnings": lambda n: {"requester": f"team{n}-*"},
    "ends": lambda n: {"provider": f"*-team{n}"},
    "labels": lambda n: {"requester_labels": {"team": f"t{n}"}},
}


def test_the_index_leaves_out_no_rule_that_matches():
    draw = random.Random(1)

    def pattern():
        return draw.choice(["", "x" * 70]) * (draw.random() < 0.1) + "".join(
            draw.choices("ab*", k=draw.randint(1, 4))
        )

    def side():
        names = tuple(pattern() for _ in range(draw.randint(1, 2)))
        return AgentPattern(
            names, {key: pattern() for key in draw.sample("kl", draw.randint(0, 2))}
        )

    sides = [side() for _ in range(150)]
    index, spared = SideIndex(sides), 0
    for ours in sides:
        party = Party(ours.names[0], ours.labels)
        some, whole = index.fitting(ours), index.fitting(ours, wholly=True)
        spared += len(sides) - some.bit_count()
        for place, theirs in enumerate(sides):
            assert some >> place & 1 or not shared(ours, theirs, Budget(100))
            assert whole >> place & 1 or not party.fits(*theirs)
    assert spared > len(sides) ** 2 / 4


@pytest.mark.parametrize(
    "side",
    [
        lambda n: AgentPattern((f"*-team{n}-*",), {}),
        lambda n: AgentPattern((f"*-production-*-t{n}-*",), {}),
        lambda n: AgentPattern(("*",), {"teams": f"*,t{n},*"}),
        lambda n: AgentPattern(("*",), {f"group{n}": "yes"}),
        lambda n: AgentPattern(("*",), {"env": "prod", f"group{n}": "yes"}),
    ],
)
def test_of_rules_that_all_overlap_only_those_that_cover_an_agent_are_tried(side):
    index = SideIndex([side(n) for n in range(300)])
    assert index.fitting(side(7)).bit_count() == 300
    assert index.fitting(side(7), wholly=True) == 1 << 7


@pytest.mark.parametrize("match", MATCHES.values(), ids=MATCHES)
def test_a_rule_takes_no_more_steps_for_rules_about_other_agents(monkeypatch, match):
    monkeypatch.setattr(lint, "STEPS_FOR_ONE", 250)
    rules = [
        {
            "name": f"r{n}",
            "match": match(n),
            "allow": {"tools": "read", "scope": {"read": f"/p/{n}"}},
        }
        for n in range(300)
    ]
    rules.append({"name": "late", "match": match(7), "deny": {"tools": "read"}})
    found = lint.check(convert({"rules": rules}, Policy, "policy"), 0)
    assert [(each.code, each.rule, each.others) for each in found] == [
        ("cancelled_allow", "r7", ("late",))
    ]
