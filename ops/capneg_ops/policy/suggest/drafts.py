"""What each pair was granted and has used, and the draft of its rule."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple
from urllib.parse import unquote

from msgspec.structs import replace

from capneg._client import LONGEST_ITEM, MOST_ITEMS
from capneg._paths import file_path
from capneg.engine import KINDS, ExchangeContext, Kind, Party, Rules, names_of
from capneg_ops.policy.check.context import allowances
from capneg_ops.policy.suggest.paths import PathCover, clipped, may_meet, without_repeats
from capneg_ops.policy.suggest.statements import Observations, shape_in
from capneg_schemas.decision import Agreement, holds, statements_for
from capneg_schemas.documents import (
    ACCESSES,
    Capabilities,
    Match,
    PinnedTools,
    Policy,
    Rule,
    Scope,
    SkillTools,
    plain_feature,
)
from capneg_schemas.encoding import plain
from capneg_schemas.errors import Denied

_MOST_SHOWN: Final = 100
_MOST_NAMES: Final = 1000

NAMED: Final = ("tool", "skill", "feature")
ALL_KINDS: Final = (*NAMED, *ACCESSES)


def _plain(kind: str, name: str, pinned: Container[str] = ()) -> str:
    """The name without its qualifier."""
    if kind == "tool" and name not in pinned:
        return name.partition(":")[0]
    return plain_feature(name) if kind == "feature" else name


class ItemSet:
    """Names, and a bounded cover of paths."""

    def __init__(self) -> None:
        self.names: dict[str, set[str]] = {kind: set() for kind in KINDS}
        self.paths: dict[str, PathCover] = {access: PathCover() for access in ACCESSES}

    def tally(self, kind: str, name: str) -> None:
        """For the report only. Past a bound qualifiers are dropped, as agents can invent any."""
        is_full = len(self.names[kind]) >= _MOST_NAMES
        self.names[kind].add(_plain(kind, name) if is_full else name)

    def spelled(self) -> list[str]:
        every: Mapping[str, Iterable[str]] = {**self.names, **self.paths}
        return [f"{kind}:{item}" for kind, items in every.items() for item in sorted(items)]


class Draft:
    """For one pair's own negotiations, or for its exchanges for one skill."""

    def __init__(
        self, policy: Policy, requester: Party, provider: Party, skill: str | None
    ) -> None:
        self.skill = skill
        exchange_context = None if skill is None else ExchangeContext(skill)
        self.in_force = Rules(policy, requester, provider, exchange_context=exchange_context)
        self.granted, self.used, self.wanted = ItemSet(), ItemSet(), ItemSet()
        self.counts: Counter[str] = Counter()
        self.pins: dict[str, str] = {}
        """Those of the wanted tools, which tell a tool `a:b` from a qualified form of `a`."""
        self.is_needed = False
        self.is_left_whole = False
        self._kept: dict[str, set[str]] = {}
        self._notes: dict[str, tuple[int, str]] = {}

    def count_granted(self, agreed: Agreement, patterns: Mapping[str, Iterable[str]]) -> None:
        for kind in KINDS:
            for name in names_of(kind, agreed):
                self.granted.tally(kind, name)
        for access, each in patterns.items():
            for pattern in each:
                self.granted.paths[access].add_pattern(pattern)

    def explain(self, reason: str, kind: str, item: str) -> None:
        """Record why an item is kept, to be shown if no call turns out to have used it."""
        if len(items := self._kept.setdefault(reason, set())) < _MOST_SHOWN:
            items.add(f"{kind}:{item}")

    def note(self, code: str, count: int, example: str) -> None:
        so_far, first = self._notes.get(code, (0, example))
        self._notes[code] = so_far + count, first

    def allow(self) -> Capabilities:
        """What `wanted` holds, cut down to what the policy in force allows."""
        rules, pinned = self.in_force, PinnedTools(self.pins)
        if self.is_left_whole:
            every = (each for rule in rules.matching for each in allowances(rule))
            given = [each.gives for each in every if each.skill == self.skill]
            names = {k: {name for gives in given for name in names_of(k, gives)} for k in KINDS}
            paths = {access: rules.allowed_paths(access) for access in ACCESSES}
        else:
            names = {
                k: {n for n in self.wanted.names[k] if rules.allows(k, n, pinned)} for k in KINDS
            }
            paths = {}
            for access in ACCESSES:
                allowed = rules.allowed_paths(access)
                parts = (clipped(pattern, allowed) for pattern in self.wanted.paths[access])
                paths[access] = without_repeats({each for part in parts for each in part})

        def listed(kind: Kind) -> tuple[str, ...]:
            plains = {name: _plain(kind, name, self.pins) for name in names[kind]}
            return tuple(sorted(n for n, p in plains.items() if p == n or p not in plains))

        named = Capabilities(listed("feature"), listed("tool"), listed("skill"))
        scope = Scope(paths["read"], paths["write"])
        return named if scope == named.scope else replace(named, scope=scope)

    def comparison(self) -> dict[str, Any]:
        used, allow = self.used.spelled(), self.allow() if self.is_needed else None
        unused = [
            f"{kind}:{name}"
            for kind, names in self.granted.names.items()
            for name in sorted(names - self._used_names(kind))
        ]
        for access, granted in self.granted.paths.items():
            touched = tuple(self.used.paths[access])
            unused += [f"{access}:{p}" for p in granted if not may_meet((p,), touched)]
        kept = {reason: sorted(items - set(used)) for reason, items in sorted(self._kept.items())}
        for access in ACCESSES if allow else ():
            cover, allowed = self.wanted.paths[access], self.in_force.allowed_paths(access)
            wider = {e for p in cover for e in clipped(p, allowed) if e != p} - set(cover)
            kept.setdefault("as_in_force", []).extend(f"{access}:{p}" for p in sorted(wider))
            trees = (p for p in cover if cover.is_folded and p.endswith("/**"))
            kept.setdefault("folded", []).extend(f"{access}:{p}" for p in trees)
        return {
            "requester": self.in_force.requester,
            "provider": self.in_force.provider,
            "skill": self.skill,
            "grants": self.counts["grants"],
            "calls": {result: self.counts[result] for result in ("allowed", "denied", "observed")},
            "granted": self.granted.spelled(),
            "used": used,
            "unused": unused,
            "kept": {reason: items for reason, items in kept.items() if items},
            "notes": [
                {"code": code, "count": count, "example": example}
                for code, (count, example) in sorted(self._notes.items())
            ],
            "suggested": None if allow is None else plain(allow),
        }

    def _used_names(self, kind: str) -> set[str]:
        names = self.used.names[kind]
        return names | {_plain(kind, name, self.pins) for name in names}


