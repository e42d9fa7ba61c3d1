"""Spend a call's budgets and use up its confirmation, and tell a grant's parties what is left."""

from dataclasses import dataclass, field
from typing import Final

from cachetools import LRUCache

from capneg_schemas.decision import holds
from capneg_schemas.errors import Denied, Error, Unavailable
from capneg_schemas.records import DecisionRecord
from capneg_schemas.wire import Authorize, BudgetList, Done, ListBudgets
from capneg_workers.handlers.grants import may_guard, own_grant
from capneg_workers.services.context import ContextLoader
from capneg_workers.store.budgets import Budgets
from capneg_workers.store.cache import GrantIndex
from capneg_workers.store.confirmations import Confirmations
from capneg_workers.store.records import ANY
from capneg_workers.store.registry import Member
from capneg_workers.telemetry.metrics import Metrics

_CACHE_BYTES: Final = 4 << 20


@dataclass(frozen=True)
class AuthorizeHandler:
    grant_index: GrantIndex
    contexts: ContextLoader
    budgets: Budgets
    confirmations: Confirmations
    metrics: Metrics
    _records: LRUCache[str, DecisionRecord] = field(
        default_factory=lambda: LRUCache(_CACHE_BYTES, lambda record: 4096 + len(record.request))
    )
    """A record never changes. Whether its grant still stands is asked for each call."""

    async def authorize(self, message: Authorize, sender: Member) -> Done:
        try:
            await self._authorize(message, sender)
        except Error as error:
            is_outage = isinstance(error, Unavailable)
            self.metrics.count_authorization("unavailable" if is_outage else error.code)
            raise
        self.metrics.count_authorization("allowed")
        return Done()

    async def list_budgets(self, message: ListBudgets, sender: Member) -> BudgetList:
        record = await own_grant(self.grant_index, self.contexts.ledger, message, sender)
        await self.contexts.live(record, sender)
        budgets, gaps = self.budgets, await self.budgets.gaps(record.digests.epoch)
        shares = await budgets.shares(record)
        return BudgetList(tuple([await budgets.balance(share, gaps) for share in shares]))

    async def _authorize(self, message: Authorize, sender: Member) -> None:
        record = await self._provided(message, sender)
        if not (record.decision.agreed and holds(record.decision.agreed, "tool", message.tool)):
            problem = f"the grant does not cover tool {message.tool[:200]!r}"
            raise Denied(problem, code="not_granted")
        if message.arguments is None:
            await self.budgets.spend(record, message)
            return
        # Nobody is asked about a call that could not go ahead.
        await self.budgets.check(record, message)
        async with self.confirmations.using(record, message):
            await self.budgets.spend(record, message)

    async def _provided(self, message: Authorize, sender: Member) -> DecisionRecord:
        record = self._records.get(message.grant_id)
        record = record or await self.grant_index.find(message.grant_id, (ANY, message.agent))
        if record is None or record.provider != message.agent:
            problem = f"{message.agent} provides no live grant with the id {message.grant_id}"
            raise Denied(problem, code="wrong_provider")
        if not await may_guard(self.contexts.offers, record, sender):
            problem = f"{sender.address} is not advertising, and the grant is a sibling's"
            raise Denied(problem, code="not_serving")
        self._records[record.id] = await self.contexts.live(record, sender)
        return record
