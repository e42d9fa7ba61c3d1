"""What commands print, and the codes that they exit with."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from enum import IntEnum
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Final

from capneg._messages import printable

if TYPE_CHECKING:
    from capneg_schemas.decision import Agreement, Decision, Finding, PathSet


_GREEN, _YELLOW, _RED = "32", "33", "31"
_COLOURS: Final = {"agreed": _GREEN, "ok": _GREEN, "partial": _YELLOW, "warn": _YELLOW}
_COLOURS.update(rejected=_RED, error=_RED)
_WIDEST_CELL: Final = 24

Advance = Callable[[int, int], None]
"""Called with the amount done and the total."""


class Exit(IntEnum):
    SUCCESS = 0
    REFUSED = 1
    BAD_INPUT = 2
    UNAVAILABLE = 3
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def clock_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def paint(word: str, width: int = 0) -> str:
    """An outcome or a severity, in its colour if a terminal will show it."""
    padded = word.ljust(width)
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return padded
    return f"\x1b[{_COLOURS[word]}m{padded}\x1b[0m"


def table(rows: Sequence[Sequence[str]], *, wrap: bool = True) -> Iterator[str]:
    """The first row is the heading. With `wrap`, a long cell takes several lines."""
    shown = ([printable(cell) for cell in row] for row in rows)
    split = _wrapped if wrap else lambda row: [row]
    lines = [(index, line) for index, row in enumerate(shown) for line in split(row)]
    widths = [max(len(line[column]) for _, line in lines) for column in range(len(rows[0]))]
    for index, line in lines:
        cells = zip(line, widths, strict=True)
        padded = (paint(c, w) if index and c in _COLOURS else c.ljust(w) for c, w in cells)
        yield "  ".join(padded).rstrip()


def _wrapped(row: Sequence[str]) -> Iterable[Sequence[str]]:
    import textwrap

    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return zip_longest(
        *(textwrap.wrap(cell, _WIDEST_CELL, **options) for cell in row), fillvalue=""
    )


def describe_decision(decision: Decision) -> Iterator[str]:
    """The outcome, what was agreed, and every finding that is not plain success."""
    yield paint(decision.outcome) + (f", by fallback {decision.tier}" if decision.tier else "")
    if decision.agreed:
        for label, text in agreed_terms(decision.agreed):
            if text:
                yield f"  {label:<9} {printable(text)}"
    yield from describe_findings(decision.findings, tiered=bool(decision.tier))


def describe_findings(findings: Sequence[Finding], *, tiered: bool = False) -> Iterator[str]:
    if given_up := [finding.item for finding in findings if finding.code == "given_up"]:
        yield f"  {'gave up':<9} {', '.join(given_up)}"
    tiered = tiered or any(finding.tier for finding in findings)
    for finding in findings:
        if finding.severity != "ok" and finding.code != "given_up":
            tier = f" (tier {finding.tier})" if tiered else ""
            message = printable(finding.message)
            yield f"  {paint(finding.severity, 9)} {finding.item}{tier}: {message}"
            if finding.fix:
                yield f"  {'':<9} fix: {printable(finding.fix)}"


def agreed_terms(agreed: Agreement) -> list[tuple[str, str]]:
    protocol, baseline = agreed.protocol, agreed.baseline
    outage = baseline and f"{', '.join(baseline.tools)}, for {_duration(baseline.seconds)}"
    return [
        ("protocol", f"{protocol.name} {protocol.version}" if protocol else ""),
        ("endpoints", ", ".join(agreed.endpoints)),
        ("options", ", ".join(f"{key}={value}" for key, value in agreed.options.items())),
        ("features", ", ".join(agreed.features)),
        ("tools", ", ".join(agreed.tools)),
        ("skills", ", ".join(agreed.skills)),
        ("read", _paths(agreed.scope.read)),
        ("write", _paths(agreed.scope.write)),
        ("limits", ", ".join(f"{key}={value}" for key, value in agreed.limits.items())),
        *call_terms(agreed),
        ("baseline", outage or ""),
        ("lifetime", _duration(agreed.ttl_seconds)),
    ]


def call_terms(agreed: Agreement) -> Iterator[tuple[str, str]]:
    """A label and a line for each statement, budget and confirm rule."""
    from capneg_schemas.arguments import describe_budget, describe_statement
    from capneg_schemas.documents import OTHERS

    for tool, statement in agreed.arguments.items():
        yield "arguments", f"{tool} ({describe_statement(statement)})"
    for budget in agreed.budgets:
        whose = ", shared by the grants of {} from {}".format(*budget.pair) if budget.pair else ""
        shared = ", shared with the grant that it comes from" if budget.inherited else whose
        yield "budget", describe_budget(budget) + shared
    for rule in agreed.confirm:
        unless = rule.unless and f", unless ({describe_statement(rule.unless | {OTHERS: 'any'})})"
        yield "confirm", rule.tool + (unless or "")


def _paths(paths: PathSet) -> str:
    within = "  within  ".join(", ".join(patterns) for patterns in paths.within)
    return f"{within}  except  {', '.join(paths.except_)}" if within and paths.except_ else within


def _duration(seconds: int) -> str:
    size, unit = next(pair for pair in ((3600, "h"), (60, "m"), (1, "s")) if seconds % pair[0] == 0)
    return f"{seconds // size}{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def no_progress(_done: int, _total: int) -> None:
    pass


@contextlib.contextmanager
def progress(label: str, *, wanted: bool = True) -> Iterator[Advance]:
    """A progress bar on standard error, if that is a terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield no_progress
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
