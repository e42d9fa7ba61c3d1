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
    """The lowest that policy gives any of the agents that the grant has passed through."""
    depth = MAX_DEPTH
    for ancestor in ancestors:
        member = await registry.member(ancestor.holder)
        holder = Party(ancestor.holder, member.labels if member else {})
        depth = min(depth, Rules(policy.value, holder, provider).delegation_depth)
    return depth
