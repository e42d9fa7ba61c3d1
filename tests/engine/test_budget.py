"""Easy problems of any size are solved. Hard ones are refused, at the same point every time."""

import itertools
import json
import subprocess
import sys

import pytest

from capneg_schemas.scopes import DECISION_STEPS, Budget
from capneg_schemas.scopes.automaton import Automaton
from tests.support.documents import decide
from tests.support.processes import ROOT, environment
from tests.support.sweep import seeds


def pigeonhole(holes):
    options = {f"pigeon{n}": [f"hole{h}" for h in range(holes)] for n in range(holes + 1)}
    constraints = [
        {"conflict": [f"option:{one}={hole}", f"option:{other}={hole}"]}
        for one, other in itertools.combinations(options, 2)
        for hole in options[one]
    ]
    return {"options": options, "constraints": constraints}, {"options": options}


def hard_scope():
    # Whether some path escapes depends on its last 24 characters, in all their combinations.
    tail = "[ab]" * 24
    offered = ["/*[!ab]*", f"/*a{tail}", f"/*b{tail}", *("/" + "?" * n for n in range(1, 25))]
    return {"require": {"scope": {"read": "/*"}}}, {"scope": {"read": offered}}


def many_wildcards():
    wishes = [f"*{n}*x*" for n in range(3000)]
    return {"want": {"tools": wishes}}, {"tools": [f"tool{n}" for n in range(3000)]}


@pytest.mark.parametrize("problem", [pigeonhole(12), hard_scope(), many_wildcards()])
def test_past_the_budget_the_request_is_refused_whatever_its_fallbacks(problem):
    request, offer = problem
    decision = decide(request | {"fallback": [{"require": {}, "want": {}}]}, offer)
    assert (decision.outcome, [f.code for f in decision.findings]) == ("rejected", ["too_complex"])


def test_large_ordinary_requests_fit_the_budget():
    folders = [f"/home/alice/work/monorepo/packages/service-{n}/src/**" for n in range(300)]
    rule = {"allow": {"tools": "*", "scope": {"read": "/home/**"}}, "deny": {"scope": "/**/.env"}}
    for needs in ({"scope": {"read": folders}}, {"tools": [f"tool_{n}" for n in range(5000)]}):
        assert decide({"require": needs}, needs, rule).outcome == "agreed"


def test_many_distinct_characters_do_not_multiply_the_uncharged_work(monkeypatch):
    masks, build = [], Automaton.entered_by
    monkeypatch.setattr(Automaton, "entered_by", lambda *a: masks.append(a[1]) or build(*a))
    wishes = ["/" + "".join(map(chr, range(0x4E00, 0x4F2C))), "/1" + "z" * 1000]
    request = {"want": {"scope": {"read": wishes}}, "forbid": "/q" + "z" * 1000}
    assert decide(request, {"scope": {"read": "/**"}}).outcome == "agreed"
    assert masks.count("z") < 10


def test_findings_are_bounded_in_number():
    request = {"want": {"tools": [f"t{n}" for n in range(10_000)]}}
    assert [f.code for f in decide(request).findings] == ["too_complex"]
    assert len(decide(request, {}, {"max_ttl": 1}).findings) == 101


def test_the_steps_taken_do_not_show_which_withheld_name_a_wildcard_matches(monkeypatch):
    spent = []

    def spend(budget, steps):
        spent.append(steps if budget.left == DECISION_STEPS else 0)

    monkeypatch.setattr(Budget, "spend", spend)

    def steps(pattern):
        spent.clear()
        decide({"want": {"tools": pattern}}, {"tools": "payroll"}, {"allow": {"tools": "read_*"}})
        return sum(spent)

    assert steps("pay*") == steps("pax*") > 0


def test_a_small_impossible_problem_is_proved_impossible():
    assert [f.code for f in decide(*pigeonhole(4)).findings] == ["constraint"]


def test_a_dead_end_is_not_retried_under_each_unrelated_wish():
    request, offer = pigeonhole(3)
    features = [f"wish{n}" for n in range(2000)]
    request["constraints"] = [c | {"if": "feature:wish0"} for c in request["constraints"]]
    decision = decide(request | {"want": {"features": features}}, offer | {"features": features})
    assert set(decision.agreed.features) == set(features[1:])


@pytest.mark.sampled
def test_decisions_do_not_depend_on_the_process():
    count = seeds(100, full=300, few=20)
    program = (
        "import capneg, json; from tests.model.generate import scenario;"
        f"print(json.dumps([capneg.decide(*scenario(n)).to_dict() for n in range({count})]))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=ROOT, env=environment({"PYTHONHASHSEED": seed})
        )
        for seed in ("1", "2")
    }
    (output,) = outputs
    assert len(json.loads(output)) == count
