"""The page's lists of live grants, agents and waiting calls, with search and paging."""

import asyncio
import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

from cachetools import LRUCache

from capneg_ops.admin.control import Control, list_agents
from capneg_ops.dashboard.negotiations import before_newest, kind_of, shortened, terms_of
from capneg_schemas.confirmations import show_call, show_holders, visible
from capneg_schemas.documents import is_agent_name
from capneg_schemas.records import DecisionRecord
from capneg_workers import (
    AGENTS,
    ANY,
    CONFIG,
    ROSTERS,
    Confirmations,
    Ledger,
    StreamReader,
    redact,
    stream_of,
)

PAGE: Final = 100
MOST_GRANTS: Final = 5000

_MOST_TEXT: Final = 16 << 20
_READING_SECONDS: Final = 3
_RETRY_SECONDS: Final = 60
_AGENTS_KEPT: Final = 4
_CALLS_IN_A_PAGE: Final = 10


class _GrantRow(NamedTuple):
    time: int
    sequence: int
    id: str
    holder: str
    provider: str
    kind: str | None
    skill: str | None
    terms: str
    expires_at: int
    ancestors: tuple[str, ...]
    text: str
    """The terms in full, to search in. Grants of the same terms share it."""

    def fits(self, words: Sequence[str]) -> bool:
        head = "\n".join(filter(None, (self.id, self.holder, self.provider, self.kind))).casefold()
        return all(word in head or word in self.text for word in words)

    def row(self) -> dict[str, Any]:
        return {
            name: value for name, value in self._asdict().items() if name not in ("time", "text")
        }


class _LiveGrants:
    """The live grants between some pairs of agents. It reads only what is new since last time."""

    def __init__(self, ledger: Ledger, *pairs: tuple[str, str]) -> None:
        self._ledger, self._pairs = ledger, pairs
        self._start_over()

    def _start_over(self) -> None:
        self.grants: dict[str, _GrantRow] = {}
        self.is_complete = True
        self._after: list[int] = []
        self._revoked_after = 0
        self._started = time.monotonic()

    async def refresh(self) -> None:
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
            async with asyncio.timeout(_READING_SECONDS):
                for pair in self._pairs:
                    reading = self._ledger.live_grants(*pair, after=after)
                    async with contextlib.aclosing(reading) as records:
                        async for sequence, record in records:
                            if not room:
                                return False
                            self.grants[record.id], room = _grant(sequence, record), room - 1
                return True
        return False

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
        self._all = _LiveGrants(ledger, (ANY, ANY))
        self._of_agents: LRUCache[str, _LiveGrants] = LRUCache(_AGENTS_KEPT)
        self._lock = asyncio.Lock()

    async def page(self, words: Sequence[str], offset: int) -> dict[str, Any]:
        """The trees in which some grant fits the words, the newest first, one row to a grant."""
        async with self._lock:
            await self._all.refresh()
            grants = dict(self._all.grants)
            if not self._all.is_complete and len(words) == 1:
                grants |= await self._of_agent(words[0])
        forest = _Forest(grants)
        found = [
            node
            for tree in forest.trees()
            if any(grant.fits(words) for grant, _ in tree)
            for node in tree
        ]
        offset = min(offset, max(0, len(found) - 1) // PAGE * PAGE)
        rows = [
            grant.row() | {"depth": depth, "descendants": len(forest.under(grant)) - 1}
            for grant, depth in found[offset : offset + PAGE]
        ]
        return {
            "rows": rows,
            "offset": offset,
            "page": PAGE,
            "found": len(found),
            "total": len(grants),
            "complete": self._all.is_complete,
        }

    async def _of_agent(self, name: str) -> dict[str, _GrantRow]:
        if not is_agent_name(name):
            return {}
        index = self._of_agents.get(name) or _LiveGrants(self._ledger, (name, ANY), (ANY, name))
        self._of_agents[name] = index
        await index.refresh()
        return index.grants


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
        record.provider,
        kind_of(record),
        skill,
        shortened(terms),
        record.expires_at or 0,
        tuple(ancestor.grant_id for ancestor in record.ancestors),
        sys.intern(f"{skill or ''}\n{terms}".casefold()),
    )


class AgentList:
    """The enrolled agents, read again only after a change."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._logs = [
            StreamReader(control.store, stream_of(name)) for name in (AGENTS, ROSTERS, CONFIG)
        ]
        self._revisions: list[int] = []
        self._agents: list[dict[str, Any]] = []
        self._lock = asyncio.Lock()

    async def page(self, words: Sequence[str], offset: int) -> dict[str, Any]:
        async with self._lock:
            revisions = [await log.last_sequence() for log in self._logs]
            if revisions != self._revisions:
                self._agents, self._revisions = await list_agents(self._control), revisions
        found = [agent for agent in self._agents if _agent_fits(agent, words)]
        offset = min(offset, max(0, len(found) - 1) // PAGE * PAGE)
        return {
            "rows": found[offset : offset + PAGE],
            "offset": offset,
            "page": PAGE,
            "found": len(found),
            "total": len(self._agents),
        }


def _agent_fits(agent: dict[str, Any], words: Sequence[str]) -> bool:
    labels = (f"{key}={value}" for key, value in agent["labels"].items())
    text = "\n".join((agent["name"], agent["state"], *labels)).casefold()
    return all(word in text for word in words)


async def waiting_calls(
    confirmations: Confirmations, words: Sequence[str], offset: int
) -> dict[str, Any]:
    """Oldest first. The arguments go as text, since a browser would round a large integer."""
    await confirmations.refresh()
    requests, size = confirmations.requests, _CALLS_IN_A_PAGE
    texts = ("\n".join((r.id, *r.holders, r.provider, r.tool)).casefold() for r in requests)
    found = [r for r, text in zip(requests, texts, strict=True) if all(w in text for w in words)]
    offset = min(offset, max(0, len(found) - 1) // size * size)
    page = await confirmations.with_arguments(found[offset : offset + size])
    rows = [
        {
            "id": request.id,
            "holder": show_holders(request.holders),
            "provider": request.provider,
            "tool": visible(request.tool),
            "arguments": show_call(arguments, context),
            "expires_at": request.expires_at,
        }
        for request, arguments, context in page
    ]
    return {
        "rows": rows,
        "offset": offset,
        "page": size,
        "found": len(found),
        "total": len(requests),
    }
