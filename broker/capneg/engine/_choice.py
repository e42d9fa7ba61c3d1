"""Choose the protocol, the options and the features together, since constraints tie them.

What the constraints rule out is explained by a minimal set that clashes, and by changes that end
the clash.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import Struct

from capneg.engine._constraints import (
    ChoiceProblem,
    constraint_reason,
    removal,
    terms_of,
)
from capneg.engine._findings import Reason
from capneg.engine._protocols import accepted_values, speaks
from capneg.engine._solver import Clash, Solution
from capneg.engine._tier import PARTIES, Tier
from capneg_schemas.decision import AgreedProtocol, Change, Demand
from capneg_schemas.documents import NONE, Protocol, Term
from capneg_schemas.scopes import Budget, TooComplex


class Choice(Struct, frozen=True):
    protocol: AgreedProtocol | None
    options: dict[str, str]
    features: tuple[str, ...]


def choose(tier: Tier) -> Choice | None:
    """None if the tier fails here; the report then says why."""
    problem = ChoiceProblem(tier)
    result = problem.result
    choice, ruled_out = None, {}
    if isinstance(result, Clash):
        ruled_out = _report_clash(tier, problem)
    elif result:
        available = [name for name, obstacle in problem.obstacles.items() if obstacle is None]
        ruled_out = {
            name: _clash_reason(tier, problem, name) for name in available if problem.culprits(name)
        }
        choice = _choice_of(
            tier, problem, result, [name for name in available if name not in ruled_out]
        )
    for name, required in problem.features.items():
        if reason := problem.obstacles[name] or ruled_out.get(name):
            reason = tier.explained(reason, partial(_with_feature_fix, problem, reason, name))
            tier.report.unmet(f"feature:{name}", reason, required=required)
        else:
            tier.report.met(f"feature:{name}")
    return choice


def _clash_reason(tier: Tier, problem: ChoiceProblem, feature: str | None) -> Reason:
    rough = constraint_reason(tier, problem.culprits(feature))
    try:
        return _minimal_reason(problem, feature, tier.aside(tier.for_clashes))
    except TooComplex:
        return rough


def _report_clash(tier: Tier, problem: ChoiceProblem) -> dict[str, Reason]:
    """Report that no choice exists, and return the required features in the clash."""
    reason = _clash_reason(tier, problem, None)
    tier.report.unmet(
        "constraints", tier.explained(reason, partial(_with_constraint_fix, reason, None))
    )
    members = reason.clash or problem.premises(problem.culprits(), None)
    terms = (demand.needs[0] for demand in members if demand.kind == "required")
    return {term.removeprefix("feature:"): reason for term in terms}


def _with_feature_fix(problem: ChoiceProblem, reason: Reason, name: str, tier: Tier) -> Reason:
    if problem.obstacles[name]:
        if "*" in name:
            return reason
        reason = problem.offered.with_fix(reason, [name], tier)
    return _with_constraint_fix(reason, name, tier) if problem.result and problem.stated else reason


def _choice_of(
    tier: Tier, problem: ChoiceProblem, solution: Solution, features: list[str]
) -> Choice:
    protocol, options = problem.protocol(solution), problem.options(solution)
    if protocol:
        tier.report.met("protocol", f"{protocol.name} {protocol.version}")
    for key in tier.request.options:
        tier.report.met(f"option:{key}", options[key])
    in_use = {key: value for key, value in options.items() if value != NONE}
    return Choice(protocol, in_use, tuple(sorted(features)))


def _minimal_reason(problem: ChoiceProblem, feature: str | None, tier: Tier) -> Reason:
    """Why there is no solution, or why the feature is off, with nothing named that need not be."""
    clash = _minimal_clash(problem, feature, tier.budget)
    return constraint_reason(tier, clash)._replace(clash=tuple(clash))


def _with_constraint_fix(reason: Reason, feature: str | None, tier: Tier) -> Reason:
    """The reason, with the further changes after which there is a solution with the feature on.

    Each is tried out, since ending one clash can uncover another. A constraint is dropped only
    where no edit to what the request asks and accepts has helped.
    """
    added: list[Change] = []
    while True:
        trial = tier.after([*reason.changes, *added])
        problem = ChoiceProblem(trial)
        if not problem.culprits(feature):
            break
        clash = _minimal_clash(problem, feature, tier.budget)
        concessions = dict.fromkeys(_concessions(trial, problem, clash, feature))
        removals = (removal(each) for each in clash if each.kind == "constraint")
        added += [change for change in concessions if change not in added] or [
            min(removals, key=_disruption)
        ]

    def is_needless(change: Change) -> bool:
        rest = [other for other in added if other != change]
        return not ChoiceProblem(tier.after([*reason.changes, *rest])).culprits(feature)

    while needless := next(filter(is_needless, sorted(added, key=_disruption)[::-1]), None):
        added.remove(needless)
    return reason._replace(changes=(*reason.changes, *added))


def _minimal_clash(problem: ChoiceProblem, feature: str | None, budget: Budget) -> list[Demand]:
    """Leave out each member in turn, and keep it out if the rest still clash."""
    culprits = problem.culprits(feature)
    premises = problem.premises(culprits, feature)
    clash = [*culprits, *premises]
    # Premises first: one that a constraint forces would otherwise hide that constraint.
    for member in (*premises, *culprits):
        if member in clash:
            clash = problem.clashing([each for each in clash if each != member], budget) or clash
    return clash


def _disruption(change: Change) -> tuple[int, bool, bool]:
    """A sort key: edits to the request come first, and dropping a policy's constraint last."""
    return PARTIES.index(change.who), change.path == ("constraints",), change.action == "remove"


def _concessions(
    tier: Tier, problem: ChoiceProblem, clash: Sequence[Demand], feature: str | None
) -> Iterator[Change]:
    """The requester could accept what the constraints name, or give up another feature."""
    for term in terms_of(clash):
        if term.kind == "option":
            yield from _accepting_option(tier, term)
        elif term.kind == "protocol":
            yield from _speaking(tier, term)
        elif term.name not in problem.features and not problem.offered.obstacle(term.name):
            yield Change("requester", "add", ("want", "features"), term.name)
    for demand in clash:
        if demand.kind in ("required", "wanted"):
            part, name = "want" if demand.kind == "wanted" else "require", demand.needs[0]
            if (name := name.removeprefix("feature:")) != feature:
                yield Change("requester", "remove", (part, "features"), name)


def _accepting_option(tier: Tier, term: Term) -> Iterator[Change]:
    key, ours = term.name, accepted_values(tier.request, term.name)
    for value in accepted_values(tier.offer, key):
        if value not in ours and not tier.rules.rule_denying(key, value, tier.budget):
            if key not in tier.request.options:
                # Silence stands for `none`, which the first value would otherwise replace.
                yield Change("requester", "add", ("options", key), NONE)
            yield Change("requester", "add", ("options", key), value)


def _speaking(tier: Tier, term: Term) -> Iterator[Change]:
    for entry in tier.offer.protocols:
        for version in entry.named_versions if entry.name == term.name else ():
            tier.budget.spend(1 + len(tier.request.protocols))
            if not speaks(tier.request.protocols, entry.name, version):
                yield Change("requester", "add", ("protocols",), Protocol(entry.name, (version,)))
