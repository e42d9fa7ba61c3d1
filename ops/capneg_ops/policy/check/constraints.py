"""Constraints that never bind or never hold, found with the engine's solver."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from capneg.engine import Clash, Clause, Party, Rules, Truth, clauses_of, name_set, solve
from capneg_ops.policy.check.context import PolicyFinding, RuleContext, allowances, rules_named
from capneg_ops.policy.check.dead_rules import deniers
from capneg_schemas.decision import Demand
from capneg_schemas.documents import Constraint, Rule, Term, parse_term, rank
from capneg_schemas.scopes import Budget

_Protocol = tuple[str, str]


class ConstraintModel:
    """The protocols, options and features that some rules permit, as variables for the solver."""

    def __init__(
        self,
        rules: Rules,
        constraints: Sequence[Constraint],
        may_allow: Callable[[str], bool],
        budget: Budget,
    ) -> None:
        self._rules, self._may_allow, self._budget = rules, may_allow, budget
        terms = [parse_term(text) for each in constraints for text in _terms(each)]
        budget.spend(4 * len(terms))
        self._protocols = [("", "0"), *dict.fromkeys(self._versions(terms))]
        # "*" stands for any value that no term names.
        values: dict[tuple[str, str], dict[str, None]] = {}
        for term in terms:
            if term.kind != "protocol" and not self.why_never(term):
                values.setdefault((term.kind, term.name), {"*": None})[term.value] = None
        self._variables = {key: (n, list(each)) for n, (key, each) in enumerate(values.items(), 1)}
        self._sizes = [len(self._protocols), *map(len, values.values())]

    def why_never(self, term: Term) -> str | None:
        rules = self._rules
        if term.kind == "option":
            rule = rules.rule_denying(term.name, term.value, self._budget)
            return rule and f"rule {rule!r} denies that value"
        if term.kind == "feature":
            if names := deniers(rules, "feature", term.name, self._budget):
                return f"rule {names[0]!r} denies that feature"
            return None if self._may_allow(term.name) else "no rule allows that feature there"
        floor = rules.pool.floors.get(term.name)
        if floor and not term.or_later and rank(term.value) < rank(floor.version):
            return f"rule {floor.rule!r} needs at least {floor.version}"
        return None

    def clash(self, constraints: Sequence[Constraint]) -> list[int] | None:
        """The indexes of constraints that cannot hold together, or None if all can."""
        stated = [
            Clause(values, place)
            for place, each in enumerate(constraints)
            for values in self._clauses(each)
        ]
        answer = solve(self._sizes, stated, self._budget)
        return answer.sources if isinstance(answer, Clash) else None

    def always_holds(self, constraint: Constraint) -> bool:
        def is_whole(variable: int, mask: int) -> bool:
            return not ~mask & ((1 << self._sizes[variable]) - 1)

        return all(
            any(is_whole(*each) for each in values.items()) for values in self._clauses(constraint)
        )

    def _clauses(self, each: Constraint) -> Iterator[dict[int, int]]:
        demand = Demand("policy", "constraint", each.condition, each.needs, each.conflict)
        return clauses_of(demand, self._truth)

    def _truth(self, term: Term) -> Truth:
        if term.kind == "protocol":
            self._budget.spend(len(self._protocols))
            fitting = (n for n, each in enumerate(self._protocols) if term.fits_protocol(*each))
            return 0, sum(1 << n for n in fitting)
        variable, values = self._variables.get((term.kind, term.name), (0, []))
        self._budget.spend(1 + len(values) // 8)
        return term.value in values and (variable, 1 << values.index(term.value))

    def _versions(self, terms: Sequence[Term]) -> Iterator[_Protocol]:
        """Each version that is named, and one just above it."""
        for term in (each for each in terms if each.kind == "protocol"):
            floor = self._rules.pool.floors.get(term.name)
            lowest = floor.version if floor else "0-a"
            for version in (lowest, term.value):
                near = (version, *_just_above(version))
                yield from ((term.name, each) for each in near if rank(each) >= rank(lowest))


def _just_above(version: str) -> tuple[str, ...]:
    place = rank(version)
    text = ".".join(map(str, (*(place.release or (0,)), 0, 0, 0, 0, 1)))
    above = text if place.final else f"{version.partition('+')[0]}.0"
    return (above,) if len(above) <= 64 else ()


def _terms(constraint: Constraint) -> list[str]:
    texts = (constraint.condition, *constraint.needs, *constraint.conflict)
    return list(dict.fromkeys(filter(None, texts)))


def _gives_features(rule: Rule) -> bool:
    return any(each.gives.features for each in allowances(rule))


def check_constraints(context: RuleContext) -> Iterator[PolicyFinding]:
    rule = context.rule
    stated = [
        [(r.name, each) for r in rules.pool.constraining for each in r.constraints]
        for rules in context.pair_rules
    ]
    giving = context.overlapping(_gives_features) if any(stated) else ()
    given = (each.gives for other in giving for each in allowances(other))
    may_allow = name_set("feature", (name for gives in given for name in gives.features)).touches
    models = [
        ConstraintModel(rules, [each for _, each in own], may_allow, context.budget)
        for rules, own in zip(context.pair_rules, stated, strict=True)
    ]
    yield from check_each(models, rule.constraints, rule.name, "constraints")
    if not any(allowances(rule)):
        return

    def ruled_out(*more: Constraint) -> tuple[str, ...]:
        """The rules whose constraints rule that out for every pair."""
        names: list[str] = []
        for model, own in zip(models, stated, strict=True):
            places = model.clash([*(each for _, each in own), *more]) or ()
            if not (found := [own[place][0] for place in places if place < len(own)]):
                return ()
            names += found
        return tuple(dict.fromkeys(names))

    hopeless = partial(_hopeless, context)
    if (
        all(closed := [_closed_option(rules, context.budget) for rules in context.pair_rules])
        and closed[0]
    ):
        key, name = closed[0]
        yield hopeless(f"rule {name!r} denies every value of {key!r}, `none` too", (name,))
    elif names := ruled_out():
        yield hopeless(f"the constraints of {rules_named(names)} cannot hold", names)
    else:
        named = {text for own in stated for _, each in own for text in _terms(each)}
        yield from _barred_features(context, named, ruled_out)


def _barred_features(
    context: RuleContext, named: set[str], ruled_out: Callable[[Constraint], tuple[str, ...]]
) -> Iterator[PolicyFinding]:
    for allowance in allowances(context.rule):
        for feature in allowance.gives.features:
            term = f"feature:{feature}"
            if term in named and (names := ruled_out(Constraint(needs=(term,)))):
                yield PolicyFinding(
                    "cancelled_allow",
                    context.rule.name,
                    f"{allowance.field}.features",
                    f"the constraints of {rules_named(names)} never let {feature!r} be on",
                    f"remove {feature!r}, or allow what the constraints need",
                    context.witness(context.pairs[0], allowance.skill, feature=feature),
                    names,
                )


def _closed_option(rules: Rules, budget: Budget) -> tuple[str, str] | None:
    found = ((key, rules.rule_denying(key, "*", budget)) for key in rules.pool.denied_options)
    return next(((key, rule) for key, rule in found if rule), None)


def _hopeless(context: RuleContext, why: str, others: tuple[str, ...]) -> PolicyFinding:
    message = f"every pair that this rule admits is rejected: {why}"
    fix = f"loosen {rules_named(others)}, or remove this allow"
    field, witness = next(allowances(context.rule)).field, context.witness(context.pairs[0])
    return PolicyFinding("unsatisfiable", context.rule.name, field, message, fix, witness, others)


def unrestricted_model(constraints: Sequence[Constraint], budget: Budget) -> ConstraintModel:
    anyone = Party("*", {})
    return ConstraintModel(Rules(None, anyone, anyone), constraints, lambda _: True, budget)


def check_each(
    models: Sequence[ConstraintModel], constraints: Sequence[Constraint], rule: str | None, key: str
) -> Iterator[PolicyFinding]:
    for place, constraint in enumerate(constraints):
        field = f"{key}[{place}]"
        if dead := list(_dead_terms(models, constraint)):
            fix = "check its spelling, or remove it"
            yield from (PolicyFinding("dead_term", rule, field, message, fix) for message in dead)
        elif all(model.always_holds(constraint) for model in models):
            message = "it holds whatever is agreed, so it rules nothing out"
            fix = "give it needs that can fail or a conflict that can arise, or remove it"
            yield PolicyFinding("idle_constraint", rule, field, message, fix)
        else:
            met = Constraint(needs=tuple(filter(None, [constraint.condition])))
            if constraint.needs and all(model.clash([constraint, met]) for model in models):
                where = f" where {constraint.condition} does" if constraint.condition else ""
                message = f"what it needs can never hold{where}"
                fix = "all of `needs` must hold at once; to exclude values, deny them"
                yield PolicyFinding("unsatisfiable", rule, field, message, fix)


def _dead_terms(models: Sequence[ConstraintModel], constraint: Constraint) -> Iterator[str]:
    for text in _terms(constraint):
        reasons = [model.why_never(parse_term(text)) for model in models]
        if not all(reasons):
            continue
        if text == constraint.condition:
            effect = "the constraint never applies"
        elif text in constraint.needs:
            effect = f"it rules out {constraint.condition or 'every agreement'}"
        else:
            effect = "the conflict never arises"
        yield f"{text} never holds, as {reasons[0]}; so {effect}"
