"""Grants from a real broker, verified with saved keys or with the broker."""

import asyncio
import json

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.hook.support import budgets
from tests.support.confirming import answer, waiting
from tests.support.proxy import proxy_to
from tests.support.stack import running_stack

READ = "Read", {"file_path": "README.md"}


@pytest.fixture
def ask(hook):
    return lambda *arguments, **members: asyncio.to_thread(hook, *arguments, **members)


@pytest.fixture
async def granting(join, project):
    provider, holder = await join("coder"), await join("planner-lead")
    offer = {"tools": ["read_file", "agent"], "scope": {"read": [f"{project}/**"]}}
    await provider.advertise({"agent": provider.name} | offer)
    grant = await holder.negotiate(provider.name, {"agent": holder.name, "require": offer})
    (project.parent / "session.grant").write_text(f"{grant.token}\n")
    return provider, holder, grant, ["--grant", project.parent / "session.grant"]


async def test_only_the_broker_tells_of_a_revocation(stack, granting, ask):
    provider, holder, grant, flags = granting
    offline = [*flags, "--jwks", stack.folder / "jwks.json"]
    online = [*offline, "--creds", stack.creds(provider.name)]
    for given in (offline, online):
        assert await ask(given, *READ) == ""
        assert "(not_granted)" in await ask(given, "Read", {"file_path": "../session.grant"})
    assert "provider's credentials" in await ask(
        [*flags, "--creds", stack.creds(holder.name)], *READ
    )
    await holder.revoke(grant.id)
    assert "(revoked)" in await ask(online, *READ)
    assert await ask(offline, *READ) == ""

    listed = stack.cli("audit", "calls", "--json").stdout
    calls = [call for call in json.loads(listed) if call.get("grant_id") == grant.id]
    assert [call.get("denied") for call in calls] == [None, "not_granted", "revoked"]
    assert calls[0]["items"] == ["tool:read_file", "read:README.md"]


async def test_saved_keys_refuse_a_forged_or_expired_grant(stack, granting, ask, monkeypatch):
    _, _, grant, flags = granting
    keys = ["--jwks", stack.folder / "jwks.json"]
    assert await ask(["--grant", grant.token, *keys], *READ) == ""
    assert "(bad_signature)" in await ask(["--grant", grant.token[:-4] + "AAAA", *keys], *READ)
    assert "not a JWKS" in await ask([*flags, "--jwks", stack.folder / "stack.json"], *READ)
    monkeypatch.setattr("capneg._hook.saved_keys.time", type("Clock", (), {"time": lambda: 4e9}))
    assert "(expired)" in await ask([*flags, *keys], *READ)


async def test_a_subagent_holds_a_delegated_grant(stack, granting, ask, project, tmp_path):
    provider, holder, grant, flags = granting
    (tester,) = await stack.enrol("tester")
    part = {"require": {"tools": ["read_file"], "scope": {"read": [f"{project}/src/**"]}}}
    child = await holder.delegate(grant, tester, part)
    (tmp_path / "Explore.grant").write_text(child.token)
    flags += ["--creds", stack.creds(provider.name), "--subagents", tmp_path]
    start, inside = (
        ("Agent", {"subagent_type": "Explore"}),
        {"agent_id": "a", "agent_type": "Explore"},
    )
    assert await ask(flags, *start) == ""
    assert await ask(flags, "Read", {"file_path": "src/app.py"}, **inside) == ""
    assert "(not_granted)" in await ask(flags, *READ, **inside)
    await holder.revoke(child.id)
    assert "(revoked)" in await ask(flags, *start)


@pytest.mark.environment
async def test_the_audit_shows_the_paths_that_a_rule_checks(stack, join, planner, ask, project):
    provider = await join("coder")
    offer = {"tools": ["Publish"], "scope": {"read": [f"{project}/**"]}}
    await provider.advertise({"agent": provider.name} | offer)
    stated = {"arguments": {"Publish": {"files": {"path": "read"}}}}
    grant = await planner.negotiate(provider.name, {"agent": planner.name, "want": offer} | stated)
    files = [f"{project}/README.md", f"{project}/src/app.py"]
    flags = ["--grant", grant.token, "--creds", stack.creds(provider.name)]
    await ask(flags, "Publish", {"files": files})
    calls = json.loads(stack.cli("audit", "calls", "--json").stdout)
    (items,) = (call["items"] for call in calls if call.get("grant_id") == grant.id)
    assert items[:3] == ["tool:Publish", *(f"read:{each}" for each in files)]


