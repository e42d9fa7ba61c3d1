"""Verify a platform's token against the trust entries.

A token only chooses among what the operator has configured: no key, algorithm or address is taken
from it. Its audience and subject are looked at only once its signature holds, so a stranger cannot
try out which ones are trusted.
"""

import asyncio
import contextlib
import math
import time
from functools import partial
from typing import Any, Final, NamedTuple

import jwt

from capneg._latest import Latest
from capneg._tasks import end
from capneg._token_bucket import TokenBucket
from capneg_ops.admin.issuer_keys import ASYMMETRIC, SVID_USE, IssuerKey, KeySource, fetch_keys
from capneg_ops.admin.trust import MAX_CLAIM_LENGTH, Trust, list_trust, trust_domain
from capneg_schemas.bearers import MAX_TOKEN_LENGTH, gateway_named, is_gateway_url
from capneg_schemas.errors import Denied, Unavailable
from capneg_workers import ACCESS, Store, StreamReader, stream_of

_FRESH_SECONDS: Final = 60
"""After this, keys are fetched again before they are used."""
_STALE_SECONDS: Final = 3600
"""While the issuer cannot be reached, its last keys serve until they are this old."""
_KEYS_SECONDS: Final = 4
"""Within the time that a gateway waits."""
LEEWAY_SECONDS: Final = 30
"""For an issuer whose clock is ahead. An expiry gets none."""

_Issuer = tuple[str, KeySource]


class Verified(NamedTuple):
    """`expires_at` is when credentials for it must end: with the token, or the entry's lifetime."""

    trust: Trust
    subject: str
    expires_at: int
    claims: dict[str, Any]

    @property
    def issuer(self) -> str:
        """A JWT-SVID need not name one, and entries can give its trust domain's any name."""
        return trust_domain(self.subject) or self.trust.issuer


class _Token(NamedTuple):
    text: str
    header: dict[str, Any]
    claims: dict[str, Any]
    """Not verified."""


