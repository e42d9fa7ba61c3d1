"""Instances of one agent: what they share, and what they keep from each other."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

import capneg
from capneg._client import ask_broker
from capneg_ops.admin import census, instance_ends, nats_auth
from capneg_ops.admin.instances import end_instance, end_instances
from capneg_ops.admin.removal import remove_agent
from capneg_schemas import wire
from capneg_schemas.signing import PrivateKey
from tests.formats.test_released_client import released_client  # noqa: F401 - a fixture
from tests.support import budgets
from tests.support.commands import command
from tests.support.confirming import Calls, answer
from tests.support.documents import needing, offering
from tests.support.instances import fleet_of
from tests.support.processes import cli
from tests.support.waiting import eventually, take, until
from tests.support.wire import wire_agent

slow = pytest.mark.environment


@pytest.fixture
async def fleet(stack, tmp_path):
    async with fleet_of(stack, tmp_path) as made:
        yield made


@pytest.fixture
async def twins(fleet):
    name = await fleet.agent("planner-lead")
    return await fleet.join(name), await fleet.join(name)


async def code_of(call):
    with pytest.raises(capneg.Error) as failure:
        await call
    return failure.value.code


async def seen_by(agent):
    page = await ask_broker(agent, wire.Follow, wire.EventPage, confirmations=True)
    return [(event.type, event.grant_id) for event in page.events]


async def is_revoked(fleet, grant):
    return (await fleet.control.ledger.revoked(grant.holder)).get(grant.id)


async def shown(stack, *words):
    return json.loads((await asyncio.to_thread(stack.command, *words, "--json")).stdout)


def add(a: int, b: int) -> int:
    return a + b


async def test_a_grant_is_one_instances_alone(fleet, twins, coder):
    a, b = twins
    grant = await a.negotiate(coder.name, needing(a))
    assert (grant.holder, a.address.partition("~")[0]) == (a.name, a.name)
    assert await code_of(b.accept(grant.token)) == "wrong_holder"
    assert await code_of(b.delegate(grant, b.address, {})) == "not_holder"
    for call in (b.revoke(grant), b.budgets(grant)):
        assert await code_of(call) == "unknown_grant"
    async with wire_agent(fleet.creds(b)) as raw:
        for kind in ("load", "check_grant"):
            assert (await raw.send(raw.message(kind, grant_id=grant.id)))["code"] == "unknown_grant"
        renewal = raw.negotiation(coder.name, needing(b), renews=grant.id)
        assert (await raw.send(renewal))["code"] == "not_holder"
        assert (await raw.send(raw.message("follow", only="live")))["events"] == []
    guard = await coder.guard()
    guard.check(grant.token, caller=a.address, tool="read_file")
    for other in (b.address, a.name):
        with pytest.raises(capneg.Denied) as denial:
            guard.check(grant.token, caller=other, tool="read_file")
        assert denial.value.code == "wrong_holder"
    request = {"method": "GET", "url": "/"}
    guard.check(
        grant.token, caller=a.name, proof=grant.proof(**request), **request, tool="read_file"
    )

    assert await code_of(a.negotiate(coder.name, needing(a, "missing")))
    await a.revoke(grant)
    assert [kind for kind, _ in await seen_by(a)] == ["agreed", "rejected", "revoked"]
    assert await seen_by(b) == []
    assert await seen_by(coder) == [("agreed", grant.id), ("revoked", grant.id)]


async def test_the_same_message_from_two_instances_is_two_grants(fleet, twins, coder):
    async with wire_agent(fleet.creds(twins[0])) as a, wire_agent(fleet.creds(twins[1])) as b:
        message = a.negotiation(coder.name, needing(a))
        first, retry = await a.send(message), await a.send(a.again(message))
        other = await b.send(message | {"instance": b.instance})
        assert first["id"] == retry["id"] != other["id"]
        assert (await b.send(message))["code"] == "wrong_agent"
        assert (await b.send_frame(a.frame(message)))["code"] == "unauthenticated"
    asks = [each.negotiate(coder.name, needing(each)) for each in twins for _ in range(8)]
    assert len({grant.id for grant in await asyncio.gather(*asks)}) == 16


async def test_nats_keeps_an_instance_from_what_its_agents_other_holders_use(fleet, twins):
    a, b = twins
    heard, sent = [], []
    for holder in (a.address, a.name):
        heard += [f"to.{holder}.{tail}" for tail in ("inbox.x.y", "bell.handshake", ">")]
        heard += [f"call.{holder}.coder.{tail}" for tail in ("welcome.x", "x.caller", ">")]
        sent += [f"call.coder.{holder}.{tail}" for tail in ("hello", "x.replica")]
        sent += [f"from.{holder}.revoke", f"call.{holder}.coder.x.caller"]
    async with wire_agent(fleet.creds(b)) as raw:
        for subject in heard:
            await raw.connection.subscribe(f"capneg.v1.{subject}")
        for subject in sent:
            await raw.connection.publish(f"capneg.v1.{subject}")
        await eventually(lambda: len(raw.errors) == len(heard) + len(sent))
        assert all("permissions violation" in each for each in raw.errors)


async def test_instances_serve_and_call_beside_the_enrolled_key(stack, fleet, twins, planner):
    (name,) = await stack.enrol("coder")
    replica = await fleet.join(name)
    await replica.serve([add], approve=lambda *_: True)
    for caller in (*twins, planner):
        grant = await caller.negotiate(name, needing(caller, "add"))
        assert await grant.call("add", {"a": 1, "b": 2}) == 3
        key = json.loads(fleet.creds(replica).read_text())["public_key"]
        asked = {"grant_id": grant.id, "keys": (key, "other")}
        status = await ask_broker(caller, wire.CheckGrant, wire.GrantStatus, **asked)
        assert status.ended_keys == ("other",)
    async with stack.connect(name) as static:
        await static.serve([add])
        await replica.close()
        grant = await twins[0].negotiate(name, needing(twins[0], "add"))
        assert await grant.call("add", {"a": 2, "b": 2}) == 4
    assert {call.caller for call in await stack.calls(name)} == {twins[0].name, planner.name}


async def test_a_served_function_checks_its_caller_by_address(twins, join):
    def whoami() -> str:
        capneg.caller().check(tool="whoami")
        return capneg.caller().address

    await (provider := await join("coder")).serve([whoami])
    grant = await twins[0].negotiate(provider.name, needing(twins[0], "whoami"))
    assert await grant.call("whoami") == grant.address == twins[0].address


async def test_a_replica_that_starts_later_hears_each_instance(fleet, twins):
    coder = await fleet.join(await fleet.agent("coder"))
    await coder.advertise(offering(coder, "add"))
    grants = [await each.negotiate(coder.name, needing(each, "add")) for each in twins]
    found = await ask_broker(coder, wire.ListHolders, wire.HolderList)
    assert set(found.holders) == {each.address for each in twins}
    await coder.revoke(grants[0])
    assert await is_revoked(fleet, grants[0])


async def test_being_the_provider_opens_no_siblings_grant(fleet, twins):
    (a, b), replica = twins, await fleet.join(twins[0].name)
    await replica.serve([add])
    grant = await a.negotiate(a.name, needing(a, "add"))
    assert await grant.call("add", {"a": 1, "b": 1}) == 2
    for sibling in (b, replica):
        for call in (sibling.revoke(grant), sibling.budgets(grant)):
            assert await code_of(call) == "unknown_grant"
    assert await seen_by(b) == []
    assert await until(lambda: seen_by(replica)) == [("agreed", grant.id)]

    grant = await a.negotiate(
        a.name, needing(a, "add") | {"budgets": [{"tool": "add", "calls": 1}]}
    )
    assert (
        await code_of(ask_broker(b, wire.Load, wire.Loaded, grant_id=grant.id)) == "unknown_grant"
    )
    await ask_broker(replica, wire.Load, wire.Loaded, grant_id=grant.id)
    spending = (await b.guard()).authorize(grant.token, caller=a.address, tool="add")
    assert await code_of(spending) == "not_serving"
    assert await grant.call("add", {"a": 1, "b": 1}) == 2


async def test_an_advertisement_is_its_instances_alone(fleet):
    name = await fleet.agent("coder")
    async with wire_agent(await fleet.admit(name)) as a, wire_agent(await fleet.admit(name)) as b:
        first = {"replica": "same", "generation": 1}
        held = await a.send(a.message("advertise", descriptor=offering(a, "add"), **first))
        mine, later = first | {"digest": held["digest"]}, first | {"generation": 2}
        await b.send(b.message("withdraw", **mine))
        await b.send(b.message("advertise", descriptor=offering(b, "add", "more"), **later))
        kept = await a.send(a.message("heartbeat", **mine))
        assert (kept["generation"], kept["digest"]) == (1, held["digest"])
        assert (await a.send(a.message("withdraw", **mine)))["generation"] == 0


@slow
async def test_an_offer_ends_with_the_instance_that_is_cut_off(fleet, planner):
    shared, own = await fleet.agent("coder"), await fleet.agent("coder")
    honest, narrow, gone = [await fleet.join(name) for name in (shared, shared, own)]
    for each, tool in ((honest, "read_file"), (narrow, "other"), (gone, "read_file")):
        await each.advertise(offering(each, tool) | {"standing": "1h"})
    await gone.close()
    await planner.negotiate(own, needing(planner))
    await asyncio.gather(
        *(end_instance(fleet.control, e.address, "stolen") for e in (narrow, gone))
    )
    await planner.negotiate(shared, needing(planner))
    assert await code_of(planner.negotiate(own, needing(planner), timeout=1)) == "provider_absent"


@slow
async def test_expired_credentials_are_named_as_the_cause(fleet, coder):
    lapsed = await fleet.join(await fleet.agent("planner"), seconds=2)
    bus = lapsed._channel.bus_for_calls()
    await eventually(lambda: not bus.is_connected)
    failing = lapsed.negotiate(coder.name, needing(lapsed), timeout=1)
    assert await code_of(failing) == "credentials_expired"


async def test_a_delegate_is_one_instance(fleet, twins, coder):
    a, b = twins
    name = await fleet.agent("planner")
    c, d = await fleet.join(name), await fleet.join(name)
    parent, part = await a.negotiate(coder.name, needing(a)), needing(c)
    with pytest.raises(capneg.InvalidInput, match="only instances"):
        await a.delegate(parent, name, part)
    with pytest.raises(capneg.Rejected):
        await a.delegate(parent, f"{name}~{'0' * 20}", part)
    child = await a.delegate(parent, c.address, part)
    assert (await c.accept(child.token)).id == child.id
    assert await code_of(d.accept(child.token)) == "wrong_holder"
    for sibling in (b, d):
        assert await code_of(sibling.revoke(child)) == "unknown_grant"
        assert await seen_by(sibling) == []
    await a.revoke(child)


async def test_limits_see_the_agent_and_a_leases_budget_its_instance(fleet, twins, join):
    provider = await join("coder")
    guard = await budgets.provide(provider)
    daily, own = {"tool": "mail", "calls": 1, "per": 86400}, {"tool": "mail", "calls": 1}
    for budget, second in ((daily, "over_budget"), (own, "allowed")):
        grants = [await t.negotiate(provider.name, budgets.asking(t, budget)) for t in twins]
        assert [await budgets.outcome(guard, each) for each in grants] == ["allowed", second]
    async with wire_agent(fleet.creds(twins[0])) as raw:
        asked = raw.negotiation(provider.name, budgets.asking(raw, own), renews=grants[0].id)
        renewal = await twins[0].accept((await raw.send(asked))["token"])
    assert await budgets.outcome(guard, renewal) == "over_budget"

    name = await fleet.agent("rationed")
    replies = []
    for _ in range(4):
        async with wire_agent(await fleet.admit(name)) as raw:
            replies.append(await raw.send(raw.negotiation(provider.name, needing(raw, "mail"))))
    assert [each.get("code") for each in replies] == [None, None, None, "rate_limited"]


@slow
async def test_a_confirmation_is_for_the_instance_that_asked(stack, twins, coder):
    a, b = [await Calls.of(each, coder) for each in twins]
    request = await a.denial({"n": 1})
    await answer(stack, request.id)
    other = await b.denial({"n": 1})
    assert (other.code, other.id == request.id) == ("needs_confirmation", False)
    await a.make({"n": 1})
    assert {grant_id for _, grant_id in await seen_by(twins[1])} == {b.grant.id}


async def test_a_confined_instance_only_holds_one_providers_grants(fleet, join, coder):
    name, other = await fleet.agent("planner-lead"), await join("coder")
    free, confined = await fleet.join(name), await fleet.join(name, only_provider=coder.name)
    await free.advertise(offering(free, "read_file"))
    provided = await (caller := await join("planner")).negotiate(name, needing(caller))
    assert await code_of(confined.revoke(provided)) == "unknown_grant"
    assert await code_of(confined.negotiate(other.name, needing(confined))) == "confined"
    async with confined.lease(coder.name, needing(confined)) as lease:
        grant = lease.grant
        assert await code_of(confined.delegate(grant, caller.name, {})) == "confined"
        await confined.revoke(grant)  # The provider's order would also cut the instance off.
        assert (await lease.wait()).code == "revoked"
    assert await seen_by(confined) == [("agreed", grant.id), ("revoked", grant.id)]
    async with wire_agent(fleet.creds(confined)) as raw:
        kinds = [m for m in raw.one_of_each_kind(coder.name) if m["type"] != "give_up"]
        passed = {m["type"] for m in kinds if (await raw.send(m)).get("code") != "confined"}
        assert passed == {
            *("negotiate", "query", "bind", "decline", "revoke", "follow"),
            *("load", "check_grant", "list_budgets", "list_keys"),
        }
        for topic in wire.SHARED_TOPICS:
            await raw.connection.subscribe(wire.to_agent(name, topic))
        await eventually(lambda: len(raw.errors) == len(wire.SHARED_TOPICS))


async def test_admission(fleet, monkeypatch):
    name = await fleet.agent("planner")
    key, seed = PrivateKey.generate(), nats_auth.new_seed("user")
    assert await fleet.admit(name, key, seed) == await fleet.admit(name, key, seed, seconds=900)
    changes = {"subject": "x"}, {"trust": "x"}, {"only_provider": "x"}, {"seed": None}
    for change in changes:
        assert (
            await code_of(fleet.admit(name, key, **{"seed": seed} | change)) == "instance_changed"
        )
    assert await code_of(fleet.admit("nobody")) == "not_enrolled"
    with pytest.raises(capneg.InvalidInput, match="past"):
        await fleet.admit(name, seconds=-1)
    monkeypatch.setattr(census, "MAX_INSTANCES", 1)
    assert await code_of(fleet.admit(name)) == "too_many_instances"
    await fleet.admit(name, key, seed)


@slow
async def test_grants_last_as_long_as_credentials_are_renewed(fleet, coder):
    name = await fleet.agent("planner")
    dead, renewed = await fleet.join(name, seconds=3), await fleet.join(name, seconds=3)
    lost, kept = [await each.negotiate(coder.name, needing(each)) for each in (dead, renewed)]
    await fleet.renew(renewed)
    assert (await until(lambda: is_revoked(fleet, lost))).cause == "policy"
    assert not await is_revoked(fleet, kept)
    async with capneg.connect(await fleet.renew(dead)) as back:
        async with wire_agent(fleet.creds(back)) as raw:
            reply = await raw.send(raw.negotiation(coder.name, needing(back), renews=lost.id))
        await back.accept(reply["token"])


@slow
async def test_a_worker_refuses_whom_nats_still_lets_in(fleet, coder, monkeypatch):
    lasting = nats_auth.user_jwt
    monkeypatch.setattr(nats_auth, "user_jwt", lambda *given: lasting(*given[:4]))
    monkeypatch.setattr(instance_ends, "end_users", lambda *_: asyncio.sleep(0, False))
    name = await fleet.agent("planner")
    lapsed, ended = await fleet.join(name, seconds=2), await fleet.join(name)
    await ended.negotiate(coder.name, needing(ended))
    await end_instance(fleet.control, ended.address, "stolen")
    assert await code_of(ended.negotiate(coder.name, needing(ended))) == "unauthenticated"
    async with wire_agent(fleet.creds(lapsed)) as raw:

        async def refusal():
            return (await raw.send(raw.message("list_keys"))).get("code")

        assert await until(refusal) == "credentials_expired"


@slow
async def test_ending_takes_grants_and_connections(stack, fleet, coder):
    name = await fleet.agent("planner")
    a, b, c = [await fleet.join(name, trust=trust) for trust in ("one", "two", "two")]
    grants = [await each.negotiate(coder.name, needing(each)) for each in (a, b, c)]
    events = coder.events()
    async with wire_agent(fleet.creds(a)) as raw:
        await end_instances(fleet.control, name, trust="one")
        await eventually(lambda: not raw.connection.is_connected)
    assert [bool(await is_revoked(fleet, each)) for each in grants] == [True, False, False]
    (event,) = await take(events, 1)
    assert (event.grant_id, event.cause) == (grants[0].id, "operator")
    assert await code_of(fleet.renew(a, trust="one")) == "instance_ended"

    await shown(stack, "operator", "add", "on-call", "--role", "responder")
    words = "--creds", stack.folder / "operators" / "on-call.creds", "--json"
    ended = await asyncio.to_thread(command, "instances", "end", b.address, *words)
    assert json.loads(ended.stdout)["revoked"] == [grants[1].id]
    assert c.address in (await asyncio.to_thread(command, "instances", "list", *words)).stdout
    listed = await shown(stack, "instances", "list", "--agent", name, "--all")
    states = {a.address: "ended", b.address: "ended", c.address: "active"}
    assert {each["address"]: each["state"] for each in listed} == states
    assert [row["instances"] for row in await shown(stack, "agents") if row["name"] == name] == [1]
    await remove_agent(fleet.control, name, "gone")
    assert await code_of(fleet.admit(name)) == "not_enrolled"


@slow
async def test_the_audit_names_the_instance_and_its_subject(stack, twins, coder):
    grant, _ = [await each.negotiate(coder.name, needing(each)) for each in twins]
    name, id_ = twins[0].address.split("~")
    (listed,) = await shown(stack, "audit", "list", "--instance", twins[0].address)
    (live,) = await shown(stack, "grants", "--instance", id_)
    for entry in (listed, live, await shown(stack, "audit", "show", grant.id)):
        named = [entry[key] for key in ("grant_id", "requester", "instance", "subject")]
        assert named == [grant.id, name, id_, f"sa:{name}"]
    await shown(stack, "replay", "--instance", id_)
    assert (await shown(stack, "audit", "verify"))["intact"]


@slow
async def test_a_released_guard_reads_an_instances_token(stack, twins, coder, released_client):  # noqa: F811
    grant = await twins[0].negotiate(coder.name, needing(twins[0]))
    script = (
        "import asyncio, capneg, sys\n"
        "async def main(creds, token, caller):\n"
        "    async with capneg.connect(creds) as agent:\n"
        "        (await agent.guard()).check(token, caller=caller, tool='read_file')\n"
        "asyncio.run(main(*sys.argv[1:]))\n"
        "print(capneg.__file__)"
    )
    words = "-P", "-c", script, stack.creds(coder.name), grant.token, grant.holder
    env = {"PYTHONPATH": ":".join(map(str, released_client))}
    result = await asyncio.to_thread(cli, *words, program=sys.executable, env=env)
    assert Path(result.stdout.strip()).is_relative_to(released_client[0])
