"""Serve HTTP with uvicorn, on a socket that is bound beforehand so that its port is known."""

import asyncio
import contextlib
import ipaddress
import logging
import math
import socket
import ssl
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from pathlib import Path
from typing import Final
from urllib.parse import urlsplit

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from capneg._tasks import end
from capneg._upstream import (
    EVENT_STREAM,
    INVALID_REQUEST,
    MAX_MESSAGE_BYTES,
    Fault,
    Message,
    encode,
    failure,
)
from capneg._urls import is_loopback, parse_url
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable

Handler = Callable[[Request], Awaitable[Response]]
ErrorBody = Callable[[Error], object]

_JSON_RPC_ERROR: Final[ErrorBody] = partial(failure, None)
_PARTING_SECONDS: Final = 0.5
_CLOSING_SECONDS: Final = 1
_KEEP_ALIVE_SECONDS: Final = 2.0
"""Well within the 5 s for which httpx waits by default."""
_KEEP_ALIVE: Final = {"type": "http.response.body", "body": b":\n\n", "more_body": True}
_STREAM_HEADERS: Final = {"cache-control": "no-store", "x-accel-buffering": "no"}
_BAD_REQUEST: Final = Response(status_code=400, headers={"connection": "close"})


class Listener:
    """`public_url` is the address that callers use, if a proxy or a name stands in between.

    Beyond loopback it needs TLS: its own, or in front of it. An https `public_url` says that, and
    `behind_tls` says it of a mesh or a tunnel, whose callers use plain URLs.
    """

    def __init__(
        self,
        address: tuple[str, int],
        *,
        public_url: str | None = None,
        tls: tuple[Path, Path] | None = None,
        behind_tls: bool = False,
    ) -> None:
        host, port = address
        self._tls = tls
        self._calls: set[int] = set()
        """The POST requests that are being answered, by the ids of their scopes."""
        self.is_draining = False
        self.has_tasks: Callable[[], bool] = lambda: False
        """Whether there is work that outlasts its request. `drain` waits for that too."""
        self.new_calls_until = math.inf
        """Half way through a drain, by `time.monotonic`. A later call might not finish."""
        self.error_body = _JSON_RPC_ERROR
        """How the listener words a refusal of its own."""
        self._is_drained = False
        if tls:
            _check_certificate(*tls)
        public = None if public_url is None else parse_url(public_url, "--public-url")
        if public and (public.userinfo or public.query or public.fragment):
            problem = "is given to callers, so it can have no password, query or fragment"
            raise InvalidInput(problem, field="--public-url", code="usage")
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server(address, family=family)
        except OSError as error:
            raise InvalidInput(f"cannot listen on {host}:{port}: {error.strerror}") from None
        # asyncio sets this only on sockets that it made. Without it, each reply waits for an ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound, self.port = self._socket.getsockname()[:2]
        if ipaddress.ip_address(bound).is_unspecified and public is None:
            self._socket.close()
            raise InvalidInput(f"{host} is no address to call: give --public-url too", code="usage")
        name = f"[{host}]" if ":" in host else host
        own = f"{'https' if tls else 'http'}://{name}:{self.port}"
        self.url = own if public is None else str(public).rstrip("/")
        """With no slash at its end."""
        if not (is_loopback(bound) or tls or behind_tls or self.url.startswith("https:")):
            self._socket.close()
            problem = (
                f"{host} is open to other machines, and without TLS whoever is on the path can "
                "read and alter requests: give --tls-cert and --tls-key; or if TLS ends in front "
                "of it, an https --public-url or --behind-tls"
            )
            raise InvalidInput(problem, field="--listen", code="usage")

    def close(self) -> None:
        """Free the port, also if nothing was served."""
        self._socket.close()

    def has_foreign_origin(self, request: Request) -> bool:
        """Whether a web page sent it that is neither on this listener's host nor on loopback."""
        own = urlsplit(self.url).hostname
        try:
            hosts = {urlsplit(origin).hostname for origin in request.headers.getlist("origin")}
        except ValueError:
            return True
        return not all(host and (host == own or is_loopback(host)) for host in hosts)

    async def drain(self, seconds: float) -> None:
        """Go on serving until no call is open, or for that long. Then turn all requests away."""
        self.is_draining = True
        self.new_calls_until = time.monotonic() + seconds / 2
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._calls or self.has_tasks():  # noqa: ASYNC110 - tasks have no event
                    await asyncio.sleep(0.05)
        self._is_drained = True
        # A busy client hears that now, and has gone before its connection is closed under a call.
        await asyncio.sleep(_PARTING_SECONDS)

    def never_wait_for(self, scope: Scope) -> None:
        """`drain` leaves this request out, as it does a GET: it is no call, or is over."""
        self._calls.discard(id(scope))

    def routing(
        self, routes: Sequence[Route], otherwise: Response
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Serve the routes while the block lasts. Any other path or method gets `otherwise`."""
        return self.serving(Router([*routes, Route("/{path:path}", otherwise)]))

    def serving(self, app: ASGIApp) -> contextlib.AbstractAsyncContextManager[None]:
        """Run the application while the block lasts."""
        return self._running(app)

    @contextlib.asynccontextmanager
    async def _running(self, app: ASGIApp) -> AsyncIterator[None]:
        async def application(scope: Scope, receive: Receive, send: Send) -> None:
            if self._is_drained:
                await stopping(self.error_body)(scope, receive, send)
                return
            if scope["method"] == "POST":
                self._calls.add(id(scope))
            try:
                # uvicorn would log a traceback for a client that leaves, and for each at shutdown.
                with contextlib.suppress(ClientDisconnect, asyncio.CancelledError):
                    await (_BAD_REQUEST if _is_ambiguous(scope) else app)(scope, receive, send)
            finally:
                self.never_wait_for(scope)

        certificate, key = self._tls or (None, None)
        config = uvicorn.Config(
            application,
            interface="asgi3",
            lifespan="off",
            # Its other parser is faster, but does not bound the size of a request's head.
            http="h11",
            ws="none",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=30,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
            ssl_certfile=certificate,
            ssl_keyfile=key,
        )
        server = _EmbeddedServer(config)
        task = asyncio.create_task(server.serve([self._socket]))
        try:
            yield
        finally:
            server.should_exit = True
            await task


class LocalListener(Listener):
    """For a `connect`, which lends its grant to any program on the machine, but to no web page."""

    def __init__(self, address: tuple[str, int]) -> None:
        if not is_loopback(address[0]):
            problem = "must be a loopback address: whoever reaches it uses the grant"
            raise InvalidInput(problem, field="--listen", code="usage")
        super().__init__(address)
        self._hosts = {self.url.removeprefix("http://"), f"localhost:{self.port}"}

    def serving(self, app: ASGIApp) -> contextlib.AbstractAsyncContextManager[None]:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            is_local = self._is_local(Request(scope))
            await (app if is_local else from_web_page(self.error_body))(scope, receive, send)

        return super().serving(guarded)

    def _is_local(self, request: Request) -> bool:
        """A web page shows itself by its Origin, or after DNS rebinding by its Host."""
        headers = request.headers
        origins = (each.removeprefix("http://") for each in headers.getlist("origin"))
        return (
            headers.get("host", "").lower() in self._hosts
            and self._hosts.issuperset(origins)
            and headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        )


class _EmbeddedServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command handles signals, since it has more than this server to stop."""
        yield


class EventStream(StreamingResponse):
    """Server-sent events. The generator is closed when the client goes away.

    Comments go out between them, so that no client or proxy gives up on a silent stream.
    """

    def __init__(
        self, messages: AsyncGenerator[Message, None], headers: Mapping[str, str] | None = None
    ) -> None:
        self._messages = messages
        events = (b"data: %s\n\n" % encode(message) async for message in messages)
        super().__init__(events, 200, {**_STREAM_HEADERS, **(headers or {})}, EVENT_STREAM)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._messages):
            await super().__call__(scope, receive, send)

    async def stream_response(self, send: Send) -> None:
        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                await send(_KEEP_ALIVE)

        comments = asyncio.create_task(keep_alive())
        try:
            await super().stream_response(send)
        finally:
            comments.cancel()


