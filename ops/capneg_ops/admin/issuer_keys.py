"""Where an issuer's public keys come from, and the algorithms that each may verify."""

import asyncio
import contextlib
import json
import re
import ssl
from typing import Any, Final, NamedTuple
from urllib.parse import unquote, urlsplit

import jwt
import msgspec
from msgspec import Struct

from capneg._readers import read_text
from capneg._urls import parse_secure_url
from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.errors import InvalidInput, Unavailable

SVID_USE: Final = "jwt-svid"

_ALGORITHMS: Final = {
    ("RSA", None): ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    ("EC", "P-256"): ("ES256",),
    ("EC", "P-384"): ("ES384",),
    ("EC", "P-521"): ("ES512",),
    ("OKP", "Ed25519"): ("EdDSA",),
}
"""By a key's type and curve."""
ASYMMETRIC: Final = tuple(name for names in _ALGORITHMS.values() for name in names)

_PUBLIC_MEMBERS: Final = ("kty", "crv", "kid", "use", "alg", "n", "e", "x", "y")
_LEAST_RSA_BITS: Final = 2048
_MOST_KEYS: Final = 100
_FETCH_SECONDS: Final = 5


class KeySource(Struct, frozen=True, omit_defaults=True):
    """A JWKS itself, or its `url`, or neither for OpenID Connect discovery.

    `ca` is the authority of the issuer's server, as PEM. `bearer_file` is on the controller's
    machine, and holds the token that the server asks for.
    """

    jwks: str | None = None
    url: str | None = None
    ca: str | None = None
    bearer_file: str | None = None


class IssuerKey(NamedTuple):
    jwk: dict[str, str]
    algorithms: tuple[str, ...]
    key: Any


class _KeySet(Struct):
    keys: list[dict[str, Any]]


class _Discovery(Struct):
    issuer: str
    jwks_uri: str


def read_keys(document: str | bytes, source: str) -> list[IssuerKey]:
    """Keys for other uses, or of other kinds, are passed over."""
    try:
        listed = msgspec.json.decode(document, type=_KeySet).keys
    except UNREADABLE:
        raise InvalidInput('is not a JWKS, which is {"keys": […]}', source=source) from None
    if any("d" in each or "k" in each for each in listed):
        raise InvalidInput("holds a private or a shared key; give public keys", source=source)
    signing = [each for each in listed if each.get("use", "sig") in ("sig", SVID_USE)]
    if len(signing) > _MOST_KEYS:
        raise InvalidInput(f"has more than {_MOST_KEYS} signing keys", source=source)
    return list(filter(None, map(_usable, signing)))


def signing_jwks(document: str, source: str) -> str:
    """The JWKS with only its usable keys, of which there must be one."""
    if not (keys := read_keys(document, source)):
        kinds = f"RSA of {_LEAST_RSA_BITS} bits or more, P-256, P-384, P-521 or Ed25519"
        raise InvalidInput(f"has no signing key that is {kinds}", source=source)
    return json.dumps({"keys": [each.jwk for each in keys]})


def check_source(source: KeySource, issuer: str) -> None:
    is_file = (source.url or "").startswith("file:")
    if source.jwks is not None:
        signing_jwks(source.jwks, "--jwks")
    elif is_file:
        if not re.match("file:///[^?#]+$", source.url or ""):
            raise InvalidInput("must be file:// and an absolute path", field="--jwks")
    elif source.url:
        parse_secure_url(source.url, "--jwks")
    elif issuer.startswith(("https://", "http://")):
        parse_secure_url(issuer, "--issuer")
    else:
        raise InvalidInput("is needed, as the issuer is no URL to discover keys at", field="--jwks")
    if (source.jwks or is_file) and (source.ca or source.bearer_file):
        raise InvalidInput("--jwks-ca and --jwks-token-file are only for keys that are fetched")
    try:
        if source.ca:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=source.ca)
    except (ssl.SSLError, ValueError, TypeError):
        raise InvalidInput("is not a certificate in PEM form", field="--jwks-ca") from None


async def fetch_keys(source: KeySource, issuer: str) -> list[IssuerKey]:
    """Its errors name addresses and files, so they are for the operator alone."""
    if source.jwks is not None:
        return read_keys(source.jwks, "the stored JWKS")
    if source.url and source.url.startswith("file:"):
        return read_keys(*await asyncio.to_thread(read_text, unquote(urlsplit(source.url).path)))
    try:
        async with asyncio.timeout(_FETCH_SECONDS):
            url = source.url or await _discover(source, issuer)
            return read_keys(await _get(url, source, source.url or issuer), url)
    except TimeoutError:
        raise Unavailable(f"{source.url or issuer} did not answer in time") from None


def _usable(listed: dict[str, Any]) -> IssuerKey | None:
    jwk = {name: listed[name] for name in _PUBLIC_MEMBERS if isinstance(listed.get(name), str)}
    fitting = _ALGORITHMS.get((jwk.get("kty", ""), jwk.get("crv")), ())
    algorithms = tuple(name for name in fitting if listed.get("alg", name) == name)
    operations = listed.get("key_ops", ["verify"])
    if not (algorithms and isinstance(operations, list) and "verify" in operations):
        return None
    try:
        key = jwt.PyJWK(jwk, algorithms[0]).key
    except (jwt.PyJWTError, ValueError):
        return None
    is_weak = jwk["kty"] == "RSA" and key.key_size < _LEAST_RSA_BITS
    return None if is_weak else IssuerKey(jwk, algorithms, key)


async def _discover(source: KeySource, issuer: str) -> str:
    url = f"{issuer.rstrip('/')}/.well-known/openid-configuration"
    try:
        found = msgspec.json.decode(await _get(url, source, issuer), type=_Discovery)
    except UNREADABLE:
        raise InvalidInput("does not name an `issuer` and a `jwks_uri`", source=url) from None
    if found.issuer != issuer:
        raise InvalidInput(f"describes another issuer, {found.issuer[:200]!r}", source=url)
    if issuer.startswith("https:") and not found.jwks_uri.startswith("https:"):
        raise InvalidInput("names a `jwks_uri` that is not HTTPS", source=url)
    return found.jwks_uri


async def _get(url: str, source: KeySource, named: str) -> bytes:
    """The bearer token goes only to the origin that the operator has `named`."""
    from capneg._upstream import HttpClient, for_operator

    parsed, headers = parse_secure_url(url, "the address of the keys"), {}
    async with contextlib.aclosing(HttpClient(url, ca=source.ca)) as client:
        if source.bearer_file and parsed.netloc == parse_secure_url(named, "--jwks").netloc:
            token = (await asyncio.to_thread(read_text, source.bearer_file))[0].strip()
            if not re.fullmatch(r"[\w.~+/=-]+", token, re.ASCII):
                raise InvalidInput("does not hold a bearer token", source=source.bearer_file)
            headers["authorization"] = f"Bearer {token}"
        with for_operator(client.name):
            async with client.open("GET", headers) as response:
                if not response.is_success:
                    raise Unavailable(f"{client.name} answered HTTP {response.status}")
                return await response.read()
