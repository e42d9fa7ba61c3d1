"""The steps of the handshake. A step that is refused leaves the negotiation unchanged."""

from collections.abc import Sequence
from typing import Any, Final

from capneg.manifest._errors import (
    BindingRefused,
    InvalidStateTransition,
    ManifestError,
    NegotiationError,
    specific_code,
)
from capneg.manifest._manifest import (
    DEFAULT_TTL_SECONDS,
    MANIFEST_VERSION,
    CapabilityManifest,
    unix_seconds,
)
from capneg.manifest._negotiation import (
    ADVERTISE,
    BIND,
    MAC_MEMBER,
    QUERY,
    REJECT,
    NegotiationMessage,
    NegotiationRecord,
    NegotiationState,
    authenticate,
    binding_mac,
    binding_status,
    check_agent,
    check_consistency,
    check_manifest_dates,
    new_binding_id,
    random_id,
)
from capneg.manifest._report import manifest_for_negotiation
from capneg.manifest._scope import ScopeComparer, ScopeLists
from capneg.manifest._signing import key_bytes
from capneg.manifest._validation import Checks, checked_scope, quote
from capneg_schemas.documents import ACCESSES

_CHECK: Final = Checks(NegotiationError)


class Negotiation(NegotiationRecord):
    """One handshake between a parent and a subagent."""

    def status(
        self,
        *,
        secret_key: str | None = None,
        now: int | None = None,
        require_mac: bool = False,
        accept_weak_binding: bool = False,
    ) -> dict[str, Any]:
        """The same as `status_of`."""
        return status_of(
            self,
            secret_key=secret_key,
            now=now,
            require_mac=require_mac,
            accept_weak_binding=accept_weak_binding,
        )


def issue_query(parent_id: str, subagent_id: str) -> Negotiation:
    """Open a negotiation."""
    parties = {"parent_id": parent_id, "subagent_id": subagent_id}
    for name, party in parties.items():
        _CHECK.text(party, name, empty=False)
    now = unix_seconds(None)
    neg = Negotiation(f"neg-{random_id()}", parent_id, subagent_id, created_at=now)
    payload = parties | {"protocol_version": MANIFEST_VERSION}
    return _step(neg, NegotiationState.QUERY_SENT, QUERY, payload, now)


def advertise(neg: Negotiation, manifest: CapabilityManifest) -> Negotiation:
    """Attach the subagent's manifest. It is `bind` that judges it."""
    _check_state(neg, "advertise", NegotiationState.QUERY_SENT)
    payload = {"manifest": manifest_for_negotiation(manifest).to_dict()}
    neg.manifest = manifest
    return _step(neg, NegotiationState.ADVERTISED, ADVERTISE, payload, unix_seconds(None))


def bind(
    neg: Negotiation,
    *,
    agreed_scope_read: Sequence[str] | None = None,
    agreed_scope_write: Sequence[str] | None = None,
    agreed_forbid: Sequence[str] | None = None,
    binding_ttl_seconds: int = DEFAULT_TTL_SECONDS,
    secret_key: str = "",
    now: int | None = None,
) -> Negotiation:
    """Agree on a scope within the manifest, or raise BindingRefused.

    Only with a key is the manifest's signature checked, and the binding authenticated.
    """
    _check_state(neg, "bind", NegotiationState.ADVERTISED)
    lifetime = _CHECK.number(binding_ttl_seconds, "binding_ttl_seconds", least=1)
    asked = {"read": agreed_scope_read, "write": agreed_scope_write, "forbid": agreed_forbid}
    start = unix_seconds(now)
    try:
        draft = _copy(neg)
        manifest = _trusted_manifest(draft, secret_key, start)
        scope = checked_scope({mode: entries or [] for mode, entries in asked.items()}, "agreed")
        draft.agreed_scope = _agree(ScopeComparer(manifest.scope), scope)
        draft.binding_id = new_binding_id(draft.negotiation_id, secret_key)
        end = manifest.valid_until or start + manifest.ttl_seconds
        draft.binding_expires_at = min(start + lifetime, end)
        payload = {
            "binding_id": draft.binding_id,
            "expires_at": draft.binding_expires_at,
            "agreed_scope": _CHECK.data(draft.agreed_scope, "agreed"),
        }
        if secret_key:
            _step(draft, NegotiationState.BOUND, BIND, payload, start)
            payload[MAC_MEMBER] = binding_mac(draft, secret_key)
    except ManifestError as error:
        raise BindingRefused(str(error), code=specific_code(error)) from None
    neg.agreed_scope, neg.binding_id = draft.agreed_scope, draft.binding_id
    neg.binding_expires_at = draft.binding_expires_at
    return _step(neg, NegotiationState.BOUND, BIND, payload, start)


