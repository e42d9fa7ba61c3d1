"""The arguments of `capneg bench`."""

import argparse

from capneg_ops.arguments.shared import Add, json_flag
from capneg_ops.bench import LONG_PARTS, PARTS, USUAL_PARTS


def add_commands(add: Add) -> None:
    command = add("bench", "measure speed and memory on temporary stacks", "bench:run")
    which = f"by default {', '.join(USUAL_PARTS)}; also {', '.join(LONG_PARTS)}, or all"
    command.add_argument("parts", metavar="PART", nargs="*", type=_parts, help=which)
    command.add_argument("--quick", action="store_true", help="only show that each part runs")
    json_flag(command)


def _parts(name: str) -> tuple[str, ...]:
    if name == "all":
        return PARTS
    if name not in PARTS:
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(PARTS)} and all")
    return (name,)
