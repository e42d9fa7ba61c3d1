"""Verify a platform's token against the trust entries.

A token only chooses among what the operator has configured: no key, algorithm or address is taken
from it. Its audience and subject are looked at only once its signature holds, so a stranger cannot
try out which ones are trusted.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final, Generic, NamedTuple, TypeVar

import jwt

from capneg._tasks import end
from capneg._token_bucket import TokenBucket
from capneg_ops.admin.issuer_keys import ASYMMETRIC, SVID_USE, IssuerKey, KeySource, fetch_keys
from capneg_ops.admin.trust import MAX_CLAIM_LENGTH, Trust, list_trust, trust_domain
from capneg_schemas.documents import matches
from capneg_schemas.errors import Denied, Error, Unavailable
from capneg_workers import ACCESS, Store, StreamReader, stream_of

_FRESH_SECONDS: Final = 60
"""After this, keys are fetched again before they are used."""
_STALE_SECONDS: Final = 3600
"""While the issuer cannot be reached, its last keys serve until they are this old."""
_PATIENCE_SECONDS: Final = 1
"""For fresh keys, if stale ones are at hand."""
_LEEWAY_SECONDS: Final = 30
"""For an issuer whose clock is ahead. An expiry gets none."""
_MAX_TOKEN_LENGTH: Final = 32 << 10

T = TypeVar("T")
_Issuer = tuple[str, KeySource]

_log = logging.getLogger("capneg.controller")


class Verified(NamedTuple):
    """`expires_at` is when credentials for it must end: with the token, or the entry's lifetime."""

    trust: Trust
    subject: str
    expires_at: int
    claims: dict[str, Any]


class _Token(NamedTuple):
    text: str
    header: dict[str, Any]
    claims: dict[str, Any]
    """Not verified."""


class TokenVerifier:
    """Close it with `aclose`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries = _Latest(self._read_entries, TokenBucket(20, 20))
        self._read_at = (-1, -math.inf)
        """The bucket's sequence when the entries were last read, and the time."""
        self._keys: dict[_Issuer, _Latest[list[IssuerKey]]] = {}

    async def verify(self, text: str, *, audience: str | None = None) -> Verified:
        """`audience` replaces that of every entry.

        Raises `Denied`, whose message is fit for the caller and for a log, or `Unavailable`.
        """
        token = _parse(text)
        entries = [each for each in await self.entries() if _may_have_issued(each, token.claims)]
        if not entries:
            raise Denied("the token's issuer is not trusted", code="untrusted_issuer")
        signers = await self._signers(token, entries)
        claims = _valid_claims(token, next(iter(signers.values())))
        entries = [each for each in entries if _issuer_of(each) in signers]
        named = claims["aud"] if isinstance(claims["aud"], list) else [claims["aud"]]
        entries = [each for each in entries if (audience or each.audience) in named]
        if not entries:
            raise Denied("the token is for another audience", code="wrong_audience")
        subject = claims["sub"]
        entries = [each for each in entries if matches(each.subject, subject)]
        if not entries:
            problem = f"the token's subject {subject[:200]!r} is not trusted"
            raise Denied(problem, code="untrusted_subject")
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
            found = {issuer: _signer(token, keys) for issuer, keys in usable.items()}
            return {issuer: key for issuer, key in found.items() if key}

        if aged := [each.begin() for each in sources.values() if each.age > _FRESH_SECONDS]:
            await asyncio.wait(aged, timeout=_PATIENCE_SECONDS)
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

    def _keys_of(self, issuer: _Issuer) -> "_Latest[list[IssuerKey]]":
        if issuer not in self._keys:
            self._keys[issuer] = _Latest(partial(fetch_keys, *issuer[::-1]), TokenBucket(0.5, 5))
        return self._keys[issuer]


class _Latest(Generic[T]):
    """A value that is fetched on demand, at a bounded rate.

    Past the rate, callers wait for the next fetch and share it. So no number of them can overload
    the source, or use up another caller's chance of a fresh value.
    """

    def __init__(self, fetch: Callable[[], Awaitable[T]], rate: TokenBucket) -> None:
        self.value: T | None = None
        self.task: asyncio.Task[Error | None] | None = None
        self._fetch = fetch
        self._rate = rate
        self._fetched_at = -math.inf
        self._has_begun = True
        self._told: str | None = None

    @property
    def age(self) -> float:
        return time.monotonic() - self._fetched_at

    def within(self, seconds: float) -> T | None:
        return self.value if self.age <= seconds else None

    def begin(self) -> asyncio.Task[Error | None]:
        """The fetch that is under way, or a new one."""
        return self.task if self.task and not self.task.done() else self._next()

    async def refresh(self) -> Error | None:
        """Wait for a fetch that begins from now on. Returns its failure."""
        return await asyncio.shield(self._next())

    def _next(self) -> asyncio.Task[Error | None]:
        if self._has_begun or self.task is None:
            self._has_begun, self.task = False, asyncio.create_task(self._run(self.task))
        return self.task

    async def _run(self, earlier: asyncio.Task[Error | None] | None) -> Error | None:
        if earlier and not earlier.done():
            await asyncio.gather(earlier, return_exceptions=True)
        await asyncio.sleep(self._rate.wait())
        self._rate.spend(1)
        self._has_begun, began = True, time.monotonic()
        try:
            self.value, self._fetched_at, self._told = await self._fetch(), began, None
        except Error as error:
            if str(error) != self._told:
                _log.warning("cannot fetch what tokens are checked against: %s", error)
            self._told = str(error)
            return error
        return None


def _issuer_of(entry: Trust) -> _Issuer:
    return entry.issuer, entry.keys


def _parse(text: str) -> _Token:
    if len(text) > _MAX_TOKEN_LENGTH:
        raise Denied(f"the token is longer than {_MAX_TOKEN_LENGTH >> 10} KiB", code="bad_token")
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


def _signer(token: _Token, keys: list[IssuerKey]) -> IssuerKey | None:
    kid = token.header.get("kid")
    for key in keys:
        is_named = kid is None or key.jwk.get("kid", kid) == kid
        if is_named and ("iss" in token.claims or key.jwk.get("use") == SVID_USE):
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
            leeway=_LEEWAY_SECONDS,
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
    if not (0 < len(claims["sub"]) <= MAX_CLAIM_LENGTH and claims["sub"].isprintable()):
        problem = f"the token's subject is not 1 to {MAX_CLAIM_LENGTH} printable characters"
        raise Denied(problem, code="bad_token")
    return claims
