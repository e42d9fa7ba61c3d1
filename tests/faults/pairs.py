"""Two faults at once. The second strikes when the first has bitten, and each mends its own."""

import asyncio
from functools import partial

from tests.faults.catalogue import FAULTS
from tests.faults.trial import Fault


def _can_join(first, second):
    # Where the routes are relayed, each side of a partition has just one worker.
    needed = {None, first.part, "worker" if first.layout.is_relayed else None}
    return bool(first.part) and second.is_sudden and second.part not in needed


async def _overlap(first, second, rig, load):
    async def join():
        await load.is_holding.wait()
        await second.inject(rig, load)

    async with asyncio.TaskGroup() as both:
        both.create_task(join())
        await first.inject(rig, load)


def _pair(first, second):
    return Fault(
        f"{first.name}+{second.name}",
        f"`{first.name}` and `{second.name}` at once",
        first.layout,
        partial(_overlap, first, second),
        lambda error: first.excuses(error) or second.excuses(error),
        spares_calls=first.spares_calls and second.spares_calls,
    )


PAIRS = {
    pair.name: pair
    for pair in (_pair(a, b) for a in FAULTS.values() for b in FAULTS.values() if _can_join(a, b))
}