class JsonOrEventStream(Response):
    """JSON if the reply comes within `seconds` with no message before it, and otherwise a stream.

    A stream costs far more, but shows the client that it was heard, and notices when it leaves.
    """

    def __init__(
        self,
        messages: AsyncGenerator[Message, None],
        seconds: float,
        status_of: Callable[[Message], int],
    ) -> None:
        self._messages = messages
        self._seconds = seconds
        self._status_of = status_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._messages):
            first = asyncio.ensure_future(anext(self._messages, None))
            try:
                await asyncio.wait([first], timeout=self._seconds)
                if first.done() and (reply := first.result()) and "method" not in reply:
                    await json_response(reply, self._status_of(reply))(scope, receive, send)
                else:
                    await EventStream(self._from(first))(scope, receive, send)
            finally:
                if not first.done():
                    await end(first)

    async def _from(self, first: Awaitable[Message | None]) -> AsyncGenerator[Message, None]:
        if message := await first:
            yield message
        async for message in self._messages:
            yield message


async def read_body(request: Request, most: int = MAX_MESSAGE_BYTES) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most:
            problem = f"the message is larger than {most >> 20} MiB"
            raise Fault(INVALID_REQUEST, problem, code="too_large")
    return bytes(body)


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(body), status, headers, "application/json")


def from_web_page(error_body: ErrorBody = _JSON_RPC_ERROR) -> Response:
    denial = Denied("a web page of another origin may not call this", code="foreign_origin")
    return json_response(error_body(denial), 403)


def stopping(error_body: ErrorBody = _JSON_RPC_ERROR) -> Response:
    body = error_body(Unavailable("this replica is stopping", code="closed"))
    headers = {"retry-after": "1", "connection": "close", "capneg-forwarded": "no"}
    return json_response(body, 503, headers)


def _is_ambiguous(scope: Scope) -> bool:
    """Whether a proxy in front might disagree with us about where the request ends."""
    names = {name for name, _ in scope["headers"]}
    return scope["method"] == "CONNECT" or {b"content-length", b"transfer-encoding"} <= names


def _check_certificate(certificate: Path, key: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        problem = f"cannot be used with the key {key}: {error.strerror}"
        raise InvalidInput(problem, source=str(certificate)) from None
