"""Where `serve` gets its offer: from surveys of the server, and from what its sessions list.

A grant is revoked when the offer loses a tool that it holds, and a wildcard holds every tool. So
what a session has added outlasts that session, and a caller that has used up its share can add no
more, but pushes out nothing of another's.
"""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final, NamedTuple, Self

from capneg._client import Agent
from capneg._gateway.advertiser import keep_advertised, keep_trying
from capneg._gateway.mcp.offer import (
    Listing,
    LiveOffer,
    ServerOffer,
    ServerSettings,
    Tool,
    usable_tools,
)
from capneg._gateway.mcp.protocol import CLIENT_FEATURES, STREAMABLE_HTTP
from capneg._readers import HANDSHAKE_REVISIONS, ServerDescription, quoted
from capneg._tasks import end, pause
from capneg._upstream import McpUpstream, Message
from capneg_schemas.encoding import digest, encode, plain
from capneg_schemas.errors import Error, Unavailable

_ROOM_OF_ONE_CALLER: Final = 64 << 10
_ROOM_OF_ALL_CALLERS: Final = 512 << 10
_FORMS_OF_ONE_CALLER: Final = 4
_FORMS_OF_ALL_CALLERS: Final = 12
"""Of one tool."""
_CHANGES_AT_ONCE: Final = 8
_SECONDS_PER_CHANGE: Final = 5.0
"""How often one caller's sessions may change the offer, once it has made those first changes."""
_IN_USE_SECONDS: Final = 900
"""How long after its last listing a session's definition counts as in use."""
_NEW_SECONDS: Final = 10
"""How long a tool counts as too new for a lease to have it."""
_LATE_SECONDS: Final = 3.0
"""How long a survey waits for the tools that a server adds after its handshake."""
_TICK_SECONDS: Final = 1.0
"""The time between two samples, so that a clock in a description shows."""
_FIRST_PAUSE: Final = 0.2

_Key = tuple[str, str]
"""A tool's name and form."""


@dataclass
class _Added:
    tool: Tool
    holder: str
    listed_at: float
    added_at: float = field(default_factory=time.monotonic)


