"""A nondeterministic automaton for a list of patterns, run on all its states at once.

Each step of each chain is one state, and a set of states is the bits of one integer. A chain's
states are neighbours, so taking a character is a shift and a mask: there is no backtracking and
no subset construction. The root path is the empty text, so `/*` does not match it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final

from capneg_schemas.scopes.patterns import Chain, CharClass, Loop

CACHED_CHARACTERS: Final = 256


class Automaton:
    def __init__(self, chains: Iterable[Chain]) -> None:
        self._takes: list[str | CharClass | None] = []
        self._literals: dict[str, list[int]] = defaultdict(list)
        self._classes: dict[CharClass, list[int]] = defaultdict(list)
        roles: dict[str | Loop, list[int]] = defaultdict(list)
        for chain in chains:
            self._add(chain, roles)
        self.size = len(self._takes)
        self.range_count = sum(len(members.ranges) for members in self._classes)
        self._class_states = sum(map(len, self._classes.values()))
        self.start = self._mask(roles["start"])
        self.accepting = self._mask(roles["accepting"])
        self._after_optional = self._mask(roles["after optional"])
        self._loops_on_slash = self._mask(roles[Loop.ANYTHING])
        self._loops = self._loops_on_slash | self._mask(roles[Loop.SEGMENT])
        self.accepting_forever = self.accepting & self._loops_on_slash
        self.prefixes = self._mask(roles["prefix"])
        """The states that only one text leads to."""
        self.flexible = self._loops | self._mask(roles["before class"])
        """The states that can move on something other than a literal."""
        self._entered: dict[str, int] = {}

    @property
    def classes(self) -> Iterable[CharClass]:
        return self._classes.keys()

    @property
    def weight(self) -> int:
        """An upper bound on its bytes, with the masks that it may keep for characters."""
        kinds = len(self._literals) + len(self._classes) + self.range_count
        return 2000 + 64 * self.size + 300 * kinds + CACHED_CHARACTERS * (150 + self.size // 7)

    def has_literal(self, char: str) -> bool:
        return char in self._literals

    def next_literals(self, states: int) -> set[str]:
        following = (self._takes[state + 1] for state in bits(states) if state + 1 < self.size)
        return {takes for takes in following if isinstance(takes, str)}

    def step(self, states: int, char: str) -> int:
        entered = self._entered.get(char)
        if entered is None:
            classes = [members for members in self._classes if members.has(char)]
            entered = self.entered_by(char, classes)
            if len(self._entered) >= CACHED_CHARACTERS:
                self._entered.clear()
            self._entered[char] = entered
        return self.move(states, char, entered)

    def cost_of_learning(self, char: str) -> int:
        """The steps that it takes `step` to work out where a new character leads."""
        states = len(self._literals.get(char, ())) + self._class_states
        return 1 + states // 16 + self.size // 4096 + self.range_count // 2

    def entered_by(self, literal: str, classes: Iterable[CharClass]) -> int:
        """The states whose step takes the literal or is one of the classes."""
        states = list(self._literals.get(literal, ()))
        for members in classes:
            states += self._classes[members]
        return self._mask(states)

    def move(self, states: int, char: str, entered: int) -> int:
        moved = (states << 1) & entered
        if char == "/":
            return moved | (states & self._loops_on_slash) | ((states << 2) & self._after_optional)
        return moved | (states & self._loops)

    def _add(self, chain: Chain, roles: dict[str | Loop, list[int]]) -> None:
        state = len(self._takes)
        self._takes.append(None)
        roles["start"].append(state)
        roles["prefix"].append(state)
        in_prefix, after_optional = True, False
        for takes, loop, optional in chain:
            if isinstance(takes, str):
                self._literals[takes].append(state + 1)
            else:
                self._classes[takes].append(state + 1)
                roles["before class"].append(state)
            state += 1
            self._takes.append(takes)
            roles[loop].append(state)
            in_prefix = in_prefix and isinstance(takes, str) and loop is Loop.NONE
            if in_prefix:
                roles["prefix"].append(state)
            if after_optional:
                roles["after optional"].append(state)
            after_optional = optional
        roles["accepting"] += (state - 1, state) if after_optional else (state,)

    def _mask(self, states: Iterable[int]) -> int:
        # Setting bits on an int one by one would take quadratic time.
        octets = bytearray(self.size // 8 + 1)
        for state in states:
            octets[state >> 3] |= 1 << (state & 7)
        return int.from_bytes(octets, "little")


def bits(mask: int) -> Iterator[int]:
    """The positions of the set bits, highest first."""
    while mask:
        position = mask.bit_length() - 1
        yield position
        mask ^= 1 << position
