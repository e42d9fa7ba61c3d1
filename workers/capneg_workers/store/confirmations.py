"""The calls that wait for a person's answer, and the answers."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from capneg_schemas.errors import Denied
from capneg_schemas.records import DecisionRecord
from capneg_schemas.wire import Authorize
from capneg_workers.store.jetstream import Store


@dataclass(frozen=True)
class Confirmations:
    store: Store

    def using(self, record: DecisionRecord, call: Authorize) -> AbstractAsyncContextManager[None]:
        """Use up the call's confirmation, or raise `Denied`. A `Denied` inside gives it back."""
        raise Denied("this broker takes no confirmations", code="needs_confirmation")
