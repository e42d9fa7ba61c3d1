"""The grant as a compact JWS, and the proof that its holder has the key it names."""

import hashlib
from functools import lru_cache
from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import replace

from capneg_schemas.decision import Agreement
from capneg_schemas.encoding import digest, encode, encoded_once
from capneg_schemas.records import DecisionRecord, Digests
from capneg_schemas.signing import PrivateKey, PublicKey, to_base64

TYPE: Final = "capneg-grant+jwt"
PROOF_TYPE: Final = "dpop+jwt"
MAX_TOKEN_LENGTH: Final = 4000
"""With its header's name and scheme, a token stays under 4 KiB."""
LONGEST_LIFE: Final = 90 * 86400
"""A guard honours no grant for longer, since its record is kept no longer."""


class Confirmation(Struct, frozen=True, omit_defaults=True):
    """The requester's key (RFC 7800), its thumbprint (RFC 9449), and the instance that has it.

    `reused_at` tells the requester from a removed agent that had its name.
    """

    jwk: dict[str, str]
    jkt: str
    instance: str | None = None
    reused_at: int | None = None


class Claims(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A grant has `agreed`, or `agreed_digest` where the agreement is too large to carry."""

    ver: Literal[1]
    iss: str
    sub: str
    aud: str
    jti: str
    iat: int
    exp: int
    cnf: Confirmation
    digests: Digests
    agreed: Agreement | None = None
    agreed_digest: str | None = None
    ancestors: tuple[str, ...] = ()


def sign_grant(record: DecisionRecord, key: PrivateKey) -> str | None:
    """The record's grant, if it has one. Ed25519 is deterministic: one record, one token."""
    if record.grant_id is None or record.expires_at is None:
        return None
    header = {"alg": "EdDSA", "kid": key.public.thumbprint, "typ": TYPE}
    claims = Claims(
        ver=1,
        iss=record.issuer,
        sub=record.requester,
        aud=record.provider,
        jti=record.grant_id,
        iat=record.time // 1000,
        exp=record.expires_at,
        cnf=_confirmation(record.requester_key, record.instance, record.reused_at),
        digests=record.digests,
        agreed=encoded_once(record.decision.agreed),
        ancestors=tuple(ancestor.grant_id for ancestor in record.ancestors),
    )
    token = key.jws(header, claims)
    if len(token) <= MAX_TOKEN_LENGTH:
        return token
    by_digest = replace(claims, agreed=None, agreed_digest=digest(encode(claims.agreed)))
    return key.jws(header, by_digest)


@lru_cache(maxsize=1024)
def _confirmation(key: str, instance: str | None, reused_at: int | None) -> Confirmation:
    holder = PublicKey(key)
    return Confirmation(holder.jwk, holder.thumbprint, instance, reused_at)


def sign_proof(token: str, key: PrivateKey, method: str, url: str, *, now: int, nonce: str) -> str:
    """A DPoP proof (RFC 9449) for one HTTP request."""
    header = {"alg": "EdDSA", "jwk": key.public.jwk, "typ": PROOF_TYPE}
    claims = {
        "ath": token_hash(token),
        "htm": method.upper(),
        "htu": proof_target(url),
        "iat": now,
        "jti": nonce,
    }
    return key.jws(header, claims)


def token_hash(token: str) -> str:
    return to_base64(hashlib.sha256(token.encode()).digest())


def proof_target(url: str) -> str:
    return url.partition("#")[0].partition("?")[0]
