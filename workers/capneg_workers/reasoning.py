"""The steps around the engine that lead from a negotiation's inputs to its verdict.

They need no server and no clock. A worker takes them and so does a replay, which keeps the two
from drifting apart. Whatever they are given must be in the record.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from capneg import engine
from capneg.engine import Party, Reason, Rules, Verdict
from capneg_schemas.canonical import Canonical, canonical, encode
from capneg_schemas.decision import Finding
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.handshake import Side
from capneg_schemas.policy import Policy
from capneg_schemas.records import Hold, Parent
from capneg_workers.delegation import depth_for
from capneg_workers.offers import Offer


def written_out(
    sent: Canonical[Request], policy: Policy, delegated: Parent | None
) -> tuple[Canonical[Request], Request]:
    """The request as it is recorded, and as it is decided on."""
    asking = engine.expand(sent.value, policy, "request")
    if delegated is None:
        return sent, asking
    asking = engine.inheriting(asking, delegated.agreed)
    return canonical(asking), asking


def turned_away(
    asking: Request,
    rules: Rules,
    provider: Party,
    *,
    hold: Hold | None,
    delegators: Sequence[Party],
    is_enrolled: bool,
) -> Verdict | None:
    """The refusal that needs no offer, if there is one."""
    name = rules.requester
    if hold and (hold.agent, hold.provider) == (name, None) and not delegators:
        message, fix = f"it is suspended: {hold.reason}", "ask the operator to lift it"
        reason = Reason("suspended", message, fix, ("policy",), public=True)
        return engine.refusal(f"requester:{name}", reason)
    if len(delegators) > (depth := depth_for(delegators, provider, rules.policy)):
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


def refused_by(side: Side, name: str, words: str) -> Verdict:
    reason = Reason("refused", f"{name} refused: {words}", f"ask {name}", (side,), public=True)
    return engine.refusal(f"{side}:{name}", reason)


def narrowed(
    standing: Offer, answer: Descriptor | None, delegated: Parent | None
) -> Offer | Verdict:
    """The offer within the provider's answer and the parent grant; a refusal if nothing is left."""
    stated, offer = standing
    if answer:
        if (both := engine.meet(answer, offer)) is None:
            return _disjoint(offer.agent, "its answer")
        offered = set(map(encode, offer.endpoints))
        endpoints = tuple(each for each in answer.endpoints if encode(each) in offered)
        offer = replace(both, endpoints=endpoints)
        stated = canonical(offer)
    if delegated:
        bound = engine.as_offer(delegated.agreed, offer, delegated.expires_at)
        if (both := engine.meet(offer, bound)) is None:
            return _disjoint(offer.agent, "the parent grant")
        offer = replace(both, agent=f"{offer.agent}, within the parent grant,")
    return Offer(stated, offer)


def as_judged(asking: Request, offer: Descriptor, rules: Rules) -> Request:
    return engine.following(asking, offer) if rules.errand else asking


def ending_with(verdict: Verdict, exchanged: Parent) -> Verdict:
    end = exchanged.expires_at
    return replace(verdict, ends_at=min(verdict.ends_at or end, end))


def naming_callers(verdict: Verdict) -> Verdict:
    """For an exchange that inherited forbids, which the engine takes for the request's own."""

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
