"""The policy's rate limits, which all workers share through Redis.

Each allowance is one key, kept by the generic cell rate algorithm on Redis's own clock. The key
holds the time at which the allowance is full again, so a missing key is a full allowance.

While an allowance has much left, a worker may spend a thousandth of that on credit, and pays when
it next asks. So a popular provider's key is asked for only a small part of its negotiations, and
an allowance that is small or nearly spent is counted exactly.

A rule that names the other party counts only once policy has admitted the pair. Otherwise a
stranger could use up a provider's allowance, or learn from its own which rules match a provider.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Final, Literal, NamedTuple

from cachetools import TTLCache

from capneg._token_bucket import TokenBucket
from capneg.engine import Party
from capneg_schemas.documents import RateLimit, Rule
from capneg_schemas.errors import Unavailable
from capneg_workers.store.redis import KEY_PREFIX, RedisStore, Script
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

_CREDITS_IN_WHAT_IS_LEFT: Final = 1024
_MOST_CREDITS: Final = 50_000
_MOST_MEMOISED: Final = 1024

# ARGV, in microseconds: what is owed already, what this costs, a whole burst, and what must be
# left over. It returns what is then left, or the wait as a negative number.
# A time too far ahead is pulled back: a new master's clock may be behind the old one's.
_SPEND: Final = Script(
    """
local debt, cost, whole, spare = unpack(ARGV)
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local held = tonumber(redis.pcall('GET', KEYS[1])) or 0
local owed = math.min((held > now and held - now or 0) + debt, whole)
local left = whole - owed - cost - spare
if left >= 0 then owed = owed + cost end
if now + owed ~= held then
    redis.call('SET', KEYS[1], string.format('%.0f', now + owed),
        'PX', string.format('%.0f', owed / 1000 + 1000))
end
return left
""",
    "allow-oom",
)


class Rate(NamedTuple):
    per_second: float
    burst: int


REQUESTER_DEFAULT: Final = Rate(5_000, 10_000)
PROVIDER_DEFAULT: Final = Rate(20_000, 40_000)


class _Quota:
    def __init__(self, side: Literal["requester", "provider"], name: str, rate: Rate) -> None:
        self.side, self.name, self.rate = side, name, rate
        # A rate that is too low to count exactly is raised, so that the burst stays exact.
        self.burst = min(rate.burst, _LONGEST)
        self.cost = math.ceil(min(_MICROS / rate.per_second, _LONGEST // self.burst))
        """Of one request, in microseconds."""
        # With the rate in the key, a debt under one limit is never read under another.
        self.key = f"{KEY_PREFIX}:allowance:{side}:{name}:{self.cost}:{rate.burst}"


@dataclass(slots=True)
class _Credit:
    """In microseconds of one allowance."""

    limit: int = 0
    debt: int = 0


class RateLimiter:
    def __init__(self, redis: RedisStore, registry: Registry, metrics: Metrics) -> None:
        self._redis = redis
        self._registry = registry
        self._metrics = metrics
        self._local = LocalRateLimiter()
        self._limits = _Limits("", ())
        self._credits: defaultdict[str, _Credit] = defaultdict(_Credit)

    async def charge_sender(self, sender: Member, request_size: int) -> None:
        """Spend the sender's allowance for all providers together. Raises Unavailable."""
        quota = (await self._current_limits()).of_sender(sender.name, *sender.labels.items())
        weight = 1 + request_size // _BYTES_PER_REQUEST
        if wait := await self._spend(quota, weight):
            if weight == 1:
                self._local.note_refusal(sender.name, quota.rate, wait)
            raise self._refusal(quota.side, quota.name, wait)

    async def charge_pair(self, sender: Member, provider: Party) -> None:
        """Spend the allowances that depend on the provider. Raises Unavailable."""
        labels = tuple(sender.labels.items()), tuple(provider.labels.items())
        for quota in (await self._current_limits()).of_pair(sender.name, provider.name, *labels):
            if wait := await self._spend(quota, 1):
                raise self._refusal(quota.side, quota.name, wait)

    def local_refusal(self, name: str) -> Unavailable | None:
        """The refusal for a flood's surplus. It needs neither Redis nor a signature check."""
        wait = self._local.wait_for(name)
        return self._refusal("requester", name, wait) if wait else None

    async def _current_limits(self) -> "_Limits":
        policy = await self._registry.policy()
        if self._limits.digest != policy.digest:
            self._limits = _Limits(policy.digest, policy.value.rules)
        return self._limits

    async def _spend(self, quota: _Quota, weight: int) -> float:
        """`weight` is how many requests it counts for. Returns the wait if it falls short."""
        self._redis.breaker.check()
        if len(self._credits) > _MOST_CREDITS:
            self._credits.clear()
        credit, cost = self._credits[quota.key], quota.cost * min(weight, quota.burst)
        if credit.debt + cost <= credit.limit:
            credit.debt += cost
            return 0
        debt, credit.debt, credit.limit = credit.debt, 0, 0
        left = await self._redis.run(_SPEND, (quota.key,), debt, cost, quota.cost * quota.burst, 0)
        credit.limit = left // _CREDITS_IN_WHAT_IS_LEFT
        return float(max(0, -left / _MICROS))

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
    return float(max(0, -await redis.run(_SPEND, (key,), 0, *micros) / _MICROS))


class _Limits:
    """The allowances that one policy gives. Labels are passed as their items, to be memoised."""

    def __init__(self, digest: str, rules: Iterable[Rule]) -> None:
        self.digest = digest
        self._rules = [rule for rule in rules if rule.rate_limit or rule.provider_rate_limit]
        self.of_sender = lru_cache(_MOST_MEMOISED)(self._of_sender)
        self.of_pair = lru_cache(_MOST_MEMOISED)(self._of_pair)

    def _of_sender(self, name: str, *labels: tuple[str, str]) -> _Quota:
        sender = Party(name, dict(labels))
        limits = (
            rule.rate_limit
            for rule in self._rules
            if _is_anyone(rule.match.provider, rule.match.provider_labels)
            and _is_requester(sender, rule)
        )
        return _Quota("requester", name, _lowest(limits, REQUESTER_DEFAULT))

    def _of_pair(
        self, sender_name: str, provider_name: str, *labels: tuple[tuple[str, str], ...]
    ) -> list[_Quota]:
        """The requester's comes first, so that a request it refuses costs the provider nothing."""
        sender, provider = map(Party, (sender_name, provider_name), map(dict, labels))
        serving = [
            r for r in self._rules if provider.fits(r.match.provider, r.match.provider_labels)
        ]
        both = [rule for rule in serving if _is_requester(sender, rule)]
        quotas = []

        overall = self.of_sender(sender.name, *labels[0]).rate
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
