"""Proofs that a caller has the grant's key (DPoP, RFC 9449). Each is taken once."""

import os
import threading
from collections import deque
from functools import cache, lru_cache
from typing import Annotated, Final, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from capneg._guard.known import Verified
from capneg._guard.tokens import Jws
from capneg_schemas.errors import Denied
from capneg_schemas.grant import proof_target
from capneg_schemas.signing import PublicKey, to_base64

FRESH_SECONDS: Final = 30
"""How far a proof's time may lie from the guard's, either way."""

_MOST_REMEMBERED: Final = 500_000

_key_of: Final = lru_cache(maxsize=4096)(PublicKey)


class _Header(msgspec.Struct):
    alg: Literal["EdDSA", "Ed25519"]
    typ: Literal["dpop+jwt"]
    jwk: dict[str, object]
    crit: UnsetType = UNSET


class _Claims(msgspec.Struct):
    jti: Annotated[str, Meta(min_length=1, max_length=128)]
    iat: Annotated[int, Meta(ge=0, le=2**53)]
    htm: str
    htu: str
    ath: str


class Proofs:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: set[str] = set()
        self._by_age: deque[tuple[float, str]] = deque()

    def take(self, proof: object, grant: Verified, method: str, url: str, now: float) -> None:
        try:
            jws = Jws.split(proof)
            header, claims = jws.header(_Header), jws.claims(_Claims)
            key = _key_of(grant.holder_key)
        except ValueError as error:
            raise _bad(f"it is malformed: {error}") from None
        if header.jwk.get("x") != key.text or "d" in header.jwk or not jws.is_signed_by(key):
            raise Denied(f"the proof is not made with {grant.holder}'s key", code="wrong_holder")
        if claims.ath != to_base64(grant.token_hash):
            raise _bad("it is for another token")
        if claims.htm != method.upper():
            raise _bad("it is for another method")
        if proof_target(claims.htu) != proof_target(url):
            raise _bad("it is for another URL")
        if abs(now - claims.iat) > FRESH_SECONDS:
            raise _bad(f"its time is more than {FRESH_SECONDS} s from the guard's")
        self._use(f"{key.thumbprint[:16]}{claims.jti}", now)

    def _use(self, name: str, now: float) -> None:
        with self._lock:
            while self._by_age and self._by_age[0][0] < now - 2 * FRESH_SECONDS:
                self._seen.discard(self._by_age.popleft()[1])
            if name in self._seen:
                raise _bad("it has been used")
            if len(self._seen) >= _MOST_REMEMBERED:
                raise Denied("the guard cannot remember any more proofs for now", code="busy")
            self._seen.add(name)
            self._by_age.append((now, name))


def proofs_of(issuer: str, provider: str) -> Proofs:
    """All of a provider's guards in this process share one memory, which outlasts connections."""
    return _proofs_of(os.getpid(), issuer, provider)


@cache
def _proofs_of(pid: int, issuer: str, provider: str) -> Proofs:
    """A forked child starts anew, as a thread that it did not inherit may hold the lock."""
    return Proofs()


def _bad(cause: str) -> Denied:
    return Denied(f"the proof does not count: {cause}", code="bad_proof")
