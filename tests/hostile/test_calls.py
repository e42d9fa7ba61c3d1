"""No third agent reads, answers, repeats, alters or crowds out a call, nor does a NATS user."""

import asyncio
import contextlib
import dataclasses

import msgspec
import pytest

from capneg._nats import Bus
from capneg._readers import read_credentials
from capneg_schemas import frames, wire
from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.encoding import digest
from capneg_schemas.signing import PrivateKey, body_of
from tests.calls.support import ALL, Work, outcome
from tests.support.waiting import eventually

SECRET = "for the provider alone"


@contextlib.asynccontextmanager
async def as_user(stack, name, *subjects):
    """A bare connection as that agent's NATS user, and all that it hears on the subjects."""
    bus, heard = Bus(), []

    async def hear(message):
        heard.append(message)

    access = read_credentials(stack.creds(name), AgentCredentials).bus
    await bus.open(access, name=name, inbox=wire.inbox(name))
    try:
        for subject in subjects:
            await bus.subscribe(subject, cb=hear)
        await bus.flush()
        yield bus, heard
    finally:
        await bus.shut()


class Counted(Work):
    runs = 0

    async def echo(self, text: str = "") -> str:
        self.runs += 1
        return text


@pytest.fixture
async def served(join):
    coder, planner, work = await join("coder"), await join("planner"), Counted()
    await coder.serve(work.functions, drain=0)
    return work, coder, planner, await planner.negotiate(coder.name, ALL)


async def test_a_third_agent_hears_nothing_and_is_not_heard(stack, served, join):
    work, coder, planner, grant = served
    third = await join("planner")
    to_coder, to_planner = (f"capneg.v1.call.{each.name}.>" for each in (coder, planner))
    async with (
        as_user(stack, third.name, ">", "capneg.v1.call.>", to_coder, to_planner) as (bus, heard),
        as_user(stack, coder.name, to_coder) as (tap, frames_in),
    ):
        assert await grant.call("echo", {"text": SECRET}) == SECRET
        await tap.flush()
        seen = list(frames_in)
        for message in seen:
            await bus.publish(message.subject, message.data)
        await bus.flush()
        await tap.flush()
        assert (heard, frames_in, work.runs) == ([], seen, 1)

    # NATS delivers nothing of an agent that holds no grant.
    async with as_user(stack, third.name) as (bus, _):
        with pytest.raises(Exception, match="no responders"):
            await bus.request(frames.call_subject(coder.name, third.name, "hello"), b"junk", 5)


async def test_a_stolen_token_is_no_use_to_another_holder(served, join):
    work, coder, _, grant = served
    own = await (await join("planner")).negotiate(coder.name, ALL)
    assert await outcome(dataclasses.replace(own, token=grant.token).call("echo")) == "wrong_holder"
    # Nor with the holder's NATS user, and another key.
    forged = dataclasses.replace(grant, _key=PrivateKey.generate())
    assert await outcome(forged.call("echo")) == "wrong_holder"
    assert work.runs == 0


async def test_frames_cannot_be_read_repeated_altered_or_moved(stack, served):
    work, coder, planner, grant = served
    other = Counted()
    async with (
        stack.connect(coder.name) as replica,
        as_user(stack, coder.name, f"capneg.v1.call.{coder.name}.>") as (tap, sent),
        as_user(stack, planner.name, f"capneg.v1.call.{planner.name}.>") as (thief, answers),
    ):
        await replica.serve(other.functions)
        while not (work.runs and other.runs):
            assert await grant.call("echo", {"text": SECRET}) == SECRET
        await tap.flush()
        runs, recorded = work.runs + other.runs, list(sent)
        for message in (*recorded, *answers):
            assert SECRET.encode() not in message.data
            assert grant.token[-40:].encode() not in message.data

        calls = [each for each in recorded if each.subject.endswith(".replica")]
        await thief.publish(recorded[0].subject, recorded[0].data)
        for subject in {each.subject for each in calls}:
            for data in (calls[0].data, calls[-1].data):
                renumbered = (int.from_bytes(data[:8]) + 1).to_bytes(8) + data[8:]
                for forged in (data, renumbered, data[:-1] + bytes([data[-1] ^ 1]), data[:9], b""):
                    await thief.publish(subject, forged)
        await thief.flush()
        for _ in range(2):
            assert await grant.call("echo", {"text": "on"}) == "on"
        assert work.runs + other.runs == runs + 2


async def test_only_the_providers_enrolled_key_can_answer(stack, served, join):
    _, coder, planner, grant = served
    third = await join("coder")
    await third.serve(Work().functions)
    own = PrivateKey(read_credentials(stack.creds(third.name), AgentCredentials).private_key)
    claim = frames.Voucher(coder.issuer, coder.name, own.public.text, 2**42)
    vouchers = [
        coder._replica.voucher,
        third._replica.voucher,
        own.frame("voucher", claim).decode(),
    ]
    await coder.close()
    async with as_user(stack, coder.name, f"capneg.v1.call.{coder.name}.>") as (thief, heard):
        call = asyncio.create_task(grant.call("echo", {"text": SECRET}, timeout=1))
        await eventually(lambda: heard)
        hello = msgspec.json.decode(body_of(heard[0].data), type=frames.Hello)
        for number, voucher in enumerate(vouchers):
            welcome = frames.Welcome(
                v=1,
                hello=digest(heard[0].data),
                exchange_key=hello.exchange_key,
                replica=f"{number:032}",
                session=f"{number:032}",
                calls=0,
                voucher=voucher,
            )
            subject = frames.call_subject(planner.name, coder.name, f"welcome.{hello.link}")
            await thief.publish(subject, own.frame("welcome", welcome))
        assert await outcome(call) in ("no_replica", "revoked")
        assert {each.subject.rpartition(".")[2] for each in heard} == {"hello"}


@pytest.mark.environment
@pytest.mark.parametrize("headers", [None, {"padding": "x" * 500_000}], ids=["frames", "headers"])
async def test_a_holder_that_floods_is_not_heard_and_others_go_on(
    stack, served, join, caplog, headers, monkeypatch
):
    work, coder, _, grant = served
    # So that neither depends on how fast this machine floods.
    monkeypatch.setattr("capneg._client.sessions._WASTE_PER_SECOND", 1)
    monkeypatch.setattr("capneg._client.sessions._MUTED_TICKS", 2000)
    flooder = await join("planner")
    await (await flooder.negotiate(coder.name, ALL)).call("echo")
    call = await work.running(grant)
    subject = frames.call_subject(coder.name, flooder.name, "hello")
    async with as_user(stack, flooder.name) as (bus, _):
        for _ in range(200):
            for _ in range(10 if headers else 500):
                await bus.publish(subject, b"junk", headers=headers)
            await bus.flush(10)
            assert await grant.call("echo", {"text": "through"}) == "through"
            if f"{flooder.name} floods" in caplog.text:
                break
        await grant.call("echo")
        with pytest.raises(Exception, match="no responders"):
            await bus.request(subject, b"junk", 5)
    work.go.set()
    assert await call == grant.id
