"""Holders learn that a new epoch voids their grants, even those that the store has lost."""

import asyncio
import contextlib
import shutil
import time

import pytest

import capneg
from capneg._client import unverified_claims
from capneg_schemas.records import Epoch, Epochs
from capneg_schemas.wire import Cursor
from capneg_workers import CONFIG, Registry
from capneg_workers.store.registry import EPOCHS
from tests.deployment.servers import agree, stop
from tests.recovery.deployment import Deployment, next_grant
from tests.support.documents import needing
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.environment


async def begin_epoch(stack):
    async with stack.store() as store:
        known, now = await Registry(store).epochs(), int(time.time() * 1000)
        epoch = Epoch(known.current + 1, now, now, "a test")
        await store.put(CONFIG, EPOCHS, Epochs((*known.epochs, epoch)))


class Listener(list):
    def __init__(self, agent):
        self._task = asyncio.create_task(self._listen(agent.events()))

    async def _listen(self, events):
        async for event in events:
            self.append((event.type, event.grant_id))

    async def hears(self, kind, grant):
        async def has_heard():
            return (kind, grant.id) in self

        await until(has_heard)


async def test_a_grant_whose_record_is_lost_is_replaced_and_said_to_be_revoked_once(site):
    deployment = Deployment(site)
    data, copy = site.folder / f"data-{deployment.nats}", site.folder / "copy"

    def restart(meanwhile):
        for port in (deployment.workers[-1], deployment.nats):
            stop(site.processes[port])
        meanwhile()
        site.start(deployment.nats, *site.processes[deployment.nats].args)

    def go_back():
        shutil.rmtree(data)
        copy.rename(data)

    deployment.add_worker()
    async with site.pair() as (planner, coder):
        listeners = Listener(planner), Listener(coder)
        kept = await agree(planner, coder)
        await asyncio.to_thread(restart, lambda: shutil.copytree(data, copy))
        await asyncio.to_thread(deployment.add_worker)
        # They take the listeners' cursors past the sequences that come after the loss.
        for _ in range(5):
            await planner.revoke(await agree(planner, coder))
        async with planner.lease(coder.name, needing(planner) | {"ttl": 3600}) as lease:
            lost = lease.grant
            for each in listeners:
                await each.hears("agreed", lost)
            await asyncio.to_thread(restart, go_back)
            await begin_epoch(site.stack)
            await asyncio.to_thread(deployment.add_worker)

            fresh = await next_grant(lease, lost)
            for each in listeners:
                await each.hears("renewed", fresh)
                await each.hears("revoked", lost)
                await each.hears("revoked", kept)
                assert ("revoked", fresh.id) not in each
            await coder.revoke(last := await lease.current())
            assert isinstance(await asyncio.wait_for(lease.wait(), PATIENCE), capneg.Denied)
        for each in listeners:
            await each.hears("revoked", last)
            assert len(set(each)) == len(each)


async def test_a_cursor_from_before_the_loss_misses_no_later_event(deployment):
    async with deployment.site.pair() as (planner, coder):
        events = planner.events()
        await agree(planner, coder)
        cursor = Cursor.parse((await anext(events)).cursor)
        await begin_epoch(deployment.stack)

        async def of_the_new_epoch():
            grant = await agree(planner, coder)
            return unverified_claims(grant.token).digests.epoch and grant

        grant = await until(of_the_new_epoch)
        # As if the store had lost a hundred decisions that this cursor has passed.
        ahead = str(cursor._replace(decision=cursor.decision + 100))

        async def is_heard():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(2):
                    return await anext(
                        each
                        async for each in planner.events(after=ahead)
                        if each.grant_id == grant.id
                    )

        assert (await until(is_heard)).type == "agreed"
