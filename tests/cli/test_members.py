"""Labels, removal, and a name that is used again."""

import asyncio
import json
import time

import pytest
from msgspec.structs import replace

import capneg
from capneg._client import ask_broker
from capneg._gateway.a2a.owners import TaskOwners
from capneg_ops.admin.control import controlling
from capneg_ops.admin.enrolment import (
    PublicHalf,
    draft_credentials,
    enrol,
    enrol_agents,
    ensure_enrolled,
    label_agent,
    save_draft,
)
from capneg_ops.admin.removal import remove_agent
from capneg_ops.admin.rotation import reissue_agent, rotate_agent
from capneg_schemas import wire
from capneg_schemas.records import Approved, Enrolment, Miss, Misses, ProbeRecord
from capneg_workers import AGENTS, Approvals
from capneg_workers.store.layout import MISSES, PROBES
from tests.support.commands import command as run
from tests.support.confirming import Calls, answer, waiting
from tests.support.issuer import running_issuer
from tests.support.stack import running_stack
from tests.support.waiting import until

OFFER = {"tools": ["read_file", "bash"], "skills": ["review"]}
EVERYTHING = {"tools": ["*"], "skills": ["*"]}
POLICY = {
    "rules": [
        {"name": "all", "match": {"requester": "*", "provider": "*"}, "allow": EVERYTHING},
        {
            "name": "seniors-delegate",
            "match": {"requester": "*", "provider": "*", "requester_labels": {"rank": "senior"}},
            "max_delegation_depth": 1,
        },
        {
            "name": "no-shell-for-guests",
            "match": {"requester": "*", "provider": "*", "requester_labels": {"kind": "guest"}},
            "deny": {"tools": ["bash"]},
        },
        {
            "name": "no-shell-in-production",
            "match": {"requester": "*", "provider": "*", "provider_labels": {"tier": "prod"}},
            "deny": {"tools": ["bash"]},
        },
    ]
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("members"), POLICY) as running:
        yield running


@pytest.fixture
async def control(stack):
    async with controlling(stack.operator) as connected:
        yield connected


async def command(stack, *words, code=0):
    done = await asyncio.to_thread(stack.command, *words, "--json", code=code)
    return json.loads(done.stdout)


def asking(agent, tool):
    return {"agent": agent.name, "require": {"tools": [tool]}}


async def offering(provider):
    await provider.advertise({"agent": provider.name, **OFFER})


async def enrol_again(stack, name, **options):
    return [
        each async for each in enrol(stack.operator, [name], stack.folder / "agents", {}, **options)
    ]


async def is_cut_off(agent):
    try:
        await agent.jwks()
    except capneg.InvalidInput as error:
        return error.code == "unauthenticated" and "NATS" in str(error)
    return False


async def test_grants_follow_the_labels_of_holder_provider_and_delegator(stack, control):
    names = await stack.enrol("coder", "coder", "lead", "tester", labels={"rank": "senior"})
    async with (
        stack.connect(names[0]) as coder,
        stack.connect(names[1]) as deployer,
        stack.connect(names[2]) as lead,
        stack.connect(names[3]) as tester,
    ):
        await asyncio.gather(offering(coder), offering(deployer))
        reading = await lead.negotiate(coder.name, asking(lead, "read_file"))
        child = await lead.delegate(reading, tester.name, asking(tester, "read_file"))
        shell = await tester.negotiate(coder.name, asking(tester, "bash"))
        deploying = await lead.negotiate(deployer.name, asking(lead, "bash"))
        told, (labels, _), _ = await asyncio.gather(
            command(stack, "label", tester.name, "kind=guest", "--remove", "rank"),
            label_agent(control, deployer.name, {"tier": "prod"}, []),
            label_agent(control, lead.name, {}, ["rank"]),
        )
        assert (told["labels"], told["settled"]) == ({"kind": "guest"}, True)
        assert shell.id in told["revoked"]
        assert labels == {"rank": "senior", "tier": "prod"}
        revoked = await control.ledger.revoked()
        assert [g.id in revoked for g in (reading, child, shell, deploying)] == [False, *[True] * 3]
        with pytest.raises(capneg.Rejected):
            await tester.negotiate(coder.name, asking(tester, "bash"))


async def test_no_grant_outlives_a_label_that_it_races_though_no_command_waits(stack, control):
    provider, name = await stack.enrol("coder", "planner")
    async with stack.connect(provider) as coder, stack.connect(name) as planner:
        await offering(coder)
        grants = [await planner.negotiate(provider, asking(planner, "bash"))]
        labelling = asyncio.create_task(label_agent(control, name, {"kind": "guest"}, []))

        async def is_stored():
            return (await control.enrolment(name)).labels

        await until(is_stored)
        labelling.cancel()

        async def is_refused():
            try:
                grants.append(await planner.negotiate(provider, asking(planner, "bash")))
            except capneg.Rejected:
                return True

        async def are_revoked():
            return {grant.id for grant in grants} <= (await control.ledger.revoked()).keys()

        await until(is_refused)
        await until(are_revoked)


