"""The values of metric labels.

Each comes from this code or from the operator. What an agent sends only selects among them, so no
agent can create a series.
"""

from collections.abc import Mapping
from typing import Final, NamedTuple

from capneg._readers import HANDSHAKE_REVISIONS, STATELESS_REVISION
from capneg_schemas.decision import Decision
from capneg_schemas.documents import Policy, Request, rank

NONE: Final = "none"
OTHER: Final = "other"
PEER_TYPE_LABEL: Final = "type"

FAILURES: Final = frozenset(
    {
        *("audit_full", "busy", "changed", "handshake_timeout", "internal", "provider_absent"),
        *("overloaded", "rate_limited", "redis_unavailable", "store_unavailable", "timeout"),
        "worker_clock",
    }
)
"""Why a worker answers that it is unavailable."""
RETRY_CAUSES: Final = FAILURES | {"bad_reply", "bus_unavailable", "no_workers"}
LANES: Final = (
    *("negotiation", "guard", "provider", "heartbeat"),
    *("background", "probes", "ownership", "authorization"),
)
"""The lanes that shed load. The lane of revocations is not among them."""
PURPOSES: Final = (
    *("grants", "refusals", "offers", "answers", "calls", "anonymous_calls", "lost_calls"),
    *("tasks", "narrowing", "cache", "handshakes", "replicas"),
)
"""What an agent has an allowance of bytes for."""
AUTHORIZATIONS: Final = ("allowed", "over_budget", "needs_confirmation", "denied", "unavailable")
BAD_MESSAGES: Final = frozenset(
    {
        *("bad_subject", "clock_skew", "malformed", "unauthenticated", "unreadable"),
        *("credentials_expired", "unsupported_version", "wrong_agent"),
    }
)
DENIALS: Final = frozenset(
    {
        # A guard's.
        *("bad_proof", "bad_signature", "bad_token", "busy", "closed", "expired", "internal"),
        *("no_holder", "not_granted", "not_loaded", "over_limit", "revoked", "unconfirmed"),
        *("bad_amount", "forked", "unsupported_version", "wrong_holder", "wrong_provider"),
        *("cancelled", "needs_authorize", "needs_confirmation", "over_budget"),
        # The gateways' and the hook's.
        *("bad_command", "bad_json", "bad_message", "bad_params", "bad_path", "batch"),
        *("extension_required", "header_mismatch", "no_grant", "no_session", "protected"),
        "unmapped",
        *("skills_unchecked", "too_large", "tool_changed", "unasked", "unknown_context"),
        *("unknown_method", "unknown_task", "wrong_version"),
    }
)

_VERSIONS: Final = {
    "mcp": (STATELESS_REVISION, *HANDSHAKE_REVISIONS),
    "a2a": ("0.1", "0.2", "0.3", "1.0"),
}
_NOT_A_LOSS: Final = ("deprecated", "qualifier_not_offered")


class OutcomeLabels(NamedTuple):
    """How one negotiation ended. The fields are the labels of `capneg_outcomes_total`."""

    outcome: str
    peer_type: str
    reason: str
    protocol: str = NONE
    version: str = NONE


def among(known: frozenset[str], claimed: str | None) -> str:
    return claimed if claimed in known else OTHER


def peer_type(enrolled_with: Mapping[str, str]) -> str:
    return enrolled_with.get(PEER_TYPE_LABEL) or NONE


def reason_for(decision: Decision) -> str:
    """The code of the first thing that was not met. The engine sets codes, so they are bounded."""
    if decision.outcome == "agreed":
        return NONE
    if decision.tier:
        return "fallback"
    severity = "warn" if decision.agreed else "error"
    codes = (each.code for each in decision.findings if each.severity == severity)
    return next((code for code in codes if code not in _NOT_A_LOSS), OTHER)


def protocol_of(decision: Decision, request: Request, policy: Policy) -> tuple[str, str]:
    """What was agreed; for a refusal, the requester's first choice, with no version."""
    if decision.agreed and (agreed := decision.agreed.protocol):
        if agreed.version in _VERSIONS.get(agreed.name, ()):
            return agreed.name, agreed.version
        known = _known_versions(agreed.name, policy)
        version = next((each for each in known if rank(each) == rank(agreed.version)), OTHER)
        return agreed.name if known else OTHER, version
    if decision.agreed or not request.protocols:
        return NONE, NONE
    name = request.protocols[0].name
    return name if _known_versions(name, policy) else OTHER, NONE


def _known_versions(protocol: str, policy: Policy) -> tuple[str, ...]:
    floors = (rule.min_versions[protocol] for rule in policy.rules if protocol in rule.min_versions)
    return (*_VERSIONS.get(protocol, ()), *floors)
