"""Spend a call's budgets: all or none, and once, on any number of workers.

Each budget has a meter under a key of its own, and JetStream can compare and swap only one key at a
time. So an attempt takes two steps, however many meters the call has:

1. It adds a reservation to each meter, side by side.
2. It creates the call's receipt, which names the attempt. Only one attempt can.

The receipt alone decides. A reservation is spent if the receipt names its attempt, and void if that
names another or a denial; the meter's later writers tidy it away. With no receipt it counts as
spent, so a worker that dies can waste a call but never give one away. A call that only a recent
reservation stands in the way of gives up its own, waits for the outcome, and tries again.
"""

import asyncio
import contextlib
import hashlib
import math
import random
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from decimal import Decimal
from typing import Final, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from capneg_schemas.arguments import describe_budget
from capneg_schemas.budgets import Balance, exact_amount
from capneg_schemas.calls import budgets_for
from capneg_schemas.decision import AgreedBudget
from capneg_schemas.encoding import Stored, decode_stored, encode
from capneg_schemas.errors import Denied, Unavailable
from capneg_schemas.records import DecisionRecord
from capneg_schemas.wire import Authorize
from capneg_workers.store.accounts import Account, Charge, free_of_charge
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import (
    BUDGETS,
    CONFIG,
    LEASES,
    METER_HISTORY,
    RECEIPTS,
    stream_of,
)
from capneg_workers.store.leases import REFRESH_SECONDS, Leases, Membership
from capneg_workers.store.meters import (
    GAPS,
    MOST_SPENDS,
    Gaps,
    Meter,
    Reservation,
    left_of,
    most_of,
    wait_for,
)
from capneg_workers.store.partitions import started_of
from capneg_workers.store.streams import StreamReader
from capneg_workers.store.ttl_cache import AsyncTTLCache

_IN_FLIGHT_MILLIS: Final = 5000
"""Nobody waits for the outcome of an older reservation: its worker is dead or frozen."""
_ABANDONED_MILLIS: Final = 150_000
"""No retry comes this late, and a receipt would not yet have aged out."""
_MOST_UNSETTLED: Final = 8
_PATIENCE_SECONDS: Final = 10
_PAUSE_SECONDS: Final = 0.02
_MOST_REMEMBERED: Final = 20_000

T = TypeVar("T")


class Receipt(Stored, frozen=True):
    """A call's outcome: the attempt that spent, or else why it was denied."""

    attempt: str = ""
    denial: str = ""
    fits_at: int | None = None


class Share(NamedTuple):
    """A budget, with whose calls it counts."""

    budget: AgreedBudget
    requester: str
    provider: str
    membership: Membership | None = None
    is_renewal: bool = False

    @property
    def bucket(self) -> str:
        return LEASES if self.membership else BUDGETS

    @property
    def key(self) -> str:
        """Without the budget's most, so that changing that refills nothing."""
        budget, lease = self.budget, self.membership and self.membership.lease
        counts = _hash([budget.tool, budget.sum, budget.per, lease])
        return f"{self.requester}.{self.provider}.meter.{counts}"

    def suspended_until(self, gaps: Gaps) -> float:
        """All of it may have been spent just before the store lost that."""
        if (membership := self.membership) is None:
            return gaps.lost + (self.budget.per or 0) * 1000 if gaps.lost else 0
        is_lost = self.is_renewal and started_of(membership.lease) < gaps.lost
        return math.inf if is_lost or membership.is_forgotten else 0


class _Reading(NamedTuple):
    meter: Meter
    revision: int
    stamp: int
    now: int


