"""The constraints of both sides and of policy: as clauses for the solver, and as words."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from capneg.engine._report import Reason, listing
from capneg.engine._solver import Clause
from capneg.engine._tier import Tier
from capneg_schemas.documents import Constraint
from capneg_schemas.terms import Term, parse_term

Truth = bool | tuple[int, int]
"""A term is settled, or holds where a variable takes one of some values (bit n is value n)."""


class Stated(NamedTuple):
    """A constraint and who states it. `rule` is None for an agent's own."""

    constraint: Constraint
    owner: str
    rule: str | None = None

    @property
    def terms(self) -> list[Term]:
        condition, needs, conflict = _parts(self.constraint)
        return [parse_term(text) for text in (*condition, *needs, *conflict)]

    def __str__(self) -> str:
        condition, needs, conflict = _parts(self.constraint)
        demands = [f"needs {listing(needs)}"] if needs else []
        demands += [f"not all of {listing(conflict)}"] if conflict else []
        guard = "".join(f"if {term}, " for term in condition)
        return f'{self.owner} says "{guard}{" and ".join(demands)}"'


def gather(tier: Tier) -> list[Stated]:
    stated = [
        Stated(c, side.agent) for side in (tier.request, tier.offer) for c in side.constraints
    ]
    for rule in tier.rules.matching:
        stated += [Stated(c, f"rule {rule.name!r}", rule.name) for c in rule.constraints]
    return stated


def clauses(stated: Sequence[Stated], truth: Callable[[Term], Truth]) -> Iterator[Clause]:
    for source, entry in enumerate(stated):
        condition, needs, conflict = _parts(entry.constraint)
        unless = [(term, False) for term in condition]
        disjunctions = [[*unless, (term, True)] for term in needs]
        if conflict:
            disjunctions.append(unless + [(term, False) for term in conflict])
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
                yield Clause(values, source)


def blame(tier: Tier, culprits: Sequence[Stated]) -> Reason:
    """The requester is told only of constraints that policy has no part in."""
    terms = [term for entry in culprits for term in entry.terms]
    tier.budget.spend(len(terms))
    rule = next((entry.rule for entry in culprits if entry.rule), None)
    return Reason(
        "constraint",
        f"ruled out because {listing(map(str, culprits))}",
        "ask for what the constraints need, or drop one of the things that clash",
        rule,
        public=rule is None and not any(_is_restricted(tier, term) for term in terms),
    )


def _is_restricted(tier: Tier, term: Term) -> bool:
    if term.kind == "feature":
        return tier.rules.objection("feature", term.name, tier.budget) is not None
    return term.name in (tier.rules.denied_options if term.kind == "option" else tier.rules.floors)


def _parts(constraint: Constraint) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    condition = (constraint.condition,) if constraint.condition else ()
    return condition, constraint.needs, constraint.conflict
