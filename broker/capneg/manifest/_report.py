"""Compare a manifest with what a task requires (the diff report), or with another manifest."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Final

from capneg.manifest._errors import (
    ManifestError,
    NegotiationError,
    RequirementsError,
    specific_code,
)
from capneg.manifest._manifest import CapabilityManifest, rechecked
from capneg.manifest._scope import ScopeComparer, forbids, negations, positives
from capneg.manifest._signing import canonical_json
from capneg.manifest._validation import MODES, Checks, checked_patterns, checked_tools, quote
from capneg_schemas.documents import Access

_CHECK: Final = Checks(RequirementsError)
_SAFE: Final = "The manifest meets every requirement, so it is safe to bind."


@dataclass
class Requirement:
    """A `tool` with its name, or a `scope` with its mode and patterns."""

    kind: str
    name: str = ""
    mode: str = ""
    patterns: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass
class DiffFinding:
    """`OK`, `WARN` or `ERROR`. The `code` is a decision's, and is not part of the JSON."""

    severity: str
    message: str
    requirement: Requirement | None = None
    code: str = field(default="", compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "code"}


@dataclass
class DiffReport:
    """The findings, in the order of the requirements, and what to do about them."""

    findings: list[DiffFinding] = field(default_factory=list)
    ok_count: int = 0
    warn_count: int = 0
    error_count: int = 0
    recommendation: str = ""

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"findings": [finding.to_dict() for finding in self.findings]}

    def has_errors(self) -> bool:
        return self.error_count > 0

    def summary(self) -> str:
        """The report as lines of text."""
        lines = [f"ok={self.ok_count} warn={self.warn_count} error={self.error_count}"]
        lines += [f"  {f'[{found.severity}]':<7} {found.message}" for found in self.findings]
        if self.recommendation:
            lines.append(f"  RECOMMENDATION: {self.recommendation}")
        return "\n".join(lines)


def diff_report(manifest: CapabilityManifest, requirements: Iterable[Any]) -> DiffReport:
    """Judge tool names, `Requirement`s or their dicts. Signature and dates play no part."""
    manifest = manifest_for_negotiation(manifest)
    needs = _requirements(requirements)
    judge = _RequirementChecker(manifest.tools, ScopeComparer(manifest.scope))
    findings = [judge.tool(need) if need.name else judge.scope(need) for need in needs]
    count = [finding.severity for finding in findings].count
    advice = _SAFE if count("OK") == len(findings) else _advice(findings)
    return DiffReport(findings, count("OK"), count("WARN"), count("ERROR"), advice)


build_diff_report: Final = diff_report


def manifest_for_negotiation(manifest: object) -> CapabilityManifest:
    if not isinstance(manifest, CapabilityManifest):
        raise NegotiationError(f"expected a CapabilityManifest, got a {type(manifest).__name__}")
    return rechecked(manifest)


def _requirements(given: object) -> list[Requirement]:
    if not isinstance(given, (list, str, Mapping)) and isinstance(given, Iterable):
        given = list(given)
    try:
        needs = [
            _requirement(entry, f"requirements[{index}]")
            for index, entry in enumerate(_CHECK.entries(given, "requirements"))
        ]
        # As one list, so that its limits bound the work on all of them.
        checked_patterns([text for need in needs for text in need.patterns], "required patterns")
    except ManifestError as error:
        raise RequirementsError(str(error), code=specific_code(error)) from None
    return needs


def _requirement(entry: object, place: str) -> Requirement:
    if isinstance(entry, str):
        entry = {"kind": "tool", "name": entry}
    data = _CHECK.mapping(vars(entry) if isinstance(entry, Requirement) else entry, place)
    _CHECK.no_call_restrictions(data, place)
    kind, mode = data.get("kind"), data.get("mode")
    if kind == "tool":
        name = _CHECK.text(data.get("name"), f"{place}.name")
        return Requirement("tool", checked_tools([name], place)[0])
    if kind != "scope":
        raise RequirementsError(f"{place}.kind: {quote(kind)} is neither tool nor scope")
    if mode not in MODES:
        raise RequirementsError(f"{place}.mode: {quote(mode)} is not read, write or forbid")
    if "patterns" not in data and (stray := data.keys() - {"kind", "mode", "name"}):
        # Asking for nothing would be reported as met.
        raise RequirementsError(f"{place}: has {quote(min(map(str, stray)))} but no 'patterns'")
    patterns = _CHECK.texts(data.get("patterns", []), f"{place}.patterns")
    (forbids if mode == "forbid" else negations)(patterns)
    return Requirement("scope", mode=str(mode), patterns=patterns)


