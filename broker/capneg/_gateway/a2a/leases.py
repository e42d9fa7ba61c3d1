"""Hold a grant for each version of A2A, as one grant names only one. They are revoked together."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import Self

from msgspec import UNSET
from msgspec.structs import replace

from capneg._client.agent import Agent
from capneg._client.grant import Grant
from capneg._client.lease import Lease
from capneg._gateway.a2a import media
from capneg._gateway.a2a.dialects import BINDING, PROTOCOL, VERSIONS, agreed_dialect
from capneg._gateway.asking import speaking
from capneg._tasks import end
from capneg.engine._protocols import speaks
from capneg_schemas.canonical import plain
from capneg_schemas.documents import Capabilities, Request, Requirements
from capneg_schemas.errors import Error

Grants = dict[str | None, Grant]
"""By their version of A2A."""

_log = logging.getLogger("capneg")


class Leases:
    def __init__(self, agent: Agent, provider: str, request: Request) -> None:
        self._agent = agent
        self._provider = provider
        self._request = _with_plain_text(request)
        self._stack = contextlib.AsyncExitStack()
        self._leases: list[Lease] = []
        self._revocation: Error | None = None

    def accepts(self, version: str) -> bool:
        later = (tier.protocols for tier in self._request.fallback if tier.protocols is not UNSET)
        stated = (self._request.protocols, *later)
        return any(not each or speaks(each, PROTOCOL, version) for each in stated)

    async def add(self, versions: Sequence[str]) -> Grant:
        """Lease the best of the versions."""
        others = [each for each in VERSIONS if each not in versions]
        request = speaking(self._request, PROTOCOL, versions, BINDING, others=others)
        lease = self._agent.lease(self._provider, plain(request))
        self._leases.append(await self._stack.enter_async_context(lease))
        self._stack.push_async_callback(end, asyncio.create_task(self._watch(lease)))
        return await lease.current()

    async def grants(self) -> Grants:
        """With none left, it raises what ended them."""
        found: Grants = {}
        errors = []
        for lease in self._leases:
            try:
                grant = await lease.current()
            except Error as error:
                errors.append(error)
            else:
                found.setdefault(version_of(grant), grant)
        revocations = (error for error in errors if error.code == "revoked")
        if ending := next(revocations, None if found else errors[0]):
            # It is raised for every call, and would gather their tracebacks.
            raise ending.with_traceback(None)
        return found

    async def _watch(self, lease: Lease) -> None:
        ending = await lease.wait()
        if ending.code == "closed" or self._revocation:
            return
        _log.error("a lease of %s has ended, and is not taken again: %s", self._provider, ending)
        if ending.code == "revoked":
            self._revocation = ending
            for other in self._leases:
                with contextlib.suppress(Error):
                    reason = "the grant for the other version of A2A is revoked"
                    await self._agent.revoke(await other.current(), reason)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()


def version_of(grant: Grant) -> str | None:
    agreed = grant.decision.agreed
    return agreed_dialect(agreed) if agreed else None


def _with_plain_text(request: Request) -> Request:
    """A tier that names no input type wants plain text, and likewise for output."""

    def wishes(require: Requirements, want: Capabilities) -> Capabilities:
        named = {feature.partition(":")[0] for feature in (*require.features, *want.features)}
        added = (f"{way}:{media.TEXT}" for way in ("input", "output") if way not in named)
        return replace(want, features=(*want.features, *added))

    if request.profile:
        return request  # It may name types, which only the broker knows.
    fallback = tuple(
        replace(tier, want=wishes(tier.require or request.require, tier.want or request.want))
        for tier in request.fallback
    )
    return replace(request, want=wishes(request.require, request.want), fallback=fallback)
