"""The leases of `connect`: one for each version of A2A."""

import contextlib
from collections.abc import Sequence

from msgspec import UNSET
from msgspec.structs import replace

from capneg._client import Agent, Grant
from capneg._gateway.a2a import media
from capneg._gateway.a2a.protocol import BINDING, PROTOCOL, VERSIONS, agreed_dialect
from capneg._gateway.lease_group import LeaseGroup
from capneg._gateway.requests import restrict_protocol
from capneg.engine import speaks
from capneg_schemas import documents
from capneg_schemas.documents import Capabilities, Requirements
from capneg_schemas.errors import Denied, Error

Grants = dict[str, Grant]
"""By their version of A2A."""


class VersionLeases(LeaseGroup):
    def __init__(self, agent: Agent, provider: str, request: documents.Request) -> None:
        super().__init__(agent, provider, request)
        self._request = _with_plain_text(request)

    def request_for(self, versions: Sequence[str]) -> documents.Request:
        others = [each for each in VERSIONS if each not in versions]
        return restrict_protocol(self._request, PROTOCOL, versions, BINDING, others=others)

    def version_of(self, grant: Grant) -> str:
        endpoints_of(grant)
        return _version_of(grant) or ""

    def lacks(self, version: str) -> bool:
        """Whether the request accepts that version, and there is no lease for it."""
        later = (tier.protocols for tier in self._request.fallback if tier.protocols is not UNSET)
        stated = (self._request.protocols, *later)
        is_accepted = any(not each or speaks(each, PROTOCOL, version) for each in stated)
        return is_accepted and version not in self.leases and not self.revocation

    async def grant(self, version: str) -> Grant:
        """Without a lease for that version it is another's, so that the gateway refuses the call.

        It waits out a renewal. While there is no agreement it raises, and the lease keeps trying.
        """
        self.check_not_revoked()
        if version in self.leases:
            return await self.leases[version].current()
        return next(iter((await self.grants()).values()))

    async def grants(self) -> Grants:
        """The current grants. With none, it raises the cause."""
        self.check_not_revoked()
        found: Grants = {}
        for version, lease in self.leases.items():
            with contextlib.suppress(Error):
                found[version] = lease.grant
        version, first = next(iter(self.leases.items()))
        return found or {version: await first.current()}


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
