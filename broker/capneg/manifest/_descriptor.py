"""A manifest as a provider's descriptor. What a descriptor cannot say is left out or lowered."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from capneg.manifest._errors import ManifestError
from capneg.manifest._manifest import (
    MEMBERS,
    CapabilityManifest,
    check_dates,
    check_signature,
    manifest_from_dict,
)
from capneg.manifest._scope import (
    ScopeLists,
    forbids,
    narrowest,
    negations,
    positives,
    scope_warnings,
    translated,
    widest,
)
from capneg.manifest._signing import SIG_PREFIX
from capneg.manifest._tokens import decode_token
from capneg.manifest._validation import MODES, quote
from capneg_schemas.documents import (
    ACCESSES,
    LAST_MOMENT,
    MAX_DURATION,
    MAX_NUMBER,
    Exact,
    Label,
    Tool,
    convert,
    derive_agent_name,
)
from capneg_schemas.errors import InvalidInput

Warn = Callable[[str], None]

_MANIFEST_KEYS: Final = frozenset(
    ("agent_id", "schema_version", "ttl_seconds", "issued_at", "context_window_tokens", "signature")
)
_CARD_KEYS: Final = frozenset(("name", "url", "capabilities", "protocolVersion", "serverInfo"))


def is_manifest(data: object) -> bool:
    """Whether the data is meant as a manifest, even a sparse or a broken one."""
    if not isinstance(data, Mapping) or "agent" in data:
        return False
    typical, tools = len(_MANIFEST_KEYS & data.keys()), data.get("tools")
    signature = data.get("signature")
    if typical > 1 and isinstance(signature, str) and signature.startswith(SIG_PREFIX):
        return True
    if isinstance(tools, list) and all(isinstance(tool, str) for tool in tools):
        return typical >= (1 if _CARD_KEYS.isdisjoint(data) else 2)
    return "agent_id" in data and data.keys() <= set(MEMBERS)


def token_payload(text: str) -> dict[str, Any] | None:
    """The JSON inside a token, unverified. None if the text is no token."""
    try:
        return decode_token(text)
    except ManifestError:
        return None


def describe_manifest(
    data: Mapping[str, Any], source: str, *, secret_key: str | None, warn: Warn
) -> dict[str, Any]:
    """Raises InvalidInput for a manifest out of date or, given a key, not signed with it."""
    try:
        manifest = manifest_from_dict(data)
        if secret_key is not None:
            check_signature(manifest, secret_key)
        check_dates(manifest, None)
        descriptor = _describe(manifest, warn)
    except ManifestError as error:
        raise InvalidInput(str(error), source=source, code=error.code) from None
    if secret_key is None:
        unchecked = "the manifest's signature was not checked, as no secret key was given"
        warn(unchecked if manifest.signature else "the manifest has no signature to be checked")
    for warning in ignored_members(data):
        warn(warning)
    return descriptor


def ignored_members(data: Mapping[str, Any]) -> list[str]:
    """A warning for each unknown member of a manifest that was read."""
    names = [name for name in data if name not in MEMBERS and not str(name).startswith("x-")]
    names += [f"scope.{name}" for name in data.get("scope", {}) if name not in MODES]
    return [f"{quote(name)} is ignored: it is no part of a manifest, nor signed" for name in names]


def _describe(manifest: CapabilityManifest, warn: Warn) -> dict[str, Any]:
    described: dict[str, Any] = {
        "agent": _agent(manifest.agent_id, warn),
        "version": _label(manifest.version, "version", warn),
        "ttl": _at_most(MAX_DURATION, manifest.ttl_seconds, "ttl_seconds", warn),
        "expires_at": _expiry(manifest, warn),
        "model": _label(manifest.model, "model", warn),
        "tools": _usable(manifest.tools, Tool, "tools", warn),
        "skills": _usable(manifest.skills, Exact, "skills", warn),
        "scope": _scope(manifest.scope, warn),
    }
    if window := manifest.context_window_tokens:
        name = "context_window_tokens"
        described["limits"] = {name: _at_most(MAX_NUMBER, window, name, warn)}
    return {key: value for key, value in described.items() if value}


def _agent(agent_id: object, warn: Warn) -> str:
    if not (isinstance(agent_id, str) and agent_id):
        raise ManifestError(f"agent_id: expected the agent's name, got {quote(agent_id)}")
    name = derive_agent_name(agent_id)
    if name != agent_id:
        warn(f"agent_id {quote(agent_id)} cannot be enrolled, so the agent is named {name!r}")
    return name


def _expiry(manifest: CapabilityManifest, warn: Warn) -> int | None:
    end = manifest.valid_until
    if end is None:
        warn("the manifest has no dates, so it never expires")
        return None
    if end != manifest.expires_at:
        warn("the manifest ends at issued_at + ttl_seconds, as expires_at is later or absent")
    return _at_most(LAST_MOMENT, end, "expires_at", warn)


def _at_most(limit: int, value: int, field: str, warn: Warn) -> int:
    if value > limit:
        warn(f"{field} {value} is lowered to {limit}, the most that a descriptor can state")
    return min(value, limit)


def _label(value: object, field: str, warn: Warn) -> str | None:
    return next(iter(_usable([value], Label, field, warn)), None) if value else None


def _usable(values: Iterable[object], kind: Any, field: str, warn: Warn) -> list[str]:
    kept = []
    for value in values:
        try:
            kept.append(convert(value, kind, field))
        except InvalidInput as error:
            warn(f"{field}: one value is left out: {error.problem}")
    return list(dict.fromkeys(kept))


def _scope(scope: ScopeLists, warn: Warn) -> dict[str, list[str]]:
    lists: dict[str, tuple[str, ...]] = {
        access: translated(narrowest, positives(scope[access])) for access in ACCESSES
    }
    lists["forbid"] = translated(widest, forbids(scope["forbid"]))
    for access in ACCESSES:
        lists[f"forbid_{access}"] = translated(widest, negations(scope[access]))
    for warning in scope_warnings(scope):
        warn(warning)
    return {key: list(patterns) for key, patterns in lists.items() if patterns}
