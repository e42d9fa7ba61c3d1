"""The policy's rate limits, which all workers share through Redis.

Each allowance is one key, kept by the generic cell rate algorithm on Redis's own clock. The key
holds the time at which the allowance is full again, so a missing key is a full allowance.

A rule that names the other party counts only once policy has admitted the pair. Otherwise a
stranger could use up a provider's allowance, or learn from its own which rules match a provider.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from cachetools import TTLCache

from capneg._token_bucket import TokenBucket
from capneg.engine import Party
from capneg_schemas.documents import Policy, RateLimit, Rule
from capneg_schemas.errors import Unavailable
from capneg_workers.store.redis import KEY_PREFIX, RedisStore
from capneg_workers.store.registry import Member, Registry
from capneg_workers.telemetry.metrics import Metrics

_MICROS: Final = 1_000_000
_LONGEST: Final = 10**15
"""Microseconds. Added to the time, it is still exact in Lua's numbers."""

_BYTES_PER_REQUEST: Final = 16 << 10
"""A large request takes long to read, so it counts for several."""

_REFUSALS_OF_A_FLOOD: Final = 32
_FLOOD_SECONDS: Final = 0.5
_LEAST_LOCAL_RATE: Final = 10
_LOCAL_BURST_SECONDS: Final = 0.01

# ARGV: for each key, the microseconds that this request costs and that a whole burst does.
# A last one, if given, is the microseconds that must be left over.
# It spends the keys in turn. For the first that falls short, it returns its number and the wait.
# A time too far ahead is pulled back: a new master's clock may be behind the old one's.
_SPEND: Final = """#!lua flags=allow-oom
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
for i, key in ipairs(KEYS) do
    local cost, whole = tonumber(ARGV[2 * i - 1]), tonumber(ARGV[2 * i])
    local held = tonumber(redis.pcall('GET', key)) or 0
    local owed = held > now and math.min(held - now, whole) or 0
    local wait = owed + cost + (ARGV[2 * #KEYS + 1] or 0) - whole
    if wait <= 0 then owed = owed + cost end
    if now + owed ~= held then
        redis.call('SET', key, string.format('%.0f', now + owed),
            'PX', string.format('%.0f', owed / 1000 + 1000))
    end
    if wait > 0 then return {i, wait} end
end
return {}
"""


class Rate(NamedTuple):
    per_second: float
    burst: int


REQUESTER_DEFAULT: Final = Rate(5_000, 10_000)
PROVIDER_DEFAULT: Final = Rate(20_000, 40_000)


class _Quota(NamedTuple):
    side: Literal["requester", "provider"]
    name: str
    rate: Rate
    weight: int = 1
    """How many requests this one counts for, up to a whole burst."""


class RateLimiter:
    def __init__(self, redis: RedisStore, registry: Registry, metrics: Metrics) -> None:
        self._redis = redis
        self._registry = registry
        self._metrics = metrics
        self._local = LocalRateLimiter()

    async def charge_sender(self, sender: Member, request_size: int) -> None:
        """Spend the sender's allowance for all providers together. Raises Unavailable."""
        policy = (await self._registry.policy()).value
        rate = _overall_rate(policy, Party(sender.name, sender.labels))
        weight = 1 + request_size // _BYTES_PER_REQUEST
        try:
            await self._spend([_Quota("requester", sender.name, rate, weight)])
        except Unavailable as refusal:
            if refusal.code == "rate_limited" and weight == 1:
                self._local.note_refusal(sender.name, rate, refusal.retry_after)
            raise

    async def charge_pair(self, sender: Member, provider: Party) -> None:
        """Spend the allowances that depend on the provider. Raises Unavailable."""
        policy = (await self._registry.policy()).value
        await self._spend(_pair_quotas(policy, Party(sender.name, sender.labels), provider))

    def local_refusal(self, name: str) -> Unavailable | None:
        """The refusal for a flood's surplus. It needs neither Redis nor a signature check."""
        wait = self._local.wait_for(name)
        return self._refusal("requester", name, wait) if wait else None

    async def _spend(self, quotas: list[_Quota]) -> None:
        # In a cluster, a script may touch only one key.
        for part in [[each] for each in quotas] if self._redis.is_cluster else [quotas]:
            if short := await self._redis.call("EVAL", _SPEND, len(part), *_keys_and_costs(part)):
                number, micros = short
                raise self._refusal(part[number - 1].side, part[number - 1].name, micros / _MICROS)

    def _refusal(
        self, side: Literal["requester", "provider"], name: str, wait: float
    ) -> Unavailable:
        self._metrics.count_limited(side)
        verb = "makes" if side == "requester" else "gets"
        message = f"{name} {verb} more requests than its rate limit allows"
        return Unavailable(message, code="rate_limited", retry_after=wait)


