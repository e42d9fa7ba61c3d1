"""The count of an agent's instances, and the pace of new ones."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from capneg import Unavailable
from capneg._client import joining
from capneg_ops.admin import census
from capneg_ops.admin.instances import end_instances
from capneg_schemas.instances import LONGEST_CREDENTIALS, MAX_INSTANCES
from capneg_workers import INSTANCES, instance_key, read_instances
from capneg_workers.store import instances
from tests.support.instances import fleet_of


@pytest.fixture
async def fleet(stack, tmp_path):
    async with fleet_of(stack, tmp_path) as found:
        yield found


def test_ended_processes_leave_room_for_a_fleet_and_its_gateways():
    ended = census._BURST + LONGEST_CREDENTIALS / census._SECONDS_APART
    assert ended + 2000 < MAX_INSTANCES < 10_000


async def test_a_join_reads_no_sibling_again(fleet, monkeypatch):
    name, read, decode = await fleet.agent("planner"), [], instances.as_instance
    monkeypatch.setattr(census, "_STALE_SECONDS", 0)
    monkeypatch.setattr(instances, "as_instance", lambda it: read.append(it) or decode(it))
    for _ in range(20):
        await fleet.admit(name)
    assert len(await fleet.control.census.live(name)) == len(read) == 20


async def test_a_busy_subject_is_slowed_and_keeps_no_other_out(fleet, monkeypatch):
    monkeypatch.setattr(census, "_BURST", 1)
    monkeypatch.setattr(census, "_SECONDS_APART", 0.2)
    name = await fleet.agent("planner")
    busy = [asyncio.create_task(fleet.admit(name, subject="script")) for _ in range(200)]
    await asyncio.wait(busy, return_when=asyncio.FIRST_COMPLETED)
    await fleet.admit(name, subject="pod")
    assert len(await fleet.control.census.live(name)) < 50
    for each in busy:
        each.cancel()
    await asyncio.gather(*busy, return_exceptions=True)


async def test_controllers_share_the_pace(stack, fleet, tmp_path, monkeypatch):
    for setting, value in {"_BURST": 2, "_SECONDS_APART": 600, "_LONGEST_WAIT": 0.1}.items():
        monkeypatch.setattr(census, setting, value)
    name = await fleet.agent("planner")
    first = await fleet.join(name)
    await fleet.admit(name)
    async with fleet_of(stack, tmp_path) as other:
        with pytest.raises(Unavailable, match="join too often"):
            await other.admit(name)
        await other.admit(name, only_provider="gateway")
    await fleet.renew(first)


async def lapse(store, agent):
    for each in await read_instances(store, agent):
        lapsed = replace(each, expires_at=int(time.time()) - 1)
        await store.put(INSTANCES, instance_key(agent, each.id), lapsed)


async def test_jobs_that_hold_no_place_do_not_slow_the_next(fleet, monkeypatch):
    settings = {"_BURST": 2, "_SECONDS_APART": 600, "_STALE_SECONDS": 0}
    for setting, value in settings.items():
        monkeypatch.setattr(census, setting, value)
    name = await fleet.agent("planner")
    for _ in range(5):
        await fleet.admit(name)
        await lapse(fleet.control.store, name)
    assert len(await read_instances(fleet.control.store, name)) == 5


async def test_a_join_waits_long_enough_to_hear_of_the_pace(monkeypatch):
    async def attempt(_, seconds):
        return seconds

    monkeypatch.setattr(joining.Joiner, "_attempt", attempt)
    assert await joining.Joiner(None).join(10) > census._LONGEST_WAIT


async def test_a_removal_rewrites_no_lapsed_instance(fleet):
    name, store = await fleet.agent("planner"), fleet.control.store
    await fleet.admit(name)
    await lapse(store, name)
    await fleet.admit(name)
    await end_instances(fleet.control, name)
    assert [bool(each.ended_at) for each in await read_instances(store, name)] == [False, True]
