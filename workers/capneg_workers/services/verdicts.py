"""The pure steps before and after the engine, which need no server and no clock.

A worker and a replay both take them, so the two cannot drift apart. Every input of these functions
must therefore be in the audit record.
"""

from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from capneg import engine
from capneg.engine import Party, Reason, Rules, Verdict
from capneg_schemas.decision import Agreement, Finding
from capneg_schemas.documents import Descriptor, Endpoint, Policy, Request
from capneg_schemas.encoding import Canonical, canonical, encode
from capneg_schemas.memo import Memo, exact_key, fingerprint
from capneg_schemas.records import Hold, Parent, Side
from capneg_workers.store.offers import ResolvedOffer

MAX_DEPTH: Final = 16
"""The deepest delegation, whatever the policy says, so that the ancestors fit in a token."""

_BYTES_PER_JSON_BYTE: Final = 8
_EXPANDED: Final[Memo[tuple[object, ...], tuple[Canonical[Request], Request]]] = Memo(4 << 20)
_NARROWED: Final[Memo[bytes, ResolvedOffer | Verdict]] = Memo(4 << 20)


def expand_request(
    sent: Canonical[Request], policy: Policy, delegated: Parent | None
) -> tuple[Canonical[Request], Request]:
    """The request for the audit record, and the one for the engine, with its profile expanded."""
    if sent.value.profile is None and delegated is None:
        return sent, sent.value
    inherited = delegated and exact_key((delegated.agreed.protocol, delegated.agreed.options))
    key = sent.digest, engine.fingerprint_of(policy), inherited
    if (both := _EXPANDED.get(key)) is None:
        asking = engine.expand(sent.value, policy, "request")
        if delegated:
            sent = canonical(asking := engine.inheriting(asking, delegated.agreed))
        both = _EXPANDED.keep(key, (sent, asking), _BYTES_PER_JSON_BYTE * len(encode(asking)))
    return both


def inherits_verification(
    holders: Sequence[Party], provider: Party, policy: Policy, parent: Agreement | None
) -> bool:
    """Whether policy requires verified capabilities of a grant that these holders delegate."""
    return any(Rules(policy, each, provider, parent=parent).verifying_rule for each in holders)


def early_refusal(
    asking: Request,
    rules: Rules,
    provider: Party,
    *,
    hold: Hold | None,
    delegators: Sequence[Party],
    is_enrolled: bool,
) -> Verdict | None:
    """The refusal that follows from the policy and the holds alone, if there is one."""
    name = rules.requester
    if hold and (hold.agent, hold.provider) == (name, None) and not delegators:
        message, fix = f"it is suspended: {hold.reason}", "ask the operator to lift it"
        reason = Reason("suspended", message, fix, ("policy",), public=True)
        return engine.refusal(f"requester:{name}", reason)
    if delegators and len(delegators) > (depth := depth_for(delegators, provider, rules.policy)):
        message = f"it would be at depth {len(delegators)}, and policy allows {depth}"
        fix = "raise max_delegation_depth for each agent that the grant has passed through"
        reason = Reason("too_deep", message, fix, ("policy",), public=True)
        return engine.refusal("delegation", reason)
    hidden = None
    if hold:
        state = f"blocked from {hold.provider}" if hold.provider else "suspended"
        fix = f"capneg lift {hold.agent} {hold.provider or ''}".strip()
        hidden = Reason("on_hold", f"{hold.agent} is {state}: {hold.reason}", fix, ("policy",))
    elif not is_enrolled:
        hidden = Reason("not_allowed", f"{name} is not enrolled", "enrol it", ("policy",))
    if hidden or not rules.admit_pair:
        return engine.refuse_pair(asking, rules, hidden)
    return None


