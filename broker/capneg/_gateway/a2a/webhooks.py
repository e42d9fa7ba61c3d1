"""Delete a webhook at the agent when the grant that set it ends.

The agent calls a webhook itself, so nothing else would stop it. A revocation that somebody ordered
ends it at once. When its grant expires, or a change of policy or offer revokes that, the webhook
passes to another live grant of the holder that covers it, such as a lease's next.
"""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final, NamedTuple, Self

from capneg._client import DEFAULT_TIMEOUT, Agent, earliest_time, load_agreement
from capneg._gateway.a2a import protocol
from capneg._gateway.a2a.protocol import CURRENT, PUSH
from capneg._gateway.a2a.upstream import A2aUpstream
from capneg._gateway.gate import GrantPermit
from capneg._tasks import end
from capneg._upstream import INTERNAL_ERROR, Message
from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Denied, Error, Unavailable
from capneg_schemas.wire import Event

MOST_WEBHOOKS: Final = 10_000
"""Of one grant. Past that, the oldest is deleted."""
RENEWAL_SECONDS: Final = 5.0
"""How long the webhooks of a grant that a change revoked wait for the holder's next grant."""

_CHANGES: Final = ("policy", "offer")
_POLL_SECONDS: Final = 0.1
_RETRY_SECONDS: Final = 1.0

_log = logging.getLogger("capneg")


class _Webhook(NamedTuple):
    """`name` and `url` are digests, since a caller chooses their length. It may give no name."""

    task: str
    name: bytes | None
    url: bytes

    @classmethod
    def of(cls, task: str, config: Message) -> Self:
        name = _digest(config["id"]) if config.get("id") else None
        return cls(task, name, _digest(config.get("url")))


@dataclass
class _Held:
    """The webhooks that depend on one grant, the oldest first."""

    holder: str
    expires_at: int
    webhooks: dict[_Webhook, Agreement] = field(default_factory=dict)
    """With the terms under which each was set."""
    waits_until: float | None = None
    tried: set[str] = field(default_factory=set)
    """The holder's other grants that its webhooks have been offered to."""


