"""The addresses that a gateway is given."""

import contextlib
import ipaddress

import httpx

from capneg_schemas.errors import InvalidInput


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
