"""Verify a card's detached JWS signatures, and describe what they cover.

Only the user's keys count. `jku`, `jwk`, `x5u`, `x5c` and the unprotected header are never read.
"""

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import rfc8785
from jwt.utils import base64url_decode, base64url_encode

from capneg._readers.a2a.card import read_card
from capneg._readers.a2a.keys import TrustedKey, read_keys
from capneg._readers.a2a.members import members
from capneg._readers.a2a.security import declared_kinds
from capneg._readers.a2a.signed_forms import signed_forms
from capneg._readers.foreign import Origin, quoted
from capneg._readers.json_text import parse_json_file
from capneg_schemas.errors import InvalidInput
from capneg_schemas.scalars import MAX_NUMBER
from capneg_schemas.terms import NONE

MAX_SIGNATURES: Final = 16


class _Signature(NamedTuple):
    protected: bytes
    algorithm: str
    value: bytes
    keys: list[TrustedKey]

    def covers(self, payload: bytes) -> bool:
        message = b".".join((self.protected, payload))
        return any(key.verifies(self.algorithm, message, self.value) for key in self.keys)


def read_verified(card: dict[str, Any], origin: Origin, keys: object) -> dict[str, Any]:
    form = _verified_form(card, origin, read_keys(keys))
    fields = read_card(form, origin)
    quiet = Origin(origin.source, quiet=True)
    claimed = read_card(card, quiet)
    signed_kinds = set(declared_kinds(members(form, quiet), quiet))
    if claimed["options"].get("auth") != fields["options"].get("auth"):
        _narrow_auth(fields["options"], claimed["options"], signed_kinds, origin)
    if unused := signed_kinds.difference("+".join(fields["options"].get("auth", [])).split("+")):
        origin.warn(
            f"no requirement names its {min(unused)} scheme; some signers would not notice "
            "that one with no scopes was deleted"
        )
    if differing := [key for key in fields if fields[key] != claimed[key]]:
        origin.warn(
            f"the signature does not cover all that the card says of its {', '.join(differing)}; "
            "only the signed part is used"
        )
    return fields


def _narrow_auth(
    options: dict[str, Any], claimed: dict[str, Any], signed_kinds: set[str], origin: Origin
) -> None:
    """The SDK signs no requirement without scopes. Unsigned, one may narrow but never widen."""
    signed = [set(value.split("+")) for value in options.get("auth", [])]
    demands = [value for value in claimed.get("auth", []) if value != NONE]
    if not demands:
        return
    origin.warn("the signature does not cover all of the security requirements")
    options["auth"] = [
        value
        for value in demands
        if any(least <= set(value.split("+")) <= least | signed_kinds for least in signed)
    ]
    if not options["auth"]:
        raise origin.error(
            f"needs {' or '.join(demands)}, but its signature does not cover that; "
            "sign the card's own JSON, or give each scheme a description and a scope",
            code="bad_signature",
        )


def _verified_form(card: dict[str, Any], origin: Origin, keys: list[TrustedKey]) -> dict[str, Any]:
    entries = origin.entries(card.get("signatures"), "signatures", MAX_SIGNATURES)
    signatures, causes = [], []
    for entry in entries:
        try:
            signatures.append(_signature(entry, keys))
        except ValueError as error:
            causes.append(str(error))
    if signatures:
        for form, payload in _payloads(card):
            if any(signature.covers(payload) for signature in signatures):
                return form
        causes.insert(0, "the card was changed after signing, or another key signed it")
    problem = f"has no signature that verifies: {'; '.join(dict.fromkeys(causes))}"
    raise origin.error(
        problem if entries else "has no signature, but keys were given", code="bad_signature"
    )


def _signature(entry: Any, keys: list[TrustedKey]) -> _Signature:
    try:
        protected = entry["protected"].encode("ascii")
        header = parse_json_file(base64url_decode(protected).decode(), "the header")
        algorithm, key_id = header["alg"], header.get("kid")
        value = base64url_decode(entry["signature"])
    except (InvalidInput, ValueError, TypeError, LookupError, AttributeError):
        raise ValueError("one is not a JWS with 'protected', 'signature' and an 'alg'") from None
    if "crit" in header or header.get("b64", True) is not True:
        raise ValueError("one needs a JWS extension ('crit') that is not supported")
    named = [key for key in keys if None in (key.id, key_id) or key.id == key_id]
    if not named:
        raise ValueError(f"no given key has the id {quoted(key_id)}")
    fitting = [key for key in named if algorithm in key.algorithms]
    if not fitting:
        raise ValueError(f"no given key is for the algorithm {quoted(algorithm)}")
    return _Signature(protected, algorithm, value, fitting)


def _payloads(card: dict[str, Any]) -> Iterator[tuple[dict[str, Any], bytes]]:
    for form in signed_forms(card):
        try:
            yield form, base64url_encode(rfc8785.dumps(_with_doubles(form)))
        except (ValueError, OverflowError):
            continue  # It has no canonical bytes, so nobody signed it.


def _with_doubles(value: Any) -> Any:
    """RFC 8785 knows only doubles, so signers round a large integer to one."""
    if isinstance(value, dict):
        return {key: _with_doubles(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_with_doubles, value))
    return float(value) if isinstance(value, int) and abs(value) > MAX_NUMBER else value
