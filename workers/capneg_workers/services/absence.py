"""Note in each roster which replicas have fallen silent.

One worker at a time listens to all heartbeats for this, so their cost does not grow with the number
of workers. Without it, no replica is noted: that keeps offers narrow, and no provider present.

A noted replica stays listed until another one speaks. Dropping the last ones would let the first
to return from an outage stand alone, with an offer that may be wider than the others'.
"""

import asyncio
import contextlib
import math
import time
from typing import Final

import msgspec
import nats.errors
from nats.aio.msg import Msg

from capneg._nats import Bus
from capneg_schemas import wire
from capneg_schemas.encoding import UNREADABLE, decode_stored
from capneg_schemas.errors import Error, InvalidInput
from capneg_schemas.instances import split_address
from capneg_schemas.memo import fingerprint
from capneg_schemas.records import Roster
from capneg_schemas.signing import body_of
from capneg_workers.store.claims import RENEW_SECONDS, JobClaim
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import ROSTERS, stream_of
from capneg_workers.store.offers import with_silent
from capneg_workers.store.presence import replica_key
from capneg_workers.store.streams import StreamReader

_POLL_SECONDS: Final = 0.2
_NOTES_AT_ONCE: Final = 32
_BUS_FAILURES: Final = (OSError, nats.errors.Error)


class _Sender(msgspec.Struct):
    replica: wire.Replica = ""


_SENDER: Final = msgspec.json.Decoder(_Sender)


class _Replica(msgspec.Struct, gc=False):
    advertisement: bytes
    """Its fingerprint."""
    lifetime: int
    is_noted: bool
    heard: float
    """The last time at which it spoke, or may have spoken unheard."""

    @property
    def silent_from(self) -> float:
        return self.heard + self.lifetime


class AbsenceMonitor:
    """`bus` is a connection of its own, so that no flood of other messages hides a heartbeat."""

    def __init__(self, store: Store, bus: Bus) -> None:
        self._store = store
        self._bus = bus

    async def run(self) -> None:
        claim = JobClaim(self._store, "absence")
        while True:
            with contextlib.suppress(*_BUS_FAILURES):
                await claim.run(lambda: Listener(self._store, self._bus).run())
            await asyncio.sleep(RENEW_SECONDS)


class Listener:
    """Notes a replica that sent nothing for its whole lifetime, while this was listening.

    It authenticates nothing: NATS lets an agent publish only under its own name, and a false
    heartbeat can only keep that agent's offer narrow.
    """

    def __init__(self, store: Store, bus: Bus) -> None:
        self._store = store
        self._bus = bus
        self._changes = StreamReader(store, stream_of(ROSTERS))
        self._after = 0
        self._epoch = store.epoch
        self._reconnects = bus.stats["reconnects"]
        self._replicas: dict[str, dict[str, _Replica]] = {}
        self._due: dict[str, float] = {}
        """When each provider's note may next be wrong."""

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for kind in ("advertise", "heartbeat"):
                listening = await self._bus.subscribe(wire.from_agent("*", kind), cb=self._hear)
                stack.push_async_callback(listening.unsubscribe)
            await self._bus.flush()
            while True:
                with contextlib.suppress(Error, *_BUS_FAILURES):
                    await self._read_changes()
                    await self._review()
                await asyncio.sleep(_POLL_SECONDS)

    async def _hear(self, message: Msg) -> None:
        try:
            name = _SENDER.decode(body_of(message.data)).replica
        except UNREADABLE:
            return
        provider, instance = split_address(message.subject.rsplit(".", 2)[1])
        replicas, now = self._replicas.get(provider, {}), time.monotonic()
        if replica := replicas.get(replica_key(name, instance)):
            if replica.is_noted or replica.silent_from < now:
                # The same outage may have hidden its peers, so their silence counts anew.
                for peer in replicas.values():
                    peer.heard = now
                self._due[provider] = 0
            replica.heard = now

    async def _read_changes(self) -> None:
        if self._epoch != self._store.epoch:
            self._replicas, self._due, self._after, self._epoch = {}, {}, 0, self._store.epoch
        async for entry in self._changes.read(f"$KV.{ROSTERS}.>", self._after):
            provider, self._after = entry.subject.rpartition(".")[2], entry.sequence
            known = self._replicas.pop(provider, {})
            self._due.pop(provider, None)
            with contextlib.suppress(InvalidInput):  # A deletion has no roster.
                if (roster := decode_stored(entry.data, Roster, provider)).replicas:
                    self._replicas[provider], self._due[provider] = _followed(roster, known), 0

    async def _review(self) -> None:
        now, wrong = time.monotonic(), []
        for provider in [name for name, due in self._due.items() if due < now]:
            replicas = self._replicas[provider].values()
            if any(each.is_noted != (each.silent_from < now) for each in replicas):
                wrong.append(provider)
            else:
                ends = (each.silent_from for each in replicas if not each.is_noted)
                self._due[provider] = min(ends, default=math.inf)
        for start in range(0, len(wrong), _NOTES_AT_ONCE):
            if not self._bus.is_connected:
                return
            # Each heartbeat that NATS sent before answering this has then been through `_hear`.
            await self._bus.flush()
            self._allow_for_reconnection()
            notes = (self._note(name, now) for name in wrong[start : start + _NOTES_AT_ONCE])
            await asyncio.gather(*notes)

    def _allow_for_reconnection(self) -> None:
        """Any replica may have spoken meanwhile."""
        if self._reconnects != self._bus.stats["reconnects"]:
            self._reconnects = self._bus.stats["reconnects"]
            for replicas in self._replicas.values():
                for each in replicas.values():
                    each.heard = each.heard if each.is_noted else time.monotonic()

    async def _note(self, provider: str, now: float) -> None:
        known = self._replicas[provider]

        def noted(roster: Roster | None) -> Roster | None:
            if roster is None:
                return None
            seen = {name: each.advertisement for name, each in known.items()}
            was_noted = {name for name, each in known.items() if each.is_noted}
            # A roster that has changed is reviewed when it has been read.
            listed = {name: fingerprint(each) for name, each in roster.replicas.items()}
            if (listed, set(roster.silent)) != (seen, was_noted):
                return roster
            return with_silent(roster, (n for n, each in known.items() if each.silent_from < now))

        # One roster that is damaged must not hold up the others.
        with contextlib.suppress(Error):
            await self._store.edit(ROSTERS, provider, Roster, noted)


def _followed(roster: Roster, known: dict[str, _Replica]) -> dict[str, _Replica]:
    """Silence counts from now for a replica that is new here, or whose note was taken back."""
    replicas = {}
    for name, advertisement in roster.replicas.items():
        is_noted, old, mark = name in roster.silent, known.get(name), fingerprint(advertisement)
        if old and old.advertisement == mark and (is_noted or not old.is_noted):
            heard = old.heard
        else:
            heard = -math.inf if is_noted else time.monotonic()
        replicas[name] = _Replica(mark, advertisement.lifetime, is_noted, heard)
    return replicas
