"""What takes the place of an inherited agent, grant or lease in a forked child.

Only a blocking agent can do this unasked, as an asynchronous one's event loop is the program's.
"""

import asyncio
import dataclasses
import os
from typing import Final
from weakref import WeakSet

from capneg._client.agent import Agent
from capneg._client.guard import Guard
from capneg._client.joining import Joiner
from capneg._client.lease import Lease, enter_in_child, follow_lineage
from capneg._client.negotiation import Grant, Proposal
from capneg._threads import blocking_loop
from capneg_schemas.errors import InvalidInput

_shared: Final[WeakSet[Lease]] = WeakSet()
"""The leases of blocking agents. Only the blocking loop adds to it and walks it."""


async def own_agent(inherited: Agent) -> Agent:
    """It advertises nothing, but its guards hold grants to the tools that the parent defined.

    The child of an instance is an instance of its own.
    """
    channel, joiner = inherited._channel, inherited._joiner
    source = Joiner(joiner.settings) if joiner else channel.unopened_copy()
    agent = Agent(source, inherited._timeout, inherited._files)
    await agent._join()
    agent._advertiser.inherit_definitions(inherited._advertiser)
    return await agent


def own_grant(inherited: Grant, agent: Agent) -> Grant:
    if agent._joiner:
        problem = "the grant is the parent process's, which is another instance: negotiate again"
        raise InvalidInput(problem, code="forked")
    origin = dataclasses.replace(inherited._origin, channel=agent._channel)
    return dataclasses.replace(inherited, _origin=origin)


async def own_lease(inherited: Lease, agent: Agent) -> Lease:
    """It shares the budgets of the parent's, and an order that ends either ends both.

    But an instance cannot renew another's grants, so its lease starts anew.
    """
    lease = Lease(agent._channel, inherited._provider, inherited._request, inherited._timeout)
    if inherited.ended:  # Or not yet entered.
        lease._ending = inherited._ending
    elif agent._joiner:
        await lease.__aenter__()
    else:
        await enter_in_child(lease, inherited)
    return lease


def share_with_children(lease: Lease) -> None:
    """After a fork, it will heed the revocation of the grants that children get."""
    _shared.add(lease)


def _follow_children() -> None:
    def follow() -> None:
        for lease in _shared:
            if not (lease._channel.is_inherited or lease._channel.instance):
                follow_lineage(lease)

    if _shared:
        blocking_loop().call_soon_threadsafe(follow)


os.register_at_fork(after_in_parent=_follow_children, after_in_child=_shared.clear)


def loop_of(thing: Agent | Grant | Lease | Guard | Proposal) -> asyncio.AbstractEventLoop | None:
    """The event loop that it must be used on. None if any will do, or none would."""
    if isinstance(thing, Guard | Proposal):
        return None
    channel = thing._origin.channel if isinstance(thing, Grant) else thing._channel
    if channel is None or channel.is_inherited or not channel.loop:
        return None
    return channel.loop if channel.loop.is_running() else None
