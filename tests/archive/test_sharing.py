"""Several archivers share the partitions."""

import asyncio
import time
from unittest import mock

import pytest

from capneg._tasks import end
from capneg_ops.admin import partitions
from capneg_ops.jetstream import update_stream
from capneg_workers import AuditCapacity, History, JobClaim
from tests.archive.support import archiver, bare_stack, check_history, negotiate_many
from tests.support.waiting import eventually, until


@pytest.fixture
def stack(tmp_path):
    with bare_stack(tmp_path) as running:
        yield running


async def test_a_partition_is_left_to_the_archiver_that_has_it_until_that_stops(
    stack, planner, coder
):
    async with stack.store() as store:
        with mock.patch.object(partitions, "_NOTICE_MILLIS", 1000):
            since = await partitions.set_partitions(store, 2)
        await eventually(lambda: time.time() * 1000 > since)
        await negotiate_many(planner, coder, 200)
        first, second = await History(store).logs()
        for log in first, second:
            used = (await AuditCapacity.of(store, log.name)).used
            await update_stream(store, log.name, max_bytes=int(3.5 * used))

        async def has_moved(log):
            return (await log.in_stream()).start > log.origin + 1

        began = asyncio.Event()

        async def be_busy():
            began.set()
            await asyncio.Event().wait()

        claim = JobClaim(store, f"archive.{first.name}")
        other = asyncio.create_task(claim.run(be_busy))
        await began.wait()
        with archiver(stack):
            await until(lambda: has_moved(second))
            assert not await has_moved(first)
            await end(other)
            await until(lambda: has_moved(first))
            check_history(stack, 200)
