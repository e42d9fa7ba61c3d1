"""Connecting and closing an agent, and how its calls fail."""

import asyncio
import json
import pickle

import pytest

import capneg
from capneg._nats import Bus
from capneg_ops.stack.network import free_ports
from tests.support.documents import needing


async def test_credentials_can_come_from_the_environment(stack, planner, coder, monkeypatch):
    path = stack.creds(planner.name)
    for value in (str(path), path.read_text()):
        monkeypatch.setenv("CAPNEG_CREDS", value)
        agent = await capneg.connect()
        assert (await agent.negotiate(coder.name, needing(agent))).provider == coder.name
        await agent.close()


async def test_closing_leaves_no_task_and_ends_the_agents_use(stack):
    (name,) = await stack.enrol("coder")
    before = asyncio.all_tasks()
    async with stack.connect(name) as agent:
        await agent.advertise({"agent": name})
    assert asyncio.all_tasks() <= before
    with pytest.raises(capneg.InvalidInput, match="not connected"):
        await agent.negotiate(name, needing(agent))


async def test_a_bus_that_is_down_is_unavailable(stack, planner):
    (port,) = free_ports(1)
    with pytest.raises(capneg.Unavailable, match=f"cannot reach NATS at nats://127.0.0.1:{port}"):
        await stack.connect(planner.name, url=f"nats://user:secret@127.0.0.1:{port}")


async def test_nats_credentials_that_do_not_fit_are_bad_input(stack, planner, coder, monkeypatch):
    shut = Bus.shut

    async def shut_with_a_reset(bus):
        await bus._log_error(ConnectionResetError())
        await shut(bus)

    monkeypatch.setattr(Bus, "shut", shut_with_a_reset)
    own, other = (json.loads(stack.creds(agent.name).read_text()) for agent in (planner, coder))
    own["bus"]["seed"] = other["bus"]["seed"]
    with pytest.raises(capneg.InvalidInput, match="refused these credentials"):
        await capneg.connect(json.dumps(own))


@pytest.mark.parametrize("field", ["seed", "ca", "url"])
async def test_damaged_access_to_nats_is_bad_input(stack, planner, field):
    credentials = json.loads(stack.creds(planner.name).read_text())
    credentials["bus"][field] = "d\u00e9g\u00e2t"
    with pytest.raises(capneg.InvalidInput, match=f"(?i){field}"):
        await capneg.connect(json.dumps(credentials))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"format": 2}, "format: is 2, but this capneg reads only format 1"),
        ({"kind": "worker"}, "kind: is 'worker'"),
        ({"private_key": "AAAA"}, "is damaged"),
        ({"bus": None}, "bus"),
    ],
)
async def test_damaged_credentials_are_named(stack, planner, tmp_path, change, named):
    path = tmp_path / "damaged.creds"
    path.write_text(json.dumps(json.loads(stack.creds(planner.name).read_text()) | change))
    with pytest.raises(capneg.InvalidInput, match=rf"damaged\.creds: .*{named}"):
        capneg.connect(path)


async def test_a_reply_that_the_broker_did_not_sign_is_not_believed(stack, planner, coder):
    credentials = json.loads(stack.creds(planner.name).read_text())
    credentials["broker"]["keys"] = [credentials["public_key"]]
    async with capneg.connect(json.dumps(credentials), timeout=0.5) as misled:
        with pytest.raises(capneg.Unavailable, match="not signed by the broker"):
            await misled.negotiate(coder.name, needing(misled))


@pytest.mark.parametrize("timeout", [0, -1, 61, float("nan"), "5"])
async def test_a_timeout_must_lie_within_the_time_that_retries_are_safe(planner, timeout):
    with pytest.raises(capneg.InvalidInput, match="timeout"):
        await planner.negotiate("coder", needing(planner), timeout=timeout)


async def test_a_call_that_is_retrying_can_be_cancelled(planner):
    """A trap of retries or telemetry: a retry loop can run without end, and swallow a cancellation.
    capneg retries only `Unavailable`, until a deadline."""
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.3):
            await planner.negotiate("nobody", needing(planner), timeout=60)


async def test_a_cancellation_that_arrives_with_the_reply_is_not_lost(planner, coder, monkeypatch):
    bus = planner._channel._bus
    deliver = bus._process_msg

    async def deliver_and_cancel(*reply):
        await deliver(*reply)
        call.cancel()

    monkeypatch.setattr(bus, "_process_msg", deliver_and_cancel)
    call = asyncio.create_task(planner.negotiate(coder.name, needing(planner)))
    await asyncio.wait([call])
    assert call.cancelled()


async def test_errors_cross_process_boundaries_whole(planner, coder):
    with pytest.raises(capneg.Rejected) as refusal:
        await planner.negotiate(coder.name, needing(planner, "fly"))
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (str(copy), copy.code) == (str(refusal.value), "not_offered")
    assert copy.decision == refusal.value.decision


async def test_no_secret_shows_in_a_repr(planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner))
    assert grant.token not in repr(grant)
    assert repr(planner._channel._credentials) == "<AgentCredentials>"


async def test_a_document_that_contains_itself_is_invalid(planner):
    tools = []
    tools += [tools, tools]
    with pytest.raises(capneg.InvalidInput, match="tools"):
        await planner.negotiate("coder", {"agent": planner.name, "want": {"tools": tools}})