class PairDrafts:
    """A pair's drafts, which make one rule."""

    def __init__(
        self, policy: Policy, requester: Party, provider: Party, observations: Observations
    ) -> None:
        self._policy, self._pair = policy, (requester, provider)
        self._observations = observations
        self.by_skill: dict[str | None, Draft] = {}

    def of(self, skill: str | None) -> Draft:
        if skill not in self.by_skill:
            self.by_skill[skill] = Draft(self._policy, *self._pair, skill)
        return self.by_skill[skill]

    def rule(self, name: str) -> Rule | None:
        needed = {skill: d.allow() for skill, d in self.by_skill.items() if d.is_needed}
        if not needed:
            return None
        exchanges = {
            skill: SkillTools(gives.features, gives.tools, gives.scope)
            for skill, gives in needed.items()
            if skill is not None
        }
        # A short retention asks each rule that allows something for a cap of its own.
        in_force = Rules(self._policy, *self._pair)
        tools = (tool for draft in self.by_skill.values() for tool in draft.wanted.names["tool"])
        return Rule(
            name,
            self._match(),
            needed.get(None),
            max_ttl=min(filter(None, (rule.max_ttl for rule in in_force.matching)), default=None),
            skill_tools=exchanges,
            arguments=self._observations.statements(tools, in_force),
        )

    def comparisons(self) -> Iterator[dict[str, Any]]:
        in_force = Rules(self._policy, *self._pair)
        for draft in self.by_skill.values():
            report = self._observations.report(draft.wanted.names["tool"], in_force)
            yield draft.comparison() | {"arguments": report}

    def _match(self) -> Match:
        """With the labels that an allow in force rests on, so that it holds for no others."""
        requester, provider = self._pair
        matching = Rules(self._policy, *self._pair).matching
        matches = [rule.match for rule in matching if any(allowances(rule))]
        return Match(
            (requester.name,),
            (provider.name,),
            {key: requester.labels[key] for match in matches for key in match.requester_labels},
            {key: provider.labels[key] for match in matches for key in match.provider_labels},
        )


