"""How many servers hold each stream."""

import asyncio
import time
from typing import Final, NamedTuple

from capneg_ops.streams.api import on_stream, stream_names
from capneg_schemas.errors import Unavailable
from capneg_workers.store import Store

_LONGEST_WAIT: Final = 120


class Status(NamedTuple):
    stream: str
    messages: int
    bytes: int
    max_bytes: int
    replicas: int
    current: int
    """The replicas that are up to date."""


async def statuses(store: Store) -> list[Status]:
    return [await _status(store, name) for name in await stream_names(store)]


async def set_replicas(store: Store, count: int) -> list[Status]:
    """Returns once every replica has caught up."""
    for name in await stream_names(store):
        config = (await on_stream(store, "INFO", name))["config"]
        if config["num_replicas"] != count:
            await on_stream(store, "UPDATE", name, config | {"num_replicas": count})
    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline:
        found = await statuses(store)
        if all(each.current == count for each in found):
            return found
        await asyncio.sleep(0.25)
    problem = "some replicas have not caught up yet; `capneg store status` shows them"
    raise Unavailable(problem, code="store_unavailable")


async def _status(store: Store, name: str) -> Status:
    info = await on_stream(store, "INFO", name)
    config, state, cluster = info["config"], info["state"], info.get("cluster") or {}
    followers = cluster.get("replicas") or []
    current = sum(bool(peer["current"]) and not peer.get("offline") for peer in followers)
    has_leader = bool(cluster.get("leader")) or not followers
    sizes = state["messages"], state["bytes"], config["max_bytes"]
    return Status(name, *sizes, config["num_replicas"], current + has_leader)
