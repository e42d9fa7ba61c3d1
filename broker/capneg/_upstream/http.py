"""The HTTP client, for describing a server and for calling it.

Credentials go only to the origin that the user named. Cookies are kept only in a caller's own jar,
a reply's size is bounded, and no error quotes a header or a URL's password or query.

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
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import lru_cache
from http import HTTPStatus
from typing import Final

import httpx
import socksio
from cachetools import LRUCache

from capneg._messages import printable
from capneg._readers import describe_error, read_events
from capneg._upstream.errors import BrokeOff, ErrorAnswer, ExchangeFailed, Unreachable, Unusable
from capneg._upstream.jsonrpc import (
    MAX_MESSAGE_BYTES,
    TOO_LARGE,
    Frame,
    Framer,
    Message,
    encode,
    read_leniently,
)
from capneg._urls import check_way_for_credentials, parse_url, proxy_for

EVENT_STREAM: Final = "text/event-stream"
MAX_REDIRECTS: Final = 5

_CONNECT_SECONDS: Final = 10
_MAX_UNDECODED_BYTES: Final = 1 << 20
_IDLE_SECONDS: Final = 1.5
"""Less than the shortest time for which common servers keep a connection."""
_SETTLING_SECONDS: Final = 0.25
_MOST_COOKIES: Final = 200
_SECRET_HEADERS: Final = ("authorization", "capneg-grant")
_USUAL_HEADERS: Final = {
    "accept": "*/*",
    "accept-encoding": "identity",
    "user-agent": f"python-httpx/{httpx.__version__}",
}
_END_OF_EVENT: Final = re.compile(rb"\n[\r\n]|\r\r")


class HttpResponse:
    """A response whose body is read once, by one of its methods."""

    def __init__(self, response: httpx.Response, url: httpx.URL) -> None:
        self._response = response
        self.url = url
        self.status = response.status_code
        self.is_success = response.is_success
        self._headers = dict(response.headers.items())
        self.is_event_stream = self.header("content-type").lower().startswith(EVENT_STREAM)
        self.is_empty = (
            self.status == httpx.codes.NO_CONTENT or self.header("content-length") == "0"
        )
        self.last_event_id: str | None = None
        """That of the last whole event that named one."""
        self.retry_seconds: float | None = None
        """How long the stream asks its client to wait before it connects again."""

    def header(self, name: str) -> str:
        return self._headers.get(name.lower(), "")

    def refusal(self, reply: Message | None = None) -> ErrorAnswer:
        said = f" with the {describe_error(reply.get('error'))}" if reply else ""
        hint = "; give credentials with --header" if self.status in (401, 403) else ""
        if (wait := _seconds_until(self.header("retry-after"))) is not None:
            hint += f"; it asks to wait {wait:.0f} s"
        problem = f"the server answered HTTP {self.status}{said or ', with no reply'}"
        detail = f"answered HTTP {self.status}{said}{hint}"
        return ErrorAnswer(problem, detail, status=self.status, reply=reply, asked_wait=wait)

    async def chunks(self) -> AsyncIterator[bytes]:
        # A server may compress though asked not to. One round of deflate expands a chunk by a
        # bounded factor; other codings, or several in a row, could fill the memory.
        coding = self.header("content-encoding").lower().removeprefix("x-")
        if coding in ("br", "zstd"):
            raise Unusable(f"the upstream's reply is compressed with {coding}, though asked not to")
        undecoded = 0

        async def raw() -> AsyncIterator[bytes]:
            nonlocal undecoded
            async for chunk in self._response.aiter_raw():
                # zlib keeps all that follows the end of its stream, and gives nothing back.
                if undecoded > _MAX_UNDECODED_BYTES:
                    raise Unusable("the upstream's compressed reply goes on past its end")
                undecoded += len(chunk)
                yield chunk

        chunks = raw()
        if coding in ("gzip", "deflate"):
            headers = {"content-encoding": coding}
            chunks = httpx.Response(200, headers=headers, content=chunks).aiter_bytes()
        with _translating_errors():
            async for chunk in chunks:
                undecoded = 0
                yield chunk

    async def read(self) -> bytes:
        body = bytearray()
        async for chunk in self.chunks():
            body += chunk
            if len(body) > MAX_MESSAGE_BYTES:
                raise _too_large()
        return bytes(body)

    async def events(self, *, is_shared: bool = False) -> AsyncIterator[tuple[str, str]]:
        """The name and the data of each server-sent event that has any.

        One that is too large is an error, unless the stream `is_shared` by several requests. It is
        then passed over, and what `read_leniently` makes of it stands in.
        """
        framer = Framer(_END_OF_EVENT)
        async for chunk in self.chunks():
            for frame in framer.feed(chunk):
                if frame.is_clipped and not is_shared:
                    raise _too_large()
                for event in self._events_in(frame, is_whole=True):
                    yield event
            if framer.is_clipping and not is_shared:
                raise _too_large()
        for event in self._events_in(framer.rest(), is_whole=False):
            yield event

    async def messages(self, *, is_shared: bool = False) -> AsyncIterator[Message]:
        """The JSON-RPC messages of the body, which may be one value or a stream of events."""
        if not self.is_event_stream:
            for message in read_leniently(await self.read()):
                yield message
            return
        async for name, data in self.events(is_shared=is_shared):
            for message in read_leniently(data) if name == "message" else ():
                yield message

    def _events_in(self, frame: Frame, *, is_whole: bool) -> Iterator[tuple[str, str]]:
        for event in read_events(frame.data.decode("utf-8-sig", "replace")):
            if event.id is not None and is_whole:
                self.last_event_id = event.id
            if event.retry is not None and is_whole:
                self.retry_seconds = event.retry / 1000
            if frame.is_clipped:
                yield event.name, encode(read_leniently(event.data, is_clipped=True)).decode()
            elif event.data:
                yield event.name, event.data


class HttpClient:
    """For the server at one URL. `headers` are its credentials, as are the URL's own.

    `ca` is the server's authority as PEM, in place of the usual ones.
    """

    def __init__(
        self, url: str, headers: Mapping[str, str] | None = None, *, ca: str | None = None
    ) -> None:
        given = parse_url(url, "the upstream")
        self.url = given.copy_with(userinfo=b"", fragment=None)
        self.name = shown(given)
        """Safe to show to the operator. A gateway's callers are not told it."""
        self._credentials = _basic_authorization(given) | _lowered(headers or {})
        self._usual_redirects: LRUCache[httpx.URL, httpx.URL] = LRUCache(2 * MAX_REDIRECTS)
        self._origin = self.url.scheme, self.url.netloc
        self._pool = _Pool(self.url, ca)
        if self._credentials or given.query:
            self.check_way_for_credentials()

    def check_way_for_credentials(self) -> None:
        """Raise `InvalidInput` if a proxy could read what is sent."""
        check_way_for_credentials(self.url, self._pool.proxy)

    def is_same_origin(self, url: httpx.URL) -> bool:
        """HTTPS at the same host counts too, where both use their scheme's own port."""
        if url is self.url:
            return True
        is_upgrade = url.scheme == "https" and self.url.port is None
        return url.netloc == self.url.netloc and (url.scheme == self.url.scheme or is_upgrade)

    def check_address(self, url: httpx.URL, redirected_from: httpx.URL | None = None) -> None:
        """A subclass may raise, to keep to less than the origin."""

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
        cookies: httpx.Cookies | None = None,
        is_repeatable: bool = False,
    ) -> AsyncIterator[HttpResponse]:
        """The response, with its body unread. A redirect is followed with the same request.

        `may_leave_origin` is for a public document: a redirect to another origin is then followed
        too, with none of the headers. A connection is used again only for an equal `caller`, so
        that a faulty server's extra response cannot reach another. A request that `is_repeatable`,
        as every GET is, is sent again if a kept connection turns out to be closed.
        """
        url = url or self.url
        self.check_address(url)
        if not self.is_same_origin(url):
            raise Unusable("the upstream names an address at another origin")
        typed = {"content-type": "application/json"} if body else {}
        sent = _USUAL_HEADERS | self._credentials | typed | _lowered(headers)
        if sent.keys() & _SECRET_HEADERS:
            self.check_way_for_credentials()
        is_repeatable = is_repeatable or method == "GET"
        for _ in range(MAX_REDIRECTS + 1):
            request = self._request(method, url, sent, body, cookies)
            async with self._send(request, caller, cookies, is_repeatable) as response:
                if (target := _redirect_target(method, response)) is None:
                    yield response
                    return
            self.check_address(target, url)
            if is_repeatable:
                self._usual_redirects[url] = target
            elif response.status == HTTPStatus.FOUND and self._usual_redirects.get(url) != target:
                # Some servers say so of a request that they have carried out.
                raise ExchangeFailed("the upstream answered HTTP 302, and may have run the call")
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

    def _request(
        self,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        body: bytes | None,
        cookies: httpx.Cookies | None,
    ) -> httpx.Request:
        if not self.is_same_origin(url):
            headers, cookies = _USUAL_HEADERS | {"accept": headers["accept"]}, None
        with _translating_errors():
            request = httpx.Request(method, url, headers=headers, content=body)
            if cookies:
                given = request.headers.pop("cookie", "")
                cookies.set_cookie_header(request)
                if both := "; ".join(filter(None, [given, request.headers.get("cookie")])):
                    request.headers["cookie"] = both
        request.extensions["timeout"] = {"connect": _CONNECT_SECONDS}
        return request

    @contextlib.asynccontextmanager
    async def _send(
        self,
        request: httpx.Request,
        caller: object,
        cookies: httpx.Cookies | None,
        is_repeatable: bool,
    ) -> AsyncIterator[HttpResponse]:
        async with contextlib.AsyncExitStack() as stack:
            pool, url = self._pool, request.url
            if (url.scheme, url.netloc) != self._origin:
                stack.push_async_callback((pool := _Pool(url)).aclose)
            raw = await stack.enter_async_context(pool.send(request, caller, is_repeatable))
            if cookies is not None and "set-cookie" in raw.headers and len(cookies) < _MOST_COOKIES:
                raw.request = request
                cookies.extract_cookies(raw)
            yield (response := HttpResponse(raw, url))
            # A body that is left unread, even an empty one, costs the connection.
            if response.is_empty and not raw.is_stream_consumed:
                await response.read()


