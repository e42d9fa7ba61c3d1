"""The negotiation file: its states, its messages, and how it is read and written."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, Final, Self

from capneg.manifest._errors import NegotiationError
from capneg.manifest._manifest import CapabilityManifest, manifest_from_dict, manifest_to_dict
from capneg.manifest._values import Checks, quote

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
        members: dict[str, Any] = {name: _CHECK.text(data.get(name) or "", name) for name in _TEXTS}
        members |= {name: _CHECK.number(data.get(name) or 0, name) for name in _DATES}
        messages = enumerate(_CHECK.entries(data.get("messages") or [], "messages"))
        scope = _CHECK.mapping(data.get("agreed_scope") or {}, "agreed_scope")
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
