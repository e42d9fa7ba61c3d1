"""The manifest: making it, reading it, and checking its signature and its dates."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Final

from capneg.manifest._errors import (
    ExpiredError,
    ManifestError,
    SignatureError,
    VersionIncompatibleError,
)
from capneg.manifest._scope import paths_of
from capneg.manifest._signing import key_bytes, same_secret, sign_payload
from capneg.manifest._validation import MODES, Checks, checked_scope, checked_tools, quote
from capneg_schemas.documents import LAST_MOMENT, format_moment

MANIFEST_VERSION: Final = "1.0.0"
SUPPORTED_SCHEMA_VERSIONS: Final = (MANIFEST_VERSION,)
DEFAULT_TTL_SECONDS: Final = 3600
CLOCK_SKEW_SECONDS: Final = 60
"""How far ahead a writer's clock may be. An expiry gets no such grace, which would extend it."""

_CHECK: Final = Checks(ManifestError)
_FORBID_NAMES: Final = frozenset(
    ("forbid", "forbids", "forbidden", "deny", "denied", "exclude", "excluded", "disallow")
)
_LIKE_FORBID: Final = re.compile(
    r"(?i)f[or]+[bd]i|forb|den[iy]|exc[el]|block|disallow|prohibit|no[_-]?(read|write)"
)
_LIKE_PATH: Final = re.compile(r"!?(?:/|\*|~/|\.[\w./]|[\w.-]++/(?:\S*\*|\Z))")
"""Absolute, a glob, a dotfile or a folder. A bare `a/b` is as likely to be a media type."""

_REASONS: Final = {
    "no_key": "missing secret_key",
    "unsigned": "missing signature",
    "bad_signature": "signature mismatch",
    "expired": "manifest expired",
    "not_yet_valid": "manifest not yet valid",
}


@dataclass
class CapabilityManifest:
    """What an agent says it can do. The constructor checks nothing; `create_manifest` does."""

    agent_id: str
    version: str
    schema_version: str
    tools: list[str]
    scope: dict[str, list[str]] = field(default_factory=lambda: {mode: [] for mode in MODES})
    model: str = ""
    context_window_tokens: int = 0
    skills: list[str] = field(default_factory=list)
    ttl_seconds: int = DEFAULT_TTL_SECONDS
    issued_at: int = 0
    expires_at: int = 0
    signature: str = ""

    def to_dict(self) -> dict[str, Any]:
        """All twelve members, as a copy."""
        return {name: _CHECK.data(getattr(self, name), name) for name in MEMBERS}

    def covers(self, requirement: str) -> bool:
        """Whether exactly this tool is listed."""
        return requirement in self.tools

    def tool_with_scope(self, requirement: str) -> str | None:
        """The tool, or else the first of the same name. It is a look-up, and permits nothing."""
        if not isinstance(requirement, str):
            return None
        name = requirement.partition(":")[0]
        related = (tool for tool in self.tools if tool.partition(":")[0] == name)
        return requirement if self.covers(requirement) else next(related, None)

    def scope_covers_read(self, path: str) -> bool:
        """Whether the path is offered for reading, and not forbidden."""
        return isinstance(path, str) and path in paths_of(self.scope, "read")

    def scope_covers_write(self, path: str) -> bool:
        """Whether the path is offered for writing, and not forbidden."""
        return isinstance(path, str) and path in paths_of(self.scope, "write")

    @property
    def valid_until(self) -> int | None:
        """The earlier of `expires_at` and the end of the TTL. None if neither date is stated."""
        end_of_ttl = self.issued_at and self.issued_at + self.ttl_seconds
        return min(filter(None, (self.expires_at, end_of_ttl)), default=None)

    def is_expired(self, now: int | None = None) -> bool:
        """True from the second of `valid_until` on."""
        return self.valid_until is not None and unix_seconds(now) >= self.valid_until


MEMBERS: Final = tuple(member.name for member in fields(CapabilityManifest))


def unix_seconds(now: float | None) -> int:
    return int(time.time() if now is None else now)


def is_in_the_future(stamp: int, now: int | None) -> bool:
    return stamp > unix_seconds(now) + CLOCK_SKEW_SECONDS


def create_manifest(
    agent_id: str,
    tools: Sequence[str],
    *,
    version: str = "1.0.0",
    schema_version: str = MANIFEST_VERSION,
    scope: Mapping[str, Sequence[str]] | None = None,
    model: str = "",
    context_window_tokens: int = 0,
    skills: Sequence[str] | None = None,
    ttl_seconds: int = DEFAULT_TTL_SECONDS,
    issued_at: int | None = None,
    secret_key: str = "",
) -> CapabilityManifest:
    """A new manifest. It is signed only if there is a key."""
    given = _CHECK.mapping(scope or {}, "scope")
    # A misspelt `forbid` would otherwise vanish.
    if unknown := [key for key in given if key not in MODES]:
        raise ManifestError(f"scope: {quote(unknown[0])} is not read, write or forbid")
    from_clock = issued_at is None or isinstance(issued_at, float)
    start = _CHECK.number(unix_seconds(issued_at) if from_clock else issued_at, "issued_at")
    members: dict[str, Any] = {
        "agent_id": agent_id,
        "version": version,
        "schema_version": schema_version,
        "tools": tools,
        "scope": {"read": [], "write": [], "forbid": [], **given},
        "model": model,
        "context_window_tokens": context_window_tokens,
        "skills": skills or [],
        "ttl_seconds": ttl_seconds,
        "issued_at": start,
        "expires_at": start + _CHECK.number(ttl_seconds, "ttl_seconds", least=1),
        "signature": "",
    }
    for name in ("agent_id", "version", "model"):
        _CHECK.text(members[name], name, empty=name == "model")
    manifest = manifest_from_dict(members)
    if secret_key:
        manifest.signature = signature_of(manifest, secret_key)
    return manifest


