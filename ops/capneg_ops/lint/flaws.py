"""What `policy check` reports."""

from collections.abc import Iterable, Mapping
from typing import Any, Final, Literal, NamedTuple

Severity = Literal["error", "warn", "info"]

CODES: Final[Mapping[str, Severity]] = {
    "unmatchable": "error",
    "cancelled_allow": "error",
    "unsatisfiable": "error",
    "overridden": "error",
    "denied_preference": "error",
    "dead_term": "error",
    "idle_constraint": "error",
    "unreachable_skill": "error",
    "admits_nobody": "warn",
    "idle_rule": "warn",
    "idle_approval": "warn",
    "grants_everything": "warn",
    "pooled_allows": "warn",
    "borrowed_paths": "warn",
    "denied_qualifier": "warn",
    "too_complex": "warn",
    "open_names": "info",
    "retired_allow": "info",
    "profile_not_allowed": "info",
}


class Flaw(NamedTuple):
    """`field` starts at the rule, or with no rule at the top. `others` have a part in it."""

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
