"""Verify what a caller presents: a grant's token, and the proof that it holds the grant's key.

Proofs are DPoP (RFC 9449). Nothing here does I/O, and any thread may call it.
"""

import hashlib
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Annotated, Final, Literal
from weakref import WeakValueDictionary

import msgspec
from msgspec import UNSET, Meta, UnsetType

from capneg._client.tokens import Jws, decode_part, verified_claims
from capneg_schemas.decision import Agreement
from capneg_schemas.encoding import digest, encode
from capneg_schemas.errors import Denied
from capneg_schemas.grant import LONGEST_LIFE, Claims, proof_target
from capneg_schemas.instances import address_of
from capneg_schemas.signing import PublicKey, to_base64

_MAX_TOKENS: Final = 200_000
_AGREEMENT_WEIGHT: Final = 8
"""An agreement takes about as much memory as this many cached tokens."""
_MAX_PROOFS: Final = 500_000
_FRESH_SECONDS: Final = 30
"""How far a proof's time may lie from the guard's, either way."""

_key_of: Final = lru_cache(maxsize=4096)(PublicKey)


@dataclass(frozen=True)
class _SharedAgreement:
    """Tokens with equal agreements refer to one of these, which is freed with the last of them."""

    agreed: Agreement


class VerifiedGrant(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What a token's signature settles. The grant may still be expired or revoked."""

    id: str
    holder: str
    address: str
    """The holder's."""
    holder_key: str
    instance: str | None = None
    reused_at: int | None = None
    expires_at: int
    honoured_until: int
    """The expiry, or the end of the longest life that a guard allows, if that is earlier."""
    ancestors: tuple[str, ...]
    epoch: int
    shared: _SharedAgreement | None
    """None if the agreement was too large for the token, which then has `agreed_digest`."""
    agreed_digest: str
    token_hash: bytes
    broker_keys: Mapping[str, PublicKey]
    """The keys that it was verified with."""

    @property
    def whose(self) -> tuple[str, str]:
        """Its holder, and the root of its lineage, which tells a serving agent's callers apart."""
        return self.holder, self.ancestors[0] if self.ancestors else self.id


class RenewedToken(str):
    """A token that stands for a renewal of its grant, which the broker's signed event told of.

    A provider never sees that renewal's own token. Only code in this process can make one.
    """

    __slots__ = ("renewal",)
    renewal: VerifiedGrant

    def __new__(cls, token: str, renewal: VerifiedGrant, agreed: Agreement) -> "RenewedToken":
        made = super().__new__(cls, token)
        made.renewal = msgspec.structs.replace(renewal, shared=_SharedAgreement(agreed))
        return made


class TokenVerifier:
    """Verifies a token's signature once, and caches the result under the token's SHA-256."""

    def __init__(self, issuer: str, provider: str) -> None:
        self._parties = issuer, provider
        self._lock = threading.Lock()
        self._cache: OrderedDict[bytes, VerifiedGrant] = OrderedDict()
        """The oldest first. A look-up changes nothing, so only storing takes the lock."""
        self._agreements: WeakValueDictionary[str, _SharedAgreement] = WeakValueDictionary()

    def verify(self, token: object, keys: Mapping[str, PublicKey]) -> VerifiedGrant:
        """Raises `Denied`. A token that was verified with other `keys` is verified again."""
        token_hash = b""
        if isinstance(token, str) and token.isascii():
            token_hash = hashlib.sha256(token.encode()).digest()
        grant = self._cache.get(token_hash)
        if grant is None or grant.broker_keys is not keys:
            grant = self._learn(token, token_hash, keys)
        return token.renewal if isinstance(token, RenewedToken) else grant

    def _learn(
        self, token: object, token_hash: bytes, keys: Mapping[str, PublicKey]
    ) -> VerifiedGrant:
        claims = verified_claims(token, keys)
        if (claims.iss, claims.aud) != self._parties:
            raise Denied("the grant is for another provider", code="wrong_provider")
        with self._lock:
            self._make_room()
            grant = self._cache[token_hash] = self._grant_of(claims, token_hash, keys)
        return grant

    def _grant_of(
        self, claims: Claims, token_hash: bytes, keys: Mapping[str, PublicKey]
    ) -> VerifiedGrant:
        shared = None
        if agreed := claims.agreed:
            shared = self._agreements.setdefault(digest(encode(agreed)), _SharedAgreement(agreed))
        return VerifiedGrant(
            id=claims.jti,
            holder=claims.sub,
            address=address_of(claims.sub, claims.cnf.instance),
            holder_key=claims.cnf.jwk.get("x", ""),
            instance=claims.cnf.instance,
            reused_at=claims.cnf.reused_at,
            expires_at=claims.exp,
            honoured_until=min(claims.exp, claims.iat + LONGEST_LIFE),
            ancestors=claims.ancestors,
            epoch=claims.digests.epoch,
            shared=shared,
            agreed_digest=claims.agreed_digest or "",
            token_hash=token_hash,
            broker_keys=keys,
        )

    def _make_room(self) -> None:
        """The agreements are counted apart from the tokens, which share them."""
        now, cache = time.time(), self._cache
        while cache and (
            len(cache) + _AGREEMENT_WEIGHT * len(self._agreements) >= _MAX_TOKENS
            or next(iter(cache.values())).honoured_until <= now
        ):
            cache.popitem(last=False)


class _ProofHeader(msgspec.Struct):
    alg: Literal["EdDSA", "Ed25519"]
    typ: Literal["dpop+jwt"]
    jwk: dict[str, object]
    crit: UnsetType = UNSET


class _ProofClaims(msgspec.Struct):
    jti: Annotated[str, Meta(min_length=1, max_length=128)]
    iat: Annotated[int, Meta(ge=0, le=2**53)]
    htm: str
    htu: str
    ath: str


class ProofVerifier:
    """Accepts each proof once. Its memory is no cache: when that is full, it denies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: set[str] = set()
        self._by_age: deque[tuple[float, str]] = deque()

    def verify(
        self, proof: object, grant: VerifiedGrant, method: str, url: str, now: float
    ) -> None:
        try:
            jws = Jws.split(proof)
            named, claims = _key_named_by(jws.parts[0]), jws.claims(_ProofClaims)
            key = _key_of(grant.holder_key)
        except ValueError as error:
            raise _bad_proof(f"it is malformed: {error}") from None
        if named != key.text or not jws.is_signed_by(key):
            raise Denied(f"the proof is not made with {grant.holder}'s key", code="wrong_holder")
        if claims.ath != to_base64(grant.token_hash):
            raise _bad_proof("it is for another token")
        if claims.htm != method.upper():
            raise _bad_proof("it is for another method")
        if claims.htu != url and proof_target(claims.htu) != proof_target(url):
            raise _bad_proof("it is for another URL")
        if abs(now - claims.iat) > _FRESH_SECONDS:
            raise _bad_proof(f"its time is more than {_FRESH_SECONDS} s from the guard's")
        self._use_once(f"{key.thumbprint[:16]}{claims.jti}", now)

    def _use_once(self, name: str, now: float) -> None:
        with self._lock:
            while self._by_age and self._by_age[0][0] < now - 2 * _FRESH_SECONDS:
                self._seen.discard(self._by_age.popleft()[1])
            if name in self._seen:
                raise _bad_proof("it has been used")
            if len(self._seen) >= _MAX_PROOFS:
                raise Denied("the guard cannot remember any more proofs for now", code="busy")
            self._seen.add(name)
            self._by_age.append((now, name))


@lru_cache(maxsize=1024)
def _key_named_by(header: str) -> str | None:
    """None unless it is a public key alone. All of a holder's proofs have the same header."""
    jwk = decode_part(header, _ProofHeader).jwk
    return key if isinstance(key := jwk.get("x"), str) and "d" not in jwk else None


def shared_proof_verifier(issuer: str, provider: str) -> ProofVerifier:
    """All of a provider's guards in this process share one memory, which outlasts connections."""
    return _proof_verifier(os.getpid(), issuer, provider)


@cache
def _proof_verifier(pid: int, issuer: str, provider: str) -> ProofVerifier:
    """A forked child starts anew, as a thread that it did not inherit may hold the lock."""
    return ProofVerifier()


def _bad_proof(cause: str) -> Denied:
    return Denied(f"the proof does not count: {cause}", code="bad_proof")
