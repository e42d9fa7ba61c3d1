"""The negotiation file: its format, and whether the binding in it holds.

With a key, a binding gets two protections. The tag on its id is the format's own, and covers only
two ids. Our MAC covers the whole binding, and lies in the BIND payload, the one place where
`agent-capability-negotiation` keeps unknown members. The id is also marked with the key, so that a
binding whose MAC was removed cannot pass for one that never had it.

Each check raises BindingRefused, whose code is the verdict. Forgery is looked for before dates, so
that an edited file is never reported as merely expired.
"""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, Final, Self

from capneg.manifest._errors import BindingRefused, ManifestError, NegotiationError, specific_code
from capneg.manifest._manifest import (
    CapabilityManifest,
    check_dates,
    check_signature,
    describe_time,
    is_in_the_future,
    manifest_from_dict,
    manifest_to_dict,
)
from capneg.manifest._scope import ScopeComparer
from capneg.manifest._signing import SIG_PREFIX, same_secret, sign_payload, utf8
from capneg.manifest._validation import Checks, checked_scope, quote
from capneg_schemas.documents import ACCESSES

QUERY: Final = "CAPABILITY_QUERY"
ADVERTISE: Final = "CAPABILITY_ADVERTISE"
BIND: Final = "CAPABILITY_BIND"
REJECT: Final = "NEGOTIATE_REJECT"

_TEXTS: Final = (
    *("negotiation_id", "parent_id", "subagent_id"),
    *("binding_id", "rejection_reason", "rejection_party"),
)
_DATES: Final = ("binding_expires_at", "created_at", "updated_at")
_CHECK: Final = Checks(NegotiationError)

MAC_MEMBER: Final = "binding_mac"

_MAC_VERSION: Final = "v1"
_PREFIX: Final = "bind-"
_STEM_LENGTH: Final = len(_PREFIX) + 12
_MARK_LENGTH: Final = 8


class _UnknownState(NegotiationError, ValueError):
    """Callers catch a ValueError here, as from any enum."""


class NegotiationState(str, Enum):  # noqa: UP042 (a StrEnum would print differently)
    """`BOUND` and `REJECTED` are final."""

    QUERY_SENT = "query_sent"
    ADVERTISED = "advertised"
    BOUND = "bound"
    REJECTED = "rejected"

    @classmethod
    def from_str(cls, s: str) -> Self:
        for state in cls:
            if state.value == s:
                return state
        known = ", ".join(state.value for state in cls)
        raise _UnknownState(f"state: {quote(s)} is not one of {known}")


@dataclass
class NegotiationMessage:
    """One step, with its time and its place in the order."""

    kind: str
    payload: dict[str, Any]
    ts: int = 0
    seq: int = 0

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"payload": _CHECK.data(self.payload, "payload")}


@dataclass
class NegotiationRecord:
    """The thirteen members of the file."""

    negotiation_id: str
    parent_id: str
    subagent_id: str
    state: NegotiationState = NegotiationState.QUERY_SENT
    messages: list[NegotiationMessage] = field(default_factory=list)
    manifest: CapabilityManifest | None = None
    agreed_scope: dict[str, list[str]] = field(default_factory=dict)
    binding_id: str = ""
    binding_expires_at: int = 0
    rejection_reason: str = ""
    rejection_party: str = ""
    created_at: int = 0
    updated_at: int = 0

    def to_dict(self) -> dict[str, Any]:
        """All members, as a copy."""
        return {member.name: getattr(self, member.name) for member in fields(self)} | {
            "state": NegotiationState.from_str(self.state).value,
            "messages": [message.to_dict() for message in self.messages],
            "manifest": None if self.manifest is None else manifest_to_dict(self.manifest),
            "agreed_scope": _CHECK.data(self.agreed_scope, "agreed_scope"),
        }

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> Self:
        """Read a file's data. Only its form is checked here; the status says whether it holds."""
        data = _CHECK.mapping(d, "negotiation")
        _CHECK.no_call_restrictions(data, "negotiation")
        members: dict[str, Any] = {name: _CHECK.text(data.get(name) or "", name) for name in _TEXTS}
        members |= {name: _CHECK.number(data.get(name) or 0, name) for name in _DATES}
        messages = enumerate(_CHECK.entries(data.get("messages") or [], "messages"))
        scope = _CHECK.mapping(data.get("agreed_scope") or {}, "agreed_scope")
        _CHECK.no_call_restrictions(scope, "agreed_scope")
        return cls(
            state=NegotiationState.from_str(data.get("state", NegotiationState.QUERY_SENT)),
            messages=[_message(entry, f"messages[{index}]") for index, entry in messages],
            manifest=manifest_from_dict(data["manifest"]) if data.get("manifest") else None,
            agreed_scope=_CHECK.data(scope, "agreed_scope"),
            **members,
        )

    def payload_of(self, kind: str) -> dict[str, Any]:
        """That of the first message of the kind; empty if there is none."""
        return next((message.payload for message in self.messages if message.kind == kind), {})