def reject(neg: Negotiation, reason: str, party: str = "parent") -> Negotiation:
    """End a negotiation that is not bound."""
    _check_state(neg, "reject", NegotiationState.QUERY_SENT, NegotiationState.ADVERTISED)
    _CHECK.text(reason, "reason", empty=False)
    if party not in ("parent", "subagent"):
        raise NegotiationError(f"party: {quote(party)} is neither parent nor subagent")
    neg.rejection_reason, neg.rejection_party = reason, party
    payload = {"reason": reason, "party": party}
    return _step(neg, NegotiationState.REJECTED, REJECT, payload, unix_seconds(None))


def status_of(
    neg: Negotiation,
    *,
    secret_key: str | None = None,
    now: int | None = None,
    require_mac: bool = False,
    accept_weak_binding: bool = False,
) -> dict[str, Any]:
    """Where the negotiation stands, its `verdict`, and how far it was `authenticated`.

    With a key, a binding that has no MAC is valid only with `accept_weak_binding`. With
    `require_mac`, nothing is valid but a binding whose MAC was checked.
    """
    if secret_key is not None:
        key_bytes(secret_key)
    record = _copy(neg)
    return {
        "negotiation_id": record.negotiation_id,
        "state": record.state.value,
        "parent_id": record.parent_id,
        "subagent_id": record.subagent_id,
        "message_count": len(record.messages),
        "has_manifest": record.manifest is not None,
        "binding_id": record.binding_id,
        "binding_expires_at": record.binding_expires_at,
        "rejection_reason": record.rejection_reason,
        "rejection_party": record.rejection_party,
        **binding_status(
            record,
            secret_key or "",
            unix_seconds(now),
            require_mac=require_mac,
            accept_weak_binding=accept_weak_binding,
        ),
    }


def _trusted_manifest(neg: Negotiation, secret_key: str, now: int) -> CapabilityManifest:
    if neg.manifest is None:
        raise BindingRefused("no manifest was advertised", code="inconsistent")
    # The signature first: it says more about a changed manifest than the second copy does.
    authenticate(neg, neg.manifest, secret_key)
    check_consistency(neg)
    check_agent(neg, neg.manifest)
    check_manifest_dates(neg.manifest, now)
    return neg.manifest


def _agree(offer: ScopeComparer, asked: ScopeLists) -> dict[str, list[str]]:
    gaps = [f"{access}: {gap.message}" for access in ACCESSES for gap in offer.gaps(access, asked)]
    if gaps:
        more = f" (and {len(gaps) - 5} more)" if len(gaps) > 5 else ""
        problem = f"the scope exceeds the manifest: {'; '.join(gaps[:5])}{more}"
        raise BindingRefused(problem, code="scope_exceeds_manifest")
    return checked_scope(offer.inherited_by(asked), "agreed")


def _copy(neg: Negotiation) -> Negotiation:
    """A validated copy, since callers can set a negotiation's attributes to anything."""
    _check_type(neg)
    return Negotiation.from_dict(neg.to_dict())


def _check_type(neg: object) -> None:
    if not isinstance(neg, Negotiation):
        raise NegotiationError(f"expected a Negotiation, got a {type(neg).__name__}")


def _check_state(neg: Negotiation, step: str, *allowed: NegotiationState) -> None:
    _check_type(neg)
    state = NegotiationState.from_str(neg.state)
    if state not in allowed:
        needed = " or ".join(each.value for each in allowed)
        raise InvalidStateTransition(f"{step} needs the state {needed}, but it is {state.value}")


def _step(
    neg: Negotiation, state: NegotiationState, kind: str, payload: dict[str, Any], now: int
) -> Negotiation:
    neg.messages.append(NegotiationMessage(kind, payload, now, len(neg.messages)))
    neg.state, neg.updated_at = state, now
    return neg
