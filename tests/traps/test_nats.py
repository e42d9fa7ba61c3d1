"""Known ways in which nats-py and JetStream lose a connection, a message or a reader."""

import asyncio
import itertools
import json
from unittest import mock

import nats.errors
import pytest
import uvloop
from msgspec.structs import replace
from nats.js import api

import capneg
from capneg._nats import Bus
from capneg_workers import INBOX, StreamReader
from tests.support.documents import needing, offering
from tests.support.relay import copy, relay_to
from tests.support.waiting import PATIENCE, eventually


async def silence(*_):
    await asyncio.Future()


async def test_a_connection_returns_through_a_balancer_that_had_no_server(stack):
    """A trap of nats-py: it gives up after 60 reconnections. Behind a load balancer, one has hung
    (https://github.com/nats-io/nats.py/issues/184). capneg reconnects without end."""
    attempts, lost, back = itertools.count(), asyncio.Event(), asyncio.Event()

    async def balance(from_server, to_client):
        attempt = next(attempts)
        if attempt == 0:
            copying = asyncio.create_task(copy(from_server, to_client))
            await lost.wait()
            copying.cancel()
        elif attempt == 1:
            await silence()
        # Until then it hangs up at once, more often than nats-py tries by default.
        elif attempt > 70:
            await copy(from_server, to_client)

    access, bus = stack.operator.store, Bus(on_return=back.set)
    async with relay_to(access.url, balance) as url:
        await bus.open(replace(access, url=url), name="test", inbox=INBOX)
        bus.options["reconnect_time_wait"] = 0
        try:
            await bus.request("$JS.API.INFO", b"", PATIENCE)
            lost.set()
            await asyncio.wait_for(back.wait(), PATIENCE)
            assert "streams" in json.loads((await bus.request("$JS.API.INFO", b"", PATIENCE)).data)
        finally:
            await bus.shut()


async def test_the_first_connection_gives_up_on_a_server_that_says_nothing(stack, planner):
    """A trap of nats-py: with no limit on attempts, the first connection waits for ever. capneg
    bounds the first one."""
    async with relay_to(stack.info["nats_url"], silence) as url, asyncio.timeout(PATIENCE):
        with pytest.raises(capneg.Unavailable, match="cannot reach NATS"):
            await stack.connect(planner.name, url=url)


async def test_a_tls_url_is_never_served_in_the_clear(stack, planner):
    """A trap of nats-py: TLS starts after a greeting in the clear, which may not offer it. capneg
    refuses to go on."""
    url = stack.info["nats_url"].replace("nats://", "tls://")
    with pytest.raises(capneg.Unavailable, match="secure connection not available"):
        await stack.connect(planner.name, url=url)


async def test_a_call_on_a_connection_that_went_stale_succeeds_once(stack, coder):
    """A trap of nats-py: what is sent on a stale connection is lost
    (https://github.com/nats-io/nats.py/issues/529). capneg retries under the same key."""
    (name,) = await stack.enrol("planner")
    connections = []

    async def go_stale(from_server, to_client):
        connections.append(to_client)
        while data := await from_server.read(1 << 16):
            if len(connections) == 1 and b".inbox." in data:
                to_client.write(b"-ERR 'Stale Connection'\r\n")
                return
            to_client.write(data)

    async with (
        relay_to(stack.info["nats_url"], go_stale) as url,
        stack.connect(name, url=url, timeout=30) as planner,
    ):
        grant = await planner.negotiate(coder.name, needing(planner))
    assert len(connections) == 2
    assert [record.grant_id for record in await stack.records(name)] == [grant.id]


async def test_a_call_that_failed_during_a_reconnection_is_not_sent_afterwards(stack, coder):
    """A trap of nats-py: what is sent during a reconnection is buffered, and a request that timed
    out still arrives. capneg buffers nothing, and gives each message a deadline."""
    (name,) = await stack.enrol("planner")
    connections, is_up = [], asyncio.Event()

    async def while_up(from_server, to_client):
        connections.append(to_client)
        await is_up.wait()
        await copy(from_server, to_client)

    is_up.set()
    async with (
        relay_to(stack.info["nats_url"], while_up) as url,
        stack.connect(name, url=url, timeout=30) as planner,
    ):
        is_up.clear()
        connections[0].close()
        await eventually(lambda: len(connections) > 1)
        with pytest.raises(capneg.Unavailable) as failure:
            await planner.negotiate(coder.name, needing(planner), timeout=0.2)
        is_up.set()
        grant = await planner.negotiate(coder.name, needing(planner))
    assert failure.value.code == "bus_unavailable"
    assert [record.grant_id for record in await stack.records(name)] == [grant.id]


async def test_what_a_lost_connection_had_not_sent_is_dropped(stack):
    stalled, cut, back = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def stall_once(from_client, to_server):
        if cut.is_set():
            await copy(from_client, to_server)
            return
        copying = asyncio.create_task(copy(from_client, to_server))
        await stalled.wait()
        copying.cancel()
        await cut.wait()

    access, subject = stack.operator.store, f"{INBOX}.late"
    sender, hearer = Bus(on_return=back.set), Bus()
    async with relay_to(access.url, copy, stall_once) as url:
        try:
            await sender.open(replace(access, url=url), name="test", inbox=INBOX)
            await hearer.open(access, name="test", inbox=INBOX)
            heard = await hearer.subscribe(subject)
            await hearer.flush()
            stalled.set()
            # More than the sockets hold, so that what follows stays in the client.
            for _ in range(40):
                await sender.publish(f"{INBOX}.filler", b"." * 500_000)
                await asyncio.sleep(0)
            await sender.publish(subject, b"late")
            cut.set()
            await asyncio.wait_for(back.wait(), PATIENCE)
            await sender.publish(subject, b"fresh")
            assert (await heard.next_msg(PATIENCE)).data == b"fresh"
        finally:
            await asyncio.gather(sender.shut(), hearer.shut())


