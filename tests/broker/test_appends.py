"""Each append of a group gets its own acknowledgement, refusal or timeout."""

import asyncio

import pytest
from nats.js.errors import APIError, NoStreamResponseError

from capneg_workers.store.appends import Appender

KEPT = "capneg-store.test.kept"


@pytest.fixture
async def bus(stack):
    async with stack.store() as store:
        config = {"name": "small", "subjects": [KEPT], "max_msg_size": 100}
        await store.jetstream.add_stream(**config)
        yield store.bus
        await store.jetstream.delete_stream("small")


async def test_appends_of_one_group_end_each_in_its_own_way(bus):
    await bus.subscribe(silent := bus.new_inbox())
    appender = Appender(bus, 1)
    writes = [(KEPT, b"1", "a"), (KEPT, b"2", "a"), (KEPT, b"3" * 200), (KEPT, b"4")]
    writes += [(bus.new_inbox(), b"5"), (silent, b"6")]
    results = await asyncio.gather(*(appender.append(*w) for w in writes), return_exceptions=True)
    first, repeat, refused, second, lost, late = results
    acks = [(each.seq, each.duplicate) for each in (first, repeat, second)]
    assert acks == [(1, False), (1, True), (2, False)]
    assert isinstance(refused, APIError)
    assert isinstance(lost, NoStreamResponseError)
    assert isinstance(late, TimeoutError)
