"""A worker's parts in the test's own process, so that one step can be held up or made to fail."""

import asyncio
import contextlib
import json

import pytest
from nats.aio.msg import Msg
from opentelemetry.sdk.resources import Resource

import capneg
from capneg._nats import Bus
from capneg._readers.credentials import read_credentials
from capneg_schemas.credentials import WorkerCredentials
from capneg_workers.server.http import PROBE_INBOX
from capneg_workers.services.clock import ClockMonitor
from capneg_workers.store.audit import AuditWriter
from capneg_workers.store.grants import Ledger
from capneg_workers.store.jetstream import Store, open_store
from capneg_workers.store.keys import Keyring
from capneg_workers.store.layout import DOCUMENTS
from capneg_workers.store.redis import RedisStore, open_redis
from capneg_workers.telemetry.metrics import Metrics
from capneg_workers.telemetry.tracing import Tracing
from capneg_workers.worker import WorkerSettings, assemble
from tests.support.documents import needing


@pytest.fixture
async def ask(stack, wire):
    found = read_credentials(stack.folder / "worker.creds", WorkerCredentials)
    async with contextlib.AsyncExitStack() as parts:
        store = await parts.enter_async_context(open_store(found.store, "test"))
        redis = await parts.enter_async_context(open_redis(found.redis_url))
        await (bus := Bus()).open(found.bus, name="test", inbox=PROBE_INBOX)
        parts.push_async_callback(bus.shut)
        keyring, metrics = Keyring(found, lambda: found), Metrics(Resource.get_empty())
        links = (
            [bus],
            ClockMonitor(store),
            store,
            RedisStore(redis, Tracing(None)),
        )
        settings = WorkerSettings(found, lambda: found, None, 128, 512, "", 0)
        intake, _ = assemble(settings, keyring, *links, metrics, Tracing(None))
        parts.push_async_callback(intake.abandon)

        async def asking(message):
            inbox = await wire.connection.subscribe(wire.connection.new_inbox())
            await wire.send(wire.message("list_keys"))
            subject = wire.subject(message["type"])
            await intake.accept(Msg(bus, subject, inbox.subject, wire.frame(message)))
            return json.loads((await inbox.next_msg(30)).data.partition(b"\n")[2])

        yield asking


async def test_a_grant_that_is_recorded_after_the_sweep_is_revoked_and_never_leaves(
    stack, wire, coder, ask, monkeypatch
):
    append = AuditWriter.append

    async def late(*arguments):
        await asyncio.to_thread(stack.command, "revoke", "--agent", wire.name)
        return await append(*arguments)

    monkeypatch.setattr(AuditWriter, "append", late)
    reply = await ask(wire.negotiation(coder.name, needing(wire)))
    assert (reply["type"], reply["code"]) == ("failed", "changed")
    (record,) = await stack.records(wire.name)
    async with stack.store() as store:
        assert await Ledger(store).revocation_over(record)


async def test_no_repeat_is_granted_while_its_documents_cannot_be_stored(
    stack, wire, coder, ask, monkeypatch
):
    put = Store.put

    async def refusing(store, bucket, *entry):
        if bucket == DOCUMENTS:
            raise capneg.Unavailable("full", code="store_unavailable")
        await put(store, bucket, *entry)

    monkeypatch.setattr(Store, "put", refusing)
    replies = [await ask(wire.negotiation(coder.name, needing(wire))) for _ in range(8)]
    assert {reply.get("code") for reply in replies} == {"store_unavailable"}
    assert await stack.records(wire.name) == []