async def test_bad_labels_and_keys_change_nothing(stack, control):
    (name,) = await stack.enrol("planner", labels={"team": "red"})
    for agent, labels, remove in [(name, {"a": "b"}, ["a"]), ("nobody", {"a": "b"}, [])]:
        with pytest.raises(capneg.InvalidInput):
            await label_agent(control, agent, labels, remove)
    with pytest.raises(capneg.InvalidInput, match="other labels"):
        await ensure_enrolled(control, name, {"team": "blue"})
    assert (await ensure_enrolled(control, name, {})).labels == {"team": "red"}
    sound = PublicHalf.of(draft_credentials("unsound", None))
    for field in ("name", "public_key", "nats_user"):
        with pytest.raises(capneg.InvalidInput, match=field):
            await enrol_agents(control, [replace(sound, **{field: "a.>"})], {})
    assert await control.registry.enrolment("unsound") is None


async def test_the_keys_of_a_command_that_was_cut_short_still_make_credentials(
    stack, control, tmp_path
):
    draft = draft_credentials("interrupted", None)
    path = save_draft(draft, tmp_path)
    await enrol_agents(control, [PublicHalf.of(draft)], {})
    await reissue_agent(control, "interrupted", path)
    async with capneg.connect(path) as agent:
        assert (await agent.jwks())["keys"]


@pytest.mark.environment
async def test_a_rotation_ends_the_old_user_with_the_grace(stack, control):
    (name,) = await stack.enrol("planner")
    async with stack.connect(name) as old:
        await rotate_agent(control, name, stack.creds(name), 3, None)
        ends_at = max((await control.enrolment(name)).earlier_users.values())
        await until(lambda: is_cut_off(old))
        assert time.time() >= ends_at
    async with stack.connect(name) as new:
        assert not await is_cut_off(new)


async def test_every_user_of_a_removed_agent_ends_and_its_successor_inherits_nothing(
    stack, control, tmp_path
):
    name, other = await stack.enrol("twice", "peer", labels={"rank": "senior"})
    (tmp_path / "first.creds").write_bytes(stack.creds(name).read_bytes())
    async with stack.connect(other) as peer:
        await offering(peer)
        async with stack.connect(name) as first:
            await first.advertise({"agent": name, **OFFER, "standing": "1h"})
            held = await first.negotiate(other, asking(first, "bash"))
            provided = await peer.negotiate(name, asking(peer, "bash"))
            await rotate_agent(control, name, stack.creds(name), 3600, None)
            async with stack.connect(name) as second:
                told = await command(stack, "remove", name)
                assert (set(told["revoked"]), told["nats_told"]) == ({held.id, provided.id}, True)
                for agent in (first, second):
                    await until(lambda agent=agent: is_cut_off(agent))
        with pytest.raises(capneg.InvalidInput, match="refused these credentials"):
            await capneg.connect(tmp_path / "first.creds").__aenter__()
        with pytest.raises(capneg.InvalidInput, match="give it a new one"):
            await enrol_again(stack, name, public_key=(await control.enrolment(name)).public_key)

        await enrol_again(stack, name)
        assert (await control.enrolment(name)).labels == {}
        assert await Approvals(control.store)._read(name) == Approved({})
        async with stack.connect(name) as successor:
            grant = await successor.negotiate(other, asking(successor, "bash"))
            page = await ask_broker(successor, wire.Follow, wire.EventPage, after="1.0.0.0.0")
            assert [event.grant_id for event in page.events] == [grant.id]
            for kind in (wire.Load, wire.CheckGrant, wire.ListBudgets):
                with pytest.raises(capneg.Denied, match="no live grant"):
                    await ask_broker(successor, kind, wire.Reply, grant_id=held.id)
            hidden = "revoked: it is a removed agent's"
            with pytest.raises(capneg.Denied, match=hidden):
                await successor.delegate(held, other, {})
            guard = await successor.guard()
            with pytest.raises(capneg.Denied, match=hidden):
                guard.check(provided.token, caller=other, tool="bash")
            await offering(successor)
            await peer.negotiate(name, asking(peer, "bash"))
    await asyncio.gather(command(stack, "audit", "verify"), command(stack, "replay"))


@pytest.mark.environment
async def test_a_name_that_an_older_release_may_have_rotated_needs_force(stack, control):
    async def as_released(name, **fields):
        half = PublicHalf.of(draft_credentials(name, None))
        enrolment = Enrolment(name, half.public_key, {}, half.nats_user, int(time.time()))
        await control.store.put(AGENTS, name, replace(enrolment, **fields))

    await as_released("untouched")
    await as_released("rewritten", enrolled_at=1)
    await as_released("gone", removed_at=1)
    removals = [remove_agent(control, name, "retired") for name in ("untouched", "rewritten")]
    assert [each.has_all_users for each in await asyncio.gather(*removals)] == [True, False]
    for name in ("rewritten", "gone"):
        with pytest.raises(capneg.InvalidInput, match="--force"):
            await enrol_again(stack, name)
    await asyncio.gather(
        enrol_again(stack, "untouched"), command(stack, "enroll", "gone", "--force")
    )
    async with stack.connect("gone") as agent:
        assert not await is_cut_off(agent)


