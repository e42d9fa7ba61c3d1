"""Delete a task's webhooks at the agent when the grant that set them ends.

The agent calls a webhook itself, so nothing else would stop it. A revocation ends them at once.
At expiry they pass to another live grant of the holder that covers them, such as a lease's next.
"""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Final, Self

from capneg._client.agent import Agent
from capneg._client.retry import DEFAULT_TIMEOUT, with_retries
from capneg._gateway import jsonrpc
from capneg._gateway.a2a import dialects
from capneg._gateway.a2a.dialects import CURRENT, PUSH
from capneg._gateway.a2a.upstream import Upstream
from capneg._gateway.gate import GrantPermit
from capneg._gateway.jsonrpc import Message
from capneg._tasks import end
from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Denied, Error, Unavailable
from capneg_schemas.events import Event
from capneg_schemas.messages import Load
from capneg_schemas.replies import Loaded

MOST_TASKS: Final = 10_000
"""Of one grant. Past that, the oldest task loses its webhooks."""

_LOOK_SECONDS: Final = 0.1
_RETRY_SECONDS: Final = 1.0

_log = logging.getLogger("capneg")


@dataclass
class _Held:
    """The tasks whose webhooks depend on one grant, the oldest first."""

    holder: str
    agreed: Agreement
    expires_at: int
    tasks: dict[str, None] = field(default_factory=dict)


class Webhooks:
    def __init__(self, agent: Agent, upstream: Upstream) -> None:
        self._agent = agent
        self._upstream = upstream
        self._grants: OrderedDict[str, Event] = OrderedDict()
        """The last word on each of the provider's grants, until it expires."""
        self._held: dict[str, _Held] = {}
        self._to_delete: asyncio.Queue[str] = asyncio.Queue()

    async def __aenter__(self) -> Self:
        work = self._follow_grants(), self._watch(), self._delete_each()
        self._tasks = list(map(asyncio.create_task, work))
        return self

    async def __aexit__(self, *_: object) -> None:
        await end(*self._tasks)

    def add(self, permit: GrantPermit, tasks: Iterable[str]) -> None:
        self._hold(permit.grant_id, _Held(permit.holder, permit.agreed, permit.expires_at), tasks)

    def _hold(self, grant_id: str, new: _Held, tasks: Iterable[str]) -> None:
        held = self._held.setdefault(grant_id, new).tasks
        held.update(dict.fromkeys(tasks))
        while len(held) > MOST_TASKS:
            del held[oldest := next(iter(held))]
            self._to_delete.put_nowait(oldest)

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
        while self._grants and not _is_unexpired(next(iter(self._grants.values()))):
            self._grants.popitem(last=False)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            for grant_id, held in list(self._held.items()):
                is_revoked = (last := self._grants.get(grant_id)) and last.type == "revoked"
                if is_revoked or time.time() >= held.expires_at:
                    del self._held[grant_id]
                    if is_revoked or not await self._pass_on(held):
                        for task in held.tasks:
                            self._to_delete.put_nowait(task)

    async def _pass_on(self, held: _Held) -> bool:
        live = [
            (event.expires_at or 0, grant_id)
            for grant_id, event in self._grants.items()
            if event.requester == held.holder and event.type != "revoked" and _is_unexpired(event)
        ]
        for expires_at, grant_id in sorted(live, reverse=True):
            try:
                load = partial(self._agent._channel.ask, Load, Loaded, grant_id=grant_id)
                agreed = (await with_retries(load, DEFAULT_TIMEOUT)).agreed
            except Error:
                return False
            if _covers(agreed, held.agreed):
                self._hold(grant_id, _Held(held.holder, held.agreed, expires_at), held.tasks)
                return True
        return False

    async def _delete_each(self) -> None:
        while True:
            task = await self._to_delete.get()
            try:
                await self._delete(task)
            except Denied as refusal:
                _log.error("the webhooks of task %r outlast their grant: %s", task[:200], refusal)
            except (Error, TimeoutError):
                self._to_delete.put_nowait(task)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _delete(self, task: str) -> None:
        """A task has one holder, so all its webhooks are that holder's."""
        offer = await self._upstream.current()
        version, route = next(iter(offer.routes.items()))

        async def ask(method: str, params: Message) -> object:
            async with asyncio.timeout(DEFAULT_TIMEOUT):
                reply = await self._upstream.ask(offer.public, version, route, method, params)
            match reply.get("error"):
                case None | {"code": dialects.TASK_NOT_FOUND}:
                    return reply.get("result")
                case {"code": jsonrpc.INTERNAL_ERROR}:
                    raise Unavailable(f"{method} has failed", code="upstream")
            raise Denied(f"the agent refuses {method}", code="upstream")

        deleted: set[str] = set()
        # The list may come in pages, so it is asked for until it has nothing new.
        while names := _ids(await ask(*_listing(version, task))) - deleted:
            for name in names:
                await ask(*_deletion(version, task, name or task))
            deleted |= names


def _is_unexpired(event: Event) -> bool:
    return time.time() < (event.expires_at or 0)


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


def _ids(result: object) -> set[str]:
    """From the list of either version. A webhook with no id goes by its task's."""
    listed = result.get("configs") if isinstance(result, dict) else result
    entries = (e for e in (listed if isinstance(listed, list) else ()) if isinstance(e, dict))
    configs = (entry.get("pushNotificationConfig", entry) for entry in entries)
    return {str(each.get("id") or "") for each in configs if isinstance(each, dict)}