class Budgets:
    """`clock` gives NATS's time, in Unix seconds."""

    def __init__(
        self, store: Store, charge: Charge = free_of_charge, clock: Callable[[], float] = time.time
    ) -> None:
        self._store = store
        self._charge = charge
        self._clock = clock
        self._leases = Leases(store, charge)
        self._gaps = AsyncTTLCache(self._read_gaps)
        self._receipts: LRUCache[str, Receipt] = LRUCache(_MOST_REMEMBERED)
        self._synced: LRUCache[tuple[str, str], bool] = LRUCache(_MOST_REMEMBERED)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        """They only spare this worker's calls from making each other start again."""

    async def check(self, record: DecisionRecord, call: Authorize) -> None:
        """Raise `Denied` if the call would not fit now, unless it is a retry of one that did."""
        dues, gaps = await self._dues(record, call), await self.gaps(record.digests.epoch)
        denial, _ = await self._judge(dues, _id_of(call), gaps)
        if denial:
            self._raise_if_denied(await self._receipt(_id_of(call)) or denial)

    async def spend(self, record: DecisionRecord, call: Authorize) -> None:
        """All of the call's budgets, or none. A retry counts once, and gets the same answer."""
        if not (dues := await self._dues(record, call)):
            return
        call_id, deadline = _id_of(call), time.monotonic() + _PATIENCE_SECONDS
        payer = Account(record.provider, "calls", is_for_grant=True, part=record.requester)
        while True:
            async with self._turn(dues):
                if time.monotonic() > deadline:
                    raise Unavailable("too many calls are waiting for this budget", code="busy")
                gaps = await self.gaps(record.digests.epoch)
                receipt, credit_ids = self._receipts.get(call_id), None
                if receipt is None:
                    receipt, credit_ids = await self._attempt(dues, call_id, gaps, payer)
            if receipt:
                break
            await asyncio.sleep(random.uniform(0, _PAUSE_SECONDS))
        self._raise_if_denied(receipt)
        # A retry syncs too, as the attempt that won may have died before it did.
        if credit_ids is None or not all(map(self._synced.get, credit_ids)):
            await self._store.sync(*{stream_of(share.bucket) for share in dues})
            self._synced.update(dict.fromkeys(credit_ids or (), True))

    async def renew(self, record: DecisionRecord, renews: str) -> None:
        """Make a grant go on with the budgets of that one's lease. Call it before recording."""
        membership, agreed = await self._leases.add(record, renews), record.decision.agreed
        gaps = await self.gaps(record.digests.epoch)
        for budget in agreed.budgets if agreed else ():
            if not (budget.per or budget.inherited):
                share = Share(budget, record.requester, record.provider, membership)
                read = await self._read(share, gaps)
                if read.revision and read.now - read.stamp > REFRESH_SECONDS * 1000:
                    await self._write(share, read.meter, read.revision)

    async def shares(self, record: DecisionRecord, tool: str | None = None) -> list[Share]:
        """The grant's budgets: all, or those of one tool."""
        if (agreed := record.decision.agreed) is None:
            return []
        found = []
        for budget in agreed.budgets if tool is None else budgets_for(agreed, tool):
            if budget.pair:
                found.append(Share(budget, *budget.pair))
                continue
            grant = record.lineage[-1 - budget.inherited]
            provider = record.requester if record.skill and budget.inherited else record.provider
            member = await self._leases.of(grant.holder, provider, grant.grant_id)
            is_renewal = member.lease != grant.grant_id
            found.append(Share(budget, grant.holder, provider, member, is_renewal))
        return found

    async def balance(self, share: Share, gaps: Gaps) -> Balance:
        meter, _, _, now = await self._read(share, gaps, is_thorough=True)
        counted, budget = meter.counted(meter.reserved, now), share.budget
        left, wait = left_of(budget, counted), wait_for(budget, counted, None, now)
        if is_suspended := (until := share.suspended_until(gaps)) > now:
            left, wait = Decimal(0), (until - now) / 1000
        lease = share.membership.lease if share.membership else None
        more_in = None if math.isinf(wait) else wait
        return Balance(budget, share.requester, share.provider, lease, left, more_in, is_suspended)

    async def gaps(self, epoch: int) -> Gaps:
        """As new as that epoch, at least."""
        return await self._gaps.get(str(epoch))

    async def _read_gaps(self, _: str) -> Gaps:
        return (await self._store.load(CONFIG, GAPS, Gaps))[0] or Gaps()

    async def _dues(self, record: DecisionRecord, call: Authorize) -> dict[Share, Decimal]:
        """What the call takes from each meter, under the tightest of the budgets that share it."""
        shares = sorted(await self.shares(record, call.tool), key=lambda each: -each.budget.most)
        return {
            share: exact_amount(name, call.amounts.get(name))
            if (name := share.budget.sum)
            else Decimal(1)
            for _, share in sorted({share.key: share for share in shares}.items())
        }

    @contextlib.asynccontextmanager
    async def _turn(self, shares: Iterable[Share]) -> AsyncIterator[None]:
        """They must be in the order of their keys."""
        async with contextlib.AsyncExitStack() as held:
            for share in shares:
                await held.enter_async_context(self._turns.setdefault(share.key, asyncio.Lock()))
            yield

    async def _attempt(
        self, dues: dict[Share, Decimal], call_id: str, gaps: Gaps, payer: Account
    ) -> tuple[Receipt | None, list[tuple[str, str]] | None]:
        """The call's receipt, if it has one now; and if this attempt won, the credit it used."""
        denial, readings = await self._judge(dues, call_id, gaps)
        if denial:
            return await self._conclude(call_id, denial), None
        if readings is None:
            return None, None
        attempt, meters = secrets.token_hex(8), dict[Share, Meter]()

        async def reserve(share: Share, read: _Reading) -> None:
            new = Reservation(call_id, attempt, dues[share])
            while not _wait(share, new.amount, read, call_id):
                meter = read.meter.reserving(share.budget, new)
                if written := await self._write(share, meter, read.revision, payer):
                    meters[share] = written
                    return
                read = await self._read(share, gaps)

        try:
            await _all(map(reserve, dues, readings))
        except Unavailable:
            with contextlib.suppress(Unavailable):
                await self._release(meters, attempt, gaps)
            raise
        if len(meters) < len(dues):
            await self._release(meters, attempt, gaps)
            return None, None
        receipt = await self._conclude(call_id, Receipt(attempt))
        if receipt.attempt != attempt:
            await self._release(meters, attempt, gaps)
            return receipt, None
        # An earlier attempt's reservation must go while the receipt is there to void it.
        retried = [s for s, m in meters.items() if sum(r.call == call_id for r in m.reserved) > 1]
        await self._release(retried, "", gaps)
        return receipt, [(share.key, meter.credit_id) for share, meter in meters.items()]

    async def _judge(
        self, dues: dict[Share, Decimal], call_id: str, gaps: Gaps
    ) -> tuple[Receipt | None, list[_Reading] | None]:
        """A denial, or the meters if the call fits. Neither, if that is up to calls in flight."""
        readings = await _all(self._read(share, gaps) for share in dues)
        if not any(
            _wait(*due, read, call_id) or due[0].suspended_until(gaps) > read.now
            for due, read in zip(dues.items(), readings, strict=True)
        ):
            return None, readings
        readings = await _all(self._settled(read, is_thorough=True) for read in readings)
        judged = list(zip(dues, dues.values(), readings, strict=True))
        if denials := [found for each in judged if (found := _denial(*each, call_id, gaps))]:
            return max(denials, key=lambda each: each.fits_at or math.inf), None
        return None, None if any(_wait(*each, call_id) for each in judged) else readings

    async def _conclude(self, call_id: str, receipt: Receipt) -> Receipt:
        """The call's receipt: this one, unless another attempt came first."""
        if await self._store.swap(RECEIPTS, call_id, receipt, 0):
            self._receipts[call_id] = receipt
        if found := await self._receipt(call_id):
            return found
        raise Unavailable("JetStream did not keep the call's receipt", code="store_unavailable")

    async def _receipt(self, call_id: str) -> Receipt | None:
        if (found := self._receipts.get(call_id)) is None:
            found, _ = await self._store.load(RECEIPTS, call_id, Receipt)
            if found:
                self._receipts[call_id] = found
        return found

    async def _release(self, shares: Iterable[Share], attempt: str, gaps: Gaps) -> None:
        """Drop that attempt's reservations, and all others that are known to be void."""

        async def release(share: Share) -> None:
            while True:
                meter, revision, _, now = await self._read(share, gaps)
                if await self._write(share, meter.settled({attempt: False}, now), revision):
                    return

        await _all(map(release, shares))

    async def _read(self, share: Share, gaps: Gaps, *, is_thorough: bool = False) -> _Reading:
        reader = StreamReader(self._store, stream_of(share.bucket))
        entry = await reader.latest(f"$KV.{share.bucket}.{share.key}")
        now = int(self._clock() * 1000)
        if entry is None:
            return _Reading(Meter(share.budget, power_cut=gaps.power_cut), 0, now, now)
        stamp = math.ceil(entry.time * 1000)
        meter = decode_stored(entry.data, Meter, f"a meter in {share.bucket}").as_read(stamp, gaps)
        read = _Reading(meter, entry.sequence, stamp, max(now, stamp - 1))
        return await self._settled(read, is_thorough=is_thorough)

    async def _settled(self, read: _Reading, *, is_thorough: bool) -> _Reading:
        """Unless it is to be thorough, it reads receipts only once enough are needed."""
        reserved, abandoned = read.meter.reserved, read.now - _ABANDONED_MILLIS
        unknown = [each for each in reserved if each.call not in self._receipts]
        is_due = len(unknown) > _MOST_UNSETTLED or any(each.time < abandoned for each in unknown)
        if is_thorough or is_due:
            await _all(map(self._receipt, {each.call for each in unknown}))
        outcomes = {
            each.attempt: receipt is None or receipt.attempt == each.attempt
            for each in reserved
            if (receipt := self._receipts.get(each.call)) or each.time < abandoned
        }
        return read._replace(meter=read.meter.settled(outcomes, read.now))

    async def _write(
        self, share: Share, meter: Meter, revision: int, payer: Account | None = None
    ) -> Meter | None:
        """None if another writer came first."""
        meter, refund = meter.next_version(), None
        # From then on, each write replaces one that is about as large.
        if payer and meter.writes <= METER_HISTORY + MOST_SPENDS:
            size = len(share.key) + len(encode(meter))
            refund = await self._charge(payer, size, size)
        if await self._store.swap(share.bucket, share.key, meter, revision):
            return meter
        if refund:
            refund()
        return None

    def _raise_if_denied(self, receipt: Receipt) -> None:
        if receipt.denial:
            wait = receipt.fits_at and max(0.001, receipt.fits_at / 1000 - self._clock())
            raise Denied(receipt.denial, code="over_budget", retry_after=wait)