@pytest.mark.environment
async def test_a_name_stays_taken_until_nats_has_ended_its_users(stack, control, monkeypatch):
    async def with_no_controller(*_):
        return False

    (name,) = await stack.enrol("planner")
    monkeypatch.setattr("capneg_ops.admin.removal.end_users", with_no_controller)
    assert not (await remove_agent(control, name, "retired")).nats_is_told
    with pytest.raises(capneg.Unavailable, match="has not yet ended"):
        await enrol_again(stack, name, force=True)
    assert (await control.enrolment(name)).removed_at


@pytest.mark.environment
async def test_a_successor_owns_none_of_the_tasks(stack, control):
    provider, name = await stack.enrol("coder", "planner")
    async with stack.connect(provider) as coder, stack.connect(name) as planner:
        await offering(coder)
        await planner.negotiate(provider, asking(planner, "bash"))
        for holder in (name, "bystander"):
            await TaskOwners(coder).claim(holder, [("task", holder)])
        await remove_agent(control, name, "retired")
        await enrol_again(stack, name)
        owners = TaskOwners(coder)
        assert (await owners.own_tasks(name, [name]), await owners.count_tasks(name)) == (set(), 0)
        assert await owners.own_tasks("bystander", ["bystander"]) == {"bystander"}


@pytest.mark.environment
async def test_a_successor_has_no_confirmation_probe_result_or_miss(stack, control):
    provider, name = await stack.enrol("coder", "planner")
    store, miss = control.store, Miss(name, 1, int(time.time()))
    await store.put(PROBES, name, ProbeRecord("a frame", 1, 0))
    await store.put(MISSES, name, Misses({provider: miss}))
    await store.put(MISSES, provider, Misses({name: miss, "bystander": miss}))
    async with stack.connect(provider) as coder:
        await offering(coder)
        async with stack.connect(name) as first:
            calls = await Calls.of(first, coder)
            await answer(stack, (await calls.denial({"n": 1})).id)
            await calls.denial({"n": 2})
            await remove_agent(control, name, "retired")
        await enrol_again(stack, name)
        async with stack.connect(name) as successor:
            assert await waiting(stack, successor) == []
            await (await Calls.of(successor, coder)).denial({"n": 1})
    assert (await store.load(PROBES, name, ProbeRecord))[0].frame == ""
    misses = [(await store.load(MISSES, each, Misses))[0] for each in (name, provider)]
    assert misses == [Misses(), Misses({"bystander": miss})]


@pytest.mark.environment
async def test_a_removed_agents_issuer_admits_nobody_even_under_its_successor(stack, tmp_path):
    with running_issuer() as issuer:
        name = await asyncio.to_thread(issuer.trusted_by, stack)
        joining = {"join": stack.info["join_url"], "token_file": issuer.write_token(tmp_path / "t")}
        async with capneg.connect(**joining) as instance:
            assert (await command(stack, "remove", name))["nats_told"]
            await until(lambda: is_cut_off(instance))
        await enrol_again(stack, name)
        assert await command(stack, "trust", "list") == []
        with pytest.raises(capneg.Denied):
            await capneg.connect(**joining).__aenter__()


@pytest.mark.environment
async def test_a_named_admin_does_it_all_and_no_secret_reaches_the_audit(stack, tmp_path):
    async def as_operator(operator, *words, code=0):
        creds = ["--creds", stack.folder / "operators" / f"{operator}.creds", "--json"]
        return json.loads((await asyncio.to_thread(run, *words, *creds, code=code)).stdout)

    for role in ("admin", "responder"):
        await command(stack, "operator", "add", f"the-{role}", "--role", role)
    path, secrets = tmp_path / "managed.creds", set()
    steps = [
        ["enroll", "managed", "--out", tmp_path],
        ["label", "managed", "team=red"],
        ["rotate", "agent", "managed", "--out", tmp_path],
        ["reissue", "managed", "--file", path],
    ]
    for words in steps:
        await as_operator("the-responder", *words, code=1)
        await as_operator("the-admin", *words)
        written = json.loads(path.read_text())
        secrets |= {written["private_key"], written["bus"]["seed"]}
    async with capneg.connect(path) as agent:
        assert not await is_cut_off(agent)
        await as_operator("the-responder", "remove", "managed", code=1)
        assert (await as_operator("the-admin", "remove", "managed"))["nats_told"]
        await until(lambda: is_cut_off(agent))
    await as_operator("the-admin", *steps[0])
    assert list(tmp_path.glob("*.pending")) == []
    changes = await command(stack, "audit", "changes")
    actions = [each["action"] for each in changes if each["operator"] == "the-admin"]
    assert actions == [
        f"agent.{verb}" for verb in ("enroll", "label", "rotate", "reissue", "remove", "enroll")
    ]
    assert [each for each in secrets if each in json.dumps(changes)] == []
