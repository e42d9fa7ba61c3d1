"""Spend a call's budgets: all or none, and once, on any number of workers.

Each budget has a meter under a key of its own, and JetStream can compare and swap only one key at a
time. So an attempt takes two steps, however many meters the call has:

1. It adds a reservation to each meter, side by side.
2. It creates the call's receipt, which names the attempt. Only one attempt can.

The receipt alone decides. A reservation is spent if the receipt names its attempt, and void if that
names another or a denial; the meter's later writers tidy it away. With no receipt it counts as
spent, so a worker that dies can waste a call but never give one away. A call that only a recent
reservation stands in the way of gives up its own, waits for the outcome, and tries again.

A denial is stored only to void a reservation, so calls past a budget write nothing.
"""

import asyncio
import contextlib
import math
import random
import secrets
import time
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Final

from cachetools import LRUCache

from capneg._clock import now_millis
from capneg_schemas.arguments import describe_budget
from capneg_schemas.budgets import Balance, exact_amount
from capneg_schemas.calls import budgets_for
from capneg_schemas.errors import Denied, Unavailable
from capneg_schemas.records import DecisionRecord
from capneg_schemas.wire import Authorize
from capneg_workers.store.accounts import Charge, free_of_charge
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import CONFIG, stream_of
from capneg_workers.store.leases import REFRESH_SECONDS, Leases
from capneg_workers.store.meter_store import (
    MeterStore,
    Reading,
    Receipt,
    Share,
    key_of,
    side_by_side,
)
from capneg_workers.store.meters import (
    GAPS,
    Gaps,
    Meter,
    Reservation,
    left_of,
    most_of,
    wait_for,
)
from capneg_workers.store.ttl_cache import AsyncTTLCache

_IN_FLIGHT_MILLIS: Final = 5000
"""Nobody waits for the outcome of an older reservation: its worker is dead or frozen."""
_EARLIEST_RETRY_MILLIS: Final = 250
"""An older call may have its receipt, and looking for that spares a busy meter the work."""
_PATIENCE_SECONDS: Final = 10
_PAUSE_SECONDS: Final = 0.02
_MOST_REMEMBERED: Final = 20_000


class Budgets:
    """`clock` gives NATS's time, in Unix seconds."""

    def __init__(
        self, store: Store, charge: Charge = free_of_charge, clock: Callable[[], float] = time.time
    ) -> None:
        self._store = store
        self._clock = clock
        self._leases = Leases(store, charge)
        self._gaps = AsyncTTLCache(self._read_gaps)
        self._meters = MeterStore(store, charge, clock)
        self._synced: LRUCache[tuple[str, str], bool] = LRUCache(_MOST_REMEMBERED)

    async def check(self, record: DecisionRecord, call: Authorize) -> None:
        """Raise `Denied` if the call would not fit now, unless it is a retry of one that did."""
        _check_time(call)
        dues, gaps = await self._dues(record, call), await self.gaps(record.digests.epoch)
        denial, _ = await self._judge(dues, _id_of(call), gaps)
        if denial:
            self._raise_if_denied(await self._meters.receipt(_id_of(call)) or denial)

    async def spend(self, record: DecisionRecord, call: Authorize) -> None:
        """All of the call's budgets, or none. A retry counts once."""
        _check_time(call)
        if not (dues := await self._dues(record, call)):
            return
        call_id, deadline = _id_of(call), time.monotonic() + _PATIENCE_SECONDS
        gaps = await self.gaps(record.digests.epoch)
        may_be_retry = self._clock() * 1000 - call.started > _EARLIEST_RETRY_MILLIS
        receipt, credit_ids = await self._meters.receipt(call_id) if may_be_retry else None, None
        while receipt is None:
            receipt, credit_ids = await self._attempt(dues, call, gaps)
            if receipt is None:
                if time.monotonic() > deadline:
                    raise Unavailable("too many calls are waiting for this budget", code="busy")
                await asyncio.sleep(random.uniform(0, _PAUSE_SECONDS))
        self._raise_if_denied(receipt)
        # A retry syncs too, as the attempt that won may have died before it did.
        if credit_ids is None or not all(map(self._synced.get, credit_ids)):
            await self._store.sync(*{stream_of(share.bucket) for share in dues})
            self._synced.update(dict.fromkeys(credit_ids or (), True))

    async def renew(self, record: DecisionRecord, renews: str, lease: str | None) -> None:
        """Make a grant go on with the budgets of that one's lease. Call it before recording."""
        membership, agreed = await self._leases.add(record, renews, lease), record.decision.agreed
        gaps = await self.gaps(record.digests.epoch)
        for budget in agreed.budgets if agreed else ():
            if not (budget.per or budget.inherited):
                share = Share(budget, record.requester, record.provider, membership)
                await self._meters.edit(share, gaps, _refreshed)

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
            member = await self._leases.of(grant.address, provider, grant.grant_id)
            is_renewal = member.lease != grant.grant_id
            found.append(Share(budget, grant.holder, provider, member, is_renewal))
        return found

    async def balance(self, share: Share, gaps: Gaps) -> Balance:
        meter, _, _, now = await self._meters.read(share, gaps, is_thorough=True)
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
            for share in {share.key: share for share in shares}.values()
        }

    async def _attempt(
        self, dues: dict[Share, Decimal], call: Authorize, gaps: Gaps
    ) -> tuple[Receipt | None, list[tuple[str, str]] | None]:
        """The call's receipt, if it has one now; and if this attempt won, the credit it used."""
        call_id = _id_of(call)
        denial, readings = await self._judge(dues, call_id, gaps)
        if readings is None:
            return None, None
        if denial:
            if any(each.call == call_id for read in readings for each in read.meter.reserved):
                return await self._meters.conclude(call_id, denial), None
            return await self._meters.receipt(call_id) or denial, None
        attempt, meters = secrets.token_hex(8), dict[Share, Meter]()

        async def reserve(share: Share, known: Reading) -> None:
            new = Reservation(call_id, attempt, dues[share])

            def reserved(read: Reading) -> Meter | None:
                # A write that seemed to lose may have lost to a copy of itself.
                if any(each.attempt == attempt for each in read.meter.reserved):
                    return None
                fits = not _wait(share, new.amount, read, call_id)
                return read.meter.reserving(share.budget, new) if fits else None

            meter = await self._meters.edit(share, gaps, reserved, known)
            if any(each.attempt == attempt for each in meter.reserved):
                meters[share] = meter

        try:
            await side_by_side(map(reserve, dues, readings))
            _check_time(call)
        except Unavailable:
            with contextlib.suppress(Unavailable):
                await self._release(meters, attempt, gaps)
            raise
        if len(meters) < len(dues):
            await self._release(meters, attempt, gaps)
            return None, None
        receipt = await self._meters.conclude(call_id, Receipt(attempt))
        if receipt.attempt != attempt:
            await self._release(meters, attempt, gaps)
            return receipt, None
        # An earlier attempt's reservation must go while the receipt is there to void it.
        retried = [s for s, m in meters.items() if sum(r.call == call_id for r in m.reserved) > 1]
        await self._release(retried, "", gaps)
        return receipt, [(share.key, meter.credit_id) for share, meter in meters.items()]

    async def _judge(
        self, dues: dict[Share, Decimal], call_id: str, gaps: Gaps
    ) -> tuple[Receipt | None, list[Reading] | None]:
        """The denial, if any, and the meters. Neither, if that is up to calls in flight."""
        readings = await side_by_side(self._meters.read(share, gaps) for share in dues)
        if not any(
            _wait(*due, read, call_id) or due[0].suspended_until(gaps) > read.now
            for due, read in zip(dues.items(), readings, strict=True)
        ):
            return None, readings
        if any(read.meter.reserved for read in readings):
            again = (self._meters.read(share, gaps, is_thorough=True) for share in dues)
            readings = await side_by_side(again)
        judged = list(zip(dues, dues.values(), readings, strict=True))
        if denials := [found for each in judged if (found := _denial(*each, call_id, gaps))]:
            return max(denials, key=lambda each: each.fits_at or math.inf), readings
        return None, None if any(_wait(*each, call_id) for each in judged) else readings

    async def _release(self, shares: Iterable[Share], attempt: str, gaps: Gaps) -> None:
        """Drop that attempt's reservations, and all others that are known to be void."""

        def released(read: Reading) -> Meter:
            return read.meter.settled({attempt: False}, read.now)

        await side_by_side(self._meters.edit(share, gaps, released) for share in shares)

    def _raise_if_denied(self, receipt: Receipt) -> None:
        if receipt.denial:
            wait = receipt.fits_at and max(0.001, receipt.fits_at / 1000 - self._clock())
            raise Denied(receipt.denial, code="over_budget", retry_after=wait)


