"""Read a grant's token strictly: whatever is not understood could be a restriction."""

from collections.abc import Mapping
from typing import Final, Literal, TypeVar

import msgspec

from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.grant import MAX_TOKEN_LENGTH, Claims
from capneg_schemas.signing import PublicKey, from_base64

_MAX_JWS_LENGTH: Final = 2 * MAX_TOKEN_LENGTH

T = TypeVar("T")


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    alg: Literal["EdDSA"]
    typ: Literal["capneg-grant+jwt"]
    kid: str


class Jws(msgspec.Struct, frozen=True):
    """A compact JWS. Its methods raise ValueError for anything malformed."""

    parts: list[str]

    @classmethod
    def split(cls, text: object) -> "Jws":
        if not (isinstance(text, str) and len(text) <= _MAX_JWS_LENGTH and text.isascii()):
            raise ValueError("it is not a compact JWS")
        if len(parts := text.split(".", 3)) != 3:
            raise ValueError("it does not have three parts")
        return cls(parts)

    def header(self, kind: type[T]) -> T:
        return decode_part(self.parts[0], kind)

    def claims(self, kind: type[T]) -> T:
        return decode_part(self.parts[1], kind)

    def is_signed_by(self, key: PublicKey) -> bool:
        header, claims, signature = self.parts
        return key.verifies(f"{header}.{claims}".encode(), signature.encode())


def verified_claims(token: object, keys: Mapping[str, PublicKey]) -> Claims:
    """`keys` is by thumbprint. The algorithm is fixed, whatever the header says."""
    try:
        jws = Jws.split(token)
        key = keys.get(jws.header(_Header).kid)
    except ValueError as error:
        raise Denied(f"the token is not a grant: {error}", code="bad_token") from None
    if key is None or not jws.is_signed_by(key):
        raise Denied("the token is not signed by the broker", code="bad_signature")
    try:
        return jws.claims(Claims)
    except ValueError as error:
        problem = f"the grant holds what this guard does not know: {error}"
        raise Denied(problem, code="unsupported_version") from None


def unverified_claims(token: object) -> Claims:
    try:
        return Jws.split(token).claims(Claims)
    except ValueError as error:
        raise InvalidInput(f"is not a grant or its token: {error}", field="grant") from None


def decode_part(part: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(from_base64(part), type=kind)
    except UNREADABLE as error:
        raise ValueError(ascii(str(error)[:120])[1:-1]) from None