@dataclass(eq=False)
class _Connection:
    transport: httpx.AsyncHTTPTransport
    caller: object
    idle_since: float = 0
    socket: object = None
    """What carried its last response. The transport replaces one that it finds closed."""


class _Pool:
    """Connections to one origin, each in an httpx transport of its own, and as many as are needed.

    One shared transport would look through all its connections for every request, which makes a
    request several times dearer when fifty run at once.

    Some servers close a connection after a response and do not say so. A request that is sent just
    then fails, and nothing shows whether it ran. So one that cannot be repeated takes a connection
    that was used a moment ago only if the server is known to keep them.
    """

    def __init__(self, origin: httpx.URL, ca: str | None = None) -> None:
        self.proxy = proxy_for(origin)
        settings = map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR"))
        self._tls = _tls_context(origin.scheme, ca, *settings)
        self._idle: deque[_Connection] = deque()
        """The oldest first."""
        self._all: set[_Connection] = set()
        self._settling = _SETTLING_SECONDS
        """How long a connection must be idle before it is trusted with such a request."""

    @contextlib.asynccontextmanager
    async def send(
        self, request: httpx.Request, caller: object, is_repeatable: bool
    ) -> AsyncIterator[httpx.Response]:
        connection = await self._borrow(caller, 0 if is_repeatable else self._settling)
        try:
            with _translating_errors():
                response = await self._exchange(connection, request, is_repeatable)
            async with contextlib.aclosing(response):
                yield response
        finally:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)

    async def aclose(self) -> None:
        while self._all:
            await self._discard(next(iter(self._all)))

    async def _borrow(self, caller: object, least_idle: float) -> _Connection:
        now = time.monotonic()
        while self._idle and self._idle[0].idle_since < now - _IDLE_SECONDS:
            await self._discard(self._idle.popleft())
        for each in reversed(self._idle):
            if each.caller == caller and each.idle_since + least_idle <= now:
                self._idle.remove(each)
                return each
        new = _Connection(httpx.AsyncHTTPTransport(verify=self._tls, proxy=self.proxy), caller)
        self._all.add(new)
        return new

    async def _exchange(
        self, connection: _Connection, request: httpx.Request, is_repeatable: bool
    ) -> httpx.Response:
        kept, connection.socket = connection.socket, None
        try:
            response = await connection.transport.handle_async_request(request)
        except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError):
            if kept is None:
                raise
            self._settling = _IDLE_SECONDS if is_repeatable else _SETTLING_SECONDS
            if not is_repeatable:
                raise
            response = await connection.transport.handle_async_request(request)
        connection.socket = response.extensions.get("network_stream")
        if connection.socket is kept:
            self._settling = 0
        return response

    async def _discard(self, connection: _Connection) -> None:
        self._all.discard(connection)
        await connection.transport.aclose()


def shown(url: httpx.URL) -> str:
    """Without the parts that may be secret."""
    return printable(str(url.copy_with(userinfo=b"", query=None, fragment=None))[:300])


@lru_cache(maxsize=16)
def _tls_context(scheme: str, ca: str | None, *_settings: str | None) -> ssl.SSLContext:
    """Loading the authorities is slow, so it is done once, and not for plain HTTP."""
    if scheme == "https":
        return ssl.create_default_context(cadata=ca) if ca else httpx.create_ssl_context()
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
        failure = BrokeOff if isinstance(error, httpx.TransportError | OSError) else ExchangeFailed
        raise failure(problem, f"the exchange broke off ({kind})") from None


def _seconds_until(retry_after: str) -> float | None:
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", retry_after):
        return float(retry_after)
    try:
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _too_large() -> Unusable:
    return Unusable(f"the upstream's reply is {TOO_LARGE}", f"a reply is {TOO_LARGE}")


def _basic_authorization(url: httpx.URL) -> dict[str, str]:
    pair = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    return {"authorization": f"Basic {pair}"} if url.userinfo else {}


def _lowered(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()}
