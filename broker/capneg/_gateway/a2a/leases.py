"""The leases of `connect`: one for each version of A2A, since a grant names only one."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from typing import Final, Self

from msgspec import UNSET
from msgspec.structs import replace

from capneg._client import Agent, Grant, Lease, next_grant, renew_soon, renew_with
from capneg._gateway.a2a import media
from capneg._gateway.a2a.protocol import BINDING, PROTOCOL, VERSIONS, agreed_dialect
from capneg._gateway.requests import restrict_protocol
from capneg._tasks import end
from capneg._upstream import Message
from capneg.engine import speaks
from capneg_schemas import documents
from capneg_schemas.documents import Capabilities, Requirements
from capneg_schemas.encoding import plain
from capneg_schemas.errors import Denied, Error

Grants = dict[str, Grant]
"""By their version of A2A."""

_SECONDS_BETWEEN_RENEWALS: Final = 1.0

_log = logging.getLogger("capneg")


class VersionLeases:
    """Revoking one ends all."""

    def __init__(self, agent: Agent, provider: str, request: documents.Request) -> None:
        self._agent = agent
        self._provider = provider
        self._request = _with_plain_text(request)
        self._stack = contextlib.AsyncExitStack()
        self._leases: dict[str, Lease] = {}
        self._renewed_at: dict[str, float] = {}
        self._revocation: Error | None = None

    def lacks(self, version: str) -> bool:
        """Whether the request accepts that version, and there is no lease for it."""
        later = (tier.protocols for tier in self._request.fallback if tier.protocols is not UNSET)
        stated = (self._request.protocols, *later)
        is_accepted = any(not each or speaks(each, PROTOCOL, version) for each in stated)
        return is_accepted and version not in self._leases and not self._revocation

    async def add(self, versions: Sequence[str]) -> Grant:
        """Lease the best of the versions."""
        lease = self._agent.lease(self._provider, self._asking(versions))
        grant = await (await self._stack.enter_async_context(lease)).current()
        endpoints_of(grant)
        version = _version_of(grant) or versions[0]
        # A renewal at another version would end the streams of this one.
        renew_with(lease, self._asking([version]))
        self._leases[version] = lease
        self._stack.push_async_callback(end, asyncio.create_task(self._watch(lease)))
        return grant

    async def grant(self, version: str) -> Grant:
        """Without a lease for that version it is another's, so that the gateway refuses the call.

        It waits out a renewal. While there is no agreement it raises, and the lease keeps trying.
        """
        self._check_not_revoked()
        if version in self._leases:
            return await self._leases[version].current()
        return next(iter((await self.grants()).values()))

    async def grants(self) -> Grants:
        """The current grants. With none, it raises the cause."""
        self._check_not_revoked()
        found: Grants = {}
        for version, lease in self._leases.items():
            with contextlib.suppress(Error):
                found[version] = lease.grant
        version, first = next(iter(self._leases.items()))
        return found or {version: await first.current()}

    async def after(self, grant: Grant, seconds: float, *, renews: bool) -> Grant | None:
        """Its lease's next, if that comes in time. `renews` asks for it before it is due."""
        version = _version_of(grant) or ""
        lease = self._leases[version]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    since = time.monotonic() - self._renewed_at.get(version, 0)
                    if renews and since >= _SECONDS_BETWEEN_RENEWALS:
                        self._renewed_at[version] = time.monotonic()
                        renew_soon(lease)
                    with contextlib.suppress(TimeoutError):
                        following = next_grant(lease, grant)
                        return await asyncio.wait_for(following, _SECONDS_BETWEEN_RENEWALS)
        return None

    def _asking(self, versions: Sequence[str]) -> Message:
        others = [each for each in VERSIONS if each not in versions]
        return plain(restrict_protocol(self._request, PROTOCOL, versions, BINDING, others=others))

    def _check_not_revoked(self) -> None:
        if self._revocation:
            # It is raised for every call, and would gather their tracebacks.
            raise self._revocation.with_traceback(None)

    async def _watch(self, lease: Lease) -> None:
        ending = await lease.wait()
        if ending.code == "closed" or self._revocation:
            return
        _log.error("a lease of %s has ended, and is not taken again: %s", self._provider, ending)
        if ending.code == "revoked":
            self._revocation = ending
            for other in list(self._leases.values()):
                with contextlib.suppress(Error):
                    reason = "the grant for the other version of A2A is revoked"
                    await self._agent.revoke(await other.current(), reason)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()


def endpoints_of(grant: Grant) -> tuple[str, ...]:
    agreed = grant.decision.agreed
    if not (agreed and agreed.endpoints and _version_of(grant)):
        problem = f"{grant.provider} has no endpoint for A2A 0.3 or 1.0 over JSON-RPC"
        raise Denied(problem, code="no_endpoint")
    return agreed.endpoints


def _version_of(grant: Grant) -> str | None:
    agreed = grant.decision.agreed
    return agreed_dialect(agreed) if agreed else None


def _with_plain_text(request: documents.Request) -> documents.Request:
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
