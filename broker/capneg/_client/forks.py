"""What takes the place of an inherited agent, grant or lease in a forked child.

Only a blocking agent can do this unasked, as an asynchronous one's event loop is the program's.
"""

import asyncio
import dataclasses

from capneg._client.agent import Agent
from capneg._client.guard import Guard
from capneg._client.lease import Lease, branch_off
from capneg._client.negotiation import Grant, Proposal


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
    if not inherited._held:
        return lease
    if inherited.ended:
        return inherited
    branch_off(lease, inherited)
    return await lease.__aenter__()


def loop_of(thing: Agent | Grant | Lease | Guard | Proposal) -> asyncio.AbstractEventLoop | None:
    """The event loop that it must be used on. None if any will do, or none would."""
    if isinstance(thing, Guard | Proposal):
        return None
    channel = thing._origin.channel if isinstance(thing, Grant) else thing._channel
    if channel is None or channel.is_inherited or not channel.loop:
        return None
    return channel.loop if channel.loop.is_running() else None
