"""One fault, injected under load and judged."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import capneg
from capneg._tasks import end
from capneg_workers.store.grants import Ledger
from tests.faults.checker import violations
from tests.faults.history import History
from tests.faults.load import Load, Pace
from tests.faults.rig import Layout
from tests.support.waiting import PATIENCE

QUICK = Pace(per_second=6, timeout=PATIENCE, fault_seconds=0.5, most_at_once=10)
"""Light, and so patient that a busy machine makes no call fail."""


class Fault(NamedTuple):
    name: str
    title: str
    layout: Layout
    inject: Callable
    """Takes the rig and the load. It mends what it broke, and calls `load.resume`."""
    excuses: Callable = lambda error: isinstance(error, capneg.Unavailable)
    """Whether a caller may see this error."""


def no_error(_):
    return False


class Outcome(NamedTuple):
    history: History
    resumed_after: float
    violations: list

    @property
    def calls(self):
        return [call for call in self.history.calls if not call.is_probe]

    @property
    def errors(self):
        return Counter(call.error.code for call in self.calls if call.has_failed)


async def run_trial(rig, fault, seed, pace=QUICK):
    async with contextlib.AsyncExitStack() as agents:
        first = (await rig.on_store(lambda store: Ledger(store).ends()))[0] + 1
        async with asyncio.TaskGroup() as calls:
            load = Load(rig, seed, pace, calls)
            await load.connect(agents)
            await load.prime()
            running = calls.create_task(load.run())
            await load.burst()
            await fault.inject(rig, load)
            await load.burst()
            await end(running)
        await rig.on_store(lambda store: load.settle(store, first))
    unexcused = [
        f"error: a caller got {call.error.code}: {call.error}"
        for call in load.history.calls
        if call.has_failed and not (call.is_probe or fault.excuses(call.error))
    ]
    found = list(dict.fromkeys(violations(load.history) + unexcused))
    return Outcome(load.history, load.resumed_after, found)