def manifest_from_dict(d: Mapping[str, Any]) -> CapabilityManifest:
    """Read a manifest, filling in what the format lets it omit. The signature is not checked."""
    data = _CHECK.mapping(d, "manifest")
    schema_version = _CHECK.text(data.get("schema_version", MANIFEST_VERSION), "schema_version")
    if schema_version not in SUPPORTED_SCHEMA_VERSIONS:
        problem = f"unsupported schema_version {quote(schema_version)}"
        raise VersionIncompatibleError(f"{problem}; only {MANIFEST_VERSION} is known")
    if not data.get("tools"):
        raise ManifestError("tools: a manifest must list at least one")
    _refuse_stray_forbids(data)
    _CHECK.no_call_restrictions(data, "manifest")
    window, ttl = data.get("context_window_tokens"), data.get("ttl_seconds", DEFAULT_TTL_SECONDS)
    return CapabilityManifest(
        # The format leaves these two unchecked, and signs an absent one as null.
        agent_id=_CHECK.data(data.get("agent_id"), "agent_id"),
        version=_CHECK.data(data.get("version"), "version"),
        schema_version=schema_version,
        tools=checked_tools(data["tools"], "tools"),
        scope=checked_scope(data.get("scope", {}), "scope"),
        model=_CHECK.text(data.get("model") or "", "model"),
        context_window_tokens=_CHECK.number(window or 0, "context_window_tokens"),
        skills=_CHECK.texts(data.get("skills") or [], "skills"),
        ttl_seconds=_CHECK.number(ttl, "ttl_seconds", least=1),
        issued_at=_date(data, "issued_at"),
        expires_at=_date(data, "expires_at"),
        signature=_CHECK.text(data.get("signature") or "", "signature"),
    )


def _refuse_stray_forbids(data: Mapping[str, Any]) -> None:
    """The format ignores unknown members, and so would grant what one of these takes away.

    All of `scope` is about paths, so any unknown key there is refused. The top level also holds
    vendors' data, so a key there is refused only if it is plainly a forbid.
    """
    scope = _CHECK.mapping(data.get("scope", {}), "scope")
    if strays := _unknown_keys(scope, MODES):
        raise ManifestError(
            f"scope: {quote(strays[0])} would not be enforced: use read, write or forbid, "
            "or start the key with 'x-' if it restricts nothing"
        )
    for name in _unknown_keys(data, MEMBERS):
        is_named_so = str(name).lower() in _FORBID_NAMES
        if is_named_so or (_LIKE_FORBID.search(str(name)) and _holds_paths(data[name])):
            problem = "would not be enforced: list forbidden paths under scope.forbid"
            raise ManifestError(f"{quote(name)} {problem}")


def _unknown_keys(data: Mapping[str, Any], known: Sequence[str]) -> list[str]:
    """Those with a value, other than extensions."""
    return [key for key in data if key not in known and data[key] and not str(key).startswith("x-")]


def _holds_paths(value: object, depth: int = 2) -> bool:
    """Whether it is a path, or a list or an object with one, such as `{"read": ["/a"]}`."""
    if isinstance(value, str):
        return _LIKE_PATH.match(value) is not None
    if depth and isinstance(value, Mapping | list | tuple):
        members = value.values() if isinstance(value, Mapping) else value
        return any(_holds_paths(member, depth - 1) for member in members)
    return False


def manifest_to_dict(m: CapabilityManifest) -> dict[str, Any]:
    """The same as `m.to_dict()`."""
    if not isinstance(m, CapabilityManifest):
        raise ManifestError(f"expected a CapabilityManifest, got a {type(m).__name__}")
    return m.to_dict()


def rechecked(manifest: CapabilityManifest) -> CapabilityManifest:
    """A validated copy, since callers can set a manifest's attributes to anything."""
    return manifest_from_dict(manifest_to_dict(manifest))


def signature_of(manifest: CapabilityManifest, secret_key: str) -> str:
    """The signature that the key gives over all the other members."""
    members = manifest.to_dict()
    del members["signature"]
    return sign_payload(members, secret_key)


def _date(data: Mapping[str, Any], name: str) -> int:
    value = data.get(name) or 0
    return _CHECK.number(1 if value is True else value, name)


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
        # A manifest that cannot be written as JSON cannot have a right signature.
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
        raise ExpiredError(f"manifest expired at {describe_time(manifest.valid_until or 0)}")
    if is_in_the_future(manifest.issued_at, now):
        raise ExpiredError(
            f"manifest not yet valid: it is dated {describe_time(manifest.issued_at)}, "
            f"more than {CLOCK_SKEW_SECONDS} seconds ahead of this clock",
            code="not_yet_valid",
        )


def describe_time(seconds: int) -> str:
    return format_moment(seconds) if 0 <= seconds <= LAST_MOMENT else f"{seconds} (Unix seconds)"
