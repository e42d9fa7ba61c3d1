"""Which allowances a request spends.

A rule that names the other party counts only once policy has admitted the pair. Otherwise a
stranger could use up a provider's allowance, or tell from its own which rules match a provider.
"""

import math
from collections.abc import Iterable
from typing import Final, Literal

from capneg.engine import Party
from capneg_schemas.errors import Unavailable
from capneg_schemas.policy import RateLimit, Rule
from capneg_workers.allowances import Allowances, Rate
from capneg_workers.registry import Member, Registry
from capneg_workers.telemetry import Telemetry

REQUESTER_DEFAULT: Final = Rate(5_000, 10_000)
PROVIDER_DEFAULT: Final = Rate(20_000, 40_000)


class Limiter:
    def __init__(self, registry: Registry, allowances: Allowances, telemetry: Telemetry) -> None:
        self._registry = registry
        self._allowances = allowances
        self._telemetry = telemetry
        self._limiting: tuple[str, list[Rule]] = "", []

    async def charge_requester(self, sender: Member) -> None:
        """Before any work, whichever provider it asks for."""
        rules = [rule for rule in await self._rules() if _asks(sender, rule)]
        await self._spend("requester", sender.name, _overall(rules))

    async def charge_pair(self, sender: Member, provider: Party) -> None:
        """For an admitted pair. What the requester's own limits refuse costs no provider a turn."""
        rules = await self._rules()
        asking = [rule for rule in rules if _asks(sender, rule)]
        serving = [r for r in rules if provider.fits(r.match.provider, r.match.provider_labels)]
        both = [rule for rule in serving if _asks(sender, rule)]

        overall = _overall(asking)
        if (narrow := _narrowed(overall, [rule.rate_limit for rule in both])) != overall:
            await self._spend("requester", sender.name, narrow)

        for_anyone = (r for r in serving if _is_anyone(r.match.requester, r.match.requester_labels))
        overall = _lowest((rule.provider_rate_limit for rule in for_anyone), PROVIDER_DEFAULT)
        if (narrow := _narrowed(overall, [rule.provider_rate_limit for rule in both])) != overall:
            await self._spend("provider", provider.name, narrow)
        await self._spend("provider", provider.name, overall)

    async def _rules(self) -> list[Rule]:
        policy = await self._registry.policy()
        if self._limiting[0] != policy.digest:
            rules = [r for r in policy.value.rules if r.rate_limit or r.provider_rate_limit]
            self._limiting = policy.digest, rules
        return self._limiting[1]

    async def _spend(self, side: Literal["requester", "provider"], name: str, rate: Rate) -> None:
        if wait := await self._allowances.spend(f"{side}:{name}", rate):
            self._telemetry.count_limited(side)
            verb = "makes" if side == "requester" else "gets"
            message = f"{name} {verb} more requests than its rate limit allows"
            raise Unavailable(message, code="rate_limited", retry_after=wait)


def _asks(sender: Member, rule: Rule) -> bool:
    return Party(sender.name, sender.labels).fits(rule.match.requester, rule.match.requester_labels)


def _is_anyone(names: tuple[str, ...], labels: object) -> bool:
    return "*" in names and not labels


def _overall(rules: Iterable[Rule]) -> Rate:
    general = (r for r in rules if _is_anyone(r.match.provider, r.match.provider_labels))
    return _lowest((rule.rate_limit for rule in general), REQUESTER_DEFAULT)


def _narrowed(overall: Rate, limits: Iterable[RateLimit | None]) -> Rate:
    lowest = _lowest(limits, overall)
    return Rate(min(lowest.per_second, overall.per_second), min(lowest.burst, overall.burst))


def _lowest(limits: Iterable[RateLimit | None], default: Rate) -> Rate:
    """A rate with no burst has a second's worth."""
    stated = [limit for limit in limits if limit]
    rate = min((limit.per_second for limit in stated if limit.per_second), default=None)
    burst = min((limit.burst for limit in stated if limit.burst), default=None)
    return Rate(rate or default.per_second, burst or (math.ceil(rate) if rate else default.burst))
