"""Read a user's request, and narrow it to what a gateway speaks. Narrowing never adds anything."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from capneg._readers import load_as
from capneg.engine import speaks, tiers
from capneg_schemas.calls import PAYLOAD_LIMIT
from capneg_schemas.documents import Constraint, Fallback, Protocol, Request, matches
from capneg_schemas.errors import InvalidInput

TRANSPORT: Final = "transport"

_Tier = TypeVar("_Tier", Request, Fallback)


def read_request(path: str | os.PathLike[str], agent: str, *, has_tools: bool = True) -> Request:
    """`agent` stands in if the file names none."""
    request = load_as(path, Request, agent=agent)
    refuse_limits(request.limits, os.fspath(path), has_tools=has_tools)
    return request


def refuse_limits(limits: Iterable[str], source: str, *, has_tools: bool = True) -> None:
    """Raise `InvalidInput` for one that a gateway would show as agreed, and not enforce."""
    for key in sorted(set(limits) - {PAYLOAD_LIMIT}):
        remedy = (
            "State `budgets` to count a tool's calls, or `arguments` to bound what one call says"
            if has_tools
            else "Drop it: nothing counts A2A messages"
        )
        problem = (
            f"cannot be enforced: of limits, a gateway measures only {PAYLOAD_LIMIT}. {remedy}"
        )
        raise InvalidInput(problem, source=source, field=f"limits.{key}")


def named_tools(request: Request) -> list[str]:
    parts = (part for tier, _ in tiers(request) for part in (tier.require, tier.want))
    return [name for part in parts for name in part.tools]


def refuse_qualifiers(
    named: Iterable[str], granted: Iterable[str], pins: Mapping[str, str], source: str
) -> None:
    """Raise `InvalidInput` if one of the names is granted as a qualified form of a tool."""
    qualified = [tool for tool in granted if ":" in tool and tool not in pins]
    for name in named:
        if ":" in name and (tool := next((t for t in qualified if matches(name, t)), None)):
            problem = (
                f"{name!r} is no tool of the server's, and a gateway cannot tell a call's "
                f"qualifier. Name {tool.partition(':')[0]!r}, and restrict it with `arguments`"
            )
            raise InvalidInput(problem, source=source, field="tools")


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
