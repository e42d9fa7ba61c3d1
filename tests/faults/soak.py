"""`./ops/run soak`: inject faults under load for a while, and print what each did to callers.

It starts its own servers on free loopback ports, with the first `nats-server` on PATH. It exits
with 1 after a violation, or if a service does not resume in time. The seed fixes the order of the
faults, their victims and the load's draws, but not the timing.

The load (`load.py`, `calling.py`). Three requesters repeat requests, make new ones, delegate and
revoke, at a fixed rate whether or not earlier calls have ended. One holds a lease throughout. Two
guards, with a long and a short `max_silence`, check grants. They are also replicas, whose functions
write down each start and each streamed item. Calls run under live, delegated and revoked grants, a
lease and a budget. An archiver moves records during every fault; a run in which none moved fails.

The faults (`catalogue.py`). Processes are killed or frozen. A proxy that reads the NATS protocol
loses, delays and repeats messages, JetStream's too. Clocks are set wrong. NATS comes back with an
earlier state of its streams. Relays cut off a cluster's leader. A file fills a tmpfs under a real
`capneg up`, which needs Linux and `unshare -rm`, and is skipped without them. In a pair, the second
fault strikes once the first has bitten, and a caller may see the errors of either.

After each fault, `checker.py` holds what callers and guards saw against the audit:

- Each answer has exactly one record, and no record has gone, except within a gap that the store
  reports. `audit verify` finds one gap for each epoch, and nothing else.
- No request has two grants. Each decision equals `capneg.decide`, and a child is within its parent.
- Every guard denies a revoked grant and its descendants within its `max_silence`, for good. A loss
  begins one epoch, and counts as a revocation of every earlier grant.
- A guard that reaches only a cluster's minority stops allowing, and in the end all guards agree
  with the store.
- No call ends long after its timeout, and each error is one that its fault excuses.

`call_checker.py` holds the calls against what their functions wrote down. None starts twice, or
outside its grant or budget, or after an error that says it did not run. No result is made after a
revocation or an expiry has taken effect. A stream is in order, and is whole or ends in an error.
The checkers' own tests plant each kind of violation in a sound history.

The tables' columns. "Ran" counts calls whose function started, and "Denied" those that the load
provokes. "Resumed after" runs from when all is mended until every kind of call works again.

Limits. When leaders change under load, NATS 2.9.10 can leave replicas with different messages at
one sequence; after a violation the soak compares the nodes' files and names such streams. A wrong
clock reaches a provider's guards and heartbeats, but not a call's task. Not injected: a real power
cut, a damaged disk, lost tails in a cluster, three faults at once, and a server's wrong clock.
"""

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
from tests.faults.blocks import diverged
from tests.faults.catalogue import FAULTS
from tests.faults.load import Pace
from tests.faults.pairs import PAIRS
from tests.faults.rig import CannotRun, running_rig
from tests.faults.trial import run_trial

RESUME_SECONDS = 10
_PAIRS = 3
_KNOWN = FAULTS | PAIRS
_HEADINGS = ("Fault", "Runs", "Calls", "Errors seen", "Longest wait", "Resumed after", "Violations")
_CALL_HEADINGS = ("Fault", "Tool calls", "Ran", "Denied", "Errors seen", "Resumed after")


def _arguments(words):
    summary = __doc__.splitlines()[0].partition(": ")[2]
    parser = argparse.ArgumentParser("ops/run soak", description=summary)
    add = parser.add_argument
    add("--minutes", type=_within(0, 1440), default=0, help="of random faults; 0 runs each once")
    add("--seed", type=int, default=random.randrange(10**6), help="by default a random one")
    names = f"{', '.join(FAULTS)}; or a pair, as FIRST+SECOND"
    add("--only", nargs="+", type=_fault, metavar="FAULT", help=names)
    add("--pairs", type=_within(0, len(PAIRS)), help=f"of faults at once ({_PAIRS}; 0 with --only)")
    add("--seconds", type=_within(0, 120), default=12, help="that each fault lasts (12)")
    add("--rate", type=_within(1, 500), default=20, help="of calls a second (20)")
    add("--timeout", type=_within(1, 60), default=DEFAULT_TIMEOUT, help="of a call (%(default)g)")
    return parser.parse_args(words)


def _fault(name):
    if name not in _KNOWN:
        raise argparse.ArgumentTypeError(f"{name} is no fault, nor a pair that can overlap")
    return _KNOWN[name]


def _within(least, most):
    def number(text):
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return float(text)

    return number