def test_a_write_to_a_socket_that_was_just_reset_is_a_lost_connection(stack):
    """A trap of nats-py: on uvloop, a write to a socket that was just reset raises `RuntimeError`.
    capneg takes that for a lost connection."""

    async def write():
        bus = Bus()
        await bus.open(stack.operator.store, name="test", inbox=INBOX)
        try:
            # The state in which a reset leaves it: its flusher has died of the closed socket.
            bus._flusher_task.cancel()
            await asyncio.wait([bus._flusher_task])
            bus._transport._io_writer.transport.abort()
            with mock.patch.object(bus, "_process_op_err"):
                await asyncio.sleep(0)
                with pytest.raises(nats.errors.Error):
                    await bus.publish(f"{INBOX}.late", b"x")
        finally:
            await bus.shut()

    uvloop.run(write())


async def test_a_connection_that_stalls_with_megabytes_unsent_is_replaced(stack):
    """A trap of nats-py: before it reconnects, it waits until the old socket has sent all that it
    holds, which a stalled one never does. capneg aborts that socket."""
    connections, stalled, back = itertools.count(), asyncio.Event(), asyncio.Event()

    async def stall_the_first(from_client, to_server):
        copying = asyncio.create_task(copy(from_client, to_server))
        if next(connections) == 0:
            await stalled.wait()
            copying.cancel()
            await silence()
        await copying

    async def never_hang_up(from_server, to_client):
        await copy(from_server, to_client)
        await silence()

    access, bus = stack.operator.store, Bus(on_return=back.set)
    async with relay_to(access.url, never_hang_up, stall_the_first) as url:
        try:
            await bus.open(replace(access, url=url), name="test", inbox=INBOX)
            bus.options["ping_interval"] = 0.5
            stalled.set()
            for _ in range(40):
                await bus.publish(f"{INBOX}.filler", b"." * 500_000)
                await asyncio.sleep(0)
            await asyncio.wait_for(back.wait(), PATIENCE)
            assert "streams" in json.loads((await bus.request("$JS.API.INFO", b"", PATIENCE)).data)
        finally:
            await bus.shut()


async def test_headers_count_towards_the_size_of_a_message(stack):
    """A trap of nats-py: a payload and headers past the server's limit, or a very long reply
    subject, close the connection for good. `respond` echoes the sender's headers. capneg checks
    sizes, and echoes nothing."""
    async with stack.store() as store:
        bus, headers = store.bus, {"a": "b"}
        fits = b"x" * (bus.max_payload - len(b"NATS/1.0\r\na: b\r\n\r\n"))
        await bus.publish(subject := bus.new_inbox(), fits, headers=headers)
        for send in (bus.publish, bus.request):
            with pytest.raises(nats.errors.MaxPayloadError):
                await send(subject, fits + b"x", headers=headers)
        await bus.flush(PATIENCE)
        assert (bus.is_connected, bus.stats["reconnects"]) == (True, 0)


@pytest.mark.parametrize("passes", range(4))
async def test_a_request_that_is_cancelled_as_its_reply_arrives_is_cancelled(stack, passes):
    """A trap of nats-py: on Python 3.11, a request that is cancelled as its reply arrives returns
    the reply, and its task runs on. capneg raises the cancellation."""
    async with stack.store() as store:
        request = asyncio.create_task(store.bus.request("$JS.API.INFO", b"", PATIENCE))
        received = store.bus.stats["in_msgs"]
        while store.bus.stats["in_msgs"] == received:
            await asyncio.sleep(0)
        for _ in range(passes):
            await asyncio.sleep(0)
        was_running = request.cancel()
        await asyncio.wait([request])
        assert request.cancelled() == was_running


async def test_a_providers_slow_callback_holds_up_no_other(join, coder):
    """A trap of nats-py: a subscription's callbacks run one at a time
    (https://github.com/nats-io/nats.py/issues/447). No callback waits for the work."""
    planners, asked, all_asked = [await join("planner") for _ in range(3)], set(), asyncio.Event()

    async def approve(inquiry):
        asked.add(inquiry.requester)
        if len(asked) == len(planners):
            all_asked.set()
        return await all_asked.wait()

    await coder.advertise(offering(coder, "read_file"), approve=approve)
    grants = await asyncio.gather(*(p.negotiate(coder.name, needing(p)) for p in planners))
    assert {grant.holder for grant in grants} == asked


async def test_a_reader_whose_consumer_is_deleted_misses_nothing(stack):
    """A trap of JetStream: an ordered consumer stalls once the server has dropped it
    (https://github.com/nats-io/nats.py/issues/510). capneg goes on by direct look-ups."""
    async with stack.store() as store:
        jetstream, name, subject = store.jetstream, "a-test", "capneg-store.a-test"
        await jetstream.add_stream(name=name, subjects=[subject], storage=api.StorageType.MEMORY)
        try:
            for _ in range(600):
                await jetstream.publish(subject)
            read, deleted = [], 0
            async for entry in StreamReader(store, name).read(subject):
                read.append(entry.sequence)
                if entry.sequence == 100:
                    for consumer in await jetstream.consumers_info(name):
                        deleted += await jetstream.delete_consumer(name, consumer.name)
        finally:
            await jetstream.delete_stream(name)
    assert (read, deleted) == (list(range(1, 601)), 1)
