"""Whether a negotiation holds. Each check raises BindingRefused, whose code is the verdict.

Forgery is looked for before dates, so that an edited file is never reported as merely lapsed.
"""

from typing import Any, Final

from capneg.manifest import _seal
from capneg.manifest._errors import BindingRefused, ManifestError, NegotiationError, specific_code
from capneg.manifest._grammar import checked_scope
from capneg.manifest._manifest import CapabilityManifest, is_in_the_future, manifest_from_dict
from capneg.manifest._offer import Offer
from capneg.manifest._record import (
    ADVERTISE,
    BIND,
    QUERY,
    REJECT,
    NegotiationRecord,
    NegotiationState,
)
from capneg.manifest._scope import ACCESSES
from capneg.manifest._signing import same_secret
from capneg.manifest._values import quote
from capneg.manifest._verify import check_dates, check_signature, spell_moment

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


def judge(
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
    extent = _check_seal(record, key) if record.state is NegotiationState.BOUND else "manifest_only"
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


def _check_seal(record: NegotiationRecord, key: str) -> str:
    tagged = _seal.has_tag(record)
    if tagged and not _seal.tag_matches(record, key):
        problem = "the tag on the binding's id is wrong: an id was changed, or the key is another"
        raise BindingRefused(problem, code="bad_binding_tag")
    payload = record.payload_of(BIND)
    if _seal.MAC_MEMBER not in payload:
        if _seal.was_made_with_mac(record, key):
            raise BindingRefused("the binding's MAC was removed", code="bad_binding_mac")
        return "tag_only" if tagged else "manifest_only"
    if not same_secret(payload[_seal.MAC_MEMBER], _seal.binding_mac(record, key)):
        problem = "the binding's MAC is wrong: the binding was changed after it was made"
        raise BindingRefused(problem, code="bad_binding_mac")
    return "whole_binding"


def _check_binding(record: NegotiationRecord, manifest: CapabilityManifest, now: int) -> None:
    offer, agreed = Offer(manifest.scope), checked_scope(record.agreed_scope, "agreed_scope")
    for access in ACCESSES:
        if path := offer.excess(access, agreed):
            problem = f"the binding grants {access} on {quote(path)}, and the manifest does not"
            raise BindingRefused(problem, code="scope_exceeds_manifest")
    if now >= record.binding_expires_at:
        problem = f"the binding expired at {spell_moment(record.binding_expires_at)}"
        raise BindingRefused(problem, code="binding_expired")
    if is_in_the_future(made := _seal.bound_at(record), now):
        problem = f"the binding is dated {spell_moment(made)}, which is still to come"
        raise BindingRefused(problem, code="binding_not_yet_valid")