def _check_time(call: Authorize) -> None:
    """By a worker's clock and not NATS's, as that is the one that guards hear."""
    if call.until is not None and now_millis() > call.until:
        raise Unavailable("a worker came to the call too late to spend for it", code="timeout")


def _id_of(call: Authorize) -> str:
    """The same for every retry. Another call under the same key has another.

    A call that waits for a person asks again with a later `started`, and is still the same call.
    """
    once = call.agent, call.key, call.started if call.arguments is None else None
    return key_of([*once, call.grant_id, call.tool, call.amounts, call.arguments, call.context])


def _refreshed(read: Reading) -> Meter | None:
    return read.meter if read.now - read.stamp > REFRESH_SECONDS * 1000 else None


def _wait(share: Share, amount: Decimal, read: Reading, call_id: str) -> float:
    """If all other calls that have a reservation win."""
    others = (each for each in read.meter.reserved if each.call != call_id)
    return wait_for(share.budget, read.meter.counted(others, read.now), amount, read.now)


def _denial(
    share: Share, amount: Decimal, read: Reading, call_id: str, gaps: Gaps
) -> Receipt | None:
    """If the call does not fit even though all calls in flight lose."""
    budget, meter, now = share.budget, read.meter, read.now
    stale = (r for r in meter.reserved if r.call != call_id and r.time < now - _IN_FLIGHT_MILLIS)
    counted = meter.counted(stale, now)
    wait, state = wait_for(budget, counted, amount, now), f"has {left_of(budget, counted):f} left"
    may_resume = False
    if (until := share.suspended_until(gaps)) > now:
        is_forgotten = share.membership and share.membership.is_forgotten
        may_resume = not (is_forgotten or math.isinf(wait))
        wait = max(wait, (until - now) / 1000)
        state = "is suspended, as the broker's store may have lost what was spent"
    if not wait:
        return None
    if amount > most_of(budget):
        outlook = "this call alone is over it, so it will never fit"
    elif may_resume:
        ending = "" if math.isinf(wait) else f", or for {math.ceil(wait):,} s"
        outlook = f"this call is denied until an operator runs `capneg budgets --resume`{ending}"
    elif math.isinf(wait):
        outlook = "there will be no more for this grant or its renewals"
    else:
        outlook = f"this call fits in {math.ceil(wait):,} s"
    problem = f"the budget of {describe_budget(budget)} {state}; {outlook}"
    return Receipt("", problem, None if math.isinf(wait) else now + math.ceil(wait * 1000))
