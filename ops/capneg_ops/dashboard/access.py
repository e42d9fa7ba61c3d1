"""Who may ask the dashboard, and from where.

The token travels in a header that only the page's own script adds, never in a cookie: a browser
would send that to every other port of the same host.
"""

import hashlib
import hmac
import ipaddress
import re
from typing import Final
from urllib.parse import urlsplit

from msgspec.structs import replace
from starlette.requests import Request

from capneg_ops.admin.control import Control
from capneg_ops.admin.operator_credentials import signer_of
from capneg_schemas.operators import ROOT

_HOST: Final = re.compile(r"(?:\[([0-9a-f:.]+)]|([\w.-]+))(?::\d{1,5})?", re.ASCII)


class AccessRules:
    """`token` is the dashboard's own, and `url` the address that operators open."""

    def __init__(self, control: Control, token: str, url: str) -> None:
        self._control = control
        self._root = Control(control.store, control.credentials, replace(ROOT, through="dashboard"))
        self._digest = _digest(token)
        parts = urlsplit(url)
        self._names = {"localhost", parts.hostname}
        self._origin = f"{parts.scheme}://{parts.netloc}"

    async def visitor(self, token: str) -> Control | None:
        """The dashboard's own token stands for the operator whose credentials it runs on.

        It is asked for each request, so a new role or a removal counts at once.
        """
        credentials = self._control.credentials
        # Digests, so that the time taken does not tell the length either.
        if not hmac.compare_digest(_digest(token), self._digest):
            return await self._control.visitor(token)
        if credentials.named:
            return await self._control.visitor(signer_of(credentials).token)
        return self._root

    def objection_to(self, request: Request) -> str | None:
        if not self._knows_host(request):
            return "the dashboard does not go by this host name; start it with --public-url"
        if not self._knows_origin(request):
            return "the request comes from another site, or a proxy that --public-url does not name"
        return None

    def _knows_host(self, request: Request) -> bool:
        """Against DNS rebinding, which needs a name: any IP address passes.

        So does any port, as a tunnel or a container maps it.
        """
        found = _HOST.fullmatch(request.headers.get("host", "").lower())
        if found is None:
            return False
        try:
            ipaddress.ip_address(found[1] or found[2])
        except ValueError:
            return found[2] in self._names
        return True

    def _knows_origin(self, request: Request) -> bool:
        """A program sends none, and a browser always does with a POST."""
        own = f"{request.scope['scheme']}://{request.headers.get('host', '')}"
        return request.headers.get("origin") in (None, own, self._origin)


def bearer_token(request: Request) -> str:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else ""


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
