"""The HTTP client, for describing a server and for calling it.

Credentials go only to the origin that the user named. No cookie is kept, a reply's size is
bounded, and no error quotes a header or a URL's password or query.

It is httpx, although two others take a fifth of its CPU for a request, or less. nats-py imports
aiohttp wherever that is installed, which would slow the start of every agent. pyreqwest refuses
the self-signed certificates that `openssl req -x509` makes, even when told to trust them.
"""

import base64
import contextlib
import os
import re
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import lru_cache
from typing import Final

import httpx
import socksio

from capneg._messages import printable
from capneg._readers import read_events
from capneg._upstream.errors import ErrorAnswer, ExchangeFailed, Unreachable, Unusable
from capneg._upstream.jsonrpc import MAX_MESSAGE_BYTES, Message, read_leniently
from capneg._urls import check_way_for_credentials, parse_url, proxy_for

EVENT_STREAM: Final = "text/event-stream"
MAX_REDIRECTS: Final = 5

_CONNECT_SECONDS: Final = 10
_MAX_UNDECODED_BYTES: Final = 1 << 20
_IDLE_SECONDS: Final = 2
_SECRET_HEADERS: Final = ("authorization", "capneg-grant")
_USUAL_HEADERS: Final = {
    "accept": "*/*",
    "accept-encoding": "identity",
    "user-agent": f"python-httpx/{httpx.__version__}",
}
_END_OF_EVENT: Final = re.compile(rb"\r\n\r\n|\n\n|\r\r")


class HttpResponse:
    """A response whose body is read once, by one of its methods."""

    def __init__(self, response: httpx.Response, url: httpx.URL) -> None:
        self._response = response
        self.url = url
        self.status = response.status_code
        self.is_success = response.is_success
        self.is_event_stream = self.header("content-type").lower().startswith(EVENT_STREAM)

    def header(self, name: str) -> str:
        return str(self._response.headers.get(name, ""))

    def refusal(self, reply: Message | None = None) -> ErrorAnswer:
        hint = "; give credentials with --header" if self.status in (401, 403) else ""
        problem = f"the server answered HTTP {self.status}, with no reply"
        detail = f"answered HTTP {self.status}{hint}"
        return ErrorAnswer(problem, detail, status=self.status, reply=reply)

    async def chunks(self) -> AsyncIterator[bytes]:
        # A server may compress though asked not to. One round of deflate expands a chunk by a
        # bounded factor; other codings, or several in a row, could fill the memory.
        coding = self.header("content-encoding").lower()
        headers = {"content-encoding": coding} if coding in ("gzip", "deflate") else {}
        undecoded = 0

        async def raw() -> AsyncIterator[bytes]:
            nonlocal undecoded
            async for chunk in self._response.aiter_raw():
                # zlib keeps all that follows the end of its stream, and gives nothing back.
                if undecoded > _MAX_UNDECODED_BYTES:
                    raise Unusable("the upstream's compressed reply goes on past its end")
                undecoded += len(chunk)
                yield chunk

        with _translating_errors():
            async for chunk in httpx.Response(200, headers=headers, content=raw()).aiter_bytes():
                undecoded = 0
                yield chunk

    async def read(self) -> bytes:
        body = bytearray()
        async for chunk in self.chunks():
            body += chunk
            _check_size(body)
        return bytes(body)

    async def events(self) -> AsyncIterator[tuple[str, str]]:
        """The name and the data of each server-sent event."""
        unread = bytearray()
        async for chunk in self.chunks():
            searched = max(0, len(unread) - 3)
            unread += chunk
            while end := _END_OF_EVENT.search(unread, searched):
                text, searched = unread[: end.start()], 0
                del unread[: end.end()]
                for event in _events_in(text):
                    yield event
            _check_size(unread)
        for event in _events_in(unread):
            yield event

    async def messages(self) -> AsyncIterator[Message]:
        """The JSON-RPC messages of the body, which may be one value or a stream of events."""
        if not self.is_event_stream:
            for message in read_leniently(await self.read()):
                yield message
            return
        async for name, data in self.events():
            for message in read_leniently(data) if name == "message" else ():
                yield message


