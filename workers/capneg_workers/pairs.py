"""Two agents as the operator sees them, whatever one asks of the other."""

from typing import Final

from msgspec import Struct

from capneg.engine import Party, Rules
from capneg_schemas.canonical import Canonical
from capneg_schemas.policy import Policy
from capneg_schemas.records import Holds
from capneg_workers.memo import Memo
from capneg_workers.registry import Member, Registry

_CAPACITY: Final = 32_000
_LEAST_SIZE: Final = 8
"""A pair counts for this many rules, and for each that matches it."""


class Pair(Struct, frozen=True):
    """`holder` and `member` are the two enrolments. Either may be missing."""

    requester: Party
    provider: Party
    holder: Member | None
    member: Member | None
    policy: Canonical[Policy]
    holds: Holds
    rules: Rules

    @property
    def is_admitted(self) -> bool:
        return self.rules.admit_pair and not self.holds.on(self.requester.name, self.provider.name)


class Pairs:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._known: Memo[tuple[str, str], Pair] = Memo(_CAPACITY)

    async def of(self, name: str, holder: Member | None, provider_name: str) -> Pair:
        member = await self._registry.member(provider_name)
        policy, holds = await self._registry.policy(), await self._registry.holds()
        requester = Party(name, holder.labels if holder else {})
        provider = Party(provider_name, member.labels if member else {})
        known = self._known.get((name, provider_name))
        if known and (known.policy, known.requester, known.provider) == (
            policy,
            requester,
            provider,
        ):
            return Pair(requester, provider, holder, member, policy, holds, known.rules)
        rules = Rules(policy.value, requester, provider)
        pair = Pair(requester, provider, holder, member, policy, holds, rules)
        self._known.put((name, provider_name), pair, _LEAST_SIZE + len(rules.matching))
        return pair
