"""The pairs of agents that rules match.

A generic pair has patterns for its names and labels. The rules that match it are those that match
every pair it stands for (see `globs`), so what they deny is denied to all of those pairs.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import product
from typing import NamedTuple

from capneg.engine import Errand, Party, Rules
from capneg_ops.lint.globs import meet
from capneg_schemas.budget import Budget
from capneg_schemas.documents import Capabilities
from capneg_schemas.names import is_agent_name
from capneg_schemas.policy import Match, Policy, Rule
from capneg_schemas.scopes.algebra import Algebra


class Side(NamedTuple):
    names: tuple[str, ...]
    labels: Mapping[str, str]


class Pair(NamedTuple):
    requester: Party
    provider: Party


class Allowance(NamedTuple):
    """A rule's `allow`, or its entry for one skill in `skill_tools`."""

    skill: str | None
    gives: Capabilities

    @property
    def field(self) -> str:
        return "allow" if self.skill is None else f"skill_tools.{self.skill}"


def allowances(rule: Rule) -> Iterator[Allowance]:
    if rule.allow is not None:
        yield Allowance(None, rule.allow)
    for skill, entry in rule.skill_tools.items():
        yield Allowance(skill, Capabilities(entry.features, entry.tools, (), entry.scope))


def admits(rule: Rule) -> bool:
    return rule.allow is not None or bool(rule.skill_tools)


def requesters(match: Match) -> Side:
    return Side(match.requester, match.requester_labels)


def providers(match: Match) -> Side:
    return Side(match.provider, match.provider_labels)


def shortest_name(pattern: str) -> str | None:
    """The shortest name of the pattern that can be enrolled, if there is one."""
    bare = pattern.replace("*", "")
    names = (bare, f"x{bare}") if pattern.startswith("*") else (bare,)
    return next((name for name in names if is_agent_name(name)), None)


def shared(first: Side, second: Side, budget: Budget) -> list[Party]:
    """Generic agents that fit both sides."""
    budget.spend(len(first.names) * len(second.names))
    met = (meet(ours, theirs) for ours, theirs in product(first.names, second.names))
    names = dict.fromkeys(name for name in met if name and shortest_name(name))
    labels = {**first.labels, **second.labels}
    for key in first.labels.keys() & second.labels.keys():
        if (value := meet(first.labels[key], second.labels[key])) is None:
            return []
        labels[key] = value
    return [Party(name, labels) for name in names]


class Site:
    """One rule, among the others."""

    def __init__(self, policy: Policy, rule: Rule, budget: Budget, now: int) -> None:
        self.policy = policy
        self.rule = rule
        self.budget = budget
        self.now = now
        self.find_path = Algebra(budget).find_path

    @property
    def can_match(self) -> bool:
        match = self.rule.match
        return all(any(map(shortest_name, names)) for names in (match.requester, match.provider))

    @cached_property
    def pairs(self) -> list[Pair]:
        """Together they stand for all the pairs that the rule matches."""
        return list(self.pairs_with(self.rule))

    @cached_property
    def cells(self) -> list[Rules]:
        """For each of `pairs`, the rules that are sure to apply."""
        return [self.rules_for(pair) for pair in self.pairs]

    @cached_property
    def neighbours(self) -> list[Rule]:
        """The rules that match some pair that this one does, itself included."""
        ours, rules = set(self.rule.match.requester), self.policy.rules
        if "*" not in "".join(ours):
            # The short way past a policy's many rules for other requesters by name.
            self.budget.spend(len(rules))
            rules = tuple(
                other
                for other in rules
                if not ours.isdisjoint(names := other.match.requester) or "*" in "".join(names)
            )
        return [other for other in rules if any(self.pairs_with(other))]

    @cached_property
    def fetchers(self) -> list[Rule]:
        """The rules for exchanges with its providers, in which it may match a caller."""
        ours = providers(self.rule.match)
        serving = (other for other in self.policy.rules if other.skill_tools)
        return [other for other in serving if shared(ours, providers(other.match), self.budget)]

    def pairs_with(self, other: Rule) -> Iterator[Pair]:
        ours, theirs = self.rule.match, other.match
        asking = shared(requesters(ours), requesters(theirs), self.budget)
        serving = shared(providers(ours), providers(theirs), self.budget) if asking else []
        for parties in product(asking, serving):
            self.budget.spend(8)
            yield Pair(*parties)

    def rules_for(self, pair: Pair, skill: str | None = None) -> Rules:
        self.budget.spend(8 + len(self.policy.rules))
        return Rules(self.policy, *pair, errand=None if skill is None else Errand(skill))

    def witness(self, pair: Pair, serving: str | None = None, **items: str) -> dict[str, object]:
        """Agents that could be enrolled, and that no further rule matches if that can be helped."""
        expected = self.rules_for(pair).matching
        tries = [
            Pair(*(_instance(party, filler) for party in pair)) for filler in ("", "x", "q7", "0z9")
        ]
        example = next((p for p in tries if self.rules_for(p).matching == expected), tries[0])
        found: dict[str, object] = {}
        for role, party in example._asdict().items():
            found[role] = party.name
            found |= {f"{role}_labels": party.labels} if party.labels else {}
        return found | ({} if serving is None else {"serving": serving}) | items


def _instance(party: Party, filler: str) -> Party:
    name = party.name.replace("*", filler)
    if not is_agent_name(name):
        name = shortest_name(party.name) or name
    labels = {key: value.replace("*", filler) or "x" for key, value in party.labels.items()}
    return Party(name, labels)
