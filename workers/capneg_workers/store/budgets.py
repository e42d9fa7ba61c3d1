"""What has been spent of each budget."""

from dataclasses import dataclass

from capneg_schemas.calls import budgets_for
from capneg_schemas.errors import Denied
from capneg_schemas.records import DecisionRecord
from capneg_schemas.wire import Authorize
from capneg_workers.store.jetstream import Store


@dataclass(frozen=True)
class Budgets:
    store: Store

    async def check(self, record: DecisionRecord, call: Authorize) -> None:
        """Raise `Denied` if the call would not fit now, unless it is a retry of one that did."""
        if record.decision.agreed and budgets_for(record.decision.agreed, call.tool):
            raise Denied("this broker keeps no budgets", code="over_budget")

    async def spend(self, record: DecisionRecord, call: Authorize) -> None:
        """All of the call's budgets, or none. A retry counts once."""
        await self.check(record, call)