class _RequirementChecker:
    def __init__(self, tools: list[str], offer: ScopeComparer) -> None:
        self._tools = tools
        self._listed = set(tools)
        self._offer = offer

    def tool(self, need: Requirement) -> DiffFinding:
        tool = need.name
        if tool in self._listed:
            return DiffFinding("OK", f"tool {tool!r} is offered", need, "met")
        if (name := tool.partition(":")[0]) in self._listed:
            message = f"tool {tool!r} is covered by {name!r}, which may ignore the qualifier"
            return DiffFinding("WARN", message, need, "qualifier_not_offered")
        message = f"tool {tool!r} is not offered; there are {quote(self._tools)}"
        return DiffFinding("ERROR", message, need, "not_offered")

    def scope(self, need: Requirement) -> DiffFinding:
        severity, code, message = self._scope(need)
        return DiffFinding(severity, message, need, code)

    def _scope(self, need: Requirement) -> tuple[str, str, str]:
        subject = f"scope {need.mode} {quote(need.patterns)}"
        withheld = None
        if need.mode == "forbid":
            gaps = list(self._offer.unforbidden(need.patterns))
        else:
            access: Access = "read" if need.mode == "read" else "write"
            gaps, withheld = self._offer.shortfall(access, need.patterns)
        if gaps:
            causes = "; ".join(gap.message for gap in gaps)
            return "ERROR", gaps[0].code, f"{subject} is not met: {causes}"
        if need.patterns and not positives(need.patterns):
            return "ERROR", "unreadable_scope", f"{subject} has only '!' entries, so names no path"
        rest = f", but for what the manifest forbids, such as {quote(withheld)}" if withheld else ""
        return "OK", "met", f"{subject} is met{rest}"


def _advice(findings: list[DiffFinding]) -> str:
    """For findings that are not all `OK`."""
    severity, words = "WARN", "Before you bind, check that the subagent keeps to the qualifier of"
    if "ERROR" in [found.severity for found in findings]:
        severity = "ERROR"
        words = "Do not bind: drop these from the task, or find a subagent that has them"
    needs = [found.requirement for found in findings if found.severity == severity]
    items = [need.name or f"scope {need.mode} {quote(need.patterns)}" for need in needs if need]
    return f"{words}: {', '.join(items)}."


@dataclass
class ManifestDiff:
    """Tools, scope entries, and in `field_changes` every other member with its two values."""

    only_in_a: list[str]
    only_in_b: list[str]
    common: list[str]
    scope_changes: list[str]
    field_changes: dict[str, dict[str, Any]] = field(default_factory=dict)

    def is_clean(self) -> bool:
        """Whether the two are the same in every member."""
        return not (self.only_in_a or self.only_in_b or self.scope_changes or self.field_changes)

    def to_dict(self) -> dict[str, Any]:
        """As JSON data. `field_changes` is left out when there are none."""
        data = asdict(self)
        if not self.field_changes:
            del data["field_changes"]
        return data


def diff_manifests(a: CapabilityManifest, b: CapabilityManifest) -> ManifestDiff:
    """The changes that lead from `a` to `b`."""
    a, b = rechecked(a), rechecked(b)
    old, new = set(a.tools), set(b.tools)
    scope_changes = [
        f"{sign} scope.{mode} {pattern}"
        for mode in MODES
        for sign, has, lacks in (("+", b, a), ("-", a, b))
        for pattern in sorted(set(has.scope[mode]) - set(lacks.scope[mode]))
    ]
    # Order and repeats are signed too, so a list that differs only in those is still shown.
    shown = {"tools": old != new, "scope": bool(scope_changes)}
    before, after = a.to_dict(), b.to_dict()
    field_changes = {
        name: {"a": before[name], "b": after[name]}
        for name in before
        if not shown.get(name) and canonical_json(before[name]) != canonical_json(after[name])
    }
    return ManifestDiff(
        sorted(old - new), sorted(new - old), sorted(old & new), scope_changes, field_changes
    )
