"""Spend a call's budgets and use up its confirmation: all of that, or nothing."""

from dataclasses import dataclass

from capneg_schemas.errors import Denied
from capneg_schemas.wire import Authorize, Done
from capneg_workers.services.context import ContextLoader
from capneg_workers.store.budgets import Budgets
from capneg_workers.store.cache import GrantIndex
from capneg_workers.store.confirmations import Confirmations
from capneg_workers.store.records import ANY


@dataclass(frozen=True)
class AuthorizeHandler:
    grant_index: GrantIndex
    contexts: ContextLoader
    budgets: Budgets
    confirmations: Confirmations

    async def authorize(self, message: Authorize) -> Done:
        record = await self.grant_index.find(message.grant_id, (ANY, message.agent))
        if record is None or record.provider != message.agent:
            problem = f"{message.agent} provides no live grant with the id {message.grant_id}"
            raise Denied(problem, code="wrong_provider")
        await self.contexts.live(record)
        if message.arguments is None:
            await self.budgets.spend(record, message)
            return Done()
        # Nobody is asked about a call that could not go ahead.
        await self.budgets.check(record, message)
        async with self.confirmations.using(record, message):
            await self.budgets.spend(record, message)
        return Done()