class HttpClient:
    """For the server at one URL. `headers` are its credentials, as are the URL's own."""

    def __init__(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        given = parse_url(url, "the upstream")
        self.url = given.copy_with(userinfo=b"", fragment=None)
        self.name = shown(given)
        """Safe to show to the operator. A gateway's callers are not told it."""
        self._credentials = _basic_authorization(given) | _lowered(headers or {})
        self._pool = _Pool(self.url)
        if self._credentials or given.query:
            self.check_way_for_credentials()

    def check_way_for_credentials(self) -> None:
        """Raise `InvalidInput` if a proxy could read what is sent."""
        check_way_for_credentials(self.url, self._pool.proxy)

    def is_same_origin(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) == (self.url.scheme, self.url.netloc)

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        url: httpx.URL | None = None,
        *,
        may_leave_origin: bool = False,
        caller: object = None,
    ) -> AsyncIterator[HttpResponse]:
        """The response, with its body unread. A redirect is followed with the same request.

        `may_leave_origin` is for a public document: a redirect to another origin is then followed
        too, with none of the headers. A connection is used again only for an equal `caller`, so
        that a faulty server's extra response cannot reach another.
        """
        url = url or self.url
        if not self.is_same_origin(url):
            raise Unusable("the upstream names an address at another origin")
        typed = {"content-type": "application/json"} if body else {}
        sent = _USUAL_HEADERS | self._credentials | typed | _lowered(headers)
        if sent.keys() & _SECRET_HEADERS:
            self.check_way_for_credentials()
        for _ in range(MAX_REDIRECTS + 1):
            async with self._send(method, url, sent, body, caller) as response:
                if (target := _redirect_target(method, response)) is None:
                    yield response
                    return
            problem, where = "the upstream redirects to another origin", shown(target)
            if target.scheme not in ("https", url.scheme):
                raise Unusable(problem, f"redirects to {where}, which is not HTTPS")
            if not (may_leave_origin or self.is_same_origin(target)):
                raise Unusable(problem, f"redirects to {where}; name that URL if you trust it")
            url = target
        detail = f"redirects more than {MAX_REDIRECTS} times"
        raise Unusable(f"the upstream {detail}", detail)

    async def aclose(self) -> None:
        await self._pool.aclose()

    @contextlib.asynccontextmanager
    async def _send(
        self,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        body: bytes | None,
        caller: object,
    ) -> AsyncIterator[HttpResponse]:
        async with contextlib.AsyncExitStack() as stack:
            pool = self._pool
            if not self.is_same_origin(url):
                pool, headers = _Pool(url), _USUAL_HEADERS | {"accept": headers["accept"]}
                stack.push_async_callback(pool.aclose)
            transport = await stack.enter_async_context(pool.borrow(caller))
            with _translating_errors():
                request = httpx.Request(method, url, headers=headers, content=body)
                request.extensions["timeout"] = {"connect": _CONNECT_SECONDS}
                raw = await transport.handle_async_request(request)
            stack.push_async_callback(raw.aclose)
            yield (response := HttpResponse(raw, url))
            # A body that is left unread, even an empty one, costs the connection.
            if response.header("content-length") == "0" and not raw.is_stream_consumed:
                await response.read()


class _Pool:
    """Connections to one origin, each in an httpx transport of its own.

    One shared transport would look through all its connections for every request, which makes a
    request several times dearer when fifty run at once.
    """

    def __init__(self, origin: httpx.URL) -> None:
        self.proxy = proxy_for(origin)
        settings = map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR"))
        self._tls = _tls_context(origin.scheme, *settings)
        self._idle: deque[tuple[float, httpx.AsyncHTTPTransport, object]] = deque()
        """With the time and the caller of its last use, the oldest first."""
        self._all: set[httpx.AsyncHTTPTransport] = set()

    @contextlib.asynccontextmanager
    async def borrow(self, caller: object) -> AsyncIterator[httpx.AsyncHTTPTransport]:
        while self._idle and self._idle[0][0] < time.monotonic() - _IDLE_SECONDS:
            await self._discard(self._idle.popleft()[1])
        if found := next((each for each in reversed(self._idle) if each[2] == caller), None):
            self._idle.remove(found)
            transport = found[1]
        else:
            transport = httpx.AsyncHTTPTransport(verify=self._tls, proxy=self.proxy)
        self._all.add(transport)
        try:
            yield transport
        finally:
            self._idle.append((time.monotonic(), transport, caller))

    async def aclose(self) -> None:
        while self._all:
            await self._discard(next(iter(self._all)))

    async def _discard(self, transport: httpx.AsyncHTTPTransport) -> None:
        self._all.discard(transport)
        await transport.aclose()


def shown(url: httpx.URL) -> str:
    """Without the parts that may be secret."""
    return printable(str(url.copy_with(userinfo=b"", query=None, fragment=None))[:300])


@lru_cache(maxsize=2)
def _tls_context(scheme: str, *_settings: str | None) -> ssl.SSLContext:
    """Loading the authorities is slow, so it is done once, and not for plain HTTP."""
    if scheme == "https":
        return httpx.create_ssl_context()
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _redirect_target(method: str, response: HttpResponse) -> httpx.URL | None:
    # 303 says that a POST has been carried out, so that must not be sent again.
    statuses = (301, 302, 303, 307, 308) if method == "GET" else (301, 302, 307, 308)
    if response.status not in statuses or not response.header("location"):
        return None
    return parse_location(response.url, response.header("location"))


def parse_location(base: httpx.URL, reference: str) -> httpx.URL:
    """An address that a server names. Its password, if any, is not used."""
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        url = base.join(reference.strip()).copy_with(userinfo=b"", fragment=None)
        if 0 < (url.port or 1) < 1 << 16:
            return url
    raise ExchangeFailed("the upstream names an address that is no URL")


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    """Only a failure to connect is quoted, to the operator. Any other could quote a header."""
    try:
        yield
    except (httpx.HTTPError, socksio.SOCKSError, OSError, UnicodeError) as error:
        kind = "ProxyError" if isinstance(error, socksio.SOCKSError) else type(error).__name__
        problem = f"the upstream cannot be reached, or broke off ({kind})"
        if isinstance(
            error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError | socksio.SOCKSError
        ):
            cause = printable(str(error)[:200]) or kind
            raise Unreachable(problem, f"cannot be reached: {cause}") from None
        raise ExchangeFailed(problem, f"the exchange broke off ({kind})") from None


def _events_in(data: bytearray) -> Iterator[tuple[str, str]]:
    # Not `splitlines`, which also ends a line at U+2028, and JSON may hold that.
    lines = re.split("\r\n|[\r\n]", data.decode("utf-8-sig", "replace"))
    return ((event.name, event.data) for event in read_events(lines))


def _check_size(data: bytearray) -> None:
    if len(data) > MAX_MESSAGE_BYTES:
        problem = f"reply is larger than {MAX_MESSAGE_BYTES >> 20} MiB"
        raise Unusable(f"the upstream's {problem}", f"a {problem}")


def _basic_authorization(url: httpx.URL) -> dict[str, str]:
    pair = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    return {"authorization": f"Basic {pair}"} if url.userinfo else {}


def _lowered(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()}
