"""Choose the protocol, the options and the features together, as the constraints tie them.

The order of the variables is the order of precedence: the protocol and its version, the options
that policy prefers, the wanted features, then the other options. So a wish can steer an option,
but never downgrades the protocol or undoes what policy prefers.
"""

from typing import NamedTuple

from capneg.engine import _constraints
from capneg.engine._candidates import option_candidates, protocol_candidates
from capneg.engine._constraints import Truth
from capneg.engine._names import Shelf
from capneg.engine._report import Reason, asked
from capneg.engine._solver import Clash, Solution, solve
from capneg.engine._tier import Tier
from capneg_schemas.decision import AgreedProtocol
from capneg_schemas.scopes.automaton import bits
from capneg_schemas.terms import NONE, Term

_PROTOCOL = 0
_ON = 0


class Choice(NamedTuple):
    protocol: AgreedProtocol | None
    options: dict[str, str]
    features: tuple[str, ...]


def choose(tier: Tier) -> Choice | None:
    """None if the tier fails here; the report then says why."""
    return _Chooser(tier).choose()


class _Chooser:
    def __init__(self, tier: Tier) -> None:
        self._tier = tier
        self._protocols = protocol_candidates(tier)
        self._options = option_candidates(tier)
        self._stated = _constraints.gather(tier)
        self._features = asked(tier.request.require.features, tier.request.want.features)
        tier.budget.spend(2 * (len(self._features) + len(self._options)) + len(self._stated))
        shelf = Shelf(tier, "feature")
        self._obstacles = {name: shelf.obstacle(name) for name in self._features}

        preferred = tier.rules.preferences
        order = [("option", key) for key in self._options if key in preferred]
        order += [
            ("feature", name)
            for name, required in self._features.items()
            if not required and self._obstacles[name] is None
        ]
        order += [("option", key) for key in self._options if key not in preferred]
        self._variables = {name: index for index, name in enumerate(order, start=_PROTOCOL + 1)}

    def choose(self) -> Choice | None:
        sizes = [len(self._protocols)]
        sizes += [len(self._options[n]) if kind == "option" else 2 for kind, n in self._variables]
        choice = None
        if all(sizes):
            clauses = list(_constraints.clauses(self._stated, self._truth))
            result = solve(sizes, clauses, self._tier.budget)
            if isinstance(result, Clash):
                self._report_clash(result)
            else:
                choice = self._read(result)
        for name, required in self._features.items():
            if obstacle := self._obstacles[name]:
                self._tier.report.unmet(f"feature:{name}", obstacle, required=required)
            else:
                self._tier.report.met(f"feature:{name}")
        return choice

    def _truth(self, term: Term) -> Truth:
        variable = self._variables.get((term.kind, term.name))
        self._tier.budget.spend(1)
        if term.kind == "feature":
            if variable is not None:
                return variable, 1 << _ON
            return term.name in self._obstacles and self._obstacles[term.name] is None
        if term.kind == "protocol":
            variable = _PROTOCOL
            holds = [bool(p and term.fits_protocol(p.name, p.version)) for p in self._protocols]
        elif variable is None:
            return term.value == NONE
        else:
            holds = [value == term.value for value in self._options[term.name]]
        self._tier.budget.spend(len(holds) // 4)
        return variable, sum(1 << index for index, held in enumerate(holds) if held)

    def _blame(self, sources: list[int]) -> Reason:
        return _constraints.blame(self._tier, [self._stated[source] for source in sources])

    def _report_clash(self, clash: Clash) -> None:
        reason = self._blame(clash.sources)
        self._tier.report.unmet("constraints", reason)
        for source in clash.sources:
            for kind, name, *_ in self._stated[source].terms:
                if kind == "feature" and self._features.get(name):
                    self._obstacles[name] = self._obstacles[name] or reason

    def _read(self, solution: Solution) -> Choice:
        report = self._tier.report
        protocol = self._protocols[solution.values[_PROTOCOL]]
        if protocol:
            report.met("protocol", f"{protocol.name} {protocol.version}")
        options = {}
        for key, values in self._options.items():
            value = values[solution.values[self._variables["option", key]]]
            if value != NONE:
                options[key] = value
            if key in self._tier.request.options:
                report.met(f"option:{key}", value)
        for (kind, name), variable in self._variables.items():
            if kind == "feature" and solution.values[variable] != _ON:
                self._obstacles[name] = self._blame(sorted(bits(solution.causes[variable])))
        features = sorted(name for name, obstacle in self._obstacles.items() if obstacle is None)
        return Choice(protocol, options, tuple(features))
