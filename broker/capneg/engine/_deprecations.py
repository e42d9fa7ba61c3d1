"""Deprecations: a warning before the sunset, and a denial from then on.

The time enters a decision only here and as expiries, so a decision stays the same until
`next_sunset`.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from capneg.engine._findings import Reason
from capneg.engine._rules import COMPARISONS_PER_STEP, KINDS, Rules, name_set
from capneg_schemas.decision import Change, Who
from capneg_schemas.documents import (
    Deprecation,
    Descriptor,
    PinnedTools,
    composed,
    format_moment,
    rank,
)
from capneg_schemas.memo import per_document
from capneg_schemas.scopes import Budget


class DeprecationNotice(NamedTuple):
    """A deprecation and who states it. `rule` is None for the provider's own."""

    entry: Deprecation
    rule: str | None

    @property
    def who(self) -> Who:
        return "policy" if self.rule else "provider"

    @property
    def withdrawal(self) -> Change:
        return Change(self.who, "remove", ("deprecated",), self.entry, self.rule)

    def concerns(self, name: str, version: str | None, pinned: PinnedTools) -> bool:
        """Whether it applies to the item. It matches as a deny does, except for its successor."""
        kind, pattern = self.entry.subject
        if version:
            stated, successor = self.entry.version or version, self.entry.successor
            is_patch = name == "a2a" and version != successor and _same_minor(stated, version)
            return name == pattern and (rank(stated) == rank(version) or is_patch)
        names, normal = name_set(kind, [composed(pattern)]), composed(name)
        is_spared = name == self.entry.successor and names.covers(normal, pinned)
        return names.touches(normal, pinned) and not is_spared


def _same_minor(first: str, second: str) -> bool:
    """From 0.3 on, A2A's peers do not tell patch releases apart."""
    one, other = ((*rank(version).release, 0, 0)[:2] for version in (first, second))
    return one == other >= (0, 3)


def next_sunset(offer: Descriptor, rules: Rules, now: int) -> int | None:
    if not (offer.expires_at or offer.deprecated or rules.pool.deprecating or rules.verified):
        return None
    soonest = None
    probed = [rules.verified.expires_at] if rules.verified else []
    for times in _sunsets(offer), rules.pool.sunsets, probed:
        if times and times[-1] > now:
            time = times[bisect_right(times, now)]
            soonest = min(time, soonest or time)
    return soonest


@per_document
def _sunsets(offer: Descriptor) -> list[int]:
    return sorted(filter(None, (offer.expires_at, *(each.sunset for each in offer.deprecated))))


def _notices(offer: Descriptor, rules: Rules) -> Iterator[DeprecationNotice]:
    """Policy's first, so that its refusal never shows what the provider has."""
    for rule in rules.pool.deprecating:
        yield from (DeprecationNotice(entry, rule.name) for entry in rule.deprecated)
    yield from (DeprecationNotice(entry, None) for entry in offer.deprecated)


class Deprecations:
    """The deprecations that the provider and the matching rules state, as they stand at `now`."""

    def __init__(self, offer: Descriptor, rules: Rules, now: int) -> None:
        self.now = now
        self._provider = offer.agent
        self._rules = rules
        self._offer = offer
        self.is_empty = not (offer.deprecated or rules.pool.deprecating)

    @cached_property
    def _pinned(self) -> PinnedTools:
        return PinnedTools(self._offer.tool_digests)

    @cached_property
    def _by_name(self) -> dict[tuple[str, str], list[DeprecationNotice]]:
        """By kind and by the name before any colon; all patterns share the name "*"."""
        by_name: dict[tuple[str, str], list[DeprecationNotice]] = {}
        for notice in dict.fromkeys(_notices(self._offer, self._rules)):
            kind, name = notice.entry.subject
            by_name.setdefault((kind, "*" if "*" in name else _stem(name)), []).append(notice)
        return by_name

    @cached_property
    def _cost(self) -> int:
        """Every look-up costs the same, or the steps would reveal which names are deprecated."""
        return 2 * max(map(_cost, self._by_name.values()))

    def notices(
        self, kind: str, name: str, budget: Budget, version: str | None = None
    ) -> list[DeprecationNotice]:
        if self.is_empty:
            return []
        budget.spend(self._cost)
        near = [*self._by_name.get((kind, _stem(name)), ()), *self._by_name.get((kind, "*"), ())]
        found = [notice for notice in near if notice.concerns(name, version, self._pinned)]
        return sorted(found, key=lambda notice: notice.rule is None)

    def passed(
        self, kind: str, name: str, budget: Budget, version: str | None = None
    ) -> list[DeprecationNotice]:
        return list(filter(self._has_passed, self.notices(kind, name, budget, version)))

    def policy_retires(self, protocol: str) -> bool:
        """Whether a rule has retired any version of the protocol."""
        notices = self._by_name.get(("protocol", _stem(protocol)), ())
        return any(notice.rule and self._has_passed(notice) for notice in notices)

    def policy_withholds(self, protocol: str, version: str, budget: Budget) -> bool:
        floor = self._rules.pool.floors.get(protocol)
        is_too_old = rank(version) < rank(floor.version if floor else version)
        return is_too_old or any(n.rule for n in self.passed("protocol", protocol, budget, version))

    def refusal(self, notice: DeprecationNotice, what: str, budget: Budget) -> Reason:
        day = format_moment(notice.entry.sunset or 0)
        reason = self._reason("sunset", notice, f"retired {what} on {day}", budget)
        successor = notice.entry.successor
        return reason._replace(
            public=notice.rule is None, instead=successor and f"move to {successor!r}"
        )

    def warning(self, notice: DeprecationNotice, what: str, budget: Budget) -> Reason:
        sunset = notice.entry.sunset
        until = f", and will not agree to it from {format_moment(sunset)} on" if sunset else ""
        return self._reason("deprecated", notice, f"has deprecated {what}{until}", budget)

    def _has_passed(self, notice: DeprecationNotice) -> bool:
        return notice.entry.sunset is not None and notice.entry.sunset <= self.now

    def _reason(self, code: str, notice: DeprecationNotice, deed: str, budget: Budget) -> Reason:
        author = f"rule {notice.rule!r}" if notice.rule else self._provider
        successor = notice.entry.successor
        onward = f"; its successor is {successor!r}" if successor else ""
        shown = bool(successor) and not self._is_withheld(notice.entry, budget)
        return Reason(
            code,
            f"{author} {deed}{onward}",
            f"move to {successor!r}" if shown else "stop relying on it",
            (notice.who,),
            notice.rule,
            public=True,
            public_message=f"{'policy' if notice.rule else author} {deed}{onward if shown else ''}",
        )

    def _is_withheld(self, entry: Deprecation, budget: Budget) -> bool:
        (kind, name), successor = entry.subject, entry.successor or ""
        if kind == "protocol":
            try:
                return self.policy_withholds(name, successor, budget)
            except ValueError:
                return False  # It is no version, but another protocol.
        objections = (
            self._rules.objection(each, successor, budget, self._pinned)
            for each in KINDS
            if each == kind
        )
        return any(objections) or any(n.rule for n in self.passed(kind, successor, budget))


def _stem(name: str) -> str:
    return composed(name).partition(":")[0].rstrip()


def _cost(notices: list[DeprecationNotice]) -> int:
    wildcards = sum(notice.entry.subject[1].count("*") for notice in notices)
    return len(notices) + wildcards // COMPARISONS_PER_STEP
