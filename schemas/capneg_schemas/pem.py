"""Ed25519 keys in the PEM files that `openssl` writes (RFC 8410)."""

import base64
import re
from typing import Final, Literal

from capneg_schemas.errors import InvalidInput
from capneg_schemas.signing import to_base64

# An Ed25519 key's DER form is a fixed prefix and the key's 32 bytes.
_PREFIXES: Final = {
    "PUBLIC": bytes.fromhex("302a300506032b6570032100"),
    "PRIVATE": bytes.fromhex("302e020100300506032b657004220420"),
}


def read_key(text: str, source: str, half: Literal["PUBLIC", "PRIVATE"]) -> str:
    """The key in base64url. The InvalidInput for anything else quotes none of the text."""
    found = re.search(f"-----BEGIN {half} KEY-----([\\w+/=\\s]+)-----END", text, re.ASCII)
    try:
        der = base64.b64decode(found[1] + "==") if found else b""
    except ValueError as error:
        raise InvalidInput(str(error), source=source) from None
    if der[:-32] != _PREFIXES[half]:
        problem = f"is not an unencrypted Ed25519 {half.lower()} key in PEM form"
        raise InvalidInput(problem, source=source)
    return to_base64(der[-32:])
