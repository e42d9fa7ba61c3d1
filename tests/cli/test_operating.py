"""The operator's commands, against a stack of their own."""

import asyncio
import json

import jwt
import pytest

import capneg
from capneg_ops.cli import main
from tests.support.documents import needing
from tests.support.guards import denial, verdict
from tests.support.processes import CAPNEG, background
from tests.support.stack import OPEN_POLICY, http_get, running_stack
from tests.support.waiting import eventually, take, until


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(
        tmp_path_factory.mktemp("operating"), OPEN_POLICY, "--workers", 1
    ) as running:
        yield running


@pytest.fixture
def command(stack, capsys):
    """Runs it in this process, and gives its JSON."""

    async def run(*words, code=0):
        arguments = [*map(str, words), "--dir", str(stack.folder), "--json"]
        status = await asyncio.to_thread(main, arguments)
        output = capsys.readouterr()
        assert status == code, output
        return json.loads(output.out)

    return run


async def negotiated(planner, coder, tool="read_file"):
    return await planner.negotiate(coder.name, needing(planner, tool))


async def test_a_new_policy_revokes_what_it_denies_and_a_bad_one_changes_nothing(
    command, planner, coder, tmp_path
):
    guard, events, path = await coder.guard(), planner.events(), tmp_path / "policy.json"
    kept, doomed = await negotiated(planner, coder), await negotiated(planner, coder, "bash")
    rule = {
        "name": "secret-rule",
        "match": {"requester": planner.name},
        "deny": {"tools": "bash:rm"},
    }
    path.write_text(json.dumps({"rules": [rule | {"max_ttl": "soon"}]}))
    await command("policy", "set", path, code=2)
    path.write_text(json.dumps({"rules": [*OPEN_POLICY["rules"], rule]}))
    assert (await command("policy", "set", path))["revoked"] == [doomed.id]
    await denial(guard, doomed)
    assert verdict(guard, kept) == "allowed"
    revoked = (await take(events, 3))[-1]
    assert (revoked.cause, revoked.reason) == ("policy", "the policy no longer allows all of it")
    assert [g["grant_id"] for g in await command("grants", "--agent", coder.name)] == [kept.id]
    listed = await command("grants", "--agent", planner.name, "--all")
    assert listed[1]["revocation"]["detail"] == "tool:bash"


async def test_a_narrower_profile_is_the_policys_doing(command, planner, coder, tmp_path):
    async def set_profile(*tools):
        path = tmp_path / "policy.json"
        path.write_text(json.dumps(OPEN_POLICY | {"profiles": {"coder@1": {"tools": tools}}}))
        return (await command("policy", "set", path))["revoked"]

    await set_profile("read_file")
    await coder.advertise({"agent": coder.name, "profile": "coder@1"})
    grant = await negotiated(planner, coder)
    assert await set_profile("other") == [grant.id]


async def test_a_block_ends_a_lease_and_keeps_the_pair_apart_until_lifted(
    command, join, planner, coder
):
    guard, other = await coder.guard(), await join("planner")
    single, spared = await negotiated(other, coder), await negotiated(other, coder)
    assert (await command("revoke", single.id, "--reason", "by hand"))["revoked"] == [single.id]
    await denial(guard, single)
    async with planner.lease(coder.name, needing(planner)) as lease:
        await command("revoke", lease.grant.id, "--block", "--reason", "misuse")
        assert "misuse" in str(await asyncio.wait_for(lease.wait(), 30))
    with pytest.raises(capneg.Rejected, match="not available to you"):
        await negotiated(planner, coder)
    entry = next(agent for agent in await command("agents") if agent["name"] == planner.name)
    assert (entry["state"], entry["blocked_from"]) == ("active", [coder.name])
    assert "is not suspended" in (await command("lift", planner.name, code=2))["error"]["message"]
    await command("lift", planner.name, coder.name)
    assert [verdict(guard, g) for g in (spared, await negotiated(planner, coder))] == [
        "allowed"
    ] * 2
    for words in (["0" * 32], ["nonsense"], ["--agent", "nobody"], []):
        await command("revoke", *words, code=2)


