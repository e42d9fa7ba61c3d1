"""The disk under `capneg up` fills, and later has room again. Nobody restarts anything."""

import asyncio
import contextlib
import json
import os
import shutil

from capneg_workers import stored_epochs
from tests.faults.history import Loss
from tests.faults.trial import Fault
from tests.faults.up_rig import SMALL_DISK
from tests.faults.workload import POLICY
from tests.support.waiting import eventually, until

_WITHIN_THE_RESERVE = 12 << 20
"""Less than the workers keep free of this disk, and more than `up` calls full."""
_UNAVAILABLE = 3


@contextlib.contextmanager
def _filled(rig, leaving):
    """The stack writes and frees meanwhile, so it yields what fills the disk again."""
    filler = rig.stack.folder.parent / "filler"

    def fill():
        with filler.open("ab") as file, contextlib.suppress(OSError):
            if (more := shutil.disk_usage(filler).free - leaving) > 0:
                os.posix_fallocate(file.fileno(), file.tell(), more)
        return shutil.disk_usage(filler).free <= leaving

    try:
        yield fill
    finally:
        filler.unlink(missing_ok=True)


async def fill_disk(rig, load):
    """At once, so that the reserve stops nothing in time."""
    history, before = load.history, len(rig.log.read_text())
    # Longer than the room that a file may have left in its last page.
    idle = [{"name": f"idle-{n}", "match": {"requester": "nobody"}} for n in range(200)]
    policy = json.dumps({"rules": [*POLICY["rules"], *idle]})
    told = ["no answer"]

    async def names_the_disk():
        await eventually(fill)
        told.append(str((await load.negotiate(timeout=3, is_probe=True)).error))
        return "the disk" in told[-1]

    with _filled(rig, 0) as fill:
        await eventually(fill)
        await load.failure("store_unavailable", "timeout", "bus_unavailable")
        await eventually(fill)
        said = await asyncio.to_thread(
            rig.stack.cli, "policy", "set", "-", input=policy, code=_UNAVAILABLE
        )
        await load.hold()
        # A worker needs a few seconds to learn the cause. The checker judges the last error.
        with contextlib.suppress(TimeoutError):
            await until(names_the_disk)
        history.about_the_disk += [told[-1], said.stderr, rig.log.read_text()[before:]]
    await load.resume()
    # A full disk may lose writes, if the store then says so.
    history.epochs = (await rig.on_store(stored_epochs)).epochs
    for epoch in history.new_epochs[:1]:
        moment = epoch.began / 1000 - history.unix(0)
        history.losses.append(Loss(moment, moment, "a full disk"))


async def reach_reserve(rig, load):
    """Nothing is granted, and revoking goes on."""
    kept = await load.grant()

    async def is_refused():
        return (await load.negotiate(timeout=1, is_probe=True)).has_failed

    with _filled(rig, _WITHIN_THE_RESERVE) as fill:
        await eventually(fill)
        await until(is_refused)
        load.history.about_the_disk.append(str(await load.failure("store_unavailable")))
        await load.revoke(kept)
        await load.hold()
    await load.resume()


DISK_FAULTS = [
    Fault("disk-low", "The disk is down to its reserve", SMALL_DISK, reach_reserve),
    Fault("disk-full", "The disk is full", SMALL_DISK, fill_disk),
]
