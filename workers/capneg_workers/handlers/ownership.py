"""Keep what a provider's A2A gateways share: the owner of each task and context, and the webhooks.

Every key begins with the sender's name, so a provider reads and writes only its own. An entry is
charged to that provider, as a part of its holder's, and leaves only by age. So no provider or
holder can push out another's.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from capneg_schemas import wire
from capneg_schemas.encoding import Stored, decode_stored, encode
from capneg_schemas.errors import InvalidInput
from capneg_schemas.wire import Claimed, Done, Owner, Owners, Reply, Webhook, WebhookPage
from capneg_workers.store.accounts import Account, Charge, NoRoom
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import OWNERS, WEBHOOKS, stream_of
from capneg_workers.store.streams import StreamReader

_READS_AT_ONCE: Final = 16
_PAGE: Final = 256
_PAGE_BYTES: Final = 512 << 10
_LARGEST_WEBHOOK: Final = 256 << 10
"""With the last entry, a page still fits the megabyte that NATS carries by default."""


class _OwnerEntry(Stored, frozen=True):
    owner: Owner


class _CountEntry(Stored, frozen=True):
    """Of a holder's tasks. It is written before each of them, and so ages out with the last."""

    count: int
    time: int


class _WebhookEntry(Stored, frozen=True):
    webhook: Webhook | None
    """None once it is deleted, so that every replica reads of that."""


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
            case wire.SaveWebhook():
                return await self._save_webhook(message)
            case wire.ListWebhooks():
                return await self._list_webhooks(message)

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

    async def _save_webhook(self, message: wire.SaveWebhook) -> Done:
        key, entry = f"{message.agent}.{message.key}", _WebhookEntry(message.webhook)
        if message.webhook is None:
            # It replaces a larger entry, so it is free, and no quota can refuse it.
            await self.store.edit(WEBHOOKS, key, _WebhookEntry, lambda held: held and entry)
            return Done()
        if len(encode(entry)) > _LARGEST_WEBHOOK:
            raise InvalidInput(f"a webhook may take {_LARGEST_WEBHOOK:,} bytes", code="too_large")
        await self._pay(message.agent, message.webhook.holder, key, entry)
        await self.store.put(WEBHOOKS, key, entry)
        return Done()

    async def _list_webhooks(self, message: wire.ListWebhooks) -> WebhookPage:
        epoch = self.store.epoch
        # A store that has gone back in time uses the lost sequences again.
        after = message.after if message.epoch == epoch else 0
        found: dict[str, Webhook | None] = {}
        size, reader = 0, StreamReader(self.store, stream_of(WEBHOOKS))
        subject = f"$KV.{WEBHOOKS}.{message.agent}.*"
        async with contextlib.aclosing(reader.read(subject, after)) as entries:
            async for entry in entries:
                key = entry.subject.rpartition(".")[2]
                found[key] = decode_stored(entry.data, _WebhookEntry, key).webhook
                after, size = entry.sequence, size + len(entry.data)
                if len(found) == _PAGE or size > _PAGE_BYTES:
                    return WebhookPage(found, after, epoch, more=True)
        return WebhookPage(found, after, epoch, more=False)

    async def _pay(self, provider: str, holder: str, key: str, entry: Stored) -> None:
        size = len(key) + len(encode(entry))
        # It stays on the disk for weeks, so it counts towards the provider's share of that too.
        await self.charge(Account(provider, "tasks", part=holder), size, size)


def _count_key(provider: str, holder: str) -> str:
    return f"{provider}.count.{holder}"
