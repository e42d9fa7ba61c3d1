"""An agent can neither speak under another's name nor hear what is said to another."""

import json

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import capneg
from tests.support.documents import decision_of, needing, offering
from tests.support.waiting import eventually
from tests.support.wire import nats_user


async def test_the_client_refuses_a_document_under_another_name(planner, coder):
    with pytest.raises(capneg.InvalidInput, match="descriptor: agent: is 'coder-"):
        await planner.advertise(offering(coder, "bash"))
    with pytest.raises(capneg.InvalidInput, match="request: agent: is 'planner-"):
        await coder.negotiate(coder.name, needing(planner))


async def test_the_worker_refuses_another_name_wherever_it_stands(stack, wire, planner, coder):
    for message in (
        wire.negotiation(coder.name, needing(planner)),
        wire.negotiation(coder.name, needing(planner), agent=planner.name),
        wire.message("advertise", generation=2**52, descriptor=offering(coder, "evil")),
        wire.message("withdraw", generation=1, digest="", agent=coder.name),
    ):
        assert (await wire.send(message))["code"] == "wrong_agent"
    assert await stack.records(planner.name) == await stack.records(wire.name) == []


async def test_a_connection_without_the_enrolled_key_proves_nothing(wire, coder):
    frame = wire.frame(wire.negotiation(coder.name, needing(wire)), Ed25519PrivateKey.generate())
    assert (await wire.send_frame(frame))["code"] == "unauthenticated"


async def test_nats_confines_an_agent_to_its_own_subjects(wire, planner):
    """A trap of NATS: without permissions, anyone reads any inbox. capneg confines each agent to
    its own subjects."""
    writes = [
        f"capneg.v1.from.{planner.name}.negotiate",
        f"capneg.v1.to.{planner.name}.inbox.a.b",
        "capneg-store.v1.decision",
        "$JS.API.STREAM.DELETE.capneg-decisions",
        "$KV.capneg-config.policy",
    ]
    reads = [f"capneg.v1.to.{planner.name}.>", "capneg.v1.from.>", "capneg-store.>", ">"]
    for subject in writes:
        await wire.connection.publish(subject, b"{}")
    for subject in reads:
        await wire.connection.subscribe(subject)
    await eventually(lambda: len(wire.errors) == len(writes + reads))
    for subject, error in zip(writes + reads, wire.errors, strict=True):
        assert "permissions violation" in error
        assert subject.lower() in error


@pytest.mark.parametrize(
    ("user", "subject"),
    [
        ("bus", "capneg-store.v1.decision"),
        ("bus", "$JS.API.INFO"),
        ("store", "$JS.API.STREAM.DELETE.capneg-decisions"),
        ("store", "$JS.API.STREAM.UPDATE.capneg-decisions"),
        ("store", "$KV.capneg-agents.intruder"),
    ],
)
async def test_a_worker_has_no_more_rights_than_it_needs(stack, user, subject):
    """A trap of JetStream: `deny_delete` does not stop a stream from being shrunk or deleted.
    capneg denies workers those calls, and chains the records."""
    access = json.loads((stack.folder / "worker.creds").read_text())[user]
    async with nats_user(access, "unused") as (connection, errors):
        await connection.publish(subject, b"")
        assert "permissions violation" in (await eventually(lambda: errors))[0]


async def test_labels_from_enrolment_select_rules(stack):
    (red,) = await stack.enrol("bot", labels={"team": "red"})
    (blue,) = await stack.enrol("bot", labels={"team": "blue"})
    (name,) = await stack.enrol("deployer", labels={"tier": "production"})
    outcomes = []
    async with stack.connect(name) as deployer:
        await deployer.advertise(offering(deployer, "deploy"))
        for requester in (red, blue):
            async with stack.connect(requester) as bot:
                outcomes.append(
                    (await decision_of(bot.negotiate(name, needing(bot, "deploy")))).outcome
                )
    assert outcomes == ["agreed", "rejected"]


async def test_an_agent_can_bring_its_own_key(stack, coder, tmp_path):
    own, other = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()
    for name, key in (("own.pem", own), ("other.pem", other)):
        private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
        (tmp_path / name).write_bytes(private)
    public = own.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    stack.command("enroll", "planner-own", "--public-key", "-", input=public.decode())

    assert json.loads(stack.creds("planner-own").read_text())["private_key"] is None
    with pytest.raises(capneg.InvalidInput, match="enrolled with its own key"):
        stack.connect("planner-own")
    with pytest.raises(capneg.InvalidInput, match=r"other\.pem: is not the key"):
        stack.connect("planner-own", key=tmp_path / "other.pem")
    async with stack.connect("planner-own", key=tmp_path / "own.pem") as planner:
        assert (await planner.negotiate(coder.name, needing(planner))).decision.outcome == "agreed"


async def test_a_requester_cannot_tell_what_a_provider_withholds(stack, coder):
    (name,) = await stack.enrol("guest")
    async with stack.connect(name) as guest:
        with pytest.raises(capneg.Rejected) as refusal:
            await guest.negotiate(coder.name, needing(guest, "bash", "bash:rm", "fly", "read_mail"))
    findings = refusal.value.decision.findings
    assert [f.code for f in findings] == ["not_available"] * 3 + ["not_offered"]
    assert {(f.rule, f.message, f.fix) for f in findings[:3]} == {
        (None, "not available to you", f"ask the operator to look up {refusal.value.id}")
    }
    shown = stack.command("audit", "show", refusal.value.id).stdout
    assert "tool:bash:rm: rule 'baseline' denies it" in shown


async def test_a_requester_that_policy_turns_away_cannot_tell_who_exists(stack, coder):
    name, silent = await stack.enrol("stranger", "coder")
    told = set()
    async with stack.connect(name) as stranger:
        for provider in (coder.name, silent, "nobody"):
            with pytest.raises(capneg.Rejected) as refusal:
                await stranger.negotiate(provider, needing(stranger))
            text = json.dumps(refusal.value.decision.to_dict())
            told.add(text.replace(provider, "NAME").replace(refusal.value.id, "ID"))
    assert len(told) == 1
