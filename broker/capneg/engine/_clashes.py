"""Explain what constraints rule out: a minimal set that clashes, and the changes that end it."""

from collections.abc import Iterator, Sequence

from capneg.engine import _constraints
from capneg.engine._changes import EVERYONE
from capneg.engine._options import accepted_values
from capneg.engine._protocols import speaks
from capneg.engine._puzzle import Puzzle
from capneg.engine._report import Reason
from capneg.engine._tier import Tier
from capneg_schemas.budget import Budget
from capneg_schemas.decision import Change, Demand
from capneg_schemas.documents import Protocol
from capneg_schemas.terms import NONE, Term


def narrowed(puzzle: Puzzle, feature: str | None, tier: Tier) -> Reason:
    """Why there is no solution, or why the feature is off, with nothing named that need not be."""
    clash = _minimal_clash(puzzle, feature, tier.budget)
    return _constraints.blame(tier, clash)._replace(clash=tuple(clash))


def repaired(reason: Reason, feature: str | None, tier: Tier) -> Reason:
    """The reason, with the further changes after which there is a solution with the feature on.

    Each is tried out, since ending one clash can uncover another. A constraint is dropped only
    where no edit to what the request asks and accepts has helped.
    """
    added: list[Change] = []
    while True:
        trial = tier.after([*reason.changes, *added])
        puzzle = Puzzle(trial)
        if not puzzle.culprits(feature):
            break
        clash = _minimal_clash(puzzle, feature, tier.budget)
        concessions = dict.fromkeys(_concessions(trial, puzzle, clash, feature))
        removals = (_constraints.removal(each) for each in clash if each.kind == "constraint")
        added += [change for change in concessions if change not in added] or [
            min(removals, key=_reluctance)
        ]

    def is_needless(change: Change) -> bool:
        rest = [other for other in added if other != change]
        return not Puzzle(tier.after([*reason.changes, *rest])).culprits(feature)

    while needless := next(filter(is_needless, sorted(added, key=_reluctance)[::-1]), None):
        added.remove(needless)
    return reason._replace(changes=(*reason.changes, *added))


def _minimal_clash(puzzle: Puzzle, feature: str | None, budget: Budget) -> list[Demand]:
    """Leave out each member in turn, and keep it out if the rest still clash."""
    culprits = puzzle.culprits(feature)
    premises = puzzle.premises(culprits, feature)
    clash = [*culprits, *premises]
    # Premises first: one that a constraint forces would otherwise hide that constraint.
    for member in (*premises, *culprits):
        if member in clash:
            clash = puzzle.clashing([each for each in clash if each != member], budget) or clash
    return clash


def _reluctance(change: Change) -> tuple[int, bool, bool]:
    return EVERYONE.index(change.who), change.path == ("constraints",), change.action == "remove"


def _concessions(
    tier: Tier, puzzle: Puzzle, clash: Sequence[Demand], feature: str | None
) -> Iterator[Change]:
    """The requester could accept what the constraints name, or give up another feature."""
    for term in _constraints.terms_of(clash):
        if term.kind == "option":
            yield from _accepting_option(tier, term)
        elif term.kind == "protocol":
            yield from _speaking(tier, term)
        elif term.name not in puzzle.features and not puzzle.shelf.obstacle(term.name):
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
