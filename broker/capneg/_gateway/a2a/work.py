"""End the work that goes on at the agent with no call open: running tasks, and webhooks.

Each is saved with the broker, and every replica watches them all, so it does not matter which one
began it or is still running. The work of one lease shares its `Terms`, which name the lease's
latest grants, and is watched under one permit. So a renewal costs nothing for each task.

A revocation that somebody ordered ends the work at once. If the permit lapses otherwise, the work
passes to an heir: another live grant of the holder that covers it. With none, a webhook is deleted.
A task is cancelled only if its grant was taken away, as its holder may otherwise come back for it.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Final, Self

from cachetools import TTLCache
from msgspec.structs import replace

from capneg._client import Agent, ask_broker, earliest_time, load_agreement
from capneg._gateway.a2a import media
from capneg._gateway.a2a.owners import key_of
from capneg._gateway.a2a.protocol import PUSH
from capneg._gateway.a2a.results import Event
from capneg._gateway.a2a.shared_work import Entry, SharedWork
from capneg._gateway.a2a.upstream import A2aUpstream
from capneg._gateway.a2a.webhooks import delete_unheld, identity_of
from capneg._gateway.advertiser import keep_trying
from capneg._gateway.gate import Gate, GrantPermit
from capneg._gateway.lease_group import WITH_ITS_GROUP
from capneg._tasks import end
from capneg._upstream import Message
from capneg_schemas import wire
from capneg_schemas.decision import holds
from capneg_schemas.errors import Denied, Error, Unavailable
from capneg_schemas.records import ORDERED, Cause
from capneg_schemas.wire import Terms, Webhook, Work

MOST_OF_ONE_LEASE: Final = 10_000
"""Past that, the oldest webhook is deleted, or the oldest task is no longer watched."""
RENEWAL_SECONDS: Final = 5.0
"""How long the work of a grant that a change revoked waits for the holder's next grant."""

_FINAL: Final = frozenset[Cause]({*ORDERED, "ancestor"})
_CANCELLING: Final = _FINAL - {"requester"}
_WATCH_SECONDS: Final = 0.1
_RETRY_SECONDS: Final = 0.5
_EVENT_SECONDS: Final = 1.0
_NEWS_SECONDS: Final = 15.0
"""How late another replica's word on a task can come."""
_TIDY_SECONDS: Final = 600.0
_MOST_GRANTS_NAMED: Final = 8
_MOST_HEIRS_TRIED: Final = 64
_MOST_CANCELS_TRIED: Final = 5

_log = logging.getLogger("capneg")


@dataclass
class _Group:
    """The work under one entry of terms."""

    keys: dict[str, None] = field(default_factory=dict)
    """The oldest first."""
    terms: Terms | None = None
    """None until they are read, as they are saved again at each renewal, and so listed later."""
    permit: GrantPermit | None = None
    """Of the latest call here that added to it."""
    causes: set[Cause] = field(default_factory=set)
    """Of revocations that its terms do not lead to."""
    is_watched: bool = False


