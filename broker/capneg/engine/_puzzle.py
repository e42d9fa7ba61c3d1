"""The protocol, the options and the features of one tier, as the solver's variables.

Their order is the order of precedence: the protocol and its version, the options that policy
prefers, the features, then the other options. So a wish can steer an option, but never downgrades
the protocol or undoes what policy prefers.
"""

from collections.abc import Sequence
from typing import Final, Literal

from capneg.engine import _constraints
from capneg.engine._constraints import Truth
from capneg.engine._names import Shelf
from capneg.engine._options import option_candidates
from capneg.engine._protocols import protocol_candidates
from capneg.engine._report import asked
from capneg.engine._solver import Clash, Clause, Solution, solve
from capneg.engine._tier import Tier
from capneg_schemas.budget import Budget
from capneg_schemas.decision import AgreedProtocol, Demand
from capneg_schemas.scopes.automaton import bits
from capneg_schemas.terms import NONE, Term

_PROTOCOL: Final = ("protocol", "")
_ON: Final = 0


class Puzzle:
    """Solved as it is made. It has no `result` if the protocol or an option has no candidate."""

    def __init__(self, tier: Tier) -> None:
        self._tier = tier
        self._protocols = protocol_candidates(tier)
        self._options = option_candidates(tier)
        stated = _constraints.gather(tier.request.constraints, tier.offer, tier.rules)
        self.stated = list(dict.fromkeys(stated))
        self.features = asked(tier.request.require.features, tier.request.want.features)
        tier.budget.spend(2 * (len(self.features) + len(self._options)) + len(self.stated))
        self.shelf = Shelf(tier, "feature")
        self.obstacles = {name: self.shelf.obstacle(name) for name in self.features}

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
        """What the culprits clash with: required features, or a wish and the choices before it."""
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
        for demand in self.stated:
            self._clauses[demand] = list(_constraints.clauses(demand, self._truth))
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
