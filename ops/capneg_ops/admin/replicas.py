"""Show and set how many servers of a cluster hold each stream."""

import asyncio
import contextlib
import logging
import time
from typing import Annotated, Final, NamedTuple

from msgspec import Meta
from nats.js.api import ConsumerConfig

from capneg_ops.admin.changes import change
from capneg_ops.admin.control import Control
from capneg_ops.jetstream import on_stream, stream_names
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_workers import NOTICES, STORE_TIMEOUT_SECONDS, Store, StreamReader

_log = logging.getLogger("capneg")

_PROBE: Final = "capneg-probe"
_LONGEST_WAIT: Final = 120
_STABLE_ROUNDS: Final = 3
_SNAPSHOT_SECONDS: Final = 2.5
"""NATS takes no snapshot within 2 s of its last."""


class StreamStatus(NamedTuple):
    stream: str
    messages: int
    bytes: int
    max_bytes: int
    replicas: int
    current: int
    """The replicas that are up to date."""


async def stream_statuses(store: Store) -> list[StreamStatus]:
    return [await _status(store, name) for name in await stream_names(store)]


async def check_replicas(store: Store, count: int, advice: str = "") -> None:
    """A lone NATS 2.9 accepts any count, and loses the stream's settings at its next start."""
    if count > 1 and not await _is_clustered(store):
        problem = f"{count} replicas need a cluster, and this NATS server is in none{advice}"
        raise InvalidInput(problem, code="store_refused")


async def _is_clustered(store: Store) -> bool:
    """JetStream names its cluster only for a stream, so an empty store gets one for a moment."""

    async def has_cluster(stream: str) -> bool:
        return bool(((await on_stream(store, "INFO", stream)).get("cluster") or {}).get("name"))

    if names := await stream_names(store):
        return any([await has_cluster(name) for name in names])
    await on_stream(store, "CREATE", _PROBE, {"name": _PROBE, "max_bytes": 1024})
    try:
        return await has_cluster(_PROBE)
    finally:
        await on_stream(store, "DELETE", _PROBE)


@change("store.replicas", "admin")
async def change_replicas(
    control: Control, count: Annotated[int, Meta(ge=1, le=5)]
) -> list[StreamStatus]:
    return await set_replicas(control.store, count)


async def set_replicas(store: Store, count: int) -> list[StreamStatus]:
    """Returns once every replica has caught up. If NATS cannot place them, nothing changes."""
    await check_replicas(store, count)
    before = {each.stream: each.replicas for each in await stream_statuses(store)}
    try:
        for name in before:
            await _update(store, name, count)
    except (InvalidInput, Unavailable):
        await _roll_back(store, before)
        raise
    updated, stable, is_compacted = time.monotonic(), 0, count == 1
    while (waited := time.monotonic() - updated) < _LONGEST_WAIT:
        is_compacted = is_compacted or (waited > _SNAPSHOT_SECONDS and await _compact(store))
        stable = stable + 1 if await _is_serving(store, count) else 0
        if stable >= _STABLE_ROUNDS and is_compacted:
            return await stream_statuses(store)
        await asyncio.sleep(0.25)
    if not all([await _is_placed(store, name, count) for name in before]):
        await _roll_back(store, before)
        raise Unavailable(f"NATS did not place {count} replicas", code="store_unavailable")
    # Copying a large stream takes longer than this waits, and going back would only undo it.
    problem = "some replicas have not caught up yet; `capneg store status` shows them"
    raise Unavailable(problem, code="store_unavailable")


async def _update(store: Store, name: str, count: int) -> None:
    config = (await on_stream(store, "INFO", name))["config"]
    if config["num_replicas"] != count:
        await on_stream(store, "UPDATE", name, config | {"num_replicas": count})


async def _compact(store: Store) -> bool:
    """Make the servers forget that the streams once had one replica.

    After a crash, NATS 2.9 replays the changes since its last snapshot. The server that held a
    stream alone then leads it beside the real leader, and acknowledges writes that no other has.
    Deleting a consumer makes every server take a snapshot.
    """
    with contextlib.suppress(Unavailable), store.reaching():
        config = ConsumerConfig(inactive_threshold=30, mem_storage=True, num_replicas=1)
        consumer = await store.jetstream.add_consumer(NOTICES, config)
        return await store.jetstream.delete_consumer(NOTICES, consumer.name)
    return False


async def _roll_back(store: Store, counts: dict[str, int]) -> None:
    for name, count in counts.items():
        try:
            await _update(store, name, count)
        except (InvalidInput, Unavailable) as error:
            _log.warning("%s could not be put back to %d replicas: %s", name, count, error)


async def _is_placed(store: Store, name: str, count: int) -> bool:
    cluster = (await on_stream(store, "INFO", name)).get("cluster") or {}
    return len(cluster.get("replicas") or []) + 1 >= count


async def _is_serving(store: Store, count: int) -> bool:
    """NATS calls replicas current while it still drops requests for want of a leader."""
    with contextlib.suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(2 * STORE_TIMEOUT_SECONDS):
            found = await stream_statuses(store)
            await store.prepare()
            for each in found:
                await StreamReader(store, each.stream).at(1)
            return all(each.current == count for each in found)
    return False


async def _status(store: Store, name: str) -> StreamStatus:
    info = await on_stream(store, "INFO", name)
    config, state, cluster = info["config"], info["state"], info.get("cluster") or {}
    followers = cluster.get("replicas") or []
    current = sum(bool(peer["current"]) and not peer.get("offline") for peer in followers)
    has_leader = bool(cluster.get("leader")) or not followers
    sizes = state["messages"], state["bytes"], config["max_bytes"]
    return StreamStatus(name, *sizes, config["num_replicas"], current + has_leader)
