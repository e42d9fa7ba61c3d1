"""No cache gives a worker a value that is older than its TTL."""

import asyncio
from types import SimpleNamespace

import pytest

import capneg
from capneg_schemas.records import Approved
from capneg_workers.constants import MAX_STALE_SECONDS
from capneg_workers.store import ttl_cache
from capneg_workers.store.layout import APPROVALS
from capneg_workers.store.ttl_cache import TTL_SECONDS, AsyncTTLCache, BucketCache
from tests.support.documents import needing, offering


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(ttl_cache, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return now


async def test_a_values_age_counts_from_the_start_of_its_read_and_no_failure_prolongs_it(clock):
    values = [3, None, 1]

    async def read(key):
        clock[0] += TTL_SECONDS / 2
        if (value := values.pop()) is None:
            raise capneg.Unavailable("down")
        return value

    cache = AsyncTTLCache(read)
    assert TTL_SECONDS < MAX_STALE_SECONDS
    assert await asyncio.gather(cache.get("key"), cache.get("key")) == [1, 1]
    clock[0] = TTL_SECONDS - 0.001
    assert await cache.get("key") == 1
    clock[0] = TTL_SECONDS
    with pytest.raises(capneg.Unavailable):
        await cache.get("key")
    assert await cache.get("key") == 3


async def test_a_value_that_was_being_read_as_it_changed_is_not_kept():
    values, is_read = ["new", "old"], asyncio.Event()

    async def read(key):
        value = values.pop()
        await is_read.wait()
        return value

    held = AsyncTTLCache(read, 60)
    first = asyncio.create_task(held.get("key"))
    while len(values) == 2:
        await asyncio.sleep(0)
    held.forget("key")
    is_read.set()
    assert (await first, await held.get("key")) == ("old", "new")


@pytest.mark.parametrize("writes", [1, 9, 70], ids=["one", "past the history", "too many to read"])
async def test_a_buckets_cache_shows_each_write_after_the_ttl(stack, clock, writes):
    changed, same = await stack.enrol("changed", "same")
    async with stack.store() as store:
        reads = []

        async def read(key):
            reads.append(key)
            return (await store.load(APPROVALS, key, Approved))[0].pins

        for key in (changed, same):
            await store.put(APPROVALS, key, Approved({}))
        cache = BucketCache(store, APPROVALS, read)
        assert [await cache.get(key) for key in (changed, same)] == [{}, {}]
        for number in range(1, writes + 1):
            await store.put(APPROVALS, changed, Approved({"tool": str(number)}))
        clock[0] += TTL_SECONDS
        assert await cache.get(changed) == {"tool": str(writes)}
        assert await cache.get(same) == {}
    assert reads.count(same) == (1 if writes == 1 else 2)


async def test_a_repeated_request_sees_a_narrower_offer_and_a_withdrawal_at_once(planner, join):
    coder = await join("coder")
    await coder.advertise(offering(coder, "read_file", "write_file"))
    request = needing(planner) | {"want": {"tools": ["write_file"]}}

    async def repeat():
        return [await planner.negotiate(coder.name, request, timeout=5) for _ in range(12)]

    assert all(grant.decision.allows(tool="write_file") for grant in await repeat())
    await coder.advertise(offering(coder, "read_file"))
    assert not any(grant.decision.allows(tool="write_file") for grant in await repeat())
    await coder.close()
    with pytest.raises(capneg.Unavailable):
        await planner.negotiate(coder.name, request, timeout=0.3)


async def test_a_request_repeated_without_pause_is_refused_once_its_agent_is_held(
    stack, planner, coder
):
    is_held = False

    async def repeat():
        while True:
            was_held = is_held
            try:
                await planner.negotiate(coder.name, needing(planner))
            except capneg.Rejected:
                return
            assert not was_held
            await asyncio.sleep(0.02)

    repeating = asyncio.create_task(repeat())
    await asyncio.to_thread(stack.command, "revoke", "--agent", planner.name)
    is_held = True
    await repeating


@pytest.mark.parametrize(("is_forgotten", "last"), [(False, 2), (True, 3)])
async def test_a_busy_key_is_read_again_while_nobody_waits(clock, is_forgotten, last):
    reads, may_answer = [], asyncio.Event()

    async def read(key):
        reads.append(key)
        number = len(reads)
        if number == 2:
            await may_answer.wait()
        return number

    cache = AsyncTTLCache(read)
    assert await cache.get("key") == 1
    clock[0] = began = TTL_SECONDS - 0.001
    assert [await cache.get("key"), await asyncio.sleep(0), await cache.get("key")] == [1, None, 1]
    if is_forgotten:
        cache.forget("key")
    may_answer.set()
    clock[0] = TTL_SECONDS
    assert await cache.get("key") == last
    # The age of what was read ahead counts from the start of that read.
    clock[0] = began + TTL_SECONDS
    assert await cache.get("key") == 3