@dataclass
class _Flood:
    rate: float
    bucket: TokenBucket
    refusals: int = 0
    has_room_at: float = 0


class LocalRateLimiter:
    """Once Redis keeps refusing an agent, this worker lets through only twice the agent's rate.

    Redis still refuses half of those, which shows that the flood goes on. When it stops refusing,
    the agent is soon forgotten here.
    """

    def __init__(self) -> None:
        self._floods: TTLCache[str, _Flood] = TTLCache(math.inf, _FLOOD_SECONDS, time.monotonic)

    def note_refusal(self, name: str, rate: Rate, wait: float) -> None:
        if (flood := self._floods.get(name)) is None:
            local = max(2 * rate.per_second, _LEAST_LOCAL_RATE)
            flood = _Flood(local, TokenBucket(local, 1 + local * _LOCAL_BURST_SECONDS))
        flood.refusals += 1
        flood.has_room_at = time.monotonic() + wait
        self._floods[name] = flood

    def wait_for(self, name: str) -> float:
        """The seconds that the agent should wait, or 0 if this message is to be served."""
        flood = self._floods.get(name)
        if flood is None or flood.refusals < _REFUSALS_OF_A_FLOOD or flood.bucket.take():
            return 0
        return max(flood.has_room_at - time.monotonic(), 2 / flood.rate)


async def spend_seconds(
    redis: RedisStore, key: str, cost: float, whole: float, spare: float
) -> float:
    """Spend `cost` of an allowance that refills in `whole`, if that leaves `spare`. Returns the
    wait if it falls short."""
    micros = (min(math.ceil(seconds * _MICROS), _LONGEST) for seconds in (cost, whole, spare))
    short = await redis.call("EVAL", _SPEND, 1, key, *micros)
    return float(short[1] / _MICROS) if short else 0


def _keys_and_costs(quotas: list[_Quota]) -> list[str | int]:
    keys: list[str] = []
    costs: list[int] = []
    for side, name, rate, weight in quotas:
        # A rate that is too low to count exactly is raised, so that the burst stays exact.
        burst = min(rate.burst, _LONGEST)
        cost = math.ceil(min(_MICROS / rate.per_second, _LONGEST // burst))
        # With the rate in the key, a debt under one limit is never read under another.
        keys.append(f"{KEY_PREFIX}:allowance:{side}:{name}:{cost}:{rate.burst}")
        costs += cost * min(weight, burst), cost * burst
    return [*keys, *costs]


def _overall_rate(policy: Policy, sender: Party) -> Rate:
    limits = (
        rule.rate_limit
        for rule in policy.rules
        if rule.rate_limit
        and _is_anyone(rule.match.provider, rule.match.provider_labels)
        and _is_requester(sender, rule)
    )
    return _lowest(limits, REQUESTER_DEFAULT)


def _pair_quotas(policy: Policy, sender: Party, provider: Party) -> list[_Quota]:
    """The requester's comes first, so that a request it refuses costs the provider nothing."""
    rules = [rule for rule in policy.rules if rule.rate_limit or rule.provider_rate_limit]
    serving = [r for r in rules if provider.fits(r.match.provider, r.match.provider_labels)]
    both = [rule for rule in serving if _is_requester(sender, rule)]
    quotas = []

    overall = _overall_rate(policy, sender)
    if (narrow := _narrowed(overall, [rule.rate_limit for rule in both])) != overall:
        quotas.append(_Quota("requester", sender.name, narrow))

    for_anyone = (r for r in serving if _is_anyone(r.match.requester, r.match.requester_labels))
    overall = _lowest((rule.provider_rate_limit for rule in for_anyone), PROVIDER_DEFAULT)
    if (narrow := _narrowed(overall, [rule.provider_rate_limit for rule in both])) != overall:
        quotas.append(_Quota("provider", provider.name, narrow))
    return [*quotas, _Quota("provider", provider.name, overall)]


def _is_requester(sender: Party, rule: Rule) -> bool:
    return sender.fits(rule.match.requester, rule.match.requester_labels)


def _is_anyone(names: tuple[str, ...], labels: object) -> bool:
    return "*" in names and not labels


def _narrowed(overall: Rate, limits: Iterable[RateLimit | None]) -> Rate:
    lowest = _lowest(limits, overall)
    return Rate(min(lowest.per_second, overall.per_second), min(lowest.burst, overall.burst))


def _lowest(limits: Iterable[RateLimit | None], default: Rate) -> Rate:
    """A rate with no burst has a second's worth."""
    stated = [limit for limit in limits if limit]
    rate = min((limit.per_second for limit in stated if limit.per_second), default=None)
    burst = min((limit.burst for limit in stated if limit.burst), default=None)
    return Rate(rate or default.per_second, burst or (math.ceil(rate) if rate else default.burst))
