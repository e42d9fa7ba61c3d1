"""An agent hears of its own grants, in order, and can go on from where it stopped."""

import asyncio
import time
from unittest import mock

import pytest

import capneg
from capneg_ops.admin.control import controlling
from capneg_schemas.wire import Cursor
from capneg_workers.handlers import events as feed
from tests.support.documents import decision_of, needing, offering
from tests.support.waiting import take


def told(events):
    return [(event.type, event.grant_id) for event in events]


async def test_each_party_hears_of_its_own_grants_alone(join, planner, coder):
    other = await join("planner")
    await planner.negotiate(coder.name, needing(planner))
    mine, providers = planner.events(), coder.events()
    others = await other.negotiate(coder.name, needing(other))
    with pytest.raises(capneg.Rejected) as refusal:
        await planner.negotiate(coder.name, needing(planner, "bash:rm"))
    grant = await planner.negotiate(coder.name, needing(planner))
    await coder.revoke(grant, "closing time")

    ours = [("agreed", grant.id), ("revoked", grant.id)]
    rejected, agreed, revoked = heard = await take(mine, 3)
    assert told(heard) == [("rejected", refusal.value.id), *ours]
    assert told(await take(providers, 3)) == [("agreed", others.id), *ours]
    assert rejected.reason == "tool:bash:rm: not available to you"
    assert (agreed.requester, agreed.provider) == (planner.name, coder.name)
    assert (revoked.cause, revoked.reason) == ("provider", "closing time")
    assert agreed.expires_at == revoked.expires_at == grant.expires_at
    await planner.close()
    assert [event async for event in mine] == []


async def test_a_subscriber_that_was_away_misses_nothing(stack, planner, coder):
    events = planner.events()
    first = await planner.negotiate(coder.name, needing(planner))
    (last_heard,) = await take(events, 1)
    await planner.close()
    await coder.revoke(first)
    async with stack.connect(planner.name) as returned:
        brief = await returned.negotiate(coder.name, needing(planner) | {"ttl": 2})
        stack.redis().flushall()
        heard = await take(returned.events(after=last_heard.cursor), 3)
        assert told(heard) == [("revoked", first.id), ("agreed", brief.id), ("expiring", brief.id)]
        assert heard[-1].time < brief.expires_at
        await coder.revoke(brief)
        assert told(await take(returned.events(after=heard[-1].cursor), 1)) == [
            ("revoked", brief.id)
        ]
        with pytest.raises(capneg.InvalidInput, match="not the cursor"):
            returned.events(after="1.2.x")


async def test_a_grant_from_before_the_subscription_is_reported_as_expiring(planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner) | {"ttl": 3})
    assert told(await take(planner.events(), 1)) == [("expiring", grant.id)]


async def test_pages_of_any_size_give_each_event_once_and_a_grant_before_its_end(
    stack, planner, coder
):
    began, expected = int(time.time() * 1000), []
    for number in range(12):
        grant = await planner.negotiate(coder.name, needing(planner))
        expected += [("agreed", grant.id)]
        if number % 3:
            await planner.revoke(grant)
            expected += [("revoked", grant.id)]
    async with controlling(stack.operator) as control:
        source = feed.EventFeed(control.ledger, control.registry)
        for size in (1, 5, 200):
            cursor, heard, more = await source.cursor_at(began), [], True
            while more:
                with mock.patch.object(feed, "_PAGE", size):
                    page = await source.page(cursor, coder.name)
                cursor, heard, more = Cursor.parse(page.cursor), [*heard, *page.events], page.more
            assert told(heard) == expected


async def test_a_change_is_told_only_to_those_who_may_know_of_it(stack, join, planner, coder):
    guest, blocked = await join("guest"), await join("planner")
    for agent in (blocked, guest, planner):
        await agent.negotiate(coder.name, needing(agent))
    async with controlling(stack.operator) as control:
        await control.hold(blocked.name, coder.name, "enough")
    outcasts = blocked.events()
    guests, planners = guest.events(), planner.events()
    await coder.advertise(offering(coder, "read_file", "bash", "payroll"))
    assert told(await take(planners, 1)) == [("capabilities_changed", None)]
    await decision_of(guest.negotiate(coder.name, needing(guest, "marker")))
    await coder.advertise(offering(coder, "read_file", "read_more"))
    heard, _ = await asyncio.gather(take(guests, 2), take(planners, 1))
    assert [event.type for event in heard] == ["rejected", "capabilities_changed"]
    await decision_of(blocked.negotiate(coder.name, needing(blocked)))
    assert [event.type for event in await take(outcasts, 1)] == ["rejected"]
