"""The keys that a user trusts. A key's type decides its algorithms; a card never does."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

import jwt
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from capneg._readers.files import read_text
from capneg._readers.foreign import Origin
from capneg._readers.json_text import parse_json_file

MAX_KEYS: Final = 256
MIN_RSA_BITS: Final = 2048
MIN_SECRET_BYTES: Final = 32

_CURVES: Final = {
    "secp256r1": "ES256",
    "secp384r1": "ES384",
    "secp521r1": "ES512",
    "secp256k1": "ES256K",
}
_PRIVATE_MEMBERS: Final = {"d", "p", "q", "dp", "dq", "qi", "oth"}
_PEM: Final = re.compile(r"-----BEGIN ([A-Z ]+)-----[\w+/=\s]*+-----END \1-----")
_UNUSABLE: Final = (jwt.PyJWTError, UnsupportedAlgorithm, ValueError, TypeError, LookupError)


class TrustedKey(NamedTuple):
    material: Any
    algorithms: tuple[str, ...]
    id: object = None

    def verifies(self, algorithm: str, message: bytes, signature: bytes) -> bool:
        name = "EdDSA" if algorithm.startswith("Ed") else algorithm
        return algorithm in self.algorithms and bool(
            jwt.get_algorithm_by_name(name).verify(message, self.material, signature)
        )


def read_keys(given: object) -> list[TrustedKey]:
    """From a JWKS, a JWK or PEM text, each by path or as it is, or from a list of those."""
    several = isinstance(given, Sequence) and not isinstance(given, str | bytes)
    listed = list(given) if isinstance(given, Sequence) and several else [given]
    keys = [key for entry in listed for key in _read_one(entry)]
    if not 0 < len(keys) <= MAX_KEYS:
        raise Origin("keys").error(f"must hold between 1 and {MAX_KEYS} keys")
    return keys


def _read_one(given: object) -> list[TrustedKey]:
    origin = Origin("keys")
    if isinstance(given, Mapping):
        found = _from_jwks(dict(given), origin)
    elif isinstance(given, str | os.PathLike):
        # Key text must never be taken for a path, which an error would quote.
        is_text = isinstance(given, str) and given.lstrip().startswith(("-----BEGIN", "{"))
        text, source = (str(given), "keys") if is_text else read_text(given)
        origin = Origin(source)
        if text.lstrip().startswith(("{", "[", "/")):
            found = _from_jwks(parse_json_file(text, source), origin)
        else:
            found = _from_pem(text, origin)
    else:
        raise origin.error(f"expected a path, a JWKS or a JWK, got {type(given).__name__}")
    if usable := [key for key in found if key.algorithms]:
        return usable
    raise origin.error(
        "has no key for verifying signatures: give a JWKS, a JWK or a PEM public key, of the type "
        f"EC, OKP, RSA ({MIN_RSA_BITS} bits or more) or oct ({MIN_SECRET_BYTES} bytes or more)"
    )


def _from_pem(text: str, origin: Origin) -> Iterator[TrustedKey]:
    for block in _PEM.finditer(text):
        if "PRIVATE" in block[1]:
            raise origin.error("is a private key; `openssl pkey -pubout` gives its public half")
        material: object
        try:
            if block[1] == "CERTIFICATE":
                # The rest of a chain are authorities, whom the user did not mean to trust here.
                material = x509.load_pem_x509_certificate(block[0].encode()).public_key()
                yield TrustedKey(material, _algorithms(material))
                return
            material = load_pem_public_key(block[0].encode())
        except _UNUSABLE:
            raise origin.error("has a PEM block that is no public key") from None
        yield TrustedKey(material, _algorithms(material))


def _from_jwks(data: object, origin: Origin) -> Iterator[TrustedKey]:
    listed = data.get("keys", data) if isinstance(data, dict) else data
    for jwk in origin.entries(listed, "keys", MAX_KEYS):
        if not isinstance(jwk, dict) or not _is_for_verifying(jwk):
            continue
        public = {key: jwk[key] for key in jwk.keys() - _PRIVATE_MEMBERS - {"alg"}}
        try:
            material = jwt.PyJWK(public).key
        except _UNUSABLE:
            continue  # A set may hold types that we do not know.
        allowed = _algorithms(material)
        if "alg" in jwk:
            allowed = tuple(name for name in allowed if name == jwk["alg"])
        yield TrustedKey(material, allowed, jwk.get("kid"))


def _is_for_verifying(jwk: dict[str, Any]) -> bool:
    operations = jwk.get("key_ops", ["verify"])
    return (
        jwk.get("use", "sig") == "sig" and isinstance(operations, list) and "verify" in operations
    )


def _algorithms(material: object) -> tuple[str, ...]:
    if isinstance(material, ed25519.Ed25519PublicKey):
        return ("EdDSA", "Ed25519")
    if isinstance(material, ed448.Ed448PublicKey):
        return ("EdDSA", "Ed448")
    if isinstance(material, ec.EllipticCurvePublicKey) and material.curve.name in _CURVES:
        return (_CURVES[material.curve.name],)
    if isinstance(material, rsa.RSAPublicKey) and material.key_size >= MIN_RSA_BITS:
        return ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
    if isinstance(material, bytes) and len(material) >= MIN_SECRET_BYTES:
        return ("HS256", "HS384", "HS512")
    return ()
