"""Read and change meters, and keep the receipts that settle their reservations.

A worker's calls that wait for one meter share a read and a write, so a busy one is not slow.
"""

import asyncio
import hashlib
import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Final, NamedTuple, TypeVar

from cachetools import LRUCache

from capneg_schemas.decision import AgreedBudget
from capneg_schemas.encoding import Stored, decode_stored, encode
from capneg_schemas.errors import Unavailable
from capneg_workers.store.accounts import Account, Charge
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import BUDGETS, LEASES, METER_HISTORY, RECEIPTS, stream_of
from capneg_workers.store.leases import Membership
from capneg_workers.store.meters import MOST_SPENDS, Gaps, Meter
from capneg_workers.store.partitions import started_of
from capneg_workers.store.streams import StreamReader

_USUAL_MILLIS: Final = 100
"""A reservation that is older usually has its receipt."""
_ABANDONED_MILLIS: Final = 150_000
"""No retry comes this late, and a receipt would not yet have aged out."""
_MOST_UNSETTLED: Final = 8
_MOST_RECEIPTS: Final = 20_000
_UNKNOWN: Final = -1
"""The revision of what was just written. Only reading it back tells the time that NATS gave it."""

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
        counts = key_of([budget.tool, budget.sum, budget.per, lease])
        return f"{self.requester}.{self.provider}.meter.{counts}"

    def suspended_until(self, gaps: Gaps) -> float:
        """All of it may have been spent just before the store lost that."""
        if (membership := self.membership) is None:
            return gaps.lost + (self.budget.per or 0) * 1000 if gaps.lost else 0
        is_lost = self.is_renewal and started_of(membership.lease) < gaps.lost
        return math.inf if is_lost or membership.is_forgotten else 0


class Reading(NamedTuple):
    """`stamp` is when that revision was written, and `now` when it was read."""

    meter: Meter
    revision: int
    stamp: int
    now: int


Change = Callable[[Reading], Meter | None]


@dataclass
class _Job:
    gaps: Gaps
    change: Change = lambda _: None
    known: Reading | None = None
    is_thorough: bool = False
    done: asyncio.Future[Reading] = field(default_factory=asyncio.Future)


