"""One fault, injected under load and judged."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import capneg
from capneg._tasks import end
from capneg_workers import DECISIONS, StreamReader
from tests.faults.call_checker import call_violations, unexcused_calls
from tests.faults.checker import unexcused, violations
from tests.faults.history import History
from tests.faults.load import Load, Pace
from tests.faults.rig import Layout
from tests.support.waiting import PATIENCE, until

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
    part: str | None = None
    """What it breaks. It pairs with faults of other parts, and with none if this is None."""
    is_sudden: bool = False
    """It needs no working broker to strike, so it can be the second of a pair."""
    spares_calls: bool = False
    """It breaks nothing that lies between a caller and a replica."""


def no_error(_):
    return False


class Outcome(NamedTuple):
    history: History
    resumed_after: float
    calls_resumed_after: float
    violations: list

    @property
    def calls(self):
        return [call for call in self.history.calls if not call.is_probe]

    @property
    def errors(self):
        return Counter(call.error.code for call in self.calls if call.has_failed)


async def run_trial(rig, fault, seed, pace=QUICK):
    async def first_in_stream(store):
        return (await StreamReader(store, DECISIONS).extent()).start

    async def has_archived():
        return await rig.on_store(first_in_stream) != first

    first = await rig.on_store(first_in_stream)
    async with contextlib.AsyncExitStack() as closing:
        async with asyncio.TaskGroup() as calls:
            load = Load(rig, seed, pace, calls, closing)
            await load.connect()
            await load.prime()
            running = calls.create_task(load.run())
            await load.burst()
            await fault.inject(rig, load)
            await load.calling.resume()
            await load.burst()
            await until(has_archived)
            await end(running)
        await rig.on_store(load.settle)
    history = load.history
    found = [
        *violations(history),
        *unexcused(history, fault.excuses),
        *call_violations(history),
        *unexcused_calls(history, fault.excuses, fault.spares_calls),
    ]
    resumed = load.resumed_after, load.calling.resumed_after
    return Outcome(history, *resumed, list(dict.fromkeys(found)))