def _rounds(arguments, rng):
    """Each has the faults of one layout, which follow each other on the same servers."""
    minutes, count = arguments.minutes, arguments.pairs
    count = int((0 if arguments.only else _PAIRS) if count is None else count)
    while True:
        faults = [*(arguments.only or FAULTS.values()), *rng.sample(list(PAIRS.values()), count)]
        by_layout = defaultdict(list)
        for fault in rng.sample(faults, len(faults)) if minutes else faults:
            by_layout[fault.layout].append(fault)
        yield from by_layout.items()
        if not minutes:
            return


async def _soak(arguments, outcomes):
    rng = random.Random(arguments.seed)
    pace = Pace(arguments.rate, arguments.timeout, arguments.seconds, most_at_once=2000)
    deadline = time.monotonic() + 60 * arguments.minutes

    def has_time(_):
        return not arguments.minutes or time.monotonic() < deadline

    async def run_round(folder, layout, faults):
        async with running_rig(folder, layout, pace) as rig:
            for fault in itertools.takewhile(has_time, faults):
                outcome = _Figures(await run_trial(rig, fault, rng.randrange(10**6), pace))
                outcomes[fault.name].append(outcome)
                rows = _row(fault, [outcome]), _call_row(fault, [outcome])
                print(*rows, *outcome.notes, sep="\n", file=sys.stderr)
                for stream in diverged(folder) if outcome.violations else ():
                    print(f"NATS has let the replicas of {stream} diverge", file=sys.stderr)

    for layout, faults in itertools.takewhile(has_time, _rounds(arguments, rng)):
        with tempfile.TemporaryDirectory(prefix="capneg-soak-") as folder:
            try:
                await run_round(Path(folder), layout, faults)
            except CannotRun as reason:
                print(f"skipped {', '.join(f.name for f in faults)}: {reason}", file=sys.stderr)
                # What was asked for by name must not pass untried.
                if arguments.only:
                    raise


class _Figures:
    """All that is kept of a run, so that a long soak stays small."""

    def __init__(self, outcome):
        self.calls = len(outcome.calls)
        self.errors = outcome.errors
        self.longest_wait = max(call.ended - call.began for call in outcome.calls if call.ended)
        self.resumed_after = outcome.resumed_after
        tool_calls = [call for call in outcome.history.tool_calls if not call.is_probe]
        ran = {step.serial for step in outcome.history.steps}
        self.tool_calls = Counter(
            made=len(tool_calls),
            ran=sum(call.serial in ran for call in tool_calls),
            denied=sum(bool(call.error) and not call.has_failed for call in tool_calls),
        )
        self.call_errors = Counter(call.error.code for call in tool_calls if call.has_failed)
        self.calls_resumed_after = outcome.calls_resumed_after
        self.violations = outcome.violations
        self.notes = [
            *(f"lost by {each.what}" for each in outcome.history.losses),
            *self.violations,
        ]


def _row(fault, runs):
    resumed = max(run.resumed_after for run in runs)
    return _cells(
        fault.title,
        len(runs),
        f"{sum(run.calls for run in runs):,}",
        _listed(run.errors for run in runs),
        f"{max(run.longest_wait for run in runs):.1f} s",
        f"{resumed:.1f} s" + (f", **over {RESUME_SECONDS} s**" if resumed > RESUME_SECONDS else ""),
        sum(len(run.violations) for run in runs),
    )


def _call_row(fault, runs):
    counts = sum((run.tool_calls for run in runs), Counter())
    return _cells(
        fault.title,
        *(f"{counts[key]:,}" for key in ("made", "ran", "denied")),
        _listed(run.call_errors for run in runs),
        f"{max(run.calls_resumed_after for run in runs):.1f} s",
    )


def _listed(counters):
    errors = sum(counters, Counter())
    return ", ".join(f"{count:,} `{code}`" for code, count in errors.most_common()) or "none"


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
    for name in filter(outcomes.get, _KNOWN):
        print(_row(_KNOWN[name], outcomes[name]))
        # That bound is promised for Redis alone. NATS takes its own time to elect a leader.
        is_late = (
            name in FAULTS
            and name.startswith("redis-")
            and any(run.resumed_after > RESUME_SECONDS for run in outcomes[name])
        )
        is_sound = is_sound and not is_late and not any(run.violations for run in outcomes[name])
    print("", _cells(*_CALL_HEADINGS), "|---" * len(_CALL_HEADINGS) + "|", sep="\n")
    for name in filter(outcomes.get, _KNOWN):
        print(_call_row(_KNOWN[name], outcomes[name]))
    return 0 if is_sound else 1


if __name__ == "__main__":
    # The agents would warn of every fault.
    logging.getLogger("capneg").setLevel(logging.ERROR)
    # Like Ctrl-C, which stops the servers too.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    sys.exit(main())
