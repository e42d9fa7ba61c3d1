"""What the checks share: their findings, and the pairs of agents that a rule matches.

No pattern can name a literal `*`. So one pattern, read as a name, matches another exactly if all
its names do, and the engine's own matching decides inclusion.

A generic pair has patterns for its names and labels. The rules that match it are those that match
every pair that it stands for, so what they deny is denied to all of those pairs.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import product
from typing import Any, Final, Literal, NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from capneg.engine import ExchangeContext, Party, Rules
from capneg_ops.policy.check.index import AgentPattern, RuleIndex, providers, requesters
from capneg_schemas.documents import (
    Capabilities,
    NameSet,
    Policy,
    Rule,
    is_agent_name,
    matches,
)
from capneg_schemas.encoding import encode
from capneg_schemas.scopes import Algebra, Budget

_RECENT_PAIRS: Final = 256

Severity = Literal["error", "warn", "info"]

CODES: Final[Mapping[str, Severity]] = {
    "unmatchable": "error",  # No name that can be enrolled fits the match.
    "cancelled_allow": "error",  # An allowed entry is wholly denied, or can never be on.
    "unsatisfiable": "error",  # No agreement meets the constraints, or no call the argument rules.
    "overridden": "error",  # A bound gives way to a stricter one, or a preference to an earlier.
    "denied_preference": "error",
    "dead_term": "error",  # A constraint names what can never be agreed.
    "idle_constraint": "error",  # It holds whatever is agreed.
    "unreachable_skill": "error",  # No caller can be granted the skill that `skill_tools` maps.
    "admits_nobody": "warn",
    "idle_rule": "warn",  # It states nothing, or only restricts pairs that no rule admits.
    "idle_approval": "warn",
    "idle_baseline": "warn",
    "no_prober": "warn",
    "idle_restriction": "warn",  # An argument rule, budget or `confirm` fits no allowed tool.
    "loose_restriction": "warn",  # Such as `like` for a URL, or the command `bash *`.
    "sum_without_tool": "warn",  # Every call without that argument would be denied.
    "grants_everything": "warn",
    "pooled_allows": "warn",  # One rule's tool comes with another's path.
    "borrowed_paths": "warn",  # The same, where the tool's rule names no path.
    "denied_qualifier": "warn",  # Denying `bash:rm` stops plain `bash`, and no other label.
    "too_complex": "warn",
    "open_names": "info",  # A rule allows every skill or every feature.
    "redundant": "info",
    "retired_allow": "info",
    "profile_not_allowed": "info",
}


class PolicyFinding(NamedTuple):
    """One mistake in a policy.

    `field` is a path within the rule, or within the policy if `rule` is None. `witness` is an
    example that shows the mistake, and `others` names the further rules that are involved.
    """

    code: str
    rule: str | None
    field: str
    message: str
    fix: str
    witness: Mapping[str, object] | None = None
    others: tuple[str, ...] = ()

    @property
    def severity(self) -> Severity:
        return CODES[self.code]

    def to_dict(self) -> dict[str, Any]:
        return {"code": self.code, "severity": self.severity} | self._asdict()


def rules_named(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in dict.fromkeys(names)]
    more = f" and {len(quoted) - 5} more" if len(quoted) > 5 else ""
    return f"rule{'s' if len(quoted) > 1 else ''} {', '.join(quoted[:5])}{more}"


def meet(first: str, second: str) -> str | None:
    """A pattern whose names both match. None proves that they share no name."""
    if matches(first, second):
        return second
    if matches(second, first):
        return first
    if "*" not in first or "*" not in second:
        return None
    ours, theirs = first.split("*"), second.split("*")
    short_head, head = sorted((ours[0], theirs[0]), key=len)
    short_tail, tail = sorted((ours[-1], theirs[-1]), key=len)
    if not (head.startswith(short_head) and tail.endswith(short_tail)):
        return None
    return "*".join((head, *ours[1:-1], *theirs[1:-1], tail))


def meet_tools(first: str, second: str) -> str | None:
    ours, _, our_form = first.partition(":")
    theirs, _, their_form = second.partition(":")
    name = meet(ours, theirs)
    if name is None or not (our_form or their_form):
        return name
    form = meet(our_form or "*", their_form or "*")
    return form and f"{name}:{form}"


def denies_all(names: NameSet, kind: str, pattern: str) -> bool:
    """Whether denying those names denies all of the pattern, with its qualified forms."""
    if names.covers(pattern):
        return True
    has_forms = kind != "skill" and ":" not in pattern
    return has_forms and names.touches(pattern) and names.covers(f"{pattern}:*")


def instances(pattern: str, fillers: Iterable[str] = ("x", "q7", "0z9")) -> Iterator[str]:
    return (pattern.replace("*", filler) for filler in fillers)


class AgentPair(NamedTuple):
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


def shortest_name(pattern: str) -> str | None:
    """The shortest name of the pattern that can be enrolled, if there is one."""
    bare = pattern.replace("*", "")
    names = (bare, f"x{bare}") if pattern.startswith("*") else (bare,)
    return next((name for name in names if is_agent_name(name)), None)


def shared(first: AgentPattern, second: AgentPattern, budget: Budget) -> list[Party]:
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


def _has_skill_tools(rule: Rule) -> bool:
    return bool(rule.skill_tools)


class PolicyContext:
    """What is worked out once for all of a policy's rules."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.index = RuleIndex(policy.rules)
        self._recent: LRUCache[bytes, Rules] = LRUCache(_RECENT_PAIRS)

    @cached_property
    def exchanged_tools(self) -> list[str]:
        """Those that any skill is exchanged for."""
        entries = (entry for rule in self._policy.rules for entry in rule.skill_tools.values())
        return list(dict.fromkeys(tool for entry in entries for tool in entry.tools))

    def rules_for(self, pair: AgentPair, skill: str | None, budget: Budget) -> Rules:
        budget.spend(8)
        if (key := encode([pair, skill])) not in self._recent:
            requester, provider = (AgentPattern((party.name,), party.labels) for party in pair)
            near = self.index.requesters.fitting(requester, wholly=True)
            near &= self.index.providers.fitting(provider, wholly=True)
            budget.spend(near.bit_count())
            self._recent[key] = Rules(
                replace(self._policy, rules=tuple(self.index.rules(near))),
                *pair,
                exchange_context=None if skill is None else ExchangeContext(skill),
            )
        return self._recent[key]


