"""What each part of the benchmark is given, and what it returns.

A part is a module with `def measure(effort: Effort) -> list[Row]`.
"""

from typing import Literal

from msgspec import Struct


class Effort(Struct, frozen=True):
    """`quick` only shows that a part runs: its figures mean nothing."""

    quick: bool = False


class Target(Struct, frozen=True):
    """On a row's ratio, or on its value if it has no baseline."""

    kind: Literal["at least", "at most"]
    bound: float


class Row(Struct, frozen=True, kw_only=True):
    name: str
    unit: str
    value: float
    baseline: str | None = None
    """What it is held against, in the same run and the same unit."""
    baseline_value: float | None = None
    """Null also if the baseline is a peer that is not installed."""
    target: Target | None = None
    details: dict[str, float] = {}
    """Further figures. Each key names its unit."""

    @property
    def ratio(self) -> float | None:
        theirs = self.baseline_value
        return self.value / theirs if theirs is not None and theirs > 0 else None

    @property
    def is_met(self) -> bool | None:
        judged = self.ratio if self.baseline else self.value
        if self.target is None or judged is None:
            return None
        if self.target.kind == "at least":
            return judged >= self.target.bound
        return judged <= self.target.bound
