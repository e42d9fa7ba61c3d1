"""Reach a descriptor's endpoint without being steered by it.

The URL is the provider's own word. Until the server there names that provider as its owner, or the
operator does, it gets one anonymous GET of a fixed file, and no grant, credential or call.
"""

import contextlib
from collections.abc import AsyncIterator, Mapping
from copy import copy

import httpx

from capneg import Grant, InvalidInput
from capneg._gateway import OWNER_PATH
from capneg._upstream import (
    CARD_PATHS,
    Destination,
    ErrorAnswer,
    ExchangeFailed,
    HttpClient,
    Unusable,
    fetch_json,
    shown,
)
from capneg._urls import parse_url
from capneg_ops.probe.survey import NotProbed, Survey, is_server_error

KnownEndpoints = Mapping[tuple[str, str], Mapping[str, str]]
"""Each provider and URL that the operator has paired, with the headers to send there."""


class _ConfinedClient(HttpClient):
    """One host may serve several providers, so only this very path is known to be the provider's.

    A server that the operator `has_paired` may also name another for its messages, as SSE's do.
    """

    def __init__(self, url: str, headers: Mapping[str, str], *, has_paired: bool = False) -> None:
        super().__init__(url, headers)
        self._has_paired = has_paired

    def check_address(self, url: httpx.URL, redirected_from: httpx.URL | None = None) -> None:
        path, own = url.path.rstrip("/"), self.url.path.rstrip("/")
        if source := redirected_from:
            is_own = (path, url.query) == (source.path.rstrip("/"), source.query)
        else:
            is_own = (
                self._has_paired
                or path == own
                or not {path, path.removeprefix(own)}.isdisjoint(CARD_PATHS)
            )
        if not (is_own and self.is_same_origin(url)):
            raise ExchangeFailed(f"it leads to {shown(url)}, which is not known to be its own")


class OwnEndpoint(Destination):
    """One that is known to be the provider's."""

    def __init__(self, url: str, headers: Mapping[str, str], *, has_paired: bool) -> None:
        self.http = _ConfinedClient(url, headers, has_paired=has_paired)
        self._grant: Grant | None = None
        self._url = url
        self._has_own_credentials = "authorization" in headers or bool(parse_url(url, "").userinfo)

    def under(self, grant: Grant) -> "OwnEndpoint":
        """The same, sending that grant with each request."""
        granted = copy(self)
        granted._grant = grant
        return granted

    async def server(self) -> HttpClient:
        return self.http

    async def credentials(self, server: HttpClient, method: str) -> Mapping[str, str]:
        if self._grant is None or self._has_own_credentials:
            return {}
        return self._grant.headers(method, self._url)


@contextlib.asynccontextmanager
async def opened(survey: Survey, url: str, known: KnownEndpoints) -> AsyncIterator[OwnEndpoint]:
    """Raises NotProbed if nobody says whose it is, and an `Error` if it is dead or another's."""
    try:
        parse_url(url, "URL")
    except InvalidInput:
        raise NotProbed("only http and https are probed") from None
    if (headers := known.get((survey.offer.agent, url))) is None:
        await _check_owner(survey, url)
    endpoint = OwnEndpoint(url, headers or {}, has_paired=headers is not None)
    async with contextlib.aclosing(endpoint.http):
        yield endpoint


async def _check_owner(survey: Survey, url: str) -> None:
    given, owner = parse_url(url, "URL"), None
    path = given.raw_path.partition(b"?")[0].rstrip(b"/") + OWNER_PATH.encode()
    file = given.copy_with(userinfo=b"", raw_path=path, fragment=None)
    async with contextlib.aclosing(_ConfinedClient(str(file), {})) as http:
        try:
            owner = await fetch_json(http, http.url)
        except ErrorAnswer as refusal:
            if is_server_error(refusal):
                raise
        except (InvalidInput, Unusable):
            pass
    if not (isinstance(owner, dict) and "agent" in owner):
        raise NotProbed(
            f"it names no owner at {OWNER_PATH}; "
            f"if it is {survey.offer.agent}'s, say so with --endpoint"
        )
    if (owner.get("issuer"), owner["agent"]) != (survey.agent.issuer, survey.offer.agent):
        raise Unusable("it belongs to another provider")