class WorkWatcher:
    def __init__(self, agent: Agent, gate: Gate, upstream: A2aUpstream) -> None:
        self._agent = agent
        self._gate = gate
        self._upstream = upstream
        self._shared = SharedWork(agent, self._learn)
        self._held: dict[str, Work] = {}
        self._by_task: defaultdict[str, set[str]] = defaultdict(set)
        self._groups: defaultdict[str, _Group] = defaultdict(_Group)
        self._to_end: dict[str, dict[str, Work]] = {}
        """By task and key, what is still to be ended at the agent."""
        self._ending: dict[str, dict[str, None]] = {}
        """Those tasks by holder, so that one's failures hold up no other."""
        self._just_sent: TTLCache[str, bool] = TTLCache(MOST_OF_ONE_LEASE, _NEWS_SECONDS)
        self._failed_cancels: Counter[str] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        await self._shared.__aenter__()
        self._start(self._keep_tidy())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._shared.__aexit__()
        await end(*self._tasks)

    async def add_webhook(self, permit: GrantPermit, task: str, config: Message) -> None:
        """`config` is the webhook as the caller stated it. It is watched here even if this raises
        because the broker is away."""
        outputs = (f"output:{each}" for each in media.outputs_in(permit.agreed.features))
        name = await self._group_for(permit, permit.agreed.skills, (PUSH, *outputs))
        work = Work(permit.holder_address, task, name, self._now(), webhook := identity_of(config))
        self._hold(key := key_of(task, name, webhook.name, webhook.url), work)
        await self._shared.flush(permit.holder_address, name)
        await self._shared.save(permit.holder_address, key, work)

    async def add_task(self, permit: GrantPermit, task: str) -> None:
        if permit.observe:
            return
        # How its replies travel is no matter to the task.
        used = (
            name for _, name in permit.reliance.items if name.startswith(("input:", "extension:"))
        )
        name = await self._group_for(permit, permit.agreed.skills, tuple(sorted(used)))
        self._just_sent[key := key_of(task, name)] = True
        if key not in self._groups[name].keys:
            work = Work(permit.holder_address, task, name, self._now())
            self._shared.save_soon(permit.holder_address, key, work, is_new=key not in self._held)
            self._hold(key, work)

    async def note(self, permit: GrantPermit, event: Event) -> None:
        """`event` is from any reply. A running task that was left passes to the grant that asks."""
        if not (event.task and event.status):
            return
        keys = [key for key in self._by_task.get(event.task, ()) if not self._held[key].webhook]
        if not event.is_under_way:
            self._end(keys)
        elif not keys:
            await self.add_task(permit, event.task)

    async def _group_for(
        self, permit: GrantPermit, skills: tuple[str, ...], features: tuple[str, ...]
    ) -> str:
        group = self._groups[name := key_of(await permit.lease(), skills, features)]
        terms = group.terms
        if not (terms and group.is_watched):
            terms = Terms(permit.holder_address, self._standing(permit), skills, features, 0)
            group.causes.clear()
            self._set_terms(name, terms)
        elif self._now() - terms.time > _TIDY_SECONDS / 2:
            # Another replica may have forgotten them, if it has seen no work under them.
            self._set_terms(name, terms)
        group.permit = _relying(permit.anew(), terms)
        return name

    def _set_terms(self, name: str, terms: Terms) -> None:
        self._groups[name].terms = terms = replace(terms, time=self._now())
        self._shared.save_soon(terms.holder, name, terms)

    def _standing(self, permit: GrantPermit) -> tuple[str, ...]:
        """Its latest grants, without those whose revocation it has outlived."""
        unrevoked = [each for each in permit.grant_ids if not self._gate.revocation_of(each)]
        return tuple(unrevoked or permit.grant_ids)[-_MOST_GRANTS_NAMED:]

    def _learn(self, key: str, entry: Entry) -> None:
        if isinstance(entry, Terms):
            self._groups[key].terms = entry
            self._watch_if_due(key)
        elif entry:
            if key not in self._to_end.get(entry.task, ()):
                self._hold(key, entry)
        # The replica that has ended revoked work may have another agent behind it.
        elif key in self._held and not self._causes(self._groups[self._held[key].terms]):
            if key in self._just_sent:
                # The other replica may have seen it pause before this one continued it.
                self._shared.save_soon(self._held[key].holder, key, self._held[key])
            else:
                self._release(key)

    def _hold(self, key: str, work: Work) -> None:
        if key in self._held and self._held[key].terms != work.terms:
            self._release(key)
        self._held[key] = work
        self._by_task[work.task].add(key)
        keys = self._groups[work.terms].keys
        keys[key] = None
        if len(keys) > MOST_OF_ONE_LEASE:
            self._end([next(iter(keys))])
        self._watch_if_due(work.terms)

    def _release(self, key: str) -> Work:
        work = self._held.pop(key)
        del self._groups[work.terms].keys[key]
        self._by_task[work.task].remove(key)
        if not self._by_task[work.task]:
            del self._by_task[work.task]
        return work

    def _watch_if_due(self, name: str) -> None:
        group = self._groups[name]
        if group.keys and group.terms and not group.is_watched:
            group.is_watched = True
            self._start(self._watch(name, group))

    async def _watch(self, name: str, group: _Group) -> None:
        while group.keys and (permit := await self._next_permit(name, group)):
            await self._follow(name, group, permit)
            if group.keys and not self._causes(group) & _FINAL:
                # A guard that cannot reach the broker lets every permit lapse at once.
                await asyncio.sleep(_RETRY_SECONDS)
        if group.terms and not group.keys:
            self._shared.drop(group.terms.holder, name)
        causes = self._causes(group)
        cancels = bool(causes & _CANCELLING) or ("policy" in causes and "requester" not in causes)
        self._end(list(group.keys), cancels=cancels)
        group.is_watched, group.permit = False, None

    async def _follow(self, name: str, group: _Group, permit: GrantPermit) -> None:
        """Until the permit lapses, or there is no work left."""
        while group.keys and group.terms and not self._causes(group) & _FINAL:
            try:
                if permit.stands():
                    group.causes.clear()
                    named, latest = group.terms.grant_ids, self._standing(permit)
                    if latest[-1] not in named or self._causes_of(named):
                        self._set_terms(name, replace(group.terms, grant_ids=latest))
            except Denied:
                break
            await asyncio.sleep(_WATCH_SECONDS)
        group.causes |= self._causes_of(permit.grant_ids) & _FINAL
        has_tasks = any(not self._held[key].webhook for key in group.keys)
        if has_tasks and self._causes(group) & _FINAL == {"requester"}:
            # The holder may be answering an order for a renewal whose event is yet to come.
            await asyncio.sleep(_EVENT_SECONDS)
            group.causes |= self._causes_of(permit.presented.overlapping) & _FINAL

    async def _next_permit(self, name: str, group: _Group) -> GrantPermit | None:
        """Of the same lease. None if that is over, after passing the work to an heir in time."""
        deadline = time.monotonic() + RENEWAL_SECONDS
        while group.terms and not self._causes(group) & _FINAL:
            if group.permit:
                permit, group.permit = group.permit, None
                return permit
            terms = group.terms
            found, goes_on = await keep_trying(partial(self._live_permit, terms), Error)
            if not ((found and goes_on) or self._causes(group)):
                group.causes |= await keep_trying(partial(self._past_causes, terms), Error)
            causes = self._causes(group)
            if causes & _FINAL or group.permit or group.terms.grant_ids != terms.grant_ids:
                continue
            if found and goes_on:
                return found
            if found:
                if (heir := await self._group_for(found, terms.skills, terms.features)) == name:
                    continue
                for key in list(group.keys):
                    self._hold(key, work := replace(self._held[key], terms=heir))
                    self._shared.save_soon(work.holder, key, work)
            # An offer may be narrower only for a moment of a deploy, but a policy is meant.
            is_settled = found or not causes or (goes_on and "policy" in causes)
            if is_settled or time.monotonic() >= deadline:
                break
            await asyncio.sleep(_RETRY_SECONDS)
        return None

    async def _live_permit(self, terms: Terms) -> tuple[GrantPermit | None, bool]:
        """One that covers the work, and whether the lease goes on: under that one, or with none,
        under a narrower renewal.

        The broker says which grants are live, so no wrong clock here ends any work.
        """
        page = await ask_broker(
            self._agent, wire.Follow, wire.EventPage, only="live", holder=terms.holder
        )
        live = sorted((e for e in page.events if e.epoch >= page.epoch), key=lambda e: e.time)
        own = set(terms.grant_ids)
        for event in live:
            if event.grant_id and event.renews in own and not event.parent:
                own.add(event.grant_id)
        live.sort(key=lambda e: (e.grant_id in own, e.expires_at), reverse=True)
        for event in live[:_MOST_HEIRS_TRIED]:
            try:
                agreed = await load_agreement(self._agent, event.grant_id or "")
            except Denied:
                continue  # It has just expired.
            if all(holds(agreed, *item) for item in _needs(terms)):
                return _relying(self._gate.permit_for(event, agreed), terms), event.grant_id in own
        return None, bool(own - {*terms.grant_ids})

    async def _past_causes(self, terms: Terms) -> set[Cause]:
        """The guard may not have heard yet, and is not told if the grant has expired since."""
        causes, after, has_more = set[Cause](), None, True
        ask = partial(ask_broker, self._agent, wire.Follow, wire.EventPage, only="changes")
        while has_more:
            page = await ask(after=after, since=1000 * (terms.time - wire.CLOCK_SKEW_SECONDS))
            causes |= {
                _cause(e.cause, e.reason)
                for e in page.events
                if e.cause and e.grant_id in terms.grant_ids
            }
            after, has_more = page.cursor, page.more
        return causes

    def _causes(self, group: _Group) -> set[Cause]:
        return group.causes | self._causes_of(group.terms.grant_ids if group.terms else ())

    def _causes_of(self, grant_ids: Iterable[str]) -> set[Cause]:
        entries = map(self._gate.revocation_of, grant_ids)
        return {_cause(entry.cause, entry.reason) for entry in entries if entry and entry.cause}

    def _end(self, keys: Collection[str], *, cancels: bool = False) -> None:
        """Delete the webhooks among them. The tasks are cancelled, or only no longer watched."""
        for key in keys:
            work = self._release(key)
            if work.webhook or cancels:
                if work.holder not in self._ending:
                    self._ending[work.holder] = {}
                    self._start(self._end_each(work.holder))
                if work.task not in self._to_end:
                    self._ending[work.holder][work.task] = None
                self._to_end.setdefault(work.task, {})[key] = work
            else:
                self._shared.save_soon(work.holder, key, None)

    async def _end_each(self, holder: str) -> None:
        tasks = self._ending[holder]
        while tasks:
            for task in list(tasks):
                # Webhooks go first, or they would be told of the cancellation.
                await self._try_to_end(task, self._delete_webhooks, is_webhook=True)
                await self._try_to_end(task, self._cancel, is_webhook=False)
                if not self._to_end[task]:
                    del self._to_end[task], tasks[task]
            if tasks:
                await asyncio.sleep(_RETRY_SECONDS)
        del self._ending[holder]

    async def _try_to_end(
        self, task: str, step: Callable[[str], Awaitable[None]], *, is_webhook: bool
    ) -> None:
        left = self._to_end[task]
        if not (due := {k: work for k, work in left.items() if bool(work.webhook) == is_webhook}):
            return
        with contextlib.suppress(Error):
            await step(task)
            for key, work in due.items():
                if left[key] is work:
                    del left[key]
                    if key not in self._held:
                        self._shared.save_soon(work.holder, key, None)

    async def _delete_webhooks(self, task: str) -> None:
        async def held() -> set[Webhook]:
            # Another replica saves a webhook before it sets it, so this knows all of those.
            await self._shared.sync()
            return {
                hook for key in self._by_task.get(task, ()) if (hook := self._held[key].webhook)
            }

        try:
            await delete_unheld(self._upstream, task, held)
        except Denied as refusal:
            _log.error("the webhooks of task %r outlast their grant: %s", task[:200], refusal)

    async def _cancel(self, task: str) -> None:
        """An agent that is away is waited for. One that cannot cancel may fail at every try."""
        await self._upstream.current()
        try:
            await self._upstream.ask_about(task, "cancel")
        except Error as error:
            self._failed_cancels[task] += 1
            if isinstance(error, Unavailable) and self._failed_cancels[task] < _MOST_CANCELS_TRIED:
                raise
            _log.warning("task %r may outlast its revoked grant: %s", task[:200], error)
        del self._failed_cancels[task]

    async def _keep_tidy(self) -> None:
        """Work must not age out of the broker's store, nor unused terms pile up here."""
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            now = self._now()
            for key, work in self._held.items():
                if now - work.time > wire.OWNERSHIP_SECONDS / 2:
                    self._held[key] = replace(work, time=now)
                    self._shared.save_soon(work.holder, key, self._held[key])
            for name, group in list(self._groups.items()):
                age = now - (group.terms.time if group.terms else 0)
                if not (group.keys or group.is_watched) and age > _TIDY_SECONDS:
                    del self._groups[name]
                elif group.terms and age > wire.OWNERSHIP_SECONDS / 2:
                    self._set_terms(name, group.terms)

    def _start(self, work: Coroutine[object, object, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _now(self) -> int:
        return int(earliest_time(self._agent))


def _cause(stated: Cause, reason: str | None) -> Cause:
    """A holder may cancel its own tasks, so its word is enough here."""
    return "ancestor" if (stated, reason) == ("requester", WITH_ITS_GROUP) else stated


def _needs(terms: Terms) -> list[tuple[str, str]]:
    return [*(("skill", s) for s in terms.skills), *(("feature", f) for f in terms.features)]


def _relying(permit: GrantPermit, terms: Terms) -> GrantPermit:
    for item in _needs(terms):
        permit.rely_on(*item)
    return permit
