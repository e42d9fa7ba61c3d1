"""A manifest as one URL-safe word: its JSON in base64, under the manifest's own signature."""

import base64
from typing import Any

from capneg._readers import MAX_FILE_SIZE, parse_json_file
from capneg.manifest._errors import ManifestError
from capneg.manifest._manifest import (
    CapabilityManifest,
    check_dates,
    check_signature,
    manifest_from_dict,
    rechecked,
    signature_of,
)
from capneg.manifest._signing import canonical_bytes
from capneg.manifest._validation import Checks
from capneg_schemas.errors import InvalidInput


def tokenize_manifest(manifest: CapabilityManifest, secret_key: str) -> str:
    """The token. An unsigned manifest is signed; one with a wrong signature is refused."""
    signed = rechecked(manifest)
    if manifest.signature:
        check_signature(manifest, secret_key)
    signed.signature = signature_of(signed, secret_key)
    return base64.urlsafe_b64encode(canonical_bytes(signed.to_dict())).decode().rstrip("=")


def untokenize_manifest(
    token: str, secret_key: str, *, check_ttl: bool = True, now: int | None = None
) -> CapabilityManifest:
    """The manifest in a token, once its signature and its dates are checked."""
    manifest = manifest_from_dict(decode_token(token))
    check_signature(manifest, secret_key)
    if check_ttl:
        check_dates(manifest, now)
    return manifest


def decode_token(token: str) -> dict[str, Any]:
    if not (isinstance(token, str) and token.strip()):
        raise ManifestError("the token is empty, or is not text", code="invalid_token")
    if len(token) > MAX_FILE_SIZE:
        raise Checks(ManifestError).too_large("token", f"{MAX_FILE_SIZE >> 20} MiB")
    # Mail and terminals wrap long words.
    word = "".join(token.split()).rstrip("=")
    try:
        text = base64.b64decode(word + "=" * (-len(word) % 4), b"-_", validate=True).decode()
        data = parse_json_file(text, "token")
    except ValueError:
        problem = "not a token: it is not base64 of UTF-8 text; was it copied whole?"
    except InvalidInput as error:
        problem = f"not a token: inside it, {error.problem}"
    else:
        if isinstance(data, dict):
            return data
        problem = "not a token: it does not hold a JSON object"
    raise ManifestError(problem, code="invalid_token")
