"""HTTP with bounds on time and size. Credentials go to one origin, and are never shown."""

import base64
import contextlib
import os
import ssl
import time
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Final, Self

import httpx

from capneg._live.rpc import Failed, Message, Refused
from capneg._messages import printable
from capneg._readers.files import check_size
from capneg._readers.foreign import Origin
from capneg._urls import UNUSABLE_PROXY, check_way_for_credentials, proxy_for
from capneg_schemas.errors import InvalidInput, Unavailable

MAX_REDIRECTS: Final = 5
EVENT_STREAM: Final = "text/event-stream"


@lru_cache(maxsize=1)
def _tls(*_settings: str | None) -> ssl.SSLContext:
    """Loading the authorities is slow, and httpx would do it again for each proxy."""
    return httpx.create_ssl_context()


class Site:
    """The server at a URL that the user named."""

    def __init__(self, url: str, headers: Mapping[str, str], timeout: float) -> None:
        try:
            given = httpx.URL(url)
            is_usable = bool(given.host) and 0 < (given.port or 1) < 1 << 16
        except (httpx.InvalidURL, ValueError):
            is_usable = False
        if not is_usable:
            raise InvalidInput("the URL has no valid host and port", code="usage")
        self.url = given.copy_with(userinfo=b"", fragment=None)
        self.origin = Origin(shown(given))
        self.timeout = timeout
        self._credentials = credentials(given, headers)
        self._clients: dict[httpx.URL | None, httpx.Client] = {}
        """By their proxy, as a redirect may lead another way."""
        if has_credentials(given, headers):
            check_way_for_credentials(self.url, proxy_for(self.url))
        self._client_for(self.url)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for client in self._clients.values():
            client.close()

    def is_home(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) == (self.url.scheme, self.url.netloc)

    def open(
        self,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        deadline: float,
        body: Message | None = None,
    ) -> httpx.Response:
        """The response, with its body unread. The caller closes it."""
        for _ in range(MAX_REDIRECTS + 1):
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError
            sent = {**headers, **(self._credentials if self.is_home(url) else {})}
            client = self._client_for(url)
            with self._translating_errors():
                client.cookies.clear()  # They would cross from one port to another.
                request = client.build_request(method, url, headers=sent, json=body, timeout=left)
                response = client.send(request, stream=True)
            if response.next_request is None:
                return response
            response.close()
            url = self._redirected(method, url, response.next_request.url)
        raise self.origin.error(f"redirects more than {MAX_REDIRECTS} times")

    def chunks(self, response: httpx.Response, deadline: float | None) -> Iterator[bytes]:
        size = 0
        with self._translating_errors():
            for chunk in response.iter_bytes():
                size += len(chunk)
                check_size(size, f"{self.origin.source}: a reply")
                if deadline is not None and time.monotonic() > deadline:
                    raise TimeoutError
                yield chunk

    def refusal(self, response: httpx.Response) -> Refused:
        status = response.status_code
        hint = "; give credentials with --header" if status in (401, 403) else ""
        return Refused(f"{shown(response.url)}: answered HTTP {status}{hint}", status=status)

    def _client_for(self, url: httpx.URL) -> httpx.Client:
        proxy = proxy_for(url)
        if proxy not in self._clients:
            tls = _tls(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
            # Uncompressed, a reply takes no more memory than the bytes that were counted.
            headers = {"accept-encoding": "identity"}
            try:
                client = httpx.Client(headers=headers, verify=tls, proxy=proxy, trust_env=False)
            except (ImportError, ValueError):
                raise InvalidInput(UNUSABLE_PROXY) from None
            self._clients[proxy] = client
        return self._clients[proxy]

    def _redirected(self, method: str, url: httpx.URL, target: httpx.URL) -> httpx.URL:
        if target.scheme not in ("https", url.scheme):
            raise self.origin.error(f"redirects to {shown(target)}, which is not HTTPS")
        if method != "GET" and not self.is_home(target):
            raise self.origin.error(f"redirects to {shown(target)}; name that URL if you trust it")
        return target

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        source = self.origin.source
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            cause = printable(str(error)[:200]) or "timed out"
            raise Unavailable(f"{source}: cannot be reached: {cause}") from None
        except httpx.TimeoutException:
            raise TimeoutError from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            # Its text could quote a header.
            raise Failed(f"{source}: the exchange broke off ({type(error).__name__})") from None


def credentials(url: httpx.URL, headers: Mapping[str, str]) -> dict[str, str]:
    """The headers, with the URL's user and password unless they authorise by themselves."""
    found = dict(headers)
    if url.userinfo:
        pair = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        found.setdefault("authorization", f"Basic {pair}")
    return found


def has_credentials(url: httpx.URL, headers: Mapping[str, str]) -> bool:
    """Any header that the user gives may be a secret, and so may a query."""
    return bool(headers or url.userinfo or url.query)


def shown(url: httpx.URL) -> str:
    """Without the parts that may be secret."""
    return printable(str(url.copy_with(userinfo=b"", query=None, fragment=None))[:300])


def is_event_stream(response: httpx.Response) -> bool:
    return str(response.headers.get("content-type", "")).lower().startswith(EVENT_STREAM)