class TokenVerifier:
    """Close it with `aclose`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries = Latest(self._read_entries, TokenBucket(20, 20))
        self._read_at = (-1, -math.inf)
        """The bucket's sequence when the entries were last read, and the time."""
        self._keys: dict[_Issuer, Latest[list[IssuerKey]]] = {}

    async def verify(self, text: str, *, gateway: str | None = None) -> Verified:
        """For joining, or for the `gateway` with that URL, which must then be its audience.

        Raises `Denied`, whose message is fit for the caller and for a log, or `Unavailable`.
        """
        token = _parse(text)
        entries = [each for each in await self.entries() if _may_have_issued(each, token.claims)]
        if not entries:
            raise Denied("the token's issuer is not trusted", code="untrusted_issuer")
        signers = await self._signers(token, entries)
        claims = _valid_claims(token, next(iter(signers.values())))
        named = claims["aud"] if isinstance(claims["aud"], list) else [claims["aud"]]
        if gateway:
            entries = _at_gateway(entries, named, gateway)
        else:
            entries = _for_joining(entries, named, await self.entries())
        subject = claims["sub"]
        fitting = [each for each in entries if each.admits(subject)]
        if fitting and signers.keys().isdisjoint(map(_issuer_of, fitting)):
            # Another entry may have learnt a new key first.
            with contextlib.suppress(Denied):
                signers |= await self._signers(token, fitting)
        entries = [each for each in entries if _issuer_of(each) in signers]
        if not entries:
            raise Denied("the token is for another audience", code="wrong_audience")
        entries = [each for each in entries if each.admits(subject)]
        if not entries:
            problem = f"the token's subject {subject[:200]!r} is not trusted"
            raise Denied(problem, code="untrusted_subject")
        entries = [each for each in entries if each.gateway] or entries
        if len(entries) > 1:
            raise Denied("the token matches several trust entries", code="ambiguous_token")
        expires_at = min(int(claims["exp"]), int(time.time()) + entries[0].lifetime)
        return Verified(entries[0], subject, expires_at, claims)

    async def entries(self) -> list[Trust]:
        """As they are now. Callers at the same moment share one look at the store."""
        if failure := await self._entries.refresh():
            raise Unavailable(
                "the controller cannot read its store", code="store_unavailable"
            ) from failure
        return self._entries.value or []

    async def keys_of(self, entries: list[Trust]) -> tuple[dict[_Issuer, list[IssuerKey]], bool]:
        """Fetched anew, and whether any could not be in time."""
        sources = {issuer: self._keys_of(issuer) for issuer in map(_issuer_of, entries)}
        fetches = [
            each.anew()
            for (_, source), each in sources.items()
            if not (source.jwks and each.within(_FRESH_SECONDS))
        ]
        done, late = await asyncio.wait(fetches, timeout=_KEYS_SECONDS) if fetches else ((), ())
        found = {issuer: keys.within(_STALE_SECONDS) or [] for issuer, keys in sources.items()}
        return found, bool(late) or any(each.result() for each in done)

    async def aclose(self) -> None:
        await end(self._entries.task, *(each.task for each in self._keys.values()))

    async def _read_entries(self) -> list[Trust]:
        sequence = await StreamReader(self._store, stream_of(ACCESS)).last_sequence()
        # By age too, as a restored store can have the same sequence and other entries.
        if sequence == self._read_at[0] and time.monotonic() < self._read_at[1] + 5:
            return self._entries.value or []
        entries = await list_trust(self._store)
        self._read_at = sequence, time.monotonic()
        in_use = set(map(_issuer_of, entries))
        self._keys = {issuer: keys for issuer, keys in self._keys.items() if issuer in in_use}
        return entries

    async def _signers(self, token: _Token, entries: list[Trust]) -> dict[_Issuer, IssuerKey]:
        """The key of each of the entries' issuers that has signed the token. There is one."""
        sources = {issuer: self._keys_of(issuer) for issuer in map(_issuer_of, entries)}

        def look() -> dict[_Issuer, IssuerKey]:
            usable = {issuer: keys.within(_STALE_SECONDS) or [] for issuer, keys in sources.items()}
            found = {issuer: _signer(token, issuer[0], keys) for issuer, keys in usable.items()}
            return {issuer: key for issuer, key in found.items() if key}

        aged = {each: each.begin() for each in sources.values() if each.age > _FRESH_SECONDS}
        # An issuer that has just failed is tried again, but holds nobody up.
        recently = time.monotonic() - _FRESH_SECONDS
        if awaited := [fetch for each, fetch in aged.items() if each.failed_at < recently]:
            await asyncio.wait(awaited)
        if signers := look():
            return signers
        # The issuer may have a new key.
        fetched = [keys for (_, source), keys in sources.items() if source.jwks is None]
        failures = await asyncio.gather(*(keys.refresh() for keys in fetched))
        if signers := look():
            return signers
        if any(failures):
            problem = "the issuer's keys cannot be fetched; the controller's log says why"
            raise Unavailable(problem, code="issuer_unavailable", retry_after=2)
        problem = "no key of the token's issuer has signed it with the algorithm that it names"
        raise Denied(problem, code="bad_signature")

    def _keys_of(self, issuer: _Issuer) -> Latest[list[IssuerKey]]:
        if issuer not in self._keys:
            self._keys[issuer] = Latest(partial(fetch_keys, *issuer[::-1]), TokenBucket(0.5, 5))
        return self._keys[issuer]


def entries_for(entries: list[Trust], gateway: str) -> list[Trust]:
    """Those that admit at the gateway with that URL."""
    url = gateway_named(gateway)
    return [each for each in entries if each.is_for_all_gateways or (url and each.gateway == url)]


def _at_gateway(entries: list[Trust], audiences: list[object], gateway: str) -> list[Trust]:
    if any(each.audience in audiences and not each.gateway for each in entries):
        raise Denied("a token for joining is not accepted at a gateway", code="wrong_audience")
    own = [each for each in audiences if gateway_named(each) == gateway_named(gateway)]
    # Without `/mcp` it could be any service's URL, unless an operator has said whose it is.
    is_plain = any(map(is_gateway_url, own))
    return [each for each in entries_for(entries, gateway) if is_plain or (own and each.gateway)]


