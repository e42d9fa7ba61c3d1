"""Exact set algebra on patterns, reduced to one question: is there a path in all of these sets
and in none of those?

The search runs over the product of the automata, and builds only what it reaches. The sets that
a path must be in are followed one state at a time. The sets that it must avoid are followed all
at once, and a position is dropped if it was reached before with fewer of those states alive,
since whatever escapes from the larger set escapes from the smaller (an antichain).

Plain cases never come to a search: see `shortcuts`. The steps charged depend on the questions
alone: a budget pays for each list and character that is new to it, whatever is remembered.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import chain, pairwise, product
from typing import Final

from msgspec import Struct

from capneg_schemas.memo import Memo, exact_key
from capneg_schemas.scopes.automaton import CACHED_CHARACTERS, Automaton, bits
from capneg_schemas.scopes.budget import Budget, Charge
from capneg_schemas.scopes.patterns import (
    caseless_trees,
    parse,
    stretched,
    total_size,
    trees_in_any_case,
    with_descendants,
)
from capneg_schemas.scopes.shortcuts import Avoided, Outline, are_apart

Patterns = tuple[str, ...]

_READABLE: Final = "xyzabcdefghijklmnopqrstuvw0123456789XYZABCDEFGHIJKLMNOPQRSTUVW_-"
_ASCII: Final = bytes(range(128)).decode()
_STATES_PER_STEP: Final = 16_384
_BYTES_PER_CHARACTER: Final = 20
_OUTLINES: Final[Memo[Patterns, Outline]] = Memo(2 << 20)


class _Shape(IntEnum):
    """How the text so far ends. Only normalised paths count: no empty, `.` or `..` segment."""

    ROOT = 0
    SLASH = 1
    DOT = 2
    TWO_DOTS = 3
    NAME = 4


_COMPLETE: Final = (_Shape.ROOT, _Shape.NAME)
_AFTER_DOT: Final = {_Shape.SLASH: _Shape.DOT, _Shape.DOT: _Shape.TWO_DOTS}


def _outline(patterns: Patterns) -> Outline:
    if (outline := _OUTLINES.get(patterns)) is None:
        size = 1200 + 4 * sum(map(len, patterns)) + _BYTES_PER_CHARACTER * total_size(patterns)
        outline = _OUTLINES.keep(patterns, Outline(patterns), size)
    return outline


class _Lists(Struct):
    """Patterns and trees that an algebra has met, with what it has worked out about them."""

    steps: int
    charge: Charge
    avoided: Avoided | None = None
    side: "_Side | None" = None


class _Side:
    """An automaton, which charges for each character that it would have to learn."""

    def __init__(self, automaton: Automaton, name: bytes | None = None) -> None:
        self.automaton = automaton
        self._name = name
        """Set if all the searches of a budget share it."""
        self._charges: dict[str, Charge] = {}
        self._known: set[str] | None = None if name else set()
        """The characters that are paid for, where the budget does not keep track of that."""

    def step(self, states: int, char: str, budget: Budget) -> int:
        automaton = self.automaton
        if self._known is None and not char.isascii():
            # An automaton forgets when it has met many characters, which no bill can express.
            self._known = {each for each in _ASCII if self._charge(each) in budget.paid}
            budget.is_repeatable = False
        if self._known is None:
            budget.spend_once(self._charges.get(char) or self._charge(char))
        elif char not in self._known:
            budget.spend(automaton.cost_of_learning(char))
            if len(self._known) >= CACHED_CHARACTERS:
                self._known.clear()
            self._known.add(char)
        return automaton.step(states, char)

    def _charge(self, char: str) -> Charge:
        self._charges[char] = self.automaton.cost_of_learning(char), self._name or b"", char
        return self._charges[char]


class Algebra:
    """Answers questions about sets of paths from one budget."""

    __slots__ = ("_lists", "budget")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._lists: dict[tuple[Patterns, Patterns], _Lists] = {}

    def find_path(
        self, *inside: Patterns, outside: Patterns = (), forbidden: Patterns = ()
    ) -> str | None:
        """A shortest path that every `inside` list matches, that `outside` does not match, and
        that is neither at nor beneath a match of `forbidden`. None proves that there is none."""
        avoided = self._pay(inside, outside, forbidden)
        if avoided.covers_one_of(inside):
            return None
        if len(inside) == 1 == len(inside[0]) and (path := avoided.shortest_beyond(inside[0][0])):
            return path
        return self._search(inside, outside, forbidden)

    def has_path(self, *inside: Patterns, outside: Patterns = (), forbidden: Patterns = ()) -> bool:
        """Whether `find_path` would find one, which is often quicker to tell."""
        avoided = self._pay(inside, outside, forbidden)
        if avoided.leaves_a_path(inside):
            return True
        if avoided.covers_one_of(inside):
            return False
        return self._search(inside, outside, forbidden) is not None

    def reaches(self, *inside: Patterns, trees: Patterns, forbidden: Patterns) -> bool:
        """Whether a path of every `inside` list, and not forbidden, may lie in one of the trees
        in some letter case. It errs towards yes for classes and for letters beyond ASCII."""
        if not all(pattern.isascii() for patterns in (*inside, trees) for pattern in patterns):
            return True
        self.budget.spend(8 + sum(map(total_size, (*inside, trees, forbidden))))
        granted = [(chain for each in patterns for chain in parse(each)) for patterns in inside]
        lists = (*granted, caseless_trees(trees, widen_classes=True))
        wanted = [_Side(Automaton(stretched(chains))) for chains in lists]
        avoided = _Side(Automaton(caseless_trees(forbidden, widen_classes=False)))
        return _Search(wanted, avoided, self.budget).run() is not None

    def find_granted(
        self, *inside: Patterns, outside: Patterns, trees: Patterns, forbidden: Patterns
    ) -> str | None:
        """Like `find_path`, with `forbidden` in any letter case, as a guard reads it. If there
        are `trees`, the path also lies in one of them, in some letter case."""
        self.budget.spend(8 + total_size(outside + trees + forbidden))
        for patterns in inside:
            self._pay_for(patterns, ())
        wanted = [self._side(patterns, ()) for patterns in inside]
        wanted += [_Side(Automaton(trees_in_any_case(trees)))] if trees else []
        chains = [steps for pattern in outside for steps in parse(pattern)]
        avoided = _Side(Automaton([*chains, *trees_in_any_case(forbidden)]))
        return _Search(wanted, avoided, self.budget).run()

    def _search(
        self, inside: Sequence[Patterns], outside: Patterns, forbidden: Patterns
    ) -> str | None:
        if len(inside) > 1 and are_apart(inside):
            return None
        wanted = [self._side(patterns, ()) for patterns in inside]
        return _Search(wanted, self._side(outside, forbidden), self.budget).run()

    def _pay(self, inside: Sequence[Patterns], outside: Patterns, forbidden: Patterns) -> Avoided:
        for patterns in inside:
            self._pay_for(patterns, ())
        lists = self._pay_for(outside, forbidden)
        if lists.avoided is None:
            lists.avoided = Avoided(_outline(outside), _outline(forbidden))
        return lists.avoided

    def _pay_for(self, patterns: Patterns, trees: Patterns) -> _Lists:
        if (lists := self._lists.get(key := (patterns, trees))) is None:
            both = patterns + trees
            charge = 8 + total_size(both) // 2, exact_key(key), ""
            lists = self._lists[key] = _Lists(1 + len(both) // 256, charge)
        self.budget.spend_once(lists.charge, lists.steps)
        return lists

    def _side(self, patterns: Patterns, trees: Patterns) -> _Side:
        """The lists must be paid for."""
        lists = self._lists[patterns, trees]
        if lists.side is None:
            chains = [steps for pattern in patterns for steps in parse(pattern)]
            chains += [with_descendants(steps) for tree in trees for steps in parse(tree)]
            lists.side = _Side(Automaton(chains), lists.charge[1])
        return lists.side


class _Search:
    def __init__(self, wanted: Sequence[_Side], avoided: _Side, budget: Budget) -> None:
        self._wanted_sides, self._avoided_side = wanted, avoided
        self._wanted = [side.automaton for side in wanted]
        self._avoided = avoided.automaton
        self._budget = budget
        automata = [*self._wanted, self._avoided]
        ranges = sum(automaton.range_count for automaton in automata)
        size = sum(automaton.size for automaton in automata)
        self._weight = len(wanted) + size // _STATES_PER_STEP + ranges // 32
        self._stand_ins = {"/", *_stand_ins(automata, budget)}
        self._seen: dict[tuple[_Shape, tuple[int, ...]], list[int]] = {}

    def run(self) -> str | None:
        start = tuple(automaton.start for automaton in self._wanted)
        queue = deque([("", _Shape.ROOT, start, self._avoided.start)])
        while queue:
            text, shape, states, avoided_states = queue.popleft()
            if shape in _COMPLETE and self._accepts(states, avoided_states):
                return text or "/"
            for char in self._characters(states):
                next_shape = _shape_after(shape, char)
                if next_shape is None:
                    continue
                self._budget.spend(self._weight)
                next_avoided_states = self._avoided_side.step(avoided_states, char, self._budget)
                if next_avoided_states & self._avoided.accepting_forever:
                    continue
                queue.extend(
                    (text + char, next_shape, next_states, next_avoided_states)
                    for next_states in self._successors(states, char)
                    if self._is_new(next_shape, next_states, next_avoided_states)
                )
        return None

    def _accepts(self, states: tuple[int, ...], avoided_states: int) -> bool:
        return not avoided_states & self._avoided.accepting and all(
            alive & automaton.accepting
            for automaton, alive in zip(self._wanted, states, strict=True)
        )

    def _characters(self, states: tuple[int, ...]) -> list[str]:
        """Enough characters to try: any other is no better than its stand-in."""
        sides = list(zip(self._wanted, states, strict=True))
        strict = [
            (automaton, alive) for automaton, alive in sides if not alive & automaton.flexible
        ]
        if strict:
            sides = [min(strict, key=lambda side: side[1].bit_count())]
        chars = set() if strict else set(self._stand_ins)
        for automaton, alive in sides:
            self._budget.spend(alive.bit_count() * self._weight // 4)
            chars |= automaton.next_literals(alive)
        return sorted(chars)

    def _successors(self, states: tuple[int, ...], char: str) -> Iterator[tuple[int, ...]]:
        moved = [
            side.step(alive, char, self._budget)
            for side, alive in zip(self._wanted_sides, states, strict=True)
        ]
        if not all(moved):
            return iter(())
        choices = []
        for automaton, alive in zip(self._wanted, moved, strict=True):
            # Literal prefixes stay together, as in a trie: they cannot multiply.
            prefixes = alive & automaton.prefixes
            singles = [1 << state for state in bits(alive ^ prefixes)]
            choices.append([prefixes, *singles] if prefixes else singles)
        return product(*choices)

    def _is_new(self, shape: _Shape, states: tuple[int, ...], avoided_states: int) -> bool:
        known = self._seen.setdefault((shape, states), [])
        self._budget.spend(self._weight * (1 + len(known) // 16))
        if any((earlier & avoided_states) == earlier for earlier in known):
            return False
        known[:] = [earlier for earlier in known if (earlier & avoided_states) != avoided_states]
        known.append(avoided_states)
        return True


def _shape_after(shape: _Shape, char: str) -> _Shape | None:
    if char == "/":
        return _Shape.SLASH if shape in _COMPLETE else None
    if shape is _Shape.ROOT:
        return None
    return _AFTER_DOT.get(shape, _Shape.NAME) if char == "." else _Shape.NAME


def _stand_ins(automata: Sequence[Automaton], budget: Budget) -> set[str]:
    """For each group of characters that no class tells apart, one that no literal names.

    It keeps alive every wanted state that the others would (their own literals are tried as
    well), and no more avoided ones. A group with no such character is tried whole.
    """
    classes = list(dict.fromkeys(members for side in automata for members in side.classes))
    edges = {1, 0x110000}
    for members in classes:
        for low, high in members.ranges:
            edges |= {ord(low), ord(high) + 1}
    budget.spend(len(edges) * (1 + sum(side.range_count for side in automata) // 4))
    groups: dict[tuple[bool, ...], list[range]] = {}
    for start, stop in pairwise(sorted(edges | {ord("/"), ord("/") + 1})):
        if start != ord("/"):
            signature = tuple(members.has(chr(start)) for members in classes)
            groups.setdefault(signature, []).append(range(start, stop))
    return {char for spans in groups.values() for char in _stand_in(spans, automata, budget)}


def _stand_in(spans: list[range], automata: Sequence[Automaton], budget: Budget) -> list[str]:
    readable = (char for char in _READABLE if any(ord(char) in span for span in spans))
    named = []
    for char in chain(readable, map(chr, chain(*spans))):
        budget.spend(1)
        if char != "." and not any(side.has_literal(char) for side in automata):
            return [char]
        named.append(char)
    return named
