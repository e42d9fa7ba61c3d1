"""The instances of agents. The controller writes them, and workers only read.

An entry leaves its bucket a day after it was last written, long after its credentials expired.
"""

import time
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
    stream, now = StreamReader(store, stream_of(INSTANCES)), time.time()
    after = await stream.last_before(now - LONGEST_CREDENTIALS - _CLOCK_MARGIN) if live else 0
    decoder = EntryDecoder(as_instance, INSTANCES)
    entries = stream.read(f"$KV.{INSTANCES}.{instance_key(agent, '*')}", after)
    latest = {entry.subject: decoder.read(entry) async for entry in entries}
    return [each for each in latest.values() if each and (each.is_live(now) or not live)]