def shortened(verdict: Verdict) -> Verdict:
    """A refusal with only its first error."""

    def first(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        return tuple(each for each in findings if each.severity == "error")[:1]

    decision = replace(verdict.decision, findings=first(verdict.decision.findings))
    return Verdict(decision, first(verdict.disclosed))


def depth_for(holders: Sequence[Party], provider: Party, policy: Policy | None) -> int:
    """The depth of delegation that policy allows: the lowest among all the grant's holders."""
    depths = [Rules(policy, holder, provider).delegation_depth for holder in holders]
    return min([MAX_DEPTH, *depths])


def refused_by(side: Side, name: str, words: str) -> Verdict:
    reason = Reason("refused", f"{name} refused: {words}", f"ask {name}", (side,), public=True)
    return engine.refusal(f"{side}:{name}", reason)


def narrowed(
    standing: ResolvedOffer, answer: Descriptor | None, delegated: Parent | None
) -> ResolvedOffer | Verdict:
    """The offer within the provider's answer and the parent grant; a refusal if nothing is left."""
    if not (answer or delegated):
        return standing
    offers = engine.fingerprint_of(standing.descriptor), answer and engine.fingerprint_of(answer)
    replicas = answer and answer.endpoints in standing.endpoints_by_replica
    parent = delegated and (delegated.agreed, delegated.expires_at)
    key = fingerprint((standing.stated.digest, offers, replicas, parent))
    if (left := _NARROWED.get(key)) is None:
        left = _narrowed(standing, answer, delegated)
        _NARROWED.keep(key, left, 2000 + 3 * len(exact_key(left)))
    return left


def _narrowed(
    standing: ResolvedOffer, answer: Descriptor | None, delegated: Parent | None
) -> ResolvedOffer | Verdict:
    stated, offer = standing.stated, standing.descriptor
    if answer:
        if answer.model in (offer.model or "").splitlines():
            answer = replace(answer, model=offer.model)  # Another replica may serve the calls.
        # Only what is advertised can be a tool in its own right, as approvals go by that.
        pins = answer.tool_digests.items()
        known = {tool: pin for tool, pin in pins if ":" not in tool or tool in offer.tool_digests}
        if (both := engine.meet(replace(answer, tool_digests=known), offer)) is None:
            return _disjoint(offer.agent, "its answer")
        offer = replace(both, endpoints=_answered_endpoints(standing, answer))
        stated = canonical(offer)
    if delegated:
        bound = engine.as_offer(delegated.agreed, offer, delegated.expires_at)
        if (both := engine.meet(offer, bound)) is None:
            return _disjoint(offer.agent, "the parent grant")
        offer = replace(both, agent=f"{offer.agent}, within the parent grant,")
    return ResolvedOffer(stated, offer)


def _answered_endpoints(standing: ResolvedOffer, answer: Descriptor) -> tuple[Endpoint, ...]:
    """Those of the answer that are on offer, with what the offer notes of them.

    The replica that answered may be a canary. So while definitions differ, an answer that keeps all
    of its replica's endpoints keeps those of the other replicas too.
    """

    def address(endpoint: Endpoint) -> bytes:
        return encode(replace(endpoint, tool_digests={}))

    offered = standing.descriptor.endpoints
    places = {address(each): place for place, each in enumerate(answer.endpoints)}
    is_disputed = any(each.tool_digests for each in offered)
    keeps_all = is_disputed and answer.endpoints in standing.endpoints_by_replica
    kept = (each for each in offered if keeps_all or address(each) in places)
    return tuple(sorted(kept, key=lambda each: places.get(address(each), len(places))))


def as_judged(asking: Request, offer: Descriptor, rules: Rules) -> Request:
    """An exchange's request may leave the protocol and the options to the offer."""
    return engine.following(asking, offer) if rules.exchange_context else asking


def for_exchange(verdict: Verdict, callers_grant: Parent, *, inherits_forbids: bool) -> Verdict:
    """The verdict, ending no later than the caller's grant."""
    end = callers_grant.expires_at
    verdict = replace(verdict, ends_at=min(verdict.ends_at or end, end))
    return _naming_callers(verdict) if inherits_forbids else verdict


def _naming_callers(verdict: Verdict) -> Verdict:
    """The engine takes inherited forbids for the request's own, and its findings say so."""

    def named(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        return tuple(
            replace(each, message=f"{each.message}, counting those inherited from its callers")
            if (each.code, each.who) == ("forbidden", ("requester",))
            else each
            for each in findings
        )

    decision = replace(verdict.decision, findings=named(verdict.decision.findings))
    return replace(verdict, decision=decision, disclosed=named(verdict.disclosed))


def _disjoint(name: str, other: str) -> Verdict:
    message = f"what {name} advertises shares no protocol, or no value of some option, with {other}"
    reason = Reason("not_offered", message, "ask again later", ("provider",), public=True)
    return engine.refusal(f"provider:{name}", reason)
