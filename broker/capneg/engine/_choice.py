"""Choose the protocol, the options and the features together, as the constraints tie them."""

from functools import partial

from msgspec import Struct

from capneg.engine import _constraints
from capneg.engine._clashes import narrowed, repaired
from capneg.engine._puzzle import Puzzle
from capneg.engine._report import Reason
from capneg.engine._solver import Clash, Solution
from capneg.engine._tier import Tier
from capneg_schemas.budget import TooComplex
from capneg_schemas.decision import AgreedProtocol
from capneg_schemas.terms import NONE


class Choice(Struct, frozen=True):
    protocol: AgreedProtocol | None
    options: dict[str, str]
    features: tuple[str, ...]


def choose(tier: Tier) -> Choice | None:
    """None if the tier fails here; the report then says why."""
    puzzle = Puzzle(tier)
    result = puzzle.result
    choice, ruled_out = None, {}
    if isinstance(result, Clash):
        ruled_out = _report_clash(tier, puzzle)
    elif result:
        available = [name for name, obstacle in puzzle.obstacles.items() if obstacle is None]
        ruled_out = {name: _why(tier, puzzle, name) for name in available if puzzle.culprits(name)}
        choice = _read(tier, puzzle, result, [name for name in available if name not in ruled_out])
    for name, required in puzzle.features.items():
        if reason := puzzle.obstacles[name] or ruled_out.get(name):
            reason = tier.explained(reason, partial(_switched_on, puzzle, reason, name))
            tier.report.unmet(f"feature:{name}", reason, required=required)
        else:
            tier.report.met(f"feature:{name}")
    return choice


def _why(tier: Tier, puzzle: Puzzle, feature: str | None) -> Reason:
    rough = _constraints.blame(tier, puzzle.culprits(feature))
    try:
        return narrowed(puzzle, feature, tier.aside(tier.for_clashes))
    except TooComplex:
        return rough


def _report_clash(tier: Tier, puzzle: Puzzle) -> dict[str, Reason]:
    """Returns the required features that have a part in it."""
    reason = _why(tier, puzzle, None)
    tier.report.unmet("constraints", tier.explained(reason, partial(repaired, reason, None)))
    members = reason.clash or puzzle.premises(puzzle.culprits(), None)
    terms = (demand.needs[0] for demand in members if demand.kind == "required")
    return {term.removeprefix("feature:"): reason for term in terms}


def _switched_on(puzzle: Puzzle, reason: Reason, name: str, tier: Tier) -> Reason:
    if puzzle.obstacles[name]:
        if "*" in name:
            return reason
        reason = puzzle.shelf.cleared(reason, [name], tier)
    return repaired(reason, name, tier) if puzzle.result and puzzle.stated else reason


def _read(tier: Tier, puzzle: Puzzle, solution: Solution, features: list[str]) -> Choice:
    protocol, options = puzzle.protocol(solution), puzzle.options(solution)
    if protocol:
        tier.report.met("protocol", f"{protocol.name} {protocol.version}")
    for key in tier.request.options:
        tier.report.met(f"option:{key}", options[key])
    in_use = {key: value for key, value in options.items() if value != NONE}
    return Choice(protocol, in_use, tuple(sorted(features)))
