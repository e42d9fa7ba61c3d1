"""How far a grant may be passed on."""

from collections.abc import Sequence
from typing import Final

from capneg.engine import Party, Rules
from capneg_schemas.canonical import Canonical
from capneg_schemas.policy import Policy
from capneg_schemas.records import Ancestor
from capneg_workers.registry import Registry

MAX_DEPTH: Final = 16
"""Whatever the policy says, so that the ancestors fit in a token."""


async def depth_allowed(
    ancestors: Sequence[Ancestor], provider: Party, policy: Canonical[Policy], registry: Registry
) -> int:
    return depth_for(await holders_of(ancestors, registry), provider, policy.value)


async def holders_of(ancestors: Sequence[Ancestor], registry: Registry) -> tuple[Party, ...]:
    members = [(each.holder, await registry.member(each.holder)) for each in ancestors]
    return tuple(Party(name, member.labels if member else {}) for name, member in members)


def depth_for(holders: Sequence[Party], provider: Party, policy: Policy | None) -> int:
    """The lowest that policy gives any of the agents that the grant has passed through."""
    depths = [Rules(policy, holder, provider).delegation_depth for holder in holders]
    return min([MAX_DEPTH, *depths])
