"""NATS is killed, and comes back with an earlier state of one, several or all of its streams."""

import asyncio
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

from capneg_workers import CALLS, CONFIG, DECISIONS, DOCUMENTS, REVOCATIONS, stream_of
from tests.faults.blocks import size_through_first
from tests.faults.history import Loss
from tests.faults.rig import PLAIN
from tests.faults.trial import Fault
from tests.faults.up_rig import UP
from tests.support.processes import frozen
from tests.support.proxy import proxy_to
from tests.support.waiting import eventually

_ALWAYS_WRITTEN = (DECISIONS, REVOCATIONS, stream_of(CONFIG), stream_of(DOCUMENTS))
_LESS_THAN_A_MESSAGE = 30
"""In bytes."""


def put_back(copy, stream, _):
    """With its consumers, as from a backup."""
    shutil.rmtree(stream)
    shutil.copytree(copy, stream)


def truncate(copy, stream, rng):
    """As a power cut can: the indexes and consumers reached the disk, and the last messages did
    not. A block that is new or was written anew keeps none, and a write may be torn.

    NATS 2.9 serves wrong messages from a block that ends before the last purge. At its real size a
    log is purged only of what has long been on disk, so the cut lies after that.
    """
    for block in sorted(stream.glob("msgs/*.blk")):
        earlier, data = copy / "msgs" / block.name, block.read_bytes()
        kept = earlier.read_bytes() if earlier.exists() else b""
        size = len(kept) if data.startswith(kept) else 0
        if stream.name in (DECISIONS, CALLS):
            size = max(size, size_through_first(block))
        torn = rng.choice((0, rng.randrange(_LESS_THAN_A_MESSAGE)))
        block.write_bytes(data[: size + torn])


async def lose_tails(ways, kills_all, rig, load, chosen=None):
    """The seed chooses the streams, unless they are given."""
    (streams,) = rig.data.glob("jetstream/*/streams")
    rng, way = load.rng, load.rng.choice(ways)
    late = await load.closing.enter_async_context(proxy_to(rig.nats_url))
    await load.add_guard("late", late.url)
    with tempfile.TemporaryDirectory(dir=rig.folder) as folder:
        with frozen(rig.nats_pid):
            copy = Path(shutil.copytree(streams, Path(folder) / "streams"))
        await _write_tails(rig, load)
        every = sorted(each.name for each in copy.iterdir())
        # A cut may take from the decisions no more than the witnesses have yet to see.
        one = rng.choice([s for s in _ALWAYS_WRITTEN if (s, way) != (DECISIONS, truncate)])
        chosen = chosen or sorted({one, *rng.sample(every, rng.choice((0, 4, len(every))))})
        late.cut()
        await load.burst()
        await rig.kill_all() if kills_all else rig.kill(rig.nats[0])
        killed = time.monotonic()
        for name in chosen:
            way(copy / name, streams / name, rng)
    await load.hold()
    what = f"{way.__name__}: {'all' if chosen == every else ', '.join(chosen)}"
    load.history.losses.append(Loss(killed, time.monotonic(), what))
    restarting = rig.restart_all() if kills_all else rig.restart(rig.nats[0])
    await asyncio.gather(restarting, load.add_guard("early", rig.nats_url))
    await load.resume()
    # The late guard returns only when the sequences that it has seen are used again.
    await load.revoke_by_policy()
    late.mend()


async def _write_tails(rig, load):
    """Returns once the witnesses have seen them: a loss of what none has seen leaves no trace."""

    async def ends(store):
        with store.reaching():
            infos = [await store.jetstream.stream_info(name) for name in _ALWAYS_WRITTEN]
        return {info.config.name: info.state.last_seq for info in infos}

    await load.revoke(await load.grant())
    await load.revoke_by_policy()
    written = await rig.on_store(ends)
    await eventually(lambda: all(rig.witnessed().get(n, 0) >= end for n, end in written.items()))


LOST_TAILS = [
    Fault(name, title, layout, partial(lose_tails, ways, kills_all), part=part)
    for name, title, layout, ways, kills_all, part in (
        ("tails-cut", "NATS loses the tails of streams", PLAIN, [truncate], False, "nats"),
        ("tails-copy", "NATS gets earlier copies of streams", PLAIN, [put_back], False, "nats"),
        (
            "tails-all-killed",
            "Everything is killed, and streams go back",
            PLAIN,
            [truncate, put_back],
            True,
            None,
        ),
        (
            "tails-up-killed",
            "All of `up` is killed, and streams go back",
            UP,
            [truncate, put_back],
            True,
            None,
        ),
    )
]
