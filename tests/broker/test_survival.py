"""Networks, servers and workers fail; what was revoked stays so, and what was begun is finished."""

import asyncio
import collections
import contextlib
import os
import signal

import pytest

import capneg
from capneg_ops.admin import policy as policies
from capneg_ops.admin.control import controlling
from capneg_schemas.documents import Policy, convert
from capneg_workers.store.layout import DECISIONS, REVOCATIONS
from tests.support.documents import needing, offering
from tests.support.processes import frozen
from tests.support.stack import EVERYTHING, running_stack
from tests.support.waiting import PATIENCE, eventually
from tests.support.wire import wire_agent

OPEN = {"name": "open", "allow": EVERYTHING, "max_delegation_depth": 1}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(
        tmp_path_factory.mktemp("survival"), {"rules": [OPEN]}, "--no-archiver"
    ) as running:
        yield running


@pytest.fixture
async def control(stack):
    async with controlling(stack.operator) as operating:
        yield operating


def denying_bash(provider, requester="*"):
    """Each test has a provider of its own, so none has to put the policy back."""
    match = {"requester": requester, "provider": provider.name}
    rule = {"name": "no-bash", "match": match, "deny": {"tools": ["bash"]}}
    return convert({"rules": [OPEN, rule]}, Policy, "policy")


def answer(guard, grant):
    try:
        guard.check(grant.token, caller=grant.holder, tool=grant.decision.agreed.tools[0])
    except capneg.Denied as denial:
        return denial.code
    return "allowed"


def answers(guard, grants):
    return [answer(guard, grant) for grant in grants]


async def grants_of(planner, coder, count, tool="read_file"):
    request = needing(planner, tool)
    return await asyncio.gather(*(planner.negotiate(coder.name, request) for _ in range(count)))


