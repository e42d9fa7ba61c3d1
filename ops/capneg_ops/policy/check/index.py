"""Find the rules that may concern some agents, without trying every rule.

Two patterns share a name only if the text before the first `*` of one begins that of the other,
and likewise at their ends. One covers another only if that has all the text between its stars too.
The index goes by that alone, so it may offer a rule too many, and never leaves one out.
A set of rules is an integer, with a bit for each rule's place in the policy.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain, repeat
from operator import and_, or_
from typing import Final, NamedTuple

from capneg_schemas.documents import Match, Rule

_LONGEST_KEY: Final = 64
_MOST_NEEDS: Final = 4


class AgentPattern(NamedTuple):
    names: tuple[str, ...]
    labels: Mapping[str, str]


def requesters(match: Match) -> AgentPattern:
    return AgentPattern(match.requester, match.requester_labels)


def providers(match: Match) -> AgentPattern:
    return AgentPattern(match.provider, match.provider_labels)


class _Beginnings:
    def __init__(self) -> None:
        self._equal: defaultdict[str, int] = defaultdict(int)
        self._longer: defaultdict[str, int] = defaultdict(int)

    def add(self, pattern: str, rules: int) -> None:
        key = self._key(pattern)
        self._equal[key] |= rules
        for length in range(len(key)):
            self._longer[key[:length]] |= rules

    def fitting(self, pattern: str, *, wholly: bool) -> int:
        key = self._key(pattern)
        shorter = (self._equal.get(key[:length], 0) for length in range(len(key) + 1))
        return reduce(or_, shorter, 0 if wholly else self._longer.get(key, 0))

    @staticmethod
    def _key(pattern: str) -> str:
        """A plain name gets an end, so that it is not taken to begin a longer one."""
        return f"{pattern}\n".partition("*")[0][:_LONGEST_KEY]


class _Needs:
    """Rules by the first few texts that an agent must all have, such as the keys of labels."""

    def __init__(self) -> None:
        self._nth = [defaultdict[str, int](int) for _ in range(_MOST_NEEDS)]

    def add(self, texts: Sequence[str], rules: int) -> None:
        for nth, text in zip(self._nth, chain(texts, repeat("")), strict=False):
            nth[text] |= rules

    def met_by(self, texts: Collection[str]) -> int:
        met = (reduce(or_, (nth[t] for t in texts if t in nth), nth[""]) for nth in self._nth)
        return reduce(and_, met)


class _Patterns:
    """Those that rules state for one side's name, or for one of its labels."""

    def __init__(self) -> None:
        self.stating = 0
        self._heads, self._tails = _Beginnings(), _Beginnings()
        self._middles = _Needs()
        self._lengths: set[int] = set()

    def add(self, pattern: str, rules: int) -> None:
        self.stating |= rules
        self._heads.add(pattern, rules)
        self._tails.add(pattern[::-1], rules)
        middles = [text[:_LONGEST_KEY] for text in pattern.split("*")[1:-1]]
        self._middles.add(middles, rules)
        self._lengths.update(map(len, middles))

    def fitting(self, pattern: str, *, wholly: bool) -> int:
        found = self._heads.fitting(pattern, wholly=wholly)
        if wholly and self._lengths:
            parts = {pattern[at : at + n] for n in self._lengths for at in range(len(pattern))}
            found &= self._middles.met_by(parts)
        return found & self._tails.fitting(pattern[::-1], wholly=wholly)


class SideIndex:
    """The rules by their requesters, or by their providers."""

    def __init__(self, sides: Sequence[AgentPattern]) -> None:
        self._names = _Patterns()
        self._labels: defaultdict[str, _Patterns] = defaultdict(_Patterns)
        self._keys = _Needs()
        for place, side in enumerate(sides):
            self._keys.add(list(side.labels), 1 << place)
            for name in side.names:
                self._names.add(name, 1 << place)
            for key, value in side.labels.items():
                self._labels[key].add(value, 1 << place)

    def fitting(self, agents: AgentPattern, *, wholly: bool = False) -> int:
        """The rules that may match one of the agents, or `wholly` all of them."""
        found = reduce(or_, (self._names.fitting(name, wholly=wholly) for name in agents.names))
        for key, value in agents.labels.items():
            if stated := self._labels.get(key):
                found &= stated.fitting(value, wholly=wholly) | ~stated.stating
        return found & self._keys.met_by(agents.labels) if wholly else found


class RuleIndex:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self.requesters = SideIndex([requesters(rule.match) for rule in rules])
        self.providers = SideIndex([providers(rule.match) for rule in rules])
        self._passing: dict[Callable[[Rule], object], int] = {}

    def where(self, test: Callable[[Rule], object]) -> int:
        """Each function is run over the rules once, so give the same one each time."""
        if test not in self._passing:
            self._passing[test] = sum(1 << n for n, rule in enumerate(self._rules) if test(rule))
        return self._passing[test]

    def rules(self, chosen: int) -> Iterator[Rule]:
        """In the policy's order."""
        while chosen:
            lowest = chosen & -chosen
            yield self._rules[lowest.bit_length() - 1]
            chosen ^= lowest
