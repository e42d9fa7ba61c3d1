"""Each agent's quota of bytes, for all that it can make the broker store.

The quota is so many bytes a day. Each purpose has a fixed share of it, as an allowance that refills
like a rate limit. An agent that neither holds nor provides a grant must also fit a second, small
allowance for each purpose.

Those bound how fast an agent writes. `services.usage` bounds how much of the disk it holds.

Every worker keeps each allowance by itself, and pays into the shared one in Redis only once it owes
a chunk. So most writes cost no round trip, an agent gets at most one chunk a worker beyond its
allowance, and with Redis down or emptied it gets at most one allowance a worker.
"""

import asyncio
import contextlib
import logging
import math
import sys
import time
from collections import defaultdict
from contextlib import aclosing
from functools import lru_cache, partial
from typing import Final, NamedTuple

from capneg._token_bucket import TokenBucket
from capneg.engine import Party
from capneg_schemas.documents import Rule
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import ArchiverStatus
from capneg_workers.services.disk import DiskMonitor, room_of
from capneg_workers.services.rate_limits import spend_seconds
from capneg_workers.services.usage import LARGEST_CHUNK, REDIS_SECONDS, RecentUse, Usage
from capneg_workers.store.accounts import Account, NoRoom, Purpose, Refund
from capneg_workers.store.grants import Ledger
from capneg_workers.store.records import ANY
from capneg_workers.store.redis import KEY_PREFIX, RedisStore
from capneg_workers.store.registry import Registry
from capneg_workers.store.ttl_cache import AsyncTTLCache
from capneg_workers.telemetry.metrics import Metrics

_KIB: Final = 1 << 10
_MIB: Final = 1 << 20
_HOUR: Final = 3600
_DAY: Final = 86400

DEFAULT_QUOTA: Final = 48 << 30


class Allowance(NamedTuple):
    """In bytes."""

    per_second: float
    burst: int


class _Share(NamedTuple):
    part: float
    """Of the quota. The parts add up to no more than 1."""
    burst_seconds: int
    """One burst leaves most of its stream free, however slow the archiver is."""
    without_grant: int


