"""How many servers hold each stream."""

import asyncio
import contextlib
import time
from typing import Final, NamedTuple

from capneg_ops.streams.api import on_stream, stream_names
from capneg_schemas.errors import Unavailable
from capneg_workers.log import Log
from capneg_workers.store import PATIENCE_SECONDS, Store

_LONGEST_WAIT: Final = 120
_CALM_ROUNDS: Final = 3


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
    deadline, calm = time.monotonic() + _LONGEST_WAIT, 0
    while time.monotonic() < deadline:
        calm = calm + 1 if await _is_serving(store, count) else 0
        if calm == _CALM_ROUNDS:
            return await statuses(store)
        await asyncio.sleep(0.25)
    problem = "some replicas have not caught up yet; `capneg store status` shows them"
    raise Unavailable(problem, code="store_unavailable")


async def _is_serving(store: Store, count: int) -> bool:
    """NATS calls replicas current while it still drops requests for want of a leader."""
    with contextlib.suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(2 * PATIENCE_SECONDS):
            found = await statuses(store)
            await store.prepare(may_upgrade=False)
            for each in found:
                await Log(store, each.stream).at(1)
            return all(each.current == count for each in found)
    return False


async def _status(store: Store, name: str) -> Status:
    info = await on_stream(store, "INFO", name)
    config, state, cluster = info["config"], info["state"], info.get("cluster") or {}
    followers = cluster.get("replicas") or []
    current = sum(bool(peer["current"]) and not peer.get("offline") for peer in followers)
    has_leader = bool(cluster.get("leader")) or not followers
    sizes = state["messages"], state["bytes"], config["max_bytes"]
    return Status(name, *sizes, config["num_replicas"], current + has_leader)
