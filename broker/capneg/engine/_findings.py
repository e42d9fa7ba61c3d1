"""Findings, in two views: complete for the operator, and as the requester may see them.

A reason stays hidden from the requester unless the code that states it says otherwise.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from capneg_schemas.decision import Change, Decision, Demand, Finding, Severity, Who
from capneg_schemas.scopes import Budget

_HIDDEN: Final = "not_available"
_MOST_LISTED: Final = 12
_LONGEST_MESSAGE: Final = 500
_STEPS_PER_FINDING: Final = 64
"""Findings are stored, so their number is bounded too. The charge ignores the message, whose length
could give away what is withheld."""


class Reason(NamedTuple):
    """Why an item was not met."""

    code: str
    message: str
    fix: str
    who: tuple[Who, ...]
    rule: str | None = None
    public: bool = False
    public_message: str | None = None
    """Stands in for `message` where that names something which policy keeps from the requester."""
    names_policy: bool = False
    """Whether the requester is told that `who` has the policy."""
    example: str | None = None
    clash: tuple[Demand, ...] = ()
    changes: tuple[Change, ...] = ()
    instead: str | None = None
    """Advice to put before `changes`, where those work but are seldom what the user wants."""
    fuller: "Reason | None" = None
    """With its fix, for the operator alone: whether one was found can reveal what is withheld."""


class FindingViews(Struct, frozen=True):
    """One finding as the operator sees it, and as the requester does."""

    complete: Finding
    disclosed: Finding

    def softened(self) -> "FindingViews":
        """As a warning, which an error of an earlier tier becomes once a later tier has won."""
        return FindingViews(
            replace(self.complete, severity="warn"), replace(self.disclosed, severity="warn")
        )


class Verdict(Struct, frozen=True):
    """A decision with its complete findings, and the findings that the requester gets."""

    decision: Decision
    disclosed: tuple[Finding, ...]
    ends_at: int | None = None
    """The first sunset or expiry of anything agreed, which `at` cuts the lifetime to."""

    def at(self, now: int) -> "Verdict":
        """The verdict with the lifetime that is left at this Unix second."""
        agreed = self.decision.agreed
        if agreed is None or self.ends_at is None:
            return self
        agreed = replace(agreed, ttl_seconds=min(agreed.ttl_seconds, self.ends_at - now))
        return replace(self, decision=replace(self.decision, agreed=agreed))

    def for_requester(self, negotiation_id: str | None) -> Decision:
        fix = "ask the operator" + (f" to look up {negotiation_id}" if negotiation_id else "")
        findings = [replace(f, fix=fix) if f.code == _HIDDEN else f for f in self.disclosed]
        return replace(self.decision, findings=tuple(findings))


class TierFindings:
    """The findings of one tier."""

    def __init__(self, tier: int, budget: Budget) -> None:
        self.tier = tier
        self._budget = budget
        self.notes: list[FindingViews] = []
        self.failed = False
        self.lacks_a_wanted_item = False

    def met(self, item: str, message: str = "offered and allowed") -> None:
        self._budget.spend(_STEPS_PER_FINDING + len(item) // 4)
        finding = Finding(
            severity="ok", code="met", item=item, tier=self.tier, message=_cut(message)
        )
        self.notes.append(FindingViews(finding, finding))

    def warn(self, code: str, item: str, message: str) -> None:
        finding = Finding(severity="warn", code=code, item=item, tier=self.tier, message=message)
        self._add(FindingViews(finding, finding))

    def unmet(
        self, item: str, reason: Reason, *, required: bool = True, in_part: bool = False
    ) -> None:
        self.failed |= required
        self.lacks_a_wanted_item |= not required
        lead = "granted in part: " if in_part else ""
        self._add(self._note("error" if required else "warn", item, reason, lead))

    def withdraw(self, item: str) -> None:
        """Take back what was said of an item that then turns out not to be granted."""
        self._budget.spend(1 + len(self.notes) // 16)
        self._budget.is_repeatable = False  # It depends on the earlier findings.
        self.notes = [note for note in self.notes if note.complete.item != item]

    def caution(self, item: str, reason: Reason) -> None:
        """A warning about something that was agreed."""
        self._add(self._note("warn", item, reason, ""))

    def _note(self, severity: Severity, item: str, reason: Reason, lead: str) -> FindingViews:
        message = f"{lead}the rest is not available to you" if lead else "not available to you"
        hidden = Finding(
            severity=severity, code=_HIDDEN, item=item, tier=self.tier, message=message
        )
        public = replace(
            hidden,
            code=reason.code,
            message=lead + (reason.public_message or reason.message),
            fix=reason.fix,
            who=tuple(who for who in reason.who if who != "policy" or reason.names_policy),
            example=reason.example,
            clash=reason.clash,
        )
        full = reason.fuller or reason
        complete = replace(
            public,
            rule=full.rule,
            message=lead + full.message,
            fix=full.fix,
            who=full.who,
            example=full.example,
            changes=full.changes,
        )
        return FindingViews(complete, public if reason.public else hidden)

    def _add(self, note: FindingViews) -> None:
        self._budget.spend(_STEPS_PER_FINDING + len(note.complete.item) // 4)
        self.notes.append(FindingViews(_shortened(note.complete), _shortened(note.disclosed)))


def _shortened(finding: Finding) -> Finding:
    return replace(finding, message=_cut(finding.message), fix=finding.fix and _cut(finding.fix))


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_MESSAGE else text[: _LONGEST_MESSAGE - 1] + "…"


def listing(items: Iterable[str]) -> str:
    first = list(islice(items, _MOST_LISTED + 1))
    shown = first if len(first) <= _MOST_LISTED else [*first[:-1], "…"]
    return ", ".join(shown) or "nothing"


def asked(required: Iterable[str], wanted: Iterable[str]) -> dict[str, bool]:
    """Each item once, in the order asked, with whether it is required."""
    items = dict.fromkeys(required, True)
    for item in wanted:
        items.setdefault(item, False)
    return items
