"""Spread the decisions over several streams, each with its own leader in a cluster."""

from typing import Annotated

from msgspec import Meta

from capneg._clock import now_millis
from capneg_ops.admin.changes import change
from capneg_ops.admin.control import Control
from capneg_ops.jetstream import on_stream, stream_names
from capneg_schemas.records import Partitions
from capneg_schemas.wire import CLOCK_SKEW_SECONDS
from capneg_workers import CONFIG, DECISIONS, GRANTS, PARTITIONS, Store, in_partition, subjects_of

_NOTICE_MILLIS = (2 * CLOCK_SKEW_SECONDS + 2) * 1000
"""By then every worker knows, however far an agent's clock is ahead and this one behind."""


@change("store.partitions", "admin")
async def change_partitions(control: Control, count: Annotated[int, Meta(ge=1, le=64)]) -> int:
    return await set_partitions(control.store, count)


async def set_partitions(store: Store, count: int) -> int:
    """Returns the Unix millisecond from which it applies. Every stream stays readable."""
    present = await stream_names(store)
    # The decisions last, as a repair counts the partitions by them.
    for first in (GRANTS, DECISIONS):
        config = (await on_stream(store, "INFO", first))["config"]
        for partition in range(1, count):
            if (name := in_partition(first, partition)) not in present:
                own = {"name": name, "subjects": subjects_of(name), "deny_purge": False}
                await on_stream(store, "CREATE", name, config | own)
                await store.sync(name)

    def stepped(held: Partitions | None) -> Partitions:
        steps = held.steps if held else ()
        since, current = steps[-1] if steps else (0, 1)
        step = max(since + 1, now_millis() + _NOTICE_MILLIS), count
        return Partitions(steps if current == count else (*steps, step))

    stored, _ = await store.edit(CONFIG, PARTITIONS, Partitions, stepped)
    return stored.steps[-1][0] if stored and stored.steps else 0
