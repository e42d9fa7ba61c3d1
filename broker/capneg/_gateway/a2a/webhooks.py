"""Delete a webhook at the agent when its holder's lease ends.

The agent calls a webhook itself, so nothing else would stop it. Each is saved with the broker, and
every replica watches them all, so it does not matter which one set it or is still running.

A webhook is work under a permit, and goes on under renewals as a stream does. A revocation that
somebody ordered ends it at once. If the permit lapses otherwise, the webhook passes to another live
grant of the holder that covers it.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Final, NamedTuple, Self

from msgspec.structs import replace

from capneg._client import Agent, ask_broker, earliest_time, load_agreement
from capneg._gateway.a2a import media
from capneg._gateway.a2a.owners import key_of
from capneg._gateway.a2a.protocol import PUSH
from capneg._gateway.a2a.upstream import A2aUpstream
from capneg._gateway.advertiser import keep_trying
from capneg._gateway.gate import Gate, GrantPermit
from capneg._tasks import end
from capneg._upstream import Message
from capneg_schemas import wire
from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Denied, Error
from capneg_schemas.records import ORDERED
from capneg_schemas.wire import Webhook

MOST_WEBHOOKS: Final = 10_000
"""Of one lease. Past that, the oldest is deleted."""
RENEWAL_SECONDS: Final = 5.0
"""How long the webhooks of a grant that a change revoked wait for the holder's next grant."""

_FINAL_CAUSES: Final = (*ORDERED, "ancestor")
_SYNC_SECONDS: Final = 3.0
_SAVE_AGAIN_SECONDS: Final = 3600.0
_RETRY_SECONDS: Final = 0.5
_MOST_HEIRS_TRIED: Final = 64

_log = logging.getLogger("capneg")


class _Needs(NamedTuple):
    holder: str
    skills: tuple[str, ...]
    features: tuple[str, ...]

    def are_met_by(self, agreed: Agreement) -> bool:
        return set(self.skills) <= set(agreed.skills) and set(self.features) <= set(agreed.features)


_Keys = dict[str, None]
"""Of webhooks, the oldest first."""


