"""The suggestion, once set, passes the recorded calls and denies what was not used."""

import contextlib
import json

import pytest

import capneg
from tests.support.commands import command
from tests.support.guards import verdict
from tests.support.stack import running_stack

SCOPE = {"read": ["/p/**"], "write": ["/p/**"]}
TOOLS = ["read_file", "write_file", "run_tests", "deploy", "lint"]
BASELINE = {
    "name": "baseline",
    "deny": {"scope": {"read": ["/**/.env"], "write": ["/**/.env"]}},
    "min_versions": {"mcp": "1.10"},
    "limits": {"bytes": 100},
    "max_ttl": 600,
    "max_delegation_depth": 1,
}
POLICY = {
    "rules": [
        {
            "name": "staff",
            "match": {"requester_labels": {"team": "r*"}},
            "allow": {"tools": ["*"], "skills": ["*"], "scope": SCOPE},
        },
        {"name": "serving", "skill_tools": {"review": {"tools": ["*"], "scope": SCOPE}}},
        BASELINE,
    ]
}
WISH = {"want": {"tools": ["*"], "skills": ["*"], "scope": SCOPE}}
ODD_PATH = "/p/[id]/{a,b}/é*.py"


async def work(planner, tester, reviewer, coder, silent):
    own = {"agent": planner.name, "require": {"tools": ["lint"]}} | WISH
    grant = await planner.negotiate(coder.name, own)
    child = await planner.delegate(grant, tester.name, WISH)
    task = await planner.negotiate(reviewer.name, {"agent": planner.name} | WISH)
    fetched = await reviewer.exchange(task, coder.name, WISH, skill="review")
    unseen = await planner.negotiate(silent.name, {"agent": planner.name} | WISH)
    calls = [
        (grant, {"tool": "write_file", "write": ODD_PATH}),
        (child, {"tool": "run_tests", "read": "/p/tests/a.py"}),
        (fetched, {"tool": "read_file", "read": "/p/src/b.py"}),
    ]
    return calls, task, unseen


async def test_the_suggestion_once_set(tmp_path):
    async with contextlib.AsyncExitStack() as held:
        stack = held.enter_context(running_stack(tmp_path, POLICY, "--workers", "1"))
        assert "admits nobody" in stack.command("policy", "suggest").stderr
        roles = ("planner", "tester", "reviewer", "coder", "silent", "idler")
        names = await stack.enrol(*roles, labels={"team": "red"})
        *agents, idler = [await held.enter_async_context(stack.connect(name)) for name in names]
        planner, _, reviewer, coder, silent = agents
        await coder.advertise({"agent": coder.name, "tools": TOOLS, "scope": SCOPE})
        await reviewer.advertise({"agent": reviewer.name, "skills": ["review", "translate"]})
        await silent.advertise({"agent": silent.name, "tools": ["search"]})
        idle = {"agent": idler.name, "require": {"tools": ["deploy"]}}
        await idler.negotiate(coder.name, idle)
        calls, task, _ = await work(*agents)
        guard, desk = await coder.guard(), await reviewer.guard()
        assert [verdict(guard, grant, **call) for grant, call in calls] == ["allowed"] * 3
        assert verdict(guard, calls[0][0], tool="deploy", read="/p/.env") == "not_granted"
        assert verdict(desk, task, skill="unknown") == "not_granted"
        await guard.close()
        await desk.close()

        shown = stack.command("policy", "suggest")
        report = json.loads(stack.command("policy", "suggest", "--json", "--keep-idle").stdout)
        assert "tool:lint (a request requires it" in shown.stderr
        assert "their requests would be rejected" in shown.stderr
        assert report["policy"]["rules"][-1] == BASELINE
        pairs = {(pair["requester"], pair["provider"]): pair for pair in report["pairs"]}
        assert pairs[idler.name, coder.name]["suggested"] == {"tools": ["deploy"]}
        main = pairs[planner.name, coder.name]
        assert main["calls"] == {"allowed": 1, "denied": 1, "observed": 0}
        assert main["kept"]["delegated"] == ["read:/p/tests/a.py", "tool:run_tests"]
        assert "tool:deploy" in main["unused"]
        command("policy", "check", "-", input=shown.stdout)
        stack.command("policy", "set", "-", input=shown.stdout)

        calls, task, unseen = await work(*agents)
        guard = await coder.guard()
        assert [verdict(guard, grant, **call) for grant, call in calls] == ["allowed"] * 3
        tools = [grant.decision.agreed.tools for grant, _ in calls]
        assert tools == [("lint", "run_tests", "write_file"), ("run_tests",), ("read_file",)]
        for grant, _ in calls:
            for unused in ({"tool": "deploy"}, {"read": "/p/a"}, {"write": "/p/i/a/é.py"}):
                assert verdict(guard, grant, **unused) == "not_granted"
        assert task.decision.agreed.skills == ("review",)
        assert unseen.decision.agreed.tools == ("search",)
        with pytest.raises(capneg.Rejected):
            await idler.negotiate(coder.name, idle)
