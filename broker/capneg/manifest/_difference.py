"""What differs between two manifests, compared as they are written."""

from dataclasses import asdict, dataclass, field
from typing import Any

from capneg.manifest._grammar import MODES
from capneg.manifest._manifest import CapabilityManifest, rechecked
from capneg.manifest._signing import canonical_json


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
