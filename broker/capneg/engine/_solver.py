"""Find the first assignment, in the order of variables and of their values, that meets all clauses.

It backtracks with unit propagation. Each narrowing remembers the choices and the constraints that
it rests on, so a dead end jumps straight to the latest choice that caused it, past any number of
unrelated ones. Only values that cannot be part of a solution are skipped, so the first solution
found is the first in the order.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from capneg_schemas.scopes import Budget, bits


class Clause(NamedTuple):
    """At least one variable takes one of its values here (bit n is value n)."""

    values: dict[int, int]
    source: int


class Solution(Struct, frozen=True):
    values: list[int]
    causes: list[int]
    """For each variable, the sources (as bits) that ruled out its better values."""


class Clash(Struct, frozen=True):
    sources: list[int]
    """Sources whose clauses cannot all hold."""


def solve(sizes: Sequence[int], clauses: Sequence[Clause], budget: Budget) -> Solution | Clash:
    if not clauses:
        budget.spend(len(sizes))
        return Solution([0] * len(sizes), [0] * len(sizes))
    return _Solver(sizes, clauses, budget).run()


class _Solver:
    def __init__(self, sizes: Sequence[int], clauses: Sequence[Clause], budget: Budget) -> None:
        self._budget = budget
        self._clauses = clauses
        self._domains = [(1 << size) - 1 for size in sizes]
        # A reason has one bit for each source, and above those, one for each variable's choice.
        self._reasons = [0] * len(sizes)
        self._first_choice_bit = max((clause.source + 1 for clause in clauses), default=0)
        self._trail: list[tuple[int, int, int]] = []
        self._watching: list[list[Clause]] = [[] for _ in sizes]
        for clause in clauses:
            for variable in clause.values:
                self._watching[variable].append(clause)

    def run(self) -> Solution | Clash:
        domains = self._domains
        marks: dict[int, int] = {}
        variable = 0
        dead_end = self._propagate(self._clauses)
        while dead_end is not None or variable < len(domains):
            self._budget.spend(1)
            if dead_end is not None:
                variable = dead_end.bit_length() - 1 - self._first_choice_bit
                if variable < 0:
                    return Clash(sorted(bits(dead_end)))
                self._undo(marks[variable])
                reason = (dead_end ^ self._choice(variable)) | self._reasons[variable]
                self._narrow(variable, domains[variable] ^ _best(domains[variable]), reason)
                dead_end = self._propagate(self._watching[variable])
            elif domains[variable].bit_count() > 1:
                marks[variable] = len(self._trail)
                best = _best(domains[variable])
                self._narrow(variable, best, self._reasons[variable] | self._choice(variable))
                dead_end = self._propagate(self._watching[variable])
            else:
                variable += 1
        sources = (1 << self._first_choice_bit) - 1
        values = [domain.bit_length() - 1 for domain in domains]
        return Solution(values, [reason & sources for reason in self._reasons])

    def _choice(self, variable: int) -> int:
        return 1 << (self._first_choice_bit + variable)

    def _narrow(self, variable: int, domain: int, reason: int) -> None:
        self._trail.append((variable, self._domains[variable], self._reasons[variable]))
        self._domains[variable], self._reasons[variable] = domain, reason

    def _undo(self, mark: int) -> None:
        while len(self._trail) > mark:
            variable, domain, reason = self._trail.pop()
            self._domains[variable], self._reasons[variable] = domain, reason

    def _propagate(self, clauses: Iterable[Clause]) -> int | None:
        """Narrow all that the clauses force. Returns the reason for a dead end, if there is one."""
        domains = self._domains
        pending = list(clauses)
        while pending:
            values, source = pending.pop()
            self._budget.spend(1 + len(values) // 8)
            possible = [variable for variable, mask in values.items() if domains[variable] & mask]
            if len(possible) > 1 or (possible and not domains[possible[0]] & ~values[possible[0]]):
                continue
            reason = 1 << source
            for variable in values:
                reason |= self._reasons[variable]
            if not possible:
                return reason
            forced = possible[0]
            self._narrow(forced, domains[forced] & values[forced], reason)
            pending += self._watching[forced]
        return None


def _best(domain: int) -> int:
    """The first value that is left, which is the lowest bit."""
    return domain & -domain