class OfferSource(LiveOffer):
    def __init__(self, upstream: McpUpstream, settings: ServerSettings, url: str) -> None:
        self._upstream = upstream
        self._settings = settings
        self._url = url
        self._sample: _Sample | None = None
        self._surveyed: dict[_Key, Tool] = {}
        self._shuffles = False
        """Whether the server has been seen to vary an order that has no meaning."""
        self._varying: dict[str, dict[str, Tool]] = {}
        """The tools that differ between like connections, each with a wording for each shape. It
        has none if more than the words differ."""
        self._has_late_tools = False
        self._session_tools: set[str] = set()
        """A name stays here once surveys find it too, as another replica's may not have yet."""
        self._added: dict[_Key, _Added] = {}
        self._waiting: dict[str, dict[_Key, Tool]] = {}
        """What each caller's sessions have listed since its last turn to change the offer."""
        self._next_turn: dict[str, float] = {}
        self._offered_at: dict[str, float] = {}
        self._is_suspect = asyncio.Event()
        self._has_news = asyncio.Event()

    async def describe(self) -> Message:
        """The descriptor. The first call surveys the server."""
        if self._sample is None:
            await self._survey()
            self.offer.check_overlay()
        descriptor: Message = plain(self.offer.descriptor)
        return descriptor

    async def keep_advertised(self, agent: Agent, advertised: Message, refresh: float) -> None:
        """A survey is slow, so what a session lists is advertised without waiting for one."""
        surveying = asyncio.create_task(self._keep_surveying(refresh))
        try:
            await keep_advertised(agent, advertised, self.describe, refresh, self._has_news)
        finally:
            await end(surveying)

    def note(self, holder: str, tools: Listing, *, is_told: bool) -> None:
        now, news = time.monotonic(), {}
        for tool in tools.values():
            if added := self._added.get(key := (tool.name, tool.form)):
                added.listed_at = now
            elif key not in self._surveyed:
                news[key] = tool
        if not news:
            return
        if holder in self._waiting:
            waiting = news | self._waiting[holder]
            self._waiting[holder] = dict(_within(waiting.items(), _ROOM_OF_ONE_CALLER))
            return
        self._waiting[holder] = news
        earliest = now - _CHANGES_AT_ONCE * _SECONDS_PER_CHANGE  # Below 0 just after a boot.
        turn = max(self._next_turn.get(holder, earliest), earliest)
        self._next_turn[holder] = turn = turn + _SECONDS_PER_CHANGE
        if turn <= now:
            self._take_turn(holder)
        else:
            asyncio.get_running_loop().call_later(turn - now, self._take_turn, holder)

    def is_pending(self, holder: str, tool: Tool, *, is_granted: bool) -> bool:
        is_waiting = (tool.name, tool.form) in self._waiting.get(holder, ())
        if not (is_waiting or self.offer.digests_for(tool)):
            return False
        now = time.monotonic()
        return is_granted or now - self._offered_at.get(tool.name, now) < _NEW_SECONDS

    def is_new(self, holder: str, tool: Tool) -> bool:
        added = self._added.get((tool.name, tool.form))
        is_recent = added is not None and time.monotonic() < added.added_at + _NEW_SECONDS
        is_waiting = (tool.name, tool.form) in self._waiting.get(holder, ())
        return is_waiting or (is_recent and tool.name in self.offer.served)

    def stand_in(self, tool: Tool) -> Tool | None:
        wordings = self._varying.get(tool.name)
        return wordings.get(tool.shape) if wordings else None

    def suspect(self) -> None:
        self._is_suspect.set()

    def _take_turn(self, holder: str) -> None:
        waiting = self._waiting.pop(holder)
        size = sum(each.tool.size for each in self._added.values())
        own = sum(each.tool.size for each in self._added.values() if each.holder == holder)
        room, before = min(_ROOM_OF_ALL_CALLERS - size, _ROOM_OF_ONE_CALLER - own), set(self._added)
        # A grant of `a` covers the name `a:b` for as long as no such tool is on offer.
        names = self.offer.tools.keys()
        whole = names - {name.partition(":")[0] for name in names if ":" in name}
        for key, tool in waiting.items():
            if key in self._added or key in self._surveyed:
                continue
            if (stem := tool.name.partition(":")[0]) != tool.name and stem in whole:
                problem = f"offering it would revoke every grant of {quoted(stem)}"
            elif tool.size > room or not self._make_place(tool.name, holder):
                problem = f"the sessions of {holder} have added the most that they may"
            else:
                room -= tool.size
                pinned = tool._replace(digest=tool.form) if self._shuffles else tool
                self._added[key] = _Added(pinned, holder, time.monotonic())
                continue
            self._upstream.origin.warn(f"the tool {quoted(tool.name)} is left out: {problem}")
        if self._added.keys() != before:
            self._make_offer(self._server)
            # The server itself may have changed, and have lost other tools.
            if any(
                not self._is_usual(self._added[key].tool) for key in self._added.keys() - before
            ):
                self.suspect()

    def _is_usual(self, tool: Tool) -> bool:
        """Whether it differs from what was surveyed only as it always does."""
        return self._varying.get(tool.name) == {} or self.stand_in(tool) is not None

    def _make_place(self, name: str, holder: str) -> bool:
        """For one more definition of a tool. Its first stays, since any grant may rest on that."""
        later = [(key, each) for key, each in self._added.items() if key[0] == name]
        if later and all(key[0] != name for key in self._surveyed):
            del later[0]
        spare = [(each.listed_at, key) for key, each in later if each.holder == holder]
        if len(spare) < _FORMS_OF_ONE_CALLER:
            if len(later) < _FORMS_OF_ALL_CALLERS:
                return True
            spare += [(each.listed_at, key) for key, each in later if not _is_in_use(each)]
        if spare:
            del self._added[min(spare)[1]]
        return bool(spare)

    def _make_offer(self, server: ServerDescription) -> None:
        tools = (*self._surveyed.values(), *(each.tool for each in self._added.values()))
        names, surveyed = {tool.name for tool in tools}, {name for name, _ in self._surveyed}
        self._session_tools = (self._session_tools & names) | (names - surveyed)
        self.offer = ServerOffer(
            server, tools, self._settings, STREAMABLE_HTTP, self._url, self._session_tools
        )
        self._server = server
        now = time.monotonic() if self._sample else float("-inf")
        self._offered_at = {name: self._offered_at.get(name, now) for name in self.offer.tools}
        self._has_news.set()

    async def _keep_surveying(self, seconds: float) -> None:
        """One connection shows whether another survey is needed."""

        async def refresh() -> None:
            if self._sample is None or await self._has_changed(self._sample):
                await self._survey()

        rest = _FIRST_PAUSE
        while True:
            await pause(seconds, self._is_suspect)
            await keep_trying(refresh, Error)
            await asyncio.sleep(min(rest, seconds))
            # Back off while the sessions raise doubts again and again.
            rest = min(2 * rest, seconds) if self._is_suspect.is_set() else _FIRST_PAUSE

    async def _has_changed(self, sample: "_Sample") -> bool:
        try:
            server = await self._try_revision(sample.revision, sample.client_features)
        except Unavailable:
            return True
        later = _Sample.of(server, sample.revision, sample.client_features)
        if (later.greeting, later.tools.keys()) != (sample.greeting, sample.tools.keys()):
            return True
        return not all(
            tool.form == sample.tools[name].form or self._is_usual(tool)
            for name, tool in later.tools.items()
        )

    async def _survey(self) -> None:
        server = await self._upstream.survey(lambda probe: probe.run(listing_each=True))
        listings = list(server.listings.values())
        sample = _Sample.of(server, max(server.features), ())
        last = sample.tools
        # Under a handshake, a server may list more tools for a client that has more features.
        if spoken := [each for each in HANDSHAKE_REVISIONS if each in server.features]:
            newest, *older = spoken
            linger = _LATE_SECONDS if self._has_late_tools or self._sample is None else 0
            fuller = await self._try_revision(newest, CLIENT_FEATURES, linger)
            listings += [fuller.tools, *fuller.listings.values()]
            sample = _Sample.of(fuller, newest, CLIENT_FEATURES)
            last = _latest(fuller)
            late = last.keys() - sample.tools.keys()
            self._session_tools |= late
            self._has_late_tools = bool(late)
            plain_tools = usable_tools(server.listings.get(newest, []), server.origin)
            if _forms(sample.tools.values()) != _forms(plain_tools.values()):
                listings += [(await self._try_revision(r, CLIENT_FEATURES)).tools for r in older]
        tools = [tool for each in listings for tool in usable_tools(each, server.origin).values()]
        self._adopt(tools, await self._find_varying(tools, sample, last))
        self._make_offer(server)
        self._sample = sample
        self.offer.report_unmapped(self.offer.descriptor.tools, self.offer.descriptor.arguments)

    async def _find_varying(
        self, tools: list[Tool], sample: "_Sample", last: Listing
    ) -> dict[str, bool]:
        """Those that a like connection defines otherwise, and whether it is only in their words."""
        found = _by_name([*tools, *self._surveyed.values()])
        if all(len(_forms(found[name])) == 1 for name in last):
            return {}
        await asyncio.sleep(_TICK_SECONDS)
        linger = _LATE_SECONDS if self._has_late_tools else 0
        again = _latest(await self._try_revision(sample.revision, sample.client_features, linger))
        return {
            name: tool.shape == last[name].shape
            for name, tool in again.items()
            if name in last and tool.form != last[name].form
        }

    def _adopt(self, tools: Iterable[Tool], varying: dict[str, bool]) -> None:
        """A tool keeps its pin for as long as the surveys find the same forms of it, or it differs
        only as it always does."""
        earlier = _by_name(self._surveyed.values())
        surveyed: dict[_Key, Tool] = {}
        wordings: dict[str, dict[str, Tool]] = {}
        for name, found in _by_name(tools).items():
            if all(map(self._is_usual, found)):
                surveyed |= {(name, each.form): each for each in earlier[name]}
                wordings[name] = self._varying[name]
                continue
            forms, digests = {each.form for each in found}, {each.digest for each in found}
            self._shuffles |= len(digests) > len(forms)
            if forms == {each.form for each in earlier.get(name, ())}:
                pin = earlier[name][0].digest
            else:
                pin = _digest_of_all(min(digests, forms, key=len))
            surveyed |= {(name, each.form): each._replace(digest=pin) for each in found}
            if name in varying:
                worded = found if varying[name] else []
                wordings[name] = {each.shape: surveyed[name, each.form] for each in worded}
        self._varying = wordings
        has_lost_some = not self._surveyed.keys() <= surveyed.keys()
        self._surveyed = surveyed
        self._added = {
            key: each
            for key, each in self._added.items()
            # An upgrade revokes grants anyway, and may have removed what the sessions added.
            if key not in surveyed and (_is_in_use(each) or not has_lost_some)
        }

    async def _try_revision(
        self, revision: str, features: tuple[str, ...], linger: float = 0
    ) -> ServerDescription:
        return await self._upstream.survey(
            lambda probe: probe.try_revision(revision, linger=linger), features
        )