def restrictions(policy: Policy) -> tuple[Rule, ...]:
    """Every rule without its allows, in the same order, unless nothing is left of it."""
    stripped = (replace(rule, allow=None, skill_tools={}) for rule in policy.rules)
    return tuple(rule for rule in stripped if rule != Rule(rule.name, rule.match))


class Use(NamedTuple):
    kind: str
    item: str
    is_tree: bool = False
    """The call may have needed all beneath the path too."""


class PossibleUse(NamedTuple):
    """The call may have needed any granted item of that kind whose name starts so."""

    kind: str
    reason: str
    prefix: str = ""


def is_from_gateway(items: Sequence[str]) -> bool:
    return any(item.startswith(("method:", "server:")) for item in items)


def needs_of_call(items: Sequence[str], agreed: Agreement) -> Iterator[Use | PossibleUse]:
    """What an allowed call needed of its grant.

    Its record shows less than that where it was cut short, and where a gateway or the hook checks
    more than it records.
    """
    by_gateway = is_from_gateway(items)
    if len(items) >= MOST_ITEMS and not items[-1].startswith("limit:"):
        yield from (PossibleUse(kind, "clipped") for kind in ("feature", *ACCESSES))
    if by_gateway and agreed.protocol and agreed.protocol.name == "a2a":
        yield PossibleUse("skill", "not_recorded")
        yield PossibleUse("feature", "not_recorded", "output:")
    for text in items:
        kind, _, item = text.partition(":")
        if len(text) >= LONGEST_ITEM and kind in (*ALL_KINDS, "resource"):
            yield PossibleUse("read" if kind == "resource" else kind, "clipped")
        elif kind in ACCESSES and not item.startswith("/"):
            yield PossibleUse(kind, "relative_path")
        elif kind == "tool":
            yield from _of_tool(item, items, agreed, by_gateway=by_gateway)
        elif kind in ALL_KINDS:
            yield Use(kind, item, is_tree=by_gateway and kind in ACCESSES)
        elif kind == "resource":
            yield from _of_resource(item)
        elif text == "paths:not-checked":
            yield from (PossibleUse(access, "not_path_checked") for access in ACCESSES)


def _of_resource(uri: str) -> Iterator[Use]:
    with suppress(Denied):
        if (path := file_path(uri)) is not None:
            yield from (Use("read", spelling) for spelling in (path, unquote(path)))


def _of_tool(
    tool: str, items: Sequence[str], agreed: Agreement, *, by_gateway: bool
) -> Iterator[Use | PossibleUse]:
    if holds(agreed, "tool", tool):
        yield Use("tool", tool)
        if tool in ("glob", "grep") and not by_gateway:
            # The hook's searches take in a tree, whose root can come from the pattern or the cwd.
            yield PossibleUse("read", "not_recorded")
        # The hook holds the words of a command that a statement names to the scope.
        is_named = (
            tool == "bash" and any(statements_for(agreed, "bash:git")) and not shape_in(items)
        )
        if (is_named or tool.startswith(("mcp__", "ReadMcpResourceTool"))) and not by_gateway:
            yield from (PossibleUse(access, "not_recorded") for access in ACCESSES)
        return
    # Only the hook allows a call under a name that the grant does not hold.
    if tool == "Skill":
        yield PossibleUse("skill", "not_recorded")
    elif tool == "bash":
        yield Use("tool", "bash:git")
        yield from (PossibleUse(access, "not_recorded") for access in ACCESSES)
    elif tool == "agent":
        named = (text.partition(":")[2] for text in items if text.startswith("subagent:"))
        yield Use("tool", f"agent:{next(named, 'general-purpose')}")
