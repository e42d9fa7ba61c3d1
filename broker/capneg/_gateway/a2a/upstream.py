"""The agent behind the proxy, as its card last described it. Calls wait while that is stale."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import httpx

from capneg._gateway.a2a import protocol
from capneg._gateway.a2a.cards import Card, card_in, fetch_card
from capneg._gateway.a2a.media import members_of
from capneg._gateway.a2a.protocol import BINDING, CURRENT, VERSIONS, Action, dialect_of
from capneg._gateway.a2a.relay import BAD_GATEWAY, NoJsonRpc, Relay, Replies
from capneg._readers import Origin, members, spelled
from capneg._upstream import (
    CARD_PATHS,
    INTERNAL_ERROR,
    METHOD_NOT_FOUND,
    ExchangeFailed,
    HttpClient,
    Message,
    Unreachable,
    Unusable,
)
from capneg._urls import parse_url
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable

_WRONG_PATH: Final = (404, 405)
_PATIENCE_SECONDS: Final = 10
_RETRY_SECONDS: Final = 0.5
_HAS_NONE: Final = (protocol.NO_EXTENDED_CARD, protocol.OPERATION_UNSUPPORTED, METHOD_NOT_FOUND)

_log = logging.getLogger("capneg")


@dataclass
class Interface:
    """`urls` are where the agent may take calls, the likeliest first. `url` is where it does."""

    urls: tuple[httpx.URL, ...]
    tenant: str
    url: httpx.URL | None = field(default=None, compare=False)


@dataclass(frozen=True)
class AgentOffer:
    """`whole` is the public card, with the skills that only the extended card shows."""

    public: Card
    whole: Card
    interfaces: dict[str, Interface]

    def descriptor(self, name: str, url: str) -> Message:
        card = self.whole
        return {
            "agent": name,
            "version": card.fields["version"],
            "protocols": [{"name": protocol.PROTOCOL, "versions": list(self.interfaces)}],
            # Every call carries a proof, whether or not a request names that.
            "options": {"transport": [BINDING], "auth": ["dpop", "none"]},
            "features": card.features,
            "constraints": [each for each in card.fields["constraints"] if "needs" in each],
            "skills": card.fields["skills"],
            "endpoints": [{"url": url, "protocol": protocol.PROTOCOL}],
        }


class A2aUpstream:
    """`output_types` are those that the agent sends though its card omits them."""

    def __init__(
        self,
        http: HttpClient,
        *,
        output_types: Sequence[str] = (),
        agent_checks_skills: bool = False,
    ) -> None:
        self._output_types = output_types
        self._agent_checks_skills = agent_checks_skills
        self.http = http
        self.hosts = [http.url.netloc.decode()]
        self.changed = asyncio.Event()
        self._origin = Origin(http.name)
        self._lock = asyncio.Lock()
        self._offer: AgentOffer | None = None
        self._is_stale = True
        self._failed_at: float | None = None

    def invalidate(self) -> None:
        """After a call that the agent missed: it may come back with more skills."""
        self._is_stale = True

    async def current(self) -> AgentOffer:
        """However many callers ask, one fetch runs at a time. They are not told why it failed."""
        if self._is_stale:
            async with self._lock:
                failed_at = self._failed_at
                is_due = failed_at is None or time.monotonic() - failed_at > _RETRY_SECONDS
                if self._is_stale and is_due:
                    await self._try_refresh()
        if self._is_stale or self._offer is None:
            raise Unavailable("the agent cannot be reached for now", code="upstream")
        return self._offer

    async def poll(self) -> AgentOffer:
        """Read the card again. If that fails, the last offer is returned all the same."""
        async with self._lock:
            await self._try_refresh()
        return self._offer or await self.current()

    async def refresh(self) -> AgentOffer:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                offer = await self._fetch()
        except TimeoutError:
            raise Unavailable(f"{self.http.name}: no card within {_PATIENCE_SECONDS} s") from None
        except Unavailable as error:
            raise Unavailable(f"{self.http.name}: {error}", code=error.code) from None
        if self._offer not in (None, offer):
            self.changed.set()
        # An equal one is kept, for the URLs that it has found.
        if self._offer is None or self._offer != offer:
            self._offer = offer
        self._is_stale = False
        return self._offer

    async def ask_about(self, task: str, action: Action, webhook: str | None = None) -> object:
        """The result of a request of the proxy's own. None if the task is gone or has ended.

        Raises `Denied` if the agent refuses, and `Unavailable` if a later try may work.
        """
        offer = await self.current()
        version, interface = next(iter(offer.interfaces.items()))
        tenant = interface.tenant or None
        body = protocol.own_request(version, action, task, tenant=tenant, webhook=webhook)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                reply = await self._ask(offer.public, version, interface, body)
        except TimeoutError:
            raise Unavailable("the agent does not answer", code="upstream") from None
        match reply.get("error"):
            case None | {"code": protocol.TASK_NOT_FOUND | protocol.TASK_NOT_CANCELABLE}:
                return reply.get("result")
            case {"code": code} if code == INTERNAL_ERROR:
                raise Unavailable("the agent has failed", code="upstream")
        raise Denied(f"the agent refuses to {action.replace('_', ' ')}", code="upstream")

    async def _ask(self, card: Card, version: str, interface: Interface, body: bytes) -> Message:
        """HTTP 401 and 403 become error replies."""
        relay = AgentRelay(self, version, interface, card.required_extensions, {})
        try:
            return await relay.reply(body)
        except Unavailable:
            if relay.status not in (401, 403):
                raise
            return {"error": {"code": relay.status}}

    async def _try_refresh(self) -> None:
        try:
            await self.refresh()
        except Error as error:
            if self._failed_at is None:
                _log.warning("calls are refused until the card can be read: %s", error)
            self._is_stale, self._failed_at = True, time.monotonic()
        else:
            if self._failed_at is not None:
                _log.info("%s is back", self.http.name)
            self._failed_at = None

    async def _fetch(self) -> AgentOffer:
        given = self.http.url
        base = given.path.rstrip("/")
        paths = [given.path] if base.endswith(".json") else [base + path for path in CARD_PATHS]
        for path in dict.fromkeys([*paths, *CARD_PATHS]):
            if data := await self._card_at(given.copy_with(path=path)):
                home = next((path.removesuffix(p) for p in CARD_PATHS if path.endswith(p)), "")
                data = _with_whole_urls(data, given.copy_with(path=home or "/", query=None))
                card = Card.read(data, self._origin, self.hosts).with_outputs(self._output_types)
                interfaces = self._interfaces(data, card, home)
                if path not in paths:
                    # The card at the root may be that of another agent on the same host.
                    if all(each.urls[0].path.rstrip("/") != base for each in interfaces.values()):
                        continue
                    interfaces = {v: Interface(i.urls[:1], i.tenant) for v, i in interfaces.items()}
                return AgentOffer(card, await self._whole(card, interfaces), interfaces)
        raise self._origin.error("has no A2A agent card", code="unknown_format")

    async def _card_at(self, url: httpx.URL) -> Message | None:
        try:
            return await fetch_card(self.http, url)
        except Unusable as error:
            self._origin.warn(f"{url.path}: {error.detail}")
            return None

    def _interfaces(self, data: Message, card: Card, home: str) -> dict[str, Interface]:
        interfaces: dict[str, Interface] = {}
        for endpoint in card.fields["endpoints"]:
            version = dialect_of(endpoint["version"])
            if (
                version
                and version not in interfaces
                and endpoint["options"]["transport"] == BINDING
            ):
                tenant = self._tenant(data, endpoint["url"]) if version == CURRENT else ""
                interfaces[version] = Interface(self._urls(endpoint["url"], home), tenant)
        if not interfaces:
            raise self._origin.error("its card has no URL for A2A 0.3 or 1.0 over JSON-RPC")
        return {version: interfaces[version] for version in VERSIONS if version in interfaces}

    def _tenant(self, data: Message, url: str) -> str:
        listed = members(data, self._origin).get("supportedInterfaces")
        for entry in self._origin.entries(listed, "supportedInterfaces"):
            stated = members(entry, self._origin)
            if spelled(stated.get("url")).strip() == url and stated.get("tenant"):
                return spelled(stated["tenant"])
        return ""

    def _urls(self, url: str, home: str) -> tuple[httpx.URL, ...]:
        """A card gives the path. It cannot send calls, and the credentials, to another host.

        `home` is the path under which the card was found. A card that names a place outside that
        may have the agent's public address, whose first segments a reverse proxy rewrites.
        """
        given = self.http.url
        try:
            stated = parse_url(url if "//" in url else f"http://{url}", "url")
        except InvalidInput:
            raise self._origin.error("its card's URL for JSON-RPC is not HTTP") from None
        is_elsewhere = (stated.scheme, stated.netloc) != (given.scheme, given.netloc)
        if is_elsewhere:
            self._origin.warn("its card names another origin; only the path is taken from there")
        found = given.copy_with(raw_path=stated.raw_path)
        found = found if found.query else found.copy_with(query=given.query or None)
        is_at_home = f"{stated.path}/".startswith(f"{home}/")
        if is_at_home and (home or not is_elsewhere):
            return (found,)
        segments = stated.path.split("/")[1:]
        tails = ("/".join(segments[-count:]) for count in range(1, len(segments)))
        paths = (home or "/", f"{home}/", *(f"{home}/{tail}" for tail in tails))
        rewritten = [found.copy_with(path=path) for path in paths]
        return tuple(dict.fromkeys([*rewritten, found] if home else [found, *rewritten]))

    async def _whole(self, card: Card, interfaces: dict[str, Interface]) -> Card:
        """Add the extended card's skills, since a message can reach those too."""
        if protocol.EXTENDED_CARD not in card.features:
            return card
        version, interface = next(iter(interfaces.items()))
        params = {"tenant": interface.tenant or None}
        body = protocol.request_body(protocol.CARD_METHODS[version], params)
        reply = await self._ask(card, version, interface, body)
        if "result" in reply:
            return card.with_skills_of(card_in(reply, self.hosts))
        # A passing failure must not make a grant of some skills look like one of all.
        if (known := self._offer) and known.public == card:
            return card.with_skills_of(known.whole)
        if members_of(reply.get("error")).get("code") in _HAS_NONE:
            return card
        problem = "refuses its extended card, so skills that only that shows are unknown"
        if not self._agent_checks_skills:
            raise self._origin.error(f"{problem}: give its credentials with --headers-file")
        self._origin.warn(problem)
        return card