async def test_a_removed_agent_is_cut_off(command, planner, coder):
    guard, grant = await coder.guard(), await negotiated(planner, coder)
    assert (await command("remove", planner.name))["revoked"] == [grant.id]
    await denial(guard, grant)
    with pytest.raises(capneg.InvalidInput, match="no longer admits"):
        await negotiated(planner, coder)
    for words in (["label", "--remove", "team"], ["lift"], ["rotate", "agent"]):
        assert "was removed" in (await command(*words, planner.name, code=2))["error"]["message"]


async def test_an_agents_key_rotates_under_its_live_grants(stack, command, planner, coder):
    guard, old = await coder.guard(), await negotiated(planner, coder)
    await command("rotate", "agent", planner.name)
    async with stack.connect(planner.name) as restarted:
        grants = [old, await negotiated(planner, coder), await negotiated(restarted, coder)]
        await command("rotate", "agent", planner.name, "--grace", "0")
        for agent in (planner, restarted):
            with pytest.raises(capneg.InvalidInput, match="no longer admits"):
                await negotiated(agent, coder)
    call = {"method": "GET", "url": "/", "tool": "read_file"}
    for grant in grants:
        assert verdict(guard, grant, proof=grant.proof("GET", "/"), **call) == "allowed"
    after_restart = restarted.proof(old.token, "GET", "/")
    assert verdict(guard, old, proof=after_restart, **call) == "allowed"


async def test_a_shell_can_act_as_both_agents_and_watch_them(stack, command, tmp_path):
    coder, planner = await stack.enrol("coder", "planner")
    card = {"name": "Some Card", "url": "https://a.test", "skills": [{"id": "sql"}]}
    (tmp_path / "card.json").write_text(json.dumps(card))
    request = {
        "agent": planner,
        "protocols": [{"name": "a2a"}],
        "options": {"transport": "JSONRPC"},
    }
    for skill in ("sql", "go"):
        (tmp_path / f"{skill}.json").write_text(
            json.dumps(request | {"require": {"skills": skill}})
        )
    advertising = [CAPNEG, "advertise", tmp_path / "card.json", "--creds", stack.creds(coder)]
    watching = [CAPNEG, "watch", "--dir", stack.folder, "--since", "1m", "--agent", planner]
    log = tmp_path / "watch.log"
    with (
        background(advertising, tmp_path / "log") as provider,
        background(watching, log) as watcher,
    ):
        granted = await command("request", coder, tmp_path / "sql.json", "--timeout", 30)
        refused = await command("request", coder, tmp_path / "go.json", code=1)
        await eventually(lambda: refused["id"] in log.read_text())
    assert (provider.returncode, watcher.returncode) == (0, 0)
    assert (granted["agreed"]["skills"], refused["token"]) == (["sql"], None)
    assert f"agreed    {granted['id']}  {planner} -> {coder}" in log.read_text()
    assert granted["id"] in stack.command("grants").stdout
    await command("request", coder, tmp_path / "sql.json", "--timeout", 0.3, code=3)


async def test_the_brokers_key_rotates_under_running_agents(stack, command, planner, coder):
    guard, old = await coder.guard(max_silence=2), await negotiated(planner, coder)
    kid = (await command("rotate", "broker", "--after", 1))["kid"]

    async def signed_anew():
        grant = await negotiated(planner, coder)
        return jwt.get_unverified_header(grant.token)["kid"] == kid and grant

    new = await until(signed_anew)
    await denial(guard, new, "allowed")
    assert verdict(guard, old) == "allowed"
    published = json.loads((stack.folder / "jwks.json").read_text())
    assert await planner.jwks() == published == json.loads(http_get(stack.info["jwks_url"]))
    assert len(published["keys"]) == 2

    refusal = await command("rotate", "broker", "--retire", code=2)
    assert refusal["error"]["code"] == "key_in_use"
    async with stack.connect(coder.name) as restarted:
        guard = await restarted.guard(max_silence=2)
        assert verdict(guard, old) == "allowed"
        await command("rotate", "broker", "--retire", "--force")
        await denial(guard, old, "bad_signature")
        await denial(guard, new, "allowed")
        assert [key["kid"] for key in (await restarted.jwks())["keys"]] == [kid]
