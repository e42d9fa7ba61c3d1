"""Who may ask. The token travels in a header that only the page's own script adds, never in a
cookie: a browser would send that to every other port of the same host."""

import hashlib
import hmac
import ipaddress
import re
from typing import Final
from urllib.parse import urlsplit

from starlette.requests import Request

HEADERS: Final = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}

_HOST: Final = re.compile(r"(?:\[([0-9a-f:.]+)]|([\w.-]+))(?::\d{1,5})?", re.ASCII)


class Access:
    """`url` is the address that the operator opens."""

    def __init__(self, token: str, url: str) -> None:
        self._digest = _digest(token)
        parts = urlsplit(url)
        self._names = {"localhost", parts.hostname}
        self._origin = f"{parts.scheme}://{parts.netloc}"

    def is_token(self, given: str) -> bool:
        # Digests, so that the time taken does not tell the length either.
        return hmac.compare_digest(_digest(given), self._digest)

    def has_bearer(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and self.is_token(given.strip())

    def knows_host(self, request: Request) -> bool:
        """Another site can point its own name at this address, but cannot be an IP address.
        Any port will do, as a tunnel or a container maps it."""
        found = _HOST.fullmatch(request.headers.get("host", "").lower())
        if found is None:
            return False
        try:
            ipaddress.ip_address(found[1] or found[2])
        except ValueError:
            return found[2] in self._names
        return True

    def knows_origin(self, request: Request) -> bool:
        """A program sends none, and a browser always does with a POST."""
        own = f"{request.scope['scheme']}://{request.headers.get('host', '')}"
        return request.headers.get("origin") in (None, own, self._origin)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