def _message(entry: object, place: str) -> NegotiationMessage:
    data = _CHECK.mapping(entry, place)
    payload = _CHECK.mapping(data.get("payload"), f"{place}.payload")
    return NegotiationMessage(
        kind=_CHECK.text(data.get("kind"), f"{place}.kind"),
        payload=_CHECK.data(payload, f"{place}.payload"),
        ts=_CHECK.number(data.get("ts", 0), f"{place}.ts"),
        seq=_CHECK.number(data.get("seq", 0), f"{place}.seq"),
    )


def random_id() -> str:
    return os.urandom(6).hex()


def new_binding_id(negotiation_id: str, secret_key: str) -> str:
    stem = _PREFIX + random_id()
    if not secret_key:
        return stem
    return _tagged(_marked(stem, negotiation_id, secret_key), negotiation_id, secret_key)


def has_tag(record: NegotiationRecord) -> bool:
    return len(record.binding_id) > _STEM_LENGTH


def tag_matches(record: NegotiationRecord, secret_key: str) -> bool:
    expected = _tagged(record.binding_id[:_STEM_LENGTH], record.negotiation_id, secret_key)
    return record.binding_id.isascii() and same_secret(record.binding_id, expected)


def was_made_with_mac(record: NegotiationRecord, secret_key: str) -> bool:
    stem = record.binding_id[:_STEM_LENGTH]
    return same_secret(stem, _marked(stem, record.negotiation_id, secret_key))


def binding_mac(record: NegotiationRecord, secret_key: str) -> str:
    data = record.to_dict()
    covered = ("negotiation_id", "parent_id", "subagent_id", "manifest", "agreed_scope")
    binding = {name: data[name] for name in (*covered, "binding_id", "binding_expires_at")}
    binding["bound_at"] = bound_at(record)
    # No manifest has this member, so neither signature can stand in for the other.
    signed = {f"capneg-binding-{_MAC_VERSION}": binding}
    return f"{_MAC_VERSION}:{sign_payload(signed, secret_key)}"


def bound_at(record: NegotiationRecord) -> int:
    return next(message.ts for message in record.messages if message.kind == BIND)


def _tagged(stem: str, negotiation_id: str, secret_key: str) -> str:
    text = utf8(f"{stem}:{secret_key}:{negotiation_id}", "an id or the key")
    return f"{stem}-{hashlib.sha256(text).hexdigest()[:8]}"


def _marked(stem: str, negotiation_id: str, secret_key: str) -> str:
    opening = stem[: _STEM_LENGTH - _MARK_LENGTH]
    mark = sign_payload({"capneg-binding-mark": [opening, negotiation_id]}, secret_key)
    return opening + mark.removeprefix(SIG_PREFIX)[:_MARK_LENGTH]


_STEPS: Final[dict[NegotiationState, list[list[str]]]] = {
    NegotiationState.QUERY_SENT: [[]],
    NegotiationState.ADVERTISED: [[ADVERTISE]],
    NegotiationState.BOUND: [[ADVERTISE, BIND]],
    NegotiationState.REJECTED: [[REJECT], [ADVERTISE, REJECT]],
}
_WEAK: Final = {
    "manifest_only": "the binding has no tag and no MAC, so it may be forged",
    "tag_only": "the binding has a tag but no MAC, so its scope and expiry may have been changed",
}


def binding_status(
    record: NegotiationRecord, key: str, now: int, *, require_mac: bool, accept_weak_binding: bool
) -> dict[str, Any]:
    """The members that we add to a status."""
    authenticated = "nothing" if key else "no_key"
    verdict, problem, valid_until = "valid", "", 0
    try:
        check_consistency(record)
        if manifest := None if record.state is NegotiationState.REJECTED else record.manifest:
            authenticated = authenticate(record, manifest, key)
            check_agent(record, manifest)
            if record.state is NegotiationState.BOUND:
                _check_binding(record, manifest, now)
                valid_until = min(filter(None, (record.binding_expires_at, manifest.valid_until)))
            check_manifest_dates(manifest, now)
        is_weak = record.state is NegotiationState.BOUND and authenticated in _WEAK
        if is_weak and not accept_weak_binding:
            problem = f"{_WEAK[authenticated]}; bind it again with capneg and the key"
            raise BindingRefused(problem, code="binding_not_authenticated")
        if require_mac and authenticated != "whole_binding":
            raise BindingRefused("no MAC vouches for a binding", code="binding_not_authenticated")
    except (ManifestError, NegotiationError) as error:
        verdict = specific_code(error) or "unreadable_scope"
        problem, valid_until = str(error), 0
    return {
        "verdict": verdict,
        "problem": problem,
        "authenticated": authenticated,
        "valid_until": valid_until,
    }


