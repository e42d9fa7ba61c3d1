"""Deprecations: a warning before the sunset, and a denial from then on.

The time enters a decision only here, so a decision stays the same until `next_sunset`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from capneg.engine._pool import COMPARISONS_PER_STEP, KINDS, composed, name_set
from capneg.engine._report import Reason
from capneg.engine._rules import Rules
from capneg_schemas import moments
from capneg_schemas.budget import Budget
from capneg_schemas.decision import Change, Who
from capneg_schemas.documents import Deprecation, Descriptor
from capneg_schemas.versions import rank


class Notice(NamedTuple):
    """A deprecation and who states it. `rule` is None for the provider's own."""

    entry: Deprecation
    rule: str | None

    @property
    def who(self) -> Who:
        return "policy" if self.rule else "provider"

    @property
    def withdrawal(self) -> Change:
        return Change(self.who, "remove", ("deprecated",), self.entry, self.rule)

    def concerns(self, name: str, version: str | None) -> bool:
        """It reaches as far as a deny does, but spares a successor that it would cover."""
        kind, pattern = self.entry.subject
        if version:
            stated, successor = self.entry.version or version, self.entry.successor
            is_patch = name == "a2a" and version != successor and _same_minor(stated, version)
            return name == pattern and (rank(stated) == rank(version) or is_patch)
        names, normal = name_set(kind, [composed(pattern)]), composed(name)
        return names.touches(normal) and not (name == self.entry.successor and names.covers(normal))


def _same_minor(first: str, second: str) -> bool:
    """From 0.3 on, A2A's peers do not tell patch releases apart."""
    one, other = ((*rank(version).release, 0, 0)[:2] for version in (first, second))
    return one == other >= (0, 3)


def next_sunset(offer: Descriptor, rules: Rules, now: int) -> int | None:
    if not (offer.expires_at or offer.deprecated or rules.pool.deprecating):
        return None
    times = [offer.expires_at, *(notice.entry.sunset for notice in _notices(offer, rules))]
    return min((time for time in times if time and time > now), default=None)


def _notices(offer: Descriptor, rules: Rules) -> Iterator[Notice]:
    """Policy's first, so that its refusal never shows what the provider has."""
    for rule in rules.pool.deprecating:
        yield from (Notice(entry, rule.name) for entry in rule.deprecated)
    yield from (Notice(entry, None) for entry in offer.deprecated)


class Calendar:
    def __init__(self, offer: Descriptor, rules: Rules, now: int) -> None:
        self.now = now
        self._provider = offer.agent
        self._rules = rules
        self.is_blank = not (offer.deprecated or rules.pool.deprecating)
        # By kind and by the name before any colon; all patterns share the name "*".
        self._filed: dict[tuple[str, str], list[Notice]] = {}
        if self.is_blank:
            return
        for notice in dict.fromkeys(_notices(offer, rules)):
            kind, name = notice.entry.subject
            self._filed.setdefault((kind, "*" if "*" in name else _stem(name)), []).append(notice)
        # One price for every look-up: it must not show which names have a notice.
        self._cost = 2 * max(map(_cost, self._filed.values()))

    def notices(
        self, kind: str, name: str, budget: Budget, version: str | None = None
    ) -> list[Notice]:
        if self.is_blank:
            return []
        budget.spend(self._cost)
        near = [*self._filed.get((kind, _stem(name)), ()), *self._filed.get((kind, "*"), ())]
        found = [notice for notice in near if notice.concerns(name, version)]
        return sorted(found, key=lambda notice: notice.rule is None)

    def passed(
        self, kind: str, name: str, budget: Budget, version: str | None = None
    ) -> list[Notice]:
        return list(filter(self._has_passed, self.notices(kind, name, budget, version)))

    def policy_retires(self, protocol: str) -> bool:
        """Whether a rule has retired any version of the protocol."""
        notices = self._filed.get(("protocol", _stem(protocol)), ())
        return any(notice.rule and self._has_passed(notice) for notice in notices)

    def policy_withholds(self, protocol: str, version: str, budget: Budget) -> bool:
        floor = self._rules.pool.floors.get(protocol)
        is_too_old = rank(version) < rank(floor.version if floor else version)
        return is_too_old or any(n.rule for n in self.passed("protocol", protocol, budget, version))

    def refusal(self, notice: Notice, what: str, budget: Budget) -> Reason:
        day = moments.spell(notice.entry.sunset or 0)
        reason = self._reason("sunset", notice, f"retired {what} on {day}", budget)
        successor = notice.entry.successor
        return reason._replace(
            public=notice.rule is None, instead=successor and f"move to {successor!r}"
        )

    def warning(self, notice: Notice, what: str, budget: Budget) -> Reason:
        sunset = notice.entry.sunset
        until = f", and will not agree to it from {moments.spell(sunset)} on" if sunset else ""
        return self._reason("deprecated", notice, f"has deprecated {what}{until}", budget)

    def _has_passed(self, notice: Notice) -> bool:
        return notice.entry.sunset is not None and notice.entry.sunset <= self.now

    def _reason(self, code: str, notice: Notice, deed: str, budget: Budget) -> Reason:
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
            self._rules.objection(each, successor, budget) for each in KINDS if each == kind
        )
        return any(objections) or any(n.rule for n in self.passed(kind, successor, budget))


def _stem(name: str) -> str:
    return composed(name).partition(":")[0]


def _cost(notices: list[Notice]) -> int:
    wildcards = sum(notice.entry.subject[1].count("*") for notice in notices)
    return len(notices) + wildcards // COMPARISONS_PER_STEP
