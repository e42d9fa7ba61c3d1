"""Reach a descriptor's endpoint without being steered by it.

The URL is the provider's own word. Until the server there names that provider as its owner, or the
operator does, it gets one anonymous GET of a fixed file, and no grant, credential or call.
"""

import contextlib
from collections.abc import AsyncIterator, Mapping
from copy import copy

from capneg import Grant, InvalidInput
from capneg._gateway import OWNER_PATH
from capneg._upstream import Destination, ErrorAnswer, HttpClient, Unusable, fetch_json
from capneg._urls import parse_url
from capneg_ops.probe.survey import NotProbed, Survey

KnownEndpoints = Mapping[tuple[str, str], Mapping[str, str]]
"""Each provider and URL that the operator has paired, with the headers to send there."""


class OwnEndpoint(Destination):
    """One that is known to be the provider's."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.http = HttpClient(url, headers)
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
    endpoint = OwnEndpoint(url, headers or {})
    async with contextlib.aclosing(endpoint.http):
        yield endpoint


async def _check_owner(survey: Survey, url: str) -> None:
    given, owner = parse_url(url, "URL"), None
    path = given.raw_path.partition(b"?")[0].rstrip(b"/") + OWNER_PATH.encode()
    file = given.copy_with(userinfo=b"", raw_path=path, fragment=None)
    async with contextlib.aclosing(HttpClient(str(file))) as http:
        try:
            owner = await fetch_json(http, http.url)
        except ErrorAnswer as refusal:
            if refusal.is_overload:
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
