"""The tokens that a guard has verified, so that it verifies each only once.

A token is known by its SHA-256, which takes far less memory than its text. Tokens with equal
agreements share one. Only what the signature settles is kept: whether a grant stands is not.
"""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final
from weakref import WeakValueDictionary

from msgspec import Struct

from capneg._guard.tokens import Clearance, verified_claims
from capneg_schemas.canonical import digest, encode
from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Denied
from capneg_schemas.grant import LONGEST_LIFE, Claims
from capneg_schemas.signing import PublicKey

_ROOM: Final = 200_000
"""In tokens."""
_TOKENS_IN_AN_AGREEMENT: Final = 8


@dataclass(frozen=True)
class _Shared:
    """It is dropped with the last token that has it."""

    agreed: Agreement


class Verified(Struct, frozen=True, kw_only=True, gc=False):
    """What a guard needs of a token. One with no `clearance` has only its agreement's digest."""

    id: str
    holder: str
    honoured_until: int
    ancestors: tuple[str, ...]
    clearance: Clearance | None
    broker_keys: Mapping[str, PublicKey]
    token_hash: bytes
    holder_key: str
    expires_at: int
    agreed_digest: str
    shared: _Shared | None


class KnownTokens:
    def __init__(self, issuer: str, provider: str) -> None:
        self._parties = issuer, provider
        self._lock = threading.Lock()
        self._by_hash: dict[bytes, Verified] = {}
        self._by_age: deque[bytes] = deque()
        self._agreements: WeakValueDictionary[str, _Shared] = WeakValueDictionary()

    def verify(self, token: object, keys: Mapping[str, PublicKey]) -> Verified:
        """Raises `Denied`. What was verified with other `keys` is verified again."""
        token_hash = b""
        if isinstance(token, str) and token.isascii():
            token_hash = hashlib.sha256(token.encode()).digest()
        known = self._by_hash.get(token_hash)
        if known is not None and known.broker_keys is keys:
            return known
        claims = verified_claims(token, keys)
        if (claims.iss, claims.aud) != self._parties:
            raise Denied("the grant is for another provider", code="wrong_provider")
        with self._lock:
            self._make_room()
            if token_hash not in self._by_hash:
                self._by_age.append(token_hash)
            known = self._by_hash[token_hash] = self._condensed(claims, token_hash, keys)
        return known

    def _condensed(
        self, claims: Claims, token_hash: bytes, keys: Mapping[str, PublicKey]
    ) -> Verified:
        shared = clearance = None
        if agreed := claims.agreed:
            shared = self._agreements.setdefault(digest(encode(agreed)), _Shared(agreed))
            clearance = Clearance(claims.jti, claims.sub, claims.exp, shared.agreed)
        return Verified(
            id=claims.jti,
            holder=claims.sub,
            honoured_until=min(claims.exp, claims.iat + LONGEST_LIFE),
            ancestors=claims.ancestors,
            clearance=clearance,
            broker_keys=keys,
            token_hash=token_hash,
            holder_key=claims.cnf.jwk.get("x", ""),
            expires_at=claims.exp,
            agreed_digest=claims.agreed_digest or "",
            shared=shared,
        )

    def _make_room(self) -> None:
        """Forget the oldest, for as long as it has expired or there are too many."""
        now = time.time()
        while self._by_age and (
            self._by_hash[self._by_age[0]].honoured_until <= now
            or len(self._by_hash) + _TOKENS_IN_AN_AGREEMENT * len(self._agreements) >= _ROOM
        ):
            del self._by_hash[self._by_age.popleft()]
