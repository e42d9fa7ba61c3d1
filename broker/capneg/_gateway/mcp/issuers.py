"""The issuers that `serve` admits tokens of, as the controller tells: RFC 9728 metadata, and a
first look at each token.

The controller is the judge of a token. The look here only keeps from it what no trusted issuer has
signed for this gateway, so that junk costs it nothing, and takes no honest token's turn.
"""

import time
from functools import partial
from typing import Any, Final, NamedTuple
from urllib.parse import unquote, urlsplit

import jwt
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from capneg._client import Sponsor
from capneg._gateway.mcp.streamable import PATH
from capneg._gateway.web import json_response
from capneg._latest import Latest
from capneg._tasks import end
from capneg._token_bucket import TokenBucket
from capneg_schemas.bearers import MAX_TOKEN_LENGTH, Issuers, PublishedKey, gateway_named
from capneg_schemas.errors import Denied, Error, Unavailable

_WELL_KNOWN: Final = "/.well-known/oauth-protected-resource"
_FRESH_SECONDS: Final = 60


class Subject(NamedTuple):
    """`source` stands for the issuer and its keys."""

    source: str
    name: str


class Screened(NamedTuple):
    subject: Subject
    expires_at: int


class TrustedIssuers:
    """Close it with `aclose`."""

    def __init__(self, sponsor: Sponsor) -> None:
        self._sponsor = sponsor
        self._base = sponsor.resource.removesuffix(PATH)
        self._names = Latest(sponsor.issuers, TokenBucket(10, 20))
        self._keys: dict[str, Latest[Issuers]] = {}

    @property
    def routes(self) -> list[Route]:
        """A proxy that adds a path passes on the first two without it, and the last as it is."""
        paths = "", PATH, unquote(urlsplit(self._sponsor.resource).path)
        return [Route(_WELL_KNOWN + path, self._metadata) for path in dict.fromkeys(paths)]

    def challenge(self, *, is_invalid: bool = False) -> str:
        error = 'error="invalid_token", ' if is_invalid else ""
        return f'Bearer {error}resource_metadata="{self._base}{_WELL_KNOWN}{PATH}"'

    async def names(self) -> tuple[str, ...]:
        """As they are now, or else as they last were. Raises `Unavailable` if it never knew."""
        failure = await self._names.refresh()
        if self._names.value is None:
            raise _cannot_tell(failure)
        names = self._names.value.names
        self._keys = {name: keys for name, keys in self._keys.items() if name in names}
        return names

    async def screen(self, token: str) -> Screened:
        """Raises `Denied` or `Unavailable`."""
        claims = _claims_of(token)
        # A JWT-SVID need not name its issuer, which is then its trust domain.
        issuer = str(claims.get("iss", "/".join(claims["sub"].split("/")[:3])))
        if issuer not in self._keys and issuer not in await self.names():
            raise Denied("the token's issuer is not trusted", code="untrusted_issuer")
        if claims["exp"] <= time.time():
            raise Denied("the token has expired", code="token_expired")
        audience, own = claims.get("aud"), self._sponsor.resource
        named = audience if isinstance(audience, list) else [audience]
        if gateway_named(own) not in map(gateway_named, named):
            raise Denied(f"the token's audience is not {own}", code="wrong_audience")
        if issuer not in self._keys:
            self._keys[issuer] = Latest(partial(self._sponsor.issuers, issuer), TokenBucket(2, 5))
        keys = self._keys[issuer]
        if keys.value and keys.age > _FRESH_SECONDS:
            keys.begin()
        if (signer := _signer(token, keys.value)) is None:
            # The issuer may have a new key.
            failure = await keys.refresh()
            if (signer := _signer(token, keys.value)) is None:
                if failure or (keys.value and keys.value.is_incomplete):
                    raise _cannot_tell(failure)
                problem = "no key of the token's issuer has signed it with its algorithm"
                raise Denied(problem, code="bad_signature")
        return Screened(Subject(signer.source, claims["sub"]), int(claims["exp"]))

    async def aclose(self) -> None:
        await end(self._names.task, *(each.task for each in self._keys.values()))

    async def _metadata(self, _: Request) -> Response:
        try:
            names = await self.names()
        except Unavailable:
            return Response(status_code=503, headers={"retry-after": "1"})
        # MCP requires one, and a SPIFFE trust domain is none.
        servers = [name for name in names if name.startswith(("https://", "http://"))]
        if not servers:
            return Response(status_code=404)
        found = {"resource": self._sponsor.resource, "bearer_methods_supported": ["header"]}
        return json_response(found | {"authorization_servers": servers})


def _cannot_tell(failure: Error | None) -> Unavailable:
    if failure is None:
        return Unavailable("the issuer's keys cannot be fetched", code="issuer_unavailable")
    return Unavailable(f"tokens cannot be checked: {failure}", code=failure.code)


def _claims_of(token: str) -> dict[str, Any]:
    """Not verified."""
    if len(token) > MAX_TOKEN_LENGTH:
        raise Denied(f"the token is longer than {MAX_TOKEN_LENGTH >> 10} KiB", code="bad_token")
    try:
        jwt.get_unverified_header(token)  # It checks the type of `kid`.
        claims = jwt.decode(token, options={"verify_signature": False})
        if isinstance(claims["sub"], str):
            return claims | {"exp": int(claims["exp"])}
    except (jwt.PyJWTError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
        pass
    raise Denied("the token is not a JWT with `sub` and `exp`", code="bad_token")


def _signer(token: str, issuer: Issuers | None) -> PublishedKey | None:
    kid = jwt.get_unverified_header(token).get("kid")
    for key in issuer.keys if issuer else ():
        if kid is None or key.jwk.get("kid", kid) == kid:
            try:
                jwt.PyJWS().decode(token, jwt.PyJWK(key.jwk, key.algorithms[0]).key, key.algorithms)
            except jwt.PyJWTError:
                continue
            return key
    return None