class Webhooks:
    def __init__(self, agent: Agent, gate: Gate, upstream: A2aUpstream) -> None:
        self._agent = agent
        self._gate = gate
        self._upstream = upstream
        self._held: dict[str, Webhook] = {}
        self._by_task: defaultdict[str, set[str]] = defaultdict(set)
        self._ended: defaultdict[str, set[str]] = defaultdict(set)
        """By task, the keys of those that are still to be deleted."""
        self._being_swept: set[str] = set()
        self._watched: dict[tuple[str, _Needs], _Keys] = {}
        """By their lease, or until that is known by their grant."""
        self._position = {"after": 0, "epoch": 0}
        self._syncing = asyncio.Lock()
        self._to_sweep: asyncio.Queue[str] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        work = self._keep_in_sync(), self._keep_saved(), self._sweep_each()
        self._tasks |= set(map(asyncio.create_task, work))
        return self

    async def __aexit__(self, *_: object) -> None:
        await end(*self._tasks)

    async def add(self, permit: GrantPermit, task: str, config: Message) -> None:
        """`config` is the webhook as the caller stated it. It is watched here even if this raises
        because the broker is away."""
        outputs = (f"output:{each}" for each in media.outputs_in(permit.agreed.features))
        webhook = Webhook(
            task,
            *_identity(config),
            permit.holder,
            permit.grant_id,
            permit.expires_at,
            permit.agreed.skills,
            (PUSH, *outputs),
            int(earliest_time(self._agent)),
        )
        key = key_of(task, webhook.name, webhook.url, permit.grant_id)
        self._hold(key, webhook)
        await self._save(key, webhook)

    async def _save(self, key: str, webhook: Webhook | None) -> None:
        await ask_broker(self._agent, wire.SaveWebhook, wire.Done, key=key, webhook=webhook)

    async def _sync(self) -> None:
        """Learn of what other replicas have set and deleted."""
        async with self._syncing:
            has_more = True
            while has_more:
                page = await ask_broker(
                    self._agent, wire.ListWebhooks, wire.WebhookPage, **self._position
                )
                for key, webhook in page.webhooks.items():
                    if webhook is None:
                        self._release(key)
                    elif not (key in self._being_swept or key in self._ended.get(webhook.task, ())):
                        self._hold(key, webhook)
                self._position, has_more = {"after": page.after, "epoch": page.epoch}, page.more

    async def _keep_in_sync(self) -> None:
        while True:
            # The guard tells of a broker that is away.
            with contextlib.suppress(Error):
                await self._sync()
            await asyncio.sleep(_SYNC_SECONDS)

    async def _keep_saved(self) -> None:
        """One that is still held must not age out of the broker's store."""
        while True:
            await asyncio.sleep(_SAVE_AGAIN_SECONDS)
            now = int(earliest_time(self._agent))
            with contextlib.suppress(Error):
                for key, webhook in list(self._held.items()):
                    if now - webhook.time > wire.OWNERSHIP_SECONDS / 2 and key in self._held:
                        await self._save(key, replace(webhook, time=now))

    def _hold(self, key: str, webhook: Webhook) -> None:
        is_new, self._held[key] = key not in self._held, webhook
        if not is_new:
            return
        self._by_task[webhook.task].add(key)
        needs = _Needs(webhook.holder, webhook.skills, webhook.features)
        # After a restart most grants have expired, and their webhooks all look for one heir.
        is_over = webhook.expires_at < earliest_time(self._agent)
        grant_id = "" if is_over and not self._is_final(webhook.grant_id) else webhook.grant_id
        if not self._join(grant_id, needs, {key: None}):
            task = asyncio.create_task(self._watch(grant_id, needs))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _join(self, name: str, needs: _Needs, keys: _Keys) -> bool:
        """Add them to that grant's or lease's. Returns whether it is being watched already."""
        is_watched = (name, needs) in self._watched
        watched = self._watched.setdefault((name, needs), {})
        watched |= keys
        while len(watched) > MOST_WEBHOOKS:
            del watched[oldest := next(iter(watched))]
            self._end([oldest])
        return is_watched

    async def _watch(self, name: str, needs: _Needs) -> None:
        grant_ids: Collection[str] = [name]
        is_revoked = self._gate.revocation_of(name) is not None
        while permit := await self._permit(needs, grant_ids, RENEWAL_SECONDS * is_revoked):
            # One permit is enough for all that a lease's grants have set.
            if (lease := f"lease {await permit.lease()}") != name:
                if self._join(lease, needs, self._watched.pop((name, needs))):
                    return
                name = lease
            is_revoked = (await permit.lapse()).code == "revoked"
            grant_ids = permit.grant_ids
            if not any(key in self._held for key in self._watched[name, needs]):
                break
            # A guard that cannot reach the broker lets every permit lapse at once.
            await asyncio.sleep(0 if any(map(self._is_final, grant_ids)) else _RETRY_SECONDS)
        self._end(self._watched.pop((name, needs)))

    async def _permit(
        self, needs: _Needs, own: Collection[str], seconds: float
    ) -> GrantPermit | None:
        """Of one of the `own` grants if that is live, or else of an heir that comes in time."""
        deadline = time.monotonic() + seconds
        while not any(map(self._is_final, own)):
            found = await keep_trying(lambda: self._live_permit(needs, own), Error)
            if any(map(self._is_final, own)):
                break
            if found or time.monotonic() >= deadline:
                return found
            await asyncio.sleep(_RETRY_SECONDS)
        return None

    async def _live_permit(self, needs: _Needs, own: Collection[str]) -> GrantPermit | None:
        """The broker says which grants are live, so no wrong clock here deletes a webhook."""
        page = await ask_broker(
            self._agent, wire.Follow, wire.EventPage, only="live", holder=needs.holder
        )
        live = [event for event in page.events if event.epoch >= page.epoch]
        live.sort(key=lambda event: (event.grant_id in own, event.expires_at), reverse=True)
        for event in live[:_MOST_HEIRS_TRIED]:
            try:
                agreed = await load_agreement(self._agent, event.grant_id or "")
            except Denied:
                continue  # It has just expired.
            if needs.are_met_by(agreed):
                permit = self._gate.permit_for(event, agreed)
                for feature in needs.features:
                    permit.rely_on("feature", feature)
                return permit
        return None

    def _is_final(self, grant_id: str) -> bool:
        entry = self._gate.revocation_of(grant_id)
        return entry is not None and entry.cause in _FINAL_CAUSES

    def _end(self, keys: Iterable[str]) -> None:
        for key in keys:
            if webhook := self._release(key):
                self._sweep_soon(webhook.task, {key})

    def _sweep_soon(self, task: str, keys: set[str]) -> None:
        if task not in self._ended:
            self._to_sweep.put_nowait(task)
        self._ended[task] |= keys

    def _release(self, key: str) -> Webhook | None:
        if webhook := self._held.pop(key, None):
            self._by_task[webhook.task].discard(key)
            if not self._by_task[webhook.task]:
                del self._by_task[webhook.task]
        return webhook

    async def _sweep_each(self) -> None:
        while True:
            task = await self._to_sweep.get()
            self._being_swept = keys = self._ended.pop(task)
            try:
                await self._sweep(task)
                for key in keys - self._held.keys():
                    await self._save(key, None)
            except Error:
                self._sweep_soon(task, keys)
                await asyncio.sleep(_RETRY_SECONDS)
            self._being_swept = set()

    async def _sweep(self, task: str) -> None:
        """Delete each of the task's webhooks at the agent that no grant holds."""
        deleted: set[str] = set()
        try:
            # The list may come in pages, so it is asked for until it has nothing new to delete.
            while listed := _configs(await self._upstream.ask_about(task, "list_webhooks")):
                # Another replica saves a webhook before it sets it, so this knows all of those.
                await self._sync()
                if not (names := self._unheld(task, listed) - deleted):
                    return
                for name in names:
                    await self._upstream.ask_about(task, "delete_webhook", name or task)
                deleted |= names
        except Denied as refusal:
            _log.error("the webhooks of task %r outlast their grant: %s", task[:200], refusal)

    def _unheld(self, task: str, configs: list[Message]) -> set[str]:
        """The ids of the listed webhooks that no grant holds."""
        listed = {_identity(each): str(each.get("id") or "") for each in configs}
        held = {(self._held[key].name, self._held[key].url) for key in self._by_task.get(task, ())}
        # Where the agent chose a webhook's id, only its URL tells which one it is.
        urls = {url for _, url in held - listed.keys()}
        return {name for each, name in listed.items() if each not in held and each[1] not in urls}


def _identity(config: Message) -> tuple[str | None, str]:
    """Its name and its URL as digests, since a caller chooses their length, and may hide a secret
    in them."""
    return key_of(str(config["id"])) if config.get("id") else None, key_of(config.get("url"))


def _configs(result: object) -> list[Message]:
    """From the list of either version."""
    listed = result.get("configs") if isinstance(result, dict) else result
    entries = (e for e in (listed if isinstance(listed, list) else ()) if isinstance(e, dict))
    configs = (entry.get("pushNotificationConfig", entry) for entry in entries)
    return [each for each in configs if isinstance(each, dict)]
