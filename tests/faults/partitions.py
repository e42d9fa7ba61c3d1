"""The NATS node that leads the streams is cut off from the other two, and later joins them again.

The first node has a worker, the archiver, the provider and two requesters. The second has a worker
and a requester, and the third has nobody.
"""

import asyncio
import contextlib
import time
from functools import partial

from capneg_ops.admin.replicas import stream_statuses
from capneg_workers import AGENTS, CONFIG, DECISIONS, REVOCATIONS, stream_of
from tests.faults.rig import RELAYED
from tests.faults.trial import Fault
from tests.support.waiting import PATIENCE, until

_LED = (REVOCATIONS, stream_of(CONFIG), stream_of(AGENTS), DECISIONS)
"""All that a guard's confirmation reads, so that the node could answer it alone, and the audit."""


async def isolate_leader(has_worker, rig, load):
    node = rig.nats[1 if has_worker else 2]
    if has_guard := has_worker or load.rng.random() < 0.5:
        await load.add_guard("minority", rig.url_of(node))
    kept = await load.grant()
    await until(lambda: rig.on_store(partial(_is_led_by, node)), 2 * PATIENCE)

    async def is_unconfirmed():
        return {each.guard: each.verdict for each in load.check(kept)}["minority"] == "unconfirmed"

    await load.burst()
    with _cut([relay for pair, relay in rig.routes.items() if node in pair]):
        began = time.monotonic()
        # Acknowledged by the majority, as soon as that has a leader.
        await load.revoke(kept)
        if has_guard:
            await until(is_unconfirmed)
        await load.hold()
        if has_guard:
            load.history.cut_off["minority"] = began, time.monotonic()
    await load.resume()
    await until(lambda: rig.on_store(_is_whole), 2 * PATIENCE)


@contextlib.contextmanager
def _cut(relays):
    for relay in relays:
        relay.cut()
    try:
        yield
    finally:
        for relay in relays:
            relay.mend()


async def _is_whole(store):
    return all(each.current == each.replicas for each in await stream_statuses(store))


async def _is_led_by(node, store):
    """Any other leader is asked to step down, which passes the lead to one of its peers."""

    async def leads(stream):
        with store.reaching():
            leader = (await store.jetstream.stream_info(stream)).cluster.leader
            if leader and leader != f"n{node}":
                await store.bus.request(f"$JS.API.STREAM.LEADER.STEPDOWN.{stream}", b"", 2)
        return leader == f"n{node}"

    return all(await asyncio.gather(*map(leads, _LED)))


PARTITIONS = [
    Fault(name, title, RELAYED, partial(isolate_leader, has_worker), part="nats")
    for name, title, has_worker in (
        ("leader-cut", "The leading NATS node is cut off, with no worker", False),
        ("leader-and-worker-cut", "It is cut off with a worker, a guard and a requester", True),
    )
]
