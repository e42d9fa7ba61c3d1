"""The format's signature: HMAC-SHA256 over one spelling of a JSON value."""

import hmac
import json
from collections.abc import Mapping
from typing import Any, Final

from capneg.manifest._errors import ManifestError

SIG_PREFIX: Final = "hmac-sha256:"

_ENCODER: Final = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def canonical_json(payload: Mapping[str, Any]) -> str:
    """The text that is signed: keys in order, no spaces, non-ASCII as it is."""
    try:
        return _ENCODER.encode(payload)
    except (TypeError, ValueError, RecursionError) as error:
        raise ManifestError(f"cannot be written as JSON: {error}") from None


def sign_payload(payload: Mapping[str, Any], secret_key: str) -> str:
    """The signature of the whole payload, with its prefix."""
    message = canonical_bytes(payload)
    return SIG_PREFIX + hmac.digest(key_bytes(secret_key), message, "sha256").hex()


def canonical_bytes(payload: Mapping[str, Any]) -> bytes:
    return utf8(canonical_json(payload), "the signed text")


def verify_signature(payload: Mapping[str, Any], signature: str, secret_key: str) -> bool:
    """Whether the key gives this signature for the payload."""
    return same_secret(signature, sign_payload(payload, secret_key))


def same_secret(given: object, expected: str) -> bool:
    return isinstance(given, str) and given.isascii() and hmac.compare_digest(given, expected)


def key_bytes(secret_key: object) -> bytes:
    if not (isinstance(secret_key, str) and secret_key):
        raise ManifestError("missing secret_key: give the shared secret as text", code="no_key")
    return utf8(secret_key, "secret_key")


def utf8(text: str, what: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ManifestError(f"{what} has a lone surrogate, which UTF-8 cannot hold") from None
