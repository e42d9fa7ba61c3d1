"""Follow the tools that one session's server lists, and hold each to what the grant pins."""

import asyncio
import logging
import time
from collections.abc import MutableMapping
from typing import Any, Final

import cachetools

from capneg._gateway.mcp.offer import Listing, LiveOffer, Tool, text_hash, usable_tools
from capneg._gateway.mcp.protocol import WORDINGS_KEY
from capneg._gateway.permit import Permit
from capneg._readers import MAX_TOOLS, Origin, tool_digest
from capneg._tasks import end
from capneg._upstream import McpClient, Message
from capneg_schemas.decision import digests_in
from capneg_schemas.errors import Denied, Error, Unavailable

_FRESH_SECONDS: Final = 1.0
_FIRST_PAUSE: Final = 0.05
_LONGEST_PAUSE: Final = 5.0
_WORDING_SECONDS: Final = 900

_log = logging.getLogger("capneg")


class ToolPins:
    """`source` is told of every listing. `params` is what a request for one must carry."""

    def __init__(
        self, server: McpClient, origin: Origin, source: LiveOffer, holder: str, params: Message
    ) -> None:
        self._server = server
        self._origin = origin
        self._source = source
        self.holder = holder
        self._params = params
        self.listed: Listing = {}
        self._listed_at = 0.0
        self._last_read: tuple[bytes, Listing] = b"", {}
        self._left_out: set[str] = set()
        """The odd tools of the last whole listing. One page does not show that a name recurs."""
        self._changed_at = 0.0
        """When there was last a sign of a change."""
        self._announced_at = -1.0
        self._following: asyncio.Task[None] | None = None
        self._last_called: str | None = None
        self._known: dict[str, str] = {}
        """The form of each tool that the client goes by, until changes are accepted."""
        self._restless: set[str] = set()
        self._shown: Listing = {}
        """What the client was last shown of each tool."""
        self._wordings: MutableMapping[str, Tool] = cachetools.TTLCache(MAX_TOOLS, _WORDING_SECONDS)
        """The session keeps to one for a tool that is worded anew each time, for a grant to pin."""

    def follow_change(self) -> None:
        """The server says that its tools have changed."""
        self._changed_at = self._announced_at = time.monotonic()
        self.accept_changes()
        if self._following is None or self._following.done():
            self._following = asyncio.create_task(self._follow())

    def accept_changes(self) -> None:
        self._known.clear()

    def shown(self, page: list[Any], permit: Permit, *, is_whole: bool) -> tuple[list[Any], bool]:
        """The tools of one page that the client may see, under the terms that follow from it, and
        whether a grant is on its way that may show more."""
        self._changed_at = time.monotonic()
        if is_whole:
            tools = self.listed = self._read(page)
        else:
            found = usable_tools(page, self._origin)
            tools = {name: tool for name, tool in found.items() if name not in self._left_out}
            if len(self.listed) < MAX_TOOLS:
                self.listed = self.listed | tools
        varying = {name: tool for name, tool in tools.items() if self._source.stand_in(tool)}
        first = {name: tool for name, tool in varying.items() if name not in self._wordings}
        self._wordings.update(first)
        self._source.note(self.holder, self._steady_tools() | first, is_told=True)
        permit.stands()
        if permit.observe:
            return page, False
        shown = list(filter(None, (self._pinned(tool, permit) for tool in tools.values())))
        self._known |= {tool.name: tool.form for tool in shown}
        self._shown = ({} if is_whole else self._shown) | {tool.name: tool for tool in shown}
        is_pending = any(
            self._source.is_new(self.holder, tool) and not self._is_pinned(tool, permit)
            for tool in (tools | {n: self._wordings.get(n, t) for n, t in varying.items()}).values()
        )
        return [tool.definition for tool in shown], is_pending

    def with_wordings(self, definition: Any) -> Any:
        """With what a prober needs to work out a pin that stands for several wordings."""
        offer = self._source.offer
        for tool in usable_tools([definition], self._origin).values():
            pins = offer.digests_for(tool)
            alike = [each for each in offer.tools.get(tool.name, ()) if each.digest in pins]
            if len(alike) > 1:
                digests = [tool_digest(each.definition) for each in alike]
                return definition | {WORDINGS_KEY: [digests, [each.form for each in alike]]}
        return definition

    async def confirm(self, name: str, permit: Permit) -> Message:
        """The tool's definition. From now on the permit relies on the tool."""
        # What is on offer and not granted has been decided, and no listing is needed to deny it.
        if _is_granted(name, permit) or name not in self._source.offer.tools:
            await self._refresh_for(name, permit)
        tool, is_granted = self.listed.get(name), _is_granted(name, permit)
        if tool and self._pinned(tool, permit):
            if self._source.decides_at_once:
                self._require_known(tool)
            permit.rely_on("tool", name)
            return tool.definition
        offer = self._source.offer
        if is_granted and name in offer.tools and name not in offer.served:
            raise Denied(f"this replica does not offer the tool {name!r}", code="not_granted")
        if tool and self._source.is_pending(self.holder, tool, is_granted=is_granted):
            problem = f"the tool {name!r} is new or has changed; it needs a new grant"
            raise Denied(problem, code="tool_pending")
        if not is_granted:
            raise Denied(f"the grant does not cover tool {name[:200]!r}", code="not_granted")
        self._source.suspect()
        what = "has changed since it was granted" if tool else "is no longer listed by the server"
        raise Denied(f"the tool {name!r} {what}", code="tool_changed")

    @property
    def has_listing(self) -> bool:
        """Whether there is one that the server has not said to be out of date."""
        return bool(self.listed) and self._announced_at < self._listed_at

    async def list_all(self) -> None:
        started = time.monotonic()
        entries, broke_off = await self._server.read_list("tools", self._params, MAX_TOOLS)
        # A listing that began later may have overtaken this one.
        if started >= self._listed_at:
            is_told = self._announced_at >= self._listed_at
            tools = self._read(entries)
            if broke_off and self.has_listing and len(self.listed) < MAX_TOOLS:
                tools = {n: t for n, t in self.listed.items() if n not in self._left_out} | tools
            self.listed, self._listed_at = tools, started
            self._source.note(self.holder, self._steady_tools(), is_told=is_told)

    async def close(self) -> None:
        await end(self._following)

    async def _refresh_for(self, name: str, permit: Permit) -> None:
        oldest = max(self._changed_at, time.monotonic() - _FRESH_SECONDS)
        # A server need not announce a change, and one tool's call may rewrite another.
        if self._listed_at <= oldest or name != self._last_called:
            try:
                await self.list_all()
            except Unavailable:
                if not _is_granted(name, permit):
                    return
                if not self._may_go_by_last_listing(name, permit):
                    raise
        self._last_called = name
        await permit.confirm()

    def _may_go_by_last_listing(self, name: str, permit: Permit) -> bool:
        """Failing a listing must not get a call through that was made for unpinned words."""
        shown = self._shown.get(name)
        is_pinned = shown is None or self._pinned(shown, permit) is not None
        return self.has_listing and name in self.listed and is_pinned

    def _steady_tools(self) -> Listing:
        """Less those that are worded anew each time, which would change the offer for ever."""
        return {n: tool for n, tool in self.listed.items() if not self._source.stand_in(tool)}

    async def _follow(self) -> None:
        """One listing at a time, ever further apart while the announcements go on."""
        pause = _FIRST_PAUSE
        while self._announced_at >= self._listed_at:
            try:
                await self.list_all()
            except Error as error:
                _log.debug("the changed tools cannot be listed: %s", error)
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _read(self, entries: list[Any]) -> Listing:
        if (key := text_hash(entries)) != self._last_read[0]:
            self._last_read = key, (tools := usable_tools(entries, self._origin))
            names = {str(each.get("name")) for each in entries if isinstance(each, dict)}
            self._left_out = names - tools.keys()
        return self._last_read[1]

    def _pinned(self, tool: Tool, permit: Permit) -> Tool | None:
        """The definition if the grant pins it, or else a pinned wording of a tool that varies."""
        wordings = [tool]
        if surveyed := self._source.stand_in(tool):
            own = self._wordings.get(tool.name)
            wordings += [own, surveyed] if own and own.shape == surveyed.shape else [surveyed]
        return next((each for each in wordings if self._is_pinned(each, permit)), None)

    def _is_pinned(self, tool: Tool, permit: Permit) -> bool:
        if not (_is_granted(tool.name, permit) and tool.name in self._source.offer.served):
            return False
        pinned = digests_in(permit.agreed.tool_digests[tool.name])
        return not pinned.isdisjoint(
            {tool.digest, tool.form, *self._source.offer.digests_for(tool)}
        )

    def _require_known(self, tool: Tool) -> None:
        """Deny the call that was made for a definition which the server has silently replaced.

        A tool that is worded anew for every listing is denied only the first time.
        """
        known, self._known[tool.name] = self._known.get(tool.name), tool.form
        if known in (None, tool.form):
            self._restless.discard(tool.name)
        elif tool.name not in self._restless:
            self._restless.add(tool.name)
            problem = f"the tool {tool.name!r} has changed without notice; list the tools again"
            raise Denied(problem, code="tool_changed")


def _is_granted(name: str, permit: Permit) -> bool:
    """By its exact name: `a` does not stand for a server's `a:b`, nor the other way round."""
    return name in permit.agreed.tool_digests and name in permit.agreed.tools