def kill(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


async def restarted_since(stack, before):
    await eventually(lambda: not set(before) & set(stack.pids))


@contextlib.asynccontextmanager
async def room_for(store, stream, more):
    info = await store.jetstream.stream_info(stream)
    await store.jetstream.update_stream(info.config.evolve(max_msgs=info.state.messages + more))
    try:
        yield
    finally:
        await store.jetstream.update_stream(info.config)


async def test_revocations_and_retries_outlast_every_server(stack, planner, coder, wire):
    """A trap of JetStream: a watch on a bucket is silent for a while after a restart. capneg
    watches nothing: it reads again each second.

    A trap of Redis or redis-py: a crash, a failover or an eviction loses writes, and a full Redis
    refuses them. capneg keeps nothing there that cannot be rebuilt."""
    first = await wire.send(message := wire.negotiation(coder.name, needing(wire)))
    kept, by_holder, by_provider, by_operator = await grants_of(planner, coder, 4)
    child = await planner.delegate(by_holder, coder.name, {"require": {"tools": ["read_file"]}})
    (by_change,) = await grants_of(planner, coder, 1, "bash")
    grants = [kept, by_holder, by_provider, by_operator, child, by_change]
    expected = ["allowed", *["revoked"] * 5]
    old = await coder.guard(max_silence=2)
    await coder.advertise(offering(coder, "read_file"))
    await eventually(lambda: answer(old, by_change) == "revoked")
    # Offering it again must bring nothing back.
    await coder.advertise(offering(coder, "read_file", "bash"))
    await coder.revoke(by_provider.id)
    async with controlling(stack.operator) as control:
        await control.revoke(by_operator.id, "for good")

    stack.redis().flushall()
    await planner.revoke(by_holder)
    assert answers(await coder.guard(), grants) == expected

    addresses = stack.info | {"pids": None}
    kill(everyone := stack.pids)
    await restarted_since(stack, everyone)
    assert stack.info | {"pids": None} == addresses
    # A process is listed before it listens, and `connect` does not wait.
    await planner.find(needing(planner))
    async with wire_agent(stack.creds(wire.name)) as reconnected:
        assert (await reconnected.send_until_decided(message))["token"] == first["token"]
    async with stack.connect(coder.name, timeout=PATIENCE) as restarted:
        assert answers(await restarted.guard(), grants) == expected
        with pytest.raises(capneg.Denied) as refusal:
            await planner.delegate(by_operator, coder.name, {"want": {"tools": ["read_file"]}})
        assert refusal.value.code == "revoked"
        await eventually(lambda: answers(old, grants) == expected)
        # So the old guard follows the restarted store, and does not merely remember.
        await restarted.revoke(kept.id)
        await eventually(lambda: answers(old, grants) == ["revoked"] * 6)


# Apart, as each delegation makes its worker read the policy anew, which would hide a stale one.
@pytest.mark.parametrize("way", ["negotiate", "delegate"])
async def test_a_policy_change_that_races_negotiations_leaves_none_too_broad(
    stack, control, planner, coder, way
):
    want = {"want": {"tools": ["bash", "read_file"]}}
    # The change is about the holder alone, so that a child does not simply die with its parent.
    (holder,) = await stack.enrol("tester") if way == "delegate" else [planner.name]
    parent = await planner.negotiate(coder.name, {"agent": planner.name} | want)
    grants = []

    def ask():
        if way == "delegate":
            return planner.delegate(parent, holder, want)
        return planner.negotiate(coder.name, {"agent": holder} | want)

    async def keep_asking():
        while not change.done():
            grants.append(await ask())
            # Paced, as the race is about the moment of each request and not about their number.
            await asyncio.sleep(0.02)

    async def change_under_load():
        await eventually(lambda: len(grants) > 8)
        return await policies.set_policy(control, denying_bash(coder, holder))

    change = asyncio.create_task(change_under_load())
    await asyncio.gather(change, *(keep_asking() for _ in range(4)))
    assert change.result()[1].is_settled
    grants += [await ask() for _ in range(4)]

    guard = await coder.guard()
    fates = collections.Counter((g.decision.allows(tool="bash"), answer(guard, g)) for g in grants)
    assert fates.keys() == {(True, "revoked"), (False, "allowed")}, fates
    # A record whose token was withheld counts too.
    revoked = await control.ledger.revoked(provider=coder.name)
    async for _, record in control.ledger.live_grants(holder, coder.name):
        assert record.decision.allows(tool="bash") == (record.id in revoked)


async def test_a_sweep_is_finished_after_its_worker_dies_and_redis_is_emptied(
    stack, control, planner, coder
):
    kept, broad = await grants_of(planner, coder, 2), await grants_of(planner, coder, 8, "bash")
    guard = await coder.guard(max_silence=PATIENCE)
    workers = stack.info["pids"]["workers"]
    # With room for only some of its revocations, the sweep cannot be over before the kill.
    async with room_for(control.store, REVOCATIONS, 3):
        await control.registry.set_policy(denying_bash(coder))
        async with asyncio.timeout(PATIENCE):
            while len(await control.ledger.revoked(provider=coder.name)) < 3:
                await asyncio.sleep(0.01)
        kill(workers)
        stack.redis().flushall()
        assert len(await control.ledger.revoked(provider=coder.name)) == 3
    await eventually(lambda: answers(guard, broad) == ["revoked"] * 8)
    assert answers(guard, kept) == ["allowed"] * 2
    await restarted_since(stack, workers)


class Provider:
    """It narrows its offer and approves, and can hold a handshake still in either callback."""

    def __init__(self):
        self.waiting = 0
        self.resumed = asyncio.Event()

    async def _pause_if_asked(self, inquiry, step):
        if step in inquiry.request["want"]["skills"]:
            self.waiting += 1
            await self.resumed.wait()

    async def on_query(self, inquiry):
        await self._pause_if_asked(inquiry, "pause-in-query")
        return {"tools": ["read_file"]}

    async def approve(self, inquiry):
        await self._pause_if_asked(inquiry, "pause-in-approval")
        return "refuse" not in inquiry.request["want"]["skills"]


def asking(agent, *script):
    # Skills that nobody offers change no agreement, so they can carry the provider's cues.
    return {"agent": agent.name, "want": {"tools": ["bash", "read_file"], "skills": ["x", *script]}}


async def send_until(wire, message, *types):
    async with asyncio.timeout(PATIENCE):
        while (reply := await wire.send(wire.again(message)))["type"] not in types:
            assert reply.get("error") == "unavailable", reply
            await asyncio.sleep(0.05)
    return reply


async def stop_once_the_provider_has_spoken(wire, message):
    """The client goes on at once from here, so only the wire can stop between these steps."""
    bell = await wire.connection.subscribe(f"capneg.v1.to.{wire.name}.bell.handshake")
    assert (await wire.send(wire.again(message)))["code"] == "awaiting_provider"
    while (await bell.next_msg(PATIENCE)).data.decode() != message["key"]:
        pass
    await bell.unsubscribe()
    return message


@pytest.mark.parametrize("loss", ["workers", "redis"])
async def test_a_handshake_survives_a_loss_between_any_two_steps(stack, planner, coder, wire, loss):
    provider = Provider()
    descriptor = offering(coder, "read_file", "bash")
    await coder.advertise(descriptor, on_query=provider.on_query, approve=provider.approve)

    async def query_and_bind(request):
        return await (await planner.query(coder.name, request)).bind()

    # One handshake waits at each point, so that a single loss falls between every two steps.
    proposed, declined = [await planner.query(coder.name, asking(planner)) for _ in range(2)]
    await declined.reject()
    query, other = (wire.negotiation(coder.name, asking(wire), type="query") for _ in range(2))
    answered = await stop_once_the_provider_has_spoken(wire, query)
    proposal = (await send_until(wire, other, "proposed"))["proposal"]
    await stop_once_the_provider_has_spoken(wire, other | {"type": "bind", "proposal": proposal})
    granting, refusing = [], []
    for pause in ("pause-in-query", "pause-in-approval"):
        for start in (query_and_bind, lambda request: planner.negotiate(coder.name, request)):
            granting.append(asyncio.create_task(start(asking(planner, pause))))
            refusing.append(asyncio.create_task(start(asking(planner, pause, "refuse"))))
    await eventually(lambda: provider.waiting >= 8)

    if loss == "workers":
        kill(workers := stack.info["pids"]["workers"])
    else:
        stack.redis().flushall()
    provider.resumed.set()

    grants = await asyncio.gather(proposed.bind(), *granting)
    for refusal in await asyncio.gather(declined.bind(), *refusing, return_exceptions=True):
        assert isinstance(refusal, capneg.Rejected), refusal
        assert refusal.code == "refused"
    guard, ids = await coder.guard(), [grant.id for grant in grants]
    assert answers(guard, grants) == ["allowed"] * 5
    assert {grant.decision.agreed.tools for grant in grants} == {("read_file",)}

    for message in (answered, other):
        if message is answered or loss == "redis":
            proposal = (await send_until(wire, message, "proposed"))["proposal"]
        bound = await send_until(wire, message | {"type": "bind", "proposal": proposal}, "decided")
        assert bound["decision"]["agreed"]["tools"] == ["read_file"]
        guard.check(bound["token"], caller=wire.name, tool="read_file")
        ids.append(bound["id"])
    records = await stack.records(planner.name) + await stack.records(wire.name)
    assert sorted(record.id for record in records if record.grant_id) == sorted(ids)
    if loss == "workers":
        await restarted_since(stack, workers)


async def test_rejecting_what_is_bound_fails_even_after_redis_is_emptied(stack, planner, coder):
    proposal = await planner.query(coder.name, needing(planner))
    await proposal.bind()
    stack.redis().flushall()
    # Spares the wait for a heartbeat.
    await coder.advertise(offering(coder, "read_file", "bash"))
    with pytest.raises(capneg.InvalidInput, match="bound already"):
        await proposal.reject()


async def test_revoking_works_while_redis_is_frozen_and_the_audit_is_full(
    stack, control, planner, coder
):
    kept, by_holder, by_provider, by_operator = await grants_of(planner, coder, 4)
    (by_policy,) = await grants_of(planner, coder, 1, "bash")
    grants = [kept, by_holder, by_provider, by_operator, by_policy]
    expected = ["allowed", *["revoked"] * 4]
    guard = await coder.guard()
    async with room_for(control.store, DECISIONS, 0):
        with pytest.raises(capneg.Unavailable, match="maximum messages exceeded"):
            await planner.negotiate(coder.name, needing(planner), timeout=1)
        with frozen(stack.info["pids"]["redis"]):
            await asyncio.gather(
                planner.revoke(by_holder),
                coder.revoke(by_provider.id),
                control.revoke(by_operator.id, "in an outage"),
                policies.set_policy(control, denying_bash(coder)),
            )
            assert answers(await coder.guard(), grants) == expected
            await eventually(lambda: answers(guard, grants) == expected)


async def test_every_grant_is_found_from_wherever_a_sweep_starts(stack, control, planner, coder):
    # NATS can miscount what a filtered read has left, if one subject lies on both sides of its
    # start and others only past it.
    issued = []
    for name in await stack.enrol(*["planner"] * 6):
        async with stack.connect(name, timeout=PATIENCE) as newcomer:
            grants = await grants_of(newcomer, coder, 3) + await grants_of(planner, coder, 2)
        issued += [grant.id for grant in grants]
    places = {r.id: place async for place, r in control.ledger.live_grants(provider=coder.name)}
    assert sorted(places) == sorted(issued)
    for start in places.values():
        live = control.ledger.live_grants(provider=coder.name, after=[start])
        assert {r.id async for _, r in live} == {key for key in places if places[key] > start}