def _hash(parts: object) -> str:
    return hashlib.sha256(encode(parts)).hexdigest()[:32]


def _id_of(call: Authorize) -> str:
    """The same for every retry. Another call under the same key has another."""
    once = call.agent, call.key, call.started
    return _hash([*once, call.grant_id, call.tool, call.amounts, call.arguments])


def _wait(share: Share, amount: Decimal, read: _Reading, call_id: str) -> float:
    """If all other calls that have a reservation win."""
    others = (each for each in read.meter.reserved if each.call != call_id)
    return wait_for(share.budget, read.meter.counted(others, read.now), amount, read.now)


def _denial(
    share: Share, amount: Decimal, read: _Reading, call_id: str, gaps: Gaps
) -> Receipt | None:
    """If the call does not fit even though all calls in flight lose."""
    budget, meter, now = share.budget, read.meter, read.now
    stale = (r for r in meter.reserved if r.call != call_id and r.time < now - _IN_FLIGHT_MILLIS)
    counted = meter.counted(stale, now)
    wait, state = wait_for(budget, counted, amount, now), f"has {left_of(budget, counted):f} left"
    if (until := share.suspended_until(gaps)) > now:
        wait = max(wait, (until - now) / 1000)
        state = "is suspended, as the broker's store may have lost what was spent"
        if not (share.membership and share.membership.is_forgotten):
            state += " (an operator can run `capneg budgets --resume`)"
    if not wait:
        return None
    if amount > most_of(budget):
        outlook = "this call alone is over it, so it will never fit"
    elif math.isinf(wait):
        outlook = "there will be no more for this grant or its renewals"
    else:
        outlook = f"this call fits in {math.ceil(wait):,} s"
    problem = f"the budget of {describe_budget(budget)} {state}; {outlook}"
    return Receipt("", problem, None if math.isinf(wait) else now + math.ceil(wait * 1000))


async def _all(steps: Iterable[Awaitable[T]]) -> list[T]:
    """Side by side. A failure is raised only once all have ended, so no write comes after it."""
    results: Sequence[T | BaseException] = await asyncio.gather(*steps, return_exceptions=True)
    for each in results:
        if isinstance(each, BaseException):
            raise each
    return [each for each in results if not isinstance(each, BaseException)]
