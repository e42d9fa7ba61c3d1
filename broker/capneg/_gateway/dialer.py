"""Open connections to one origin, directly or through a proxy.

The authorities are those that httpx would choose, since it surveys the same server.
"""

import asyncio
import re
import select
import socket
import ssl
from collections.abc import Mapping
from typing import Final, cast

import aiohappyeyeballs
import httpcore
import httpx
import python_socks
from python_socks.async_.asyncio import Proxy

from capneg._gateway.incoming import Incoming, broken
from capneg._live.web import credentials
from capneg._urls import PORTS

_CONNECT_SECONDS: Final = 10
_NEXT_ADDRESS_SECONDS: Final = 0.25
_NAME: Final = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_VALUE: Final = re.compile(r"[\t -~]*")


class Connection(asyncio.Protocol):
    """It carries one request at a time."""

    _wire: asyncio.Transport
    """Beneath any TLS. Paused above that, uvloop drops what it holds when the server closes."""
    _top: asyncio.Transport
    _response: Incoming | None = None

    @property
    def is_open(self) -> bool:
        return not (self._wire.is_closing() or self._top.is_closing())

    def is_quiet(self) -> bool:
        """Whether it is open, and holds no reply or close that a busy loop has yet to read."""
        if not self.is_open:
            return False
        poll = select.poll()
        poll.register(self._wire.get_extra_info("socket"), select.POLLIN)
        return not poll.poll(0)

    def send(self, request: bytes) -> Incoming:
        if not self.is_open:
            raise broken("WriteError")
        self._response = Incoming(self._wire)
        self._top.write(request)
        return self._response

    def release(self) -> bool:
        """Whether it can carry another request. If not, it is closed."""
        response = self._response
        is_through = response and response.keeps_alive and self.is_open
        if is_through and not (
            self._top.get_write_buffer_size() or self._wire.get_write_buffer_size()
        ):
            self._response = None
            self._wire.resume_reading()
        else:
            self.close()
        return self.is_open

    async def secure(self, tls: ssl.SSLContext, url: httpx.URL) -> None:
        self._response = None
        loop, (host, _) = asyncio.get_running_loop(), _address(url)
        top = await loop.start_tls(self._top, self, tls, server_hostname=host)
        if top is None:
            raise broken("ConnectError")
        self._top = top

    def close(self) -> None:
        self._wire.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._wire = self._top = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        if self._response:
            self._response.feed(data)
        else:
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        if self._response:
            self._response.end(error)


class Dialer:
    def __init__(self, home: httpx.URL, proxy: httpx.URL | None) -> None:
        self._home = home
        self._proxy = proxy
        # Loading the authorities is slow, and plain HTTP has no use for them.
        self._tls = httpx.create_ssl_context() if home.scheme == "https" else None
        if self._tls:
            self._tls.set_alpn_protocols(["http/1.1"])
        self._is_socks = proxy is not None and proxy.scheme.startswith("socks")
        is_secure = proxy is not None and proxy.scheme == "https"
        self._proxy_tls = httpcore.default_ssl_context() if is_secure else None
        login = credentials(proxy, {}) if proxy else {}
        self._proxy_headers = {f"proxy-{name}": value for name, value in login.items()}

    def head(self, method: str, url: httpx.URL, headers: Mapping[str, str]) -> bytes:
        """A request's, as it goes on these connections."""
        path = url.raw_path.decode()
        if self._proxy and not (self._tls or self._is_socks):
            whole = f"http://{url.netloc.decode()}{path}"
            return _head(method, whole, {**self._proxy_headers, **headers})
        return _head(method, path, headers)

    async def dial(self) -> Connection:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                return await self._dial()
        except TimeoutError:
            raise broken("ConnectTimeout") from None
        except (OSError, UnicodeError, python_socks.ProxyConnectionError):
            raise broken("ConnectError") from None
        except python_socks.ProxyError:
            raise broken("ProxyError") from None

    async def _dial(self) -> Connection:
        sock = await self._socket()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _, connection = await asyncio.get_running_loop().create_connection(Connection, sock=sock)
        try:
            if self._proxy and self._proxy_tls:
                await connection.secure(self._proxy_tls, self._proxy)
            if self._tls:
                if self._proxy and not self._is_socks:
                    await self._ask_for_tunnel(connection)
                await connection.secure(self._tls, self._home)
        except BaseException:
            connection.close()
            raise
        return connection

    async def _socket(self) -> socket.socket:
        if (proxy := self._proxy) and self._is_socks:
            login = proxy.username or None, proxy.password or None
            socks = Proxy(python_socks.ProxyType.SOCKS5, *_address(proxy), *login, rdns=True)
            return await socks.connect(*_address(self._home))
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(*_address(proxy or self._home), type=socket.SOCK_STREAM)
        return await aiohappyeyeballs.start_connection(
            found, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS
        )

    async def _ask_for_tunnel(self, connection: Connection) -> None:
        host, port = _address(self._home)
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        answer = connection.send(_head("CONNECT", target, {"host": target, **self._proxy_headers}))
        await answer.begun()
        if not answer.is_success:
            raise broken("ProxyError")


def _head(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    if not (all(map(_NAME.fullmatch, headers)) and _VALUE.fullmatch("".join(headers.values()))):
        raise broken("LocalProtocolError")
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode()


def _address(url: httpx.URL) -> tuple[str, int]:
    return url.raw_host.decode(), url.port or PORTS[url.scheme]
