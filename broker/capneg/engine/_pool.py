"""What some rules say together. It is worked out once for all the pairs that they match."""

import unicodedata
from collections.abc import Iterable
from functools import cached_property
from typing import Final, Literal
from weakref import WeakValueDictionary

from msgspec import Struct

from capneg_schemas.canonical import encode
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import (
    ACCESSES,
    Access,
    Capabilities,
    Descriptor,
    Requirements,
)
from capneg_schemas.names import NameSet
from capneg_schemas.policy import Denials, Rule
from capneg_schemas.versions import rank

Kind = Literal["tool", "skill", "feature"]

KINDS: Final[tuple[Kind, ...]] = ("tool", "skill", "feature")
COMPARISONS_PER_STEP: Final = 4


class Floor(Struct, frozen=True):
    version: str
    rule: str


class Names(Struct, frozen=True):
    allowed: NameSet
    denied: list[tuple[str, NameSet]]
    steps: int
    """What it costs to look one name up."""


def names_of(
    kind: Kind, part: Capabilities | Requirements | Denials | Descriptor | Agreement
) -> tuple[str, ...]:
    return part.tools if kind == "tool" else part.skills if kind == "skill" else part.features


def name_set(kind: str, patterns: Iterable[str]) -> NameSet:
    return NameSet(patterns, qualified=kind == "tool")


def composed(name: str) -> str:
    """A deny holds however an editor or an agent encoded the name's accents."""
    return unicodedata.normalize("NFC", name)


class Pool:
    """What the rules that match a pair say together, worked out on first use.

    With a `skill`, its entries in `skill_tools` replace the allows. Threads share it, so callers
    must not change what it returns.
    """

    def __init__(self, rules: tuple[Rule, ...], skill: str | None) -> None:
        self.rules = rules
        self._skill = skill

    @cached_property
    def json_size(self) -> int:
        return len(encode(self.rules))

    @cached_property
    def allows(self) -> dict[str, Capabilities]:
        """By the name of the rule."""
        if self._skill is None:
            return {rule.name: rule.allow for rule in self.rules if rule.allow is not None}
        return {
            rule.name: Capabilities(features=entry.features, tools=entry.tools, scope=entry.scope)
            for rule in self.rules
            if (entry := rule.skill_tools.get(self._skill)) is not None
        }

    @cached_property
    def names(self) -> dict[Kind, Names]:
        return {kind: self._names(kind) for kind in KINDS}

    @cached_property
    def allowed_paths(self) -> dict[Access, tuple[str, ...]]:
        scopes = [allow.scope for allow in self.allows.values()]
        return {
            access: tuple(sorted({path for scope in scopes for path in scope.of(access)}))
            for access in ACCESSES
        }

    @cached_property
    def denied_paths(self) -> dict[Access, dict[str, tuple[str, ...]]]:
        """By the name of the rule."""
        return {
            access: {r.name: paths for r in self.rules if (paths := r.deny.scope.of(access))}
            for access in ACCESSES
        }

    @cached_property
    def denied_options(self) -> dict[str, list[tuple[str, NameSet]]]:
        denied: dict[str, list[tuple[str, NameSet]]] = {}
        for rule in self.rules:
            for key, values in rule.deny.options.items():
                denied.setdefault(key, []).append((rule.name, NameSet(map(composed, values))))
        return denied

    @cached_property
    def preferring(self) -> dict[str, Rule]:
        """For each option that policy prefers, the first rule that does."""
        return {key: rule for rule in reversed(self.rules) for key in rule.prefer}

    @cached_property
    def floors(self) -> dict[str, Floor]:
        floors: dict[str, Floor] = {}
        for rule in self.rules:
            for name, version in rule.min_versions.items():
                if name not in floors or rank(version) > rank(floors[name].version):
                    floors[name] = Floor(version, rule.name)
        return floors

    @cached_property
    def ceilings(self) -> dict[str, tuple[int | float, str]]:
        """For each limit, the lowest value and the rule that states it."""
        ceilings: dict[str, tuple[int | float, str]] = {}
        for rule in self.rules:
            for key, value in rule.limits.items():
                if key not in ceilings or value < ceilings[key][0]:
                    ceilings[key] = value, rule.name
        return ceilings

    @cached_property
    def ttl_caps(self) -> list[int]:
        return [rule.max_ttl for rule in self.rules if rule.max_ttl]

    @cached_property
    def constraining(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.constraints]

    @cached_property
    def deprecating(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.deprecated]

    @cached_property
    def approving(self) -> list[tuple[str, NameSet]]:
        rules = (rule for rule in self.rules if rule.approve_changes)
        return [(r.name, name_set("tool", map(composed, r.approve_changes))) for r in rules]

    def _names(self, kind: Kind) -> Names:
        listed = (name for allow in self.allows.values() for name in names_of(kind, allow))
        allowed = name_set(kind, listed)
        denied = [
            (rule.name, name_set(kind, map(composed, names)))
            for rule in self.rules
            if (names := names_of(kind, rule.deny))
        ]
        cost = allowed.cost + sum(names.cost for _, names in denied)
        return Names(allowed, denied, 1 + cost // COMPARISONS_PER_STEP)


_IN_USE: Final[WeakValueDictionary[tuple[object, ...], Pool]] = WeakValueDictionary()


def _shared_pool(rules: tuple[Rule, ...], skill: str | None) -> Pool:
    """Pairs that match the same rules share one object, so memory does not grow with the pairs."""
    # Rules are not hashable. An entry holds its rules, so no other rule can take their ids.
    return _IN_USE.setdefault((skill, *map(id, rules)), Pool(rules, skill))
