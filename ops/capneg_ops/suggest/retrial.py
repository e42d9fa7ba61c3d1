"""Decide recorded cases again, as a worker would, under another policy."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from capneg import engine
from capneg.engine import Errand, Rules
from capneg_ops.suggest.evidence import Case, Evidence
from capneg_schemas.canonical import read_document
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Descriptor, Request, Requirements
from capneg_schemas.errors import InvalidInput
from capneg_schemas.policy import Policy


class Win(NamedTuple):
    agreed: Agreement
    tier: int
    require: Requirements
    """What the tier that won cannot do without."""


class Retrial:
    """`policy_for` gives a policy with at least the rules that bear on a case."""

    def __init__(self, evidence: Evidence, policy_for: Callable[[Case], Policy]) -> None:
        self._evidence = evidence
        self._policy_for = policy_for
        self._offer = lru_cache(maxsize=16)(self._read_offer)
        self.of = lru_cache(maxsize=64)(self._decide)

    def _read_offer(self, digest: str) -> Descriptor:
        return read_document(self._evidence.descriptor(digest), Descriptor, digest).value

    def _decide(self, case_id: int) -> Win | None:
        """None if it is rejected, or the grant that it comes from is."""
        case, *ancestors = lineage(self._evidence, case_id)
        inputs, policy, now = case.inputs, self._policy_for(case), case.time // 1000
        try:
            request = read_document(bytes(inputs.request), Request, case.example).value
            request = engine.expand(request, policy, "request")
            offer = engine.expand(self._offer(inputs.descriptor), policy, "descriptor")
        except InvalidInput:
            return None
        holders = tuple(each.inputs.requester for each in ancestors)
        parent = self.of(ancestors[0].id) if ancestors else None
        if ancestors and parent is None:
            return None
        errand = None if inputs.skill is None else Errand(inputs.skill, holders)
        if errand:
            if parent and errand.skill not in parent.agreed.skills:
                return None
            request = engine.following(request, offer)
        elif parent:
            depths = (Rules(policy, each, inputs.provider).delegation_depth for each in holders)
            narrowed = engine.meet(offer, engine.as_offer(parent.agreed, offer, now + offer.ttl))
            if narrowed is None or len(holders) > min(depths):
                return None
            offer = narrowed
        unapproved = frozenset(inputs.unapproved)
        rules = Rules(
            policy, inputs.requester, inputs.provider, unapproved=unapproved, errand=errand
        )
        decision = engine.judge(request, offer, rules, now).decision
        if decision.agreed is None or decision.tier is None:
            return None
        winner, _ = list(engine.tiers(request))[decision.tier]
        return Win(decision.agreed, decision.tier, winner.require)


def lineage(evidence: Evidence, case_id: int) -> list[Case]:
    """The case, its parent, and so on."""
    cases = [evidence.case(case_id)]
    while (parent := cases[-1].inputs.parent) is not None:
        cases.append(evidence.case(parent))
    return cases
