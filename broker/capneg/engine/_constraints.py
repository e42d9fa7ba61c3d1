"""The constraints of both sides and of policy: as clauses for the solver, and as words."""

from collections.abc import Callable, Iterator, Sequence

from capneg.engine._changes import parties
from capneg.engine._report import Reason, listing
from capneg.engine._rules import Rules
from capneg.engine._tier import Tier
from capneg_schemas.decision import Change, Demand, Who
from capneg_schemas.documents import Constraint, Descriptor
from capneg_schemas.terms import Term, parse_term

Truth = bool | tuple[int, int]
"""A term is settled, or holds where a variable takes one of some values (bit n is value n)."""


def gather(requesters: Sequence[Constraint], offer: Descriptor, rules: Rules) -> Iterator[Demand]:
    owners: list[tuple[Who, Sequence[Constraint], str | None]] = [
        ("requester", requesters, None),
        ("provider", offer.constraints, None),
    ]
    owners += [("policy", rule.constraints, rule.name) for rule in rules.pool.constraining]
    for who, constraints, rule in owners:
        for each in constraints:
            yield Demand(who, "constraint", each.condition, each.needs, each.conflict, rule)


def removal(demand: Demand) -> Change:
    stated = Constraint(demand.condition, demand.needs, demand.conflict)
    return Change(demand.who or "requester", "remove", ("constraints",), stated, demand.rule)


def terms_of(demands: Sequence[Demand]) -> list[Term]:
    """The terms of those that are stated constraints."""
    stated = (demand for demand in demands if demand.kind == "constraint")
    texts = (text for each in stated for text in (each.condition, *each.needs, *each.conflict))
    return [parse_term(text) for text in dict.fromkeys(texts) if text]


def clauses(demand: Demand, truth: Callable[[Term], Truth]) -> Iterator[dict[int, int]]:
    unless = [(demand.condition, False)] if demand.condition else []
    disjunctions = [[*unless, (term, True)] for term in demand.needs]
    if demand.conflict:
        disjunctions.append(unless + [(term, False) for term in demand.conflict])
    for disjunction in disjunctions:
        values: dict[int, int] = {}
        for text, holds in disjunction:
            found = truth(parse_term(text))
            if found is holds:
                break
            if isinstance(found, tuple):
                variable, mask = found
                values[variable] = values.get(variable, 0) | (mask if holds else ~mask)
        else:
            yield values


def blame(tier: Tier, culprits: Sequence[Demand]) -> Reason:
    """The requester is told only of constraints that policy has no part in."""
    terms = terms_of(culprits)
    tier.budget.spend(len(terms))
    rule = next((demand.rule for demand in culprits if demand.rule), None)
    return Reason(
        "constraint",
        f"ruled out because {listing(_spell(tier, demand) for demand in culprits)}",
        "ask for what the constraints need, or drop one of the things that clash",
        parties(demand.who for demand in culprits),
        rule,
        public=rule is None and not any(_is_restricted(tier, term) for term in terms),
    )


def _spell(tier: Tier, demand: Demand) -> str:
    agent = tier.request.agent if demand.who == "requester" else tier.offer.agent
    owner = f"rule {demand.rule!r}" if demand.rule else agent
    if demand.who is None:
        return f"{demand.needs[0]} is chosen first"
    if demand.kind != "constraint":
        verb = {"required": "requires", "wanted": "wants", "chosen": "prefers"}[demand.kind]
        return f"{owner} {verb} {demand.needs[0]}"
    parts = [f"needs {listing(demand.needs)}"] if demand.needs else []
    parts += [f"not all of {listing(demand.conflict)}"] if demand.conflict else []
    guard = f"if {demand.condition}, " if demand.condition else ""
    return f'{owner} says "{guard}{" and ".join(parts)}"'


def _is_restricted(tier: Tier, term: Term) -> bool:
    rules = tier.rules
    if term.kind == "option":
        return term.name in rules.pool.denied_options
    if term.kind == "protocol":
        return term.name in rules.pool.floors or tier.calendar.policy_retires(term.name)
    passed = tier.calendar.passed("feature", term.name, tier.budget)
    objection = rules.objection("feature", term.name, tier.budget)
    return objection is not None or any(notice.rule for notice in passed)
