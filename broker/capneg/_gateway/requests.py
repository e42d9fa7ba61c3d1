"""Read a user's request, and narrow it to what a gateway speaks. Narrowing never adds anything."""

import os
from collections.abc import Sequence
from typing import Final, TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from capneg._readers import load_as
from capneg.engine import speaks
from capneg_schemas.documents import Constraint, Fallback, Protocol, Request

TRANSPORT: Final = "transport"

_Tier = TypeVar("_Tier", Request, Fallback)


def read_request(path: str | os.PathLike[str], agent: str) -> Request:
    """`agent` stands in if the file names none."""
    return load_as(path, Request, agent=agent)


def restrict_protocol(
    request: Request,
    protocol: str,
    versions: Sequence[str],
    transport: str,
    *,
    others: Sequence[str] = (),
) -> Request:
    """Each tier accepts only `versions`: those that it names, or all where it is silent.

    `others` are the protocol's other versions, which a profile could bring back in.
    """

    def fitted(tier: _Tier) -> _Tier:
        if tier.options is not UNSET and TRANSPORT not in tier.options:
            tier = replace(tier, options=tier.options | {TRANSPORT: (transport,)})
        if tier.protocols is UNSET or (request.profile and not tier.protocols):
            return tier
        stated = tier.protocols
        kept = tuple(each for each in versions if not stated or speaks(stated, protocol, each))
        return replace(tier, protocols=(Protocol(protocol, kept),) if kept else stated)

    # Lists make for the clearer refusal. The constraints hold where no list could be narrowed.
    barred = tuple(Constraint(conflict=(f"protocol:{protocol}=={each}",)) for each in others)
    return replace(
        fitted(request),
        fallback=tuple(map(fitted, request.fallback)),
        constraints=request.constraints + barred,
    )
