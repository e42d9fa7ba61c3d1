"""What each pair was granted and has used, and the rule that is being drawn up for it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Final

from msgspec.structs import replace

from capneg.engine import Errand, Party, Rules
from capneg.engine._pool import KINDS, names_of
from capneg_ops.lint.pairs import allowances
from capneg_ops.suggest.cover import Cover, clipped, may_meet, without_repeats
from capneg_schemas.canonical import plain
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import ACCESSES, Capabilities, Scope
from capneg_schemas.policy import Match, Policy, Rule, SkillTools

_MOST_SHOWN: Final = 100
_MOST_TOOLS: Final = 1000


class Items:
    """Names, and a bounded cover of paths."""

    def __init__(self) -> None:
        self.names: dict[str, set[str]] = {kind: set() for kind in KINDS}
        self.paths: dict[str, Cover] = {access: Cover() for access in ACCESSES}

    def tally(self, kind: str, name: str) -> None:
        """For showing only. Agents can coin qualifiers without end, so past a bound those go."""
        is_full = kind == "tool" and len(self.names[kind]) >= _MOST_TOOLS
        self.names[kind].add(name.partition(":")[0] if is_full else name)

    def spelled(self) -> list[str]:
        every: Mapping[str, Iterable[str]] = {**self.names, **self.paths}
        return [f"{kind}:{item}" for kind, items in every.items() for item in sorted(items)]


class Draft:
    """For one pair's own negotiations, or for its exchanges for one skill."""

    def __init__(
        self, policy: Policy, requester: Party, provider: Party, skill: str | None
    ) -> None:
        self.skill = skill
        errand = None if skill is None else Errand(skill)
        self.in_force = Rules(policy, requester, provider, errand=errand)
        self.granted, self.used, self.wanted = Items(), Items(), Items()
        self.counts: Counter[str] = Counter()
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
        """Why an item stays, should no call turn out to have used it."""
        if len(items := self._kept.setdefault(reason, set())) < _MOST_SHOWN:
            items.add(f"{kind}:{item}")

    def note(self, code: str, count: int, example: str) -> None:
        so_far, first = self._notes.get(code, (0, example))
        self._notes[code] = so_far + count, first

    def allow(self) -> Capabilities:
        """Within what the policy in force allows, whatever was put into `wanted`."""
        rules = self.in_force
        if self.is_left_whole:
            every = (each for rule in rules.matching for each in allowances(rule))
            given = [each.gives for each in every if each.skill == self.skill]
            names = {k: {name for gives in given for name in names_of(k, gives)} for k in KINDS}
            paths = {access: rules.allowed_paths(access) for access in ACCESSES}
        else:
            names = {k: {n for n in self.wanted.names[k] if rules.allows(k, n)} for k in KINDS}
            paths = {}
            for access in ACCESSES:
                allowed = rules.allowed_paths(access)
                parts = (clipped(pattern, allowed) for pattern in self.wanted.paths[access])
                paths[access] = without_repeats({each for part in parts for each in part})
        tools = names["tool"]
        tools = {tool for tool in tools if ":" not in tool or tool.partition(":")[0] not in tools}
        ordered = (tuple(sorted(each)) for each in (names["feature"], tools, names["skill"]))
        features, listed, skills = ordered
        named = Capabilities(features, listed, skills)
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
        return names | {name.partition(":")[0] for name in names if kind == "tool"}


class Drafts:
    """A pair's drafts, which make one rule."""

    def __init__(self, policy: Policy, requester: Party, provider: Party) -> None:
        self._policy, self._pair = policy, (requester, provider)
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
        caps = (rule.max_ttl for rule in Rules(self._policy, *self._pair).matching)
        cap = min(filter(None, caps), default=None)
        return Rule(name, self._match(), needed.get(None), max_ttl=cap, skill_tools=exchanges)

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