class AgentRelay(Relay):
    def __init__(
        self,
        upstream: A2aUpstream,
        version: str,
        interface: Interface,
        extensions: Sequence[str],
        headers: Mapping[str, str],
    ) -> None:
        super().__init__(version, extensions)
        self._upstream = upstream
        self._interface = interface
        self._more_headers = headers

    async def replies(self, body: bytes, *, streams: bool = False) -> Replies:
        interface, http = self._interface, self._upstream.http
        urls = (interface.url,) if interface.url else interface.urls
        for url in urls:
            replies = self._post(http, url, self._more_headers, body, streams=streams)
            try:
                async with contextlib.aclosing(replies):
                    async for reply in replies:
                        interface.url = url
                        yield reply
            except NoJsonRpc:
                if self.status in _WRONG_PATH and url != urls[-1]:
                    continue
                if self.status in (*_WRONG_PATH, *BAD_GATEWAY):
                    self._upstream.invalidate()
                raise
            except (Unreachable, ExchangeFailed):
                self._upstream.invalidate()
                raise
            return


def _with_whole_urls(card: Message, home: httpx.URL) -> Message:
    """Some cards give only a path for their URL, or leave it empty."""

    def mended(entry: Any) -> Any:
        url = entry.get("url") if isinstance(entry, dict) else None
        if not isinstance(url, str) or not re.fullmatch(r"(/(?!/)[!-~]{0,2000})?", url):
            return entry
        return entry | {"url": str(home.join(url))}

    lists = {
        key: list(map(mended, value))
        for key, value in card.items()
        if key.lower().endswith("interfaces") and isinstance(value, list)
    }
    whole: Message = mended(card | lists)
    return whole
