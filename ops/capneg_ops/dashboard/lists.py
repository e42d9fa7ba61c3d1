"""The page's lists of live grants, agents and waiting calls, with search and paging."""

import asyncio
import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeVar

from cachetools import LRUCache

from capneg_ops.admin.control import Control, list_agents, shown_state
from capneg_ops.dashboard.negotiations import before_newest, kind_of, shortened, terms_of
from capneg_ops.dashboard.search import Search
from capneg_schemas.confirmations import show_call, show_holders, visible
from capneg_schemas.instances import Instance
from capneg_schemas.records import Confirmation, DecisionRecord
from capneg_workers import (
    AGENTS,
    ANY,
    CONFIG,
    INSTANCES,
    ROSTERS,
    Confirmations,
    Ledger,
    StreamReader,
    read_instances,
    redact,
    stream_of,
)

PAGE: Final = 100
MOST_GRANTS: Final = 5000

_MOST_TEXT: Final = 16 << 20
_READING_SECONDS: Final = 3
_RETRY_SECONDS: Final = 60
_SEARCHES_KEPT: Final = 8
_CALLS_IN_A_PAGE: Final = 10
_INSTANCES_IN_A_ROW: Final = 100

T = TypeVar("T")


class _GrantRow(NamedTuple):
    time: int
    sequence: int
    id: str
    holder: str
    instance: str | None
    provider: str
    kind: str | None
    skill: str | None
    terms: str
    expires_at: int
    ancestors: tuple[str, ...]
    text: str
    """The terms in full, to search in. Grants of the same terms share it."""

    def fits(self, search: Search) -> bool:
        head = filter(None, (self.id, self.holder, self.instance, self.provider, self.kind))
        return search.fits((self.holder, self.provider), "\n".join(head), self.text)

    def row(self) -> dict[str, Any]:
        return {
            name: value for name, value in self._asdict().items() if name not in ("time", "text")
        }


class _LiveGrants:
    """Some of the live grants. It reads only what is new since last time.

    Each of `where` has a holder, a provider and a kind. With a `lineage`, which has a root and
    maybe grants under it, it holds those and of the others only the root's descendants.
    """

    def __init__(
        self, ledger: Ledger, *where: tuple[str, str, str], lineage: Sequence[_GrantRow] = ()
    ) -> None:
        self._ledger, self._where, self._lineage = ledger, where, lineage
        self._lock = asyncio.Lock()
        self._start_over()

    async def current(self) -> dict[str, _GrantRow]:
        async with self._lock:
            await self._refresh()
            return dict(self.grants)

    def _start_over(self) -> None:
        self.grants = {grant.id: grant for grant in self._lineage}
        self.is_complete = True
        self._after: list[int] = []
        self._revoked_after = 0
        self._started = time.monotonic()

    async def _refresh(self) -> None:
        if not self.is_complete and time.monotonic() > self._started + _RETRY_SECONDS:
            self._start_over()
        # Taken first: whatever revokes a grant that is read again next time is read again too.
        last_revocation = await self._ledger.revocations.last_sequence()
        last = await self._ledger.ends()
        if last != self._after and not await self._read_grants(self._after):
            self.is_complete = False
            await self._read_grants(before_newest(last, MOST_GRANTS, self._after))
        revoked = await self._read_revocations()
        now = time.time()
        live = [
            grant
            for grant in sorted(self.grants.values())
            if now < grant.expires_at and revoked.isdisjoint((grant.id, *grant.ancestors))
        ]
        self.grants = {grant.id: grant for grant in _newest(live)}
        self.is_complete = self.is_complete and len(self.grants) == len(live)
        self._after, self._revoked_after = last, last_revocation

    async def _read_grants(self, after: list[int]) -> bool:
        """Returns whether it read them all."""
        room = MOST_GRANTS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_READING_SECONDS) as limit:
                for where in self._where:
                    reading = self._ledger.live_grants(*where, after=after)
                    async with contextlib.aclosing(reading) as records:
                        async for sequence, record in records:
                            # Python 3.11 drops a cancellation that comes together with a reply.
                            if not room or limit.expired():
                                return False
                            if self._holds(record):
                                self.grants[record.id], room = _grant(sequence, record), room - 1
                return True
        return False

    def _holds(self, record: DecisionRecord) -> bool:
        return not self._lineage or record.lineage[0].grant_id == self._lineage[0].id

    async def _read_revocations(self) -> set[str]:
        """Those that concern the grants held. A revocation's subject ends in its grant's id."""
        concerned = {each for g in self.grants.values() for each in (g.id, *g.ancestors)}
        revoked: set[str] = set()
        if not concerned:
            return revoked
        try:
            async with asyncio.timeout(_READING_SECONDS):
                for subject, start in await self._ledger.recent_revocations(ANY, ANY):
                    after = max(start, self._revoked_after)
                    reading = self._ledger.revocations.read(subject, after)
                    async with contextlib.aclosing(reading) as entries:
                        async for entry in entries:
                            revoked |= concerned & {entry.subject.rpartition(".")[2]}
        except TimeoutError:
            self.is_complete = False
        return revoked