def _for_joining(entries: list[Trust], audiences: list[object], every: list[Trust]) -> list[Trust]:
    """A gateway sees the tokens that are for it, and must not become the agent with one. Any URL
    may be a gateway's, unless an operator has said otherwise."""
    urls = set(filter(None, map(gateway_named, audiences)))
    if any(map(is_gateway_url, audiences)):
        raise Denied("a token for an MCP gateway cannot join", code="wrong_audience")
    found = [e for e in entries if e.audience in audiences and (e.join_only or not urls)]
    if urls and (not found or any(each.gateway in urls for each in every)):
        problem = "a token for a URL joins only by a --join-only entry, and if it is no gateway's"
        raise Denied(problem, code="wrong_audience")
    return found


def _issuer_of(entry: Trust) -> _Issuer:
    return entry.issuer, entry.keys


def _parse(text: str) -> _Token:
    if len(text) > MAX_TOKEN_LENGTH:
        raise Denied(f"the token is longer than {MAX_TOKEN_LENGTH >> 10} KiB", code="bad_token")
    try:
        parts = jwt.decode_complete(text, options={"verify_signature": False})
    except (jwt.PyJWTError, ValueError, RecursionError):
        raise Denied("the token is not a signed JWT", code="bad_token") from None
    if parts["header"].get("alg") not in ASYMMETRIC:
        problem = f"the token's algorithm is none of {', '.join(ASYMMETRIC)}"
        raise Denied(problem, code="bad_algorithm")
    return _Token(text, parts["header"], parts["payload"])


def _may_have_issued(entry: Trust, claims: dict[str, Any]) -> bool:
    if "iss" in claims:
        return bool(claims["iss"] == entry.issuer)
    domain = trust_domain(entry.subject)
    return domain is not None and domain == trust_domain(str(claims.get("sub")))


def _signer(token: _Token, issuer: str, keys: list[IssuerKey]) -> IssuerKey | None:
    kid = token.header.get("kid")
    needs_no_use = "iss" in token.claims or trust_domain(issuer)
    for key in keys:
        is_named = kid is None or key.jwk.get("kid", kid) == kid
        if is_named and (needs_no_use or key.jwk.get("use") == SVID_USE):
            try:
                jwt.PyJWS().decode(token.text, key.key, key.algorithms)
            except jwt.PyJWTError:
                continue
            return key
    return None


def _valid_claims(token: _Token, key: IssuerKey) -> dict[str, Any]:
    """All but the issuer, audience and subject, which are for the entries to judge."""
    expired = Denied("the token has expired", code="token_expired")
    try:
        claims = jwt.decode(
            token.text,
            key.key,
            key.algorithms,
            options={"require": ["exp", "aud", "sub"], "verify_aud": False},
            leeway=LEEWAY_SECONDS,
        )
    except jwt.ExpiredSignatureError:
        raise expired from None
    except jwt.ImmatureSignatureError:
        raise Denied("the token is not valid yet", code="token_not_yet_valid") from None
    except jwt.MissingRequiredClaimError as error:
        raise Denied(f"the token has no `{error.claim}`", code="bad_token") from None
    except (jwt.PyJWTError, TypeError, OverflowError):
        raise Denied("a claim of the token has the wrong type", code="bad_token") from None
    if int(claims["exp"]) <= time.time():
        raise expired
    if "cnf" in claims:
        problem = "the token is bound to a key by `cnf`, and no proof of that can be checked here"
        raise Denied(problem, code="bad_token")
    if not (0 < len(claims["sub"]) <= MAX_CLAIM_LENGTH and claims["sub"].isprintable()):
        problem = f"the token's subject is not 1 to {MAX_CLAIM_LENGTH} printable characters"
        raise Denied(problem, code="bad_token")
    return claims
