"""Whether a manifest is to be trusted: its signature first, and then its dates."""

from typing import Final

from capneg.manifest._errors import ExpiredError, ManifestError, SignatureError
from capneg.manifest._manifest import (
    CLOCK_SKEW_SECONDS,
    SUPPORTED_SCHEMA_VERSIONS,
    CapabilityManifest,
    is_in_the_future,
    signature_of,
)
from capneg.manifest._signing import key_bytes, same_secret
from capneg_schemas import moments

_REASONS: Final = {
    "no_key": "missing secret_key",
    "unsigned": "missing signature",
    "bad_signature": "signature mismatch",
    "expired": "manifest expired",
    "not_yet_valid": "manifest not yet valid",
}


def verify_manifest(
    manifest: CapabilityManifest,
    secret_key: str,
    *,
    check_ttl: bool = True,
    now: int | None = None,
    require_signature: bool = True,
) -> tuple[bool, str]:
    """Whether the manifest holds, and a fixed reason. A signature that is present must be right."""
    if not isinstance(manifest, CapabilityManifest):
        return False, "manifest is not a CapabilityManifest"
    try:
        key_bytes(secret_key)
        if manifest.schema_version not in SUPPORTED_SCHEMA_VERSIONS:
            return False, f"unsupported schema_version {manifest.schema_version!r}"
        if manifest.signature or require_signature:
            check_signature(manifest, secret_key)
        if check_ttl:
            check_dates(manifest, now)
    except ManifestError as error:
        # What cannot even be spelled for signing has no right signature.
        return False, _REASONS.get(error.code, _REASONS["bad_signature"])
    return True, "valid"


def check_signature(manifest: CapabilityManifest, secret_key: str) -> None:
    key_bytes(secret_key)
    if not manifest.signature:
        raise ManifestError("missing signature: the manifest was never signed", code="unsigned")
    if not same_secret(manifest.signature, signature_of(manifest, secret_key)):
        raise SignatureError(
            "signature mismatch: the manifest was changed, or signed with another key"
        )


def check_dates(manifest: CapabilityManifest, now: int | None) -> None:
    if manifest.is_expired(now):
        raise ExpiredError(f"manifest expired at {spell_moment(manifest.valid_until or 0)}")
    if is_in_the_future(manifest.issued_at, now):
        raise ExpiredError(
            f"manifest not yet valid: it is dated {spell_moment(manifest.issued_at)}, "
            f"more than {CLOCK_SKEW_SECONDS} seconds ahead of this clock",
            code="not_yet_valid",
        )


def spell_moment(seconds: int) -> str:
    return moments.spell(seconds) if 0 <= seconds <= moments.LAST else f"{seconds} (Unix seconds)"
