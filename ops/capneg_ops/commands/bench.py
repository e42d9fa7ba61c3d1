"""`capneg bench`: run the chosen parts, and report what each measured."""

import contextlib
import importlib
import sys
import time
from argparse import Namespace

from capneg_ops.bench import USUAL_PARTS
from capneg_ops.bench.machine import this_machine
from capneg_ops.bench.report import PEERS_HINT, Outcome, Report
from capneg_ops.bench.rows import Effort
from capneg_ops.output import Exit, print_json


def run(arguments: Namespace) -> Exit:
    parts = dict.fromkeys(part for named in arguments.parts for part in named) or USUAL_PARTS
    report, status = Report(arguments.quick, this_machine(), []), Exit.SUCCESS
    try:
        for number, part in enumerate(parts, start=1):
            print(f"{part} ({number} of {len(parts)})", file=sys.stderr)
            report.outcomes.append(outcome := _run_part(part, Effort(arguments.quick)))
            if outcome.error:
                print(f"capneg: {part} failed: {outcome.error}", file=sys.stderr)
                status = Exit.UNAVAILABLE
    except KeyboardInterrupt:
        status = Exit.INTERRUPTED
    if arguments.json:
        print_json(report.as_json())
    else:
        print("\n".join(report.lines()))
    return status


def _run_part(part: str, effort: Effort) -> Outcome:
    started = time.monotonic()
    try:
        # A peer may print, and standard output is for the report alone.
        with contextlib.redirect_stdout(sys.stderr):
            rows = importlib.import_module(f"capneg_ops.bench.{part}").measure(effort)
    except Exception as error:  # noqa: BLE001 (the other parts still have their rows)
        return Outcome(part, time.monotonic() - started, [], _cause(error))
    return Outcome(part, time.monotonic() - started, rows)


def _cause(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _cause(error.exceptions[0])
    if isinstance(error, ModuleNotFoundError):
        return f"{error}; {PEERS_HINT}"
    return str(error) or type(error).__name__
