"""What takes the place of an inherited agent, grant or lease in a forked child.

Only a blocking agent can do this unasked, as an asynchronous one's event loop is the program's.
"""

import asyncio
import contextlib
import dataclasses

from capneg._client.agent import Agent
from capneg._client.clock import Moment
from capneg._client.events import follow_changes
from capneg._client.guard import Guard
from capneg._client.lease import Lease, branch_off
from capneg._client.negotiation import Grant, Proposal
from capneg._client.tokens import unverified_claims
from capneg_schemas.errors import Denied, Unavailable
from capneg_schemas.records import ORDERED
from capneg_schemas.wire import Event


async def own_agent(inherited: Agent) -> Agent:
    """It advertises nothing, but its guards hold grants to the tools that the parent defined."""
    agent = Agent(inherited._channel._credentials, inherited._channel.key, inherited._timeout)
    agent._advertiser.inherit_definitions(inherited._advertiser)
    return await agent


def own_grant(inherited: Grant, agent: Agent) -> Grant:
    origin = dataclasses.replace(inherited._origin, channel=agent._channel)
    return dataclasses.replace(inherited, _origin=origin)


async def own_lease(inherited: Lease, agent: Agent) -> Lease:
    """It renews the parent's grant, so that it shares its budgets and ends if that is revoked."""
    lease = Lease(agent._channel, inherited._provider, inherited._request, inherited._timeout)
    if inherited.ended:  # Or not yet entered.
        lease._ending = inherited._ending
        return lease
    if order := await _find_order(lease, [held.grant for held in inherited._held]):
        lease._ending = Denied(f"the grant is revoked: {order.reason}", code="revoked")
        return lease
    branch_off(lease, inherited)
    await lease.__aenter__()
    # Of no epoch, so that it heeds their revocation, but neither uses them nor gives them back.
    lease._held[:0] = [held._replace(epoch=-1) for held in inherited._held]
    return lease


async def _find_order(lease: Lease, grants: list[Grant]) -> Event | None:
    """An order that revoked one of them, which may have come at any time since the fork."""
    ids, since = {grant.id for grant in grants}, Moment()
    since.wall = min(since.wall, unverified_claims(grants[0].token).iat)
    try:
        async with (
            asyncio.timeout(lease._timeout),
            contextlib.aclosing(follow_changes(lease._channel, since)) as pages,
        ):
            async for page in pages:
                for event in page.events:
                    if event.grant_id in ids and event.cause in ORDERED:
                        return event
                if not page.more:
                    break
    except TimeoutError:
        raise Unavailable("no worker answered in time", code="timeout") from None
    return None


def loop_of(thing: Agent | Grant | Lease | Guard | Proposal) -> asyncio.AbstractEventLoop | None:
    """The event loop that it must be used on. None if any will do, or none would."""
    if isinstance(thing, Guard | Proposal):
        return None
    channel = thing._origin.channel if isinstance(thing, Grant) else thing._channel
    if channel is None or channel.is_inherited or not channel.loop:
        return None
    return channel.loop if channel.loop.is_running() else None
