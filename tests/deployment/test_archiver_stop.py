"""The archiver stops when it is told to."""

import asyncio
import contextlib
from unittest import mock

from capneg._readers import read_credentials
from capneg._tasks import end
from capneg_ops.archive.archiver import Archiver, run_archiver
from capneg_schemas.credentials import ArchiverCredentials
from tests.deployment.servers import HOST


async def test_a_cancellation_that_a_library_swallows_still_stops_it(site):
    async def swallowing(_):
        if not is_working.is_set():
            is_working.set()
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

    port, redis = site.ports(2)
    site.set_up(f"nats://{HOST}:{port}", f"redis://{HOST}:{redis}")
    site.nats(port)
    site.stack.command("store", "status")
    credentials = read_credentials(site.stack.folder / "archiver.creds", ArchiverCredentials)
    is_working = asyncio.Event()
    with mock.patch.object(Archiver, "round", swallowing):
        task = asyncio.create_task(run_archiver(credentials, str(site.folder / "archive"), []))
        try:
            await asyncio.wait_for(is_working.wait(), 30)
            task.cancel()
            await asyncio.wait([task], timeout=10)
            assert task.cancelled()
        finally:
            await end(task)