class MeterStore:
    """`clock` gives NATS's time, in Unix seconds."""

    def __init__(self, store: Store, charge: Charge, clock: Callable[[], float]) -> None:
        self._store = store
        self._charge = charge
        self._clock = clock
        self._receipts: LRUCache[str, Receipt] = LRUCache(_MOST_RECEIPTS)
        self._queues: dict[str, tuple[list[_Job], asyncio.Task[None]]] = {}

    async def read(self, share: Share, gaps: Gaps, *, is_thorough: bool = False) -> Reading:
        """Only a thorough reading looks for the receipt of every reservation."""
        return await self._enqueue(share, _Job(gaps, is_thorough=is_thorough))

    async def edit(
        self, share: Share, gaps: Gaps, change: Change, known: Reading | None = None
    ) -> Meter:
        """The meter as it is stored with the change, which is made again if another writer came
        first. `known` is a recent reading, which may spare another."""
        return (await self._enqueue(share, _Job(gaps, change, known))).meter

    async def receipt(self, call_id: str) -> Receipt | None:
        if (found := self._receipts.get(call_id)) is None:
            found, _ = await self._store.load(RECEIPTS, call_id, Receipt)
            if found:
                self._receipts[call_id] = found
        return found

    async def conclude(self, call_id: str, receipt: Receipt) -> Receipt:
        """The call's receipt: this one, unless another attempt came first."""
        if await self._store.swap(RECEIPTS, call_id, receipt, 0):
            self._receipts[call_id] = receipt
        if found := await self.receipt(call_id):
            return found
        raise Unavailable("JetStream did not keep the call's receipt", code="store_unavailable")

    async def _enqueue(self, share: Share, job: _Job) -> Reading:
        if (key := share.key) not in self._queues:
            self._queues[key] = [], asyncio.create_task(self._work_off(share, key))
        self._queues[key][0].append(job)
        return await job.done

    async def _work_off(self, share: Share, key: str) -> None:
        queue, _ = self._queues[key]
        try:
            is_first = True
            while jobs := queue.copy():
                queue.clear()
                # What was known before the last batch is out of date.
                known = jobs[-1].known if is_first and all(job.known for job in jobs) else None
                is_first = False
                (result,) = await asyncio.gather(
                    self._apply(share, jobs, known), return_exceptions=True
                )
                for job in (job for job in jobs if not job.done.done()):
                    if isinstance(result, BaseException):
                        job.done.set_exception(result)
                    else:
                        job.done.set_result(result)
        finally:
            del self._queues[key]

    async def _apply(self, share: Share, jobs: list[_Job], known: Reading | None) -> Reading:
        gaps, is_thorough = jobs[-1].gaps, any(job.is_thorough for job in jobs)
        while True:
            if known is None or known.revision == _UNKNOWN:
                known = await self._load(share, gaps, is_thorough)
            read, known, is_changed = known, None, False
            for job in jobs:
                if meter := job.change(read):
                    read, is_changed = read._replace(meter=meter), True
            if not is_changed:
                return read
            if await self._write(share, meter := read.meter.next_version(), read.revision):
                return Reading(meter.as_read(read.now, gaps), _UNKNOWN, read.now, read.now)

    async def _load(self, share: Share, gaps: Gaps, is_thorough: bool) -> Reading:
        reader = StreamReader(self._store, stream_of(share.bucket))
        entry = await reader.latest(f"$KV.{share.bucket}.{share.key}")
        now = int(self._clock() * 1000)
        if entry is None:
            return Reading(Meter(share.budget, power_cut=gaps.power_cut), 0, now, now)
        stamp = math.ceil(entry.time * 1000)
        meter = decode_stored(entry.data, Meter, f"a meter in {share.bucket}").as_read(stamp, gaps)
        now = max(now, stamp - 1)
        return Reading(await self._settled(meter, now, is_thorough), entry.sequence, stamp, now)

    async def _settled(self, meter: Meter, now: int, is_thorough: bool) -> Meter:
        """Other workers' receipts are read a few at a time, so that most calls wait for none."""
        abandoned = now - _ABANDONED_MILLIS
        unknown = [
            each
            for each in meter.reserved
            if each.call not in self._receipts and (is_thorough or each.time < now - _USUAL_MILLIS)
        ]
        is_due = len(unknown) > _MOST_UNSETTLED or any(each.time < abandoned for each in unknown)
        if is_thorough or is_due:
            await side_by_side(map(self.receipt, {each.call for each in unknown}))
        outcomes = {
            each.attempt: receipt is None or receipt.attempt == each.attempt
            for each in meter.reserved
            if (receipt := self._receipts.get(each.call)) or each.time < abandoned
        }
        return meter.settled(outcomes, now)

    async def _write(self, share: Share, meter: Meter, revision: int) -> bool:
        """False if another writer came first."""
        refund = None
        # From then on, each write replaces one that is about as large.
        if meter.writes <= METER_HISTORY + MOST_SPENDS:
            payer = Account(share.provider, "calls", is_for_grant=True, part=share.requester)
            size = len(share.key) + len(encode(meter))
            refund = await self._charge(payer, size, size)
        is_stored = await self._store.swap(share.bucket, share.key, meter, revision)
        if refund and not is_stored:
            refund()
        return is_stored


def key_of(parts: object) -> str:
    return hashlib.sha256(encode(parts)).hexdigest()[:32]


async def side_by_side(steps: Iterable[Awaitable[T]]) -> list[T]:
    """A failure is raised only once all have ended, so that no write comes after it."""
    results = await asyncio.gather(*steps, return_exceptions=True)
    for each in results:
        if isinstance(each, BaseException):
            raise each
    return [each for each in results if not isinstance(each, BaseException)]
