"""Keep what a provider's A2A gateways share: the owner of each task and context, and the work
that a revocation must end.

Every key begins with the sender's name, so a provider reads and writes only its own. An entry is
charged to that provider, as a part of its holder's, and leaves only by age. So no provider or
holder can push out another's.
"""

import asyncio
import contextlib
import time
from collections.abc import Container
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from capneg_schemas import wire
from capneg_schemas.encoding import Stored, decode_stored, encode
from capneg_schemas.errors import InvalidInput
from capneg_schemas.instances import split_address
from capneg_schemas.wire import Claimed, Done, Owner, Owners, Reply, Terms, Work, WorkPage
from capneg_workers.store.accounts import Account, Charge, NoRoom, Purpose
from capneg_workers.store.instances import in_key
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import OWNERS, WORK, stream_of
from capneg_workers.store.streams import StreamReader

_READS_AT_ONCE: Final = 16
_PAGE: Final = 256
_PAGE_BYTES: Final = 512 << 10
_LARGEST_ENTRY: Final = 256 << 10
"""With the last entry, a page still fits the megabyte that NATS carries by default."""


class _OwnerEntry(Stored, frozen=True):
    owner: Owner


class _CountEntry(Stored, frozen=True):
    """Of a holder's tasks. It is written before each of them, and so ages out with the last."""

    count: int
    time: int


class _WorkEntry(Stored, frozen=True):
    entry: Terms | Work | None
    """None once it has ended, so that every replica reads of that."""


@dataclass(frozen=True)
class OwnershipHandler:
    store: Store
    charge: Charge

    async def serve(self, message: wire.OwnershipMessage) -> Reply:
        await self.store.vouch()
        match message:
            case wire.Claim():
                claims = (self._claim(message.agent, message.holder, each) for each in message.ids)
                return Owners(tuple(await asyncio.gather(*claims)))
            case wire.LookUp():
                return await self._look_up(message)
            case wire.CountTasks():
                key = _count_key(message.agent, message.holder)
                entry, _ = await self.store.load(OWNERS, key, _CountEntry)
                return wire.TaskCount(entry.count if entry else 0)
            case wire.SaveWork():
                return await self._save_work(message)
            case wire.ListWork():
                return await self._list_work(message)

    async def _owner(self, provider: str, key: str) -> Owner | None:
        entry, _ = await self.store.load(OWNERS, f"{provider}.{key}", _OwnerEntry)
        return entry.owner if entry else None

    async def _look_up(self, message: wire.LookUp) -> Owners:
        turns = asyncio.Semaphore(_READS_AT_ONCE)

        async def owner(key: str) -> Owner | None:
            async with turns:
                return await self._owner(message.agent, key)

        return Owners(tuple(await asyncio.gather(*map(owner, message.keys))))

    async def _claim(self, provider: str, holder: str, claimed: Claimed) -> Owner | None:
        first, key = Owner(holder, int(time.time()), claimed.alias), f"{provider}.{claimed.key}"

        def edited(entry: _OwnerEntry | None) -> _OwnerEntry:
            if entry is None:
                return _OwnerEntry(first)
            if entry.owner.holder not in (holder, None):
                # It may hold the work of either.
                return _OwnerEntry(Owner(None, first.time))
            return _OwnerEntry(replace(entry.owner, time=first.time))

        held = await self._owner(provider, claimed.key)
        if held is None:
            await self._pay(provider, holder, key, _OwnerEntry(first))
        elif held.holder in (holder, None):
            if first.time - held.time < wire.RECLAIM_SECONDS:
                return held
            try:
                await self._pay(provider, holder, key, _OwnerEntry(held))
            except NoRoom:
                return held
        if claimed.kind == "task" and (held is None or held.holder == holder):
            await self._count(provider, holder, 0 if held else 1)
        entry, _ = await self.store.edit(OWNERS, key, _OwnerEntry, edited)
        return entry.owner if entry else None

    async def _count(self, provider: str, holder: str, more: int) -> None:
        def counted(entry: _CountEntry | None) -> _CountEntry:
            return _CountEntry((entry.count if entry else 0) + more, int(time.time()))

        await self.store.edit(OWNERS, _count_key(provider, holder), _CountEntry, counted)

    async def _save_work(self, message: wire.SaveWork) -> Done:
        key, stored = f"{message.agent}.{message.key}", _WorkEntry(entry := message.entry)
        if entry is None:
            # It replaces a larger entry, so it is free, and no quota can refuse it.
            await self.store.edit(WORK, key, _WorkEntry, lambda held: held and stored)
            return Done()
        if (size := len(encode(stored))) > _LARGEST_ENTRY:
            raise InvalidInput(f"an entry may take {_LARGEST_ENTRY:,} bytes", code="too_large")
        held, _ = await self.store.load(WORK, key, _WorkEntry)
        if held is None or len(encode(held)) < size:
            # That a task runs must not lessen how many can be begun.
            purpose: Purpose = "tasks" if isinstance(entry, Work) and entry.webhook else "calls"
            await self._pay(message.agent, entry.holder, key, stored, purpose)
        await self.store.put(WORK, key, stored)
        return Done()

    async def _list_work(self, message: wire.ListWork) -> WorkPage:
        epoch = self.store.epoch
        # A store that has gone back in time uses the lost sequences again.
        after = message.after if message.epoch == epoch else 0
        found: dict[str, Terms | Work | None] = {}
        size, reader = 0, StreamReader(self.store, stream_of(WORK))
        subject = f"$KV.{WORK}.{message.agent}.*"
        async with contextlib.aclosing(reader.read(subject, after)) as entries:
            async for entry in entries:
                key = entry.subject.rpartition(".")[2]
                found[key] = decode_stored(entry.data, _WorkEntry, key).entry
                after, size = entry.sequence, size + len(entry.data)
                if len(found) == _PAGE or size > _PAGE_BYTES:
                    return WorkPage(found, after, epoch, more=True)
        return WorkPage(found, after, epoch, more=False)

    async def _pay(
        self, provider: str, holder: str, key: str, entry: Stored, purpose: Purpose = "tasks"
    ) -> None:
        size = len(key) + len(encode(entry))
        # It stays on the disk for weeks, so it counts towards the provider's share of that too.
        await self.charge(Account(provider, purpose, part=split_address(holder)[0]), size, size)


async def disown(store: Store, agents: Container[str]) -> None:
    """Make what they owned nobody's, and end the work that their gateways saved. The owners that
    those gateways stored stay, as they keep one holder from another's tasks."""

    def disowned(held: _OwnerEntry | None) -> _OwnerEntry | None:
        is_theirs = held and held.owner.holder in agents
        return _OwnerEntry(Owner(None, held.owner.time)) if held and is_theirs else None

    async for entry in StreamReader(store, stream_of(OWNERS)).read(">"):
        key = entry.subject.removeprefix(f"$KV.{OWNERS}.")
        if ".count." in key:
            if (
                key.rpartition(".")[2] in agents
                and decode_stored(entry.data, _CountEntry, key).count
            ):
                await store.put(OWNERS, key, _CountEntry(0, int(time.time())))
        elif disowned(decode_stored(entry.data, _OwnerEntry, key)):
            await store.edit(OWNERS, key, _OwnerEntry, disowned)
    async for entry in StreamReader(store, stream_of(WORK)).read(">"):
        key = entry.subject.removeprefix(f"$KV.{WORK}.")
        if key.partition(".")[0] in agents:
            await store.edit(WORK, key, _WorkEntry, lambda _: _WorkEntry(None))


def _count_key(provider: str, holder: str) -> str:
    return f"{provider}.count.{in_key(holder)}"
