"""Revoke the grants of instances whose credentials have expired, or that were cut off.

A grant may be longer than its holder's credentials, since renewing those keeps the key. So a grant
is not shortened, but ends when the renewals do. Nothing is written at that moment, and so nothing
is queued: each worker follows the instances, and looks for itself. A grant is revoked only once.
"""

import asyncio
import contextlib
import logging
import time
from typing import Final

from capneg_schemas.errors import Error
from capneg_schemas.instances import Instance
from capneg_schemas.records import DecisionRecord
from capneg_workers.constants import MAX_STALE_SECONDS
from capneg_workers.services.clock import ClockMonitor
from capneg_workers.services.revalidation import Revalidator, Violation
from capneg_workers.store.instances import as_instance
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import INSTANCES, stream_of
from capneg_workers.store.records import ANY
from capneg_workers.store.streams import EntryDecoder, StreamReader

# Not "operator", since the lease of an instance that is renewed late must negotiate again.
HOLDER_GONE: Final = Violation("policy", "the credentials of the instance that held it have ended")

_PAUSE_SECONDS: Final = 2
_LONGEST_PAUSE_SECONDS: Final = 30
_PAUSE_PER_SECOND_OF_WORK: Final = 10

_log = logging.getLogger("capneg.worker")


class InstanceMonitor:
    def __init__(self, store: Store, revalidator: Revalidator, clock: ClockMonitor) -> None:
        self._store = store
        self._revalidator = revalidator
        self._clock = clock
        self._stream = StreamReader(store, stream_of(INSTANCES))
        self._decoder = EntryDecoder(as_instance, INSTANCES)
        self._epoch: int | None = None
        self._seen = 0
        self._watched: dict[str, Instance] = {}
        """By address, those whose grants may still stand."""

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            try:
                await self._look()
            except Error as error:
                _log.info("the grants of instances were not checked: %s", error)
            pause = (time.monotonic() - began) * _PAUSE_PER_SECOND_OF_WORK
            await asyncio.sleep(min(max(_PAUSE_SECONDS, pause), _LONGEST_PAUSE_SECONDS))

    async def _look(self) -> None:
        self._clock.check_vote()
        epoch, last = self._store.epoch, await self._stream.last_sequence()
        if is_first := epoch != self._epoch or last < self._seen:
            self._epoch, self._seen = None, 0
        async for entry in self._stream.within(range(self._seen + 1, last + 1)):
            if instance := self._decoder.read(entry):
                self._watched[instance.address] = instance
        self._seen = last
        # By then no worker's cache has it as live, so it gets no more grants.
        now = time.time() - self._clock.skew - MAX_STALE_SECONDS
        gone = [each for each in self._watched.values() if _end_of(each) < now]
        # An instance may have left the bucket while no worker ran.
        for agent in {ANY} if is_first and last else {each.agent for each in gone}:
            await self._revoke_orphans(agent)
        for each in gone:
            del self._watched[each.address]
        self._epoch = epoch

    async def _revoke_orphans(self, agent: str) -> None:
        ledger, registry = self._revalidator.ledger, self._revalidator.registry
        revoked, now = await ledger.revoked(agent), time.time() - self._clock.skew
        is_live: dict[str, bool] = {}
        orphans: list[DecisionRecord] = []
        async with contextlib.aclosing(ledger.live_grants(agent, at=now)) as grants:
            async for _, record in grants:
                if record.instance is None or record.id in revoked:
                    continue
                if record.address not in is_live:
                    found = await registry.live_instance(record.requester, record.instance)
                    is_live[record.address] = found is not None
                if not is_live[record.address]:
                    orphans.append(record)
        self._clock.check_vote()
        await self._revalidator.revoke((record, HOLDER_GONE) for record in orphans)


def _end_of(instance: Instance) -> int:
    """Rounded up."""
    return min(instance.expires_at, (instance.ended_at or instance.expires_at) + 1)