_ON_DISK: Final[dict[Purpose, _Share]] = {
    "grants": _Share(1 / 2, 2 * _HOUR, 0),
    "calls": _Share(1 / 4, _HOUR // 2, 384 * _KIB),
    "refusals": _Share(1 / 8, _HOUR, 1280 * _KIB),
    "answers": _Share(1 / 16, _HOUR // 2, 256 * _KIB),
    "anonymous_calls": _Share(1 / 64, _HOUR // 2, 256 * _KIB),
    "lost_calls": _Share(1 / 64, _HOUR // 2, 128 * _KIB),
    "offers": _Share(1 / 128, 4 * _HOUR, 1792 * _KIB),
    "tasks": _Share(1 / 128, 4 * _HOUR, 0),
}
_LEAST_BURST: Final = 4 * _MIB
"""The largest message fits, however small the quota."""
_REFILL_WITHOUT_GRANT: Final = 6 * _HOUR
_ENTRY_BYTES: Final = 128
"""About what JetStream adds to a message."""

_NARROWING: Final = Allowance(2 * _MIB / (7 * _DAY), 2 * _MIB)
"""It may come out of the disk's reserve, so it is small whatever the quota."""

_IN_REDIS: Final[dict[Purpose, tuple[Allowance, Allowance]]] = {
    "cache": (Allowance(32 * _KIB, 16 * _MIB), Allowance(_KIB, _MIB)),
    "handshakes": (Allowance(512 * _KIB, 16 * _MIB), Allowance(8 * _KIB, 1280 * _KIB)),
    "replicas": (Allowance(16 * _KIB, _MIB), Allowance(4 * _KIB, 512 * _KIB)),
}
"""With a grant, and without. All of this expires within minutes, so the disk has no say in it."""

_CHUNKS_IN_A_BURST: Final = 32

_GRACE_SECONDS: Final = 600
"""How long a grant counts after its end, and how long a worker remembers one that counted."""
_LOOK_AGAIN_SECONDS: Final = 2
_REPORT_SECONDS: Final = 5
_SEARCH_SECONDS: Final = 0.5
_MOST_SEARCHED: Final = 64

_log = logging.getLogger("capneg.worker")


@lru_cache(maxsize=256)
def allowance_of(purpose: Purpose, quota: int, disk: ArchiverStatus | None) -> Allowance:
    if purpose == "narrowing":
        return _NARROWING
    if share := _ON_DISK.get(purpose):
        per_second = quota * share.part / _DAY
        # A burst can be over before the disk is next reported.
        fitting = room_of(disk) * share.part / 2 if disk else math.inf
        burst = min(per_second * share.burst_seconds, fitting)
        return Allowance(per_second, max(_LEAST_BURST, round(burst)))
    usual, factor = _IN_REDIS[purpose][0], max(1, quota / DEFAULT_QUOTA)
    return Allowance(usual.per_second * factor, round(usual.burst * factor))


def allowance_without_grant(purpose: Purpose) -> Allowance:
    if share := _ON_DISK.get(purpose):
        return Allowance(share.without_grant / _REFILL_WITHOUT_GRANT, share.without_grant)
    return _IN_REDIS[purpose][1]


class Quotas:
    def __init__(
        self,
        redis: RedisStore,
        registry: Registry,
        ledger: Ledger,
        disk: DiskMonitor,
        metrics: Metrics,
    ) -> None:
        self._redis = redis
        self._registry = registry
        self._ledger = ledger
        self._disk = disk
        self._metrics = metrics
        self._balances: defaultdict[str, defaultdict[str, Balance]] = defaultdict(
            partial(defaultdict, Balance)
        )
        """By the allowance's name, then by agent."""
        self._usage: defaultdict[str, Usage] = defaultdict(Usage)
        self._grant_seen_at: dict[str, float] = {}
        self._searches = AsyncTTLCache(self._find_grant, _LOOK_AGAIN_SECONDS)
        self._rules: tuple[str, list[Rule]] = "", []
        self._warnings = TokenBucket(1 / 10, 10)

    async def charge(self, account: Account, size: int, archived: int = 0) -> Refund:
        """See `accounts.Charge`. Returns the refund, for a write that then stores nothing."""
        agent, purpose, is_for_grant, part = account
        agent = sys.intern(agent)  # It is a key in up to a dozen tables.
        if purpose not in _IN_REDIS:
            await self._check_room(account)
            size += _ENTRY_BYTES
        quota = await self._quota_of(agent)
        paid: list[tuple[Balance, Allowance]] = []

        async def wait_for(name: str, allowance: Allowance) -> float:
            key, balance = f"{KEY_PREFIX}:quota:{agent}:{name}", self._balances[name][agent]
            if not (wait := await balance.spend(self._redis, key, size, allowance, part)):
                paid.append((balance, allowance))
            return wait

        def refund(counted: int = 0) -> None:
            self._usage[agent].add((purpose, part), -counted, time.time())
            for balance, allowance in paid:
                balance.refund(size, allowance, part)

        if is_for_grant:
            self._grant_seen_at[agent] = time.monotonic()
        elif purpose != "narrowing" and not await self._is_known_to_have_grant(agent):
            # The audit is searched only for an agent that needs more than this.
            small = allowance_without_grant(purpose)
            name = f"{purpose}:without_grant"
            wait = await wait_for(name, small) if small.burst else _LOOK_AGAIN_SECONDS
            if wait and not await self._has_grant(agent):
                why = f"{small.burst // _KIB:,} KiB while it holds and provides no grant"
                raise self._refusal(account, why, wait)
        allowance = allowance_of(purpose, quota, self._disk.status)
        if wait := await wait_for(purpose, allowance):
            refund()
            why = f"{allowance.per_second * _DAY / _MIB:,.2f} MiB a day; see `storage_quota`"
            raise self._refusal(account, why, wait)
        if archived:
            await self.count_archived(account, archived)
        return partial(refund, archived)

    async def count_archived(self, account: Account, size: int) -> None:
        """For a write whose size in the archive was not known when it was charged."""
        usage = self._usage[account.agent]
        usage.add((account.purpose, account.part), size, time.time())
        await usage.share(self._redis, f"{KEY_PREFIX}:quota:{account.agent}:usage")

    async def _check_room(self, account: Account) -> None:
        self._disk.check(may_use_reserve=account.purpose == "narrowing")
        if account.purpose == "narrowing":
            if not await self._has_grant(account.agent):
                raise self._refusal(account, "none while it has no grant", _LOOK_AGAIN_SECONDS)
            return
        usage, disk, now = self._usage[account.agent], self._disk.status, time.time()
        if disk and usage.is_too_much((account.purpose, account.part), disk, now):
            stored, free = usage.total(now) >> 20, disk.free >> 20
            why = f"it has stored {stored:,} MiB, and the disk has only {free:,} MiB free"
            raise self._refusal(account, why, _REPORT_SECONDS)

    async def _quota_of(self, agent: str) -> int:
        policy = await self._registry.policy()
        if self._rules[0] != policy.digest:
            self._rules = policy.digest, [r for r in policy.value.rules if r.storage_quota]
        if (rules := self._rules[1]) and (member := await self._registry.member(agent)):
            party = Party(agent, member.labels)
            # At least one side of such a rule matches everyone.
            stated = [
                rule.storage_quota
                for rule in rules
                if rule.storage_quota
                and party.fits(rule.match.requester, rule.match.requester_labels)
                and party.fits(rule.match.provider, rule.match.provider_labels)
            ]
            if stated:
                return min(stated)
        return DEFAULT_QUOTA

    async def _is_suspended(self, agent: str) -> bool:
        hold = (await self._registry.holds()).on(agent, agent)
        return hold is not None and not hold.provider

    def _had_grant(self, agent: str) -> bool:
        return time.monotonic() - self._grant_seen_at.get(agent, -math.inf) < _GRACE_SECONDS

    async def _is_known_to_have_grant(self, agent: str) -> bool:
        return self._had_grant(agent) and not await self._is_suspended(agent)

    async def _has_grant(self, agent: str) -> bool:
        if await self._is_suspended(agent):
            return False
        return self._had_grant(agent) or await self._searches.get(agent)

    async def _find_grant(self, agent: str) -> bool:
        """A search that would be long is cut short in the agent's favour."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SEARCH_SECONDS):
                if not await self._may_have_grant(agent):
                    return False
        self._grant_seen_at[agent] = time.monotonic()
        return True

    async def _may_have_grant(self, agent: str) -> bool:
        lately, searched = time.time() - _GRACE_SECONDS, 0
        for pair in ((agent, ANY), (ANY, agent)):
            async with aclosing(self._ledger.live_grants(*pair, at=lately)) as grants:
                async for _, record in grants:
                    ended, searched = await self._ledger.revocation_over(record), searched + 1
                    if not ended or ended.time > lately * 1000 or searched > _MOST_SEARCHED:
                        return True
        return False

    def _refusal(self, account: Account, why: str, wait: float) -> NoRoom:
        agent, purpose, *_ = account
        message = f"{agent} is past its storage quota for {purpose.replace('_', ' ')} ({why})"
        self._metrics.count_over_quota(purpose)
        if self._warnings.take():
            _log.warning("%s", message)
        return NoRoom(message, code="rate_limited", retry_after=wait)


class Balance:
    """One allowance at one worker. Its debt is a time, so it carries over when the rate changes."""

    __slots__ = ("_full_at", "_parts", "_payment", "_unpaid")

    def __init__(self) -> None:
        self._full_at = 0.0
        self._unpaid = 0
        """The bytes that were spent here, and that Redis has not been told of."""
        self._parts: RecentUse | None = None
        self._payment: asyncio.Event | None = None
        """The one that is under way, whose end it tells."""

    async def spend(
        self, redis: RedisStore, key: str, size: int, allowance: Allowance, part: str
    ) -> float:
        """Returns 0, or else spends nothing and returns the seconds until it would have room.

        A part must leave as much as it has lately spent, so the largest is refused first.
        """
        rate, burst = allowance
        cost, whole = size / rate, burst / rate
        while self._payment:
            await self._payment.wait()
        now = time.monotonic()
        spare = self._parts.of(part, now, whole) / rate if part and self._parts else 0
        self._full_at = min(max(self._full_at, now), now + whole)
        if (wait := self._full_at - now + cost + spare - whole) > 1e-6:
            return wait
        due = self._unpaid + size
        if due > min(LARGEST_CHUNK, burst // _CHUNKS_IN_A_BURST):
            if wait := await self._pay(redis, key, min(due, burst) / rate, whole, spare):
                # So the next refusals need no round trip, and emptying Redis undoes none.
                self._full_at = now + whole + wait - cost - spare
                return wait
            self._unpaid -= due
        self._unpaid += size
        self._full_at += cost
        if part:
            self._parts = self._parts or RecentUse()
            self._parts.add(part, size, now, whole)
        return 0

    def refund(self, size: int, allowance: Allowance, part: str) -> None:
        rate, burst = allowance
        self._unpaid -= size
        self._full_at -= size / rate
        if part and self._parts:
            self._parts.add(part, -size, time.monotonic(), burst / rate)

    async def _pay(
        self, redis: RedisStore, key: str, cost: float, whole: float, spare: float
    ) -> float:
        payment = self._payment = asyncio.Event()
        try:
            async with asyncio.timeout(REDIS_SECONDS):
                return await spend_seconds(redis, key, cost, whole, spare)
        except (Unavailable, TimeoutError):
            return 0  # Guards' reports go on without Redis.
        finally:
            self._payment = None
            payment.set()
