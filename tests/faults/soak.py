"""`./ops/run soak`: inject faults under load for a while, and print what each did to callers."""

import argparse
import asyncio
import itertools
import logging
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path

from capneg._client.retry import DEFAULT_TIMEOUT
from tests.faults.catalogue import FAULTS
from tests.faults.load import Pace
from tests.faults.rig import running_rig
from tests.faults.trial import run_trial

RESUME_SECONDS = 10
_HEADINGS = ("Fault", "Runs", "Calls", "Errors seen", "Longest wait", "Resumed after", "Violations")


def _arguments(words):
    parser = argparse.ArgumentParser("ops/run soak", description=__doc__.partition(": ")[2])
    add = parser.add_argument
    add("--minutes", type=_within(0, 1440), default=0, help="of random faults; 0 runs each once")
    add("--seed", type=int, default=random.randrange(10**6), help="by default a random one")
    add("--only", nargs="+", choices=FAULTS, default=FAULTS, metavar="FAULT", help="%(choices)s")
    add("--seconds", type=_within(0, 120), default=12, help="that each fault lasts (12)")
    add("--rate", type=_within(1, 500), default=20, help="of calls a second (20)")
    add("--timeout", type=_within(1, 60), default=DEFAULT_TIMEOUT, help="of a call (%(default)g)")
    return parser.parse_args(words)


def _within(least, most):
    def number(text):
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return float(text)

    return number


def _rounds(faults, rng, minutes):
    """Each has the faults of one layout, which follow each other on the same servers."""
    while True:
        by_layout = defaultdict(list)
        for fault in rng.sample(faults, len(faults)) if minutes else faults:
            by_layout[fault.layout].append(fault)
        yield from by_layout.items()
        if not minutes:
            return


async def _soak(arguments, outcomes):
    rng, faults = random.Random(arguments.seed), [FAULTS[name] for name in arguments.only]
    pace = Pace(arguments.rate, arguments.timeout, arguments.seconds, most_at_once=2000)
    deadline = time.monotonic() + 60 * arguments.minutes

    def has_time(_):
        return not arguments.minutes or time.monotonic() < deadline

    for layout, some in itertools.takewhile(has_time, _rounds(faults, rng, arguments.minutes)):
        with tempfile.TemporaryDirectory(prefix="capneg-soak-") as folder:
            async with running_rig(Path(folder), layout) as rig:
                for fault in itertools.takewhile(has_time, some):
                    outcome = _Figures(await run_trial(rig, fault, rng.randrange(10**6), pace))
                    outcomes[fault.name].append(outcome)
                    print(_row(fault, [outcome]), *outcome.violations, sep="\n", file=sys.stderr)


class _Figures:
    """All that is kept of a run, so that a long soak stays small."""

    def __init__(self, outcome):
        self.calls = len(outcome.calls)
        self.errors = outcome.errors
        self.longest_wait = max(call.ended - call.began for call in outcome.calls if call.ended)
        self.resumed_after = outcome.resumed_after
        self.violations = outcome.violations


def _row(fault, runs):
    errors = sum((run.errors for run in runs), Counter())
    resumed = max(run.resumed_after for run in runs)
    return _cells(
        fault.title,
        len(runs),
        f"{sum(run.calls for run in runs):,}",
        ", ".join(f"{count:,} `{code}`" for code, count in errors.most_common()) or "none",
        f"{max(run.longest_wait for run in runs):.1f} s",
        f"{resumed:.1f} s" + (f", **over {RESUME_SECONDS} s**" if resumed > RESUME_SECONDS else ""),
        sum(len(run.violations) for run in runs),
    )


def _cells(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def main(words=None):
    arguments, outcomes, is_sound = _arguments(words), defaultdict(list), True
    print(f"seed {arguments.seed}", file=sys.stderr)
    try:
        asyncio.run(_soak(arguments, outcomes))
    except KeyboardInterrupt:
        print("stopped early", file=sys.stderr)
        is_sound = False
    except Exception:  # noqa: BLE001 - what was measured is still printed
        traceback.print_exc()
        is_sound = False
    print(_cells(*_HEADINGS), "|---" * len(_HEADINGS) + "|", sep="\n")
    for name in filter(outcomes.get, FAULTS):
        print(_row(FAULTS[name], outcomes[name]))
        # That bound is promised for Redis alone. NATS takes its own time to elect a leader.
        is_late = name.startswith("redis-") and any(
            run.resumed_after > RESUME_SECONDS for run in outcomes[name]
        )
        is_sound = is_sound and not is_late and not any(run.violations for run in outcomes[name])
    return 0 if is_sound else 1


if __name__ == "__main__":
    # The agents would warn of every fault.
    logging.getLogger("capneg").setLevel(logging.ERROR)
    # Like Ctrl-C, which stops the servers too.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    sys.exit(main())