class Webhooks:
    def __init__(self, agent: Agent, upstream: A2aUpstream) -> None:
        self._agent = agent
        self._upstream = upstream
        self._grants: OrderedDict[str, Event] = OrderedDict()
        """The last word on each of the provider's grants, until it expires."""
        self._held: dict[str, _Held] = {}
        self._by_task: defaultdict[str, Counter[_Webhook]] = defaultdict(Counter)
        """How many grants hold each webhook."""
        self._to_sweep: asyncio.Queue[str] = asyncio.Queue()

    async def __aenter__(self) -> Self:
        work = self._follow_grants(), self._watch(), self._sweep_each()
        self._tasks = list(map(asyncio.create_task, work))
        return self

    async def __aexit__(self, *_: object) -> None:
        await end(*self._tasks)

    def add(self, permit: GrantPermit, tasks: Iterable[str], config: Message) -> None:
        """`config` is the webhook as the caller stated it."""
        held = self._held.setdefault(permit.grant_id, _Held(permit.holder, permit.expires_at))
        for task in tasks:
            self._hold(held, _Webhook.of(task, config), permit.agreed)

    def _hold(self, held: _Held, webhook: _Webhook, terms: Agreement) -> None:
        if webhook not in held.webhooks:
            held.webhooks[webhook] = terms
            self._by_task[webhook.task][webhook] += 1
        if len(held.webhooks) > MOST_WEBHOOKS:
            self._release(held, next(iter(held.webhooks)))

    def _release(self, held: _Held, webhook: _Webhook) -> None:
        del held.webhooks[webhook]
        of_task = self._by_task[webhook.task]
        of_task[webhook] -= 1
        if not of_task[webhook]:
            del of_task[webhook]
            self._to_sweep.put_nowait(webhook.task)
        if not of_task:
            del self._by_task[webhook.task]

    async def _follow_grants(self) -> None:
        cursor = None
        while True:
            # A refusal by the broker must not end the watch for good.
            with contextlib.suppress(Error):
                async with contextlib.aclosing(self._agent.events(after=cursor)) as events:
                    async for event in events:
                        cursor = event.cursor
                        if event.provider == self._agent.name and event.grant_id:
                            self._note(event.grant_id, event)
            await asyncio.sleep(_RETRY_SECONDS)

    def _note(self, grant_id: str, event: Event) -> None:
        if event.type == "revoked":
            self._grants[grant_id] = event
        elif event.type in ("agreed", "renewed"):
            # A revocation can arrive ahead of its grant.
            self._grants.setdefault(grant_id, event)
        while self._grants and not self._is_unexpired(next(iter(self._grants.values()))):
            self._grants.popitem(last=False)

    def _is_unexpired(self, event: Event) -> bool:
        """A clock that is ahead for a moment must not delete a webhook for good."""
        return earliest_time(self._agent) < (event.expires_at or 0)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for grant_id, held in list(self._held.items()):
                last = self._grants.get(grant_id)
                is_revoked = last is not None and last.type == "revoked"
                if last and is_revoked and last.cause not in _CHANGES:
                    self._end(grant_id)
                elif is_revoked or earliest_time(self._agent) >= held.expires_at:
                    now = time.monotonic()
                    held.waits_until = held.waits_until or now + RENEWAL_SECONDS * is_revoked
                    await self._pass_on(grant_id, held)
                    if now >= held.waits_until or not held.webhooks:
                        self._end(grant_id)

    def _end(self, grant_id: str) -> None:
        held = self._held.pop(grant_id)
        for webhook in list(held.webhooks):
            self._release(held, webhook)

    async def _pass_on(self, ended_id: str, held: _Held) -> None:
        """Move each webhook to the holder's longest-lived grant that covers it, if any does."""
        live = [
            (event.expires_at or 0, grant_id)
            for grant_id, event in self._grants.items()
            if event.requester == held.holder
            and event.type != "revoked"
            and self._is_unexpired(event)
        ]
        for expires_at, grant_id in sorted(live, reverse=True):
            if grant_id == ended_id or grant_id in held.tried or not held.webhooks:
                continue
            try:
                agreed = await load_agreement(self._agent, grant_id)
            except Error:
                return
            held.tried.add(grant_id)
            for webhook, terms in list(held.webhooks.items()):
                if _covers(agreed, terms):
                    heir = self._held.setdefault(grant_id, _Held(held.holder, expires_at))
                    self._hold(heir, webhook, terms)
                    self._release(held, webhook)

    async def _sweep_each(self) -> None:
        while True:
            task = await self._to_sweep.get()
            try:
                await self._sweep(task)
            except Denied as refusal:
                _log.error("the webhooks of task %r outlast their grant: %s", task[:200], refusal)
            except (Error, TimeoutError):
                self._to_sweep.put_nowait(task)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _sweep(self, task: str) -> None:
        """Delete each of the task's webhooks at the agent that no grant holds."""
        offer = await self._upstream.current()
        version, interface = next(iter(offer.interfaces.items()))

        async def ask(method: str, params: Message) -> object:
            async with asyncio.timeout(DEFAULT_TIMEOUT):
                reply = await self._upstream.ask(offer.public, version, interface, method, params)
            match reply.get("error"):
                case None | {"code": protocol.TASK_NOT_FOUND}:
                    return reply.get("result")
                case {"code": code} if code == INTERNAL_ERROR:
                    raise Unavailable(f"{method} has failed", code="upstream")
            raise Denied(f"the agent refuses {method}", code="upstream")

        deleted: set[str] = set()
        # The list may come in pages, so it is asked for until it has nothing new to delete.
        while names := self._unheld(task, await ask(*_listing(version, task))) - deleted:
            for name in names:
                await ask(*_deletion(version, task, name or task))
            deleted |= names

    def _unheld(self, task: str, listing: object) -> set[str]:
        """The ids of the listed webhooks that no grant holds."""
        listed = {_Webhook.of(task, each): str(each.get("id") or "") for each in _configs(listing)}
        held = self._by_task.get(task, Counter())
        # Where the agent chose a webhook's id, only its URL tells which one it is.
        urls = {webhook.url for webhook in held if webhook not in listed}
        return {name for each, name in listed.items() if each not in held and each.url not in urls}


def _digest(value: object) -> bytes:
    return hashlib.sha256(str(value).encode(errors="surrogatepass")).digest()[:16]


def _covers(later: Agreement, first: Agreement) -> bool:
    needed = {each for each in first.features if each == PUSH or each.startswith("output:")}
    return needed <= set(later.features) and set(first.skills) <= set(later.skills)


def _listing(version: str, task: str) -> tuple[str, Message]:
    if version == CURRENT:
        return "ListTaskPushNotificationConfigs", {"taskId": task}
    return "tasks/pushNotificationConfig/list", {"id": task}


def _deletion(version: str, task: str, name: str) -> tuple[str, Message]:
    if version == CURRENT:
        return "DeleteTaskPushNotificationConfig", {"taskId": task, "id": name}
    return "tasks/pushNotificationConfig/delete", {"id": task, "pushNotificationConfigId": name}


def _configs(result: object) -> list[Message]:
    """From the list of either version."""
    listed = result.get("configs") if isinstance(result, dict) else result
    entries = (e for e in (listed if isinstance(listed, list) else ()) if isinstance(e, dict))
    configs = (entry.get("pushNotificationConfig", entry) for entry in entries)
    return [each for each in configs if isinstance(each, dict)]
