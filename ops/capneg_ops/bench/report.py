"""A run of the benchmark, as a table and as JSON."""

import textwrap
from collections.abc import Iterator
from typing import Any, Final

import msgspec
from msgspec import Struct

from capneg_ops.bench.machine import Machine
from capneg_ops.bench.rows import Row
from capneg_ops.output import table

FORMAT: Final = 1
PEERS_HINT: Final = "install the extra `bench`: pip install -e '.[bench]' in the checkout"

_HEADING: Final = ("VALUE", "BASELINE", "RATIO", "TARGET", "")
_VERDICTS: Final = {True: "met", False: "MISSED", None: ""}
_WIDTH: Final = 100


class Outcome(Struct, frozen=True):
    part: str
    seconds: float
    rows: list[Row]
    error: str | None = None


class Report(Struct, frozen=True):
    quick: bool
    machine: Machine
    outcomes: list[Outcome]

    @property
    def rows(self) -> list[Row]:
        return [row for outcome in self.outcomes for row in outcome.rows]

    def as_json(self) -> dict[str, Any]:
        parts = [
            {
                "name": outcome.part,
                "seconds": round(outcome.seconds, 1),
                "error": outcome.error,
                "rows": [
                    msgspec.to_builtins(row)
                    | {"ratio": row.ratio, "met": _verdict(row, self.quick)}
                    for row in outcome.rows
                ],
            }
            for outcome in self.outcomes
        ]
        machine = msgspec.to_builtins(self.machine)
        return {"format": FORMAT, "quick": self.quick, "machine": machine, "parts": parts}

    def lines(self) -> Iterator[str]:
        for outcome in self.outcomes:
            yield from _describe(outcome, self.quick)
            yield ""
        verdicts = [_verdict(row, self.quick) for row in self.rows if row.target]
        unjudged = verdicts.count(None)
        counts = [] if self.quick else [f"{verdicts.count(True)} of {len(verdicts)} targets met"]
        counts += [f"{unjudged} of {len(verdicts)} targets not judged"] if unjudged else []
        if counts:
            yield f"{', '.join(counts)}."
        if self.quick:
            yield "With --quick the figures only show that each part runs."
        if any(row.baseline and row.baseline_value is None for row in self.rows):
            yield f"To compare with the peers that are missing, {PEERS_HINT}."
        machine = self.machine
        yield (
            f"{machine.processor}, {machine.cores} cores, {machine.memory_gib} GiB, "
            f"{machine.system}"
        )
        yield from _listed({name: f" {text}" for name, text in machine.versions.items()}, "")


def figure(value: float) -> str:
    """Three significant digits, or all that come before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _verdict(row: Row, quick: bool) -> bool | None:
    return None if quick else row.is_met


def _describe(outcome: Outcome, quick: bool) -> Iterator[str]:
    if outcome.error:
        yield f"{outcome.part} FAILED: {outcome.error}"
        return
    heading = (outcome.part, *_HEADING)
    yield from table([heading, *(_cells(row, quick) for row in outcome.rows)], wrap=False)
    for row in outcome.rows:
        if row.details:
            yield f"    {row.name}:"
            details = {key: f"={figure(value)}" for key, value in row.details.items()}
            yield from _listed(details, " " * 6)


def _cells(row: Row, quick: bool) -> tuple[str, ...]:
    baseline = target = ""
    if row.baseline:
        theirs = row.baseline_value
        shown = "not measured" if theirs is None else _amount(theirs, row.unit)
        baseline = f"{shown} ({row.baseline})"
    if row.target:
        target = f"{row.target.kind} {_amount(row.target.bound, 'x' if row.baseline else row.unit)}"
    ratio = "" if row.ratio is None else _amount(row.ratio, "x")
    value = _amount(row.value, row.unit)
    return f"  {row.name}", value, baseline, ratio, target, _VERDICTS[_verdict(row, quick)]


def _amount(value: float, unit: str) -> str:
    return figure(value) + (unit if unit in ("/s", "%", "x") else f" {unit}")


def _listed(items: dict[str, str], indent: str) -> Iterator[str]:
    # A line breaks between two items, and never within one.
    text = ", ".join((key + value).replace(" ", "\0") for key, value in items.items())
    options: dict[str, Any] = {"initial_indent": indent, "subsequent_indent": indent}
    for line in textwrap.wrap(text, _WIDTH, break_on_hyphens=False, **options):
        yield line.replace("\0", " ")
