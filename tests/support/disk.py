"""Tell the workers of a disk that does not exist."""

import contextlib
import time

from capneg_schemas.records import ArchiverStatus
from capneg_workers.store.layout import STATUS
from tests.support.processes import frozen
from tests.support.stack import read_metrics
from tests.support.waiting import eventually

MIB = 1 << 20


def without_archiver(stack):
    """So that it overwrites no status, and moves nothing out of the streams."""
    pid = stack.info["pids"].get("archiver")
    return frozen(pid) if pid else contextlib.nullcontext()


async def report_disk(stack, free, total=100_000 * MIB, *, age=0, error=None):
    """Returns once every worker has read it. `free` must differ from the last report's."""
    status = ArchiverStatus(int(time.time()) - age, "archive", "/the/disk", free, total, error)
    async with stack.store() as store:
        await store.put(STATUS, "archiver", status)

    def has_read(url):
        metrics = read_metrics(url)
        if age:
            return metrics["capneg_archiver_age_seconds",] >= age
        return metrics["capneg_disk_free_bytes",] == free

    await eventually(lambda: all(map(has_read, stack.info["metrics_urls"])))
