"""One worker with a single slot in each lane, which a test blocks by pausing Redis's writes."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from capneg._tasks import end
from capneg_workers.server.intake import FairQueue, Lane
from tests.support.documents import needing
from tests.support.stack import OPEN_POLICY, running_stack
from tests.support.waiting import eventually
from tests.support.wire import now, wire_agent

BACKLOG = 4


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    env = {"CAPNEG_CONCURRENCY": "1", "CAPNEG_BACKLOG": str(BACKLOG)}
    folder = tmp_path_factory.mktemp("shedding")
    # So small a burst is never spent on credit: each negotiation writes to Redis.
    exact = {"name": "exact", "rate_limit": {"per_second": 1000, "burst": 1000}}
    policy = OPEN_POLICY | {"rules": [*OPEN_POLICY["rules"], exact]}
    with running_stack(folder, policy, "--workers", "1", env=env) as running:
        yield running


@contextlib.contextmanager
def writes_paused(stack):
    with stack.redis() as redis:
        redis.client_pause(20_000, all=False)
        try:
            yield
        finally:
            redis.client_unpause()


def asking(agent, provider, times=1):
    messages = (agent.negotiation(provider, needing(agent)) for _ in range(times))
    return [asyncio.create_task(agent.send(message)) for message in messages]


async def test_a_flood_is_refused_and_keeps_nobody_else_out(stack, wire, coder):
    """A trap of nats-py: a full subscription drops messages and tells no sender. capneg sheds with
    an answer."""
    (name,) = await stack.enrol("quiet")
    held = await wire.send(wire.negotiation(coder.name, needing(wire)))
    before = stack.metrics()
    async with wire_agent(stack.creds(name)) as quiet:
        with writes_paused(stack):
            flood = asking(wire, coder.name, 20)
            await asyncio.wait(flood[1 + BACKLOG :])
            (modest,) = asking(quiet, coder.name)
            await flood[BACKLOG]
            for message, answer in [
                (wire.message("revoke", grant_id=held["id"], reason=""), "done"),
                (wire.message("confirm", after=0, complete=False), "revocation_list"),
                (wire.message("heartbeat", generation=1, digest=""), "standing"),
                (wire.message("follow"), "event_page"),
            ]:
                assert (await wire.send(message))["type"] == answer
        assert (await modest)["token"]
    refused = await asyncio.gather(*flood[BACKLOG:])
    assert {(r["error"], r["code"]) for r in refused} == {("unavailable", "overloaded")}
    assert all(reply["retry_after"] > 0 for reply in refused)
    assert "overloaded" not in [r.get("code") for r in await asyncio.gather(*flood[:BACKLOG])]
    assert (stack.metrics() - before)["capneg_shed_total", "negotiation", "queue_full"] == 16


async def test_no_revocation_is_shed_whatever_the_backlog_or_its_deadline(wire, coder):
    held = await wire.send(wire.negotiation(coder.name, needing(wire)))
    times = dict.fromkeys(("sent", "deadline"), now())
    orders = (wire.message("revoke", grant_id=held["id"], reason="", **times) for _ in range(60))
    assert {reply["type"] for reply in await asyncio.gather(*map(wire.send, orders))} == {"done"}


async def test_what_waited_past_its_deadline_is_dropped(stack, wire, coder):
    times = dict.fromkeys(("sent", "deadline"), now())
    stale = wire.negotiation(coder.name, needing(wire), **times)
    with writes_paused(stack):
        for message in (wire.negotiation(coder.name, needing(wire)), stale):
            await wire.connection.publish(wire.subject(), wire.frame(message))
        await wire.send(wire.message("follow"))
    await eventually(lambda: stack.metrics()["capneg_shed_total", "negotiation", "deadline"])
    assert len(await stack.records(wire.name)) == 1


async def test_copies_of_a_message_that_is_in_hand_are_not_served(stack, wire, coder):
    frame = wire.frame(wire.negotiation(coder.name, needing(wire)))
    inbox = await wire.connection.subscribe(wire.connection.new_inbox())
    with writes_paused(stack):
        for _ in range(3 * BACKLOG):
            await wire.connection.publish(wire.subject(), frame, inbox.subject)
        await wire.send(wire.message("follow"))
    first = await inbox.next_msg(30)
    await wire.send(wire.negotiation(coder.name, needing(wire)))
    assert (b'"token":"ey' in first.data, inbox.pending_msgs) == (True, 0)
    await wire.connection.publish(wire.subject(), frame, inbox.subject)
    assert (await inbox.next_msg(30)).data == first.data


async def test_copies_with_their_own_reply_subjects_share_one_reply(stack, wire, coder):
    frame, connection = wire.frame(wire.negotiation(coder.name, needing(wire))), wire.connection
    inboxes = [await connection.subscribe(connection.new_inbox()) for _ in range(3 * BACKLOG)]
    with writes_paused(stack):
        for inbox in inboxes:
            await connection.publish(wire.subject(), frame, inbox.subject)
        await wire.send(wire.message("follow"))
    (reply,) = {(await inbox.next_msg(30)).data for inbox in inboxes}
    assert b'"token":"ey' in reply


async def test_the_client_comes_back_until_it_is_served(stack, planner, coder):
    calls = (planner.negotiate(coder.name, needing(planner)) for _ in range(12))
    assert len({grant.id for grant in await asyncio.gather(*calls)}) == 12
    assert stack.metrics()["capneg_retries_total", "overloaded"]


def test_agents_take_turns():
    queue = FairQueue(10)
    for item in ("a1", "a2", "a3", "b1", "c1"):
        queue.put(item[0], item, 1)
    assert [item for _, item in iter(lambda: queue.take(bool), None)] == [
        "a1",
        "b1",
        "c1",
        "a2",
        "a3",
    ]


async def test_one_agent_cannot_hold_every_slot():
    release, started = asyncio.Event(), []

    async def serve(message, waited):
        started.append(message.agent)
        await release.wait()

    lane = Lane(serve, slots=4, capacity=100, least_size=1)
    for agent in "aaaaab":
        lane.add(SimpleNamespace(agent=agent, frame=b"x"))
    await eventually(lambda: len(started) == 4)
    release.set()
    await lane.finish()
    await end(*lane.abandon())
    assert "".join(started) == "aaabaa"


@pytest.mark.parametrize(("sent", "most_at_once"), [(100, 16), (1000, 1)])
async def test_a_flood_gets_few_turns_in_any_pass_of_the_loop(sent, most_at_once):
    serving, seen, served = set(), [], []

    async def serve(message, waited):
        serving.add(message.number)
        for _ in range(12):
            await asyncio.sleep(0)
        seen.append(len(serving))
        serving.remove(message.number)
        served.append(message.number)

    lane = Lane(serve, slots=128, capacity=sent, least_size=1)
    for number in range(sent):
        lane.add(SimpleNamespace(agent="a", frame=b"x", number=number))
    await lane.finish()
    assert max(seen[32 : sent // 2]) == most_at_once
    assert sorted(served) == list(range(sent))


async def test_a_backlog_gets_fewer_turns_only_while_another_agent_is_served():
    serving, seen, release = set(), [], asyncio.Event()

    async def serve(message, waited):
        if message.agent == "bystander":
            await release.wait()
            return
        serving.add(message.number)
        for _ in range(12):
            await asyncio.sleep(0)
        seen.append(len(serving))
        serving.remove(message.number)
        if len(seen) == 50:
            release.set()

    lane = Lane(serve, slots=128, capacity=128, least_size=1)
    for number, agent in enumerate(["bystander", *"a" * 128]):
        lane.add(SimpleNamespace(agent=agent, frame=b"x", number=number))
    await lane.finish()
    assert (max(seen[16:50]) <= 5, max(seen[50:90]), len(seen)) == (True, 16, 128)


@pytest.mark.parametrize(("slots", "cap"), [(1, 1), (8, 6), (32, 8), (128, 16), (1024, 128)])
async def test_an_agents_cap_follows_the_lanes_size(slots, cap):
    async def serve(message, waited):
        await asyncio.Event().wait()

    lane = Lane(serve, slots, capacity=0, least_size=1)
    shed = [lane.add(SimpleNamespace(agent="a", frame=b"x")) for _ in range(slots + 1)]
    await asyncio.sleep(0)
    await end(*lane.abandon())
    assert shed.count([]) == cap
