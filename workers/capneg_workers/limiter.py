"""Which allowances a request spends.

A rule that names the other party counts only once policy has admitted the pair. Otherwise a
stranger could use up a provider's allowance, or tell from its own which rules match a provider.
"""

import math
from collections.abc import Iterable
from typing import Final

from capneg.engine import Party
from capneg_schemas.canonical import Canonical
from capneg_schemas.errors import Unavailable
from capneg_schemas.policy import Policy, RateLimit, Rule
from capneg_schemas.replies import Failed
from capneg_workers.allowances import Allowance, Charge, Rate
from capneg_workers.flooders import Flooders
from capneg_workers.memo import Memo
from capneg_workers.registry import Member
from capneg_workers.telemetry import Telemetry
from capneg_workers.trips import Slip, Trips

REQUESTER_DEFAULT: Final = Rate(5_000, 10_000)
PROVIDER_DEFAULT: Final = Rate(20_000, 40_000)

_BYTES_PER_REQUEST: Final = 16 << 10
"""The audit keeps each request whole, so a large one counts for several."""
_CHARGES_KEPT: Final = 2048


class Limiter:
    def __init__(self, trips: Trips, telemetry: Telemetry) -> None:
        self._trips = trips
        self._telemetry = telemetry
        self._charges: Memo[tuple[object, ...], Charge] = Memo(_CHARGES_KEPT)
        self._flooders = Flooders()

    def charge(
        self,
        policy: Canonical[Policy],
        sender: Member,
        *,
        size: int | None = None,
        provider: Party | None = None,
    ) -> Charge:
        """With the request's `size`, the sender's overall allowance; with an admitted `provider`,
        those of the pair."""
        weight = 0 if size is None else 1 + size // _BYTES_PER_REQUEST
        other = provider and (provider.name, *provider.labels.items())
        key = policy.digest, sender.name, weight, other, *sender.labels.items()
        if (charge := self._charges.get(key)) is None:
            allowances = _allowances(policy.value, Party(sender.name, sender.labels), provider)
            own = [allowances[0]._replace(weight=weight)] if weight else []
            charge = Charge(self._trips, own + allowances[1:])
            self._charges.put(key, charge, 1)
        return charge

    def known_refusal(self, name: str) -> Failed | None:
        """For what a flood has far too many of. It needs neither Redis nor a signature's check."""
        if not (wait := self._flooders.wait_for(name)):
            return None
        self._telemetry.count_limited("requester")
        message = _too_many("requester", name)
        return Failed("unavailable", "rate_limited", message, retry_after=wait)

    async def spend(self, charge: Charge, begun: Slip | None = None) -> None:
        if shortfall := await charge.spend(begun):
            self._telemetry.count_limited(shortfall.allowance.side)
            if shortfall.allowance.is_overall and shortfall.allowance.weight == 1:
                self._flooders.note(shortfall)
            message = _too_many(shortfall.allowance.side, shortfall.allowance.name)
            raise Unavailable(message, code="rate_limited", retry_after=shortfall.wait)


def _too_many(side: str, name: str) -> str:
    verb = "makes" if side == "requester" else "gets"
    return f"{name} {verb} more requests than its rate limit allows"


def _allowances(policy: Policy, sender: Party, provider: Party | None) -> list[Allowance]:
    """The requester's come first: what they refuse costs no provider a turn."""
    rules = [rule for rule in policy.rules if rule.rate_limit or rule.provider_rate_limit]
    overall = _overall(rule for rule in rules if _asks(sender, rule))
    found = [Allowance("requester", sender.name, overall, is_overall=True)]
    if provider is None:
        return found
    serving = [r for r in rules if provider.fits(r.match.provider, r.match.provider_labels)]
    both = [rule for rule in serving if _asks(sender, rule)]
    if (narrow := _narrowed(overall, [rule.rate_limit for rule in both])) != overall:
        found.append(Allowance("requester", sender.name, narrow))

    for_anyone = (r for r in serving if _is_anyone(r.match.requester, r.match.requester_labels))
    overall = _lowest((rule.provider_rate_limit for rule in for_anyone), PROVIDER_DEFAULT)
    if (narrow := _narrowed(overall, [rule.provider_rate_limit for rule in both])) != overall:
        found.append(Allowance("provider", provider.name, narrow))
    return [*found, Allowance("provider", provider.name, overall)]


def _asks(sender: Party, rule: Rule) -> bool:
    return sender.fits(rule.match.requester, rule.match.requester_labels)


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
