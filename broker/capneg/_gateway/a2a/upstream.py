"""The agent behind the proxy, as its card last described it. Calls wait while that is stale."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import httpx

from capneg._gateway.a2a import protocol
from capneg._gateway.a2a.cards import Card, card_in, fetch_card
from capneg._gateway.a2a.media import members_of
from capneg._gateway.a2a.protocol import BINDING, CURRENT, VERSIONS, dialect_of
from capneg._gateway.a2a.relay import Relay
from capneg._readers import Origin, members, spelled
from capneg._upstream import CARD_PATHS, METHOD_NOT_FOUND, HttpClient, Message, Unusable, encode
from capneg._urls import parse_url
from capneg_schemas.errors import Error, InvalidInput, Unavailable

_PATIENCE_SECONDS: Final = 10
_RETRY_SECONDS: Final = 0.5
_HAS_NONE: Final = (protocol.NO_EXTENDED_CARD, protocol.OPERATION_UNSUPPORTED, METHOD_NOT_FOUND)

_log = logging.getLogger("capneg")


class Interface(NamedTuple):
    url: httpx.URL
    tenant: str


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
        """After a failed call: the agent may come back as another version, with more skills."""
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
        self._offer, self._is_stale = offer, False
        return offer

    async def ask(
        self, card: Card, version: str, interface: Interface, method: str, params: Message
    ) -> Message:
        """The reply to a request of the proxy's own. HTTP 401 and 403 become error replies."""
        headers = protocol.headers_for(version, card.required_extensions, streams=False)
        stated = params | ({"tenant": interface.tenant} if interface.tenant else {})
        body = encode({"jsonrpc": "2.0", "id": 0, "method": method, "params": stated})
        relay = Relay(self.http, interface.url, headers)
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
                card = Card.read(data, self._origin, self.hosts).with_outputs(self._output_types)
                interfaces = self._interfaces(data, card)
                # The card at the root may be that of another agent on the same host.
                if path in paths or any(
                    r.url.path.rstrip("/") == base for r in interfaces.values()
                ):
                    return AgentOffer(card, await self._whole(card, interfaces), interfaces)
        raise self._origin.error("has no A2A agent card", code="unknown_format")

    async def _card_at(self, url: httpx.URL) -> Message | None:
        try:
            return await fetch_card(self.http, url)
        except Unusable as error:
            self._origin.warn(f"{url.path}: {error.detail}")
            return None

    def _interfaces(self, data: Message, card: Card) -> dict[str, Interface]:
        interfaces: dict[str, Interface] = {}
        for endpoint in card.fields["endpoints"]:
            version = dialect_of(endpoint["version"])
            if (
                version
                and version not in interfaces
                and endpoint["options"]["transport"] == BINDING
            ):
                tenant = self._tenant(data, endpoint["url"]) if version == CURRENT else ""
                interfaces[version] = Interface(self._at_own_origin(endpoint["url"]), tenant)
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

    def _at_own_origin(self, url: str) -> httpx.URL:
        """A card gives the path. It cannot send calls, and the credentials, to another host."""
        given = self.http.url
        try:
            stated = parse_url(url if "//" in url else f"http://{url}", "url")
        except InvalidInput:
            raise self._origin.error("its card's URL for JSON-RPC is not HTTP") from None
        if (stated.scheme, stated.netloc) != (given.scheme, given.netloc):
            self._origin.warn("its card names another origin; only the path is taken from there")
        found = given.copy_with(raw_path=stated.raw_path)
        return found if found.query else found.copy_with(query=given.query or None)

    async def _whole(self, card: Card, interfaces: dict[str, Interface]) -> Card:
        """Add the extended card's skills, since a message can reach those too."""
        if protocol.EXTENDED_CARD not in card.features:
            return card
        version, interface = next(iter(interfaces.items()))
        reply = await self.ask(card, version, interface, protocol.CARD_METHODS[version], {})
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
