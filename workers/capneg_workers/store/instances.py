"""The instances of agents. The controller writes them, and workers only read.

An entry leaves its bucket a day after it was last written, long after its credentials expired.
"""

import time
from collections.abc import AsyncGenerator
from typing import Final

from capneg_schemas.encoding import decode_stored
from capneg_schemas.instances import LONGEST_CREDENTIALS, Instance
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import INSTANCES, stream_of
from capneg_workers.store.streams import EntryDecoder, StreamEntry, StreamReader

_CLOCK_MARGIN: Final = 120


def instance_key(agent: str, instance: str) -> str:
    return f"{agent}.{instance}"


def in_key(address: str) -> str:
    """A bucket's key cannot have a tilde."""
    return address.replace("~", "=")


def as_instance(entry: StreamEntry) -> Instance:
    return decode_stored(entry.data, Instance, entry.subject)


async def read_instances(store: Store, agent: str = "*", *, live: bool = False) -> list[Instance]:
    """Of one agent or of all. Unless `live`, also those that lapsed or ended in the last day."""
    latest = {each.address: each async for each, _ in instances_after(store, agent, 0, live=live)}
    return [each for each in latest.values() if each.is_live(time.time()) or not live]


async def instances_after(
    store: Store, agent: str, sequence: int, *, live: bool = True
) -> AsyncGenerator[tuple[Instance, bool], None]:
    """Each write since, and whether the instance had then just joined.

    With `live`, a read from the start skips what is too old to be live.
    """
    stream, decoder = (
        StreamReader(store, stream_of(INSTANCES)),
        EntryDecoder(as_instance, INSTANCES),
    )
    if live and not sequence:
        sequence = await stream.last_before(time.time() - LONGEST_CREDENTIALS - _CLOCK_MARGIN)
    async for entry in stream.read(f"$KV.{INSTANCES}.{instance_key(agent, '*')}", sequence):
        if instance := decoder.read(entry):
            yield instance, entry.time - instance.joined_at < _CLOCK_MARGIN
