"""Stand in for an A2A agent: advertise what its card offers, and let only granted calls through."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Final

from capneg._client.agent import Agent
from capneg._gateway.a2a.proxy import Proxy
from capneg._gateway.a2a.upstream import Upstream
from capneg._gateway.a2a.webhooks import Webhooks
from capneg._gateway.gate import Gate
from capneg._gateway.jsonrpc import Message
from capneg._gateway.remote import Remote
from capneg._gateway.web import Listener
from capneg._tasks import end, pause
from capneg_schemas.errors import Error

REFRESH_SECONDS: Final = 30.0

_RETRY_SECONDS: Final = 1.0

_log = logging.getLogger("capneg")


@contextlib.asynccontextmanager
async def serving(
    agent: Agent,
    listener: Listener,
    upstream_url: str,
    headers: Mapping[str, str] | None = None,
    *,
    observe: bool = False,
    agent_checks_skills: bool = False,
    output_types: Sequence[str] = (),
    refresh_seconds: float = REFRESH_SECONDS,
) -> AsyncIterator[str]:
    """Yields the URL to call, once it is advertised."""
    url = f"{listener.url}/"
    async with contextlib.AsyncExitStack() as stack:
        upstream = Upstream(
            Remote(upstream_url, headers),
            output_types=output_types,
            agent_checks_skills=agent_checks_skills,
        )
        stack.push_async_callback(upstream.remote.close)
        # Every call that is forwarded carries its grant.
        upstream.remote.check_way_for_credentials()
        descriptor = (await upstream.refresh()).descriptor(agent.name, url)
        guard = await agent.guard()
        stack.push_async_callback(guard.close)
        gate = Gate(guard, listener.url, observe=observe)
        webhooks = await stack.enter_async_context(Webhooks(agent, upstream))
        proxy = Proxy(gate, upstream, webhooks, url, agent_checks_skills=agent_checks_skills)
        stack.push_async_callback(proxy.aclose)
        await stack.enter_async_context(listener.serving(proxy.handle))
        await agent.advertise(descriptor)
        following = _follow(agent, upstream, url, descriptor, refresh_seconds)
        stack.push_async_callback(end, asyncio.create_task(following))
        yield url


async def _follow(
    agent: Agent, upstream: Upstream, url: str, advertised: Message | None, seconds: float
) -> None:
    while True:
        await pause(seconds if advertised else _RETRY_SECONDS, upstream.changed)
        offer = await upstream.look_again()
        if offer and (descriptor := offer.descriptor(agent.name, url)) != advertised:
            try:
                await agent.advertise(descriptor)
                advertised = descriptor
                _log.info("the agent's card has changed, and is advertised anew")
            except Error as error:
                if advertised:
                    _log.warning("the agent's changed card is not advertised yet: %s", error)
                advertised = None
