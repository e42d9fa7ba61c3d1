"""Several archivers share the partitions."""

import asyncio
import time
from unittest import mock

import pytest

from capneg._readers import read_credentials
from capneg._tasks import end
from capneg_ops.admin import partitions
from capneg_ops.archive import cleanup
from capneg_ops.archive.archiver import Archiver
from capneg_ops.archive.storage import Storage
from capneg_ops.jetstream import update_stream
from capneg_schemas.credentials import ArchiverCredentials
from capneg_workers import AuditCapacity, History, JobClaim, signed_part
from tests.archive.support import archiver, bare_stack, check_history, negotiate_many, output
from tests.support.documents import needing, offering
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


async def test_each_partition_carries_its_own_grants_and_one_archiver_clears_them(
    stack, planner, coder
):
    await coder.advertise(offering(coder, "read_file", ttl="1d"))
    credentials = read_credentials(stack.folder / "archiver.creds", ArchiverCredentials)
    async with stack.store() as store:
        with mock.patch.object(partitions, "_NOTICE_MILLIS", 1000):
            since = await partitions.set_partitions(store, 2)
        await eventually(lambda: time.time() * 1000 > since)
        grants = [
            await planner.negotiate(coder.name, needing(planner) | {"ttl": ttl})
            for ttl in ["1m"] * 40 + ["5h"] * 30
        ]
        one, other = (
            Archiver(store, Storage(str(stack.folder / "archive")), credentials) for _ in range(2)
        )
        ledger, now = one.mover.ledger, time.time()
        for log in await ledger.history.logs():
            assert await one.mover.archive(log, (await log.in_stream())[-1], now)
            await one.mover.free(log, now)

        async def check_carried(expected):
            find = ledger.history.partitioning.partition_for
            found = [(signed_part(e).id, n) for n in (0, 1) async for e in ledger.read_carried(n)]
            assert sorted(found) == sorted([(each.id, await find(each.id)) for each in expected])

        await check_carried(grants)
        with mock.patch.object(cleanup, "free_carried", wraps=cleanup.free_carried) as clearing:
            await one.round()
            await other.round()
            assert [call.args[2] for call in clearing.call_args_list] == [0, 1]
        await check_carried(grants)
        with mock.patch("time.time", return_value=now + 7200):
            await other._clear_share()
        await check_carried(grants[40:])
    revoked = output(stack, "revoke", "--agent", planner.name)["revoked"]
    assert len(revoked) == 30
