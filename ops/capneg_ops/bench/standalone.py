"""The command line of a part that also runs by itself, with `python -m` and a `--count`."""

import argparse
import json
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from capneg_ops.bench.stage import run
from capneg_ops.output import Exit

T = TypeVar("T")


def run_alone(
    measure: Callable[[int], Coroutine[Any, Any, T]],
    describe: Callable[[T], str],
    counted: str,
    counts: range,
    usual: int,
) -> Exit:
    main = sys.modules["__main__"]
    name = main.__spec__.name if main.__spec__ else ""
    parser = argparse.ArgumentParser(prog=f"python -m {name}", description=main.__doc__)
    parser.add_argument("--count", type=int, default=usual, help=f"{counted} (default: {usual:,})")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments = parser.parse_args()
    if arguments.count not in counts:
        parser.error(f"--count must be from {counts[0]} to {counts[-1]}")
    try:
        figures = run(measure(arguments.count))
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except RuntimeError as error:
        raise SystemExit(str(error)) from None
    print(json.dumps(figures) if arguments.json else describe(figures))
    return Exit.SUCCESS
