"""The policy as it applies to one pair of agents: allows pool, denies win, the strictest counts."""

import unicodedata
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Final, Literal, NamedTuple

from capneg.engine._report import Reason
from capneg_schemas.budget import Budget
from capneg_schemas.documents import Access, Capabilities, Descriptor, Requirements
from capneg_schemas.names import NameSet, matches
from capneg_schemas.policy import Denials, Policy, Rule
from capneg_schemas.versions import rank

Kind = Literal["tool", "skill", "feature"]

_KINDS: Final[tuple[Kind, ...]] = ("tool", "skill", "feature")
COMPARISONS_PER_STEP: Final = 4


class Party(NamedTuple):
    """An agent as policy sees it."""

    name: str
    labels: Mapping[str, str]

    def fits(self, names: Iterable[str], labels: Mapping[str, str]) -> bool:
        return any(matches(name, self.name) for name in names) and all(
            key in self.labels and matches(value, self.labels[key]) for key, value in labels.items()
        )


class Floor(NamedTuple):
    version: str
    rule: str


def names_of(
    kind: Kind, part: Capabilities | Requirements | Denials | Descriptor
) -> tuple[str, ...]:
    return {"tool": part.tools, "skill": part.skills, "feature": part.features}[kind]


class Rules:
    """With no policy, nothing is restricted."""

    def __init__(self, policy: Policy | None, requester: Party, provider: Party) -> None:
        self.requester = requester.name
        self.provider = provider.name
        self.matching: list[Rule] = [
            rule
            for rule in (policy.rules if policy else ())
            if requester.fits(rule.match.requester, rule.match.requester_labels)
            and provider.fits(rule.match.provider, rule.match.provider_labels)
        ]
        self._unrestricted = policy is None
        self._allows = [rule.allow for rule in self.matching if rule.allow is not None]
        self.admit_pair = self._unrestricted or bool(self._allows)

    def objection(self, kind: Kind, name: str, budget: Budget) -> Reason | None:
        """Why policy withholds a tool, skill or feature, if it does."""
        if self._unrestricted:
            return None
        allowed, denied = self._names[kind]
        cost = allowed.cost + sum(names.cost for _, names in denied)
        budget.spend(1 + cost // COMPARISONS_PER_STEP)
        composed = _composed(name)
        for rule, names in denied:
            if names.touches(composed):
                extent = "it" if names.covers(composed) else "a qualified form that it would cover"
                return denial(rule, extent)
        return None if allowed.covers(name) else self.no_allow(f"{kind}s", "it")

    def no_allow(self, key: str, what: str) -> Reason:
        return Reason(
            "not_allowed",
            f"no rule allows {what}",
            f"add it to allow.{key} in a rule that matches {self.requester} and {self.provider}",
        )

    def rule_denying(self, key: str, value: str, budget: Budget) -> str | None:
        denials = self.denied_options.get(key, ())
        budget.spend(1 + sum(values.cost for _, values in denials) // COMPARISONS_PER_STEP)
        return next((rule for rule, values in denials if values.covers(_composed(value))), None)

    def allowed_paths(self, access: Access) -> tuple[str, ...]:
        if self._unrestricted:
            return ("/**",)
        return tuple(sorted({path for allow in self._allows for path in allow.scope.of(access)}))

    @cached_property
    def denied_options(self) -> dict[str, list[tuple[str, NameSet]]]:
        denied: dict[str, list[tuple[str, NameSet]]] = {}
        for rule in self.matching:
            for key, values in rule.deny.options.items():
                denied.setdefault(key, []).append((rule.name, NameSet(map(_composed, values))))
        return denied

    @cached_property
    def preferences(self) -> dict[str, tuple[str, ...]]:
        return {
            key: values for rule in reversed(self.matching) for key, values in rule.prefer.items()
        }

    @cached_property
    def floors(self) -> dict[str, Floor]:
        floors: dict[str, Floor] = {}
        for rule in self.matching:
            for name, version in rule.min_versions.items():
                if name not in floors or rank(version) > rank(floors[name].version):
                    floors[name] = Floor(version, rule.name)
        return floors

    @cached_property
    def ceilings(self) -> dict[str, tuple[int | float, str]]:
        """For each limit, the lowest value and the rule that states it."""
        ceilings: dict[str, tuple[int | float, str]] = {}
        for rule in self.matching:
            for key, value in rule.limits.items():
                if key not in ceilings or value < ceilings[key][0]:
                    ceilings[key] = value, rule.name
        return ceilings

    @cached_property
    def _names(self) -> dict[Kind, tuple[NameSet, list[tuple[str, NameSet]]]]:
        sets = {}
        for kind in _KINDS:
            qualified = kind == "tool"
            allowed = (name for allow in self._allows for name in names_of(kind, allow))
            denied = [
                (rule.name, NameSet(map(_composed, names), qualified=qualified))
                for rule in self.matching
                if (names := names_of(kind, rule.deny))
            ]
            sets[kind] = NameSet(allowed, qualified=qualified), denied
        return sets


def _composed(name: str) -> str:
    """A deny holds however an editor or an agent encoded the name's accents."""
    return unicodedata.normalize("NFC", name)


def denial(rule: str, what: str) -> Reason:
    return Reason(
        "policy_denied", f"rule {rule!r} denies {what}", f"narrow the deny of rule {rule!r}", rule
    )
