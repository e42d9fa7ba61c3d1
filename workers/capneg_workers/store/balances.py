"""The operator's view of the budgets."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Final, TypeVar

from msgspec.structs import replace

from capneg_schemas.budgets import Balance
from capneg_schemas.encoding import decode_stored
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import DecisionRecord
from capneg_workers.store.budgets import Budgets
from capneg_workers.store.grants import Ledger
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import BUDGETS, CONFIG, stream_of
from capneg_workers.store.meter_store import Share
from capneg_workers.store.meters import GAPS, Gaps, Meter, most_of
from capneg_workers.store.records import ANY
from capneg_workers.store.streams import StreamReader
from capneg_workers.store.witness import stored_epochs

_READS_AT_ONCE: Final = 32

T = TypeVar("T")
R = TypeVar("R")
_Pairs = Sequence[tuple[str, str]]


async def read_balances(
    store: Store, *, agent: str | None = None, grant_id: str | None = None
) -> list[Balance]:
    """The budgets of one live grant. Without `grant_id`, those of all standing grants, and every
    pair's that is partly spent. `agent` keeps those that count its calls, or calls to it."""
    budgets, ledger = Budgets(store), Ledger(store)
    epoch = (await stored_epochs(store)).current
    pairs = [(agent, ANY), (ANY, agent)] if agent else [(ANY, ANY)]
    if grant_id is None:
        records, charged = await _standing(ledger, pairs, epoch), await _charged(store, pairs)
    elif found := await ledger.find_grant(grant_id, (ANY, ANY)):
        records, charged = [found], {}
    else:
        raise InvalidInput(f"no live grant has the id {grant_id[:64]!r}", code="unknown_grant")
    in_use = [share for shares in await _each(budgets.shares, records) for share in shares]
    idle = charged.keys() - {share.key for share in in_use}
    distinct = {
        (share.key, share.budget.most): share._replace(budget=replace(share.budget, inherited=0))
        for share in (*in_use, *map(charged.__getitem__, idle))
        if agent in (None, share.requester, share.provider)
    }
    shares = [share for _, share in sorted(distinct.items())]
    balances = await _each(partial(budgets.balance, gaps=await budgets.gaps(epoch)), shares)
    return [
        balance
        for share, balance in zip(shares, balances, strict=True)
        if share.key not in idle or balance.left < most_of(share.budget)
    ]


async def resume_budgets(store: Store) -> bool:
    """Go on from what the store has, whatever it lost. Returns whether it may have lost any."""
    gaps, _ = await store.load(CONFIG, GAPS, Gaps)
    await store.edit(CONFIG, GAPS, Gaps, lambda held: held and replace(held, lost=0))
    return bool(gaps and gaps.lost)


async def _standing(ledger: Ledger, pairs: _Pairs, epoch: int) -> list[DecisionRecord]:
    """Those with budgets."""
    revoked = await ledger.revoked()
    return [
        record
        for pair in pairs
        async for _, record in ledger.live_grants(*pair)
        if record.decision.agreed and record.decision.agreed.budgets
        if record.digests.epoch >= epoch
        if not any(each.grant_id in revoked for each in record.lineage)
    ]


async def _charged(store: Store, pairs: _Pairs) -> dict[str, Share]:
    """The pairs' meters by key, each with the budget that it was last charged for."""
    found = {}
    for requester, provider in pairs:
        subject = f"$KV.{BUDGETS}.{requester}.{provider}.>"
        async for entry in StreamReader(store, stream_of(BUDGETS)).read(subject):
            with contextlib.suppress(InvalidInput):  # The history keeps what was repaired.
                if (budget := decode_stored(entry.data, Meter, entry.subject).budget).pair:
                    share = Share(budget, *budget.pair)
                    found[share.key] = share
    return found


async def _each(read: Callable[[T], Awaitable[R]], items: Sequence[T]) -> list[R]:
    results: list[R] = []
    for start in range(0, len(items), _READS_AT_ONCE):
        results += await asyncio.gather(*map(read, items[start : start + _READS_AT_ONCE]))
    return results
