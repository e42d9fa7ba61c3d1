"""Restrictions on calls through delegations and exchanges: replay, `policy test` and `suggest`."""

import contextlib
import json

import httpx
import pytest

from capneg_ops.policy.suggest.statements import shape_in
from tests.gateway.callers import Caller, asking
from tests.gateway.fronts import served, stateless
from tests.gateway.http_mcp import http_mcp
from tests.gateway.scripted_mcp import STATELESS, Script, taking
from tests.support.guards import denial, verdict
from tests.support.stack import running_stack

pytestmark = pytest.mark.environment

SECRET = "Zq7xK2mPw9Lr4Tv8"
WISH = {"want": {"tools": ["*"], "skills": ["*"]}}
KEPT = {
    "name": "kept",
    "max_delegation_depth": 1,
    "arguments": {"refund": {"amount": {"max": 5000}, "*": "any"}},
    "budgets": [{"tool": "wipe", "calls": 3, "per": 3600}],
    "confirm": [{"tool": "wipe"}],
}
OPEN = {"name": "open", "allow": WISH["want"], "skill_tools": {"review": {"tools": ["*"]}}}


def refund(amount, host="shop.example"):
    arguments = {
        "amount": amount,
        "receipt": f"https://{host}/{SECRET}?key={SECRET}",
        "to": [f"{SECRET}@acme.example"],
        "note": f"pay {SECRET}",
        "details": {SECRET: SECRET},
    }
    return {"tool": "refund", "arguments": arguments}


async def grants(planner, tester, reviewer, shop):
    own = {"agent": planner.name, "arguments": {"refund": {"force": "absent", "*": "any"}}} | WISH
    grant = await planner.negotiate(shop.name, own)
    task = await planner.negotiate(reviewer.name, own)
    child = await planner.delegate(grant, tester.name, WISH)
    return grant, child, await reviewer.exchange(task, shop.name, WISH, skill="review")


async def test_a_policy_is_tried_suggested_and_set(tmp_path):
    async with contextlib.AsyncExitStack() as held:
        policy = {"rules": [OPEN, KEPT]}
        stack = held.enter_context(running_stack(tmp_path, policy, "--workers", "1"))
        names = await stack.enrol("planner", "tester", "reviewer", "shop")
        agents = [await held.enter_async_context(stack.connect(name)) for name in names]
        planner, tester, reviewer, shop = agents
        await shop.advertise({"agent": shop.name, "tools": ["refund", "wipe"]})
        await reviewer.advertise({"agent": reviewer.name, "skills": ["review"]})
        grant, child, fetched = await grants(*agents)
        guard = await shop.guard()
        calls = [(grant, refund(n)) for n in range(2, 22)]
        calls += [(child, refund(700, "child.example")), (fetched, refund(3, "fetched.example"))]
        assert {verdict(guard, each, **call) for each, call in calls} == {"allowed"}
        assert verdict(guard, grant, tool="refund", arguments={SECRET: SECRET}) == "not_granted"
        await guard.close()

        listed = stack.command("audit", "calls").stdout
        assert listed.count("https://shop.example/") == 20
        for path in (path for path in tmp_path.rglob("*") if path.is_file()):
            assert SECRET.lower().encode() not in path.read_bytes().lower(), path
        assert SECRET.lower() not in listed.lower()
        assert "4 same" in stack.command("replay").stdout
        exported = stack.command("replay", child.id, "--export", tmp_path / "case").stdout
        assert "it cannot be told of the parent grant" in exported
        assert "3 calls for wipe in any 1h" in stack.command("grants").stdout

        strict = {"name": "strict", "match": {"requester": planner.name}}
        strict["arguments"] = {"refund": {"amount": {"max": 15}, "*": "any"}}
        candidate = json.dumps({"rules": [OPEN, KEPT, strict]})
        shown = stack.command("policy", "test", "-", input=candidate, code=1).stdout
        assert "loses    calls of refund whose amount is not a number from 0 to 15" in shown
        tried = stack.command("policy", "test", "-", "--json", input=candidate, code=1)
        found = json.loads(tried.stdout)
        assert found["narrow"] == 4
        assert {
            (each["requester"], each["provider"]): (each["denied_calls"], each["doubtful_calls"])
            for each in found["groups"]
        } == {
            (planner.name, shop.name): (0, 11),
            (tester.name, shop.name): (1, 0),
            (planner.name, reviewer.name): (0, 0),
            (reviewer.name, shop.name): (0, 0),
        }
        revoked = {each for group in found["revoked"] for each in group["ids"]}
        assert len(revoked) == 4
        assert revoked > {grant.id, child.id, fetched.id}
        wider = stack.command("policy", "test", "-", input=json.dumps({"rules": [OPEN]}), code=1)
        assert "gains    unconfirmed calls of wipe" in wider.stdout
        assert f"revoke   {planner.name}" not in wider.stdout

        suggestion = json.loads(stack.command("policy", "suggest", "--json").stdout)["policy"]
        assert suggestion["rules"][-1] == KEPT
        rule = next(
            r for r in suggestion["rules"] if r["name"] == f"{planner.name}-uses-{shop.name}"
        )
        hosts = [f"https://{host}.example/" for host in ("child", "fetched", "shop")]
        assert rule["arguments"]["refund"] == {
            "amount": {"max": 1000},
            "details": "any",
            "note": {"max_length": 256},
            "receipt": {"url": hosts},
            "to": {"email": ["*@acme.example"]},
        }
        stack.command("policy", "set", "-", input=json.dumps(suggestion))
        guard = await shop.guard()
        await denial(guard, child, **calls[0][1])
        renewed = dict(zip((grant.id, child.id, fetched.id), await grants(*agents), strict=True))
        assert {verdict(guard, renewed[each.id], **call) for each, call in calls} == {"allowed"}
        for each in renewed.values():
            assert verdict(guard, each, **refund(5, "other.example")) == "not_granted"


@pytest.mark.parametrize("flags", [(), ("--observe",)])
async def test_a_gateway_records_shapes_and_no_secret(stack, planner, tmp_path, caplog, flags):
    script = Script(tmp_path)
    script.set(pages=[[taking("get", url="string", unit={"enum": ["kg", "lb"]}, n="number")]])
    stated = {"arguments": {"get": {"n": {"max": 5}, "*": "any"}}}
    given = {"url": f"https://a.example/{SECRET}", "unit": "kg", SECRET: SECRET}
    with http_mcp(script) as site:
        async with (
            served(stack, "--upstream", site.url, *flags) as (provider, _),
            httpx.AsyncClient(trust_env=False, timeout=30) as http,
        ):
            request = asking(planner, STATELESS) | stated
            client = Caller(http, await planner.negotiate(provider, request))
            for n in (2, 70):
                await client.ask(
                    "tools/call", name="get", arguments=given | {"n": n}, **stateless()
                )
    calls = json.loads(stack.command("audit", "calls", "--json").stdout)
    shapes = [shape_in(each["items"]) for each in calls if each["provider"] == provider]
    assert [each.data["n"]["max"] for each in shapes if each] == ([10, 100] if flags else [10])
    assert shapes[0].data == {
        "*": "any",
        "n": {"min": 1, "max": 10},
        "unit": {"max_length": 16, "one_of": ["kg"]},
        "url": {"max_length": 64, "url": ["https://a.example/"]},
    }
    assert SECRET not in json.dumps(calls) + caplog.text