async def test_a_large_agreement_needs_the_broker(stack, join, planner, ask):
    provider = await join("coder")
    tools = [f"mcp__server__tool_number_{n}" for n in range(200)]
    await provider.advertise({"agent": provider.name, "tools": tools})
    grant = await planner.negotiate(provider.name, {"agent": planner.name, "want": {"tools": "*"}})
    flags = ["--grant", grant.token, "--jwks", stack.folder / "jwks.json"]
    assert "(not_loaded)" in await ask(flags, tools[0])
    assert await ask([*flags, "--creds", stack.creds(provider.name)], tools[0]) == ""


async def test_a_broker_out_of_reach_blocks(stack, granting, ask, monkeypatch):
    provider, _, _, flags = granting
    async with proxy_to(stack.info["nats_url"]) as proxy:
        monkeypatch.setenv("CAPNEG_NATS_URL", proxy.url)
    reason = await ask([*flags, "--creds", stack.creds(provider.name)], *READ)
    assert "(bus_unavailable)" in reason


async def test_a_provider_may_have_its_own_key(stack, planner, ask, project):
    own, name, key = Ed25519PrivateKey.generate(), "coder-of-the-hook", project / "own.pem"
    key.write_bytes(
        own.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    )
    public = own.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    await asyncio.to_thread(
        stack.command, "enroll", name, "--public-key", "-", input=public.decode()
    )
    scope = {"read": [f"{project}/**"], "write": [f"{project}/**"]}
    offer = {"tools": ["read_file", "write_file"], "scope": scope}
    async with stack.connect(name, key=key) as provider:
        await provider.advertise({"agent": name} | offer)
        grant = await planner.negotiate(name, {"agent": planner.name, "require": offer})
        flags = ["--grant", grant.token, "--creds", stack.creds(name), "--key", key]
        assert await ask(flags, *READ) == ""
        assert "(not_granted)" in await ask(flags, "Read", {"file_path": "own.pem"})
        assert "(protected)" in await ask(flags, "Write", {"file_path": "own.pem"})


ISSUE = "mcp__github__get_issue"
SEARCH = "WebSearch", {"query": "why"}
TERMS = {
    "want": {"tools": ["mcp__github__get_*", "web_search", "agent"]},
    "arguments": {"mcp__github__get_*": {"repo": {"one_of": ["api"]}}},
    "budgets": [{"tool": "mcp__github__get_*", "calls": 3}],
    "confirm": [{"tool": "web_*"}],
}


@pytest.fixture
async def restricted(join, tmp_path):
    """Negotiates, and saves the token where the hook's flags say."""
    provider, holder = await join("coder"), await join("planner-lead")
    tools = [ISSUE, "mcp__github__set_issue", "web_search", "agent"]
    await provider.advertise({"agent": provider.name, "tools": tools})

    async def negotiating(name="session", **terms):
        grant = await holder.negotiate(provider.name, {"agent": holder.name} | TERMS | terms)
        (tmp_path / f"{name}.grant").write_text(grant.token)
        return grant

    return provider, holder, negotiating, ["--grant", tmp_path / "session.grant"]


@pytest.mark.environment
async def test_saved_keys_count_on_disk_and_a_new_token_refills_nothing(stack, restricted, ask):
    _, _, negotiate, flags = restricted
    flags += ["--jwks", stack.folder / "jwks.json"]
    await negotiate()
    assert '"api"' in await ask(flags, ISSUE, {"repo": "web"})
    assert await ask(flags, *SEARCH) == "ask"
    assert [await ask(flags, ISSUE, {"repo": "api"}) for _ in range(3)] == [""] * 3
    await negotiate()
    assert f"capneg budgets --token {flags[1]} --reset" in await ask(flags, ISSUE, {"repo": "api"})
    budgets("--token", flags[1], "--reset")
    assert await ask(flags, ISSUE, {"repo": "api"}) == ""


