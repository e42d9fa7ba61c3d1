"""Read an address, and choose the way to it. Every HTTP client here follows these two rules.

This machine is never reached through a proxy. No proxy is sent credentials in a plain request.
"""

import contextlib
import ipaddress
import socket
from typing import Final

import httpx
from httpx._utils import URLPattern, get_environment_proxies

from capneg_schemas.errors import InvalidInput

UNUSABLE_PROXY: Final = "the proxy that the environment names cannot be used"
PORTS: Final = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


def parse_url(text: str, what: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 1 << 16:
            return url
    raise InvalidInput("is not an http or https URL with a host", field=what, code="usage")


def is_loopback(host: str) -> bool:
    if address := _ip_address(host):
        return address.is_loopback
    return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


def is_this_machine(host: str) -> bool:
    """A connection to 0.0.0.0 or :: goes to the loopback too."""
    address = _ip_address(host)
    return is_loopback(host) or bool(address and address.is_unspecified)


def proxy_for(url: httpx.URL) -> httpx.URL | None:
    if is_this_machine(url.host):
        return None
    with contextlib.suppress(ValueError, httpx.InvalidURL):
        proxies = {URLPattern(key): proxy for key, proxy in get_environment_proxies().items()}
        named = next((proxies[each] for each in sorted(proxies) if each.matches(url)), None)
        proxy = None if named is None else httpx.URL(named)
        if proxy is None or proxy.scheme in PORTS:
            return proxy
    raise InvalidInput(UNUSABLE_PROXY)


def check_way_for_credentials(url: httpx.URL, proxy: httpx.URL | None) -> None:
    """An HTTP proxy is handed a plain request whole, even if it cannot reach the host."""
    if proxy and url.scheme == "http" and not proxy.scheme.startswith("socks"):
        raise InvalidInput(
            f"the proxy that the environment names would read the credentials for {url.host}: "
            f"use https, or add {url.host} to NO_PROXY",
            code="usage",
        )


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """In any spelling that a connection accepts, such as 127.1 or ::ffff:127.0.0.1."""
    try:
        found = socket.getaddrinfo(host.removesuffix("."), None, flags=socket.AI_NUMERICHOST)
    except (OSError, UnicodeError):
        return None
    address = ipaddress.ip_address(found[0][4][0])
    return getattr(address, "ipv4_mapped", None) or address
