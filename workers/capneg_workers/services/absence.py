"""Note in each roster which replicas have fallen silent, for operators, who hear no heartbeats.

The note decides nothing, and the replica stays listed. Dropping the last ones would let the first
to return from an outage stand alone, with an offer that may be wider than the others'.
"""

import asyncio
import contextlib
import time
from typing import Final

from msgspec.structs import replace

from capneg_schemas.encoding import decode_stored
from capneg_schemas.errors import Error, InvalidInput
from capneg_schemas.records import Roster
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import ROSTERS, stream_of
from capneg_workers.store.presence import HeartbeatMonitor
from capneg_workers.store.streams import StreamReader

_POLL_SECONDS: Final = 2


class AbsenceMonitor:
    """Every worker runs one. Each changes only what it has seen for itself, so they agree."""

    def __init__(self, store: Store, heartbeats: HeartbeatMonitor) -> None:
        self._store = store
        self._heartbeats = heartbeats
        self._changes = StreamReader(store, stream_of(ROSTERS))
        self._rosters: dict[str, Roster] = {}
        self._after = 0
        self._epoch = store.epoch

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(Error):
                await self._read_changes()
                for provider, roster in self._rosters.items():
                    await self._review(provider, roster)

    async def _read_changes(self) -> None:
        if self._epoch != self._store.epoch:
            self._rosters, self._after, self._epoch = {}, 0, self._store.epoch
        async for entry in self._changes.read(">", self._after):
            provider, self._after = entry.subject.rpartition(".")[2], entry.sequence
            self._rosters.pop(provider, None)
            with contextlib.suppress(InvalidInput):  # A deletion has no roster.
                if (roster := decode_stored(entry.data, Roster, provider)).replicas:
                    self._rosters[provider] = roster

    async def _review(self, provider: str, seen: Roster) -> None:
        unheard = self._heartbeats.unheard(provider, seen.replicas, time.monotonic())
        suspects = {name: held for name, held in unheard.items() if name not in seen.silent}
        newly = await self._heartbeats.silent(provider, suspects)
        silent = tuple(sorted(name for name in unheard if name in seen.silent or name in newly))

        def noted(held: Roster | None) -> Roster | None:
            # The offer has not changed, so the sweeper must tell no holder that it has.
            return (
                replace(seen, offered_before=seen.offered, silent=silent) if held == seen else held
            )

        if silent != seen.silent:
            await self._store.edit(ROSTERS, provider, Roster, noted)
