"""Restrictions on calls through delegations and exchanges: replay, `policy test` and `suggest`."""

import asyncio
import contextlib
import json
import shlex

import httpx
import pytest

from capneg_ops.policy.suggest.statements import shape_in
from tests.gateway.callers import Caller, asking
from tests.gateway.fronts import served, stateless
from tests.gateway.http_mcp import http_mcp
from tests.gateway.scripted_mcp import STATELESS, Script, taking
from tests.support.commands import command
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
        "receipt_url": f"https://{host}/{SECRET}?key={SECRET}",
        "to": [f"{SECRET}@acme.example"],
        "note": f"pay {SECRET}",
        "details": {SECRET: SECRET},
    }
    return {"tool": "refund", "arguments": arguments}


async def grants(planner, tester, reviewer, shop):
    own = {"agent": planner.name, "arguments": {"refund": {"force": "absent", "*": "any"}}} | WISH
    own |= {
        "budgets": [{"tool": "wi*", "calls": 99}],
        "confirm": [{"tool": "wipe", "unless": {"n": {"max": 1}}}],
    }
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
        for each in (child, fetched):
            exporting = "replay", each.id, "--json", "--export", tmp_path / each.id
            files = json.loads(stack.command(*exporting).stdout)["export"]
            assert "comes to the same terms" in files["caveat"]
            checked = json.loads(command(*shlex.split(files["command"])[1:], "--json").stdout)
            assert checked["agreed"]["arguments"]["refund"]["force"] == "absent"
            assert {"tool": "wi*", "calls": 99} in checked["agreed"]["budgets"]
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
            "receipt_url": {"url": hosts},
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


async def test_the_paths_that_a_rule_checks_are_recorded_tried_and_kept(tmp_path):
    wish = {"tools": ["note", "save", "pack"], "scope": {"read": ["/p/**"], "write": ["/p/**"]}}
    rule = {"name": "open", "allow": wish}
    async with contextlib.AsyncExitStack() as held:
        stack = held.enter_context(running_stack(tmp_path, {"rules": [rule]}, "--workers", "1"))
        names = await stack.enrol("one", "many", "shop")
        one, many, shop = [await held.enter_async_context(stack.connect(n)) for n in names]
        await shop.advertise({"agent": shop.name} | wish)
        request = {"want": wish, "arguments": {"note": {"file": {"path": "read"}}}}
        request["confirm"] = [{"tool": "save", "unless": {"file": {"path": "write"}}}]
        calls = [(one, "note", "/p/notes/a"), (one, "save", "/p/out/b")]
        calls += [(many, "note", [f"/p/{n}" for n in range(40)])]

        async def verdicts(calls):
            guard, found = await shop.guard(), []
            for agent, tool, file in calls:
                grant = await agent.negotiate(shop.name, request | {"agent": agent.name})
                found.append(verdict(guard, grant, tool=tool, arguments={"file": file}))
            await guard.close()
            return found

        assert await verdicts([*calls, (one, "note", "/etc/a")]) == ["allowed"] * 3 + [
            "not_granted"
        ]
        items = [c["items"] for c in json.loads(stack.command("audit", "calls", "--json").stdout)]
        paths = ["read:/p/notes/a", "write:/p/out/b", "read:/p/0", "read:/etc/a"]
        assert [each[1] for each in items] == paths
        assert len(items[2]) == 16

        denying = {"name": "no notes", "deny": {"scope": {"read": ["/p/notes/**"]}}}
        candidate = json.dumps({"rules": [rule, denying]})
        tried = stack.command("policy", "test", "-", "--json", input=candidate, code=1)
        assert sum(each["denied_calls"] for each in json.loads(tried.stdout)["groups"]) == 1

        suggestion = json.loads(stack.command("policy", "suggest", "--json").stdout)
        pairs = {each["requester"]: each for each in suggestion["pairs"]}
        scope = {"read": ["/p/notes/a"], "write": ["/p/out/b"]}
        assert pairs[one.name]["suggested"]["scope"] == scope
        assert "read:/p/**" in pairs[many.name]["kept"]["clipped"]
        stack.command("policy", "set", "-", input=json.dumps(suggestion["policy"]))
        assert await verdicts(calls) == ["allowed"] * 3


async def test_a_gateway_records_the_path_of_an_unless(stack, planner, tmp_path):
    script = Script(tmp_path)
    script.set(pages=[[taking("get", it="string")]])
    (overlay := tmp_path / "overlay.json").write_text(json.dumps({"scope": {"read": ["/p/**"]}}))
    (maps := tmp_path / "maps.json").write_text(json.dumps({"tools": {"get": {"it": "text"}}}))
    with http_mcp(script) as site:
        flags = "--upstream", site.url, "--overlay", overlay, "--paths", maps
        async with (
            served(stack, *flags) as (provider, _),
            httpx.AsyncClient(trust_env=False, timeout=30) as http,
        ):
            request = asking(planner, STATELESS)
            request["want"] = request.get("want", {}) | {"scope": {"read": ["/p/**"]}}
            request["confirm"] = [{"tool": "get", "unless": {"it": {"path": "read"}}}]
            client = Caller(http, await planner.negotiate(provider, request))
            await client.ask("tools/call", name="get", arguments={"it": "/p/a"}, **stateless())
    calls = json.loads(stack.command("audit", "calls", "--json").stdout)
    (call,) = (c for c in calls if c["provider"] == provider and "tool:get" in c["items"])
    assert (call.get("denied"), call["items"].count("read:/p/a")) == (None, 1)


async def test_a_token_alone_comes_with_its_warnings(stack, join, planner):
    shop = await join("coder")
    await shop.advertise({"agent": shop.name, "tools": ["refund"]})

    async def warnings(*tools, **stated):
        request = json.dumps({"agent": planner.name, "want": {"tools": tools}} | stated)
        words = "request", shop.name, "-", "--token"
        done = await asyncio.to_thread(stack.command, *words, input=request)
        assert done.stdout.count(".") == 2
        assert len(done.stdout.split()) == 1
        return done.stderr

    assert await warnings("refund") == ""
    assert "confirm:other: it matches no" in await warnings("refund", confirm=[{"tool": "other"}])
    assert (await warnings("refund", "wipe")).startswith("partial\n  warn      tool:wipe")
