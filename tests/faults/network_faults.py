"""Messages go astray, on the agents' links to NATS and on the workers' alike."""

import contextlib
from functools import partial

from tests.faults.rig import PROXIED
from tests.faults.trial import Fault, no_error
from tests.support.waiting import eventually, until

_LONGEST_DELAY = 3
"""Longer than a client waits before it asks again, and than a worker waits for JetStream."""


async def meddle(share, delays, rig, load):
    with contextlib.ExitStack() as stack:
        for link in rig.links.values():
            stack.enter_context(link.meddling(load.rng, share, partial(delays, load.rng)))
        await load.hold()
        await eventually(lambda: all(link.meddled >= 3 for link in rig.links.values()))
    await load.resume()


async def cut(name, rig, load):
    """Neither end is told. The strict guard must notice, unless only requesters are cut off."""
    kept = await load.negotiate(is_probe=True)

    async def is_unconfirmed():
        return "unconfirmed" in [check.verdict for check in load.check(kept)]

    rig.links[name].cut()
    try:
        await (load.failure("timeout") if name == "requesters" else until(is_unconfirmed))
        await load.hold()
    finally:
        rig.links[name].mend()
    await load.resume()


def _late(rng):
    return [rng.uniform(0, _LONGEST_DELAY)]


def _thrice(rng):
    return [0, 0, rng.uniform(0, 1)]


_of_links = partial(Fault, part="link")

NETWORK_FAULTS = [
    _of_links("lost", "5% of messages are lost", PROXIED, partial(meddle, 0.05, lambda _: [])),
    _of_links("delayed", "10% are delayed by up to 3 s", PROXIED, partial(meddle, 0.1, _late)),
    _of_links(
        "duplicated", "30% arrive three times", PROXIED, partial(meddle, 0.3, _thrice), no_error
    ),
    _of_links("requesters-cut", "The requesters' link is cut", PROXIED, partial(cut, "requesters")),
    _of_links("provider-cut", "The provider's link is cut", PROXIED, partial(cut, "provider")),
    _of_links("workers-cut", "The workers' link is cut", PROXIED, partial(cut, "workers")),
]
