"""Reach a provider at one of the replicas that its grant lists.

A call is sent again only if it changes nothing, or if the agent has surely not received it.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Final

from capneg._client import Grant, report_miss
from capneg._gateway.a2a import protocol
from capneg._gateway.a2a.cards import Card, fetch_card
from capneg._gateway.a2a.leases import VersionLeases, endpoints_of
from capneg._gateway.a2a.relay import BAD_GATEWAY, NoJsonRpc, Relay, Replies
from capneg._readers import Origin
from capneg._upstream import CARD_PATHS, ExchangeFailed, HttpClient, Message, Unreachable, Unusable
from capneg_schemas.errors import Error, InvalidInput, Unavailable

NEXT_GRANT_SECONDS: Final = 3.0
"""How long a call waits for a grant that could serve it. httpx gives up after 5 s by default."""

_CARD_SECONDS: Final = 10
_MENDED_BY_RENEWAL: Final = ("expired", "revoked", "skills_unchecked")
"""A replica that has a new skill refuses the grants from before it."""
_AWAY: Final = "away"
_STOPPING: Final = "closed"
_OF_ONE_REPLICA: Final = (*_MENDED_BY_RENEWAL, _STOPPING, "upstream", "unconfirmed", "busy")


class Replicas:
    """It keeps to the one that last answered, whose agent may have the tasks in its memory."""

    def __init__(self) -> None:
        self._clients: dict[str, HttpClient] = {}
        self._open_calls: Counter[str] = Counter()
        self._listed: Sequence[str] = ()
        self.current: str | None = None

    def in_order(self, grant: Grant) -> list[str]:
        return sorted(endpoints_of(grant), key=lambda url: url != self.current)

    def move_on(self, grant: Grant, failed: str) -> None:
        listed = endpoints_of(grant)
        self.current = listed[(listed.index(failed) + 1) % len(listed)]

    @contextlib.asynccontextmanager
    async def client(self, grant: Grant, url: str) -> AsyncIterator[HttpClient]:
        """It is kept for later calls while the latest call's grant lists that replica."""
        if url not in self._clients:
            self._clients[url] = HttpClient(url)
        self._listed = endpoints_of(grant)
        self._open_calls += Counter([url])
        try:
            yield self._clients[url]
        finally:
            self._open_calls -= Counter([url])
            while unused := self._clients.keys() - {*self._listed, *self._open_calls}:
                await self._clients.pop(unused.pop()).aclose()

    async def card(self, grant: Grant) -> Card:
        for replica in self.in_order(grant):
            try:
                async with self.client(grant, replica) as http, asyncio.timeout(_CARD_SECONDS):
                    url = http.url.copy_with(path=http.url.path.rstrip("/") + CARD_PATHS[0])
                    if data := await fetch_card(http, url):
                        return Card.read(data, Origin(http.name, quiet=True))
            except (TimeoutError, InvalidInput, Unusable):
                pass
            except Unavailable as error:
                failure = error
                continue
            problem = f"{grant.provider} shows no card at {http.name}; is it `capneg a2a serve`?"
            failure = Unavailable(problem, code="upstream")
        if isinstance(failure, Unreachable):
            _report_miss(grant)
        raise failure

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].aclose()


class ProviderRelay(Relay):
    def __init__(
        self, replicas: Replicas, leases: VersionLeases, version: str, extensions: Sequence[str]
    ) -> None:
        super().__init__(version, extensions)
        self._replicas = replicas
        self._leases = leases
        self.is_repeatable = False
        """Whether what is sent only reads."""

    async def replies(self, body: bytes, *, streams: bool = False) -> Replies:
        outcome: Message | Error = {}
        failures: dict[str, object] = {}
        async with contextlib.aclosing(self._attempts(failures)) as attempts:
            async for grant, url, can_move in attempts:
                headers = {protocol.CAN_MOVE_HEADER: "yes"} if can_move else {}
                replies = self._post_to(grant, url, headers, body, streams=streams)
                try:
                    outcome = await anext(replies)
                except (Unreachable, ExchangeFailed) as error:
                    if not (self.is_repeatable or isinstance(error, Unreachable)):
                        raise
                    outcome, failures[url] = error, _AWAY
                    continue
                except NoJsonRpc:
                    if self.status in BAD_GATEWAY:
                        self._replicas.move_on(grant, url)
                    raise
                async with contextlib.aclosing(replies):
                    failures[url] = protocol.stable_code(outcome) if self.was_held_back else None
                    if failures[url] not in _OF_ONE_REPLICA:
                        self._replicas.current = url
                        yield outcome
                        async for reply in replies:
                            yield reply
                        return
        if isinstance(outcome, Error):
            if isinstance(outcome, Unreachable):
                _report_miss(grant)
            raise outcome
        yield outcome

    async def _post_to(
        self, grant: Grant, url: str, headers: dict[str, str], body: bytes, *, streams: bool
    ) -> Replies:
        async with self._replicas.client(grant, url) as http:
            headers = grant.headers("POST", url) | headers
            replies = self._post(http, http.url, headers, body, streams=streams)
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    yield reply

    async def _attempts(
        self, failures: dict[str, object]
    ) -> AsyncGenerator[tuple[Grant, str, bool], None]:
        """Each grant and replica to try, and whether another could follow. The caller notes in
        `failures` how each attempt has failed."""
        grant = await self._leases.grant(self.version)
        deadline = time.monotonic() + NEXT_GRANT_SECONDS
        while True:
            failures.clear()
            for url in self._replicas.in_order(grant):
                yield grant, url, True
            # A new grant lists the replicas of the moment.
            renews = any(code in (_AWAY, _STOPPING) for code in failures.values())
            if not (renews or any(code in _MENDED_BY_RENEWAL for code in failures.values())):
                return
            left = deadline - time.monotonic()
            if (later := await self._leases.after(grant, left, renews=renews)) is None:
                break
            grant = later
        # With nowhere else to go, a replica that is stopping is better than none.
        for url in [url for url, code in failures.items() if code == _STOPPING]:
            yield grant, url, False


def _report_miss(grant: Grant) -> None:
    """A message names no skill, but a provider that is at none of its endpoints serves none."""
    if (agreed := grant.decision.agreed) and agreed.skills:
        report_miss(grant, f"skill:{agreed.skills[0]}", is_outage=True)
