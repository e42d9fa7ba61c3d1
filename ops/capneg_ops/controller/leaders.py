"""Spread the leaders of the audit's partitions over a NATS cluster.

NATS leaves a leader where it was elected, so a server that comes back leads nothing. Before 2.11 a
leader that steps down cannot name its successor, so it may take several tries to reach a server.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Final

from capneg._token_bucket import TokenBucket
from capneg_ops.jetstream import Json, on_stream
from capneg_schemas.errors import Error
from capneg_workers import DECISIONS, GRANTS, JobClaim, Partitioning, Store, in_partition

_LOOK_SECONDS: Final = 5
_ELECTION_SECONDS: Final = 0.5
_MOST_TRIES: Final = 128
"""And then one a minute, as each holds up a partition's writes for a moment."""

_log = logging.getLogger("capneg.controller")


async def keep_leaders_spread(store: Store) -> None:
    claim, partitioning = JobClaim(store, "leaders"), Partitioning(store)
    tries = TokenBucket(1 / 60, _MOST_TRIES)
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        with contextlib.suppress(Error):
            if len(await partitioning.streams()) > 1 and await next_to_step_down(store):
                await claim.run(lambda: _spread(store, tries))


async def next_to_step_down(store: Store) -> str | None:
    """Decisions and carried grants are each spread by themselves, as their loads differ."""
    partitions = range(len(await Partitioning(store).streams()))
    for first in (DECISIONS, GRANTS):
        names = [in_partition(first, partition) for partition in partitions]
        infos = await asyncio.gather(*(on_stream(store, "INFO", name) for name in names))
        groups = {name: info.get("cluster") or {} for name, info in zip(names, infos, strict=True)}
        if name := most_crowded(groups):
            return name
    return None


def most_crowded(groups: Mapping[str, Json]) -> str | None:
    """The stream whose leader leads the most, if that is two more than a follower of it does.

    `groups` has NATS's `cluster` of each. None is named during an election, nor one with a follower
    that is away or behind: it could be left without a leader for seconds.
    """
    if not all(group.get("leader") for group in groups.values()):
        return None
    led = Counter(group["leader"] for group in groups.values())
    for name in sorted(groups, key=lambda name: -led[groups[name]["leader"]]):
        followers, count = groups[name].get("replicas") or [], led[groups[name]["leader"]]
        is_whole = all(each["current"] and not each.get("offline") for each in followers)
        if is_whole and any(led[each["name"]] + 2 <= count for each in followers):
            return name
    return None


async def _spread(store: Store, tries: TokenBucket) -> None:
    while (name := await next_to_step_down(store)) and tries.take():
        _log.info("asking the leader of %s to step down, as its server leads too many", name)
        await on_stream(store, "LEADER.STEPDOWN", name)
        await asyncio.sleep(_ELECTION_SECONDS)
