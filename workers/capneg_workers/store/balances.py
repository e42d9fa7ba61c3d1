"""The operator's view of the budgets."""

from contextlib import aclosing

from msgspec.structs import replace

from capneg_schemas.budgets import Balance
from capneg_schemas.encoding import decode_stored
from capneg_schemas.errors import InvalidInput
from capneg_workers.store.budgets import Budgets, Share
from capneg_workers.store.grants import Ledger
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import BUDGETS, CONFIG, stream_of
from capneg_workers.store.meters import GAPS, Gaps, Meter, most_of
from capneg_workers.store.records import ANY
from capneg_workers.store.streams import StreamReader
from capneg_workers.store.witness import stored_epochs


async def read_balances(
    store: Store, *, agent: str | None = None, grant_id: str | None = None
) -> list[Balance]:
    """The budgets of one live grant. Without `grant_id`, those of all standing grants, and every
    pair's that is partly spent. `agent` keeps those that count its calls, or calls to it."""
    budgets, ledger = Budgets(store), Ledger(store)
    epoch = (await stored_epochs(store)).current
    gaps, idle = await budgets.gaps(epoch), dict[str, Share]()
    if grant_id:
        if (found := await ledger.find_grant(grant_id, (ANY, ANY))) is None:
            raise InvalidInput(f"no live grant has the id {grant_id}", code="unknown_grant")
        shares = await budgets.shares(found)
    else:
        shares, revoked = [], await ledger.revoked()
        for pair in [(agent, ANY), (ANY, agent)] if agent else [(ANY, ANY)]:
            async with aclosing(ledger.live_grants(*pair)) as grants:
                async for _, record in grants:
                    is_revoked = any(each.grant_id in revoked for each in record.lineage)
                    if record.digests.epoch >= epoch and not is_revoked:
                        shares += await budgets.shares(record)
            subject = f"$KV.{BUDGETS}.{'.'.join(pair)}.>"
            async for entry in StreamReader(store, stream_of(BUDGETS)).read(subject):
                budget = decode_stored(entry.data, Meter, entry.subject).budget
                share = Share(budget, *entry.subject.split(".")[2:4])  # type: ignore[arg-type]
                idle[share.key] = share
    in_use, balances = {share.key for share in shares}, []
    distinct = {(share.key, share.budget.most): share for share in (*shares, *idle.values())}
    for (key, _), share in sorted(distinct.items()):
        if agent in (None, share.requester, share.provider):
            own = share._replace(budget=replace(share.budget, inherited=0))
            balance = await budgets.balance(own, gaps)
            if key in in_use or balance.left < most_of(share.budget):
                balances.append(balance)
    return balances


async def resume_budgets(store: Store) -> bool:
    """Go on from what the store has, whatever it lost. Returns whether it may have lost any."""
    gaps, _ = await store.load(CONFIG, GAPS, Gaps)
    await store.edit(CONFIG, GAPS, Gaps, lambda held: held and replace(held, lost=0))
    return bool(gaps and gaps.lost)
