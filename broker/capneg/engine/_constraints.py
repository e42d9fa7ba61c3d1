"""State the choice of protocol, options and features as a problem for the solver.

The variables are in order of precedence: the protocol and its version, the options that policy
prefers, the features, then the other options. So a wanted feature can steer an option, but never
downgrades the protocol or undoes what policy prefers. The constraints of both sides and of policy
are the clauses.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import product
from typing import Final, Literal

from capneg.engine._findings import Reason, asked, listing
from capneg.engine._names import OfferedNames
from capneg.engine._protocols import option_candidates, protocol_candidates
from capneg.engine._rules import Rules
from capneg.engine._solver import Clash, Clause, Solution, solve
from capneg.engine._tier import Tier, parties
from capneg_schemas.decision import AgreedProtocol, Change, Demand, Who
from capneg_schemas.documents import NONE, Constraint, Descriptor, Term, parse_term, plain_feature
from capneg_schemas.scopes import Budget, bits

Truth = bool | tuple[int, int]
"""A term is settled, or holds where a variable takes one of some values (bit n is value n)."""

_PROTOCOL: Final = ("protocol", "")
_ON: Final = 0


def stated_constraints(
    requesters: Sequence[Constraint], offer: Descriptor, rules: Rules
) -> Iterator[Demand]:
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
    """The distinct terms that the constraints among the demands name."""
    stated = (demand for demand in demands if demand.kind == "constraint")
    texts = (text for each in stated for text in (each.condition, *each.needs, *each.conflict))
    return [parse_term(text) for text in dict.fromkeys(texts) if text]


class FeatureTerms:
    """Reads terms about `prompts` and `resources` in terms of the features that may be agreed."""

    def __init__(self, features: Collection[str]) -> None:
        self._features = features
        self._family: dict[str, list[str]] = {}
        for name in features:
            self._family.setdefault(plain_feature(name), []).append(name)

    def covering(self, term: Term) -> list[Term]:
        """Any of these gives all that the term names."""
        plain = plain_feature(term.name) if term.kind == "feature" else term.name
        is_covered = plain != term.name and plain in self._features
        return [term, Term("feature", plain)] if is_covered else [term]

    def touching(self, term: Term) -> list[Term]:
        """Any of these gives some of what the term names."""
        if term.kind == "feature" and (family := self._family.get(term.name)):
            return [Term("feature", name) for name in family]
        return self.covering(term)


_AS_WRITTEN: Final = FeatureTerms(())


def clauses_of(
    demand: Demand, truth: Callable[[Term], Truth], features: FeatureTerms = _AS_WRITTEN
) -> Iterator[dict[int, int]]:
    """The constraint as clauses for the solver, without those that are already true.

    A part of a feature sets off a condition or a conflict, and only all of it meets a need.
    """
    unless = [demand.condition] if demand.condition else []
    cases = [(unless, features.covering(parse_term(need))) for need in demand.needs]
    if demand.conflict:
        cases.append(([*unless, *demand.conflict], []))
    disjunctions = (
        [(term, False) for term in ruled_out] + [(term, True) for term in needed]
        for texts, needed in cases
        for ruled_out in product(*(features.touching(parse_term(text)) for text in texts))
    )
    for disjunction in disjunctions:
        values: dict[int, int] = {}
        for term, holds in disjunction:
            found = truth(term)
            if found is holds:
                break
            if isinstance(found, tuple):
                variable, mask = found
                values[variable] = values.get(variable, 0) | (mask if holds else ~mask)
        else:
            yield values


def constraint_reason(tier: Tier, culprits: Sequence[Demand]) -> Reason:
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
        return term.name in rules.pool.floors or tier.deprecations.policy_retires(term.name)
    passed = tier.deprecations.passed("feature", term.name, tier.budget)
    objection = rules.objection("feature", term.name, tier.budget)
    return objection is not None or any(notice.rule for notice in passed)


class ChoiceProblem:
    """Solved on creation. `result` is None if the protocol or an option has no candidate."""

    def __init__(self, tier: Tier) -> None:
        self._tier = tier
        self._protocols = protocol_candidates(tier)
        self._options = option_candidates(tier)
        stated = stated_constraints(tier.request.constraints, tier.offer, tier.rules)
        self.stated = list(dict.fromkeys(stated))
        self.features = asked(tier.request.require.features, tier.request.want.features)
        tier.budget.spend(2 * (len(self.features) + len(self._options)) + len(self.stated))
        self.offered = OfferedNames(tier, "feature")
        self.obstacles = {name: self.offered.obstacle(name) for name in self.features}

        options = {("option", key): len(values) for key, values in self._options.items()}
        sizes = {_PROTOCOL: len(self._protocols)}
        sizes |= {
            key: size for key, size in options.items() if key[1] in tier.rules.pool.preferring
        }
        sizes |= {("feature", name): 2 for name, why in self.obstacles.items() if why is None}
        sizes |= options
        self._names, self._sizes = list(sizes), list(sizes.values())
        self._variables = {name: variable for variable, name in enumerate(sizes)}
        self._clauses: dict[Demand, list[dict[int, int]]] = {}
        self.result = self._solve() if all(self._sizes) else None

    def protocol(self, solution: Solution) -> AgreedProtocol | None:
        return self._protocols[solution.values[self._variables[_PROTOCOL]]]

    def options(self, solution: Solution) -> dict[str, str]:
        return {
            key: values[solution.values[self._variables["option", key]]]
            for key, values in self._options.items()
        }

    def culprits(self, feature: str | None = None) -> list[Demand]:
        """The constraints that leave no solution, or else that keep the feature off."""
        if isinstance(self.result, Clash):
            return [self.stated[source] for source in self.result.sources]
        variable = self._variables.get(("feature", feature or ""))
        if self.result is None or variable is None or self.result.values[variable] == _ON:
            return []
        return [self.stated[source] for source in sorted(bits(self.result.causes[variable]))]

    def premises(self, culprits: Sequence[Demand], feature: str | None) -> list[Demand]:
        """What the culprits clash with: required features, or a wanted one and earlier choices."""
        clauses = (clause for demand in culprits for clause in self._clauses[demand])
        touched = sorted({variable for clause in clauses for variable in clause})
        if not isinstance(self.result, Solution):
            return [self._pin(variable, _ON) for variable in touched if self._is_required(variable)]
        wish, values = self._variables["feature", feature or ""], self.result.values
        earlier = [
            self._pin(variable, values[variable])
            for variable in touched
            if variable < wish
            and (self._names[variable][0] != "feature" or values[variable] == _ON)
        ]
        return [*earlier, self._pin(wish, _ON)]

    def clashing(self, demands: Sequence[Demand], budget: Budget) -> list[Demand]:
        """Some of the demands that cannot all hold, with every feature free. Empty if all can."""
        places: dict[int, int] = {}
        clauses = [
            Clause({places.setdefault(v, len(places)): mask for v, mask in clause.items()}, source)
            for source, demand in enumerate(demands)
            for clause in self._clauses[demand]
        ]
        budget.spend(len(demands) + len(places))
        result = solve([self._sizes[variable] for variable in places], clauses, budget)
        return [demands[source] for source in result.sources] if isinstance(result, Clash) else []

    def _solve(self) -> Solution | Clash:
        features = FeatureTerms(self.features if self.stated else ())
        for demand in self.stated:
            self._clauses[demand] = list(clauses_of(demand, self._truth, features))
        clauses = [
            Clause(values, source)
            for source, demand in enumerate(self.stated)
            for values in self._clauses[demand]
        ]
        sizes = [1 if self._is_required(v) else size for v, size in enumerate(self._sizes)]
        return solve(sizes, clauses, self._tier.budget)

    def _is_required(self, variable: int) -> bool:
        kind, name = self._names[variable]
        return kind == "feature" and self.features[name]

    def _pin(self, variable: int, value: int) -> Demand:
        """The demand that the variable take this value, which can then be part of a clash."""
        kind, name = self._names[variable]
        if kind == "feature":
            how: Literal["required", "wanted"] = "required" if self.features[name] else "wanted"
            demand = Demand("requester", how, needs=(f"feature:{name}",))
        elif kind == "option":
            term, rule = (
                f"option:{name}={self._options[name][value]}",
                self._tier.rules.pool.preferring,
            )
            demand = Demand("policy", "chosen", needs=(term,), rule=rule[name].name)
        else:
            protocol = self._protocols[value]
            term = f"protocol:{protocol.name}=={protocol.version}" if protocol else "no protocol"
            demand = Demand(None, "chosen", needs=(term,))
        self._clauses[demand] = [{variable: 1 << value}]
        return demand

    def _truth(self, term: Term) -> Truth:
        key = _PROTOCOL if term.kind == "protocol" else (term.kind, term.name)
        variable = self._variables.get(key)
        self._tier.budget.spend(1)
        if variable is None:
            return term.kind == "option" and term.value == NONE
        if term.kind == "feature":
            return variable, 1 << _ON
        if term.kind == "protocol":
            holds = [bool(p and term.fits_protocol(p.name, p.version)) for p in self._protocols]
        else:
            holds = [value == term.value for value in self._options[term.name]]
        self._tier.budget.spend(len(holds) // 4)
        return variable, sum(1 << index for index, held in enumerate(holds) if held)