class GrantList:
    """The live grants as trees, within bounds on their number and on the time to read them."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._all = _LiveGrants(ledger, (ANY, ANY, ANY))
        self._searched: LRUCache[str, _LiveGrants] = LRUCache(_SEARCHES_KEPT)

    async def page(self, search: Search, offset: int) -> dict[str, Any]:
        """The trees in which some grant fits, the newest first, one row to a grant.

        An id or an agent is looked up in the store, so it is found however many grants there are.
        """
        index = await self._index_for(search)
        grants = await index.current()
        forest = _Forest(grants)
        found = [
            node
            for tree in forest.trees()
            if any(grant.fits(search) for grant, _ in tree)
            for node in tree
        ]
        has_whole_trees = index.is_complete and bool(search.id or not search.agents)
        shown, extent = _paged(found, offset, PAGE)
        rows = [
            grant.row()
            | {
                "depth": depth,
                "descendants": len(forest.under(grant)) - 1 if has_whole_trees else None,
            }
            for grant, depth in shown
        ]
        return extent | {"rows": rows, "complete": index.is_complete}

    async def _index_for(self, search: Search) -> _LiveGrants:
        if (key := search.id or next(iter(search.agents), None)) is None:
            return self._all
        if (index := self._searched.get(key)) is None:
            own = (key, ANY, ANY), (ANY, key, ANY)
            index = await self._tree(key) if search.id else _LiveGrants(self._ledger, *own)
            self._searched[key] = index
        return index

    async def _tree(self, grant_id: str) -> _LiveGrants:
        find = self._ledger.history.find
        found = await find(grant_id)
        if found is None or not found[1].is_live(int(time.time())):
            return _LiveGrants(self._ledger)
        above = await asyncio.gather(*(find(each.grant_id) for each in found[1].ancestors))
        lineage = [_grant(*each) for each in (*above, found) if each]
        # A delegated grant keeps its root's provider, and an exchanged one is held by it.
        provider = lineage[0].provider
        under = (ANY, provider, "delegated"), (provider, ANY, "exchanged")
        return _LiveGrants(self._ledger, *under, lineage=lineage)


def _paged(found: list[T], offset: int, size: int) -> tuple[list[T], dict[str, Any]]:
    """An offset past the end, as after the list has shrunk, gives the last page."""
    offset = min(offset, max(0, len(found) - 1) // size * size)
    return found[offset : offset + size], {"offset": offset, "page": size, "found": len(found)}


class _Forest:
    def __init__(self, grants: dict[str, _GrantRow]) -> None:
        self._children: defaultdict[str | None, list[_GrantRow]] = defaultdict(list)
        for grant in sorted(grants.values()):
            held = (each for each in reversed(grant.ancestors) if each in grants)
            self._children[next(held, None)].append(grant)

    def trees(self) -> Iterator[list[tuple[_GrantRow, int]]]:
        return map(self.under, reversed(self._children[None]))

    def under(self, grant: _GrantRow, depth: int = 0) -> list[tuple[_GrantRow, int]]:
        """The grant and its descendants, each with its depth."""
        children = self._children.get(grant.id, ())
        return [(grant, depth), *(n for child in children for n in self.under(child, depth + 1))]


def _newest(grants: list[_GrantRow]) -> Iterator[_GrantRow]:
    texts, room = set[str](), _MOST_TEXT
    for grant in reversed(grants[-MOST_GRANTS:]):
        room -= 0 if grant.text in texts else len(grant.text)
        if room < 0:
            return
        texts.add(grant.text)
        yield grant


def _grant(sequence: int, record: DecisionRecord) -> _GrantRow:
    terms, skill = terms_of(record), record.skill and redact(record.skill)
    return _GrantRow(
        record.time,
        sequence,
        record.id,
        record.requester,
        record.instance,
        record.provider,
        kind_of(record),
        skill,
        shortened(terms),
        record.expires_at or 0,
        tuple(ancestor.grant_id for ancestor in record.ancestors),
        sys.intern(f"{skill or ''}\n{terms}".casefold()),
    )


class AgentList:
    """The enrolled agents and their live instances, each read again only after a change."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._logs = [
            StreamReader(control.store, stream_of(name)) for name in (AGENTS, ROSTERS, CONFIG)
        ]
        self._revisions: list[int] = []
        self._agents: list[dict[str, Any]] = []
        self._joins = StreamReader(control.store, stream_of(INSTANCES))
        self._last_join = 0
        self._instances: list[Instance] = []
        self._lock = asyncio.Lock()

    async def page(self, search: Search, offset: int) -> dict[str, Any]:
        async with self._lock:
            revisions = [await log.last_sequence() for log in self._logs]
            if revisions != self._revisions:
                agents = await list_agents(self._control)
                self._agents = [each | {"state": shown_state(each)} for each in agents]
                self._revisions = revisions
            if (last := await self._joins.last_sequence()) != self._last_join:
                instances = await read_instances(self._control.store, live=True)
                self._instances = sorted(instances, key=lambda each: -each.joined_at)
                self._last_join = last
        now, live = time.time(), defaultdict[str, list[Instance]](list)
        for instance in self._instances:
            if instance.is_live(now):
                live[instance.agent].append(instance)
        found = [each for each in self._agents if _agent_fits(each, live[each["name"]], search)]
        shown, extent = _paged(found, offset, PAGE)
        return extent | {"rows": [each | _instances(live[each["name"]]) for each in shown]}


