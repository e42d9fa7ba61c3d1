"""`capneg bench`: run the chosen parts, and report what each measured."""

import sys
from argparse import ArgumentTypeError, Namespace

from capneg_ops.bench import PARTS, USUAL_PARTS
from capneg_ops.cli._flags import AddCommand, count_type, json_flag
from capneg_ops.output import Exit, print_json


def add_commands(add: AddCommand) -> None:
    command = add("bench", "measure speed and memory on temporary stacks", run_bench)
    others = ", ".join(part for part in PARTS if part not in USUAL_PARTS)
    which = f"by default {', '.join(USUAL_PARTS)}; also {others}, or all"
    command.add_argument("parts", metavar="PART", nargs="*", type=_parts_type, help=which)
    command.add_argument("--quick", action="store_true", help="only show that each part runs")
    drawn = "from which the documents are drawn; default: 1"
    command.add_argument("--seed", metavar="N", type=count_type(10**9), default=1, help=drawn)
    json_flag(command)


def _parts_type(name: str) -> tuple[str, ...]:
    if name == "all":
        return PARTS
    if name not in PARTS:
        raise ArgumentTypeError(f"{name!r} is none of {', '.join(PARTS)} and all")
    return (name,)


def run_bench(arguments: Namespace) -> Exit:
    from capneg_ops.bench.runner import BenchReport, run_part, this_machine

    parts = dict.fromkeys(part for named in arguments.parts for part in named) or USUAL_PARTS
    report, status = BenchReport(arguments.seed, arguments.quick, this_machine(), []), Exit.SUCCESS
    try:
        for number, part in enumerate(parts, start=1):
            print(f"{part} ({number} of {len(parts)})", file=sys.stderr)
            report.results.append(result := run_part(part, arguments.seed, arguments.quick))
            if result.error:
                print(f"capneg: {part} failed: {result.error}", file=sys.stderr)
                status = Exit.UNAVAILABLE
    except KeyboardInterrupt:
        status = Exit.INTERRUPTED
    if arguments.json:
        print_json(report.as_json())
    else:
        print("\n".join(report.lines()))
    return status
