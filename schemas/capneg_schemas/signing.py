"""Ed25519 keys, the MAC keys that two of them share, and their products: frames and compact JWS.

A signature or a MAC covers the exact bytes that travel, so nothing depends on how JSON is spelled.
Either party can make a MAC, so it proves nothing to a third, nor against a thief of either key.
"""

import base64
import binascii
import hashlib
import hmac
import re
from typing import Final, Literal, NamedTuple, Self

import msgspec
import nacl.bindings
import nacl.exceptions
import nacl.signing

from capneg_schemas.encoding import encode
from capneg_schemas.errors import InvalidInput

Purpose = Literal[
    "message",
    "reply",
    "record",
    "keys",
    "export",
    "change",
    "exporter",
    "segment",
    "remaking",
    "hello",
    "welcome",
    "voucher",
    "order",
]

_SIGNATURE_LENGTH: Final = 86
_SIGNATURE_BYTES: Final = 64
_MAC_LENGTH: Final = 43
_TO_URL: Final = bytes.maketrans(b"+/", b"-_")
_FROM_URL: Final = bytes.maketrans(b"-_", b"+/")

encode_quickly: Final = msgspec.json.Encoder(order="deterministic").encode
"""A struct's fields stay in their own order, so this is not for what is known by its digest."""

# An Ed25519 key's DER form is a fixed prefix and the key's 32 bytes.
_DER_PREFIXES: Final = {
    "PUBLIC": bytes.fromhex("302a300506032b6570032100"),
    "PRIVATE": bytes.fromhex("302e020100300506032b657004220420"),
}


def to_base64(data: bytes) -> str:
    return _base64(data).decode()


def from_base64(text: str) -> bytes:
    """Raises ValueError for any spelling but the one that `to_base64` gives."""
    spelled = text.encode("ascii")
    data = binascii.a2b_base64(spelled.translate(_FROM_URL) + b"==")
    if _base64(data) != spelled:
        raise ValueError("not base64url")
    return data


class PublicKey:
    """Raises ValueError unless `text` is 32 bytes in base64url."""

    __slots__ = ("_key", "text", "thumbprint")

    def __init__(self, text: str) -> None:
        self._key = bytes(nacl.signing.VerifyKey(from_base64(text)))
        self.text = text
        self.thumbprint = to_base64(hashlib.sha256(encode(self.jwk)).digest())
        """As in RFC 7638. It is also the key's `kid`."""

    @property
    def jwk(self) -> dict[str, str]:
        return {"crv": "Ed25519", "kty": "OKP", "x": self.text}

    def has_signed(self, purpose: Purpose, frame: bytes) -> bool:
        signature, _, body = frame.partition(b"\n")
        return self.verifies(_context(purpose) + body, signature)

    def verifies(self, data: bytes, signature: bytes) -> bool:
        """`signature` is in base64url."""
        if len(signature) != _SIGNATURE_LENGTH:
            return False
        try:
            nacl.bindings.crypto_sign_open(from_base64(signature.decode()) + data, self._key)
        except (ValueError, nacl.exceptions.BadSignatureError):
            return False
        return True


class MacKey:
    """For one direction between an agent and the broker."""

    __slots__ = ("_secret",)

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def frame(self, value: object) -> bytes:
        """The MAC in base64url, a line feed, then the value as JSON."""
        body = encode_quickly(value)
        return self._mac(body) + b"\n" + body

    def has_made(self, frame: bytes) -> bool:
        mac, _, body = frame.partition(b"\n")
        return hmac.compare_digest(mac, self._mac(body))

    def _mac(self, body: bytes) -> bytes:
        return _base64(hmac.digest(self._secret, body, "sha256"))


class MacKeys(NamedTuple):
    """They differ, so that no frame can be reflected to its sender."""

    message: MacKey
    reply: MacKey


class PrivateKey:
    """Raises ValueError unless `seed` is 32 bytes in base64url."""

    def __init__(self, seed: str) -> None:
        self._seed = from_base64(seed)
        public, self._key = nacl.bindings.crypto_sign_seed_keypair(self._seed)
        self.seed = seed
        self.public = PublicKey(to_base64(public))

    @classmethod
    def generate(cls) -> Self:
        return cls(to_base64(bytes(nacl.signing.SigningKey.generate())))

    def sign(self, data: bytes) -> bytes:
        return nacl.bindings.crypto_sign(data, self._key)[:_SIGNATURE_BYTES]

    def frame(self, purpose: Purpose, value: object) -> bytes:
        """The signature in base64url, a line feed, then the value as JSON."""
        body = encode_quickly(value)
        return _base64(self.sign(_context(purpose) + body)) + b"\n" + body

    def jws(self, header: object, claims: object) -> str:
        signed = _base64(encode(header)) + b"." + _base64(encode(claims))
        return (signed + b"." + _base64(self.sign(signed))).decode()

    def derive_secret(self, use: str) -> bytes:
        return hmac.digest(self._seed, _context(use), "sha256")

    def mac_keys(self, role: Literal["agent", "broker"], other: PublicKey) -> MacKeys | None:
        """What this key, in that role, shares with the other. It costs about two signatures.

        None if libsodium refuses the other key: with one of low order, anyone could derive them.
        """
        sodium = nacl.bindings
        ours, theirs = from_base64(self.public.text), from_base64(other.text)
        try:
            secret = sodium.crypto_sign_ed25519_sk_to_curve25519(self._key)
            own, peer = map(sodium.crypto_sign_ed25519_pk_to_curve25519, (ours, theirs))
            if role == "agent":
                reply, message = sodium.crypto_kx_client_session_keys(own, secret, peer)
            else:
                message, reply = sodium.crypto_kx_server_session_keys(own, secret, peer)
        except nacl.exceptions.CryptoError:
            return None
        # Two Ed25519 keys have the same X25519 form, so that form does not name a party.
        parties = ours + theirs if role == "agent" else theirs + ours
        return MacKeys(
            MacKey(hmac.digest(message, _context("message") + parties, "sha256")),
            MacKey(hmac.digest(reply, _context("reply") + parties, "sha256")),
        )


def has_mac(frame: bytes) -> bool:
    """Whether it has a MAC where it could have a signature. Nothing is verified."""
    return frame.find(b"\n", 0, _SIGNATURE_LENGTH) == _MAC_LENGTH


def body_of(frame: bytes) -> bytes:
    return frame.partition(b"\n")[2]


def jwks(*keys: PublicKey) -> dict[str, list[dict[str, str]]]:
    extra = {"alg": "EdDSA", "use": "sig"}
    return {"keys": [key.jwk | extra | {"kid": key.thumbprint} for key in keys]}


def _base64(data: bytes) -> bytes:
    return binascii.b2a_base64(data, newline=False).rstrip(b"=").translate(_TO_URL)


def _context(purpose: str) -> bytes:
    # What was signed for one purpose must never verify for another.
    return f"capneg.v1.{purpose}\n".encode()


def read_pem_key(text: str, source: str, half: Literal["PUBLIC", "PRIVATE"]) -> str:
    """The key in base64url. The InvalidInput for anything else quotes none of the text."""
    found = re.search(f"-----BEGIN {half} KEY-----([\\w+/=\\s]+)-----END", text, re.ASCII)
    try:
        der = base64.b64decode(found[1] + "==") if found else b""
    except ValueError as error:
        raise InvalidInput(str(error), source=source) from None
    if der[:-32] != _DER_PREFIXES[half]:
        problem = f"is not an unencrypted Ed25519 {half.lower()} key in PEM form"
        raise InvalidInput(problem, source=source)
    return to_base64(der[-32:])