def _agent_fits(agent: dict[str, Any], instances: list[Instance], search: Search) -> bool:
    labels = (f"{key}={value}" for key, value in agent["labels"].items())
    text = "\n".join((agent["name"], agent["state"], *labels, *(each.id for each in instances)))
    return search.fits([agent["name"]], text.casefold())


def _instances(live: list[Instance]) -> dict[str, Any]:
    newest = [
        {
            "address": each.address,
            "trust": each.trust,
            "subject": shortened(redact(each.subject)),
            "expires_at": each.expires_at,
        }
        for each in live[:_INSTANCES_IN_A_ROW]
    ]
    return {"instances": len(live), "newest_instances": newest}


def _call_fits(request: Confirmation, search: Search) -> bool:
    text = "\n".join((request.id, *request.callers, request.provider, request.tool))
    return search.fits((*request.on_behalf_of, request.holder, request.provider), text.casefold())


async def waiting_calls(
    confirmations: Confirmations, search: Search, offset: int
) -> dict[str, Any]:
    """Oldest first. The arguments go as text, since a browser would round a large integer."""
    await confirmations.refresh()
    found = [request for request in confirmations.requests if _call_fits(request, search)]
    shown, extent = _paged(found, offset, _CALLS_IN_A_PAGE)
    rows = [
        {
            "id": request.id,
            "holder": show_holders(request.callers, request.subject),
            "provider": request.provider,
            "tool": visible(request.tool),
            "arguments": show_call(arguments, context),
            "expires_at": request.expires_at,
        }
        for request, arguments, context in await confirmations.with_arguments(shown)
    ]
    return extent | {"rows": rows}
