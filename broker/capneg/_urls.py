"""Parse a URL, and choose the proxy for it. All outgoing HTTP follows two rules.

This machine is never reached through a proxy. No proxy is sent credentials in a plain request.
"""

import contextlib
import ipaddress
import socket
from typing import Final
from urllib.request import getproxies

import httpx

from capneg_schemas.errors import InvalidInput

_PROXY_SCHEMES: Final = ("http", "https", "socks5", "socks5h")


def parse_url(text: str, what: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 1 << 16:
            return url
    raise InvalidInput("is not an http or https URL with a host", field=what, code="usage")


def parse_secure_url(text: str, what: str) -> httpx.URL:
    """For where tokens go, or keys come from."""
    url = parse_url(text, what)
    if url.scheme == "http" and not is_loopback(url.host):
        problem = "must be https, as whoever is on the path can read and alter plain HTTP"
        raise InvalidInput(problem, field=what, code="usage")
    if url.userinfo:
        raise InvalidInput("cannot have a password", field=what, code="usage")
    return url


def is_loopback(host: str) -> bool:
    if address := _ip_address(host):
        return address.is_loopback
    return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"


def is_this_machine(host: str) -> bool:
    """A connection to 0.0.0.0 or :: goes to the loopback too."""
    address = _ip_address(host)
    return is_loopback(host) or bool(address and address.is_unspecified)


def proxy_for(url: httpx.URL) -> httpx.URL | None:
    """The proxy that the environment names for the URL, if any."""
    settings = getproxies()
    named = settings.get(url.scheme) or settings.get("all")
    if not named or is_this_machine(url.host):
        return None
    if any(_exempts(entry.strip(), url) for entry in settings.get("no", "").split(",")):
        return None
    with contextlib.suppress(ValueError, httpx.InvalidURL):
        proxy = httpx.URL(named if "://" in named else f"http://{named}")
        if proxy.scheme in _PROXY_SCHEMES:
            return proxy
    raise InvalidInput("the proxy that the environment names cannot be used")


def check_way_for_credentials(url: httpx.URL, proxy: httpx.URL | None) -> None:
    """An HTTP proxy is handed a plain request whole, even if it cannot reach the host."""
    if proxy and url.scheme == "http" and not proxy.scheme.startswith("socks"):
        raise InvalidInput(
            f"the proxy that the environment names would read the credentials for {url.host}: "
            f"use https, or add {url.host} to NO_PROXY",
            code="usage",
        )


def _exempts(entry: str, url: httpx.URL) -> bool:
    """Whether an entry of NO_PROXY covers the URL. A leading dot means the subdomains alone."""
    scheme, _, rest = entry.lower().rpartition("://")
    name = rest.partition("/")[0]
    if not name or scheme not in ("", "all", url.scheme):
        return False
    host = f"[{url.host}]" if ":" in url.host else url.host
    subdomain = name if name.startswith(".") else f".{name}"
    spellings = url.host, host, f"{host}:{url.port}"
    return name == "*" or any(each == name or each.endswith(subdomain) for each in spellings)


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """In any spelling that a connection accepts, such as 127.1 or ::ffff:127.0.0.1."""
    try:
        found = socket.getaddrinfo(host.removesuffix("."), None, flags=socket.AI_NUMERICHOST)
    except (OSError, UnicodeError):
        return None
    address = ipaddress.ip_address(found[0][4][0])
    return getattr(address, "ipv4_mapped", None) or address
