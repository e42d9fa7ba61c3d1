"""Call the HTTP server behind a gateway. No redirect is followed, and no cookie is kept."""

import contextlib
import ipaddress
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Final

import httpx

from capneg._gateway.jsonrpc import MAX_MESSAGE_BYTES, Message, read_leniently
from capneg._live.web import credentials, is_event_stream, shown
from capneg._readers.events import read_events
from capneg_schemas.errors import InvalidInput, Unavailable

_CONNECT_SECONDS: Final = 10
_END_OF_EVENT: Final = re.compile(rb"\r\n\r\n|\n\n|\r\r")


class Remote:
    """`headers` are the upstream's credentials. No header of a caller's is passed on unasked."""

    def __init__(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        given = parse_url(url, "the upstream")
        self.url = given.copy_with(userinfo=b"", fragment=None)
        self.name = shown(given)
        """Safe to show to the operator. Callers are not told it."""
        self._client = httpx.AsyncClient(
            headers={"accept-encoding": "identity", **credentials(given, headers or {})},
            # A cookie would carry one caller's state to the next.
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
            # Loading the authorities is slow, and plain HTTP has no use for them.
            verify=given.scheme == "https" and httpx.create_ssl_context(),
            trust_env=given.host not in ("127.0.0.1", "::1", "localhost"),
        )

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        url: httpx.URL | None = None,
    ) -> AsyncIterator[httpx.Response]:
        """The response, with its body unread. `url` must be at the same origin."""
        target = url or self.url
        if (target.scheme, target.netloc) != (self.url.scheme, self.url.netloc):
            raise Unavailable("the upstream names an address at another origin", code="upstream")
        sent = {"content-type": "application/json", **headers} if body else headers
        with _translating_errors():
            async with self._client.stream(method, target, headers=sent, content=body) as response:
                yield response

    async def close(self) -> None:
        await self._client.aclose()


async def read_all(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        _check_size(body)
    return bytes(body)


async def read_messages(response: httpx.Response) -> AsyncIterator[Message]:
    """The JSON-RPC messages of a reply, which may be one value or a stream of events."""
    if not is_event_stream(response):
        for message in read_leniently(await read_all(response)):
            yield message
        return
    async for name, data in stream_events(response):
        for message in read_leniently(data) if name == "message" else ():
            yield message


async def stream_events(response: httpx.Response) -> AsyncIterator[tuple[str, str]]:
    unread = bytearray()
    async for chunk in response.aiter_bytes():
        searched = max(0, len(unread) - 3)
        unread += chunk
        while end := _END_OF_EVENT.search(unread, searched):
            text = unread[: end.start()].decode("utf-8-sig", "replace")
            unread, searched = unread[end.end() :], 0
            for event in read_events(re.split("\r\n|[\r\n]", text)):
                yield event.name, event.data
        _check_size(unread)


def parse_url(text: str, what: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 1 << 16:
            return url
    raise InvalidInput("is not an http or https URL with a host", field=what, code="usage")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_size(data: bytearray) -> None:
    if len(data) > MAX_MESSAGE_BYTES:
        problem = f"the upstream's reply is larger than {MAX_MESSAGE_BYTES >> 20} MiB"
        raise Unavailable(problem, code="upstream")


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.StreamError) as error:
        # Its text could quote a header.
        problem = f"the upstream cannot be reached, or broke off ({type(error).__name__})"
        raise Unavailable(problem, code="upstream") from None