class _Sample(NamedTuple):
    """What the server showed one client, under one revision."""

    revision: str
    client_features: tuple[str, ...]
    greeting: object
    tools: Listing

    @classmethod
    def of(cls, server: ServerDescription, revision: str, client_features: tuple[str, ...]) -> Self:
        greeting = server.info.get("version"), server.features.get(revision)
        return cls(revision, client_features, greeting, usable_tools(server.tools, server.origin))


def _latest(server: ServerDescription) -> Listing:
    """Of one connection."""
    return usable_tools(next(iter(server.listings.values()), server.tools), server.origin)


def _forms(tools: Iterable[Tool]) -> set[str]:
    return {tool.form for tool in tools}


def _by_name(tools: Iterable[Tool]) -> dict[str, list[Tool]]:
    named: dict[str, list[Tool]] = {}
    for tool in tools:
        named.setdefault(tool.name, []).append(tool)
    return named


def _digest_of_all(digests: set[str]) -> str:
    """One digest for all the wordings that a survey finds, so that they are approved together."""
    return next(iter(digests)) if len(digests) == 1 else digest(encode(sorted(digests)))


def _is_in_use(added: _Added) -> bool:
    return time.monotonic() < added.listed_at + _IN_USE_SECONDS


def _within(tools: Iterable[tuple[_Key, Tool]], room: int) -> Iterable[tuple[_Key, Tool]]:
    for key, tool in tools:
        if (room := room - tool.size) < 0:
            return
        yield key, tool