def check_consistency(record: NegotiationRecord) -> None:
    """The members at the top must be what the messages led to."""
    known = (QUERY, ADVERTISE, BIND, REJECT)
    kinds = [message.kind for message in record.messages if message.kind in known]
    # A record that was built by its constructor has no query.
    queried = kinds[:1] == [QUERY]
    if kinds[queried:] not in _STEPS[record.state]:
        problem = f"the messages {quote(kinds)} do not lead to the state {record.state.value}"
        raise BindingRefused(problem, code="inconsistent")
    query, bind, reject = map(record.payload_of, (QUERY, BIND, REJECT))
    told = {
        "manifest": _advertised(record) if ADVERTISE in kinds else None,
        "agreed_scope": bind.get("agreed_scope", {}),
        "binding_id": bind.get("binding_id", ""),
        "binding_expires_at": bind.get("expires_at", 0),
        "rejection_reason": reject.get("reason", ""),
        "rejection_party": reject.get("party", ""),
    }
    if queried:
        told |= {party: query.get(party) for party in ("parent_id", "subagent_id")}
    for name, value in told.items():
        if getattr(record, name) != value:
            problem = f"{name} was changed: it is not what the messages say"
            raise BindingRefused(problem, code="inconsistent")


def authenticate(record: NegotiationRecord, manifest: CapabilityManifest, key: str) -> str:
    """How much the key vouches for."""
    if not key:
        return "no_key"
    extent = (
        _check_tag_and_mac(record, key)
        if record.state is NegotiationState.BOUND
        else "manifest_only"
    )
    try:
        check_signature(manifest, key)
    except ManifestError as error:
        raise BindingRefused(str(error), code="manifest_bad_signature") from None
    return extent


def check_agent(record: NegotiationRecord, manifest: CapabilityManifest) -> None:
    if not record.subagent_id or manifest.agent_id != record.subagent_id:
        raise BindingRefused(
            f"the manifest is that of {quote(manifest.agent_id)}, "
            f"but the subagent is {quote(record.subagent_id)}",
            code="agent_mismatch",
        )


def check_manifest_dates(manifest: CapabilityManifest, now: int) -> None:
    try:
        check_dates(manifest, now)
    except ManifestError as error:
        raise BindingRefused(str(error), code=f"manifest_{error.code}") from None


def _advertised(record: NegotiationRecord) -> CapabilityManifest:
    try:
        return manifest_from_dict(record.payload_of(ADVERTISE).get("manifest", {}))
    except ManifestError as error:
        problem = f"the advertised manifest cannot be read: {error}"
        raise BindingRefused(problem, code="inconsistent") from None


def _check_tag_and_mac(record: NegotiationRecord, key: str) -> str:
    tagged = has_tag(record)
    if tagged and not tag_matches(record, key):
        problem = "the tag on the binding's id is wrong: an id was changed, or the key is another"
        raise BindingRefused(problem, code="bad_binding_tag")
    payload = record.payload_of(BIND)
    if MAC_MEMBER not in payload:
        if was_made_with_mac(record, key):
            raise BindingRefused("the binding's MAC was removed", code="bad_binding_mac")
        return "tag_only" if tagged else "manifest_only"
    if not same_secret(payload[MAC_MEMBER], binding_mac(record, key)):
        problem = "the binding's MAC is wrong: the binding was changed after it was made"
        raise BindingRefused(problem, code="bad_binding_mac")
    return "whole_binding"


def _check_binding(record: NegotiationRecord, manifest: CapabilityManifest, now: int) -> None:
    offer, agreed = (
        ScopeComparer(manifest.scope),
        checked_scope(record.agreed_scope, "agreed_scope"),
    )
    for access in ACCESSES:
        if path := offer.excess(access, agreed):
            problem = f"the binding grants {access} on {quote(path)}, and the manifest does not"
            raise BindingRefused(problem, code="scope_exceeds_manifest")
    if now >= record.binding_expires_at:
        problem = f"the binding expired at {describe_time(record.binding_expires_at)}"
        raise BindingRefused(problem, code="binding_expired")
    if is_in_the_future(made := bound_at(record), now):
        problem = f"the binding is dated {describe_time(made)}, which is still to come"
        raise BindingRefused(problem, code="binding_not_yet_valid")