class RuleContext:
    """The rule being checked, with the pairs that it matches and the rules that it overlaps."""

    def __init__(self, policy: PolicyContext, rule: Rule, budget: Budget, now: int) -> None:
        self.policy = policy
        self.index = policy.index
        self.rule = rule
        self.budget = budget
        self.now = now
        self.find_path = Algebra(budget).find_path

    @property
    def can_match(self) -> bool:
        match = self.rule.match
        return all(any(map(shortest_name, names)) for names in (match.requester, match.provider))

    @cached_property
    def pairs(self) -> list[AgentPair]:
        """Generic pairs that together stand for every pair that the rule matches."""
        return list(self.pairs_with(self.rule))

    @cached_property
    def pair_rules(self) -> list[Rules]:
        """For each of `pairs`, the rules that are sure to apply."""
        return [self.rules_for(pair) for pair in self.pairs]

    def near(self, test: Callable[[Rule], object]) -> Iterator[Rule]:
        """All that `overlapping` gives, and perhaps more."""
        index, match = self.index, self.rule.match
        asking = index.requesters.fitting(requesters(match))
        return index.rules(asking & index.providers.fitting(providers(match)) & index.where(test))

    def overlapping(self, test: Callable[[Rule], object]) -> Iterator[Rule]:
        """The rules that pass the test and match some pair that this one does, itself included."""
        return (rule for rule in self.near(test) if any(self.pairs_with(rule)))

    def serving(self, agents: AgentPattern, test: Callable[[Rule], object]) -> Iterator[Rule]:
        """The rules that pass the test and match one of those agents as a provider."""
        near = self.index.rules(self.index.providers.fitting(agents) & self.index.where(test))
        return (rule for rule in near if shared(agents, providers(rule.match), self.budget))

    @cached_property
    def exchange_rules(self) -> list[Rule]:
        """The rules for exchanges with its providers, in which it may match a caller."""
        return list(self.serving(providers(self.rule.match), _has_skill_tools))

    def pairs_with(self, other: Rule) -> Iterator[AgentPair]:
        ours, theirs = self.rule.match, other.match
        asking = shared(requesters(ours), requesters(theirs), self.budget)
        serving = shared(providers(ours), providers(theirs), self.budget) if asking else []
        for parties in product(asking, serving):
            self.budget.spend(8)
            yield AgentPair(*parties)

    def rules_for(self, pair: AgentPair, skill: str | None = None) -> Rules:
        return self.policy.rules_for(pair, skill, self.budget)

    def witness(
        self, pair: AgentPair, serving: str | None = None, **items: str
    ) -> dict[str, object]:
        """A concrete example of the pair, which if possible no further rule matches."""
        expected = self.rules_for(pair).matching
        tries = [
            AgentPair(*(_instance(party, filler) for party in pair))
            for filler in ("", "x", "q7", "0z9")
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