@pytest.mark.environment
async def test_the_broker_counts_and_only_its_operator_confirms(stack, restricted, ask):
    provider, holder, negotiate, flags = restricted
    flags += ["--creds", stack.creds(provider.name)]
    await negotiate()
    assert '"api"' in await ask(flags, ISSUE, {"repo": "web"})
    assert "(not_granted)" in await ask(flags, "mcp__github__set_issue", {"repo": "api"})
    assert [await ask(flags, ISSUE, {"repo": "api"}) for _ in range(3)] == [""] * 3
    assert "(over_budget)" in await ask(flags, ISSUE, {"repo": "api"})

    assert "(needs_confirmation)" in await ask(flags, *SEARCH)
    (asked,) = await waiting(stack, holder)
    assert asked["arguments"] == SEARCH[1]
    await answer(stack, asked["id"])
    assert "(needs_confirmation)" in await ask(flags, *SEARCH, cwd="/elsewhere")
    assert await ask(flags, *SEARCH) == ""
    assert "(needs_confirmation)" in await ask(flags, *SEARCH)


@pytest.mark.environment
@pytest.mark.parametrize("is_delegated", [True, False])
async def test_a_budget_shared_with_a_subagent_is_spent_once(
    stack, restricted, ask, tmp_path, is_delegated
):
    provider, holder, negotiate, flags = restricted
    flags += ["--creds", stack.creds(provider.name), "--subagents", tmp_path]
    if is_delegated:
        (tester,) = await stack.enrol("tester")
        child = await holder.delegate(await negotiate(), tester, {"want": {"tools": [ISSUE]}})
        (tmp_path / "Explore.grant").write_text(child.token)
    else:
        for name in ("session", "Explore"):
            await negotiate(name, budgets=[{"calls": 3, "per": "1d"}])
    call, inside = (ISSUE, {"repo": "api"}), {"agent_id": "a", "agent_type": "Explore"}
    assert [await ask(flags, *call, **inside) for _ in range(2)] == ["", ""]
    assert await ask(flags, *call) == ""
    assert "(over_budget)" in await ask(flags, *call, **inside)


@pytest.mark.environment
async def test_grants_that_cannot_be_settled_together_spend_nothing(
    stack, restricted, ask, tmp_path
):
    provider, _, negotiate, flags = restricted
    flags += ["--creds", stack.creds(provider.name), "--subagents", tmp_path]
    grants = [await negotiate(name) for name in ("session", "Explore")]
    reason = await ask(flags, ISSUE, {"repo": "api"}, agent_id="a", agent_type="Explore")
    assert "(unenforceable)" in reason
    assert "delegate" in reason
    assert [(await grant.budgets())[0].left for grant in grants] == [3, 3]


@pytest.mark.environment
async def test_saved_keys_count_a_childs_calls_with_its_parents(stack, restricted, ask):
    _, holder, negotiate, flags = restricted
    keys, call = ["--jwks", stack.folder / "jwks.json"], (ISSUE, {"repo": "api"})
    (tester,) = await stack.enrol("tester")
    child = await holder.delegate(await negotiate(), tester, {"want": {"tools": [ISSUE]}})
    parent, delegated = [*flags, *keys], ["--grant", child.token, *keys]
    assert [await ask(each, *call) for each in (parent, delegated, parent)] == [""] * 3
    for each in (parent, delegated):
        assert "(over_budget)" in await ask(each, *call)
    budgets("--token", child.token, "--reset")
    assert await ask(delegated, *call) == ""


@pytest.mark.environment
async def test_a_holder_cannot_waive_the_question_for_its_child(ask, project, tmp_path):
    want = {"tools": ["bash"], "scope": {"read": [f"{project}/src/**"]}}
    commands = "sh -c 'cat .env'", "cat README.md", "pytest --debug=a", "npm test", "cat src/app.py"
    terms = {"want": want, "arguments": {"bash": {"command": {"command": [*commands]}}}}
    # The shared stack's policy grants no plain `bash`.
    policy = {"rules": [{"name": "all", "allow": want, "max_delegation_depth": 1}]}
    with running_stack(tmp_path, policy) as stack:
        coder, planner, tester = await stack.enrol("coder", "planner", "tester")
        async with stack.connect(coder) as provider, stack.connect(planner) as holder:
            await provider.advertise({"agent": coder} | want)
            parent = await holder.negotiate(coder, {"agent": planner} | terms)
            child = await holder.delegate(parent, tester, terms)
            for keys in (["--jwks", stack.folder / "jwks.json"], ["--creds", stack.creds(coder)]):
                for grant, asked in ((parent, 0), (child, 3)):
                    flags = ["--grant", grant.token, *keys]
                    answers = [await ask(flags, "Bash", {"command": each}) for each in commands]
                    assert answers == ["ask"] * asked + [""] * (5 - asked)
