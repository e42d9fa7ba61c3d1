"""The agent behind the proxy, as its card last described it. While that is in doubt, calls wait."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import httpx

from capneg._gateway.a2a import dialects
from capneg._gateway.a2a.cards import CARD_PATHS, Card, card_in, fetch_card
from capneg._gateway.a2a.dialects import BINDING, CURRENT, VERSIONS, dialect_of
from capneg._gateway.a2a.media import members_of
from capneg._gateway.a2a.relay import Relay
from capneg._gateway.jsonrpc import METHOD_NOT_FOUND, Message, encode
from capneg._gateway.remote import Remote
from capneg._readers.a2a.members import members
from capneg._readers.foreign import Origin, spelled
from capneg._urls import parse_url
from capneg_schemas.errors import Error, InvalidInput, Unavailable

_PATIENCE_SECONDS: Final = 10
_RETRY_SECONDS: Final = 0.5
_HAS_NONE: Final = (dialects.NO_EXTENDED_CARD, dialects.OPERATION_UNSUPPORTED, METHOD_NOT_FOUND)

_log = logging.getLogger("capneg")


class Route(NamedTuple):
    url: httpx.URL
    tenant: str


@dataclass(frozen=True)
class Offer:
    """`whole` is the public card, with the skills that only the extended card shows."""

    public: Card
    whole: Card
    routes: dict[str, Route]

    def descriptor(self, name: str, url: str) -> Message:
        card = self.whole
        return {
            "agent": name,
            "version": card.fields["version"],
            "protocols": [{"name": dialects.PROTOCOL, "versions": list(self.routes)}],
            # Every call carries a proof, whether or not a request names that.
            "options": {"transport": [BINDING], "auth": ["dpop", "none"]},
            "features": card.features,
            "constraints": [each for each in card.fields["constraints"] if "needs" in each],
            "skills": card.fields["skills"],
            "endpoints": [{"url": url, "protocol": dialects.PROTOCOL}],
        }


class Upstream:
    """`output_types` are those that the agent sends though its card omits them."""

    def __init__(
        self, remote: Remote, *, output_types: Sequence[str] = (), agent_checks_skills: bool = False
    ) -> None:
        self._output_types = output_types
        self._agent_checks_skills = agent_checks_skills
        self.remote = remote
        self.hosts = [remote.url.netloc.decode()]
        self.changed = asyncio.Event()
        self._origin = Origin(remote.name)
        self._turn = asyncio.Lock()
        self._offer: Offer | None = None
        self._is_in_doubt = True
        self._failed_at: float | None = None

    def doubt(self) -> None:
        """It may come back as another version of itself, with more skills."""
        self._is_in_doubt = True

    async def current(self) -> Offer:
        """However many callers ask, one fetch runs at a time. They are not told why it failed."""
        if self._is_in_doubt:
            async with self._turn:
                failed_at = self._failed_at
                is_due = failed_at is None or time.monotonic() - failed_at > _RETRY_SECONDS
                if self._is_in_doubt and is_due:
                    await self._try_refresh()
        if self._is_in_doubt or self._offer is None:
            raise Unavailable("the agent cannot be reached for now", code="upstream")
        return self._offer

    async def look_again(self) -> Offer | None:
        """The latest that is known."""
        async with self._turn:
            await self._try_refresh()
        return self._offer

    async def refresh(self) -> Offer:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                offer = await self._fetch()
        except TimeoutError:
            raise Unavailable(f"{self.remote.name}: no card within {_PATIENCE_SECONDS} s") from None
        except Unavailable as error:
            raise Unavailable(f"{self.remote.name}: {error}", code=error.code) from None
        if self._offer not in (None, offer):
            self.changed.set()
        self._offer, self._is_in_doubt = offer, False
        return offer

    async def ask(
        self, card: Card, version: str, route: Route, method: str, params: Message
    ) -> Message:
        """A request of the proxy's own. One that HTTP refuses has an error for its reply."""
        headers = dialects.headers_for(version, card.required_extensions, streams=False)
        stated = params | ({"tenant": route.tenant} if route.tenant else {})
        body = encode({"jsonrpc": "2.0", "id": 0, "method": method, "params": stated})
        relay = Relay(self.remote, route.url, headers)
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
            self._is_in_doubt, self._failed_at = True, time.monotonic()
        else:
            if self._failed_at is not None:
                _log.info("%s is back", self.remote.name)
            self._failed_at = None

    async def _fetch(self) -> Offer:
        given = self.remote.url
        base = given.path.rstrip("/")
        paths = [given.path] if base.endswith(".json") else [base + path for path in CARD_PATHS]
        for path in dict.fromkeys([*paths, *CARD_PATHS]):
            if data := await fetch_card(self.remote, given.copy_with(path=path)):
                card = Card.read(data, self._origin, self.hosts).with_outputs(self._output_types)
                routes = self._routes(data, card)
                # The card at the root may be that of another agent on the same host.
                if path in paths or any(r.url.path.rstrip("/") == base for r in routes.values()):
                    return Offer(card, await self._whole(card, routes), routes)
        raise self._origin.error("has no A2A agent card", code="unknown_format")

    def _routes(self, data: Message, card: Card) -> dict[str, Route]:
        routes: dict[str, Route] = {}
        for endpoint in card.fields["endpoints"]:
            version = dialect_of(endpoint["version"])
            if version and version not in routes and endpoint["options"]["transport"] == BINDING:
                tenant = self._tenant(data, endpoint["url"]) if version == CURRENT else ""
                routes[version] = Route(self._at_home(endpoint["url"]), tenant)
        if not routes:
            raise self._origin.error("its card has no URL for A2A 0.3 or 1.0 over JSON-RPC")
        return {version: routes[version] for version in VERSIONS if version in routes}

    def _tenant(self, data: Message, url: str) -> str:
        listed = members(data, self._origin).get("supportedInterfaces")
        for entry in self._origin.entries(listed, "supportedInterfaces"):
            stated = members(entry, self._origin)
            if spelled(stated.get("url")).strip() == url and stated.get("tenant"):
                return spelled(stated["tenant"])
        return ""

    def _at_home(self, url: str) -> httpx.URL:
        """A card gives the path. It cannot send calls, and the credentials, to another host."""
        given = self.remote.url
        try:
            stated = parse_url(url if "//" in url else f"http://{url}", "url")
        except InvalidInput:
            raise self._origin.error("its card's URL for JSON-RPC is not HTTP") from None
        if (stated.scheme, stated.netloc) != (given.scheme, given.netloc):
            self._origin.warn("its card names another origin; only the path is taken from there")
        found = given.copy_with(raw_path=stated.raw_path)
        return found if found.query else found.copy_with(query=given.query or None)

    async def _whole(self, card: Card, routes: dict[str, Route]) -> Card:
        """A message reaches a skill whether or not the public card lists it."""
        if dialects.EXTENDED_CARD not in card.features:
            return card
        version, route = next(iter(routes.items()))
        reply = await self.ask(card, version, route, dialects.CARD_METHODS[version], {})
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
